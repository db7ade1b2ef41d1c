"""Writes a file whole or not at all, and locks files and folders against other processes."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK_FILE = "_running.lock"  # the Trainer pushes no name that begins with an underscore
_BLOCK_BYTES = 2**14

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    target = Path(path)
    scratch = target.with_name(f".{target.name}.partial")  # a fixed name, so a killed run's file is reused
    with locked(target.with_name(f".{target.name}.lock")):
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock file, and delete it afterwards.

    If another process holds the lock, this waits, or raises an error with the message `refusal` if one is given. One
    process may take the same lock several times. The lock ends when the process does, even if that is killed.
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
            with suppress(OSError):  # Windows cannot delete an open file, so there `release` deletes it
                os.unlink(lock.lock_file)
        lock.release()


def sole_use(folder: PathLike) -> AbstractContextManager[None]:
    """Lock a folder, or refuse it if another process is using it."""
    return locked(Path(folder) / _LOCK_FILE, f"Another run is using {folder}. Wait for it, or choose another place.")


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def sampled_digest(paths: Iterable[Path], blocks: int) -> str:
    """A quick digest, from this many evenly spaced blocks of each file."""
    hashed = hashlib.blake2b(digest_size=6)
    for path in paths:
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // blocks, _BLOCK_BYTES)):
                file.seek(start)
                hashed.update(file.read(_BLOCK_BYTES))
    return hashed.hexdigest()
