"""`load_text_dataset`: a file, two parallel files, a folder of splits or a Hub name."""

import hashlib
import logging
import os
import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset, DatasetDict, Features, load_dataset, load_from_disk

from ..storage.files import PathLike
from ..text.messages import printable
from .layouts import Columns
from .lines import kind_of
from .readers import READERS, convert_rows, is_readable, read_parallel, read_rows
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
        prompt_column: The prompts' column, where its name is not a usual one.
        completion_column: Likewise for the completions.
        kwargs: For `datasets.load_dataset`, such as the `name` of a Hub data set's configuration.
    """
    splits = load_all_rows(source, Columns(prompt_column, completion_column), **kwargs)
    return DatasetDict({name: desirable(split, f"{source} ({name})") for name, split in splits.items()})


def desirable(split: Dataset, source: str) -> Dataset:
    """The rows that may be trained on: all but the completions whose label is false."""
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
    """As `load_text_dataset`, but with the rows whose label is false too."""
    if isinstance(source, tuple | list):
        return DatasetDict(train=Dataset(_table(read_parallel(*map(Path, source)))))
    path = Path(source).expanduser()
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _converted(load_from_disk(path), columns, str(path))
    if path.is_dir():
        return _folder(path, columns)
    if path.exists() or kind_of(path) in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(source)):
        return DatasetDict(train=Dataset(_table(read_rows(path, columns))))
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
        logger.warning(printable(f"{folder}: skipped what is not a data file named after a split: {names}."))
    splits = DatasetDict()
    for split, paths in files.items():
        if len({re.sub(r"\d+", "", path.name) for path in paths}) > 1:
            raise ValueError(f"{folder} has several files for {split}: {', '.join(p.name for p in paths)}. Keep one.")
        own = replace(columns, completion=None) if split == "unlabeled" else columns
        splits[split] = Dataset(_table(chain.from_iterable(read_rows(path, own) for path in paths)))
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
    """Every row is checked, a batch at a time. The result maps the same files, or new ones in `datasets`' cache."""
    split, schemas, digest = split.with_format(None), [], hashlib.blake2b(digest_size=8)
    rows = convert_rows(enumerate(split, 1), columns, source)
    while batch := list(islice(rows, _BATCH_ROWS)):
        schemas.append(_table(batch).schema)
        digest.update(repr(batch).encode())  # the cached result is reused only for exactly these rows
    try:
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
    except pyarrow.ArrowException as error:
        raise ValueError(f"{source}: a column mixes values of different kinds. {error}") from None
    layout = columns.layout(split[0])

    def convert(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        read = (layout(dict(zip(batch, values, strict=True))) for values in zip(*batch.values(), strict=True))
        kept = [row for row in read if row is not None]
        return {name: [row.get(name) for row in kept] for name in schema.names}

    options = {"features": Features.from_arrow_schema(schema), "new_fingerprint": digest.hexdigest()}
    return split.map(convert, batched=True, batch_size=_BATCH_ROWS, remove_columns=split.column_names, **options)


def _table(given: Iterable[Row]) -> pyarrow.Table:
    rows = list(given)
    places = [place_of(row, number) for number, row in enumerate(rows, 1)]
    if len({isinstance(row["prompt"], list) for row in rows}) > 1:  # as where only some rows have a system message
        rows = [as_conversation(row) for row in rows]
    bare = [place for place, row in zip(places, rows, strict=True) if "completion" not in row and not row.get("chosen")]
    if bare and any("completion" in row for row in rows):
        raise ValueError(f"{bare[0]} has no completion, though other rows have.")
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}
    arrays = {name: _array(values) for name, values in columns.items()}
    if name := next((name for name, array in arrays.items() if array is None), None):
        first = bisect_left(range(len(rows)), True, key=lambda last: _array(columns[name][: last + 1]) is None)
        raise ValueError(f"{places[first]}: {name!r} holds a kind of value that does not fit the rest of its column.")
    return pyarrow.table(arrays)


def _array(values: list[Any]) -> pyarrow.Array | None:
    try:
        return pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return None
