"""Rows out, as JSON Lines or as a table that a spreadsheet opens as text."""

import csv
import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from ..storage.files import replacing
from .lines import read_lines
from .rows import Row

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MARK = "\ufeff"  # without it, Excel reads UTF-8 as a local code page
_ESCAPED = re.compile(r"'*(\s*[=+@-]|\[[\[{\"])")  # a formula, or text that would read back as a list


def check_output(path: Path | None, overwrite: bool, suffixes: Iterable[str] = (".jsonl", *_SEPARATORS)) -> None:
    if path is not None and path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")
    if path is not None and path.suffix.lower() not in suffixes:
        raise ValueError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if path is not None and path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


def write_rows(path: Path | None, rows: Iterable[Row]) -> None:
    """Stream rows to the file, which changes only once all are written, or to standard output."""
    if path is None:
        sys.stdout.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        return
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        if separator := _SEPARATORS.get(path.suffix.lower()):
            _write_table(file, rows, separator)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def _write_table(file: TextIO, rows: Iterable[Row], separator: str) -> None:
    file.write(_MARK)
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    header: list[str] = []
    for number, row in enumerate(rows, 1):
        if not header:
            header = list(row)
            writer.writerow(map(_cell, header))
        if extra := row.keys() - header:
            raise ValueError(f"Row {number} has the column {min(extra)!r} and the first has not. Write to .jsonl.")
        writer.writerow(_cell(row.get(name)) for name in header)


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and _ESCAPED.match(value) else value


def is_our_table(path: Path, separator: str) -> bool:
    """Ours begin with a byte-order mark and a quoted header."""
    first = next(read_lines(path, encoding="utf-8"), "")
    return bool(re.fullmatch(rf'{_MARK}"[^"]*"({re.escape(separator)}"[^"]*")*\n', first))


def unescaped(cell: str) -> Any:
    """The value that `_cell` wrote."""
    if cell.startswith("[") and _ESCAPED.match(cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell[1:] if cell.startswith("'") and _ESCAPED.match(cell) else cell
