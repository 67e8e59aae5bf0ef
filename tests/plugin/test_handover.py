"""What our kernels do not serve goes to vLLM after one warning, or stops with our message."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from vllm.config import CUDAGraphMode, LoRAConfig
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.platforms import current_platform

from testing.oracle import UNGATED, clamped_swiglu, gated
from tests.plugin.checkpoints import GATED, PREFIX, Experts, group, section
from tests.plugin.models import Model, completed, config_of, model_config, save, under
from tests.plugin.operators import by_token, install_operators
from tests.plugin.ranks import Rank, assert_close, assert_serves, quant_config
from tests.plugin.writers import WRITERS
from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError

BY_NAME = {"kernel_config__moe_backend": "triton"}
SYMMETRIC = section(group(symmetric=True))
PER_TOKEN = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}
HANDS_OVER = compat.release() >= (0, 27)  # older releases have kernels that these tests do not run
hands_over = pytest.mark.skipif(not HANDS_OVER, reason="the load stops on this release")


def build(config=None, options=None, experts=None, **layer):
    return Rank(experts or Experts(), config, options=options, params_dtype=torch.float16, **layer)


def vllm_takes_zero_points():
    try:
        build(quant_config(name="compressed-tensors"))
    except AssertionError:
        return False
    return True


def is_vllms(rank):
    return any(kind.__name__.startswith("CompressedTensors") for kind in type(rank.method).mro())


@pytest.mark.parametrize("symmetric", [False, True])
def test_lora_is_refused_on_vllms_kernels_which_would_leave_it_out(symmetric):
    with pytest.raises(AsymMoEError, match=f"{PREFIX}, because --moe-backend.*leave out a LoRA"):
        build(section(group(symmetric=symmetric)), BY_NAME | {"lora_config": LoRAConfig()})


@hands_over
def test_lora_on_attention_alone_does_not_stop_a_handover():
    lora = LoRAConfig(target_modules=["qkv_proj", "o_proj"])
    assert is_vllms(build(SYMMETRIC, BY_NAME | {"lora_config": lora}))


@pytest.mark.parametrize("symmetric", [False, True])
@hands_over
def test_options_that_need_vllms_kernels(log, symmetric):
    options, reason = BY_NAME, "--moe-backend triton"
    config = quant_config(section(group(symmetric=symmetric)))
    if not symmetric and not vllm_takes_zero_points():
        with pytest.raises(AsymMoEError, match=f"because {reason}.*only from 0.29"):
            build(config, options)
        return
    assert is_vllms(build(config, options))
    assert is_vllms(build(config, options, prefix=PREFIX.replace("0", "1")))
    (warning,) = log()
    assert f"leaves experts to vLLM's own kernels, because {reason}" in warning


def test_batch_invariance_is_not_promised_by_our_kernels(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(AsymMoEError, match="VLLM_BATCH_INVARIANT is set"):
        build(section(group(8)), experts=Experts(bits=8))


@hands_over
def test_quantized_activations_that_vllm_serves(log):
    weights = group(8, None, symmetric=True) | {"input_activations": PER_TOKEN}
    assert "W8A8Int8" in type(build(section(weights, format="int-quantized")).method).__name__
    assert "because the activations are quantized too" in log()[0]


def test_float_weights_that_vllm_serves(log):
    weights = group(8, None, True, type="float") | {
        "input_activations": PER_TOKEN | {"type": "float"}
    }
    assert "Fp8" in type(build(section(weights, format="float-quantized")).method).__name__
    assert "because the weights are 8-bit floats" in log()[0]


@pytest.mark.parametrize("spelling", ["group", "dynamic", True, "GROUP"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_scattered_groups(symmetric, spelling):
    config = section(group(symmetric=symmetric, actorder=spelling))
    with pytest.raises(AsymMoEError, match="does not undo activation reordering"):
        Rank(Experts(), config, options={"kernel_config__moe_backend": "triton"})


@pytest.mark.parametrize(
    ("config", "layer", "cause"),
    [
        (section(group() | {"input_activations": PER_TOKEN}), {}, "activations are quantized"),
        (section(group(size=24)), {}, "group size 24 is not a multiple of 16"),
        (section(group(8, None, strategy="tensor")), {}, "strategy is 'tensor'"),
        (section(group(8), format="int-quantized"), {}, "stored as 'int-quantized'"),
        (section(group(8)), {"options": BY_NAME}, "zero points only to int4"),
        (SYMMETRIC, {"options": BY_NAME, "experts": Experts(bias=True)}, "bias"),
        (
            section(group(symmetric=True), group(size=64, targets=[r"re:.*experts\.1\."])),
            {"options": BY_NAME},
            "gives every expert the first one's scheme",
        ),
        (section(group(size=128)), {"options": BY_NAME, "size": 2}, "--moe-backend"),
        (SYMMETRIC, {"options": BY_NAME, "activation": "gelu"}, "not tested.*activation, gelu"),
        (
            section(group(8, None, True, type="float"), format="float-quantized"),
            {},
            "8-bit floats.*not tested.*--quantization compressed-tensors",
        ),
    ],
)
def test_what_vllm_would_get_wrong_or_refuse(config, layer, cause):
    if config is SYMMETRIC and not HANDS_OVER:
        cause = "not tested vLLM's CompressedTensorsWNA16MoEMethod"
    with pytest.raises(AsymMoEError, match=cause):
        build(config, **layer)


@pytest.mark.parametrize("load_format", ["sharded_state", "runai_streamer_sharded"])
def test_presharded_weights(load_format):
    with pytest.raises(AsymMoEError, match=f"--load-format {load_format}"):
        build(options={"load_config__load_format": load_format})


def test_aiters_fused_shared_experts():
    rank = build(SYMMETRIC)
    # vLLM sets this only where AITER is installed.
    rank.layer.expert_map_manager.num_fused_shared_experts = 1
    with rank.running(), pytest.raises(AsymMoEError, match=r"FUSION_SHARED_EXPERTS.*Serve without"):
        rank.layer.quant_config.get_quant_method(rank.layer, PREFIX)


def test_an_all_to_all_back_end_that_batches_by_expert():
    options = {
        "across": ("_DP", "_EP"),
        "parallel_config__enable_expert_parallel": True,
        "parallel_config__all2all_backend": "deepep_low_latency",
    }
    with pytest.raises(AsymMoEError, match="--all2all-backend deepep_low_latency"):
        build(section(group(8)), options, size=2)


@hands_over
def test_a_layer_that_vllm_serves_is_still_checked():
    experts, name = Experts(symmetric=True), "1.up_proj.weight_scale"
    tensors = experts.tensors()
    build(SYMMETRIC, BY_NAME).load(tensors)
    with pytest.raises(AsymMoEError, match=f"{PREFIX}.{name} is float16"):
        build(SYMMETRIC, BY_NAME).load(tensors | {name: tensors[name][:64]})


@pytest.fixture
def operators(monkeypatch):
    install_operators(partial(monkeypatch.setattr, raising=False))


EXPERT_PARALLEL = {"parallel_config__enable_expert_parallel": True}
RELU2 = dict(activation="relu2_no_mul", formula=UNGATED["relu2"])
HANDED_OVER = {
    "int4": {},
    "groups of 128": dict(form={"size": 128}),
    "int8": dict(form={"bits": 8}),
    "tensor parallel": dict(size=2),
    "GPTQ": dict(writer=WRITERS["GPTQModel"]),
    "AWQ": dict(writer=WRITERS["AWQ"]),
    "expert parallel": dict(size=2, options=EXPERT_PARALLEL),
    "plain zero points": dict(tensors=partial(Experts.tensors, packed_zeros=False)),
    "stacked tensors": dict(tensors=partial(Experts.stacked, separator="_")),
    "a clamp": dict(swiglu_limit=0.5, formula=partial(clamped_swiglu, limit=0.5, alpha=1, beta=0)),
    "gelu_tanh": dict(activation="gelu_tanh", formula=gated(UNGATED["gelu_tanh"])),
    "relu2": RELU2 | dict(names=GATED[1:]),
}


@pytest.mark.interpreter
@pytest.mark.usefixtures("operators")
@pytest.mark.parametrize("case", HANDED_OVER)
@hands_over
def test_a_layer_that_we_hand_over_is_computed_rightly(case):
    layer = dict(HANDED_OVER[case])
    form = layer.pop("form", {})
    form = form | {"symmetric": "bits" in form or not vllm_takes_zero_points()}
    if "bits" in form and compat.release() < (0, 29):
        pytest.skip("this release has no Triton kernel for int8 in groups")
    if "size" in form and (0, 29) <= compat.release() < (0, 31):
        pytest.skip("this release stops on the zero points of rows that are one group wide")
    experts = Experts(2, names=layer.pop("names", GATED), **form)
    writer = layer.pop("writer", None)
    if writer is WRITERS["AWQ"] and not vllm_takes_zero_points():
        pytest.skip("AWQ always has zero points")
    layer["tensors"] = layer.get("tensors", partial(Experts.tensors, writer=writer))(experts)
    layer["options"] = BY_NAME | layer.get("options", {})
    config = writer.section(**form) if writer else section(group(**form))
    ranks = assert_serves(experts, config, tokens=2, params_dtype=torch.float16, **layer)
    assert is_vllms(ranks[0])


@pytest.mark.interpreter
@pytest.mark.usefixtures("operators")
@hands_over
def test_handed_over_with_the_router_weight_on_the_input():
    experts = Experts(2, symmetric=True)
    x, weights, ids = experts.inputs(2, top_k=1, dtype=torch.float16)
    rank = build(SYMMETRIC, BY_NAME, experts, top_k=1, apply_router_weight_on_input=True)
    expected = experts.answer(x.double() * weights, torch.ones_like(weights), ids)
    assert_close(rank.load(experts.tensors())(x, weights, ids), expected)


@pytest.mark.interpreter
@pytest.mark.usefixtures("operators")
@hands_over
def test_handed_over_for_batch_invariance_a_token_does_not_depend_on_its_batch(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    experts = Experts(2, symmetric=True)
    rank, batch = build(SYMMETRIC, experts=experts), experts.inputs(40, dtype=torch.float16)
    together = rank.load(experts.tensors())(*batch)
    assert is_vllms(rank)
    assert_close(together, experts.answer(*batch))
    assert torch.equal(rank(*(each[:1] for each in batch)), together[:1])


@pytest.mark.interpreter
@pytest.mark.usefixtures("operators")
@pytest.mark.parametrize(("kind", "dtype"), [("int", torch.int8), ("float", torch.float8_e4m3fn)])
def test_handed_over_w8a8(monkeypatch, kind, dtype):
    if kind == "int" and not HANDS_OVER:
        pytest.skip("this release has no kernel for int8 on ROCm")
    # The interpreter lacks the FP8 of gfx942, which is pretended.
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", lambda *_: False)
    monkeypatch.setattr(type(current_platform), "fp8_dtype", lambda *_: torch.float8_e4m3fn)
    # The kernel's bf16 products are made fp32 ones, since the interpreter does not round to bf16.
    types = dict.fromkeys(("bfloat16", "float16", "float32"), triton_moe.tl.float32)
    monkeypatch.setattr(triton_moe, "tl", SimpleNamespace(**types))
    experts, tensors = Experts(2, bits=8, size=None, symmetric=True, dtype=torch.float32), {}
    for (expert, name), weight in experts.weights.items():
        tensors[f"{expert}.{name}.weight"] = weight.codes.to(dtype)
        tensors[f"{expert}.{name}.weight_scale"] = weight.scale
        weight.codes = weight.codes.to(dtype).double()

    def quantized(x):
        codes, scale = by_token(x, dtype)
        return codes.double() * scale

    weights = group(8, None, True, type=kind) | {"input_activations": PER_TOKEN | {"type": kind}}
    rank = Rank(experts, section(weights, format=f"{kind}-quantized")).load(tensors)
    x, *routing = experts.inputs(2)
    exact = experts.answer(x, *routing)
    rounded = experts.answer(quantized(x.double()), *routing, lambda g, u: quantized(F.silu(g) * u))
    assert relative_error(rounded, exact) > 1e-3
    as_w8a16 = kind == "int" and compat.release() == (0, 27)
    assert_close(rank(x, *routing), exact if as_w8a16 else rounded)


def test_a_kernel_that_no_test_has_run_is_refused_as_that():
    method = mock.Mock(experts_cls=type("Rdna3Experts", (), {}))
    with (
        mock.patch.object(CompressedTensorsConfig, "get_quant_method", return_value=method),
        pytest.raises(AsymMoEError, match=r"not tested vLLM's Rdna3Experts.*compressed-tensors"),
    ):
        build(section(group(8)), {"kernel_config__moe_backend": "rdna3_int4_int8"})


def test_activations_that_an_option_quantizes_are_not_left_as_they_are(tmp_path):
    asked = QuantizationConfigArgs(moe={"activation": "mxfp8"})
    config = model_config(save(tmp_path), quantization_config=asked)
    with pytest.raises(AsymMoEError, match="--quantization-config quantizes the activations"):
        build(options={"model_config": config})


@pytest.mark.parametrize("flag", [None, "asym_moe"])
@pytest.mark.parametrize(("kind", "layer"), [("moe", PREFIX), ("linear", "qkv_proj")])
def test_an_option_that_would_quantize_a_layer_again(tmp_path, flag, kind, layer):
    pytest.importorskip("vllm.model_executor.layers.quantization.online.requantization")
    asked = {"quantization_config": QuantizationConfigArgs(**{kind: "fp8_per_tensor"})}
    save(tmp_path, quantization_config=section())
    with pytest.raises(AsymMoEError, match=f"would quantize .*{layer} again"):
        Model(tmp_path, flag, "dummy", "bfloat16", arguments=asked)


@hands_over
def test_a_missing_tensor_stops_a_layer_that_vllm_serves_without_headers(tmp_path):
    tensors = under(PREFIX, Experts(symmetric=True).tensors())
    del tensors[name := f"{PREFIX}.1.up_proj.weight_scale"]
    config = section(group(symmetric=True, targets=[r"re:.*\.experts\."]))
    save(tmp_path, quantization_config=config)
    torch.save(completed(config_of(), tensors), tmp_path / "model.pt")
    with pytest.raises(AsymMoEError, match=f"lacks {name}"):
        Model(tmp_path, "asym_moe", "pt", "float16", **BY_NAME)


def test_float32_is_refused_where_graphs_would_capture_it():
    gpu, mode = {"device_config__device_type": "cuda"}, "compilation_config__cudagraph_mode"
    graphs = gpu | {mode: CUDAGraphMode.FULL_AND_PIECEWISE}
    assert_serves(Experts(), options=gpu | {mode: CUDAGraphMode.NONE})
    assert_serves(Experts(), options=graphs, params_dtype=torch.float16)
    with pytest.raises(AsymMoEError, match="--enforce-eager"):
        Rank(Experts(), options=graphs)
