"""Our dense kernel in the place of vLLM's generic ones, and where vLLM's choice stands."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import CompilationMode, KernelConfig
from vllm.model_executor.kernels.linear.mixed_precision import conch
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.models import utils

from tests.plugin.checkpoints import PREFIX, Experts, Weight, group, section
from tests.plugin.dense import NAME, OURS, assert_serves_dense, dense_layer, kernel_of
from tests.plugin.models import Model, save, under
from tests.plugin.platforms import ENVIRONMENT, pretend, rocm_card
from tests.plugin.ranks import assert_close, quant_config
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.dense import method

GENERIC, HYBRID, RDNA3 = "TritonW4A16", "RDNAHybridW4A16", "RDNA3W4A16"
FP16 = {"dtype": torch.float16}
TRITON = {"kernel_config__linear_backend": "triton"}


def chosen(*form, name="asym_moe", dtype=torch.float16, **options):
    config = quant_config(section(group(*form)), name)
    return kernel_of(dense_layer(config, None, (256, 256), dtype=dtype, **options))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_cdna_gets_ours_for_every_scheme(arch):
    with rocm_card(arch):
        assert chosen(4, 32, name="compressed-tensors") == GENERIC
        forms = [(b, size, s) for b in (4, 8) for size in (32, 128, None) for s in (False, True)]
        assert {chosen(*form, dtype=torch.bfloat16) for form in forms} == {OURS}
        assert chosen(4, 32) == OURS


def test_symmetric_int8_in_fp16_keeps_exllama_where_vllm_would_take_it():
    stock = chosen(8, 32, True, name="compressed-tensors")
    assert chosen(8, 32, True) == {GENERIC: OURS, "Exllama": "Exllama"}[stock]


@pytest.mark.skipif(compat.release() < (0, 26), reason="this release has no hybrid kernel")
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151", "gfx1201"])
def test_rdna_keeps_its_hip_kernels(arch):
    with rocm_card(arch):
        assert chosen(4, 32) == chosen(4, 128) == HYBRID
        assert chosen(4, 128, True) == (RDNA3 if arch == "gfx1100" else HYBRID)
        # No HIP kernel takes these.
        assert chosen(4, None, name="compressed-tensors") == GENERIC
        assert chosen(4, None) == chosen(4, 256) == chosen(8, 32) == OURS


def test_nvidia_keeps_marlin(monkeypatch):
    with pretend("cuda"):
        assert chosen(4, 128) == "Marlin"
        monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MarlinLinearKernel,HummingLinearKernel")
        assert chosen(4, 128, name="compressed-tensors") == GENERIC
        assert chosen(4, 128) == OURS


def test_conch_gives_way_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(conch, "find_spec", lambda _: SimpleNamespace())
    assert chosen(8, 128, name="compressed-tensors") == "Conch"
    assert chosen(8, 128) == OURS
    assert chosen(8, 128, kernel_config__linear_backend="conch") == "Conch"


def test_an_explicit_backend_stays():
    assert chosen(**TRITON) == GENERIC


def test_an_override_for_these_layers_comes_before_the_backend():
    if not hasattr(KernelConfig(), "linear_backend_per_quant"):
        pytest.skip("this vLLM has no overrides")
    option = "kernel_config__linear_backend_per_quant"
    assert chosen(**{option: {"mixed_precision": "triton"}}) == GENERIC
    assert chosen(**{option: {"mixed_precision": "auto"}}, **TRITON) == OURS
    assert chosen(**{option: {"nvfp4_w4a16": "humming"}}) == OURS


def test_our_kernel_can_be_disabled(monkeypatch):
    disabled = ENVIRONMENT["VLLM_DISABLED_KERNELS"]
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", f"{disabled},AsymLinearKernel")
    assert chosen() == GENERIC


def test_batch_invariance_keeps_vllms_choice_or_is_warned_of(monkeypatch, log):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert chosen() == chosen(name="compressed-tensors") != OURS
    assert log() == []
    only_ours = chosen(8) == OURS  # newer releases unpack the weight at each call instead
    assert len([line for line in log() if "INVARIANT does not hold" in line]) == only_ours


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("by", ["row", "column"])
@pytest.mark.parametrize(
    ("bits", "size", "symmetric"),
    [(4, 32, False), (4, 64, True), (4, None, False), (8, None, True)],
)
def test_right_answers_at_two_ranks(bits, size, symmetric, by, dtype):
    form = dict(bits=bits, size=size, symmetric=symmetric)
    layer = assert_serves_dense(section(group(**form)), by=by, ranks=2, dtype=dtype, **form)
    assert kernel_of(layer) == OURS


@pytest.mark.parametrize("shape", [(8, 40), (72, 200)])
def test_sizes_that_need_padding_with_a_bias(shape):
    weight, x, bias = Weight(*shape, size=None), torch.randn(3, shape[1]), torch.randn(shape[0])
    layer = dense_layer(section(group(size=None)), weight.tensors(), shape, **FP16)
    x, bias = x.half(), bias.half()
    assert kernel_of(layer) == OURS
    assert_close(layer.quant_method.apply(layer, x, bias), x.double() @ weight.values().T + bias)


def test_latent_attention_gets_the_weight_back(log):
    weight = Weight(64, 128)
    layer = dense_layer(section(), weight.tensors(), by="column", **FP16)
    assert_close(get_and_maybe_dequant_weights(layer, torch.float16), weight.values())
    assert log()[0] == "asym_moe serves dense layers in place of vLLM's TritonW4A16LinearKernel"


def too_wide(weight):
    weight.scale[0, :2] = torch.tensor([2.0**-22, 2.0**4])
    return weight


def fail_check(*_, **__):
    raise KernelCheckError("No kernel works")


@pytest.mark.parametrize("cause", ["has scales from", "No kernel works"])
@pytest.mark.parametrize("size", [32, 48], ids=["whole groups", "ragged"])
def test_weights_that_our_kernel_refuses_are_unpacked(monkeypatch, log, cause, size):
    weight, x = Weight(64, 128, size=size), torch.randn(3, 128).half()
    if cause == "No kernel works":
        monkeypatch.setattr(method, "check_linear", fail_check)
    else:
        too_wide(weight)
    layer = dense_layer(section(group(size=size)), weight.tensors(), **FP16)
    assert_close(layer(x), x.double() @ weight.values().T)
    (warning,) = (line for line in log() if f"unpacks dense layers such as {NAME}" in line)
    assert cause in warning


def loaded_model(folder, **weights):
    tensors = under(PREFIX, Experts().tensors())
    for name, weight in weights.items():
        tensors |= under(name, weight.tensors())
    return Model(save(folder, tensors, quantization_config=section(ignore=[])), dtype="float16")


def test_a_quantized_output_head(tmp_path):
    weight, x = Weight(64, 128), torch.randn(3, 128).half()
    head = loaded_model(tmp_path, lm_head=weight).module.lm_head
    assert kernel_of(head) == OURS
    assert_close(head.quant_method.apply(head, x), x.double() @ weight.values().T)


def test_vllm_does_not_warn_of_the_zero_points_dtype(tmp_path):
    with mock.patch.object(utils, "logger") as logger:
        loaded_model(tmp_path, **{NAME: Weight(128, 128)})
    assert "zero_point" in str(logger.debug.call_args_list)
    assert "zero_point" not in str(logger.warning.call_args_list)


def test_a_graph_compiled_for_one_kernel_is_not_found_for_another(tmp_path):
    def key(**weights):
        config = loaded_model(tmp_path, **weights).vllm_config
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        assert config.additional_config == {}
        return aot_compile_hash_factors(config)

    weights = Weight(128, 128), Weight(128, 128), too_wide(Weight(128, 128))
    first, second, unpacked = (key(**{NAME: weight}) for weight in weights)
    assert first == second != unpacked
    assert key() != first
