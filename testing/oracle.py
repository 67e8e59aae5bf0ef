"""The right answers, in float64. No formula here comes from the package."""

from functools import partial

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error

# The activations, from vLLM's definitions. A gated one takes gate and up.
UNGATED = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}


def gated(function):
    return lambda gate, up: function(gate) * up


def clamped_swiglu(gate, up, limit=7.0, alpha=1.702, beta=1.0):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def swiglu_step(gate, up, limit=7.0):
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def situ(gate, up, gate_cap=1.0, up_cap=None):
    up = up if up_cap is None else up_cap * torch.tanh(up / up_cap)
    return gate_cap * torch.tanh(gate / gate_cap) * torch.sigmoid(gate) * up


GATED = {name: gated(function) for name, function in UNGATED.items()}
GATED |= {"swigluoai": clamped_swiglu, "swiglustep": swiglu_step, "situ": situ}


def dequantize(codes, zero, scale, groups):
    """`codes` are [..., N, K], `zero` and `scale` [..., N, G], and `groups` has each column's."""
    return (codes.double() - zero[..., groups]) * scale.double()[..., groups]


def dequantize_fp4(packed, scale, groups, tensor_scale=1.0):
    """`packed` is uint8 [..., N, K / 2], and `scale` e4m3 or e8m0. As OCP's MX defines them."""
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)[..., : len(groups)].double()
    sign, exponent, mantissa = codes // 8, codes // 2 % 4, codes % 2
    size = torch.where(exponent > 0, 2 ** (exponent - 1) * (1 + mantissa / 2), mantissa / 2)
    if scale.dtype != torch.float8_e4m3fn:
        scale = 2 ** (scale.view(torch.uint8).double() - 127)
    return (-1) ** sign * size * scale.double()[..., groups] * tensor_scale


def moe(project, names, count, x, weights, ids, activation=None, weigh_inputs=False):
    """`project(name, expert, x)` is one of the projections `names`, of which the last is down.

    An id outside `range(count)` is skipped. The default activation is SiLU.
    """
    *first, down = names
    activation = activation or (GATED if len(first) == 2 else UNGATED)["silu"]
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in set(ids.unique().tolist()) & set(range(count)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        share = weights[tokens, choices, None].double()
        before, after = (share, 1) if weigh_inputs else (1, share)
        inputs = x[tokens].double() * before
        h = activation(*(project(name, expert, inputs) for name in first))
        out.index_add_(0, tokens, project(down, expert, h) * after)
    return out


def assert_right(y, expected, what="", by_token=True):
    """Each token as a whole, or else the batch. And each element: a wrong zero point spoils one."""
    tolerance = TOLERANCE[y.dtype]
    y, expected = (torch.atleast_2d(each).cpu().double() for each in (y, expected))
    assert y.shape == expected.shape
    for token, pair in enumerate(zip(y, expected, strict=True) if by_token else [(y, expected)]):
        error = relative_error(*pair)
        assert error < tolerance, f"token {token} is off by {error:.1e} {what}"
    # Rounding's standard deviation is under half the tolerance, so this is six or more.
    bound = tolerance * (3 * expected.square().mean(1, keepdim=True).sqrt() + expected.abs())
    wrong = ((y - expected).abs() > bound).nonzero().tolist()
    assert not wrong, f"wrong at these tokens and columns: {wrong[:8]} {what}"
