"""A rank's window of GLM-4.5-Air's dense layers, as gfx1201's machine code, against float64."""

import pytest
import torch

from tests.emulator import execute
from tests.gpu.layer import assert_right, each_step
from tests.machine_code.absent_gpu import absent_gpu
from tests.plugin.checkpoints import Weight
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import Problem
from vllm_asym_moe.core.weight import QuantizedWeight, Scheme
from vllm_asym_moe.core.window import plan_window


@pytest.mark.release
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("columns", "ranks"), [(1408, 2), (1408, 8), (10944, 8)])
def test_every_step(columns, ranks):
    torch.manual_seed(0)
    weight, rank = Weight(64, columns, size=128), ranks - 1
    window = plan_window(Scheme(4, 128), columns, ranks)
    words = window.codes(weight.tensors()["weight_packed"], rank)
    scale, zero = (
        each[None, :, window.groups(rank, "cpu")] for each in (weight.scale, weight.zero)
    )
    matrix = pack_linear(QuantizedWeight(words[None], scale, zero, 4, window.group_size))
    x = torch.randn(7, window.share).bfloat16()
    for plan in each_step(Gpu("gfx1201", 32), Problem.of_linear(matrix, x.dtype)):
        with absent_gpu("gfx1201", execute):
            y = linear(window.padded(x, rank), matrix, backend="triton", plan=plan)
        assert_right(y, x.double() @ weight.values().chunk(ranks, 1)[rank].T, plan)
