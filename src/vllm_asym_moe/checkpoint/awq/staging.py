"""Make a folder appear whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class BadDestination(Exception):
    """The caller asked for a destination that must not be written."""


def work_folder_of(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.export-awq-partial")


def require_absent(destination: Path) -> None:
    if os.path.lexists(destination):
        raise BadDestination(f"{destination} exists and is never overwritten. Choose another name.")


@contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `destination` if the block ends without an exception.

    The work folder has a fixed name, so that the next run clears what a killed one left behind.
    Its lock, which dies with its process, tells such remains from a run that is still going.
    """
    work = work_folder_of(destination)
    if work.is_symlink():
        raise BadDestination(f"{work} is a link, where the export needs its work folder.")
    work.mkdir(parents=True, exist_ok=True)
    with _locked(work / "lock", destination):
        staged = work / "checkpoint"
        try:
            if staged.exists():
                shutil.rmtree(staged)
            staged.mkdir()
            yield staged
            for path in [*staged.rglob("*"), staged]:
                _flush(path)
            # In the moment after this test, rename() could replace an empty folder, but no more.
            require_absent(destination)
            staged.rename(destination)
            _flush(destination.parent)
        finally:
            shutil.rmtree(work, ignore_errors=True)


@contextmanager
def _locked(path: Path, destination: Path) -> Iterator[None]:
    busy = BadDestination(f"Another export is writing {destination}.")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        if os.fstat(descriptor).st_nlink == 0:  # Its holder removed it between our open and lock.
            raise busy
        yield
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
