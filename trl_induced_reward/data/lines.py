"""A text file's lines, one at a time and of bounded length."""

from collections.abc import Iterator
from pathlib import Path

from .layouts import MAX_ROW_CHARACTERS


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise ValueError(f"{path}, line {number}: it has more than {MAX_ROW_CHARACTERS:,} characters.")
                yield line
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
