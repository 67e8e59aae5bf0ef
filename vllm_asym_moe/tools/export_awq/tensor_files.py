"""Read and write safetensors files one tensor at a time.

The safetensors library writes a file from a dict of all its tensors, and a model may be one file.
"""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import torch

from vllm_asym_moe.checkpoint.locations import FileFault
from vllm_asym_moe.checkpoint.reader import DTYPES, TensorEntry

_COPY_BYTES = 2**24


def new_entry(file: str, dtype: str, shape: tuple[int, ...]) -> TensorEntry:
    return TensorEntry(file, dtype, shape, 0, math.prod(shape) * DTYPES[dtype][1])


def one_expert(entry: TensorEntry, expert: int) -> TensorEntry:
    nbytes = entry.nbytes // entry.shape[0]
    return entry._replace(shape=entry.shape[1:], start=entry.start + expert * nbytes, nbytes=nbytes)


def read_tensor(folder: Path, entry: TensorEntry) -> torch.Tensor:
    octets = torch.empty(entry.nbytes, dtype=torch.uint8)
    with open(folder / entry.file, "rb") as file:
        file.seek(entry.start)
        if file.readinto(octets.numpy().data) != entry.nbytes:
            raise _shortened(entry)
    return octets.view(getattr(torch, DTYPES[entry.dtype][0])).view(entry.shape)


class ShardWriter:
    """Writes the header at once, and then takes the tensors in any order."""

    def __init__(self, file: BinaryIO, tensors: Iterable[tuple[str, TensorEntry]]) -> None:
        # Wider types come first, so that every tensor is aligned for a reader that maps the file.
        ordered = sorted(tensors, key=lambda item: -_element_bytes(item[1]))
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offsets, end = {}, 0
        for name, entry in ordered:
            offsets[name], end = end, end + entry.nbytes
            span = [offsets[name], end]
            header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._file = file
        self.entries = {
            name: entry._replace(start=8 + len(text) + offsets[name]) for name, entry in ordered
        }

    def write(self, name: str, tensor: torch.Tensor) -> None:
        self._file.seek(self.entries[name].start)
        self._file.write(tensor.numpy().data)
        self._file.flush()

    def copy(
        self, name: str, folder: Path, entry: TensorEntry, advance: Callable[[int], None]
    ) -> None:
        self._file.seek(self.entries[name].start)
        with open(folder / entry.file, "rb") as source:
            source.seek(entry.start)
            for done in range(0, entry.nbytes, _COPY_BYTES):
                wanted = min(_COPY_BYTES, entry.nbytes - done)
                if self._file.write(source.read(wanted)) != wanted:
                    raise _shortened(entry)
                advance(wanted)


def _element_bytes(entry: TensorEntry) -> int:
    return entry.nbytes // max(math.prod(entry.shape), 1)


def _shortened(entry: TensorEntry) -> FileFault:
    return FileFault(f"{entry.file} became shorter while it was being read.")
