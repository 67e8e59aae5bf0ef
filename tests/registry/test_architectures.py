"""Each architecture of vLLM's registry, quantized in several ways, against vLLM on the same values.

One architecture: pytest tests/registry -k Qwen3MoeForCausalLM
"""

import re
from unittest import mock

import pytest
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import base_loader

from tests.checkpoint.builder import check
from tests.plugin.models import Model
from tests.plugin.ranks import process_groups
from tests.registry import unbuilt
from tests.registry.architectures import BUILT, REFUSED, REFUSED_ON_THE_OLDEST
from tests.registry.checkpoints import checkpoints_of, unfilled
from tests.registry.comparison import differences, is_quantized
from tests.registry.discovery import REGISTERED
from tests.registry.recipes import RECIPES, save
from tests.registry.tiny import Draft
from vllm_asym_moe.plugin import BY_DEFAULT, compat
from vllm_asym_moe.plugin.claims import claim_of
from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

IS_NEWEST = compat.release() >= compat.NEWEST_VLLM
REFUSALS = REFUSED if IS_NEWEST else REFUSED | REFUSED_ON_THE_OLDEST
# Each recipe and each format, but not each pair: how a format is read does not depend on the model.
CASES = [
    "experts-symmetric",
    "experts-autoround",
    "dense-asymmetric",
    "dense-gptq",
    "part-awq",
    "all-asymmetric",
    "half-asymmetric",
    "rest-symmetric",
    "dense-fp8",
    "dense-hybrid",
    "all-modelopt",
    "dense-mixed",
    "half-nvfp4",
    "dense-mxfp4",
    "part-quark",
    "dense-quarkmx",
]
# What each commit runs: the families that people serve most, and one of each kind of loader.
SAMPLE = {
    "BailingMoeV2_5ForCausalLM": ["part-awq"],
    "DeepseekForCausalLM": ["all-asymmetric"],
    "DeepseekV3ForCausalLM": ["dense-fp8", "dense-mixed"],
    "Ernie4_5_VLMoeForConditionalGeneration": ["experts-autoround"],
    "GptOssForCausalLM": ["dense-asymmetric", "dense-quarkmx"],
    "GraniteMoeHybridForCausalLM": ["experts-symmetric"],
    "KimiLinearForCausalLM": ["part-awq", "dense-mxfp4"],
    "LagunaForCausalLM": ["experts-symmetric", "dense-asymmetric"],
    "LongcatFlashForCausalLM": ["part-awq"],
    "MiMoV2ForCausalLM": ["dense-hybrid"],
    "Qwen2MoeForCausalLM": ["dense-asymmetric", "all-modelopt"],
    "Qwen3_5MoeMTP": ["experts-autoround"],
    "Qwen4ExpForConditionalGeneration": ["experts-autoround", "dense-asymmetric"],
    "Qwen4ExpMTP": ["experts-autoround"],
    "Step3TextForCausalLM": ["dense-gptq", "half-nvfp4"],
}


def built():
    absent = [] if IS_NEWEST else unbuilt.names(unbuilt.ON_THE_OLDEST)
    return [name for name in BUILT if name in REGISTERED and name not in absent]


def cases():
    for architecture in built():
        for case in CASES:
            marks = [] if case in SAMPLE.get(architecture, ()) else [pytest.mark.release]
            yield pytest.param(architecture, case, marks=marks)


def load_alone(checkpoints, folder):
    """Up to where vLLM repacks for its kernels, which takes a GPU. None if it fails."""
    ours = get_quantization_config(BY_DEFAULT)
    with (
        mock.patch.object(ours, "override_quantization_method", return_value=None),
        mock.patch.object(base_loader, "process_weights_after_loading"),
    ):
        try:
            model = checkpoints.load(folder, dtype="bfloat16")
        except Exception:
            return None
    return None if unfilled(model) else model


def quantized_layers(model):
    return {name for name, layer in model.module.named_modules() if is_quantized(layer)}


def unpacked_without_a_reason(model, alone):
    """The layers that vLLM alone keeps packed."""
    names = quantized_layers(alone) - quantized_layers(model) if alone else ()
    return [n for n in names if not claim_of(model.module.get_submodule(n)).unpack_reason]


def methods(model):
    layers = (each for each in model.module.modules() if isinstance(each, RoutedExperts))
    return {type(layer.quant_method) for layer in layers}


@pytest.mark.parametrize(("architecture", "case"), list(cases()))
def test_the_load_and_check(tmp_path, architecture, case):
    checkpoints, (recipe, format) = checkpoints_of(architecture), case.split("-")
    save(tmp_path, *checkpoints.weights.quantized(RECIPES[recipe], format))
    problems = check(tmp_path)[1]["problems"]

    refused, reason = REFUSALS.get(architecture, (None, None))
    if refused and re.search(refused, case):
        with pytest.raises(Exception, match=reason):
            checkpoints.load(tmp_path, "asym_moe")
        # `check` judges the model without its draft.
        assert checkpoints.is_draft or re.search(reason, " ".join(problems))
        assert load_alone(checkpoints, tmp_path) is None
        return

    model = checkpoints.load(tmp_path, "asym_moe")
    assert methods(model) == {AsymMoEMethod}
    assert differences(model, checkpoints.twin) == {}
    assert problems == []
    if case == "dense-asymmetric":
        assert unpacked_without_a_reason(model, load_alone(checkpoints, tmp_path)) == []
    # Without the flag, the plugin takes only what has zero points in compressed-tensors.
    if format in ("asymmetric", "fp8"):
        assert differences(checkpoints.load(tmp_path), checkpoints.twin) == {}
    else:
        assert checkpoints.method_without_the_flag(tmp_path) not in ("asym_moe", BY_DEFAULT)


@pytest.mark.release
@pytest.mark.parametrize("format", ["asymmetric", "gptq"])
@pytest.mark.parametrize("architecture", [a for a in built() if isinstance(BUILT[a], Draft)])
def test_a_draft_left_in_16_bits(tmp_path, architecture, format):
    checkpoints = checkpoints_of(architecture)
    own = checkpoints.modules_of_the_draft()
    recipe = lambda module: RECIPES["dense"](module) and module not in own  # noqa: E731
    save(tmp_path, *checkpoints.weights.quantized(recipe, format))
    assert differences(checkpoints.load(tmp_path, "asym_moe"), checkpoints.twin) == {}
    assert check(tmp_path)[1]["problems"] == []


@pytest.mark.parametrize("architecture", ["GptOssForCausalLM", "Step3TextForCausalLM"])
def test_a_reload_of_experts_that_go_past_the_models_loader(tmp_path, architecture):
    checkpoints = checkpoints_of(architecture)
    config, tensors = checkpoints.weights.quantized(RECIPES["experts"], "asymmetric")
    doubled = {name: 2 * each for name, each in tensors.items() if name.endswith("weight_scale")}
    model = checkpoints.load(save(tmp_path, config, tensors | doubled), "asym_moe")
    assert [name for name in differences(model, checkpoints.twin) if "experts" in name]
    with process_groups(), Model.updating(model):
        model.module.load_weights(tensors.items())
    assert differences(model, checkpoints.twin) == {}


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        (
            "model.layers.1.mlp.experts.3.down_proj.weight",
            "model.layers.1.mlp.experts.routed_experts",
        ),
        (
            "model.layers.1.self_attn.kv_a_proj_with_mqa.weight",
            "model.layers.1.self_attn.fused_qkv_a_proj",
        ),
        (
            "model.layers.1.mlp.gate.e_score_correction_bias",
            "model.layers.1.mlp.gate.e_score_correction_bias",
        ),
    ],
    ids=["expert", "dense", "bias"],
)
def test_the_comparison_finds_one_wrong_row(tmp_path, name, changed):
    checkpoints = checkpoints_of("DeepseekV3ForCausalLM")
    save(tmp_path, *checkpoints.weights.quantized(RECIPES["dense"], "asymmetric"))
    values = checkpoints.weights.values | {name: checkpoints.weights.values[name].clone()}
    values[name][0] *= -1
    assert changed in differences(checkpoints.load(tmp_path), checkpoints.load_twin(values))
