"""Writes, reads and deletes checkpoints. If a process is killed meanwhile, each checkpoint is whole or ignored."""

import logging
import re
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import load_file, save_file

from ..protocols import Sampler
from ..rewards.mixture import RewardMixture
from ..storage.digests import as_in_format_3
from ..storage.files import PathLike
from ..storage.formats import read_record, write_record
from ..storage.ownership import LIST_FILE, delete_own, files_in, record_own
from .feed import UNKNOWN_DATA

logger = logging.getLogger(__name__)

STATE_FILE = "induced_reward_state.json"  # written last and deleted first, so it marks a checkpoint as whole
_UNFINISHED_FILE = "_unfinished"  # distinguishes a half-written checkpoint from another trainer's complete one
_REWARDS_FILE = "rewards.safetensors"


class Stateful(Protocol):
    """A part of a run whose state a checkpoint keeps as JSON. Its key is its `stored_as`, or else its class's name."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def checkpoints_in(output_dir: PathLike) -> list[Path]:
    """All the checkpoints, whole or not, in the order of their steps."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in found if path.is_dir()), key=_step)


def last_whole_checkpoint(output_dir: PathLike) -> Path | None:
    return next((path for path in checkpoints_in(output_dir)[::-1] if (path / STATE_FILE).is_file()), None)


def choose(output_dir: PathLike, asked: PathLike | bool | None) -> Path | None:
    if not isinstance(asked, bool):
        return Path(asked) if asked else None
    if asked and last_whole_checkpoint(output_dir) is None:
        raise ValueError(f"{output_dir} has no whole checkpoint to resume from.")
    return last_whole_checkpoint(output_dir) if asked else None


def require_own_folder(output_dir: PathLike, resumed: Path | None) -> None:
    """Refuse a run that would replace or rotate away another run's checkpoints."""
    if resumed and resumed.resolve().parent == Path(output_dir).resolve():
        return
    for path in reversed(checkpoints_in(output_dir)):
        is_foreign = (path / "trainer_state.json").is_file() and not (path / _UNFINISHED_FILE).is_file()
        if is_foreign or (path / STATE_FILE).is_file():
            raise FileExistsError(
                f"{path} is an earlier run's checkpoint, which this run would replace. "
                "Pass resume_from_checkpoint=True to resume from it, or choose another output_dir."
            )


def read(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / STATE_FILE).is_file():
        raise ValueError(f"{checkpoint} is not a whole checkpoint of this trainer: it has no {STATE_FILE}.")
    # Without these files the Trainer would silently start a fresh optimizer. DeepSpeed keeps the optimizer and the
    # scheduler in a folder of its own.
    needed = {"state": "trainer_state.json"}
    if not any(checkpoint.glob("global_step*")):
        needed |= {"optimizer": "optimizer*", "scheduler": "scheduler.pt"}
    for name, pattern in needed.items():
        if not any(checkpoint.glob(pattern)):
            raise ValueError(
                f"Cannot resume {checkpoint}: it lacks the {name} ({pattern}), as one saved with save_only_model does. "
                "Start a new run in another output_dir, with the checkpoint as its model."
            )
    record = read_record(checkpoint / STATE_FILE)
    for note in record.get("notes", ()):
        logger.warning(f"{checkpoint}: {note}")
    return record


def require_same_run(checkpoint: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    for name, now in identity.items():
        if (then := stored.get(name, now)) not in (now, as_in_format_3(now)) and UNKNOWN_DATA not in (then, now):
            raise ValueError(
                f"Cannot resume {checkpoint}: its {name} was {then!r} and is now {now!r}. "
                "To continue with other settings or data, start a new run with the checkpoint as its model."
            )


def begin(folder: Path, sampler: Sampler | None, rewards: RewardMixture | None) -> None:
    """Start a checkpoint with the tensors of the sampler and the rewards. The Trainer then adds its files."""
    folder.mkdir(parents=True, exist_ok=True)
    _mark_unfinished(folder)
    if sampler:
        sampler.save(folder)
    if rewards and (state := rewards.state_dict()):
        save_file({name: tensor.cpu().clone() for name, tensor in state.items()}, folder / _REWARDS_FILE)


def finish(folder: Path, record: dict[str, Any], parts: Sequence[Stateful]) -> None:
    states = {key: part.state_dict() for key, part in _by_key(parts).items()}
    write_record(folder / STATE_FILE, record | {"state": states})
    _record_written(folder)
    (folder / _UNFINISHED_FILE).unlink()


def load_parts(
    folder: Path,
    record: Mapping[str, Any],
    sampler: Sampler | None,
    rewards: RewardMixture | None,
    parts: Sequence[Stateful],
) -> None:
    for key, part in _by_key(parts).items():
        if key in record["state"]:
            part.load_state_dict(record["state"][key])
    if rewards and (folder / _REWARDS_FILE).is_file():
        rewards.load_state_dict(load_file(folder / _REWARDS_FILE))
    if sampler:
        sampler.load(folder)


def remove(checkpoint: Path) -> None:
    """Delete the files that saving the checkpoint wrote. A file that was added later stays."""
    if (checkpoint / _UNFINISHED_FILE).exists():
        _record_written(checkpoint)
    if (checkpoint / LIST_FILE).exists():
        _mark_unfinished(checkpoint)
        # First, or the rest could look like another trainer's checkpoint.
        (checkpoint / "trainer_state.json").unlink(missing_ok=True)
    delete_own(checkpoint)
    if checkpoint.exists():
        _warn_of_kept(checkpoint)


def _record_written(checkpoint: Path) -> None:
    began = (checkpoint / _UNFINISHED_FILE).stat().st_mtime_ns
    record_own(checkpoint, [path for path in files_in(checkpoint) if path.stat().st_mtime_ns >= began])


@cache
def _warn_of_kept(checkpoint: Path) -> None:
    logger.warning(f"{checkpoint} is kept, because it holds files that this run did not write.")


class Saves:
    """Remembers what a run has saved, and deletes the checkpoints that are no longer needed."""

    def __init__(self, limit: int | None = None, resumed: Path | None = None) -> None:
        self._limit, self.last, self.time = limit, resumed and resumed.resolve(), time.monotonic()
        self.step: int | None = None
        self.temporary: list[Path] = []  # the half-hourly saves, each deleted once there is a later checkpoint

    def add(self, folder: Path, step: int) -> None:
        self.last, self.step, self.time = folder.resolve(), step, time.monotonic()

    def rotate(self, output_dir: PathLike, best: str | None, finished: bool = False) -> None:
        """Keep the newest checkpoints and the best. As in the Trainer, a finished run with limit 1 keeps only the best.

        transformers' `rotate_checkpoints` is not safe here. It can keep a half-written checkpoint in place of a whole
        one, a kill leaves a half-deleted one that looks whole, and it deletes a user's `checkpoint-5-best`.
        """
        if self.last is None:
            return
        found = sorted(checkpoints_in(output_dir), key=lambda path: (_written(path), _step(path)), reverse=True)
        kept = [path for path in found if best and path.name == Path(best).name]
        others = [path for path in found if path not in kept]
        surplus = [path for path in others if path.resolve() in self.temporary and path.resolve() != self.last]
        if self._limit:
            room = self._limit if finished else max(self._limit, len(kept) + (kept != found[:1]))
            surplus += [path for path in others if path not in surplus][room - len(kept) :]
        for path in surplus:
            remove(path)


class DeferredInterrupt:
    """Within this context Ctrl-C only sets `requested`, so that the step can end and be saved."""

    def __init__(self, processes: int) -> None:
        self.requested, self._processes = False, processes

    def __enter__(self) -> None:
        self.requested = False
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._previous = signal.signal(signal.SIGINT, self._defer) if in_main_thread else None

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    def _defer(self, *_: object) -> None:
        if self.requested and self._processes == 1:  # a launcher sends each Ctrl-C to a process twice
            raise KeyboardInterrupt
        self.requested = True
        logger.warning("Interrupted: saving a checkpoint at the end of this step.")


def _by_key(parts: Sequence[Stateful]) -> dict[str, Stateful]:
    keys = [getattr(part, "stored_as", None) or type(part).__name__ for part in parts]
    return {keys[i] + "'" * keys[:i].count(keys[i]): part for i, part in enumerate(parts)}


def _mark_unfinished(checkpoint: Path) -> None:
    (checkpoint / _UNFINISHED_FILE).touch()
    (checkpoint / STATE_FILE).unlink(missing_ok=True)


def _written(checkpoint: Path) -> float:
    return (checkpoint / STATE_FILE).stat().st_mtime if (checkpoint / STATE_FILE).is_file() else 0.0


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])
