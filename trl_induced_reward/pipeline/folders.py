"""A run's folder: the run goes on, or is skipped, if its settings match, and nothing is replaced unasked."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..compute.inference import on_every_process
from ..storage.files import sole_use
from ..storage.formats import write_record
from ..storage.runs import RUN_FILE, read_run
from ..trainers.checkpoints import checkpoints_in, last_whole_checkpoint, remove
from .options import Options
from .sources import local_paths

logger = logging.getLogger(__name__)

RESULTS_FILE = "results.json"
MERGED = "merged"
_REPLACED = "_replaced"
_OUTPUTS = (
    *(RESULTS_FILE, "report.html", "predictions-*.json", "fit.json", "reward.json", "readout.safetensors"),
    *("model*.safetensors*", "adapter_*", "config.json", "generation_config.json", "training_args.bin"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "initial_adapter", "healthy-[0-9]*"),
)


@dataclass
class Run:
    """A finished run.

    Attributes:
        model: A name or folder for `from_pretrained`.
        folder: Where its records and predictions are.
        seconds: Time spent training, evaluations included. A resumed run counts its last part.
        history: The trainer's logs.
        warnings: What the guard found.
        failure: Why it ended badly, if it did. After a collapse, `model` has the last healthy weights.
        fine_tuned: The folder of the model that it began from, if fitting its reward made that model.
        samples: Held-out samples' reward before and after, where references cannot show what the reward asks for.
        options: The settings that trained it, and with which it is scored.
    """

    model: str
    folder: Path
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failure: str | None = None
    fine_tuned: str | None = None
    samples: dict[str, Any] = field(default_factory=dict)
    options: Options = field(default_factory=dict)


class Folders:
    """The folders of the runs in `root`.

    With `overwrite`, a run replaces any other in its folder. An interrupted run with its own settings still goes on.
    Once `root` has its `last_file`, all its work is done, and then `overwrite` starts every run in it again.
    """

    def __init__(self, root: Path, overwrite: bool, last_file: str) -> None:
        self.root, self.overwrite = root, overwrite
        records = root.rglob(RUN_FILE) if overwrite and (root / last_file).exists() else ()
        self._outdated = {path.parent.resolve() for path in records}

    def open(self, path: Path, settings: Options, reads: Iterable[object] = ()) -> "RunFolder":
        """Changes nothing, and refuses a folder that the run may not use.

        `settings` are all that decides the run's weights. A name that ends in " weights" holds a digest of some.
        `reads` are the models and files that the run reads, which it may never replace.
        """
        return RunFolder(self, path, settings, reads)

    def starts_again(self, path: Path) -> bool:
        return path.resolve() in self._outdated

    def mark_claimed(self, path: Path) -> None:
        self._outdated.discard(path.resolve())


class RunFolder:
    """What a folder means for one run: it is new, finished, to be resumed, to be extended or to be replaced."""

    def __init__(self, folders: Folders, path: Path, settings: Options, reads: Iterable[object]) -> None:
        self._folders, overwrite = folders, folders.overwrite
        self.path, self._settings = path, json.loads(json.dumps(settings, default=str))
        self._record, self._outputs = read_run(path), _outputs(path)
        self._spare(reads)
        was_finished = "finished" in self._record or (path / RESULTS_FILE).exists()
        # A run that failed before it saved anything must not stand in the way of the corrected one.
        changed = self._changed_settings() if self._record and self._outputs else []
        self._extends = changed == ["max_steps"] and not overwrite and self._can_extend()
        obstacle = self._foreign_files() or (None if self._extends else self._other_run(changed))
        if obstacle and not overwrite:
            raise FileExistsError(f"{path} holds {obstacle}. Choose another output_dir, or pass --overwrite.")
        self._replaces = bool(obstacle) or (was_finished and folders.starts_again(path))

    def finished(self, options: Options | None = None) -> Run | None:
        """The run, if nothing is left to train. It is scored with `options`."""
        if "finished" not in self._record or not self._outputs or self._replaces or self._extends:
            return None
        return Run(**{"model": str(self.path), **self._record["finished"]}, folder=self.path, options=options or {})

    def claim(self, more_settings: Options | None = None) -> None:
        """Record the folder as this run's, and move what it replaces out of the way."""
        self._settings |= more_settings or {}
        self._folders.mark_claimed(self.path)
        with _on_main_process() as is_main:
            if is_main:
                if self._replaces or self._extends:
                    self._set_aside()
                write_record(self.path / RUN_FILE, {"settings": self._settings})

    def finish(self, run: Run, extendable: bool = False) -> Run:
        """Record the run as finished, and delete what it replaced unless it failed.

        Checkpoints fill disks, so they stay only if the options set their number or the run is to be `extendable`.
        """
        keep_checkpoints = extendable or "save_total_limit" in run.options
        finished = {name: value for name, value in vars(run).items() if name not in ("model", "folder", "options")}
        if run.model != str(self.path):
            finished["model"] = run.model
        with _on_main_process() as is_main:
            if is_main:
                write_record(self.path / RUN_FILE, {"settings": self._settings, "finished": finished})
                for checkpoint in [] if keep_checkpoints else checkpoints_in(self.path):
                    remove(checkpoint)
                if not run.failure:
                    delete_replaced(self.path)
        return run

    def _spare(self, reads: Iterable[object]) -> None:
        written = [path.resolve() for path in (*self._outputs, self.path / RUN_FILE, self.path / _REPLACED)]
        for path in local_paths(reads):
            is_model = path == self.path.resolve() and any([*path.glob("*.safetensors"), *path.glob("*model*.bin")])
            if is_model or any(path.is_relative_to(output) for output in written):
                raise ValueError(
                    f"This run reads {path}, and would replace it in {self.path}. Write to another folder."
                )

    def _changed_settings(self) -> list[str]:
        then, now = self._record["settings"], self._settings
        names = set(then | now)
        if "finished" not in self._record:
            names.discard("target_length")  # the guard advises setting it when a run is resumed
        digests = {name for name in names if name.endswith(" weights")}
        known = [name for name in sorted(digests) if then.get(name) and now.get(name)]  # recorded, and still there
        return [name for name in [*sorted(names - digests), *known] if then.get(name) != now.get(name)]

    def _can_extend(self) -> bool:
        checkpoint = last_whole_checkpoint(self.path)
        if not checkpoint or "after" in self._settings or self._record.get("finished", {}).get("failure"):
            return False
        planned = self._record["settings"].get("max_steps", int(checkpoint.name.partition("-")[2]))
        return self._settings.get("max_steps", 0) > planned

    def _other_run(self, changed: list[str]) -> str | None:
        if not changed:
            return None
        name, then, now = changed[0], self._record["settings"].get(changed[0]), self._settings.get(changed[0])
        if name.endswith(" weights"):
            return f"another run: its {name} have changed"
        difference = f"another run: its {name} was {then!r} and is now {now!r}"
        if changed == ["max_steps"] and not last_whole_checkpoint(self.path):
            return f"{difference}, and it has no checkpoint to go on from. A new run can take that folder as its model"
        return difference

    def _foreign_files(self) -> str | None:
        if self._record:
            names = [path.name for path in self._outputs if _is_users_config(path)]
        else:
            names = [path.name for path in (*self._outputs, *self.path.glob(RUN_FILE))]
        return f"files that this run would replace: {', '.join(names[:5])}" if names else None

    def _set_aside(self) -> None:
        """What a run replaces is kept until that run has finished. Of two such, the one that had finished is kept."""
        staying = checkpoints_in(self.path) if self._extends else []
        if not (moving := [path for path in _outputs(self.path) if path not in staying]) and self._record:
            return
        aside = self.path / _REPLACED
        target = aside / "unfinished" if aside.exists() else aside
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        logger.warning(f"What {self.path} held is kept in {target} until this run has finished.")
        for path in [*moving, *self.path.glob(RUN_FILE)]:
            if path.name == RUN_FILE and self._extends:
                shutil.copy(path, target)  # the checkpoints must not be left without a record
            else:
                path.rename(target / path.name)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """No other process may use the folder meanwhile. One that was made for this, and stayed empty, is removed."""
    with ExitStack() as stack:

        def lock() -> None:
            if PartialState().is_main_process:
                if not folder.exists():
                    stack.callback(_remove_if_empty, folder)
                stack.enter_context(sole_use(folder))

        on_every_process(lock)
        yield


def delete_replaced(folder: Path) -> None:
    shutil.rmtree(folder / _REPLACED, ignore_errors=True)


def holds_users_model(folder: Path) -> bool:
    return bool(_outputs(folder)) and not read_run(folder)


@contextmanager
def _on_main_process() -> Iterator[bool]:
    """Every process has read the folder before the block, and none reads it again until after."""
    PartialState().wait_for_everyone()
    yield PartialState().is_main_process
    PartialState().wait_for_everyone()


def _outputs(folder: Path) -> list[Path]:
    merged = [folder / MERGED] if read_run(folder / MERGED) else []
    return sorted({path for pattern in _OUTPUTS for path in folder.glob(pattern)}) + merged + checkpoints_in(folder)


def _is_users_config(path: Path) -> bool:
    return path.name == "config.json" and bool(path.stat().st_size) and b"transformers_version" not in path.read_bytes()


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()
