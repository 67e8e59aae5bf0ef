"""Weights packed by compressed-tensors, and the layer in float64 from the integers behind them."""

import math

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from vllm_asym_moe import QuantizedWeight

# Written from vLLM's definitions: (gate, up) -> output.
GATED = {
    "silu": lambda g, u: F.silu(g) * u,
    "gelu": lambda g, u: F.gelu(g) * u,
    "gelu_tanh": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "relu2": lambda g, u: g.relu() ** 2 * u,
}


def quantized(
    experts, rows, columns, bits=4, group=32, dtype=torch.float16, zeros="packed", bias=False
):
    """A QuantizedWeight, and its values in float64."""
    half, size = 2 ** (bits - 1), group or columns
    groups = math.ceil(columns / size)
    codes = torch.randint(-half, half, (experts, rows, columns), dtype=torch.int8)
    zero = torch.randint(-half, half, (experts, rows, groups), dtype=torch.int8) * (zeros != "none")
    scale = ((torch.rand(experts, rows, groups) + 0.5) / (half * columns**0.5)).to(dtype)
    stored = {"packed": pack_to_int32(zero, bits, packed_dim=0), "plain": zero, "none": None}[zeros]
    biases = torch.randn(experts, rows).to(dtype) if bias else None
    weight = QuantizedWeight(pack_to_int32(codes, bits), scale, stored, bits, group, bias=biases)

    def spread(per_group):
        return per_group.double().repeat_interleave(size, -1)[..., :columns]

    return weight, (codes - spread(zero)) * spread(scale)


class Layer:
    """`.weights` are the arguments of pack_experts; calling it gives the answer in float64."""

    def __init__(self, experts=4, hidden=128, intermediate=64, gated=True, seed=0, **form):
        torch.manual_seed(seed)
        self.experts, self.hidden = experts, hidden
        self.weights, self.values = {}, {}
        for name in ("gate", "up", "down") if gated else ("up", "down"):
            shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
            self.weights[name], self.values[name] = quantized(experts, *shape, **form)

    def inputs(self, tokens, top_k=2, dtype=torch.float16):
        weights, ids = torch.rand(tokens, self.experts).topk(top_k)
        return torch.randn(tokens, self.hidden).to(dtype), weights, ids.int()

    def project(self, name, x, expert):
        bias = self.weights[name].bias
        return x @ self.values[name][expert].T + (0 if bias is None else bias[expert].double())

    def __call__(self, x, weights, ids, activation=GATED["silu"]):
        x, out = x.double(), torch.zeros(x.shape, dtype=torch.float64)
        for expert in range(self.experts):
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            up = self.project("up", x[tokens], expert)
            if "gate" in self.weights:
                h = activation(self.project("gate", x[tokens], expert), up)
            else:
                h = activation(up, 1.0)
            y = self.project("down", h, expert) * weights[tokens, choices, None].double()
            out.index_add_(0, tokens, y)
        return out
