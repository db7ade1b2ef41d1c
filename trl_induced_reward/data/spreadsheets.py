"""An Excel workbook as a table of what its cells show."""

import datetime
import logging
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from .layouts import key
from .rows import Formatted, Row
from .tables import HEADER_WITHIN, find_header, records

logger = logging.getLogger(__name__)

_NUMBER_FORMAT = re.compile(r"(?P<groups>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")
_DATE_FORMATS = {"yyyy-mm-dd": "%Y-%m-%d", "dd/mm/yyyy": "%d/%m/%Y", "mm/dd/yyyy": "%m/%d/%Y", "hh:mm": "%H:%M"}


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
        sheets = {
            sheet.title: enumerate(([_shown(x) for x in row] for row in sheet.rows), 1) for sheet in book.worksheets
        }
        openings = {title: list(islice(rows, HEADER_WITHIN)) for title, rows in sheets.items()}
        usable = [t for t, rows in openings.items() if any(key(x) in names for _, cells in rows for x in cells)]
        if len(usable) > 1:
            raise ValueError(
                f"{path} has data in several sheets ({', '.join(usable)}). Save the one to read by itself."
            )
        title, unshown = (usable or list(sheets))[0], set[str]()
        if header := find_header(path, {title: openings[title]}, names):
            for line, row in records(path, chain(dropwhile(header[1].__ne__, openings[title]), sheets[title])):
                yield line, row
                unshown.update(name for name, cell in row.items() if isinstance(cell, Formatted))
        if unshown:
            logger.warning(
                f"{path}: read as they are stored, not as they are shown: {', '.join(map(repr, sorted(unshown)))}."
            )


def _shown(cell: Any) -> str:
    value, form = cell.value, (cell.number_format or "General").replace("\\", "").removesuffix(";@")
    if isinstance(value, str | bool | None):
        return str(value).upper() if isinstance(value, bool) else value or ""
    if isinstance(value, datetime.date | datetime.time) and form.lower() in _DATE_FORMATS:
        return value.strftime(_DATE_FORMATS[form.lower()])
    if isinstance(value, int | float) and form in ("General", "@", ""):
        return f"{value:.15g}"
    if not isinstance(value, int | float) or not (parts := _NUMBER_FORMAT.fullmatch(form)):
        return Formatted(value)
    decimals, number = len(parts["decimals"] or ""), Decimal(f"{value:.15g}") * (100 if parts["percent"] else 1)
    number = number.quantize(Decimal(10) ** -decimals, ROUND_HALF_UP)
    width = len(parts["digits"]) + decimals + (decimals > 0) + (number < 0)
    return f"{number:0{width}{',' * bool(parts['groups'])}f}{parts['percent'] or ''}"
