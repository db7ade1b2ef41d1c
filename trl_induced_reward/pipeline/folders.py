"""A run's folder: it is resumed or skipped if its settings match, and never overwritten unasked."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..storage import read_record, write_record
from .stage import Stage

RUN_FILE = "run.json"
_OUTPUTS = ("results.json", "report.html", "predictions-*.json", "model*.safetensors*", "adapter_*")
_MAY_CHANGE_ON_RESUME = ("target_length",)  # as the guard advises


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


def check_claim(folder: Path, settings: dict[str, Any], overwrite: bool) -> bool:
    """Whether the folder already belongs to these settings. If it holds something else, refuse unless `overwrite`."""
    if overwrite:
        return False
    if (folder / RUN_FILE).is_file() and not _holds_nothing(folder):
        then, now = read_record(folder / RUN_FILE)["settings"], json.loads(json.dumps(settings, default=str))
        free = () if read_record(folder / RUN_FILE).get("finished") else _MAY_CHANGE_ON_RESUME
        if changed := sorted(n for n in then.keys() | now.keys() if then.get(n) != now.get(n) and n not in free):
            name = changed[0]
            raise FileExistsError(
                f"{folder} holds another run: its {name} was {then.get(name)!r} and is now {now.get(name)!r}. "
                "Choose another output_dir, or pass --overwrite."
            )
        return True
    if not _holds_nothing(folder):
        raise FileExistsError(f"{folder} holds another run's files. Choose another output_dir, or pass --overwrite.")
    return False


def _holds_nothing(folder: Path) -> bool:
    """A run that failed before it saved anything must not stand in the way of the corrected command."""
    return not any(path for pattern in (*_OUTPUTS, "checkpoint-*") for path in folder.glob(pattern))


def claim(folder: Path, settings: dict[str, Any], overwrite: bool) -> Run | None:
    """Make the folder this run's. Returns the run if it has finished before."""
    ours = check_claim(folder, settings, overwrite)
    finished = read_record(folder / RUN_FILE).get("finished") if ours else None
    state = PartialState()
    state.wait_for_everyone()
    if not ours and state.is_main_process:
        remove_checkpoints(folder)
        for path in [path for pattern in _OUTPUTS for path in folder.glob(pattern)]:
            path.unlink()
    if finished is None and state.is_main_process:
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
    state.wait_for_everyone()
    return run


def remove_checkpoints(folder: Path) -> None:
    for path in folder.glob("checkpoint-[0-9]*"):
        shutil.rmtree(path)
