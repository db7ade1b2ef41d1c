"""Keeps track of which files in a folder this package wrote, so that it never deletes or replaces any other.

Each folder has a list of the files that were written there, with a digest of each. A file that is not listed, or that
has been edited since, belongs to the user.
"""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, count
from pathlib import Path

from .files import locked, sampled_digest
from .formats import read_record, write_record

logger = logging.getLogger(__name__)

# The Trainer pushes no name that begins with an underscore to the Hub.
LIST_FILE, REPLACED, SCRATCH = "_written.json", "_replaced", "_adding"
_SAMPLED_BLOCKS = 256  # a file of up to 4 MB is read whole


def own_files(folder: Path) -> list[Path]:
    """The listed files that are still as they were written."""
    listed = {folder / name: digest for name, digest in _listed(folder).items() if ".." not in Path(name).parts}
    inside = [path for path in listed if path.is_relative_to(folder) and path.is_file() and not path.is_symlink()]
    return [path for path in inside if listed[path] == _digest(path)]


def is_own(path: Path) -> bool:
    return _listed(path.parent).get(path.name) == _digest(path)


def record_own(folder: Path, paths: Iterable[Path]) -> None:
    """Add files that have just been written to the folder's list."""
    with _lock(folder):
        added = {_name(path, folder): _digest(path) for path in paths}
        write_record(folder / LIST_FILE, {"files": _listed(folder) | added})


def delete_own(folder: Path) -> None:
    """Delete the folder's own files and its list. A folder that is then empty is deleted too."""
    for path in [*own_files(folder), folder / LIST_FILE]:
        path.unlink(missing_ok=True)
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()


@contextmanager
def adding(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder. If the block finishes, its files move into `folder` and are listed there.

    A user's file with one of their names is moved into `_replaced`, except for a README, which stays in its place.
    """
    scratch = folder / SCRATCH
    with _lock(folder):
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            yield scratch
            if (folder / "README.md").exists():
                (scratch / "README.md").unlink(missing_ok=True)
            listed = _listed(folder)
            written = {_name(path, scratch): _digest(path) for path in files_in(scratch)}
            # A subfolder is replaced whole, because a loader would mix its earlier files with the new ones.
            targets = [folder / path.name for path in scratch.iterdir() if (folder / path.name).exists()]
            present = [_name(x, folder) for path in targets for x in (files_in(path) if path.is_dir() else [path])]
            others = [folder / x for x in present if _digest(folder / x) not in (listed.get(x), written.get(x))]
            if others:
                place = set_aside(folder, others)
                logger.warning(f"To make room, {', '.join(path.name for path in others)} moved to {place}.")
            write_record(folder / LIST_FILE, {"files": listed | written})
            for name in written:
                _move(scratch / name, folder / name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Move files and folders into `_replaced`, or into a numbered folder there if it exists. Returns their place."""
    places = chain([folder / REPLACED], (folder / REPLACED / str(number) for number in count(2)))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for path in paths:
        _move(path, place / path.relative_to(folder))
    return place


def files_in(folder: Path) -> list[Path]:
    """Every file in the folder and below it. Links are left out, because this package writes none."""
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def _listed(folder: Path) -> dict[str, str]:
    return read_record(folder / LIST_FILE)["files"] if (folder / LIST_FILE).is_file() else {}


def _lock(folder: Path) -> AbstractContextManager[None]:
    return locked(folder / f".{LIST_FILE}.lock")


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _digest(path: Path) -> str:
    return f"{path.stat().st_size} {sampled_digest([path], _SAMPLED_BLOCKS)}" if path.is_file() else "no file"


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.replace(target)
