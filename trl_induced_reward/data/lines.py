"""Reads a text file, which may be gzipped, one line at a time. A line's length is limited."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_ROW_CHARACTERS = 5_000_000


def kind_of(path: Path) -> str:
    """The file's suffix, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(path: Path, limit: int | None = MAX_ROW_CHARACTERS, **options: Any) -> Iterator[str]:
    """Yield each line with its own ending, so that a carriage return inside a quoted cell is kept."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", **{"encoding": "utf-8-sig", "newline": "", **options}) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1 if limit else -1), ""), 1):
                if limit and len(line) > limit:
                    raise ValueError(f"{path}, line {number}: it has more than {limit:,} characters.")
                yield line
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise ValueError(f"{path} is cut short, or is not a gzip file.") from None


def text_lines(path: Path) -> Iterator[str]:
    """Lines without their endings. A lone carriage return is text, unless the file has no other line ends."""
    for number, line in enumerate(read_lines(path, newline="\n")):
        if number or line.endswith("\n"):
            yield line.removesuffix("\n").removesuffix("\r")
        else:
            yield from line.removesuffix("\r").split("\r")
