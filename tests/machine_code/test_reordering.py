"""What activation reordering adds to a layer, and that it leaves every other layer as it is."""

from dataclasses import replace

import pytest
import torch

from testing.absent_gpu import absent_gpu
from testing.machine_code import hot_loop
from testing.machine_code.figures import compile_layer, gemms, meta_experts, meta_inputs
from tests.machine_code.cases import combinations
from vllm_asym_moe import fused_moe
from vllm_asym_moe.tools.bench.cases import PRESETS

QWEN = PRESETS["qwen3-30b-a3b"]
each_card = combinations(
    lambda arch: arch == "gfx1201", arch=["gfx1201", "gfx1100", "gfx942", "sm_90"]
)


def spills(arch, launches):
    return max(0 if arch == "sm_90" else hot_loop.read(each.kernel).spills for each in launches)


def compile_reordered(arch, tokens, orders):
    order = torch.empty(QWEN.experts, 2, QWEN.hidden, dtype=torch.int32, device="meta")[:, :orders]
    x, weights, ids = meta_inputs(QWEN, tokens)
    with absent_gpu(arch) as launches:
        fused_moe(x, replace(meta_experts(QWEN), order=order), weights, ids, backend="triton")
    return launches


@each_card
@pytest.mark.parametrize(("tokens", "count"), [(1, 3), (512, 4)])
def test_the_gather_is_part_of_prepare(arch, tokens, count):
    launches, plain = compile_reordered(arch, tokens, 1), compile_layer(arch, QWEN, tokens)
    assert (len(launches), launches[0].name) == (count, "prepare_kernel")
    assert gemms(launches)[1].kernel is gemms(plain)[1].kernel  # down's order is in the weights
    assert spills(arch, launches) <= spills(arch, compile_layer(arch, QWEN, tokens))


@each_card
@pytest.mark.parametrize("tokens", [1, 512])
def test_two_orders_compile(arch, tokens):
    launches = compile_reordered(arch, tokens, 2)
    assert gemms(launches)[0].arguments["ACTIVATION"] is None
    assert spills(arch, launches) <= spills(arch, compile_layer(arch, QWEN, tokens))


def test_a_layer_in_order_has_no_trace_of_the_gather():
    plain, reordered = (
        compile_layer("gfx1201", QWEN, 512)[0],
        compile_reordered("gfx1201", 512, 1)[0],
    )
    assert "%order_ptr" in reordered.kernel.asm["ttir"]
    assert "%order_ptr" not in plain.kernel.asm["ttir"]
