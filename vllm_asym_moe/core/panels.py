"""Between unpacked codes and the panels of a PackedMatrix."""

import torch

from vllm_asym_moe.core.bitpack import pack_codes, unpack_codes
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


def to_panels(weight: Codes, bits: int) -> dict[str, torch.Tensor]:
    """The tensors of a PackedMatrix, for a weight of whole panels and whole words."""
    evens_first = weight.codes.unflatten(-1, (-1, 16 // bits, 2)).mT.flatten(-3)
    # The largest scale is under 2**magnitude and |code - zero| under 2**bits.
    magnitude = torch.frexp(weight.scale.abs().amax(-1).float()).exponent
    exponent = (magnitude + bits - 15).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
    return {
        "codes": _rows_last(pack_codes(evens_first, bits)),
        "scale": _rows_last(weight.scale),
        "zero": pack_codes(_rows_last(weight.zero), bits).view(torch.uint8),
        "exponent": exponent.to(torch.int8).unflatten(1, (-1, PANEL_ROWS)),
    }


def from_panels(matrix: PackedMatrix, expert: int, panels: slice = slice(None)) -> Codes:
    """One expert's weight, [1, rows, columns], padding included."""
    layout, where = matrix.layout, (slice(expert, expert + 1), panels)
    codes = unpack_codes(_rows_first(matrix.codes[where]), layout.bits, layout.padded_columns)
    codes = codes.unflatten(-1, (-1, 2, 16 // layout.bits)).mT.flatten(-3)
    zero = unpack_codes(matrix.zero[where].view(torch.int32), layout.bits, PANEL_ROWS)
    return Codes(codes, _rows_first(matrix.scale[where]), _rows_first(zero), layout.group_size)


def _rows_last(tensor: torch.Tensor) -> torch.Tensor:
    """[E, rows, X] -> [E, panels, X, 64]"""
    return tensor.unflatten(1, (-1, PANEL_ROWS)).mT


def _rows_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.flatten(1, 2)
