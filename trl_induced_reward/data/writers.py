"""Rows out, as JSON Lines or as a table that a spreadsheet opens as text."""

import csv
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from ..storage import replacing
from .layouts import Row

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_output(path: Path | None, overwrite: bool, suffixes: Iterable[str] = (".jsonl", *_SEPARATORS)) -> None:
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
    file.write("\ufeff")  # without the mark, Excel reads UTF-8 as a local code page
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
    starts_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if starts_formula else value
