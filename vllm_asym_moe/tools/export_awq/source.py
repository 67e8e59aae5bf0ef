"""Everything in the folder that is being exported: its checkpoint and its other files."""

import os
from collections.abc import Iterator
from pathlib import Path

from vllm_asym_moe.checkpoint.description import Checkpoint, describe
from vllm_asym_moe.checkpoint.files import (
    CONFIG_FILE,
    Shards,
    config_file,
    read_config,
    read_shards,
    safetensors_files,
    tokenizer_faults,
)
from vllm_asym_moe.checkpoint.headers import read_header
from vllm_asym_moe.checkpoint.leftovers import check_leftovers
from vllm_asym_moe.checkpoint.locations import FileFault, Folder
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.formats.compressed_tensors.tensors import PACK_QUANTIZED
from vllm_asym_moe.formats.detect import find_section, parse_section
from vllm_asym_moe.tools.check import completeness

# The records of git and of `hf download`, which describe the source's files and not the new ones.
_BOOKKEEPING = (".git", ".cache")


def read_source(folder: Path, follow_links: bool = False) -> tuple[Checkpoint, list[str]]:
    """The checkpoint, if `check` finds it whole, and the files that are copied as they are."""
    files = list(_walk(folder, folder, follow_links, parents=()))
    location = Folder(folder)
    if (name := config_file(location)) != CONFIG_FILE:
        raise CheckpointError(
            f"{name} is Mistral's own format, which has no place for AutoAWQ's config."
        )
    config = read_config(location)
    quant_config = parse_section(find_section(config))
    floats = [str(each) for each in quant_config.schemes if each.is_ours_alone]
    if floats and all(each.is_float for each in quant_config.schemes):
        raise CheckpointError(
            f"The checkpoint's weights are {' and '.join(floats)}, and AutoAWQ holds only "
            "integers. The plugin serves it as it is."
        )
    if quant_config.format != PACK_QUANTIZED:
        raise CheckpointError(
            f"The checkpoint is in {quant_config.method} format, and export-awq reads "
            "compressed-tensors. The plugin serves it as it is."
        )
    shards = read_shards(location)
    if hidden := not shards.faults and set(shards.files) - set(files):
        raise FileFault(
            f"{shards.index_file} names {min(hidden)}, which is no part of the checkpoint."
        )
    unlisted = (
        _add_unlisted(location, shards, quant_config.format.codes) if not shards.faults else []
    )
    checkpoint = describe(location, config, quant_config, shards)
    check_leftovers(checkpoint)
    problems = [*checkpoint.problems, *checkpoint.draft_problems, *tokenizer_faults(location)]
    if problems := problems or completeness.compare(checkpoint).missing:
        raise CheckpointError(*problems)
    rewritten = {CONFIG_FILE, shards.index_file, *shards.files, *unlisted}
    return checkpoint, [file for file in files if file not in rewritten]


def _add_unlisted(location: Folder, shards: Shards, codes: str) -> list[str]:
    """Weight files beside those that vLLM loads, such as draft layers that are kept apart."""
    added = []
    for file in sorted(set(safetensors_files(location)) - set(shards.files)):
        header = {entry.name: entry for entry in read_header(location, file)}
        if header.keys() & shards.adapter_tensors.keys():  # copied as it is
            continue
        if header and shards.tensors.keys().isdisjoint(header):
            shards.tensors.update(header)
            added.append(file)
        elif any(name.endswith(codes) for name in header):
            raise FileFault(
                f"{file} is not among the files that vLLM loads, such as {shards.files[0]}, yet "
                f"repeats {min(shards.tensors.keys() & header)}. Remove the one that is left over."
            )
    return added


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
