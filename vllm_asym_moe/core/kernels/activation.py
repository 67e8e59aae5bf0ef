"""The Triton twin of core/activation.py. ACTIVATION holds the fields of its dataclass, in order."""

import triton
import triton.language as tl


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
    NAME: tl.constexpr = ACTIVATION[0]
    LIMIT: tl.constexpr = ACTIVATION[1]
    ALPHA: tl.constexpr = ACTIVATION[2]
    GATE_CAP: tl.constexpr = ACTIVATION[4]
    if NAME == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    elif NAME == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        return x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "swiglustep":
        return _at_most(x * _sigmoid(x), LIMIT)
    elif NAME == "situ":
        return GATE_CAP * _tanh(x * (1 / GATE_CAP)) * _sigmoid(x)
    else:
        if LIMIT is not None:
            x = _at_most(x, LIMIT)
        return x * _sigmoid(ALPHA * x)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    LIMIT: tl.constexpr = ACTIVATION[1]
    BETA: tl.constexpr = ACTIVATION[3]
    UP_CAP: tl.constexpr = ACTIVATION[5]
    if UP_CAP is not None:
        up = UP_CAP * _tanh(up * (1 / UP_CAP))
    if LIMIT is not None:
        up = -_at_most(-_at_most(up, LIMIT), LIMIT)
    if BETA is not None:
        up += BETA
    return nonlinear(gate, ACTIVATION) * up
