"""What follows a GEMM's sums in every kernel: an adapter's delta, the activation, the rounding."""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import activation
from vllm_asym_moe.core.kernels.unpack import high_half


class DeltaConstants(NamedTuple):
    """The shape of a core.adapter.Delta."""

    projections: int
    lead: int
    channels: int


@triton.jit
def load_delta(
    delta_ptr: tl.tensor,  # [slots, projections * channels]
    slot: tl.tensor,  # [M], or -1 for zeros
    first_row: tl.tensor,  # one for all, or [M, 1]
    BLOCK_N: tl.constexpr,
    DELTA: tl.constexpr,
) -> tl.tensor:
    """float32 [M, BLOCK_N], in the order of the matrix's rows."""
    first = first_row // DELTA.projections - DELTA.lead
    channel = first + tl.arange(0, BLOCK_N // DELTA.projections)[None, :]
    inside = (slot >= 0)[:, None] & (channel >= 0) & (channel < DELTA.channels)
    offset = (slot * (DELTA.projections * DELTA.channels))[:, None] + channel
    delta = tl.load(delta_ptr + offset, inside, 0.0)
    if DELTA.projections == 2:
        delta = tl.interleave(delta, tl.load(delta_ptr + DELTA.channels + offset, inside, 0.0))
    return delta.to(tl.float32)


@triton.jit
def activated(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """[..., N] -> the same, or [..., N / 2] where gate and up alternate."""
    if ACTIVATION is None:
        return y
    elif ACTIVATION.gated:
        gate, up = tl.split(tl.reshape(y, y.shape[:-1] + (y.shape[-1] // 2, 2)))  # noqa: RUF005
        return activation.gated(gate, up, ACTIVATION)
    else:
        return activation.nonlinear(y, ACTIVATION)


@triton.jit
def rounded(y: tl.tensor, dtype: tl.constexpr, TARGET: tl.constexpr) -> tl.tensor:
    if TARGET.slow_bf16_cast and dtype == tl.bfloat16:
        # Add half a unit in the last place, and truncate: half the instructions of the cast.
        leading = (y.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        return high_half(tl.fma(leading, 2**-8, y).to(tl.int32, bitcast=True), dtype)
    else:
        return y.to(dtype)
