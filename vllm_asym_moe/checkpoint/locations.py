"""Where a checkpoint's files lie: in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Protocol

from vllm_asym_moe.core.text import PrintableError

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_LFS_POINTER = 1024
# A file, or a repository with a quantization type, such as org/model-GGUF:Q4_K_M.
_GGUF_MODEL = re.compile(r"\.gguf$|gguf:[\w-]+$", re.IGNORECASE)


class FileFault(PrintableError):
    """A checkpoint's file is missing or damaged. The message names it and says what to do."""


class NoSuchModel(PrintableError):
    """The name leads to no folder and to no repository that can be reached."""


class Location(Protocol):
    def top_level_files(self) -> list[str]: ...

    def has_anywhere(self, pattern: str) -> bool:
        """Whether a file at any depth has a name that matches this glob."""

    def has_near_top(self, pattern: str) -> bool:
        """The same, at the top or one folder down: quick even in a home folder."""

    def size(self, name: str) -> int | None:
        """The file's length in bytes, or None if there is no such file."""

    def read(self, name: str, start: int, length: int) -> bytes: ...


def locate(model: str, revision: str | None = None) -> Location:
    """A folder if one has that name, else a Hub repository, as `vllm serve` decides."""
    if os.path.isdir(model):
        return Folder(Path(model))
    if _GGUF_MODEL.search(model):
        raise NoSuchModel(gguf_refusal(model))
    if os.path.lexists(model):
        raise NoSuchModel(f"{model} is not a folder. Give the folder that holds config.json.")
    owner, slash, name = model.partition("/")
    if not owner or owner[0] in ".~" or "/" in name or (slash and not name) or os.path.isdir(owner):
        raise NoSuchModel(f"There is no folder '{model}'.")

    from huggingface_hub import constants, snapshot_download

    if constants.HF_HUB_OFFLINE:
        with _asking_hub(model):
            return Folder(Path(snapshot_download(model, revision=revision, local_files_only=True)))
    return HubRepository(model, revision)


def gguf_refusal(name: str) -> str:
    return (
        f"{name} is in GGUF format, which this plugin does not serve. Use a compressed-tensors, "
        "AWQ, GPTQ or AutoRound checkpoint of the model."
    )


def reject_lfs_pointer(location: Location, name: str) -> None:
    size = location.size(name)
    is_small = size and size <= _LARGEST_LFS_POINTER
    if is_small and location.read(name, 0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise FileFault(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def top_level_files(self) -> list[str]:
        with _reading(str(self.path)):
            return sorted(entry.name for entry in self.path.iterdir() if not entry.is_dir())

    def size(self, name: str) -> int | None:
        path = self.path / name
        with _reading(name):
            return path.stat().st_size if path.is_file() else None

    def has_anywhere(self, pattern: str) -> bool:
        return any(path.is_file() for path in self.path.rglob(pattern))

    def has_near_top(self, pattern: str) -> bool:
        return any(any(self.path.glob(each)) for each in (pattern, f"*/{pattern}"))

    def read(self, name: str, start: int, length: int) -> bytes:
        with _reading(name), open(self.path / name, "rb") as file:
            file.seek(start)
            return file.read(length)


class HubRepository:
    """Fetches only the bytes that are asked for."""

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        from huggingface_hub import HfApi

        self._api = HfApi()
        self._repo_id = repo_id
        self._revision = revision

    @cached_property
    def _sizes(self) -> dict[str, int]:
        from huggingface_hub.hf_api import RepoFile

        with _asking_hub(self._repo_id):
            tree = self._api.list_repo_tree(self._repo_id, recursive=True, revision=self._revision)
            return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}

    def top_level_files(self) -> list[str]:
        return sorted(name for name in self._sizes if "/" not in name)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def has_anywhere(self, pattern: str) -> bool:
        return any(PurePosixPath(name).match(pattern) for name in self._sizes)

    def has_near_top(self, pattern: str) -> bool:
        return any(n.count("/") < 2 and PurePosixPath(n).match(pattern) for n in self._sizes)

    def read(self, name: str, start: int, length: int) -> bytes:
        if not length:
            return b""
        # get_safetensors_metadata would hide the header's length, and so a file's missing end.
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        with _asking_hub(self._repo_id):
            response = get_session().get(
                hf_hub_url(self._repo_id, name, revision=self._revision),
                headers={**build_hf_headers(), "Range": f"bytes={start}-{start + length - 1}"},
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
            hf_raise_for_status(response)
            return response.content[:length]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileFault(f"{name} cannot be read: {error.strerror}.") from error


@contextmanager
def _asking_hub(repo_id: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise NoSuchModel(
            f"{repo_id} is gated. Ask for access on its Hub page, then run `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise NoSuchModel(
            f"{repo_id} is neither a folder here nor a Hub repository that you can see. "
            "For a private one, run `hf auth login`."
        ) from error
    except Exception as error:  # Each huggingface_hub release has its own HTTP library's errors.
        cause = " ".join(str(error).split())
        raise NoSuchModel(
            f"{repo_id} is not a folder here, and could not be read from the Hub: {cause}"
        ) from error
