"""Writes a model's folder so that it opens whole or not at all, and survives a power cut."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxserve.errors import InputFileError
from jaxserve.utils.checks import require_local

_DRAFT = ".jaxserve-draft-"
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS  # As on some network file systems.
_LAST_FILE = "config.json"  # Nothing opens a folder that lacks it.


def check_new_folder(target: str | os.PathLike[str]) -> Path:
    require_local(target)
    path = Path(target).expanduser().resolve()
    with _explaining_failure(path):
        if path.exists() and not (path.is_dir() and all(map(_is_litter, path.iterdir()))):
            raise InputFileError(f"{path} exists already, and is not empty: name a new folder")
    return path


@contextmanager
def new_folder(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a hidden folder, whose contents become `target`'s once they are all on disk.

    A target that exists stays the folder that it is, as a mount point or a working directory must.
    """
    path = check_new_folder(target)
    exists = path.exists()
    draft = (path if exists else path.parent) / f"{_DRAFT}{uuid.uuid4().hex[:8]}"
    new_parents = [parent for parent in path.parents if not parent.exists()]
    try:
        with _explaining_failure(path):
            draft.mkdir(parents=True)
            yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    with _explaining_failure(path, f". What was written is in {draft}"):
        _settle(draft)
        if exists:
            _move_up(draft)
        else:
            draft.rename(path)
        for folder in (path, *new_parents):
            _sync(folder if exists else folder.parent)


def _is_litter(entry: Path) -> bool:
    return entry.name == "lost+found" or entry.name.startswith(_DRAFT)


def _settle(draft: Path) -> None:
    """safetensors makes its files private. They get the mode of any other new file."""
    mode = draft.stat().st_mode & 0o666
    for entry in (*draft.rglob("*"), draft):
        if entry.is_file():
            with suppress(OSError):  # A mounted bucket may have no modes.
                entry.chmod(mode)
        _sync(entry)


def _move_up(draft: Path) -> None:
    if not all(map(_is_litter, draft.parent.iterdir())):
        raise FileExistsError("something else has written there meanwhile")
    for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == _LAST_FILE):
        if entry.name == _LAST_FILE:
            _sync(draft.parent)
        entry.rename(draft.parent / entry.name)
    draft.rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _explaining_failure(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputFileError(f"can't write {path}: {error}{advice}") from error
