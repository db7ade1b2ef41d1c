"""A run's record in its folder, and the migration of those that earlier releases wrote."""

from pathlib import Path
from typing import Any

from .formats import read_record

RUN_FILE = "run.json"
RENAMED_SETTINGS = {"repetition_penalty": "repetition_weight"}
_REMOVED_SETTINGS = ("limit_copying",)
_EARLIER_FIRST_STAGE_RATE = 3e-4


def read_run(folder: Path) -> dict[str, Any]:
    """`settings`, and `finished` once it has. Empty if there is no record, or only a user's file of that name."""
    path = folder / RUN_FILE
    if not (path.is_file() and path.read_bytes().lstrip(b"{ \r\n").startswith(b'"format_version"')):
        return {}
    record = read_record(path)
    kept = {name: value for name, value in record["settings"].items() if name not in _REMOVED_SETTINGS}
    return record | {"settings": {RENAMED_SETTINGS.get(name, name): value for name, value in kept.items()}}


def earlier_defaults(first_stage: Path) -> dict[str, Any]:
    """The defaults with which an earlier release began this first stage, so that the same command goes on with them.

    That release fine-tuned chat models too, and always at one rate, which it recorded even where none was given.
    """
    if read_run(first_stage).get("settings", {}).get("learning_rate") == _EARLIER_FIRST_STAGE_RATE:
        return {"teacher_forcing_learning_rate": _EARLIER_FIRST_STAGE_RATE}
    return {}


def fine_tuned_reading(name: str) -> dict[str, Any] | None:
    """If this is the folder of a fitted reward, from whose fine-tuned model a policy starts, how that reads a row.

    A run under an earlier release's `FittedReward` started from the initial model, and goes on that way.
    """
    record = read_record(path) if (path := Path(name, "reward.json")).is_file() else {}
    return record["settings"]["view"] if record.get("kind") == "DemonstrationReward" else None
