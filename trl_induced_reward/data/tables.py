"""Reads CSV and TSV files with any usual separator, a title above the header, or empty rows. Cells stay text."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..storage.tables import ESCAPES_COLUMN, could_be_earlier, earlier_escapes, is_earlier_score_header, key
from .lines import MAX_ROW_CHARACTERS, kind_of, read_lines
from .rows import Row

logger = logging.getLogger(__name__)

Numbered = tuple[int, list[str]]

_SEPARATORS = (",", "\t", ";", "|")
HEADER_WITHIN = 30
_GLUE_COLUMNS = {"qid1", "qid2"}


def read_delimited(path: Path, names: set[str]) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    usual, opening = "\t" if kind_of(path) == ".tsv" else ",", list(islice(read_lines(path), HEADER_WITHIN))
    readings = {
        x: list(_numbered(csv.reader(opening, delimiter=x, skipinitialspace=True))) for x in (usual, *_SEPARATORS)
    }
    if (header := find_header(path, readings, names)) is None:
        return
    separator, (line, cells) = header
    # GLUE and other exports write tabs with no quoting at all, so that a quotation mark is text.
    literal = separator == "\t" and '"' not in opening[line - 1]
    literal = literal and (set(cells) >= _GLUE_COLUMNS or not _quoting_holds(path, line))
    spaced = f"{separator} " in re.sub(r'"[^"]*"', "name", opening[line - 1])  # as in "prompt, completion"
    rows = records(path, _cells(path, line, separator, literal, spaced))
    is_unclear = could_be_earlier(next(read_lines(path, encoding="utf-8")), cells) and _has_bare_decimal(path)
    for line, row in rows:
        if is_unclear and (escapes := earlier_escapes(row)):
            if not is_earlier_score_header(cells):
                raise ValueError(
                    f"{path}, line {line}: a leading apostrophe or a JSON list here may be text, or may be an escape "
                    "that trl-induced-reward 0.3 or earlier wrote. If it wrote this file, convert the file with "
                    f"`python -m trl_induced_reward.storage.tables {path} NEW{kind_of(path)}`. Otherwise save the file "
                    f"without a byte-order mark, or add an empty column named {ESCAPES_COLUMN}."
                )
            row[ESCAPES_COLUMN] = escapes
        yield line, row


def _has_bare_decimal(path: Path) -> bool:
    """Earlier releases wrote each score as a decimal number without quotation marks."""
    return any(re.search(r"[,\t]-?\d+(\.\d|e-\d)", line) for line in read_lines(path))


def find_header(path: Path, readings: dict[str, list[Numbered]], names: set[str]) -> tuple[str, Numbered] | None:
    """The header is the first row that names a known column, or else the widest row. Only a title may precede it."""
    rows = [(how, row) for how, reading in readings.items() for row in reading if _width(row)]
    rows.sort(key=lambda entry: (entry[1][0], -_width(entry[1])))
    known = [(how, row) for how, row in rows if names & {key(cell) for cell in row[1]}]
    if not known:
        return max(rows, key=lambda entry: _width(entry[1]), default=None)
    how, header = known[0]
    following = next((row[0] for _, row in rows if row[0] > header[0]), None)
    if _width(header) == 1:  # this row may be a title, such as "Prompt"
        how, header = next((entry for entry in known if entry[1][0] == following and _width(entry[1]) > 1), known[0])
    above = [row for row in readings[how] if row[0] < header[0] and _width(row)]
    alike = [row for row in above if _width(row) >= _width(header)]
    if len(alike) > 1 and above[-1][0] == header[0] - 1:
        raise ValueError(
            f"{path}: line {header[0]} looks like the header, and the lines above it like rows. If line {alike[0][0]} "
            f"is the header ({', '.join(map(repr, alike[0][1]))}), name its column with prompt_column."
        )
    if above:
        logger.warning(f"{path}: the header is line {header[0]}. The lines above it are skipped as a title.")
    return how, header


def records(path: Path, rows: Iterable[Numbered]) -> Iterator[tuple[int, Row]]:
    rows = iter(rows)
    header = [cell.strip() for cell in next(rows)[1]]
    named = [name for name in header if name]
    listing = f"The columns are: {', '.join(map(repr, named))}."
    if len(set(named)) < len(named):
        raise ValueError(f"{path} has two columns of the same name. {listing}")
    width = max((i + 1 for i, name in enumerate(header) if name), default=0)
    for line, cells in filter(_width, rows):
        if len(cells) < width or _width((line, cells[width:])):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                f"Put text that holds the separator in quotation marks, or remove a line that is not a row. {listing}"
            )
        if [cell.strip() for cell in cells[:width]] == header[:width]:
            raise ValueError(f"{path}, line {line}: the header occurs again. Remove it, or split the file there.")
        # A cell without a heading is kept too, unless it is empty or the row number that pandas writes first.
        unnamed = {f"column {i}": x for i, x in enumerate(cells[:width], 1) if not header[i - 1] and x.strip()}
        if cells[0].isdigit():
            unnamed.pop("column 1", None)
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name} | unnamed


def _width(row: Numbered) -> int:
    return sum(bool(cell.strip()) for cell in row[1])


def _numbered(reader: Any, first: int = 1) -> Iterator[Numbered]:
    line = first
    for cells in reader:
        yield line, cells
        line = first + reader.line_num


def _cells(path: Path, first: int, separator: str, literal: bool = False, spaced: bool = False) -> Iterator[Numbered]:
    lines, done = islice(read_lines(path), first - 1, None), 0
    quote = None if literal else '"'
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=True)
    try:
        for row in _numbered(reader, first):
            yield row
            done = reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {first + done}: {error}. A quotation mark in a cell must be doubled.") from None


def _quoting_holds(path: Path, first: int) -> bool:
    """Whether every row has the right number of cells when quotation marks are read as pandas writes them."""
    with suppress(ValueError):
        rows = records(path, _cells(path, first, "\t"))
        if joined := [line for line, row in rows if any("\t" in x and "\n" in x for x in row.values())]:
            logger.warning(f"{path}, line {joined[0]}: the tabs and lines in quotation marks are read as one cell.")
        return True
    return False
