"""Write a safetensors file one tensor at a time.

The safetensors library writes a file from a dict of all its tensors, and a model may be one file.
"""

import json
import math
from collections.abc import Callable, Iterable
from typing import BinaryIO

import torch

from vllm_asym_moe.checkpoint.headers import DTYPES, TensorEntry, read_bytes
from vllm_asym_moe.checkpoint.locations import Location
from vllm_asym_moe.formats.base import Form

_COPY_BYTES = 2**24
_STORED_AS = {torch_name: (name, size) for name, (torch_name, size) in DTYPES.items()}


def new_entry(name: str, file: str, form: Form) -> TensorEntry:
    dtype, size = _STORED_AS[form[0]]
    return TensorEntry(name, file, dtype, form[1], 0, math.prod(form[1]) * size)


class ShardWriter:
    """Writes the header at once, and then takes the tensors in any order."""

    def __init__(self, file: BinaryIO, tensors: Iterable[TensorEntry]) -> None:
        # Wider types come first, so that every tensor is aligned for a reader that maps the file.
        ordered = sorted(tensors, key=lambda entry: -entry.nbytes // max(math.prod(entry.shape), 1))
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offsets, end = {}, 0
        for entry in ordered:
            name = entry.name
            offsets[name], end = end, end + entry.nbytes
            span = [offsets[name], end]
            header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._file = file
        self.entries = {e.name: e._replace(start=8 + len(text) + offsets[e.name]) for e in ordered}

    def write(self, name: str, tensor: torch.Tensor) -> None:
        self._file.seek(self.entries[name].start)
        self._file.write(tensor.numpy().data)
        self._file.flush()

    def copy(self, source: Location, entry: TensorEntry, advance: Callable[[int], None]) -> None:
        self._file.seek(self.entries[entry.name].start)
        for start in range(0, entry.nbytes, _COPY_BYTES):
            advance(self._file.write(read_bytes(source, entry, start, _COPY_BYTES)))
