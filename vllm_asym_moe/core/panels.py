"""Between a weight's rows and the panels of a PackedMatrix."""

from typing import NamedTuple

import torch

from vllm_asym_moe.core.bitpack import move_bits, pack_codes, swap_bits, unpack_codes
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.element import Element
from vllm_asym_moe.core.layout import PANEL_ROWS, MatrixLayout, PackedMatrix

# Keeps 2**exponent and its inverse normal numbers in float32.
_MAX_EXPONENT = 120
# Real models have dead groups, with scales such as 4e-31 or 0, beside ordinary ones.
NEGLIGIBLE_SCALE = 2.0**-24
# From the bits of a word's floats to the places that their decoders read.
_MOVES = {
    "e2m1": ((0, 0x70707070), (1, 0x87878787), (4, 0x08080808)),
    "e4m3": ((0, 0x807F807F), (7, 0x00800080), (31, 0x7F007F00)),
}


def scale_span(element: Element) -> int:
    """A row's scales may differ by 2 to this power, and fp16 holds its weights.

    For integers `exponent` puts the largest at 2**(14 - bits) or above, and normal numbers end at
    2**-14. For e2m1 it puts the largest at 2, and 0.5 times 2**-23 is the last subnormal.
    """
    return 28 - element.bits


class Rows(NamedTuple):
    """Rows of a weight, at a layout's width, groups and padded columns."""

    words: torch.Tensor  # int32 [E, N, words], columns in ascending order
    scale: torch.Tensor  # [E, N, groups], as the element holds them
    zero: torch.Tensor  # uint8 [E, N, groups]


def to_panels(weight: Rows, layout: MatrixLayout) -> dict[str, torch.Tensor]:
    """A PackedMatrix's tensors for whole panels of groups. Overwrites `weight.words`."""
    element, names = layout.element, layout.tensors(weight.scale.dtype)
    words = _evens_first(weight.words, element.bits)
    if element.code in _MOVES:
        words = move_bits(words, _MOVES[element.code], back=False)
    tensors = {"codes": _rows_last(words), "scale": _rows_last(weight.scale)}
    if "zero" in names:
        tensors["zero"] = pack_codes(_rows_last(weight.zero), element.bits).view(torch.uint8)
    if "exponent" in names:
        exponent = _exponents(weight.scale, element)
        tensors["exponent"] = _rows_last(exponent.to(torch.int8)[..., None])
    return tensors


def from_panels(matrix: PackedMatrix, expert: int, panels: slice = slice(None)) -> Codes:
    """One expert's weight, [1, rows, columns], padding included."""
    layout, element = matrix.layout, matrix.layout.element

    def own(name: str) -> torch.Tensor:
        return matrix.panels(name)[expert : expert + 1, panels]

    words = _rows_first(own("codes"))
    if element.code in _MOVES:
        words = move_bits(words, _MOVES[element.code], back=True)
    codes = unpack_codes(words, element.bits, layout.padded_columns)
    codes = codes.unflatten(-1, (-1, 2, 16 // element.bits)).mT.flatten(-3)
    scale = _rows_first(own("scale"))
    zero = torch.zeros_like(scale, dtype=torch.uint8)
    if element.has_zero:
        zero = _rows_first(unpack_codes(own("zero").view(torch.int32), element.bits, PANEL_ROWS))
    row_scale = own("row_scale").flatten(1) if element.has_row_scale else None
    return Codes(codes, scale, zero, layout.group_size, element=element, row_scale=row_scale)


def _exponents(scale: torch.Tensor, element: Element) -> torch.Tensor:
    """[E, N, groups] -> [E, N]"""
    if element.scale == "e8m0":  # which is its exponent plus 127
        return (scale.amax(-1).short() - 128).clamp(min=-126)
    # The largest scale is under 2 to this power.
    magnitude = torch.frexp(scale.abs().amax(-1).float()).exponent
    return (magnitude + element.bits - 15).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)


def _evens_first(words: torch.Tensor, bits: int) -> torch.Tensor:
    """In place, move each word's even codes to its low half and its odd ones to its high half."""
    # Exchange the middle nibbles of each half, then the middle bytes.
    return swap_bits(
        words, (swap for swap in [(4, 0x00F000F0), (8, 0x0000FF00)] if swap[0] >= bits)
    )


def _rows_last(tensor: torch.Tensor) -> torch.Tensor:
    """[E, rows, X] -> [E, panels, X, 64]"""
    return tensor.unflatten(1, (-1, PANEL_ROWS)).mT


def _rows_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.flatten(1, 2)
