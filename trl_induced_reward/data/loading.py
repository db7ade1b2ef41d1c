"""`load_text_dataset`: a file, two parallel files, a folder of splits or a Hub name."""

import logging
import os
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

from ..storage import PathLike
from .layouts import Columns, Row
from .readers import READERS, convert_rows, read_parallel, read_rows

logger = logging.getLogger(__name__)

_SPLITS = {"train": "train", "test": "test", "unlabeled": "unlabeled", "unlabelled": "unlabeled"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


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
    if path.exists() or path.suffix.lower() in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(source)):
        return DatasetDict(train=_dataset(read_rows(path, columns), str(path)))
    return _converted(load_dataset(os.fspath(source), **kwargs), columns, os.fspath(source))


def _folder(folder: Path, columns: Columns) -> DatasetDict:
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        named = [_SPLITS[word] for word in re.findall(r"[a-z]+", path.stem.lower()) if word in _SPLITS]
        if named and path.suffix.lower() in READERS and not path.name.startswith((".", "~")):
            files.setdefault("unlabeled" if "unlabeled" in named else named[0], []).append(path)
    if not files:
        raise ValueError(f"{folder} has no file named after a split, such as train.jsonl or test.csv.")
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
        splits[_SPLITS.get(name, name)] = _dataset(convert_rows(enumerate(split, 1), columns, where), where)
    return splits


def _dataset(rows: Iterable[Row], source: str) -> Dataset:
    table = list(rows)
    arrays = {}
    for name in dict.fromkeys(name for row in table for name in row):
        values = [row.get(name) for row in table]
        bare = (number for number, row in enumerate(table, 1) if row.get(name) is None and not row.get("chosen"))
        if name == "completion" and (number := next(bare, None)):
            raise ValueError(f"{source}: row {number} has no completion, though others have.")
        try:
            arrays[name] = pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError):
            raise ValueError(f"{source}: the column {name!r} mixes values of different kinds.") from None
    return Dataset(pyarrow.table(arrays))
