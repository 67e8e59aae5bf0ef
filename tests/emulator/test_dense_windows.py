"""A rank's window of GLM-4.5-Air's dense layers, as gfx1201's machine code, against float64."""

import pytest
import torch

from testing.oracle import assert_right
from tests.kernels.cards import GFX1201
from tests.plugin.checkpoints import Weight
from vllm_asym_moe.core.element import INT4
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.share import Share, rank_range
from vllm_asym_moe.core.tiling.plan import Problem
from vllm_asym_moe.core.weight import Grouping, QuantizedWeight
from vllm_asym_moe.core.window import plan_window


@pytest.mark.release
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("columns", "ranks"), [(1408, 2), (1408, 8), (10944, 8)])
def test_every_step(columns, ranks):
    torch.manual_seed(0)
    weight, rank = Weight(64, columns, size=128), ranks - 1
    window, own = plan_window(Grouping(INT4, 128), columns, ranks), rank_range(columns, rank, ranks)
    share = Share((64, columns), range(64), own, 4)
    words = share.codes(weight.tensors()["weight_packed"], 4, "cpu")
    scale, zero = (share.per_group(each, 128)[None] for each in (weight.scale, weight.zero))
    stored = QuantizedWeight(words[None], scale, zero, 4, 128, len(own), first_column=own.start)
    matrix, x = pack_linear(stored, window.layout(64)), torch.randn(7, len(own)).bfloat16()
    for plan in GFX1201.steps(Problem.of_linear(matrix, x.dtype)):
        y = GFX1201.linear(plan, matrix, window.padded(x, rank))
        assert_right(y, x.double() @ weight.values().chunk(ranks, 1)[rank].T, plan)
