"""Everything in the folder that is being exported: its tensors and its other files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_asym_moe.checkpoint.locations import FileFault, Folder
from vllm_asym_moe.checkpoint.reader import (
    CONFIG_FILE,
    INDEX_FILE,
    Shards,
    TensorEntry,
    read_config,
    read_header,
    read_shards,
    safetensors_files,
)
from vllm_asym_moe.checkpoint.tensor_rules import PACKED

# The records of git and of `hf download`, which describe the source's files and not the new ones.
_BOOKKEEPING = (".git", ".cache")


@dataclass(frozen=True)
class Source:
    folder: Path
    config: dict[str, Any]
    shards: Shards
    tensors: dict[str, TensorEntry]  # the shards', and those of files that the index leaves out
    other_files: list[str]  # copied as they are


def open_source(folder: Path, follow_links: bool = False) -> Source:
    folder = folder.resolve()
    files = list(_walk(folder, folder, follow_links, parents=()))
    location = Folder(folder)
    config, shards = read_config(location), read_shards(location)
    if shards.faults:
        raise FileFault(first_of(shards.faults))
    if hidden := set(shards.files) - set(files):
        raise FileFault(f"{INDEX_FILE} names {min(hidden)}, which is no part of the checkpoint.")

    tensors = dict(shards.tensors)
    rewritten = {CONFIG_FILE, INDEX_FILE, *shards.files}
    for file in safetensors_files(location):
        if file in rewritten:
            continue
        header = read_header(location, file)
        if header and tensors.keys().isdisjoint(header):  # such as draft layers, kept apart
            tensors.update(header)
            rewritten.add(file)
        elif any(name.endswith(PACKED) for name in header):
            raise FileFault(
                f"{file} is not in {INDEX_FILE}, yet repeats {min(tensors.keys() & header)}. "
                "Remove it if it is left over from an earlier save."
            )
    return Source(folder, config, shards, tensors, [f for f in files if f not in rewritten])


def first_of(problems: list[str], shown: int = 10) -> str:
    rest = [f"... and {len(problems) - shown:,} more."] if len(problems) > shown else []
    return "\n".join(problems[:shown] + rest)


def _walk(root: Path, folder: Path, follow_links: bool, parents: tuple[str, ...]) -> Iterator[str]:
    parents = (*parents, os.path.realpath(folder))
    for path in sorted(folder.iterdir()):
        if path.name in _BOOKKEEPING:
            continue
        name, target = path.relative_to(root).as_posix(), Path(os.path.realpath(path))
        if not path.exists():
            raise FileFault(f"{name} is a link to {target}, which is missing. Download it again.")
        if not (follow_links or target.is_relative_to(root) or _is_hub_blob(target)):
            # Otherwise a repository could have any file of this machine copied into the export.
            raise FileFault(
                f"{name} is a link to {target}, outside the checkpoint and the Hub cache. "
                "If you trust it, pass --follow-links."
            )
        if path.is_file():
            yield name
        elif not path.is_dir() or str(target) in parents:
            raise FileFault(f"{name} is a device, a pipe or a loop of links. Remove it.")
        else:
            yield from _walk(root, path, follow_links, parents)


def _is_hub_blob(target: Path) -> bool:
    """The Hub cache keeps a file in models--*/blobs/, or in a blobs/xx/ beside those folders."""
    if not target.is_file():
        return False
    shared = target.match("blobs/??/*") and any(target.parents[2].glob("models--*"))
    return shared or target.match("models--*/blobs/*")
