"""Between a weight's rows and the panels of a PackedMatrix."""

from typing import NamedTuple

import torch

from vllm_asym_moe.core.bitpack import pack_codes, swap_bits, unpack_codes
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.element import Element
from vllm_asym_moe.core.layout import PANEL_ROWS, MatrixLayout, PackedMatrix

# Keeps 2**exponent and its inverse normal numbers in float32.
_MAX_EXPONENT = 120
# Real models have dead groups, with scales such as 4e-31 or 0, beside ordinary ones.
NEGLIGIBLE_SCALE = 2.0**-24


def scale_span(element: Element) -> int:
    """A row's scales may differ by 2 to this power, and its weights stay normal numbers in fp16.

    `exponent` puts the largest at 2**(14 - magnitude) or above, and normal numbers end at 2**-14.
    e2m1 has one bit less of magnitude, and needs it for the value 0.5.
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
    tensors = {
        "codes": _rows_last(_evens_first(weight.words, element.bits)),
        "scale": _rows_last(weight.scale),
    }
    if "zero" in names:
        tensors["zero"] = pack_codes(_rows_last(weight.zero), element.bits).view(torch.uint8)
    if "exponent" in names:
        # The largest scale is under 2 to this power.
        magnitude = torch.frexp(element.scales(weight.scale).abs().amax(-1).float()).exponent
        exponent = (magnitude + element.magnitude - 15).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
        tensors["exponent"] = _rows_last(exponent.to(torch.int8)[..., None])
    return tensors


def from_panels(matrix: PackedMatrix, expert: int, panels: slice = slice(None)) -> Codes:
    """One expert's weight, [1, rows, columns], padding included."""
    layout, element = matrix.layout, matrix.layout.element

    def own(name: str) -> torch.Tensor:
        return matrix.panels(name)[expert : expert + 1, panels]

    codes = unpack_codes(_rows_first(own("codes")), element.bits, layout.padded_columns)
    codes = codes.unflatten(-1, (-1, 2, 16 // element.bits)).mT.flatten(-3)
    scale = _rows_first(own("scale"))
    zero = torch.zeros_like(scale, dtype=torch.uint8)
    if element.has_zero:
        zero = _rows_first(unpack_codes(own("zero").view(torch.int32), element.bits, PANEL_ROWS))
    row_scale = own("row_scale").flatten(1) if element.has_row_scale else None
    return Codes(codes, scale, zero, layout.group_size, element=element, row_scale=row_scale)


def _evens_first(words: torch.Tensor, bits: int) -> torch.Tensor:
    """In place, move each word's even codes to its low half and its odd ones to its high half."""
    # Exchange the middle nibbles of each half, then the middle bytes.
    return swap_bits(words, [(4, 0x00F000F0), (8, 0x0000FF00)][bits == 8 :])


def _rows_last(tensor: torch.Tensor) -> torch.Tensor:
    """[E, rows, X] -> [E, panels, X, 64]"""
    return tensor.unflatten(1, (-1, PANEL_ROWS)).mT


def _rows_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.flatten(1, 2)
