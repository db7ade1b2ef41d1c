"""A run's folder: it is resumed or skipped if its settings match, and never overwritten unasked."""

import json
import logging
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..compute.inference import on_every_process
from ..storage.files import sole_use
from ..storage.formats import read_record, write_record
from ..trainers.checkpoints import checkpoints_in, remove
from .sources import local_paths
from .stage import Stage

logger = logging.getLogger(__name__)

RUN_FILE = "run.json"
WEIGHTS = ("starting weights", "rewards' weights")  # their digests, among a run's settings
_REPLACED = "_replaced"
_OUTPUTS = (
    *("results.json", "report.html", "predictions-*.json", "fit.json", "reward.json", "readout.safetensors"),
    *("model*.safetensors*", "adapter_*", "config.json", "generation_config.json", "training_args.bin"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "initial_adapter"),
)
_MAY_CHANGE_ON_RESUME = {"target_length"}  # as the guard advises

_held = ExitStack()


@dataclass
class Run:
    """A finished run.

    Attributes:
        model: A name or folder for `from_pretrained`.
        folder: Where its records and predictions are.
        seconds: Time spent training, evaluations included. A resumed run counts its last part.
        history: The trainer's logs.
        warnings: What the guard found.
        stage: The record that trained it, and that scores it. Without one, the experiment's settings do.
    """

    model: str
    folder: Path
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stage: Stage | None = None


def check_claim(folder: Path, settings: dict[str, Any], overwrite: bool, reads: Iterable[object] = ()) -> bool:
    """Whether the folder already belongs to these settings. If it holds something else, refuse unless `overwrite`."""
    _spare(folder, reads)
    if overwrite:
        return False
    if (record := _record(folder)) and _outputs(folder):
        then, now = record["settings"], json.loads(json.dumps(settings, default=str))
        free = {name for name in WEIGHTS if not (then.get(name) and now.get(name))}  # unrecorded, or since deleted
        free |= set() if record.get("finished") else _MAY_CHANGE_ON_RESUME
        if changed := [
            n
            for n in sorted(then | now, key=lambda n: (n in WEIGHTS, n))
            if then.get(n) != now.get(n) and n not in free
        ]:
            name = changed[0]
            change = "have changed" if name in WEIGHTS else f"was {then.get(name)!r} and is now {now.get(name)!r}"
            raise FileExistsError(
                f"{folder} holds another run: its {name} {change}. Choose another output_dir, or pass --overwrite."
            )
    found = _outputs(folder) + [folder / RUN_FILE] * (not record and (folder / RUN_FILE).exists())
    if foreign := [path.name for path in found if not record or _is_users_config(path)]:
        raise FileExistsError(
            f"{folder} holds files that this run would replace: {', '.join(foreign[:5])}. "
            "Choose another output_dir, or pass --overwrite."
        )
    return bool(found)  # a run that failed before it saved anything must not stand in the way of the corrected one


def claim(folder: Path, settings: dict[str, Any], overwrite: bool, reads: Iterable[object] = ()) -> Run | None:
    """Make the folder this run's. Returns the run if it has finished before."""
    check_claim(folder, settings, overwrite, reads)
    hold(folder)
    ours = check_claim(folder, settings, overwrite)  # again, now that no other run can change it
    finished = _record(folder).get("finished") if ours else None
    state = PartialState()
    state.wait_for_everyone()
    if finished is None and state.is_main_process:
        if not ours:
            _set_aside(folder)
        write_record(folder / RUN_FILE, {"settings": json.loads(json.dumps(settings, default=str))})
    state.wait_for_everyone()
    return None if finished is None else Run(**{"model": str(folder), "folder": folder, **finished})


def finish(run: Run) -> Run:
    state = PartialState()
    state.wait_for_everyone()
    if state.is_main_process:
        finished: dict[str, Any] = {"seconds": run.seconds, "history": run.history, "warnings": run.warnings}
        if run.model != str(run.folder):
            finished["model"] = run.model
        write_record(run.folder / RUN_FILE, {**read_record(run.folder / RUN_FILE), "finished": finished})
        shutil.rmtree(run.folder / _REPLACED, ignore_errors=True)
    state.wait_for_everyone()
    return run


def hold(folder: Path) -> None:
    """No other process may use the folder until `let_go`."""
    on_every_process(lambda: PartialState().is_main_process and _held.enter_context(sole_use(folder)))


def let_go() -> None:
    _held.close()


def remove_checkpoints(folder: Path) -> None:
    for path in checkpoints_in(folder):
        remove(path)


def is_run(folder: Path) -> bool:
    """Whether all that it holds of what a run writes was written by one."""
    return bool(_record(folder)) or not _outputs(folder)


def _record(folder: Path) -> dict[str, Any]:
    """Empty if there is none, or only a user's file of that name."""
    path = folder / RUN_FILE
    is_ours = path.is_file() and path.read_bytes().lstrip(b"{ \n").startswith(b'"format_version"')
    return read_record(path) if is_ours else {}


def _outputs(folder: Path) -> list[Path]:
    return sorted({path for pattern in _OUTPUTS for path in folder.glob(pattern)}) + checkpoints_in(folder)


def _is_users_config(path: Path) -> bool:
    return path.name == "config.json" and bool(path.stat().st_size) and b"transformers_version" not in path.read_bytes()


def _spare(folder: Path, reads: Iterable[object]) -> None:
    written = [path.resolve() for path in (*_outputs(folder), folder / RUN_FILE, folder / _REPLACED)]
    for path in local_paths(reads):
        is_model = path == folder.resolve() and any(path.glob("*.safetensors")) | any(path.glob("*model*.bin"))
        if is_model or any(path.is_relative_to(output) for output in written):
            raise ValueError(f"This run reads {path}, and would replace it in {folder}. Write to another folder.")


def _set_aside(folder: Path) -> None:
    """What a run replaces is kept until that run has finished. Of two such, the one that had finished is kept."""
    aside, record = folder / _REPLACED, _record(folder)
    if not _outputs(folder) and (record or not (folder / RUN_FILE).exists()):
        return
    target = aside / "unfinished" if aside.exists() else aside
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    logger.warning(f"What {folder} held is kept in {target} until this run has finished.")
    for path in [*_outputs(folder), *folder.glob(RUN_FILE)]:
        path.rename(target / path.name)
