"""AutoAWQ's GEMM format: int4, transposed, with the eight rows of a word shuffled."""

from collections.abc import Mapping

import torch

from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.formats.base import Form, Format, Shape, WeightScheme, WeightSpec

ROWS_PER_WORD = 8
_ROW_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]
_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


class AwqGemm(Format):
    codes, scale, zero = "qweight", "scales", "qzeros"

    def forms(self, suffix: str, spec: WeightSpec) -> list[Form]:
        words = spec.rows // ROWS_PER_WORD
        forms = {
            self.codes: ("int32", (spec.columns, words)),
            self.scale: ("float16", (spec.groups, spec.rows)),
            self.zero: ("int32", (spec.groups, words)),
        }
        return [forms[suffix]]

    def sizes(self, scheme: WeightScheme, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        columns, words = shapes[self.codes]
        return [(words * ROWS_PER_WORD, columns)]

    def decode(self, tensors: Mapping[str, torch.Tensor], spec: WeightSpec, rows: slice) -> Codes:
        codes, zero = (_unpack(tensors[suffix])[None, rows] for suffix in (self.codes, self.zero))
        return Codes(codes, tensors[self.scale].T[None, rows], zero, spec.scheme.group_size)

    def encode(self, weight: Codes) -> dict[str, torch.Tensor]:
        """`weight` holds one matrix of whole groups."""
        return {
            self.codes: _pack(weight.codes[0]),
            self.scale: weight.scale[0].half().T.contiguous(),
            self.zero: _pack(weight.zero[0]),
        }


def _pack(codes: torch.Tensor) -> torch.Tensor:
    """uint8 [N, M] -> int32 [M, N / 8]"""
    words = torch.zeros(len(codes) // ROWS_PER_WORD, codes.shape[1], dtype=torch.int32)
    for nibble, row in enumerate(_ROW_OF_NIBBLE):
        words |= codes[row::ROWS_PER_WORD].int() << 4 * nibble
    return words.T.contiguous()


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """int32 [M, N / 8] -> uint8 [N, M]"""
    words = words.T.contiguous()
    rows = [(words >> 4 * nibble).to(torch.uint8) & 15 for nibble in _NIBBLE_OF_ROW]
    return torch.stack(rows, 1).flatten(0, 1)
