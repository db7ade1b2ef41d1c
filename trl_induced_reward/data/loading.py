"""`load_text_dataset`: a file, two parallel files, a folder of splits or a Hub name."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from inspect import getsource
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset, DatasetDict, Features, load_dataset, load_from_disk
from datasets.fingerprint import Hasher

from ..storage.files import PathLike
from ..text.messages import printable
from .layouts import Columns
from .lines import kind_of
from .readers import READERS, convert_rows, is_readable, read_parallel, read_rows
from .rows import Row, is_undesirable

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
    columns = Columns(prompt_column, completion_column)
    if isinstance(source, tuple | list):
        return DatasetDict(train=_dataset(read_parallel(*map(Path, source)), str(source[0])))
    path = Path(source).expanduser()
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _converted(load_from_disk(path), columns, str(path))
    if path.is_dir():
        return _folder(path, columns)
    if path.exists() or kind_of(path) in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(source)):
        return DatasetDict(train=_dataset(read_rows(path, columns), str(path)))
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
        names = ", ".join(skipped[:_NAMED]) + f" and {len(skipped) - _NAMED} more" * (len(skipped) > _NAMED)
        logger.warning(printable(f"{folder}: skipped what is not a data file named after a split: {names}."))
    splits = DatasetDict()
    for split, paths in files.items():
        if len({re.sub(r"\d+", "", path.name) for path in paths}) > 1:
            raise ValueError(f"{folder} has several files for {split}: {', '.join(p.name for p in paths)}. Keep one.")
        own = Columns(columns.prompt) if split == "unlabeled" else columns
        splits[split] = _dataset(chain.from_iterable(read_rows(path, own) for path in paths), str(paths[0]))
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
    split, layout, schemas = split.with_format(None), columns.layout(split[0], source) if len(split) else None, []
    rows = _desirable(convert_rows(enumerate(split, 1), columns, source), source)
    for batch in iter(lambda: list(islice(rows, _BATCH_ROWS)), []):
        schemas.append(_table(batch, source).schema)
    assert layout
    try:
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
    except pyarrow.ArrowException:
        raise ValueError(f"{source}: a column mixes values of different kinds.") from None

    def convert(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        read = (layout(dict(zip(batch, values, strict=True))) for values in zip(*batch.values(), strict=True))
        kept = [row for row in read if row is not None and not is_undesirable(row)]
        return {name: [row.get(name) for row in kept] for name in schema.names}

    options = {
        "features": Features.from_arrow_schema(schema),
        "new_fingerprint": Hasher.hash((split._fingerprint, layout, getsource(sys.modules[is_undesirable.__module__]))),
    }
    return split.map(convert, batched=True, batch_size=_BATCH_ROWS, remove_columns=split.column_names, **options)


def _desirable(rows: Iterable[Row], source: str) -> Iterator[Row]:
    kept = left_out = 0
    for row in rows:
        left_out += is_undesirable(row)
        if not is_undesirable(row):
            kept += 1
            yield row
    if left_out and not kept:
        raise ValueError(f"{source} has only completions whose label is false.")
    if left_out:
        logger.warning(f"{source}: kept {kept:,} rows, and left out {left_out:,} whose label is false.")


def _dataset(rows: Iterable[Row], source: str) -> Dataset:
    return Dataset(_table(list(_desirable(rows, source)), source))


def _table(rows: list[Row], source: str) -> pyarrow.Table:
    arrays = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        bare = (number for number, row in enumerate(rows, 1) if row.get(name) is None and not row.get("chosen"))
        if name == "completion" and (number := next(bare, None)):
            raise ValueError(f"{source}: row {number} has no completion, though others have.")
        try:
            arrays[name] = pyarrow.array([row.get(name) for row in rows])
        except (pyarrow.ArrowException, OverflowError):
            raise ValueError(f"{source}: the column {name!r} mixes values of different kinds.") from None
    return pyarrow.table(arrays)
