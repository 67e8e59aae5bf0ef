"""Parse a checkpoint's JSON, within limits that no real model comes near."""

import json
from typing import Any, NamedTuple

from vllm_asym_moe.checkpoint.locations import FileFault, Location, reject_lfs_pointer

MAX_TENSORS = 2_000_000
MAX_DEPTH = 64


class Limits(NamedTuple):
    nbytes: int
    values: int


CONFIG_LIMITS = Limits(64 * 2**20, 1_000_000)
INDEX_LIMITS = Limits(256 * 2**20, MAX_TENSORS + 1000)
HEADER_LIMITS = Limits(100_000_000, 12_000_000)  # the bytes are the safetensors library's limit


def read_object(location: Location, name: str, limits: Limits) -> dict[str, Any]:
    if (size := location.size(name)) is None:
        raise FileFault(
            f"There is no {name}. Is this the checkpoint's own folder? "
            "In the Hub cache, that is one under snapshots/."
        )
    reject_lfs_pointer(location, name)
    if size > limits.nbytes:
        raise FileFault(f"{name} has {size:,} bytes, past the limit of {limits.nbytes:,}.")
    try:
        content = parse_object(location.read(name, 0, size), name, limits)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise FileFault(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}, "
            f"near {' '.join(near.split())!r}: {error.msg}."
        ) from error
    except UnicodeDecodeError as error:
        raise FileFault(f"{name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    except ValueError as error:
        raise FileFault(f"{name} holds a number of thousands of digits.") from error
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise _too_deep(name)
    return content


def parse_object(text: bytes, name: str, limits: Limits) -> dict[str, Any]:
    """Raises FileFault past a limit, and ValueError for what is not JSON."""
    # Counted first, since a parsed value takes up to thirty times the bytes of its text.
    if sum(map(text.count, (b",", b"[", b"{"))) > limits.values:
        raise FileFault(f"{name} is past the limit of {limits.values:,} values.")
    try:
        content = json.loads(text)
    except RecursionError as error:
        raise _too_deep(name) from error
    except MemoryError as error:
        raise FileFault(f"{name} is too large to parse in the memory that is left.") from error
    if not isinstance(content, dict):
        raise FileFault(f"{name} must hold one JSON object, not a {type(content).__name__}.")
    return content


def _too_deep(name: str) -> FileFault:
    return FileFault(f"{name} is nested past the limit of {MAX_DEPTH} levels.")
