"""Rows out, as JSON Lines or as a table that a spreadsheet opens as text."""

import csv
import json
import pickle
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TextIO

from ..storage.files import replacing
from .lines import read_lines
from .rows import REPLIES, Row

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_TEXTS = ("prompt", *REPLIES)
_MARK = "\ufeff"  # without it, Excel reads UTF-8 as a local code page
_FORMULA = re.compile(r"\s*[=+@-]")
_NUMBER = re.compile(r"\s*([+-]+|[+-]([\d.,]+(e[+-]?\d+)?%?|inf))\s*", re.IGNORECASE)  # or a dash: neither can run
_JSON_LIST = re.compile(r"\[[\[{\"]")
_GUARDED = re.compile(rf"'+({_FORMULA.pattern}|{_JSON_LIST.pattern})")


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


@contextmanager
def spooled(rows: Iterable[Row]) -> Iterator[tuple[int, list[str], Iterator[Row]]]:
    """The number of rows, all their columns, and the rows again. They wait in a nameless file, not in memory."""
    with TemporaryFile() as file:
        count, columns = 0, dict[str, None]()
        for row in rows:
            pickle.dump(row, file)
            count, columns = count + 1, columns | dict.fromkeys(row)
        file.seek(0)
        yield count, list(columns), (pickle.load(file) for _ in range(count))


def _write_table(file: TextIO, rows: Iterable[Row], separator: str) -> None:
    file.write(_MARK)
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    with spooled(rows) as (_, header, rows):
        writer.writerow(_escaped(name) for name in header)
        writer.writerows([_escaped(row.get(name), name) for name in header] for row in rows)


def _escaped(value: Any, column: str = "") -> Any:
    """An apostrophe goes before text that a spreadsheet could run, or that would read back as something else."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str):
        return value
    is_formula = _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    is_chat = column in _TEXTS and isinstance(unescaped(value, column), list)
    return f"'{value}" if is_formula or is_chat or _GUARDED.match(value) else value


def unescaped(cell: str, column: str = "") -> Any:
    """The value of a cell in a table that we wrote. The only lists that a prompt or a reply holds are of messages."""
    if _JSON_LIST.match(cell):
        with suppress(ValueError, RecursionError):
            items = json.loads(cell)
            if column not in _TEXTS or all(isinstance(item, dict) and "role" in item for item in items):
                return items
    return cell[1:] if _GUARDED.match(cell) else cell


def is_our_table(path: Path, separator: str) -> bool:
    """Ours have a byte-order mark, a quoted header and a column of scores, which unlike the text are not quoted."""
    lines = read_lines(path, encoding="utf-8")
    first = next(lines)
    header = next(csv.reader([first.removeprefix(_MARK)], delimiter=separator))
    scores = [i for i, name in enumerate(header) if name in ("score", "score_chosen")]
    if not scores or not first.startswith(f'{_MARK}"'):
        return False
    # `csv` reads unquoted cells as numbers, so booleans, which we do not quote either, are made into one.
    numeric = (re.sub("True|False", "0", line) for line in lines)
    with suppress(ValueError, IndexError, csv.Error):
        rows = csv.reader(numeric, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        return any(isinstance(row[scores[-1]], float) for row in rows if row)
    return False
