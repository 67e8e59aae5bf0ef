"""Make a folder appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_asym_moe.checkpoint.locations import NoSuchModel, gguf_refusal


class BadDestination(Exception):
    """The caller asked for a destination that must not be written."""


def check_folders(source: Path, destination: Path) -> None:
    """Raises NoSuchModel or BadDestination."""
    if source.suffix.lower() == ".gguf" and not source.is_dir():
        raise NoSuchModel(gguf_refusal(str(source)))
    if not source.is_dir():
        raise NoSuchModel(f"{source} is not a folder. For a Hub model, run `hf download` first.")
    _require_absent(destination)
    source, destination = source.resolve(), destination.resolve()
    _require_absent(destination)
    if destination.is_relative_to(source) or source.is_relative_to(_work_folder_of(destination)):
        raise BadDestination(
            f"Writing {destination} would change the source, {source}. Choose a place outside it."
        )
    if not (parent := next(path for path in destination.parents if path.exists())).is_dir():
        raise BadDestination(f"{destination} cannot be made, because {parent} is not a folder.")


@contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `destination` if the block ends without an exception.

    The work folder has a fixed name, so that the next run clears what a killed one left behind.
    Its lock, which dies with its process, tells such remains from a run that is still going.
    """
    work = _work_folder_of(destination)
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
            _require_absent(destination)
            staged.rename(destination)
            _flush(destination.parent)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _work_folder_of(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.export-awq-partial")


def _require_absent(destination: Path) -> None:
    if os.path.lexists(destination):
        raise BadDestination(f"{destination} exists and is never overwritten. Choose another name.")


@contextmanager
def _locked(path: Path, destination: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # which comes with torch

    try:
        with FileLock(path, blocking=False):
            yield
    except Timeout:
        raise BadDestination(f"Another export is writing {destination}.") from None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
