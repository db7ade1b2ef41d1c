"""Streams a file's rows as `prompt` and `completion`. Any row that is left out is counted in a warning."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

from pyarrow import ArrowInvalid, parquet

from ..storage.tables import restore
from ..text.messages import printable
from .arrow import from_table
from .layouts import Columns, Layout
from .lines import kind_of, read_lines, text_lines
from .rows import Placed, Row, check_size
from .spreadsheets import read_spreadsheet
from .tables import read_delimited

logger = logging.getLogger(__name__)

Numbered = Iterator[tuple[int, Row]]

_BINARY = (".parquet", ".xlsx")


def reader_for(path: Path) -> Callable[[Path, set[str]], Numbered]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if not is_readable(path):
        raise ValueError(f"{path} has an unknown file type. Use one of: {', '.join(READERS)}. Text may be gzipped.")
    return lambda path, names: restored(READERS[kind_of(path)](path, names), str(path))


def restored(rows: Iterable[tuple[int, Row]], source: str) -> Numbered:
    """Undo the escapes that a table of ours lists, in whichever format that table has since been saved."""
    for number, row in rows:
        try:
            yield number, restore(row)
        except ValueError as error:
            raise ValueError(f"{source}, {'line' if _has_lines(Path(source)) else 'row'} {number}: {error}.") from None


def _has_lines(path: Path) -> bool:
    return kind_of(path) in (".jsonl", ".csv", ".tsv", ".txt")


def is_readable(path: Path) -> bool:
    return kind_of(path) in READERS and (kind_of(path) not in _BINARY or path.suffix.lower() != ".gz")


def read_rows(path: Path, columns: Columns | None = None) -> Iterator[Row]:
    columns, unit = columns or Columns(), "line" if _has_lines(path) else "row"
    return convert_rows(reader_for(path)(path, columns.header_names), columns, str(path), unit)


def convert_rows(rows: Iterable[tuple[int, Row]], columns: Columns, source: str, unit: str = "row") -> Iterator[Row]:
    layouts: dict[tuple[str, ...], Layout] = {}
    kept = skipped = 0
    for number, row in rows:
        where = f"{source}, {unit} {number}"
        if not isinstance(row, dict):
            raise ValueError(f"{where}: expected an object with named fields, not {row!r:.60}.")
        try:
            check_size(row)
            layout = layouts.get(tuple(row)) or columns.layout(row)
            converted = layout(row)
        except ValueError as error:
            listing = ", ".join(map(repr, row))
            raise ValueError(f"{where}: {str(error).rstrip('.')}. The columns are: {listing}.") from None
        if tuple(row) not in layouts:
            if layout not in layouts.values() and (taken := layout.describe(list(row))):
                logger.warning(printable(f"{where if layouts else source}: {taken}"))
            layouts[tuple(row)] = layout
        if converted is None:
            skipped += 1
        else:
            kept += 1
            yield Placed(converted, where)
    if skipped:
        logger.warning(f"{source}: kept {kept:,} pairs marked as duplicates, and left out {skipped:,} others.")
    if not kept:
        raise ValueError(f"{source} has no rows.")


def read_parallel(prompts: Path, completions: Path) -> Iterator[Row]:
    def rows() -> Numbered:
        lines = zip_longest(text_lines(prompts), text_lines(completions), fillvalue="")
        for number, (prompt, completion) in enumerate(lines, 1):
            if bool(prompt.strip()) != bool(completion.strip()):
                raise ValueError(f"{prompts} and {completions} are not parallel: line {number} has text in only one.")
            if prompt.strip():
                yield number, {"prompt": prompt, "completion": completion}

    return convert_rows(rows(), Columns(), str(prompts), "line")


def _read_text(path: Path, names: set[str]) -> Numbered:
    """Each line is a prompt. In DailyDialog's layout each line is a dialogue, and successive turns make pairs."""
    for number, line in enumerate(text_lines(path), 1):
        if "__eou__" in line:
            turns = [re.sub(r" (?=[,.?!;:])| (?=’)|(?<=’) ", "", turn).strip() for turn in line.split("__eou__")]
            yield from ((number, {"prompt": a, "completion": b}) for a, b in pairwise(filter(None, turns)))
        elif line.strip():
            yield number, {"prompt": line}


def _parse(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise ValueError(f"{path}, line {first_line}: it is nested too deep.") from None


def _read_json_lines(path: Path, names: set[str]) -> Numbered:
    return ((n, _parse(line, path, n)) for n, line in enumerate(text_lines(path), 1) if line.strip())


def _read_json(path: Path, names: set[str]) -> Numbered:
    """Reads a list of rows, which may stand under one key. `datasets` also saves JSON Lines under this suffix."""
    text = "".join(read_lines(path, limit=None, newline=None))
    if re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text) or not text.strip():
        return _read_json_lines(path, names)
    document = _parse(text, path)
    if isinstance(document, dict) and not names & document.keys():
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else document
    return enumerate(document if isinstance(document, list) else [document], 1)


def _read_parquet(path: Path, names: set[str]) -> Numbered:
    try:
        batches = parquet.ParquetFile(path).iter_batches(1024)
    except ArrowInvalid as error:
        raise ValueError(f"{path} is not a Parquet file: {error}") from None
    return enumerate((row for batch in batches for row in from_table(batch)), 1)


READERS: dict[str, Callable[[Path, set[str]], Numbered]] = {
    ".jsonl": _read_json_lines,
    ".json": _read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": _read_parquet,
    ".xlsx": read_spreadsheet,
    ".txt": _read_text,
}
