"""The kernels with LoRA's terms as RDNA machine code, against merged weights in float64."""

from dataclasses import replace

import pytest

from tests.emulator.harness import emulate_moe
from tests.emulator.test_kernels import QWEN3, each_kernel, rdna3_at_release
from tests.gpu.layer import RAGGED, each_step, make_hard, mapped
from tests.gpu.lora import LoraLayer
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import Problem

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def hard_inputs(layer, tokens):
    # The outliers' weights are zero only without an adapter, and fp16 would overflow.
    return make_hard(*layer.inputs(tokens), outliers=False)


@rdna3_at_release
@each_kernel
@pytest.mark.parametrize(
    ("name", "orders"), [("int4-g128-bf16", 0), ("int4-g128-bf16", 2), ("int8-channel-fp16", 0)]
)
def test_ragged_layers_with_a_bias_and_an_expert_map(arch, kernel, name, orders):
    layer = LoraLayer(RAGGED[name], bias=True, orders=orders)
    x, weights, ids = hard_inputs(layer, 6)
    global_ids, expert_map, ids = mapped(ids)
    options = {"activation": layer.shape.activation, "expert_map": expert_map}
    adapter = layer.adapter(x, weights, ids)
    y = emulate_moe(arch, kernel, layer.experts, x, weights, global_ids, adapter=adapter, **options)
    layer.assert_right(y, x, weights, ids)


@rdna3_at_release
@each_kernel
def test_a_shard_that_starts_inside_a_group(arch, kernel):
    layer = LoraLayer(replace(RAGGED["int8-g64-bf16"], bits=4, activation="silu"))
    inputs, total = hard_inputs(layer, 6), 0
    for channels in (slice(0, 40), slice(40, 88)):
        experts, adapter = layer.shard(channels), layer.adapter(*inputs, channels)
        total += emulate_moe(arch, kernel, experts, *inputs, adapter=adapter).float()
    assert experts.layout.lead
    layer.assert_right(total.bfloat16(), *inputs)


@pytest.mark.release
@pytest.mark.parametrize("arch", ["gfx1201", "gfx1100"])
def test_each_step_at_a_real_size(arch):
    layer = LoraLayer(replace(QWEN3, experts=2, top_k=2))
    problem = Problem.of_experts(layer.experts, QWEN3.dtype, 2, None)
    for plan in each_step(Gpu(arch, 32), problem):
        inputs = hard_inputs(layer, 4 + plan.steps[0].tiles[0].tail if plan.steps[0].block else 4)
        y = emulate_moe(arch, plan, layer.experts, *inputs, adapter=layer.adapter(*inputs))
        layer.assert_right(y, *inputs, plan)
