"""Round a 16-bit weight to int8, with a scale and a zero point for each group."""

from functools import partial

import torch

from vllm_asym_moe.core.element import INT8
from vllm_asym_moe.core.layout import MatrixLayout, PackedMatrix
from vllm_asym_moe.core.packing import WEIGHTS_AT_ONCE, fill_panels
from vllm_asym_moe.core.panels import Rows, scale_span

GROUP_SIZE = 64
MOST_BYTES = 0.56  # of the 16-bit weight's
# One fewer than the codes have, so that they still cover a group once its scale is rounded to bf16.
_STEPS = 254
# Added to a float32, it rounds that to an integer, which the low byte then holds.
_ROUNDER = 1.5 * 2**23
_CACHED_WEIGHTS = 2**21  # a CPU makes its passes over these in its cache


def int8_layout(rows: int, columns: int) -> MatrixLayout | None:
    """None where padding would take the saving away."""
    layout = MatrixLayout(rows, columns, INT8, GROUP_SIZE)
    return layout if 0 < layout.nbytes() <= MOST_BYTES * 2 * rows * columns else None


def pack_rounded(weight: torch.Tensor, layout: MatrixLayout) -> PackedMatrix:
    """An [N, K] weight, ready for `linear`, with scales in its dtype. Zeros stay exact.

    `layout` is from `int8_layout`. Raises ValueError if a value is not finite.
    """
    if weight.shape != (shape := (layout.rows, layout.columns)):
        raise ValueError(f"the weight must be {list(shape)}, got {list(weight.shape)}")
    matrix = PackedMatrix.empty(layout, 1, weight.dtype, weight.device)
    at_once = _CACHED_WEIGHTS if weight.is_cpu else WEIGHTS_AT_ONCE
    fill_panels(matrix, partial(_rounded, weight.detach(), layout), at_once)
    # Such a value has spoilt its scale. Asking only now makes the host wait for the GPU once.
    if not weight.is_meta and not matrix.scale.amax().isfinite():
        raise ValueError("the weight holds a value that is not finite")
    return matrix


def _rounded(weight: torch.Tensor, layout: MatrixLayout, rows: range) -> Rows:
    held = weight[rows.start : rows.stop]
    groups = held.new_empty(len(rows), layout.groups * layout.group_size, dtype=torch.float32)
    groups[: len(held), : layout.columns] = held
    groups[len(held) :].zero_()
    groups[:, layout.columns :].zero_()
    groups = groups.view(1, len(rows), layout.groups, layout.group_size)

    low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
    scale = _scales(low, high, weight.dtype)
    step = scale.float()
    zero = _ROUNDER - low / step
    codes = _low_bytes(groups.div_(step[..., None]).add_(zero[..., None]))
    return Rows(codes.flatten(2).view(torch.int32)[..., : layout.words], scale, _low_bytes(zero))


def _scales(low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scale = high / _STEPS - low / _STEPS  # their difference may overflow
    scale.clamp_(min=scale.amax(-1, keepdim=True) * 2.0 ** (1 - scale_span(INT8)))
    # Makes up for the coarse rounding of fp16's subnormals. bf16's may be flushed to zero.
    least = 2.0**-24 if dtype == torch.float16 else torch.finfo(torch.float32).tiny
    return scale.add_(least).to(dtype)


def _low_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.int32).to(torch.uint8)
