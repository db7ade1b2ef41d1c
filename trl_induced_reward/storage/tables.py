"""The format of the CSV and TSV files that the commands write.

A table cannot hold a list, and a spreadsheet runs text that looks like a formula. So a list is written as JSON, and
such text gets a leading apostrophe. The last column says which cells of each row were changed. A reader restores those
cells and no others, even after pandas or a spreadsheet has saved the file again.

Formats 1 to 3 had no such column. This adds it:

    python -m trl_induced_reward.storage.tables old.csv new.csv
"""

import csv
import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

Row = dict[str, Any]

ESCAPES_COLUMN = "induced_reward_escapes"
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads UTF-8 as a local code page

_TEXTS = ("prompt", "completion", "chosen", "rejected")
_FORMULA = re.compile(r"\s*[=+@-]")
_NUMBER = re.compile(r"\s*([+-]+|[+-]([\d.,]+(e[+-]?\d+)?%?|inf))\s*", re.IGNORECASE)  # or only a sign: neither runs

_EARLIER_LIST = re.compile(r"\[[\[{\"]")
_EARLIER_ESCAPE = re.compile(rf"'+({_FORMULA.pattern}|{_EARLIER_LIST.pattern})")
_EARLIER_SCORE_HEADERS = (("score", "tokens", "rewards", "advantages"), ("score", "answers", "sentences", "rewards"))


def escape(row: Row) -> Row:
    """The cells to write for a row, including the one that says how to restore the others."""
    cells: Row = {}
    escapes: dict[str, list[str]] = {}
    for name, value in row.items():
        if _could_run(name):
            name = f"'{name}"
            escapes.setdefault("heading", []).append(name)
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
            escapes.setdefault("json", []).append(name)
        elif isinstance(value, str) and _could_run(value):
            value = f"'{value}"
            escapes.setdefault("apostrophe", []).append(name)
        cells[name] = value
    return cells | {ESCAPES_COLUMN: json.dumps(escapes, ensure_ascii=False) if escapes else ""}


def _could_run(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def restore(cells: Any) -> Any:
    """Undo `escape`. A row without the column of escapes is returned as it is."""
    if not isinstance(cells, dict) or not (column := _escapes_column(cells)):
        return cells
    row = dict(cells)
    noted, renamed_to = row.pop(column), {key(name): name for name in row}
    try:
        escapes = json.loads(noted) if isinstance(noted, str) and noted.strip() else {}
        quoted, encoded, headings = (
            {name if name in row else renamed_to.get(key(name), name) for name in escapes.get(kind, ())}
            for kind in ("apostrophe", "json", "heading")
        )
    except (ValueError, AttributeError, TypeError):
        raise ValueError(f"its {ESCAPES_COLUMN} cell was edited. Restore it, or empty it") from None
    texts = {name: value for name, value in row.items() if isinstance(value, str)}
    for name in quoted & texts.keys():
        row[name] = texts[name].removeprefix("'")
    for name in encoded & texts.keys():
        try:
            row[name] = json.loads(texts[name]) if texts[name] else None
        except (ValueError, RecursionError):
            raise ValueError(f"its {name!r} cell no longer holds valid JSON") from None
    # A listed column may have been deleted, which is harmless. If it was renamed, its cell is still escaped.
    for name in sorted(texts.keys() - quoted - encoded):
        has_apostrophe = texts[name].startswith("'") and _could_run(texts[name][1:])
        renamed = quoted if has_apostrophe else encoded.intersection(_TEXTS) if _is_chat(texts[name]) else set()
        if gone := renamed - row.keys():
            raise ValueError(f"if {name!r} used to be {min(gone)!r}, rename it in the {ESCAPES_COLUMN} cells too")
    return {name.removeprefix("'") if name in headings else name: value for name, value in row.items()}


@lru_cache(1024)
def key(name: str) -> str:
    """A column's name without regard to letter case, spacing, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def _escapes_column(names: Iterable[str]) -> str | None:
    return next((name for name in names if key(name) == key(ESCAPES_COLUMN)), None)


def _is_chat(cell: str) -> bool:
    items = _earlier_list(cell)
    return bool(items) and all(isinstance(item, dict) and "role" in item for item in items)


def _earlier_list(cell: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if _EARLIER_LIST.match(cell) else []
    return []


def earlier_escapes(cells: dict[str, str]) -> str:
    """The cell of escapes for a row of format 1 to 3. It is empty if those formats left the row's text unchanged."""
    escapes = {
        "apostrophe": [name for name, cell in cells.items() if _EARLIER_ESCAPE.match(cell)],
        "json": [name for name, x in cells.items() if (_is_chat(x) if name in _TEXTS else _earlier_list(x))],
        "heading": [name for name in cells if _EARLIER_ESCAPE.match(name)],
    }
    return json.dumps(escapes, ensure_ascii=False) if any(escapes.values()) else ""


def could_be_earlier(header_line: str, header: list[str]) -> bool:
    """Whether a table begins as those of formats 1 to 3 did. pandas can be asked to write the same."""
    has_scores = "score" in header or "score_chosen" in header
    return has_scores and header_line.startswith(f'{BYTE_ORDER_MARK}"') and not _escapes_column(header)


def is_earlier_score_header(header: list[str]) -> bool:
    """Whether it has the four columns by which `induced-reward score` marked its files in formats 1 to 3."""
    return any(set(columns) <= set(header) for columns in _EARLIER_SCORE_HEADERS)


def upgrade(old: Path, new: Path) -> None:
    """Copy a table of format 1 to 3, and add the column of escapes."""
    csv.field_size_limit(2**31 - 1)
    separator = "\t" if old.suffix.lower() == ".tsv" else ","
    with old.open(encoding="utf-8-sig", newline="") as source, new.open("x", encoding="utf-8-sig", newline="") as copy:
        rows = csv.DictReader(source, delimiter=separator)
        writer = csv.DictWriter(copy, [*(rows.fieldnames or ()), ESCAPES_COLUMN], delimiter=separator)
        writer.writeheader()
        writer.writerows(row | {ESCAPES_COLUMN: earlier_escapes(row)} for row in rows)


if __name__ == "__main__":
    upgrade(*map(Path, sys.argv[1:]))
