"""gfx90a's matrix instruction reads fp16 subnormals as zero. Small values must survive that.

Nothing here executes Instinct code. So gfx90a's launches run in Triton's interpreter, and the amd
variant as gfx1201 machine code, each with a matrix instruction that flushes.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from testing.absent_gpu import absent_gpu
from testing.emulator import alu, execute
from testing.oracle import assert_right
from tests.kernels.cards import small_plan
from tests.kernels.every_code import assert_exact
from tests.kernels.layer import FP4_FORMS, FP16, Layer
from tests.kernels.lora import LoraLayer
from tests.machine_code.cases import combinations
from vllm_asym_moe import fused_moe, pack_experts
from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.kernels import grouped
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling import tuning_file
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Step
from vllm_asym_moe.tools.bench.cases import LayerShape

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SHAPE = LayerShape(2, 2, 128, 96, dtype=FP16)
TILES = GroupedTiles(16, 1, 32)
DECODE = Plan("amd", (Step(1, (DecodeTiles(64, 1),) * 2),))


def flushed(values, kind="f16"):
    least_normal = 2.0 ** (-14 if kind == "f16" else -126)
    return np.where(np.abs(values) < least_normal, 0, values).astype(values.dtype)


def flush_operands(monkeypatch):
    """Of the emulator's instructions, only the matrix and the dot products widen theirs."""
    monkeypatch.setattr(
        alu, "widen", lambda bits, kind, exact=alu.widen: flushed(exact(bits, kind), kind)
    )


@contextmanager
def flushing_interpreter(monkeypatch):
    def dot(a, b, *rest, exact=interpreter_builder.create_dot):
        return exact(*(TensorHandle(flushed(each.data), each.dtype) for each in (a, b)), *rest)

    monkeypatch.setattr(interpreter_builder, "create_dot", dot)
    monkeypatch.setattr(tuning_file, "current_gpu", lambda: Gpu("gfx90a", 64))
    yield


@contextmanager
def flushing_emulator(monkeypatch, known=True):
    flush_operands(monkeypatch)
    if known:
        traits = replace(Gpu("gfx1201", 32).traits, flushes_fp16=True, dot2=())
        monkeypatch.setattr(Gpu, "traits", property(lambda _: traits))
        # Its cache knows a card by its name.
        monkeypatch.setattr(grouped, "_launch_settings", grouped._launch_settings.__wrapped__)
    with absent_gpu("gfx1201", execute):
        yield


@pytest.fixture(params=["amd", pytest.param("portable", marks=pytest.mark.interpreter)])
def plan(request, monkeypatch):
    """Makes a plan of some tiles, for a card that flushes."""
    card = flushing_emulator if request.param == "amd" else flushing_interpreter
    with card(monkeypatch):
        yield lambda *tiles: Plan(request.param, (Step(1, tiles),))


def scaled(layer, **factors):
    for name, factor in factors.items():
        layer.weights[name].scale.mul_(factor)
    layer.experts = replace(pack_experts(**layer.weights), order=layer.order)
    return layer


def assert_serves(layer, plan, size):
    """A token of `size`, beside an ordinary one and one of zeros."""
    x, weights, ids = layer.inputs(3)
    x *= torch.tensor([[size], [2.0**-8 if size < 2.0**-12 else 1], [0]])
    adapter = layer.adapter(x, weights, ids) if isinstance(layer, LoraLayer) else None
    y = fused_moe(x, layer.experts, weights, ids, backend="triton", plan=plan, adapter=adapter)
    layer.assert_right(y, x, weights, ids)


@pytest.mark.parametrize("fill", [0, 1])
def test_a_small_intermediate(plan, fill):
    assert_serves(Layer(SHAPE), plan(TILES, replace(TILES, fill=fill)), 2.0**-6)


@pytest.mark.parametrize("orders", [0, 1, 2])
def test_subnormal_inputs(plan, orders):
    layer = scaled(Layer(SHAPE, orders=orders), gate=2.0**9, up=2.0**9)
    assert_serves(layer, plan(TILES, TILES), 2.0**-15)


def test_subnormal_weights(plan):
    layer = scaled(Layer(SHAPE), up=2.0**-12, down=2.0**12)
    assert_serves(layer, plan(TILES, TILES), 1.0)


each_fp4_form = combinations(lambda form: form == "mxfp4-fp16", form=FP4_FORMS)


@each_fp4_form
def test_every_fp4_code_and_scale_in_grouped(plan, form):
    assert_exact(form, partial(fused_moe, backend="triton", plan=plan(TILES, TILES)))


@pytest.mark.release
def test_dead_groups_in_bf16(monkeypatch):
    run = partial(fused_moe, backend="triton", plan=Plan("amd", (Step(1, (TILES, TILES)),)))
    with flushing_emulator(monkeypatch):
        assert_exact("mxfp4-bf16", run, dead=True)


@each_fp4_form
def test_every_fp4_code_and_scale_in_decode(monkeypatch, form):
    with flushing_emulator(monkeypatch):
        assert_exact(form, partial(fused_moe, backend="triton", plan=DECODE))


@pytest.mark.release
@pytest.mark.parametrize("tiles", [DecodeTiles(64, 1), TILES], ids=["decode", "grouped"])
def test_fp4_would_lose_values_on_a_card_that_is_not_known_to_flush(monkeypatch, tiles):
    run = partial(fused_moe, backend="triton", plan=Plan("amd", (Step(1, (tiles, tiles)),)))
    with flushing_emulator(monkeypatch, known=False), pytest.raises(AssertionError, match="differ"):
        assert_exact("mxfp4-fp16", run)


def test_no_dot_product_gets_a_subnormal_bf16_of_fp4(monkeypatch):
    flush_operands(monkeypatch)
    with absent_gpu("gfx1201", execute) as launches:
        assert_exact("nvfp4-bf16", partial(fused_moe, backend="triton", plan=DECODE))
    assert all("v_dot2_f32_bf16" in launch.kernel.asm["amdgcn"] for launch in launches)


def test_with_an_adapter(plan):
    assert_serves(LoraLayer(SHAPE), plan(TILES, TILES), 2.0**-6)


@pytest.mark.parametrize(
    "tiles",
    [TILES, replace(TILES, fill=1), GroupedTiles(32, 1, 32, fill=1)],
    ids=["whole", "split", "split-wide"],
)
def test_a_dense_layer_from_the_smallest_inputs_to_the_largest(plan, tiles):
    layer = Layer(replace(SHAPE, experts=1, top_k=1, hidden=256))
    x = layer.inputs(3)[0] * torch.tensor([[2.0**-13], [1], [2.0**12]], dtype=FP16)
    x[2, 0] = 65504
    y = linear(x, pack_linear(layer.weights["up"]), backend="triton", plan=plan(tiles))
    assert_right(y, layer.project("up", 0, x))


@pytest.mark.parametrize("dense", [False, True], ids=["experts", "dense"])
@pytest.mark.parametrize("known", [False, True], ids=["unknown", "known"])
def test_the_check_at_load_refuses_a_card_that_is_not_known_to_flush(monkeypatch, known, dense):
    monkeypatch.setattr(selfcheck, "heuristic_plan", small_plan)
    monkeypatch.setattr(selfcheck, "choose_plan", small_plan)
    monkeypatch.setattr(selfcheck, "_checked", {})
    options = {"dtype": FP16, "backend": "triton"}
    refusal = pytest.raises(
        selfcheck.KernelCheckError, match=r"decode kernel disagrees.*grouped kernel disagrees"
    )
    with flushing_emulator(monkeypatch, known), nullcontext() if known else refusal:
        if dense:
            weight = Layer(replace(SHAPE, experts=1, top_k=1)).weights["up"]
            plan = selfcheck.check_linear(pack_linear(weight), **options)
        else:
            plan = selfcheck.check_experts(Layer(SHAPE).experts, top_k=2, **options)
        assert plan.variant == "amd"
