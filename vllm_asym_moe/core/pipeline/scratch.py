"""Scratch memory. Each buffer holds a matrix's inputs or its results, a row for a token or slot.

The same record sizes a chunk and allocates for it.
"""

from typing import NamedTuple

import torch

from vllm_asym_moe.core.layout import MatrixLayout, unaliased


class Buffer(NamedTuple):
    width: int
    dtype: torch.dtype

    @property
    def stride(self) -> int:
        return unaliased(self.width, self.dtype.itemsize)

    @property
    def row_bytes(self) -> int:
        return self.stride * self.dtype.itemsize

    def allocate(self, rows: int, like: torch.Tensor) -> torch.Tensor:
        return like.new_empty_strided((rows, self.width), (self.stride, 1), dtype=self.dtype)


def inputs_of(matrix: MatrixLayout, dtype: torch.dtype) -> Buffer:
    return Buffer(matrix.padded_columns, dtype)


def results_of(matrix: MatrixLayout, dtype: torch.dtype) -> Buffer:
    return Buffer(matrix.rows, dtype)
