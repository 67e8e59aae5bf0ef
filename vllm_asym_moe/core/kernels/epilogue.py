"""What the grouped kernel does with its sums."""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import activation
from vllm_asym_moe.core.kernels.unpack import high_half


@triton.jit
def per_token(value: tl.tensor) -> tl.tensor:
    """[TOKENS] -> float32 [TOKENS, 1], computed once and handed to the threads that need it.

    The reduction changes no value. Without it, the compiler has each thread gather for all of its
    tokens, and their addresses spill.
    """
    return tl.max(tl.broadcast_to(value.to(tl.float32)[None, :], [2, value.shape[0]]), 0)[:, None]


@triton.jit
def activated(y: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """[TOKENS, ROWS] -> the same, or half as many rows if GATED."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        y = activation.gated(gate, up, ACTIVATION)
    elif ACTIVATION is not None:
        y = activation.nonlinear(y, ACTIVATION)
    return y


@triton.jit
def rounded(y: tl.tensor, dtype: tl.constexpr, VARIANT: tl.constexpr) -> tl.tensor:
    if VARIANT == "amd" and dtype == tl.bfloat16:
        # Add half a unit in the last place, and cut: half the instructions of the plain cast.
        leading = (y.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        return high_half(tl.fma(leading, 2**-8, y).to(tl.int32, bitcast=True), dtype)
    else:
        return y.to(dtype)
