"""Loads a file, two parallel files, a folder of splits or a Hub data set as a `DatasetDict`."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset, DatasetDict, DatasetInfo, load_dataset, load_from_disk

from ..storage.files import PathLike
from ..storage.tables import restore
from ..text.messages import printable
from .arrow import column_types, common_type, features_of, from_table, to_table
from .layouts import Columns
from .lines import kind_of
from .readers import READERS, convert_rows, is_readable, read_parallel, read_rows, restored
from .rows import Row, as_conversation, is_undesirable, place_of

logger = logging.getLogger(__name__)

_SPLITS = {"train": "train", "test": "test", "unlabeled": "unlabeled", "unlabelled": "unlabeled"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_NAMED, _BATCH_ROWS = 20, 1000


def load_text_dataset(
    source: PathLike | tuple[PathLike, PathLike],
    prompt_column: str | None = None,
    completion_column: str | None = None,
    **kwargs: Any,
) -> DatasetDict:
    """Load text or chat data with the columns `prompt` and, if it has one, `completion`. Other columns are kept.

    Args:
        source: A file, which becomes the `train` split; a pair of parallel text files; a folder whose files are named
            after their splits (`train`, `validation`, `test`, `unlabeled`); or a data set's name on the Hub.
        prompt_column: The column that holds the prompts, if its name is unusual.
        completion_column: The column that holds the completions, if its name is unusual.
        kwargs: Arguments for `datasets.load_dataset`, such as the `name` of a Hub data set's configuration.
    """
    splits = load_all_rows(source, Columns(prompt_column, completion_column), **kwargs)
    return DatasetDict({name: desirable(split, f"{source} ({name})") for name, split in splits.items()})


def desirable(split: Dataset, source: str) -> Dataset:
    """The rows that may be trained on. A completion whose label is false is left out."""
    if not {"label", "kto_tag"} & {*split.column_names}:
        return split
    kept = [number for number, row in enumerate(split) if not is_undesirable(row)]
    if len(kept) == len(split):
        return split
    if not kept:
        raise ValueError(f"{source} has only completions whose label is false.")
    logger.warning(f"{source}: kept {len(kept):,} rows, and left out {len(split) - len(kept):,} whose label is false.")
    return split.select(kept)


def load_all_rows(source: PathLike | tuple[PathLike, PathLike], columns: Columns, **kwargs: Any) -> DatasetDict:
    """Like `load_text_dataset`, but keeps the rows whose label is false."""
    if isinstance(source, tuple | list):
        return DatasetDict(train=_dataset(read_parallel(*map(Path, source))))
    path = Path(source).expanduser()
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _converted(load_from_disk(path), columns, str(path))
    if path.is_dir():
        return _folder(path, columns)
    if path.exists() or kind_of(path) in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(source)):
        return DatasetDict(train=_dataset(read_rows(path, columns)))
    return _converted(load_dataset(os.fspath(source), **kwargs), columns, os.fspath(source))


def _folder(folder: Path, columns: Columns) -> DatasetDict:
    files: dict[str, list[Path]] = {}
    for path in (entries := [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~"))]):
        named = [_SPLITS[word] for word in re.findall(r"[a-z]+", path.stem.lower()) if word in _SPLITS]
        if named and is_readable(path):
            files.setdefault("unlabeled" if "unlabeled" in named else named[0], []).append(path)
    if not files:
        raise ValueError(f"{folder} has no file named after a split, such as train.jsonl or test.csv.")
    if skipped := [path.name for path in entries if not any(path in paths for paths in files.values())]:
        names = ", ".join(skipped[:_NAMED]) + (f" and {len(skipped) - _NAMED} more" if skipped[_NAMED:] else "")
        logger.warning(printable(f"{folder}: skipped these, which are not data files named after a split: {names}."))
    splits = DatasetDict()
    for split, paths in files.items():
        if len({re.sub(r"\d+", "", path.name) for path in paths}) > 1:
            raise ValueError(f"{folder} has several files for {split}: {', '.join(p.name for p in paths)}. Keep one.")
        own = replace(columns, completion=None) if split == "unlabeled" else columns
        splits[split] = _dataset(chain.from_iterable(read_rows(path, own) for path in paths))
    return splits


def _converted(loaded: Dataset | DatasetDict, columns: Columns, source: str) -> DatasetDict:
    splits = DatasetDict()
    for name, split in (loaded if isinstance(loaded, dict) else {"train": loaded}).items():
        where = f"{source} ({name})"
        if "question1" in split.column_names and "label" in split.column_names and set(split["label"]) == {-1}:
            logger.warning(f"{where} is left out, because its labels are hidden.")
            continue
        splits[_SPLITS.get(name, name)] = _in_arrow(split, columns, where)
    return splits


def _in_arrow(split: Dataset, columns: Columns, source: str) -> Dataset:
    """Check and convert every row, a batch at a time. The result is memory-mapped from the cache of `datasets`."""
    split, types, digest = split.with_format("arrow"), dict[str, Any](), hashlib.blake2b(digest_size=8)
    stored = (row for table in split.iter(_BATCH_ROWS) for row in from_table(table))
    rows = convert_rows(restored(enumerate(stored, 1), source), columns, source)
    while batch := _uniform(islice(rows, _BATCH_ROWS)):
        types |= {name: common_type(types.get(name), kind) for name, kind in column_types(batch).items()}
        digest.update(repr(batch).encode())  # the cached result is reused only for exactly these rows
    digest.update(repr(types).encode())
    layout = columns.layout(restore(next(from_table(split[:1]))))

    def convert(table: pyarrow.Table) -> pyarrow.Table:
        return to_table(_uniform(filter(None, (layout(restore(row)) for row in from_table(table)))), types)

    options = {"features": features_of(types), "new_fingerprint": digest.hexdigest(), "batch_size": _BATCH_ROWS}
    converted = split.map(convert, batched=True, remove_columns=split.column_names, **options).with_format(None)
    converted.info.features = features_of(types)
    return converted


def _dataset(given: Iterable[Row]) -> Dataset:
    types = column_types(rows := _uniform(given))
    return Dataset(to_table(rows, types), DatasetInfo(features=features_of(types)))


def _uniform(given: Iterable[Row]) -> list[Row]:
    """If one prompt is a conversation, all become conversations. If one row has a completion, all must have one."""
    rows = list(given)
    bare = [place_of(row, i) for i, row in enumerate(rows, 1) if "completion" not in row and not row.get("chosen")]
    if bare and any("completion" in row for row in rows):
        raise ValueError(f"{bare[0]} has no completion, though other rows have one.")
    is_mixed = len({isinstance(row["prompt"], list) for row in rows}) > 1
    return [as_conversation(row) for row in rows] if is_mixed else rows
