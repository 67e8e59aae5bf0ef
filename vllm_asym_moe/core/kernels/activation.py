"""The Triton twin of core/activation.py."""

from typing import NamedTuple

import triton
import triton.language as tl


class ActivationConstants(NamedTuple):
    """An `Activation`'s fields, and whether the matrix interleaves gate and up."""

    name: str
    limit: float | None
    alpha: float | None
    beta: float | None
    gate_cap: float | None
    up_cap: float | None
    gated: bool


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the closed form cancels, and a large cap in front would magnify the loss.
    series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15)))
    return tl.where(tl.abs(x) < 0.1, series, 2 * _sigmoid(2 * x) - 1)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp(-x))  # on AMD, a division takes ten instructions
    return root * root


@triton.jit
def _at_most(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.where(x > limit, limit, x)  # unlike tl.minimum, keeps a NaN


@triton.jit
def nonlinear(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Applied to the gate, or to the only projection of an ungated expert."""
    if ACTIVATION.name == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION.name == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION.name == "gelu_tanh":
        return x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION.name == "swiglustep":
        return _at_most(x * _sigmoid(x), ACTIVATION.limit)
    elif ACTIVATION.name == "situ":
        return ACTIVATION.gate_cap * _tanh(x * (1 / ACTIVATION.gate_cap)) * _sigmoid(x)
    else:
        if ACTIVATION.limit is not None:
            x = _at_most(x, ACTIVATION.limit)
        return x * _sigmoid(ACTIVATION.alpha * x)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.up_cap is not None:
        up = ACTIVATION.up_cap * _tanh(up * (1 / ACTIVATION.up_cap))
    if ACTIVATION.limit is not None:
        up = -_at_most(-_at_most(up, ACTIVATION.limit), ACTIVATION.limit)
    if ACTIVATION.beta is not None:
        up += ACTIVATION.beta
    return nonlinear(gate, ACTIVATION) * up
