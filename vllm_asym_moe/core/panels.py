"""Between a weight's rows and the panels of a PackedMatrix."""

from typing import NamedTuple

import torch

from vllm_asym_moe.core.bitpack import pack_codes, swap_bits, unpack_codes
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.layout import PANEL_ROWS, PackedMatrix

# Keeps 2**exponent and its inverse normal numbers in float32.
_MAX_EXPONENT = 120
# Real models have dead groups, with scales such as 4e-31 or 0, beside ordinary ones.
NEGLIGIBLE_SCALE = 2.0**-24


def scale_span(bits: int) -> int:
    """A row's scales may differ by 2 to this power and all stay normal numbers in fp16.

    `exponent` puts the largest at 2**(14 - bits) or above, and normal numbers end at 2**-14.
    """
    return 28 - bits


class Rows(NamedTuple):
    """Rows of a weight, at a layout's width, groups and padded columns."""

    words: torch.Tensor  # int32 [E, N, words], columns in ascending order
    scale: torch.Tensor  # float [E, N, groups]
    zero: torch.Tensor  # uint8 [E, N, groups]


def to_panels(weight: Rows, bits: int) -> dict[str, torch.Tensor]:
    """The tensors of a PackedMatrix, for a weight of whole panels. Overwrites `weight.words`."""
    # The largest scale is under 2**magnitude and |code - zero| under 2**bits.
    magnitude = torch.frexp(weight.scale.abs().amax(-1).float()).exponent
    exponent = (magnitude + bits - 15).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
    return {
        "codes": _rows_last(_evens_first(weight.words, bits)),
        "scale": _rows_last(weight.scale),
        "zero": pack_codes(_rows_last(weight.zero), bits).view(torch.uint8),
        "exponent": _rows_last(exponent.to(torch.int8)[..., None]),
    }


def from_panels(matrix: PackedMatrix, expert: int, panels: slice = slice(None)) -> Codes:
    """One expert's weight, [1, rows, columns], padding included."""
    layout = matrix.layout
    words, scale, zero = (
        matrix.panels(name)[expert : expert + 1, panels] for name in ("codes", "scale", "zero")
    )
    codes = unpack_codes(_rows_first(words), layout.bits, layout.padded_columns)
    codes = codes.unflatten(-1, (-1, 2, 16 // layout.bits)).mT.flatten(-3)
    zero = unpack_codes(zero.view(torch.int32), layout.bits, PANEL_ROWS)
    return Codes(codes, _rows_first(scale), _rows_first(zero), layout.group_size)


def _evens_first(words: torch.Tensor, bits: int) -> torch.Tensor:
    """In place, move each word's even codes to its low half and its odd ones to its high half."""
    # Exchange the middle nibbles of each half, then the middle bytes.
    return swap_bits(words, [(4, 0x00F000F0), (8, 0x0000FF00)][bits == 8 :])


def _rows_last(tensor: torch.Tensor) -> torch.Tensor:
    """[E, rows, X] -> [E, panels, X, 64]"""
    return tensor.unflatten(1, (-1, PANEL_ROWS)).mT


def _rows_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.flatten(1, 2)
