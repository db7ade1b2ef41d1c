"""Writes rows as JSON Lines, or as a table that is safe to open in a spreadsheet."""

import csv
import json
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import TextIO

from ..storage.files import replacing
from ..storage.tables import BYTE_ORDER_MARK, ESCAPES_COLUMN, escape
from .rows import Row

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_output(path: Path | None, overwrite: bool, inputs: Iterable[Path | str | None], suffix: str = "") -> None:
    """Refuse a bad output file before any work. Without a `suffix`, it is a file for `write_rows`."""
    if path is None:
        return
    suffixes = [suffix] if suffix else [".jsonl", *_SEPARATORS]
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if path.exists() and any(name and Path(name).exists() and path.samefile(name) for name in inputs):
        raise ValueError(f"This command reads {path}, so it cannot replace that file. Choose another output.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


def write_rows(path: Path | None, rows: Iterable[Row]) -> None:
    """Stream rows to a file, or to standard output. The file is replaced only after the last row is written."""
    if path is None:
        sys.stdout.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        return
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        if separator := _SEPARATORS.get(path.suffix.lower()):
            _write_table(file, rows, separator)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


@contextmanager
def spooled(rows: Iterable[Row]) -> Iterator[tuple[int, list[str], Iterator[Row]]]:
    """Yield the number of rows, their columns, and the rows again. The rows wait on disk, not in memory."""
    with TemporaryFile() as file:
        count, columns = 0, dict[str, None]()
        for row in rows:
            pickle.dump(row, file)
            count, columns = count + 1, columns | dict.fromkeys(row)
        file.seek(0)
        yield count, list(columns), (pickle.load(file) for _ in range(count))


def _write_table(file: TextIO, rows: Iterable[Row], separator: str) -> None:
    file.write(BYTE_ORDER_MARK)
    with spooled(map(escape, rows)) as (_, columns, rows):
        header = sorted(columns, key=lambda name: name == ESCAPES_COLUMN)
        writer = csv.DictWriter(file, header, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(rows)
