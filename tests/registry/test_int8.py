"""`"dense": "int8"` on each architecture of vLLM's registry, against vLLM on the same values."""

import re

import pytest
import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from tests.plugin.int8 import int8, is_rounded, rounded, rounding_error
from tests.registry.checkpoints import checkpoints_of
from tests.registry.comparison import differences, is_quantized
from tests.registry.recipes import RECIPES, save
from tests.registry.test_architectures import REFUSALS, built
from vllm_asym_moe.core.element import INT8
from vllm_asym_moe.core.layout import MatrixLayout
from vllm_asym_moe.plugin import int8_choice
from vllm_asym_moe.plugin.dense import int8 as method

# After the first, rounded layers stand beside quantized ones, and some hold unpacked weights.
CASES = ["experts-asymmetric", "half-awq", "dense-fp8", "dense-hybrid"]
SAMPLE = {
    "GptOssForCausalLM",  # builds its head without the config
    "HYV4MTPModel",  # its loader wants a tensor for each parameter that it sees
    "KimiLinearForCausalLM",  # padding, and latent attention
    "NemotronHForCausalLM",  # Mamba's own weight loader
    "Qwen3_5MoeForConditionalGeneration",
}
MUST_STAY = re.compile(
    r"vis(ion|ual)|vpm|merger|audio|projector|aligner|resampler|router|indexer|conv(1d)?$"
    r"|\.(gate|wg|\w+experts?_gate|kv_b_proj|wo_a|in_proj_ba)$"
)
MUST_GO = re.compile(
    r"\.((qkv|q|q_b|o|out|in|gate_up|up|down)_proj|fused_qkv_a_proj|in_proj_qkv\w+|query_key_value"
    r"|dense|wq_b|wo_b|eh_proj)$|(^|\.)lm_head$"
)
# Their code reads these weights.
READ = {"ZayaForCausalLM": ".", "DeepseekV41ForCausalLM": "lm_head"}
READ |= dict.fromkeys(["DeepseekV32MTPModel", "Glm5NextMTPModel"], "eh_proj")


def cases():
    for architecture in built():
        for case in CASES:
            if not re.search(REFUSALS.get(architecture, ["^$"])[0], case):
                is_slow = architecture not in SAMPLE or case != CASES[0]
                yield pytest.param(architecture, case, marks=[pytest.mark.release] * is_slow)


@pytest.fixture(autouse=True)
def any_padding(monkeypatch):
    """Rows beyond a whole panel take the saving from a tiny layer, though not from a real one."""
    for module in (int8_choice, method):
        monkeypatch.setattr(module, "int8_layout", lambda *shape: MatrixLayout(*shape, INT8, 64))


def left_in_16_bits(model, architecture):
    """Of the layers that should not be."""
    named = dict(model.module.named_modules())
    weights = [id(getattr(layer, "weight", None)) for layer in named.values()]
    return [
        name
        for name, layer in named.items()
        if isinstance(layer, LinearBase | ParallelLMHead | torch.nn.Linear)
        and not is_quantized(layer)
        if MUST_GO.search(name) and not MUST_STAY.search(name)
        if weights.count(id(layer.weight)) == 1  # or it is tied
        if not isinstance(layer, LinearBase) or layer.quant_config
        if not re.search(READ.get(architecture, "^$"), name)
    ]


@pytest.mark.parametrize(("architecture", "case"), list(cases()))
def test_the_load(tmp_path, architecture, case):
    checkpoints, (recipe, format) = checkpoints_of(architecture), case.split("-")
    save(tmp_path, *checkpoints.weights.quantized(RECIPES[recipe], format))
    model = checkpoints.load(tmp_path, "asym_moe", **int8())
    assert differences(model, checkpoints.twin) == {}
    assert left_in_16_bits(model, architecture) == []
    assert list(filter(MUST_STAY.search, rounded(model))) == []
    assert not any(hasattr(each, "weight") for each in model.module.modules() if is_rounded(each))
    assert rounded(model) or recipe != "experts" or architecture in READ


def on_two_ranks():
    for architecture in built():
        is_slow = architecture != "DeepseekV3ForCausalLM"  # whose fused projection is not split
        if not re.search(REFUSALS.get(architecture, ["^$"])[0], CASES[0]):
            yield pytest.param(architecture, marks=[pytest.mark.release] * is_slow)


@pytest.mark.parametrize("architecture", list(on_two_ranks()))
def test_the_second_of_two_ranks(tmp_path_factory, architecture):
    checkpoints, (plain, packed) = checkpoints_of(architecture), map(tmp_path_factory.mktemp, "ab")
    weights = checkpoints.weights
    save(plain, weights.config, checkpoints._tiny.twin(weights.values))
    save(packed, *weights.quantized(RECIPES["experts"], "asymmetric"))
    rank = dict(rank=1, size=2, parallel_config__tensor_parallel_size=2, dtype="bfloat16")
    try:
        twin = checkpoints.load(plain, **rank)
    except Exception as error:
        pytest.skip(f"vLLM alone cannot split this tiny model: {error}")
    layers = rounded(checkpoints.load(packed, "asym_moe", **rank, **int8()))
    assert layers or architecture in READ
    for name, layer in layers.items():
        assert rounding_error(layer, twin.module.get_submodule(name).weight.nan_to_num(0)) <= 1, (
            name
        )


def test_the_comparison_finds_one_wrong_weight(tmp_path):
    checkpoints, name = checkpoints_of("Qwen3MoeForCausalLM"), "model.layers.1.self_attn.o_proj"
    save(tmp_path, *checkpoints.weights.quantized(RECIPES["experts"], "asymmetric"))
    wrong = checkpoints.weights.values[f"{name}.weight"].clone()
    wrong[3, 5] += wrong[3].abs().max() / 50
    twin = checkpoints.load_twin(checkpoints.weights.values | {f"{name}.weight": wrong})
    assert list(differences(checkpoints.load(tmp_path, "asym_moe", **int8()), twin)) == [name]
