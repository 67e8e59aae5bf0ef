"""The header of a safetensors file, and single tensors that it points to."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from vllm_asym_moe.checkpoint.json_files import HEADER_LIMITS, parse_object
from vllm_asym_moe.checkpoint.locations import FileFault, Location, reject_lfs_pointer

MAX_NAME_LENGTH = 1024
MAX_AXES = 16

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
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


class TensorEntry(NamedTuple):
    """One tensor, as its file's header describes it."""

    name: str
    file: str
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]
    start: int  # counted from the file's first byte
    nbytes: int

    @property
    def torch_dtype(self) -> str:
        return DTYPES[self.dtype][0] if self.dtype in DTYPES else self.dtype

    def of_expert(self, expert: int) -> "TensorEntry":
        nbytes = self.nbytes // self.shape[0]
        start = self.start + expert * nbytes
        return self._replace(shape=self.shape[1:], start=start, nbytes=nbytes)


def header_length(location: Location, file: str) -> int:
    size = location.size(file)
    if size is None:
        raise FileFault(f"The shard {file} is missing. Download it again.")
    reject_lfs_pointer(location, file)
    length = int.from_bytes(location.read(file, 0, min(size, 8)), "little")
    if length > HEADER_LIMITS.nbytes:
        raise _invalid(file, "it does not begin with a header's length")
    if 8 + length > size:
        raise FileFault(f"{file} is cut off inside its header. Download it again.")
    return length


def read_header(location: Location, file: str) -> list[TensorEntry]:
    """The tensors of one file, once it is known to be long enough for them."""
    end = 8 + header_length(location, file)
    try:
        header = parse_object(location.read(file, 8, end - 8), file, HEADER_LIMITS)
        header.pop("__metadata__", None)
        tensors = [_entry(file, name, fields, end) for name, fields in header.items()]
    except (ValueError, KeyError, TypeError) as error:
        raise _invalid(file, str(error)) from error

    for entry in sorted(tensors, key=lambda entry: (entry.start, entry.nbytes)):
        if entry.start != end:
            raise FileFault(f"The tensors of {file} overlap or leave a gap. Download it again.")
        end += entry.nbytes
    if (size := location.size(file) or 0) < end:
        raise FileFault(
            f"{file} is cut off: it has {size:,} bytes and needs {end:,}. Download it again."
        )
    if size > end:
        raise FileFault(f"{file} has {size - end:,} bytes too many. Download it again.")
    return tensors


def read_bytes(location: Location, entry: TensorEntry, start: int, length: int) -> bytes:
    """At most `length` of a tensor's bytes, from its byte `start`."""
    length = min(length, entry.nbytes - start)
    if len(octets := location.read(entry.file, entry.start + start, length)) != length:
        raise FileFault(f"{entry.file} became shorter while it was being read.")
    return octets


def read_tensor(location: Location, entry: TensorEntry) -> torch.Tensor:
    if entry.dtype not in DTYPES or not entry.nbytes:
        raise FileFault(f"{entry.name} is {entry.dtype} {list(entry.shape)}, which holds nothing.")
    octets = bytearray(read_bytes(location, entry, 0, entry.nbytes))
    return torch.frombuffer(octets, dtype=getattr(torch, entry.torch_dtype)).view(entry.shape)


def _entry(file: str, name: str, fields: dict[str, Any], base: int) -> TensorEntry:
    shape, (start, end) = fields["shape"], fields["data_offsets"]
    if len(name) > MAX_NAME_LENGTH or len(shape) > MAX_AXES:
        raise FileFault(
            f"{name[:80]} in {file} is past the limit of {MAX_NAME_LENGTH:,} characters in a name, "
            f"or of {MAX_AXES} axes."
        )
    if not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end)):
        raise ValueError(f"the shape or place of {name} is not in whole numbers")
    if not isinstance(fields["dtype"], str):
        raise ValueError(f"the dtype of {name} is not a string")
    dtype, shape, nbytes = _shared(fields["dtype"], tuple(shape), end - start)
    if dtype in DTYPES and math.prod(shape) * DTYPES[dtype][1] != nbytes:
        raise ValueError(f"the shape of {name} does not fit its length")
    return TensorEntry(name, file, dtype, shape, base + start, nbytes)


@lru_cache(1024)
def _shared(*form: Any) -> tuple[Any, ...]:
    """One copy for the many tensors that are alike."""
    return form


def _invalid(file: str, cause: str) -> FileFault:
    return FileFault(f"{file} is not a valid safetensors file ({cause}). Download it again.")
