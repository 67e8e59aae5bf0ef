"""A layer of Qwen3-30B-A3B. Compiling is most of the cost, so cases share its kernels."""

from dataclasses import replace
from functools import cache

import torch

from tests.kernels.cards import sparse_zeros
from tests.kernels.layer import FORMS, Layer, among_empty_experts
from vllm_asym_moe.tools.bench.cases import PRESETS

QWEN3 = PRESETS["qwen3-30b-a3b"]


class SparseQwen3(Layer):
    """For the emulator: two real experts, which are the last of `count`."""

    def __init__(self, form, count=QWEN3.experts):
        super().__init__(replace(QWEN3, experts=2, **FORMS[form]))
        self.first = count - 2
        self.experts = among_empty_experts(self.experts, self.first, sparse_zeros)

    def inputs(self, tokens):
        """Every token chooses the last expert. The last token fills all its slots, others one."""
        x = torch.randn(tokens, QWEN3.hidden, generator=self.random).to(self.shape.dtype)
        weights = torch.rand(tokens, QWEN3.top_k, generator=self.random)
        ids = torch.eye(QWEN3.top_k, dtype=torch.int32)[torch.arange(tokens) % QWEN3.top_k] * 2 - 1
        ids[-1] = torch.arange(QWEN3.top_k) % 2
        return x, weights, torch.where(ids < 0, -1, ids + self.first)

    def exact(self, x, weights, ids):
        return super().exact(x, weights, ids - self.first)


_sparse = cache(SparseQwen3)


def qwen3(card, form):
    return _sparse(form) if card.arch else Layer(replace(QWEN3, **FORMS[form]), card.device)
