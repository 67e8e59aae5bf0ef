"""The one reader of config.json, the shard index and safetensors headers. It needs no torch."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from vllm_asym_moe.checkpoint.locations import FileFault, Location, reject_lfs_pointer

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # the safetensors library's own limit

# safetensors' name: torch's name and the bytes of one element
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U32": ("uint32", 4),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
}


class TensorEntry(NamedTuple):
    """One tensor, as its file's header describes it."""

    file: str
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]
    start: int  # counted from the file's first byte
    nbytes: int


@dataclass
class Shards:
    """The weight files that vLLM would load, and whatever is wrong with them."""

    files: list[str] = field(default_factory=list)
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    indexed: bool = False
    faults: list[str] = field(default_factory=list)


def read_config(location: Location) -> dict[str, Any]:
    return _read_json_object(location, CONFIG_FILE)


def read_shards(location: Location) -> Shards:
    """Read the header of each file in the index or, without one, of every safetensors file."""
    shards = Shards(indexed=location.size(INDEX_FILE) is not None)
    if shards.indexed:
        weight_map = _read_weight_map(location)
        shards.files = sorted(set(weight_map.values()))
    else:
        weight_map = {}
        shards.files = _with_absent_siblings(safetensors_files(location))
    if not shards.files:
        raise FileFault("There is no .safetensors file. Download the weights, in that format.")

    with ThreadPoolExecutor(max_workers=8) as pool:
        headers = [pool.submit(read_header, location, file) for file in shards.files]
    for file, header in zip(shards.files, headers, strict=True):
        try:
            tensors = header.result()
        except FileFault as fault:
            shards.faults.append(str(fault))
            continue
        if repeated := tensors.keys() & shards.tensors.keys():
            name = min(repeated)
            shards.faults.append(
                f"{name} is in both {shards.tensors[name].file} and {file}. "
                "Remove the file that is out of date."
            )
        shards.tensors.update(tensors)

    if not shards.faults:  # A damaged shard would otherwise be named once for each of its tensors.
        shards.faults += [
            f"{name} is missing: {INDEX_FILE} places it in {file}, and no shard holds it."
            for name, file in weight_map.items()
            if name not in shards.tensors
        ]
    shards.faults += _tokenizer_faults(location)
    return shards


def safetensors_files(location: Location) -> list[str]:
    # Like vLLM's glob, this passes over hidden files, such as the "._" twins that macOS leaves.
    names = location.top_level_files()
    return [name for name in names if name.endswith(".safetensors") and not name.startswith(".")]


def read_header(location: Location, file: str) -> dict[str, TensorEntry]:
    """The tensors of one safetensors file, once it is known to be long enough for them."""
    size = location.size(file)
    if size is None:
        raise FileFault(f"The shard {file} is missing. Download it again.")
    reject_lfs_pointer(location, file)
    try:
        data_start = 8 + int.from_bytes(location.read_start(file, 8) if size else b"", "little")
        if data_start > _LARGEST_HEADER:
            raise ValueError("it does not begin with a header's length")
        if data_start > size:
            raise FileFault(f"{file} is cut off inside its header. Download it again.")
        header = json.loads(location.read_start(file, data_start)[8:])
        tensors = {
            name: _tensor_entry(file, name, description, data_start)
            for name, description in header.items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FileFault(
            f"{file} is not a valid safetensors file ({error}). Download it again."
        ) from error

    end = data_start
    for entry in sorted(tensors.values(), key=lambda entry: (entry.start, entry.nbytes)):
        if entry.start != end:
            raise FileFault(f"The tensors of {file} overlap or leave a gap. Download it again.")
        end += entry.nbytes
    if size < end:
        raise FileFault(
            f"{file} is cut off: it has {size:,} bytes and needs {end:,}. Download it again."
        )
    if size > end:
        raise FileFault(f"{file} has {size - end:,} bytes too many. Download it again.")
    return tensors


def encoding_faults(location: Location) -> list[str]:
    """The JSON files that we can read but vLLM cannot: it takes plain UTF-8 only."""
    return [
        f"{name} is saved as {encoding.upper().replace('-SIG', ' with a byte-order mark')}, "
        "which vLLM cannot read. Save it as UTF-8 without a byte-order mark (BOM)."
        for name in (CONFIG_FILE, INDEX_FILE)
        if location.size(name)
        and (encoding := json.detect_encoding(location.read(name))) != "utf-8"
    ]


def _with_absent_siblings(files: list[str]) -> list[str]:
    """model-00001-of-00003.safetensors tells of two more, even where the index is lost."""
    numbered = (re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", file) for file in files)
    parts = [match for match in numbered if match]
    if not parts or any(int(match[2]) == 0 for match in parts):  # From 0, the total is ambiguous.
        return files
    series = {(match[1], match[3], int(match[4])) for match in parts}
    expected = {f"{head}{n:05}{tail}" for head, tail, count in series for n in range(1, count + 1)}
    return sorted(expected.union(files))


def _tensor_entry(file: str, name: str, description: dict[str, Any], base: int) -> TensorEntry:
    dtype, shape = description["dtype"], tuple(description["shape"])
    start, end = description["data_offsets"]
    if dtype in DTYPES and math.prod(shape) * DTYPES[dtype][1] != end - start:
        raise ValueError(f"the shape of {name} does not fit its length")
    return TensorEntry(file, dtype, shape, base + start, end - start)


def _tokenizer_faults(location: Location) -> list[str]:
    faults = []
    for name in location.top_level_files():
        if name.startswith(("tokenizer", "tiktoken", "vocab", "merges")):
            try:
                reject_lfs_pointer(location, name)
            except FileFault as fault:
                faults.append(str(fault))
    return faults


def _read_weight_map(location: Location) -> dict[str, str]:
    weight_map = _read_json_object(location, INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise FileFault(f'{INDEX_FILE} needs a "weight_map" from tensor names to file names.')
    normal = {file: _name_inside_folder(file) for file in set(weight_map.values())}
    return {name: normal[file] for name, file in weight_map.items()}


def _name_inside_folder(file: str) -> str:
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts or "\\" in file or not file.isprintable():
        raise FileFault(
            f"{INDEX_FILE} names {file!r}, which could lead outside the checkpoint's folder. "
            "A shard's name must be a relative path, with no '..' and no backslash."
        )
    return str(path)


def _read_json_object(location: Location, name: str) -> dict[str, Any]:
    if location.size(name) is None:
        raise FileFault(
            f"There is no {name}. Is this the checkpoint's own folder? "
            "In the Hub cache, that is one under snapshots/."
        )
    reject_lfs_pointer(location, name)
    try:
        content = json.loads(location.read(name))
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise FileFault(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}, "
            f"near {' '.join(near.split())!r}: {error.msg}."
        ) from error
    except UnicodeDecodeError as error:
        raise FileFault(f"{name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    if not isinstance(content, dict):
        raise FileFault(f"{name} must hold one JSON object, not a {type(content).__name__}.")
    return content
