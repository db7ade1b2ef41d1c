"""The format of `run.json`, which records the settings, rows and models that a run in a folder was made from."""

import hashlib
import json
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from .files import sampled_digest
from .formats import read_record

RUN_FILE = "run.json"
_PREFIX = "xxh3:"
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "reward.json")
_OTHER_MODEL_FILES = ("config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json", "*.jinja")


def read_run(folder: Path) -> dict[str, Any]:
    """A run's record. It is empty if the folder has none, or only a user's file of that name.

    `settings` holds all that decides the weights, and `finished` is added when training ends. `defaults` holds any
    default that has changed since the run began.
    """
    path = folder / RUN_FILE
    is_record = path.is_file() and path.read_bytes().lstrip(b"{ \r\n").startswith(b'"format_version"')
    return read_record(path) if is_record else {}


def shuffled_order(count: int, seed: int) -> list[int]:
    """The order in which a run takes its rows.

    It belongs to the format, because it decides which rows a stored model was trained on and which were held out.
    """
    order = list(range(count))
    random.Random(seed).shuffle(order)
    return order


class Digest(str):
    """Stands for some rows or model files in a run's settings. `earlier` computes what formats 1 to 3 recorded."""

    earlier: Callable[[], str]

    def __new__(cls, parts: Iterable[bytes], earlier: Callable[[], str]) -> "Digest":
        hashed = xxhash.xxh3_64()
        for part in parts:
            hashed.update(part)
        digest = super().__new__(cls, _PREFIX + hashed.hexdigest())
        digest.earlier = cache(earlier)
        return digest

    def matches(self, recorded: str) -> bool:
        return recorded == (self if recorded.startswith(_PREFIX) else self.earlier())


def rows_digest(read: Callable[[Any], Iterable[Any]], *splits: Any) -> Digest:
    """A digest of data sets, any of which may be None. `read` iterates over the rows of one."""

    def earlier() -> str:
        text = repr(tuple(None if rows is None else list(read(rows)) for rows in splits))
        return f"{int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest()):x}"

    numbered = ((place, row) for place, rows in enumerate(splits) if rows for row in read(rows))
    return Digest((json.dumps(entry, default=str).encode() for entry in numbered), earlier)


def model_digest(folders: Sequence[Path]) -> Digest | None:
    """A digest of the weights, configs and tokenizers in these folders. It is None if they hold no weights."""
    weights, others = (
        [file for folder in folders for pattern in patterns for file in sorted(folder.glob(pattern))]
        for patterns in (_WEIGHT_FILES, _OTHER_MODEL_FILES)
    )
    parts = (_file_digest(file, file.stat().st_size, file.stat().st_mtime_ns) for file in weights + others)
    return Digest(parts, lambda: sampled_digest(weights, 4096)) if weights else None


@cache
def _file_digest(path: Path, size: int, modified: int) -> bytes:
    """The size and the time are arguments so that the cache notices a changed file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).digest()  # type: ignore[arg-type]


def changed_settings(recorded: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """The names of the settings that differ from a record's.

    A name that ends in " weights" holds a model's digest. It is compared only if both sides have one, since the model
    may not have been trained yet, or may since have been deleted.
    """

    def differs(name: str) -> bool:
        then, now = recorded.get(name), settings.get(name)
        if isinstance(now, Digest) and then:
            return not now.matches(then)
        return not name.endswith(" weights") and then != json.loads(json.dumps(now, default=str))

    return sorted(filter(differs, {*recorded, *settings}))


def fine_tuned_reading(name: str) -> dict[str, Any] | None:
    """If this folder holds a fitted reward with a fine-tuned policy, the templates that the policy was trained with."""
    record = read_record(path) if (path := Path(name, "reward.json")).is_file() else {}
    return record["settings"]["view"] if record.get("kind") == "DemonstrationReward" else None
