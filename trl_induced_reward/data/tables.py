"""Tables as people save them: any usual separator, a title above the header, empty rows. Every cell stays text."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from .layouts import MAX_ROW_CHARACTERS, Row, key
from .lines import read_lines

Numbered = tuple[int, list[str]]

_SEPARATORS = (",", "\t", ";", "|")
_HEADER_WITHIN = 30
_GLUE_COLUMNS = {"qid1", "qid2"}


def read_delimited(path: Path, names: set[str]) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    opening = list(islice(read_lines(path), _HEADER_WITHIN))
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    candidates = [
        (_header_rank(cells, names), separator == usual, -index, separator, cells)
        for index, line in enumerate(opening)
        for separator in _SEPARATORS
        for cells in csv.reader([line.rstrip("\r\n")], delimiter=separator, skipinitialspace=True)
    ]
    if not candidates:
        return
    _, _, negative_index, separator, header = max(candidates)
    # GLUE and other exports write tabs with no quoting at all, so that a quotation mark is text.
    unquoted = separator == "\t" and '"' not in opening[-negative_index]
    literal = unquoted and (set(header) >= _GLUE_COLUMNS or not _quoting_holds(path, -negative_index))
    yield from _records(path, _cells(path, -negative_index, separator, literal), names)


def read_spreadsheet(path: Path, names: set[str]) -> Iterator[tuple[int, Row]]:
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise ValueError(f"Reading {path} needs the `spreadsheets` extra, or pip install openpyxl.") from None
    with path.open("rb") as file:
        try:
            book = load_workbook(file, read_only=True, data_only=True)
        except Exception as error:
            raise ValueError(f"{path} is not a spreadsheet that can be read: {error}") from None
        tables = {}
        for sheet in book.worksheets:
            rows = enumerate((["" if cell is None else str(cell) for cell in row] for row in sheet.values), 1)
            opening = list(islice(rows, _HEADER_WITHIN))
            ranks = [_header_rank(cells, names) for _, cells in opening]
            if ranks:
                tables[sheet.title] = (max(ranks), chain(opening[ranks.index(max(ranks)) :], rows))
        usable = [title for title, (rank, _) in tables.items() if rank[0]] or list(tables)[:1]
        if len(usable) > 1:
            raise ValueError(
                f"{path} has data in several sheets ({', '.join(usable)}). Save the one to read by itself."
            )
        for title in usable:
            yield from _records(path, tables[title][1], names)


def _header_rank(cells: list[str], names: set[str]) -> tuple[int, int]:
    """The header is the first row that names the most known columns or, failing that, has the most cells."""
    known = len({key(cell) for cell in cells} & names)
    return known, sum(bool(cell.strip()) for cell in cells) if not known or len(names) == 1 else 0


def _cells(path: Path, skip: int, separator: str, literal: bool) -> Iterator[Numbered]:
    lines = read_lines(path)
    header = next(islice(lines, skip, None))
    reader = csv.reader(
        chain([header], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{separator} " in header,
        strict=True,
    )
    line = skip + 1
    try:
        for cells in reader:
            yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. A quotation mark inside a cell must be doubled.") from None


def _quoting_holds(path: Path, skip: int) -> bool:
    """Whether quotation marks delimit cells. One that swallows a whole row of the table does not."""
    try:
        rows = (cells for _, cells in _cells(path, skip, "\t", literal=False))
        tabs = len(next(rows)) - 1
        return not any(tabs and "\n" in cell and cell.count("\t") >= tabs for cells in rows for cell in cells)
    except ValueError:
        return False


def _records(path: Path, rows: Iterable[Numbered], names: set[str]) -> Iterator[tuple[int, Row]]:
    rows = iter(rows)
    header = [cell.strip() for cell in next(rows)[1]]
    named = [name for name in header if name]
    listing = f"The columns are: {', '.join(map(repr, named))}."
    if len(set(named)) < len(named):
        raise ValueError(f"{path} has two columns of the same name. {listing}")
    width = max((i + 1 for i, name in enumerate(header) if name), default=0)
    for line, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                f"Text that holds the separator must be in quotation marks. {listing}"
            )
        if [cell.strip() for cell in cells[:width]] == header[:width]:
            raise ValueError(f"{path}, line {line}: the header occurs again. Remove it, or split the file there.")
        yield line, {name: cell.replace("\r\n", "\n") for name, cell in zip(header, cells, strict=False) if name}
