"""The hopper variant's relabelling of rows and columns, in Triton's interpreter."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from testing.oracle import assert_right
from tests.kernels.every_code import assert_exact
from tests.kernels.layer import FP4_FORMS, RAGGED, RAGGED_FP4, Layer, make_hard
from tests.kernels.lora import LoraLayer
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.kernels import hopper
from vllm_asym_moe.core.kernels.unpack import high_half, low_half
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling import tuning_file
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Plan, Step

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("poisoned_memory")]
each_width = pytest.mark.parametrize("name", ["int4-g16-fp16", "int8-channel-fp16", "nvfp4-fp16"])
SHAPES = RAGGED | RAGGED_FP4


@triton.jit
def dequantize2(word, MASK: tl.constexpr, BIAS: tl.constexpr, zero, scale):
    pair = word & MASK | BIAS
    low = ((low_half(pair, tl.float16) - zero) * scale).to(tl.int16, bitcast=True)
    high = ((high_half(pair, tl.float16) - zero) * scale).to(tl.int16, bitcast=True)
    return low.to(tl.int32) & 0xFFFF | high.to(tl.int32) << 16


@triton.jit
def product(half, scale):
    """Its bits. FP4's are exact, so bf16 may be truncated."""
    if scale.dtype == tl.float16:
        return (low_half(half, tl.float16) * scale).to(tl.int16, bitcast=True).to(tl.int32)
    else:
        factor = scale.to(tl.int16, bitcast=True).to(tl.int32) << 16
        exact = (half << 16).to(tl.float32, bitcast=True) * factor.to(tl.float32, bitcast=True)
        return exact.to(tl.int32, bitcast=True) >> 16


@triton.jit
def multiply2(pair, scale):
    return product(pair, scale) & 0xFFFF | product(pair >> 16, scale) << 16


@pytest.fixture(autouse=True)
def hopper_without_ptx(monkeypatch):
    monkeypatch.setattr(hopper, "dequantize2", dequantize2)
    monkeypatch.setattr(hopper, "multiply2", multiply2)
    monkeypatch.setattr(hopper, "finished", lambda total: total)
    monkeypatch.setattr(tuning_file, "current_gpu", lambda: Gpu("sm_90", 32))


@each_width
@pytest.mark.parametrize(
    "tiles",
    [
        (GroupedTiles(8, 4, 32), GroupedTiles(8, 1, 32, fill=1)),
        (GroupedTiles(32, 8, 16, tail=16), GroupedTiles(32, 4, 32, tail=16)),
        (GroupedTiles(16, 2, 32), GroupedTiles(16, 4, 32)),
    ],
    ids=["by warp", "wgmma", "one of each"],
)
def test_experts(name, tiles):
    layer = Layer(SHAPES[name], bias=True)
    x, weights, ids = make_hard(*layer.inputs(37 if tiles[0].tail else 5))
    options = {"activation": layer.shape.activation, "plan": Plan("hopper", (Step(1, tiles),))}
    layer.assert_right(fused_moe(x, layer.experts, weights, ids, **options), x, weights, ids)


@each_width
def test_a_dense_layer_in_parts_of_k(name):
    layer = Layer(replace(SHAPES[name], experts=1, top_k=1), bias=True)
    x, plan = layer.inputs(19)[0], Plan("hopper", (Step(1, (GroupedTiles(16, 4, 16, fill=1),)),))
    assert_right(linear(x, pack_linear(layer.weights["up"]), plan=plan), layer.project("up", 0, x))


@pytest.mark.release
@pytest.mark.parametrize("form", FP4_FORMS)
def test_every_fp4_code_and_scale(form, monkeypatch):
    def widened(operand):  # the interpreter would multiply the bits of bf16 as integers
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def dot(a, b, *rest, exact=interpreter_builder.create_dot):
        return exact(widened(a), widened(b), *rest)

    monkeypatch.setattr(interpreter_builder, "create_dot", dot)
    plan = Plan("hopper", (Step(1, (GroupedTiles(64, 4, 16),) * 2),))
    assert_exact(form, partial(fused_moe, plan=plan))


def test_an_adapter_sees_the_intermediate_in_its_own_order():
    layer = LoraLayer(RAGGED["int4-g16-fp16"])
    x, weights, ids = layer.inputs(5)
    plan = Plan("hopper", (Step(1, (GroupedTiles(16, 4, 32),) * 2),))
    options = {"activation": "gelu", "plan": plan, "adapter": layer.adapter(x, weights, ids)}
    layer.assert_right(fused_moe(x, layer.experts, weights, ids, **options), x, weights, ids)
