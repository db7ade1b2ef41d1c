"""A long command's finished rows, kept beside its output until that is whole, so that a rerun goes on from them."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, tee
from pathlib import Path

from ..storage.files import locked
from .rows import Row

logger = logging.getLogger(__name__)

Work = Callable[[Iterable[Row]], Iterable[Row]]  # a result for each row, in order

_KEY = "input_digest"


@contextmanager
def journaled(output: Path | None, settings: object, work: Work) -> Iterator[Work]:
    """`work`, which is not repeated for rows that it finished under the same settings. Success deletes the journal."""
    if output is None:
        yield work
        return
    path = output.with_name(f"{output.name}.partial.jsonl")
    with locked(path.with_name(f".{path.name}.lock"), refusal=f"Another run is writing {output}."):
        try:
            yield partial(_resumed, path, settings, work)
        except (Exception, KeyboardInterrupt) as error:
            if path.is_file() and path.stat().st_size:
                error.add_note(f"The finished rows are in {path}, and the same command goes on from them.")
            else:
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)


def _resumed(path: Path, settings: object, work: Work, rows: Iterable[Row]) -> Iterator[Row]:
    def digest(row: Row) -> str:
        return hashlib.blake2b(repr((settings, row)).encode(), digest_size=8).hexdigest()

    rows, end, kept = iter(rows), 0, 0
    with path.open("a+b") as file:
        file.seek(0)
        for row in rows:
            line = file.readline()
            result = json.loads(line) if line.endswith(b"}\n") else {}  # a kill may have cut the last one
            if result.pop(_KEY, None) != digest(row):
                break
            end, kept = end + len(line), kept + 1
            yield result
        else:
            return
        if kept:
            logger.warning(f"Going on after the {kept:,} rows in {path}.")
        elif result:
            logger.warning(f"Starting again, because the rows in {path} are of another file, model or setting.")
        file.truncate(end)
        left, given = tee(chain([row], rows))
        for result, row in zip(work(given), left, strict=True):
            file.write(json.dumps({**result, _KEY: digest(row)}, default=str).encode() + b"\n")
            file.flush()
            yield result
