"""Our own files: written whole or not at all, and marked with a format version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2

# What a checkpoint's run had, wherever its script gave nothing.
_FORMAT_1_DEFAULTS = {"discount": 0.3, "target_length": "start", "limit_copying": True, "divergence": "reverse_kl"}

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_record(path: PathLike, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1, ensure_ascii=False) + "\n")


def read_record(path: PathLike) -> dict[str, Any]:
    record = json.loads(Path(path).read_text(encoding="utf-8"))
    version = record.pop("format_version", None) if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} has no format_version, so trl-induced-reward did not write it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade trl-induced-reward."
        )
    return _from_format_1(record) if version == 1 else record


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    if record.get("kind") == "ContrastReward" and record["parts"] == 1:
        record["settings"]["keeps_turns"] = True
    if "num_generations" in record.get("identity", {}):
        probe = record["state"]["probe"]
        began = {name: record["identity"][name] for name in ("sync_steps", "num_generations")}
        record["settings"] = _FORMAT_1_DEFAULTS | began
        steering = probe["steering"] or {"target": None, "integral": 0.0, "bonus": 0.0}
        record["state"] = {
            "LengthTarget": {"started": probe["start"] is not None, "held": steering.pop("target"), **steering},
            "CopyLimit": dict(zip(("integral", "penalty"), record["state"]["copy_limit"], strict=True)),
            "CollapseGuard": {"start": probe["start"]},
        }
    return record
