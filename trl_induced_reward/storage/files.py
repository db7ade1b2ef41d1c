"""Our own files: written whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK_FILE = "_running.lock"  # the Trainer pushes no name that begins with an underscore

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    target = Path(path)
    scratch = target.with_name(f".{target.name}.partial")  # one name, so that what a kill left is replaced
    with locked(target.with_name(f".{target.name}.lock")):
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Holds a lock file, and deletes it afterwards. If another process has it, waits, or else raises `refusal`.

    One process may nest it. The lock ends with the process, however that dies.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.resolve(), is_singleton=True, thread_local=False)
    try:
        lock.acquire(blocking=refusal is None)
    except Timeout:
        raise FileExistsError(refusal) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows deletes no open file, and there `release` does it
                os.unlink(lock.lock_file)
        lock.release()


def sole_use(folder: PathLike) -> AbstractContextManager[None]:
    """Refuses a folder that another process is using."""
    return locked(Path(folder) / _LOCK_FILE, f"Another run is using {folder}. Wait for it, or choose another place.")


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
