"""Keeps a long command's finished rows beside its output, so that an interrupted command can resume."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, tee
from pathlib import Path
from typing import Any

from ..storage.files import locked
from .rows import Row

logger = logging.getLogger(__name__)

Work = Callable[[Iterable[Row]], Iterable[Row]]  # a result for each row, in order

_DIGEST, _SIGNATURES = "induced_reward_digest", "server_signatures"  # only the first row has signatures
_OPENING = f'{{"{_DIGEST}'.encode()


@dataclass(frozen=True)
class Conditions:
    """What must be unchanged for finished rows to be reused."""

    settings: object  # compared by its repr
    signatures: list[Any]  # of served models, which match only up to rounding
    same_servers: Callable[[list[Any]], bool]

    def digest(self, row: Row) -> str:
        return hashlib.blake2b(repr((self.settings, row)).encode(), digest_size=8).hexdigest()


@contextmanager
def journaled(output: Path | None, conditions: Conditions, work: Work) -> Iterator[Work]:
    """Wrap `work` so that it skips the rows that it finished earlier. The journal is deleted on success."""
    if output is None:
        yield work
        return
    path = output.with_name(f"{output.name}.partial.jsonl")
    with locked(path.with_name(f".{path.name}.lock"), refusal=f"Another run is writing {output}."):
        _require_own(path)
        try:
            yield partial(_resumed, path, conditions, work)
        except (Exception, KeyboardInterrupt) as error:
            if path.is_file() and path.stat().st_size:
                error.add_note(f"The finished rows are in {path}, and the same command resumes from them.")
            else:
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)


def _require_own(path: Path) -> None:
    """Refuse a user's file that has the journal's name. A killed run may have left only the start of a line."""
    if path.exists():
        with path.open("rb") as file:
            line = file.readline()
        if _DIGEST.encode() not in line and not _OPENING.startswith(line):
            raise FileExistsError(f"This command would keep its progress in {path}. Move that file away first.")


def _resumed(path: Path, conditions: Conditions, work: Work, rows: Iterable[Row]) -> Iterator[Row]:
    rows, end, kept = iter(rows), 0, 0
    with path.open("a+b") as file:
        file.seek(0)
        for row in rows:
            line = file.readline()
            result = json.loads(line) if line.endswith(b"}\n") else {}  # a killed run may have cut its last line
            if result.pop(_DIGEST, None) != conditions.digest(row):
                break
            if not kept and conditions.signatures and not conditions.same_servers(result.pop(_SIGNATURES)):
                break
            end, kept = end + len(line), kept + 1
            yield result
        else:
            return
        if kept:
            logger.warning(f"Resuming after the {kept:,} rows in {path}.")
        elif result:
            logger.warning(f"Starting again, because the rows in {path} come from another file, model or setting.")
        file.truncate(end)
        left, given = tee(chain([row], rows))
        for number, (result, row) in enumerate(zip(work(given), left, strict=True), kept):
            entry = {_DIGEST: conditions.digest(row), **result}
            if not number and conditions.signatures:
                entry[_SIGNATURES] = conditions.signatures
            file.write(json.dumps(entry, default=str).encode() + b"\n")
            file.flush()
            yield result
