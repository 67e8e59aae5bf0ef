"""The check at load tells a right kernel from a wrong one, whatever the size of the weights."""

from dataclasses import replace

import pytest
import torch

from testing.absent_gpu import absent_gpu
from testing.emulator import execute
from tests.core.compressed import Layer, quantized
from tests.kernels.cards import small_plan
from vllm_asym_moe import pack_experts
from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.core.tiling.gpu import Gpu

FP16, BF16 = torch.float16, torch.bfloat16
# The dtype, and factors on the scales of gate, up and down: one for all experts, or one for each.
SIZES = {
    "ordinary": (FP16, 1, 1, 1),
    "overflow": (FP16, 500, 500, 500),
    "underflow": (FP16, 1e-3, 1e-3, 1e-3),
    "subnormal-scales": (FP16, 2e-5, 2e-5, 2e-5),
    "large-inside": (FP16, 1e4, 1e4, 1e-4),
    "small-inside": (FP16, 1e-4, 1e-4, 1e5),
    "small-up": (FP16, 100, 1e-4, 1),
    "unlike-experts": (FP16, [1e4, 1, 1, 1e-4], [1e4, 1, 1, 1e-4], 1),
    "dead-ends": (FP16, 1, [0, 0, 1, 1], [1, 1, 1, 0]),
    "bf16-overflow": (BF16, 1e15, 1e15, 1e15),
    "bf16-underflow": (BF16, 1e-20, 1e-20, 1e-20),
}
DENSE_SIZES = [(FP16, 1), (FP16, 1e5), (FP16, 2e-5), (BF16, 1e-30), (BF16, 1e25)]
FAULTS = {"zeros": 0.0, "nan": torch.nan, "infinite": torch.inf, "slightly-wrong": 1.03}


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(selfcheck, "_checked", {})


def scaled(weight, values, factors):
    scale = (weight.scale.double() * torch.tensor(factors).view(-1, 1, 1)).to(weight.scale.dtype)
    return replace(weight, scale=scale), values * (scale.double() / weight.scale).repeat_interleave(
        32, -1
    )


def scaled_layer(dtype, *factors, **form):
    layer = Layer(4, 64, 32, dtype=dtype, **form)
    for name, factor in zip(layer.weights, factors, strict=True):
        layer.weights[name], layer.values[name] = scaled(
            layer.weights[name], layer.values[name], factor
        )
    return layer


@pytest.fixture
def check(monkeypatch):
    """Checks a layer against a kernel that gives `fault` times the answer in float64."""
    monkeypatch.setattr(selfcheck, "current_gpu", lambda: Gpu("gfx1201", 32))

    def run(layer, fault=1.0):
        def kernel(x, experts, weights, ids, **options):
            return (layer(x, weights, ids) * fault).to(x.dtype)

        monkeypatch.setattr(selfcheck, "fused_moe", kernel)
        dtype, experts = layer.weights["up"].scale.dtype, pack_experts(**layer.weights)
        return selfcheck.check_experts(experts, dtype=dtype, top_k=2, backend="triton")

    return run


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_only_the_right_kernel_passes(check, size, bias):
    layer = scaled_layer(*SIZES[size], bias=bias)
    for fault in FAULTS.values():
        with pytest.raises(KernelCheckError, match="disagrees"):
            check(layer, fault)
    assert check(layer).variant == "amd"
    assert bias or all(each.conclusive for each in selfcheck._checked.values())


@pytest.mark.parametrize(("dtype", "factor"), DENSE_SIZES, ids=str)
def test_only_the_right_dense_kernel_passes(monkeypatch, dtype, factor):
    weight, values = scaled(*quantized(1, 64, 64, dtype=dtype), factor)
    monkeypatch.setattr(selfcheck, "current_gpu", lambda: Gpu("gfx1201", 32))

    def check(fault):
        def kernel(x, matrix, **options):
            return (x.double() @ values[0].T * fault).to(dtype)

        monkeypatch.setattr(selfcheck, "linear", kernel)
        return selfcheck.check_linear(pack_linear(weight), dtype=dtype, backend="triton")

    for fault in FAULTS.values():
        with pytest.raises(KernelCheckError, match="disagrees"):
            check(fault)
    assert check(1.0).variant == "amd"
    assert [each.conclusive for each in selfcheck._checked.values()] == [True]


@pytest.mark.parametrize("bias", [False, True])
def test_a_dead_layer_vouches_for_no_other(check, bias):
    dead = scaled_layer(FP16, 0, 0, 0, bias=bias)
    with pytest.raises(KernelCheckError, match="disagrees"):
        check(dead, torch.nan)
    assert check(dead).variant == "amd"
    with pytest.raises(KernelCheckError, match="disagrees"):
        check(scaled_layer(FP16, 1, 1, 1, bias=bias), 1.03)


def test_weights_that_are_not_finite_pass_no_kernel(check):
    with pytest.raises(KernelCheckError, match="no finite result in float16"):
        check(scaled_layer(FP16, 1, torch.nan, 1))


def dummy(layer):
    """As `--load-format dummy` leaves a layer."""
    for weight in layer.weights.values():
        weight.scale.uniform_(-1e-3, 1e-3)
    return layer


def zero_by_its_codes(layer):
    for weight in layer.weights.values():
        weight.packed.fill_(0x77777777)
        weight.zero_point.fill_(0x77777777)
    return layer


@pytest.mark.parametrize("dtype", [FP16, pytest.param(BF16, marks=pytest.mark.release)], ids=str)
@pytest.mark.parametrize(
    "activation", ["silu", pytest.param("swigluoai", marks=pytest.mark.release)]
)
def test_the_real_kernels_pass_at_every_size(dtype, activation, caplog, monkeypatch):
    monkeypatch.setattr(selfcheck, "choose_plan", small_plan)
    layers = [scaled_layer(*size) for size in SIZES.values() if size[0] == dtype]
    layers += [edit(scaled_layer(dtype, 1, 1, 1)) for edit in (dummy, zero_by_its_codes)]
    options = {"dtype": dtype, "top_k": 2, "activation": activation, "backend": "triton"}
    for layer in layers:
        selfcheck._checked.clear()
        with absent_gpu("gfx1201", execute):
            selfcheck.check_experts(pack_experts(**layer.weights), **options)
        assert not caplog.messages
