"""Reads an Excel workbook as a table of the text that its cells show."""

import datetime
import logging
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..storage.tables import key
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
    try:
        values, formulas = (load_workbook(BytesIO(path.read_bytes()), True, data_only=x) for x in (True, False))
    except Exception as error:
        raise ValueError(f"{path} is not a spreadsheet that can be read: {error}") from None
    sheets = {sheet.title: _rows(sheet, formulas[sheet.title]) for sheet in values.worksheets}
    openings = {title: list(islice(rows, HEADER_WITHIN)) for title, rows in sheets.items()}
    usable = [t for t, rows in openings.items() if any(key(x) in names for _, cells in rows for x in cells)]
    if len(usable) > 1:
        raise ValueError(f"{path} has data in several sheets ({', '.join(usable)}). Save the one to read by itself.")
    title, unshown = (usable or list(sheets))[0], set[str]()
    if header := find_header(path, {title: openings[title]}, names):
        for line, row in records(path, chain(openings[title][header[1][0] - 1 :], sheets[title])):
            yield line, row
            unshown.update(repr(name) for name, cell in row.items() if isinstance(cell, Formatted))
    if unshown:
        logger.warning(f"{path}: read as they are stored, not as they are shown: {', '.join(sorted(unshown))}.")


def _rows(values: Any, formulas: Any) -> Iterator[tuple[int, list[str]]]:
    for line, cells in enumerate(zip(values.rows, formulas.values, strict=True), 1):
        yield line, list(map(_shown, *cells))


def _shown(cell: Any, formula: Any) -> str:
    value, form = cell.value, (cell.number_format or "General").replace("\\", "").removesuffix(";@")
    if value is None:  # pandas stores text that begins with "=" as a formula without a result
        return formula if isinstance(formula, str) and cell.data_type == "n" else ""
    if isinstance(value, str | bool):
        return value.replace("_x000D_", "\r") if isinstance(value, str) else str(value).upper()
    if isinstance(value, datetime.date | datetime.time) and form.lower() in _DATE_FORMATS:
        return value.strftime(_DATE_FORMATS[form.lower()])
    if isinstance(value, int | float) and form in ("General", "@", ""):
        return f"{value:.15g}"
    if not isinstance(value, int | float) or not (parts := _NUMBER_FORMAT.fullmatch(form)):
        return Formatted(value)
    decimals, number = len(parts["decimals"] or ""), Decimal(f"{value:.15g}") * (100 if parts["percent"] else 1)
    number = number.quantize(Decimal(10) ** -decimals, ROUND_HALF_UP)
    width = len(parts["digits"]) + decimals + (decimals > 0) + (number < 0)
    return f"{number:0{width}{',' if parts['groups'] else ''}f}{parts['percent'] or ''}"
