"""The registry's tiny models on two ranks and through an update, and models without experts."""

from contextlib import suppress
from functools import partial
from unittest import mock

import pytest

from tests.checkpoint.builder import check
from tests.plugin.models import Model
from tests.plugin.ranks import job, process_groups
from tests.registry import loading
from tests.registry.architectures import BUILT
from tests.registry.checkpoints import Checkpoints, checkpoints_of
from tests.registry.comparison import differences
from tests.registry.recipes import RECIPES, save
from tests.registry.test_architectures import IS_NEWEST
from tests.registry.tiny import Tiny, saved
from vllm_asym_moe.plugin.errors import AsymMoEError

WITHOUT_EXPERTS = [
    "MiniCPM3ForCausalLM",  # one of its layers has no name
    "GteModel",  # its only layers are an encoder's
    *(
        pytest.param(f"{family}ForCausalLM", marks=pytest.mark.release)
        for family in ("Llama", "Qwen2", "Gemma3", "Phi3", "Cohere2", "Granite", "OPT")
    ),
]


@pytest.mark.parametrize("architecture", WITHOUT_EXPERTS)
def test_a_model_without_experts_and_without_the_flag(tmp_path, monkeypatch, architecture):
    if architecture == "GteModel" and not IS_NEWEST:
        pytest.skip("this release cannot read transformers' config for it")
    monkeypatch.setitem(BUILT, architecture, Tiny(saved()))
    checkpoints = Checkpoints(architecture)
    save(tmp_path, *checkpoints.weights.quantized(RECIPES["dense"], "asymmetric"))
    assert differences(checkpoints.load(tmp_path), checkpoints.twin) == {}


def test_mambas_one_group_on_two_ranks(tmp_path):
    checkpoints = checkpoints_of("GraniteMoeHybridForCausalLM")
    save(tmp_path, *checkpoints.weights.quantized(RECIPES["dense"], "asymmetric"))
    second = partial(job, rank=1, size=2, parallel_config__tensor_parallel_size=2)
    with mock.patch.object(loading, "job", second):
        twin = checkpoints.load_twin(checkpoints.weights.values)
        assert differences(checkpoints.load(tmp_path, "asym_moe"), twin) == {}
    assert check(tmp_path, "--tp", 2)[1]["problems"] == []


def update(model, tensors):
    with process_groups(), Model.updating(model):
        model.module.load_weights(iter(tensors))


@pytest.mark.parametrize(
    "architecture",
    [
        "DeepseekV3ForCausalLM",
        *(
            pytest.param(f"{family}ForCausalLM", marks=pytest.mark.release)
            for family in ("Qwen2Moe", "Qwen3Next", "Glm4Moe", "GraniteMoe", "Gemma4", "NemotronH")
        ),
    ],
)
def test_a_layerwise_update_after_one_that_was_given_up(tmp_path, monkeypatch, architecture):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    checkpoints = checkpoints_of(architecture)
    config, tensors = checkpoints.weights.quantized(RECIPES["dense"], "asymmetric")
    doubled = {name: 2 * each for name, each in tensors.items() if name.endswith("weight_scale")}
    model = checkpoints.load(save(tmp_path, config, tensors | doubled))

    def broken_off():
        yield from list(tensors.items())[: len(tensors) // 2]
        raise ConnectionError

    with suppress(ConnectionError):
        update(model, broken_off())
    update(model, tensors.items())
    assert differences(model, checkpoints.twin) == {}


@pytest.mark.parametrize("factor", [None, float("nan")])
def test_an_update_needs_finite_scales_for_fp8_layers(tmp_path, monkeypatch, factor):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    checkpoints = checkpoints_of("Qwen3MoeForCausalLM")
    config, tensors = checkpoints.weights.quantized(RECIPES["dense"], "fp8")
    model = checkpoints.load(save(tmp_path, config, tensors))
    scale = tensors.pop(name := "model.layers.0.self_attn.o_proj.weight_scale")
    with pytest.raises(AsymMoEError, match=f"lacks {name}|o_proj.*not finite"):
        update(model, (tensors | ({name: scale * factor} if factor else {})).items())
