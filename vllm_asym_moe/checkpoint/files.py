"""The files of a checkpoint that vLLM would load, and the tensors in them."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from vllm_asym_moe.checkpoint.headers import TensorEntry, header_length, read_bytes, read_header
from vllm_asym_moe.checkpoint.json_files import (
    CONFIG_LIMITS,
    INDEX_LIMITS,
    MAX_TENSORS,
    read_object,
)
from vllm_asym_moe.checkpoint.locations import (
    FileFault,
    Folder,
    Location,
    gguf_refusal,
    reject_lfs_pointer,
)
from vllm_asym_moe.formats.detect import find_section, stored_section

CONFIG_FILE, INDEX_FILE = "config.json", "model.safetensors.index.json"
MISTRAL_CONFIG_FILE, MISTRAL_INDEX_FILE = "params.json", "consolidated.safetensors.index.json"
MISTRAL_SHARDS = "consolidated*.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
MAX_SHARDS = 100_000
MAX_HEADER_BYTES = 512 * 2**20  # of all shards together
# On the Hub, this many tensors are looked into, and this much of each.
SAMPLED_TENSORS, SAMPLED_BYTES = 8, 2**22
_LORA_FACTOR = re.compile(r"\.lora_(embedding_)?[AaBb](\.|$)")
# vLLM takes these where there are no safetensors, but for the trainer's own state.
_PICKLED_WEIGHTS = re.compile(r"(?!training_args|optimizer|scheduler|scaler|adapter).*\.(bin|pt)")


@dataclass
class Shards:
    """The weight files, and whatever is wrong with them."""

    files: list[str]
    index_file: str | None
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    # Of a LoRA adapter in the same folder. Without an index vLLM reads them too, and they must not
    # reach the model.
    adapter_tensors: dict[str, TensorEntry] = field(default_factory=dict)


def config_file(location: Location) -> str:
    is_mistrals = location.size(MISTRAL_CONFIG_FILE) and location.has_anywhere(MISTRAL_SHARDS)
    return MISTRAL_CONFIG_FILE if is_mistrals else CONFIG_FILE


def read_config(location: Location) -> dict[str, Any]:
    _reject_other_formats(location)
    config = read_object(location, name := config_file(location), CONFIG_LIMITS)
    if name == CONFIG_FILE:
        section = stored_section(config, partial(_read_if_there, location))
        is_inside = section is find_section(config)
        return config if is_inside else config | {"quantization_config": section}
    moe = config.get("moe")
    return {"model_type": "transformer", **config, **(moe if isinstance(moe, dict) else {})}


def _read_if_there(location: Location, file: str) -> dict[str, Any] | None:
    return None if location.size(file) is None else read_object(location, file, CONFIG_LIMITS)


def read_shards(location: Location, load_format: str = "auto") -> Shards:
    """Read the header of each file that vLLM's loader takes under this `--load-format`."""
    pattern, index_file = "*.safetensors", INDEX_FILE
    if load_format == "mistral" or (
        load_format == "auto" and location.has_anywhere(MISTRAL_SHARDS)
    ):
        pattern, index_file = MISTRAL_SHARDS, MISTRAL_INDEX_FILE
    if location.size(index_file) is None:
        shards = Shards(_with_absent_siblings(safetensors_files(location, pattern)), None)
    else:
        listed = set(_read_weight_map(location, index_file).values())
        shards = Shards(_names_inside_folder(listed, index_file), index_file)
    if len(shards.files) > MAX_SHARDS:
        raise FileFault(f"The checkpoint is past the limit of {MAX_SHARDS:,} shards.")

    repeats = _read_headers(location, shards)
    if shards.index_file is None:
        _set_adapters_aside(shards, {entry.file for pair in repeats for entry in pair})
    if not shards.files:
        raise FileFault(_no_shards(location, pattern, bool(shards.adapter_tensors)))
    thorough = isinstance(location, Folder)
    shards.faults += [
        f"{first.name} is in both {first.file} and {second.file}, and they differ. "
        "Remove the one that is out of date."
        for first, second in (repeats if thorough else repeats[:SAMPLED_TENSORS])
        if not _identical(location, first, second, thorough)
    ]
    return shards


def safetensors_files(location: Location, pattern: str = "*.safetensors") -> list[str]:
    # Like vLLM's glob, this passes over hidden files, such as the "._" twins that macOS leaves.
    names = location.top_level_files()
    return [name for name in names if fnmatchcase(name, pattern) and not name.startswith(".")]


def tokenizer_faults(location: Location) -> Iterator[str]:
    for name in location.top_level_files():
        if name.startswith(("tokenizer", "tiktoken", "vocab", "merges")):
            try:
                reject_lfs_pointer(location, name)
            except FileFault as fault:
                yield str(fault)


def _reject_other_formats(location: Location) -> None:
    if location.size(CONFIG_FILE) is None and location.size(ADAPTER_CONFIG_FILE):
        raise FileFault(
            "This is a LoRA adapter, not a model. Give its base model, and serve the adapter "
            "with --enable-lora --lora-modules."
        )
    if location.has_near_top("*.gguf") and not (
        location.has_near_top("*.safetensors") or _pickled_weights(location)
    ):
        raise FileFault(gguf_refusal("The checkpoint"))


def _pickled_weights(location: Location) -> list[str]:
    return list(filter(_PICKLED_WEIGHTS.fullmatch, location.top_level_files()))


def _no_shards(location: Location, pattern: str, has_adapter: bool) -> str:
    if not (pickled := _pickled_weights(location)):
        own = " but a LoRA adapter's" * has_adapter
        return f"The folder has no {pattern} at its top{own}. Download the weights."
    if has_adapter:
        return f"vLLM would load the LoRA adapter in place of {pickled[0]}. Move the adapter away."
    return (
        f"The weights are in {pickled[0]}, and this command reads only safetensors. `vllm serve` "
        "may still load them, by the config alone. Convert them to safetensors to use the command."
    )


def _set_adapters_aside(shards: Shards, with_repeats: set[str]) -> None:
    """A file with LoRA's factors, which is named as an adapter's or holds nothing else."""
    with_factors, with_others = set[str](), set[str]()
    for name, entry in shards.tensors.items():
        is_factor = ".lora_" in name and _LORA_FACTOR.search(name)
        (with_factors if is_factor else with_others).add(entry.file)
    adapters = {
        file
        for file in with_factors - with_repeats
        if file.startswith("adapter") or file not in with_others
    }
    if adapters:
        shards.adapter_tensors = {n: e for n, e in shards.tensors.items() if e.file in adapters}
        shards.tensors = {n: e for n, e in shards.tensors.items() if e.file not in adapters}
        shards.files = [file for file in shards.files if file not in adapters]


def _read_headers(location: Location, shards: Shards) -> list[tuple[TensorEntry, TensorEntry]]:
    """Returns the tensors that share a name."""
    repeats, nbytes = [], 0
    with ThreadPoolExecutor(1 if isinstance(location, Folder) else 8) as pool:
        for length in [pool.submit(header_length, location, file) for file in shards.files]:
            nbytes += 0 if length.exception() else length.result()
        if nbytes > MAX_HEADER_BYTES:
            raise FileFault(
                f"The shards' headers are past the limit of {MAX_HEADER_BYTES:,} bytes."
            )
        for header in [pool.submit(read_header, location, file) for file in shards.files]:
            try:
                entries = header.result()
            except FileFault as fault:
                shards.faults.append(str(fault))
                continue
            for entry in entries:
                if (first := shards.tensors.setdefault(entry.name, entry)) is not entry:
                    repeats.append((first, entry))
            if len(shards.tensors) + len(repeats) > MAX_TENSORS:
                pool.shutdown(cancel_futures=True)
                raise FileFault(f"The checkpoint is past the limit of {MAX_TENSORS:,} tensors.")
    return repeats


def _identical(location: Location, first: TensorEntry, second: TensorEntry, thorough: bool) -> bool:
    return (first.dtype, first.shape) == (second.dtype, second.shape) and all(
        read_bytes(location, first, start, SAMPLED_BYTES)
        == read_bytes(location, second, start, SAMPLED_BYTES)
        for start in range(0, first.nbytes if thorough else 1, SAMPLED_BYTES)
    )


def _with_absent_siblings(files: list[str]) -> list[str]:
    """model-00001-of-00003.safetensors tells of two more, even where the index is lost."""
    numbered = (re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", file) for file in files)
    parts = [match for match in numbered if match]
    if not parts or any(int(match[2]) == 0 for match in parts):  # From 0, the total is ambiguous.
        return files
    series = {(match[1], match[3], int(match[4])) for match in parts}
    if sum(count for _, _, count in series) > MAX_SHARDS:
        raise FileFault(f"The shards' names count past the limit of {MAX_SHARDS:,} shards.")
    expected = {f"{head}{n:05}{tail}" for head, tail, count in series for n in range(1, count + 1)}
    return sorted(expected.union(files))


def _read_weight_map(location: Location, index_file: str) -> dict[str, str]:
    weight_map = read_object(location, index_file, INDEX_LIMITS).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise FileFault(f'{index_file} needs a "weight_map" from tensor names to file names.')
    return weight_map


def _names_inside_folder(files: set[str], index_file: str) -> list[str]:
    for file in files:
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or "\\" in file or not file.isprintable():
            raise FileFault(
                f"{index_file} names {file!r}, which could lead outside the checkpoint's folder. "
                "A shard's name must be a relative path, with no '..' and no backslash."
            )
    return sorted({str(PurePosixPath(file)) for file in files})
