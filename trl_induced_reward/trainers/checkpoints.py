"""A run's checkpoints on disk. Each is whole or ignored, whenever its writer or its deleter was killed."""

import re
import shutil
from pathlib import Path

from ..storage.files import PathLike, check_files

STATE_FILE = "induced_reward_state.json"  # written last and deleted first, so it marks a checkpoint as whole


def checkpoints_in(output_dir: PathLike) -> list[Path]:
    """Whole or not, by step."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in found if path.is_dir()), key=_step)


def last_whole_checkpoint(output_dir: PathLike) -> Path | None:
    return next((path for path in checkpoints_in(output_dir)[::-1] if (path / STATE_FILE).is_file()), None)


def require_resumable(checkpoint: Path) -> None:
    if not (checkpoint / STATE_FILE).is_file():
        raise ValueError(f"{checkpoint} is not a whole checkpoint of this trainer: it has no {STATE_FILE}.")
    # The Trainer would go on without them, from a fresh optimizer or from step 0. DeepSpeed keeps two in one folder.
    for name, pattern in {
        "optimizer": "optimizer*",
        "scheduler": "scheduler.pt",
        "state": "trainer_state.json",
    }.items():
        if not any(checkpoint.glob(pattern)) and (name == "state" or not any(checkpoint.glob("global_step*"))):
            raise ValueError(
                f"Cannot resume {checkpoint}: it lacks the {name} ({pattern}), as one saved with save_only_model does. "
                "Start a new run in another output_dir, with the checkpoint as its model."
            )
    check_files(checkpoint)


def protect(model: str, output_dir: PathLike, limit: int | None, steps: int) -> None:
    """Refuse a run that would delete or rewrite the checkpoint that is its model."""
    for checkpoint in checkpoints_in(output_dir) if model else ():
        if Path(model).resolve() == checkpoint.resolve() and (limit or _step(checkpoint) <= steps):
            raise ValueError(f"The model is {checkpoint}, which this run would replace. Choose another output_dir.")


def rotate(output_dir: Path, limit: int, best: str | None, finished: bool) -> None:
    """Keep the newest, and the best. As in the Trainer, a finished run with a limit of 1 keeps the best alone."""
    found = sorted(checkpoints_in(output_dir), key=lambda path: (_written(path), _step(path)), reverse=True)
    kept = [path for path in found if best and path.name == Path(best).name]
    room = limit if finished else max(limit, len(kept) + 1 - (kept == found[:1]))
    for path in [path for path in found if path not in kept][room - len(kept) :]:
        remove(path)


def remove(checkpoint: Path) -> None:
    (checkpoint / STATE_FILE).unlink(missing_ok=True)
    shutil.rmtree(checkpoint)


def _written(checkpoint: Path) -> float:
    return (checkpoint / STATE_FILE).stat().st_mtime if (checkpoint / STATE_FILE).is_file() else 0.0


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])
