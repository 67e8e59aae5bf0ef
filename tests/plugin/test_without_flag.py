"""Without the flag, vLLM keeps the layers that it has a HIP or a named kernel for, or a format."""

from importlib.util import find_spec

import pytest
import torch
from vllm.config import LoRAConfig

from tests.plugin.checkpoints import Experts, group, section
from tests.plugin.dense import OURS, dense_layer, kernel_of
from tests.plugin.platforms import rocm_card
from tests.plugin.ranks import Rank, assert_serves, quant_config
from tests.plugin.test_handover import PER_TOKEN
from vllm_asym_moe.plugin import BY_DEFAULT, compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

ALONE = "compressed-tensors"
W4A8 = "vllm.model_executor.layers.fused_moe.experts.rdna3_int4_int8_moe"
SYMMETRIC = group(size=128, symmetric=True)


@pytest.fixture(autouse=True)
def compiled_kernels(monkeypatch):
    monkeypatch.setattr(torch.ops._rocm_C, "moe_gptq_gemm_rdna3", None, raising=False)
    if find_spec(W4A8):
        monkeypatch.setattr(f"{W4A8}.rdna3_int4_int8_moe_kernel_available", lambda: True)


def built(method, experts_group, arch="gfx1100", **options):
    """The kernel and the parameters of experts whose model has zero points in its attention."""
    groups = experts_group | {"targets": ["re:.*experts.*"]}, group(targets=["re:.*self_attn.*"])
    with rocm_card(arch):
        config, experts = quant_config(section(*groups), method), Experts(2, 256, 256)
        rank = Rank(experts, config, options=options, params_dtype=torch.bfloat16)
    parameters = {name: (p.dtype, p.shape) for name, p in rank.layer.named_parameters()}
    return compat.experts_kernel(rank.method), parameters


def test_a_hip_kernel_stays_unless_the_flag_is_given(log):
    if (0, 27) <= compat.release() < (0, 30):  # vLLM fails to build it
        with pytest.raises(KeyError, match="intermediate_size_full"):
            built(ALONE, SYMMETRIC)
        assert built(BY_DEFAULT, SYMMETRIC)[0] is AsymMoEMethod
        return
    kernel, parameters = built(BY_DEFAULT, SYMMETRIC)
    assert "rdna3" in kernel.__name__.lower()
    assert (kernel, parameters) == built(ALONE, SYMMETRIC)
    assert log() == [
        f"asym_moe leaves experts to vLLM's {kernel.__name__}, unless --quantization is asym_moe"
    ]
    assert built("asym_moe", SYMMETRIC)[0] is AsymMoEMethod


@pytest.mark.parametrize("arch", ["gfx1201", "gfx942"])
@pytest.mark.parametrize("experts_group", [SYMMETRIC, group(), group(8), group(3)])
def test_the_generic_kernel_gives_way(arch, experts_group):
    assert built(BY_DEFAULT, experts_group, arch)[0] is AsymMoEMethod


@pytest.mark.parametrize(
    ("backend", "form"),
    [("rdna3_int4_int8", (group(), "gfx1100")), ("triton", (SYMMETRIC, "gfx1201"))],
)
def test_a_named_backend_stays(backend, form):
    if backend not in compat.backend_names("moe_backend"):
        pytest.skip("this release has no such back end")
    named = {"kernel_config__moe_backend": backend}
    assert built(BY_DEFAULT, *form, **named) == built(ALONE, *form, **named)


@pytest.mark.parametrize(
    "experts_group",
    [
        group(8, None, True, type="float") | {"format": "float-quantized"},
        group(8, None, True, type="float")
        | {"format": "float-quantized", "input_activations": PER_TOKEN | {"type": "float"}},
        group(8, None, True) | {"format": "int-quantized", "input_activations": PER_TOKEN},
        group(4, 32, True, type="float") | {"format": "mxfp4-pack-quantized"},
        group(4, 16, True, type="float", strategy="tensor_group")
        | {"format": "nvfp4-pack-quantized"},
    ],
    ids=["FP8 weights", "FP8", "W8A8", "MXFP4", "NVFP4"],
)
def test_another_format_is_built_or_refused_as_by_vllm_alone(experts_group):
    def outcome(method):
        try:
            return built(method, experts_group, "gfx942")
        except Exception:  # vLLM refuses with many types
            return "refused"

    assert outcome(BY_DEFAULT) == outcome(ALONE)


def test_reordered_experts_are_taken_from_a_hip_kernel_that_would_ignore_the_order():
    experts = Experts(2, 256, 256, size=128, symmetric=True, order=1)
    reordered = section(group(size=128, symmetric=True, actorder="group"))
    with rocm_card("gfx1100"):
        assert_serves(experts, quant_config(reordered, BY_DEFAULT), params_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("experts_group", "options", "cause"),
    [
        (group(8), {}, "zero points only to int4"),
        (group(actorder="group"), {}, "does not undo activation reordering"),
        (SYMMETRIC, {"lora_config": LoRAConfig()}, "leave out a LoRA adapter"),
    ],
)
def test_what_vllm_is_known_to_get_wrong_still_stops(experts_group, options, cause):
    with pytest.raises(AsymMoEError, match=cause):
        built(BY_DEFAULT, experts_group, "gfx942", kernel_config__moe_backend="triton", **options)


@pytest.mark.parametrize(
    ("arch", "options"), [("gfx1201", {}), ("gfx942", {"kernel_config__linear_backend": "triton"})]
)
def test_a_dense_layer_keeps_a_hip_or_named_kernel_and_its_parameters(arch, options):
    if arch == "gfx1201" and compat.release() < (0, 26):
        pytest.skip("this release has no hybrid kernel")

    def layer(method):
        with rocm_card(arch):
            config = quant_config(section(), method)
            own = dense_layer(config, None, (256, 256), dtype=torch.float16, **options)
        return kernel_of(own), {name: (p.dtype, p.shape) for name, p in own.named_parameters()}

    assert layer(BY_DEFAULT) == layer(ALONE)
    assert layer(BY_DEFAULT)[0] != OURS
