"""The check at load bounds each element: wide enough for rounding, and not for a zero point."""

import random
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from testing.absent_gpu import absent_gpu
from testing.emulator import execute
from tests.kernels.cards import small_plan
from tests.kernels.layer import BF16, FP16
from vllm_asym_moe import QuantizedWeight, fused_moe, pack_experts
from vllm_asym_moe.core import reference, selfcheck
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import Plan, Step
from vllm_asym_moe.tools.bench.cases import random_orders

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
release = partial(pytest.param, marks=pytest.mark.release)
# Bits, group size, dtype, activation, biases, orders. Each is a set of kernels to compile.
FORMS = {
    "int4-bf16": (4, 32, BF16, "silu", False, 0),
    "int4-fp16": (4, 32, FP16, "silu", False, 0),
    "biases-bf16": (4, 64, BF16, "swigluoai", True, 1),
    "biases-fp16": (8, 32, FP16, "gelu", True, 0),
    "ungated-bf16": (8, None, BF16, "relu2", False, 0),
    "ungated-fp16": (4, None, FP16, "relu2", False, 0),
    "two-orders-bf16": (4, 128, BF16, "situ", False, 2),
    "two-orders-fp16": (4, 16, FP16, "gelu_tanh", False, 2),
}


@pytest.fixture(autouse=True)
def small_plans(monkeypatch):
    monkeypatch.setattr(selfcheck, "heuristic_plan", small_plan)
    monkeypatch.setattr(selfcheck, "choose_plan", small_plan)
    monkeypatch.setattr(selfcheck, "_checked", {})


def rounded_to_nearest(values, bits, group, dtype):
    """As a quantizer does it, from each group's least and largest value."""
    half, groups = 2 ** (bits - 1), values.unflatten(-1, (-1, group or values.shape[-1]))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scale = ((high - low) / (2 * half - 1)).to(dtype)
    step = scale.float().where(scale > 0, 1)
    zero = (-half - low / step).round().clamp(-half, half - 1)
    codes = (groups / step[..., None] + zero[..., None]).round().clamp(-half, half - 1)
    packed = pack_to_int32(codes.flatten(-2).to(torch.int8), bits)
    return QuantizedWeight(packed, scale, zero.to(torch.int8), bits, group)


def unruly_weight(draw, experts, rows, columns, bits, group, dtype, bias):
    """With some of what trained models have: outliers, dead parts, offsets and a low rank."""

    def some(count):
        return torch.randperm(count)[: draw.choice([1, 3, count // 4])]

    values = torch.randn(experts, rows, columns)
    for edit in (
        lambda: values.mul_(torch.randn_like(values).exp()),
        lambda: values.add_(3 * torch.randn(experts, rows, 1) * torch.randn(experts, 1, columns)),
        lambda: values.add_(torch.randn(experts, rows, 1)),
        lambda: values.mul_(torch.ones(rows).index_fill(0, some(rows), 100)[:, None]),
        lambda: values.mul_(torch.ones(columns).index_fill(0, some(columns), 50)),
        lambda: values.mul_(torch.ones(rows).index_fill(0, some(rows), 1e-3)[:, None]),
        lambda: values.index_fill_(1, some(rows), 0),
        lambda: values[..., :32].mul_(1e-30),
    ):
        if draw.random() < 0.3:
            edit()
    weight = rounded_to_nearest(values * 10 ** draw.uniform(-3, -1), bits, group, dtype)
    if draw.random() < 0.3:  # rows that are zero by their codes, with ordinary scales
        dead = some(rows)
        weight.zero_point[:, dead] = 0
        weight.packed[:, dead] = pack_to_int32(torch.zeros(1, columns, dtype=torch.int8), bits)
    biases = torch.randn(experts, rows) * 10 ** draw.uniform(-2, 1)
    return replace(weight, bias=biases.to(dtype) if bias else None)


def check_unruly_layers(form, seeds, hidden=256, intermediate=128, top_k=2):
    bits, group, dtype, activation, bias, orders = FORMS[form]
    options = {"dtype": dtype, "backend": "triton"}
    for seed in seeds:
        torch.manual_seed(seed)
        draw = random.Random(seed)
        weight = partial(unruly_weight, draw, bits=bits, group=group, dtype=dtype, bias=bias)
        names = ("up",) if activation == "relu2" else ("gate", "up")
        inputs = {name: weight(2, intermediate, hidden) for name in names}
        experts = pack_experts(**inputs, down=weight(2, hidden, intermediate))
        if orders:
            order = random_orders(2 * orders, hidden, torch.default_generator)
            experts = replace(experts, order=order.view(2, orders, -1))
        selfcheck._checked.clear()
        selfcheck.check_experts(experts, top_k=top_k, activation=activation, lora=bias, **options)
        selfcheck.check_linear(pack_linear(weight(1, hidden, intermediate)), **options)


@pytest.mark.parametrize(
    ("form", "seeds"), [("int4-bf16", 3), *(release(form, 20) for form in FORMS)]
)
def test_right_machine_code_passes(form, seeds, caplog):
    with absent_gpu("gfx1201", execute):
        check_unruly_layers(form, range(seeds))
    assert not caplog.messages


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("form", "seeds"), [("int4-bf16", 1), *(release(form, 3) for form in FORMS)]
)
def test_right_kernels_pass_in_the_interpreter(form, seeds, caplog):
    check_unruly_layers(form, range(100, 100 + seeds), 128, 128)
    assert not caplog.messages


@pytest.mark.parametrize("form", [release(form) for form in FORMS if form.endswith("bf16")])
def test_weights_rounded_to_bf16_pass_on_hopper(form, monkeypatch, caplog):
    """Only a GPU executes that path, so torch rounds here as its kernel does."""

    def in_bf16(function, *arguments, **options):
        def dequantize(codes, exact=Codes.dequantize):
            return exact(replace(codes, scale=codes.scale.bfloat16())).bfloat16().float()

        with monkeypatch.context() as patch:
            patch.setattr(Codes, "dequantize", dequantize)
            patch.setattr(reference, "moe", partial(reference.moe, stored_as=BF16))
            return function(*arguments, **options | {"backend": "torch"})

    monkeypatch.setattr(selfcheck, "current_gpu", lambda: Gpu("sm_90", 32))
    monkeypatch.setattr(selfcheck, "fused_moe", partial(in_bf16, fused_moe))
    monkeypatch.setattr(selfcheck, "linear", partial(in_bf16, linear))
    check_unruly_layers(form, range(40), top_k=4)
    assert not caplog.messages


@cache
def real_sized(dtype, experts=2):
    """Qwen3-30B-A3B's experts."""
    torch.manual_seed(0)
    shapes = {"gate": (768, 2048), "up": (768, 2048), "down": (2048, 768)}
    return {
        name: rounded_to_nearest(0.02 * torch.randn(experts, *shape), 4, 32, dtype)
        for name, shape in shapes.items()
    }


def with_one_zero_point_off_by_one(weight):
    zero = weight.zero_point.clone()
    zero[0, 70, 5] ^= 1
    return replace(weight, zero_point=zero)


def only_grouped(gpu, problem, torch_gemm=False):
    return Plan(gpu.variant, (Step(1, small_plan(gpu, problem).steps[-1].tiles),))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("gate", BF16), release("up", BF16), release("down", BF16), release("down", FP16)],
    ids=str,
)
def test_one_zero_point_off_by_one_in_a_real_sized_layer(name, dtype, monkeypatch, caplog):
    """Only the amd variant reads it wrong, so the portable one shows that a right kernel passes."""
    right = real_sized(dtype)
    wrong = pack_experts(**right | {name: with_one_zero_point_off_by_one(right[name])})

    def kernel(x, experts, *routing, plan, **options):
        experts = wrong if plan.variant == "amd" else experts
        return fused_moe(x, experts, *routing, plan=plan, **options)

    monkeypatch.setattr(selfcheck, "fused_moe", kernel)
    monkeypatch.setattr(selfcheck, "heuristic_plan", only_grouped)
    monkeypatch.setattr(selfcheck, "choose_plan", only_grouped)
    with absent_gpu("gfx1201", execute):
        experts = pack_experts(**right)
        plan = selfcheck.check_experts(experts, dtype=dtype, top_k=2, backend="triton")
    assert plan.variant == "portable"
    assert f"an {'output' if name == 'down' else 'intermediate value'} is off by" in caplog.text


def test_one_zero_point_off_by_one_in_a_real_sized_dense_layer(monkeypatch):
    right = real_sized(BF16)["up"].select(slice(0, 1))
    wrong = pack_linear(with_one_zero_point_off_by_one(right))
    monkeypatch.setattr(selfcheck, "current_gpu", lambda: Gpu("gfx1201", 32))
    monkeypatch.setattr(selfcheck, "linear", lambda x, *_, **__: linear(x, wrong, backend="torch"))
    with pytest.raises(selfcheck.KernelCheckError, match="an output is off by"):
        selfcheck.check_linear(pack_linear(right), dtype=BF16, backend="triton")
