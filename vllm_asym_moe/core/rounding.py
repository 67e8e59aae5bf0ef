"""Round a 16-bit weight to int8, with a scale and a zero point for each group."""

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.layout import MatrixLayout, PackedMatrix
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.panels import scale_span
from vllm_asym_moe.core.weight import QuantizedWeight

GROUP_SIZE = 32
MOST_BYTES = 0.56  # of the 16-bit weight's


def int8_layout(rows: int, columns: int) -> MatrixLayout | None:
    """None where padding would take the saving away."""
    layouts = (MatrixLayout(rows, columns, 8, size) for size in (GROUP_SIZE, 2 * GROUP_SIZE))
    return next(
        (each for each in layouts if each.nbytes() <= MOST_BYTES * 2 * rows * columns), None
    )


def round_to_int8(weight: torch.Tensor, group_size: int) -> QuantizedWeight:
    """[N, K] to a stack of one. Scales are in the weight's dtype."""
    rows, columns = weight.shape
    groups = F.pad(weight, (0, -columns % group_size)).float().view(rows, -1, group_size)
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    limits = torch.finfo(weight.dtype)
    scale = (high - low) / 255
    scale = scale.maximum(scale.amax(-1, keepdim=True) * 2.0 ** (1 - scale_span(8)))
    scale = (scale * (1 + limits.eps / 2) + limits.tiny * limits.eps).to(weight.dtype)
    zero = (-low / scale).round()
    codes = (groups / scale[..., None] + zero[..., None]).round().clamp(0, 255).to(torch.uint8)
    words = codes.flatten(1)[:, : columns + -columns % 4].contiguous().view(torch.int32)
    signed = (zero - 128).to(torch.int8)
    return QuantizedWeight(words[None], scale[None], signed[None], 8, group_size, columns)


def pack_rounded(weight: torch.Tensor, layout: MatrixLayout) -> PackedMatrix:
    """A 16-bit [N, K] weight, ready for `linear`. `layout` is from `int8_layout`."""
    return pack_linear(round_to_int8(weight, layout.group_size), layout)
