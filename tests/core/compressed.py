"""Random weights packed by compressed-tensors, beside the values of the integers behind them."""

import math

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from testing import oracle
from vllm_asym_moe import QuantizedWeight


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
    return weight, oracle.dequantize(codes, zero, scale, torch.arange(columns) // size)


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

    def project(self, name, expert, x):
        bias = self.weights[name].bias
        return x @ self.values[name][expert].T + (0 if bias is None else bias[expert].double())

    def __call__(self, x, weights, ids, activation=None):
        return oracle.moe(self.project, self.weights, self.experts, x, weights, ids, activation)
