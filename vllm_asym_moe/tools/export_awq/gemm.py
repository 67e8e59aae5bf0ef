"""AutoAWQ's GEMM tensors for one [N, K] weight, and the proof that they hold the same weight."""

from typing import NamedTuple

import torch

from vllm_asym_moe.core.codes import Codes

COLUMNS_PER_WORD = 8
_COLUMN_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


class GemmWeight(NamedTuple):
    qweight: torch.Tensor  # int32 [K, N / 8]
    qzeros: torch.Tensor  # int32 [groups, N / 8]
    scales: torch.Tensor  # float16 [groups, N]


def gemm_specs(rows: int, columns: int, group_size: int) -> dict[str, tuple[str, tuple[int, int]]]:
    """The safetensors dtype and the shape of each tensor of a GemmWeight."""
    words, groups = rows // COLUMNS_PER_WORD, columns // group_size
    return {
        "qweight": ("I32", (columns, words)),
        "qzeros": ("I32", (groups, words)),
        "scales": ("F16", (groups, rows)),
    }


def to_gemm(weight: Codes, group_size: int) -> GemmWeight:
    """`weight` holds one matrix, and `group_size` divides both its groups and its K."""
    split = weight.split_groups(group_size)
    scales = split.scale[0].half().T.contiguous()
    return GemmWeight(_pack(split.codes[0]), _pack(split.zero[0]), scales)


def holds_same_weight(gemm: GemmWeight, weight: Codes) -> bool:
    """Decode `gemm` and compare every weight with the source's.

    float32 holds the product of a 4-bit difference and a float16 scale exactly.
    """
    scale = gemm.scales.T
    group_size = gemm.qweight.shape[0] // gemm.scales.shape[0]
    codes, zero = _unpack(gemm.qweight), _unpack(gemm.qzeros)
    rows_at_once = max(1, 2**20 // codes.shape[1])
    for first in range(0, codes.shape[0], rows_at_once):
        rows = slice(first, first + rows_at_once)
        decoded = Codes(codes[None, rows], scale[None, rows], zero[None, rows], group_size)
        if not torch.equal(decoded.dequantize(), _select_rows(weight, rows).dequantize()):
            return False
    return True


def _select_rows(weight: Codes, rows: slice) -> Codes:
    return Codes(
        weight.codes[:, rows], weight.scale[:, rows], weight.zero[:, rows], weight.group_size
    )


def _pack(codes: torch.Tensor) -> torch.Tensor:
    """uint8 [N, M] -> int32 [M, N / 8]"""
    words = torch.zeros(len(codes) // COLUMNS_PER_WORD, codes.shape[1], dtype=torch.int32)
    for nibble, column in enumerate(_COLUMN_OF_NIBBLE):
        words |= codes[column::COLUMNS_PER_WORD].int() << 4 * nibble
    return words.T.contiguous()


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """int32 [M, N / 8] -> uint8 [N, M]"""
    words = words.T.contiguous()
    columns = [(words >> 4 * nibble).to(torch.uint8) & 15 for nibble in _NIBBLE_OF_COLUMN]
    return torch.stack(columns, 1).flatten(0, 1)
