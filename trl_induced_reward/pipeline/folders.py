"""Decides what a run does in its folder: start, resume, extend, skip or replace. A user's files are never deleted."""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..compute.inference import on_every_process
from ..storage.files import sole_use
from ..storage.formats import write_record
from ..storage.ownership import LIST_FILE, REPLACED, SCRATCH, adding, delete_own, own_files, record_own, set_aside
from ..storage.runs import RUN_FILE, Digest, changed_settings, model_digest, read_run
from ..trainers.checkpoints import checkpoints_in, last_whole_checkpoint, remove
from .settings import Options

logger = logging.getLogger(__name__)

RESULTS_FILE = "results.json"
MERGED = "merged"
# A file with one of these names would be taken for a part of the run's model or results, whoever wrote it.
_OUTPUT_NAME = re.compile(
    r"(results|fit|reward|predictions-[0-9a-f]+|(adapter_|generation_|tokenizer_)?config|tokenizer)\.json"
    r"|(model(-\d+-of-\d+)?|adapter_model|readout|rounded_buffers)\.safetensors(\.index\.json)?"
    r"|report\.html|training_args\.bin|chat_template\.jinja|initial_adapter|healthy-\d+"
)


@dataclass
class Run:
    """A finished run.

    Attributes:
        model: The trained model's name or folder, for `from_pretrained`.
        folder: The folder with the run's records and predictions.
        seconds: The time spent training, evaluations included. A resumed run counts only its last part.
        history: The trainer's logs.
        warnings: The collapse guard's warnings.
        failure: Why the run failed, if it did. After a collapse, `model` has the last healthy weights.
        fine_tuned: If fitting the reward also fine-tuned the policy, the folder of that fine-tuned model.
        samples: The reward of held-out samples before and after training, under a judge, a ratio or a fitted reward.
        options: The settings that the run was trained with. They are also used to score it.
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
    """The run folders of one command, in and under `root`.

    With `overwrite`, a run replaces any other run in its folder, but an interrupted run with the same settings is still
    resumed. `last_file` is the file that the command writes last. If it exists, `overwrite` starts every run again.
    """

    def __init__(self, root: Path, overwrite: bool, last_file: str) -> None:
        self.root, self.overwrite = root, overwrite
        records = root.rglob(RUN_FILE) if overwrite and (root / last_file).exists() else ()
        self._outdated = {path.parent.resolve() for path in records}

    def defaults(self, path: Path) -> Options:
        """The defaults that the run in this folder began with, where today's are different."""
        return {} if path.resolve() in self._outdated else read_run(path).get("defaults", {})

    def inspect(self, path: Path, settings: Options, reads: Iterable[object] = ()) -> "RunFolder":
        """Compare a folder with a run, and refuse the folder if the run may not use it. Nothing is written.

        `settings` are all that decides the run's weights. `reads` are the models and files that the run reads.
        """
        folder = RunFolder(path, settings, self.defaults(path), self.overwrite, path.resolve() in self._outdated)
        written = [output.resolve() for output in (*_outputs(path), path / RUN_FILE, path / REPLACED)]
        for read in _local_paths(reads):
            is_model = read == path.resolve() and any([*read.glob("*.safetensors"), *read.glob("*model*.bin")])
            if is_model or any(read.is_relative_to(output) for output in written):
                raise ValueError(f"This run reads {read}, and would replace it in {path}. Write to another folder.")
        if folder.obstacle and not self.overwrite:
            raise FileExistsError(f"{path} holds {folder.obstacle}. Choose another output_dir, or pass --overwrite.")
        return folder

    @contextmanager
    def claim(self, path: Path, settings: Options, reads: Iterable[object] = ()) -> Iterator["RunFolder"]:
        """Lock and inspect a folder. Unless the run has finished there, make room for it and record its settings."""
        with holding(path):
            folder = self.inspect(path, settings, reads)
            if not folder.finished():
                self._outdated.discard(path.resolve())
                folder.begin()
            yield folder


class RunFolder:
    """A folder as one run finds it. `obstacle` describes what the run would have to replace, if anything."""

    def __init__(self, path: Path, settings: Options, defaults: Options, overwrite: bool, is_outdated: bool) -> None:
        self.path, self._settings, self._defaults = path, settings, defaults
        self._found, self._outputs = read_run(path), _outputs(path)
        # A run that failed before it saved anything must not stand in the way of the corrected command.
        changed = changed_settings(self._found["settings"], settings) if self._found and self._outputs else []
        if "finished" not in self._found and "target_length" in changed:
            changed.remove("target_length")  # the guard advises users to set it when they resume
        self._extends = "max_steps" in changed and not overwrite and self._can_extend()
        self.obstacle = self._describe([name for name in changed if not (self._extends and name == "max_steps")])
        was_finished = "finished" in self._found or (path / RESULTS_FILE).exists()
        self._makes_room = bool(self.obstacle) or self._extends or (was_finished and is_outdated)

    def finished(self, options: Options | None = None) -> Run | None:
        """The run, if nothing is left to train. It will be scored with `options`."""
        if "finished" not in self._found or not self._outputs or self._makes_room:
            return None
        return Run(**{"model": str(self.path), **self._found["finished"]}, folder=self.path, options=options or {})

    def begin(self) -> None:
        """Move what the run replaces into `_replaced`, where it waits until the run has finished."""
        with _on_main_process() as is_main:
            if is_main and self._makes_room:
                staying = [*checkpoints_in(self.path), self.path / RUN_FILE] if self._extends else []
                place = set_aside(self.path, [path for path in _run_files(self.path) if path not in staying])
                if staying:  # the record is copied, so that a crash cannot leave the checkpoints without one
                    shutil.copy(self.path / RUN_FILE, place)
                if (self.path / MERGED).is_dir() and not any((self.path / MERGED).iterdir()):
                    (self.path / MERGED).rmdir()
                logger.warning(f"What {self.path} held is kept in {place} until this run has finished.")
            if is_main:
                self._write()

    def finish(self, run: Run, extendable: bool = False) -> Run:
        """Record the run as finished. Unless it failed, delete the run that it replaced.

        Checkpoints fill disks, so they are kept only if the run is `extendable` or the user set `save_total_limit`.
        """
        finished = {name: value for name, value in vars(run).items() if name not in ("model", "folder", "options")}
        if run.model != str(self.path):
            finished["model"] = run.model
        with _on_main_process() as is_main:
            if is_main:
                self._write(finished=finished)
                for checkpoint in [] if extendable or "save_total_limit" in run.options else checkpoints_in(self.path):
                    remove(checkpoint)
                if not run.failure:
                    delete_replaced(self.path)
        return run

    def _write(self, **more: Any) -> None:
        settings = json.loads(json.dumps(self._settings, default=str))
        write_record(self.path / RUN_FILE, {"settings": settings, "defaults": self._defaults, **more})
        record_own(self.path, [self.path / RUN_FILE])

    def _can_extend(self) -> bool:
        checkpoint = last_whole_checkpoint(self.path)
        if not checkpoint or "after" in self._settings or self._found.get("finished", {}).get("failure"):
            return False
        planned = self._found["settings"].get("max_steps", int(checkpoint.name.partition("-")[2]))
        return self._settings.get("max_steps", 0) > planned

    def _describe(self, changed: list[str]) -> str | None:
        if not self._found:
            names = [path.name for path in (*self._outputs, *self.path.glob(RUN_FILE))]
            return f"files that this run would replace: {', '.join(names[:5])}" if names else None
        differences = []
        for name in changed:
            then, now = self._found["settings"].get(name), self._settings.get(name)
            change = "changed" if isinstance(now, Digest) else f"was {then!r} and is now {now!r}"
            differences.append(f"its {name} {change}")
        if changed == ["max_steps"] and not last_whole_checkpoint(self.path):
            differences.append("it has no checkpoint to resume from, but a new run can use that folder as its model")
        return f"another run: {'; '.join(differences)}" if differences else None


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Lock a folder against other commands. If the folder was made for this and is still empty, it is removed."""
    with ExitStack() as stack:

        def lock() -> None:
            if PartialState().is_main_process:
                if not folder.exists():
                    stack.callback(_remove_if_empty, folder)
                stack.enter_context(sole_use(folder))

        on_every_process(lock)
        yield


@contextmanager
def saving(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that all processes can save into. Its files then move into `folder` as the run's own."""
    with adding(folder) if PartialState().is_main_process else nullcontext(), _on_main_process():
        yield folder / SCRATCH
    PartialState().wait_for_everyone()


def delete_replaced(folder: Path) -> None:
    """Delete the runs that wait in `_replaced`. Files that are not known to be theirs stay."""
    for record in list((folder / REPLACED).rglob(RUN_FILE)):
        for checkpoint in checkpoints_in(record.parent) if read_run(record.parent) else ():
            remove(checkpoint)
    for listing in sorted((folder / REPLACED).rglob(LIST_FILE), key=lambda path: -len(path.parts)):
        delete_own(listing.parent)
    delete_own(folder / REPLACED)
    if (folder / REPLACED).exists():
        logger.warning(f"{folder / REPLACED} holds files that may be yours. Delete it when you no longer need them.")


def weights_digest(*names: object) -> Digest | None:
    """Identifies the models in these folders by their files. A model on the Hub or on a server has no digest."""
    return model_digest([part for path in _local_paths(names) for part in (path, *sorted(path.glob("part-*")))])


def holds_users_model(folder: Path) -> bool:
    return bool(_outputs(folder)) and not read_run(folder)


@contextmanager
def _on_main_process() -> Iterator[bool]:
    """All processes enter the block together and leave it together. It yields whether this is the main one."""
    PartialState().wait_for_everyone()
    yield PartialState().is_main_process
    PartialState().wait_for_everyone()


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()


def _outputs(folder: Path) -> list[Path]:
    merged = _run_files(folder / MERGED) if read_run(folder / MERGED) else []
    named = [path for path in sorted(folder.glob("*")) if _OUTPUT_NAME.fullmatch(path.name)]
    return named + merged + checkpoints_in(folder)


def _run_files(folder: Path) -> list[Path]:
    """All that must leave a folder before another run uses it. The records come last, in case of a crash."""
    outputs, records = _outputs(folder), [*folder.glob(LIST_FILE), *folder.glob(RUN_FILE)]
    others = [path for path in own_files(folder) if not any(map(path.is_relative_to, outputs + records))]
    return outputs + others + records


def _local_paths(names: Iterable[object]) -> Iterator[Path]:
    """The names that are files or folders on this machine, and the base model of each adapter among them."""
    for name in filter(None, names):
        if (path := Path(str(name)).expanduser()).exists():
            yield path.resolve()
            if (adapter := path / "adapter_config.json").is_file():
                base = json.loads(adapter.read_bytes()).get("base_model_name_or_path")
                yield from _local_paths([base] if base and Path(base).resolve() != path.resolve() else [])
