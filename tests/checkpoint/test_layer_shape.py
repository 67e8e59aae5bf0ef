"""The layer's shape, from configs as transformers writes them for each family."""

import pytest
import torch
from transformers import AutoConfig

from tests.checkpoint.builder import group, moe_checkpoint
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.tools.bench.config_dense import configured_model
from vllm_asym_moe.tools.bench.config_experts import layer_shape
from vllm_asym_moe.tools.bench.dense_cases import DENSE_PRESETS, dense_shards
from vllm_asym_moe.tools.layer_shape import LayerShape


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("mixtral", (8, 2, 4096, 14336, True, "silu")),
        ("qwen3_moe", (128, 8, 2048, 768, True, "silu")),
        ("qwen3_5_moe", (256, 8, 2048, 512, True, "silu")),
        ("glm4_moe", (128, 8, 4096, 1408, True, "silu")),
        ("gpt_oss", (128, 4, 2880, 2880, True, "swigluoai")),
        ("nemotron_h", (8, 2, 4096, 7688, False, "relu2")),
    ],
)
def test_each_familys_spelling(family, expected):
    config = AutoConfig.for_model(family).to_dict()
    config["quantization_config"] = moe_checkpoint(layers=0).quantization
    assert layer_shape(config) == LayerShape(*expected, 4, 32, torch.bfloat16)


def test_the_experts_format_is_told_from_the_dense_layers():
    checkpoint = moe_checkpoint(layers=0, bits=8)
    checkpoint.quantization["config_groups"]["e"] = group(r"re:.*mlp\.experts", group_size=64)
    shape = layer_shape(checkpoint.config | {"dtype": "float16"})
    assert (shape.bits, shape.group_size, shape.dtype) == (4, 64, torch.float16)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_experts": None}, "mixture-of-experts"),
        ({"num_experts": "8"}, "num_experts in config.json must be a whole number"),
        ({"num_experts": -8}, "num_experts in config.json must be a whole number"),
        ({"quantization_config": None}, "not quantized"),
    ],
)
def test_a_config_without_a_shape_says_why(change, cause):
    with pytest.raises(CheckpointError, match=cause):
        layer_shape(moe_checkpoint(layers=0).config | change)


def family_config(family, *ignore, **groups):
    quantization = moe_checkpoint(layers=0).quantization | {"ignore": list(ignore)}
    quantization["config_groups"] |= groups
    return AutoConfig.for_model(family).to_dict() | {"quantization_config": quantization}


def dense_layers(config, tp=1):
    shards, notes = dense_shards(configured_model(config), tp)
    return {each.name: each.shape for each in shards}, notes


@pytest.mark.parametrize(
    ("family", "preset"),
    [
        ("mixtral", "mixtral-8x7b"),
        ("qwen3_5_moe", "qwen3.6-35b"),
        ("qwen3_next", "qwen3-next"),
        ("minimax_m2", "minimax-m2.5"),
        ("gpt_oss", "gpt-oss"),
    ],
)
def test_a_presets_dense_sizes_are_its_familys(family, preset):
    assert configured_model(family_config(family)).dense == DENSE_PRESETS[preset]


@pytest.mark.parametrize(
    ("family", "tp", "expected"),
    [
        ("mixtral", 1, [(6144, 4096), (4096, 4096)]),
        ("qwen3_next", 4, [(2560, 2048), (2048, 1024), (256, 2048), (2048, 128)]),
        ("deepseek_v3", 8, [(7168, 2048), (512, 7168), (7168, 256)]),
    ],
)
def test_a_ranks_dense_layers(family, tp, expected):
    layers, _ = dense_layers(family_config(family), tp)
    assert [(shape.intermediate, shape.hidden) for shape in layers.values()] == expected


def test_dense_layers_have_schemes_of_their_own():
    # Only every fourth layer of this family has attention, so few names are ignored.
    attention = [f"model.layers.{n}.self_attn.{p}_proj" for n in range(3, 48, 4) for p in "qkvo"]
    shared = group(r"re:.*shared_expert\.down_proj", group_size=64)
    layers, notes = dense_layers(family_config("qwen3_next", *attention, shared=shared))
    assert {name: shape.group_size for name, shape in layers.items()} == {
        "shared gate_up": 32,
        "shared down": 64,
    }
    assert notes == ["The checkpoint does not quantize these projections: qkv, o."]


def test_a_dense_layer_that_the_ranks_cannot_share_is_named():
    config = family_config("glm4_moe") | {"head_dim": 128}
    layers, notes = dense_layers(config, tp=8)  # which cuts the shared expert's groups
    assert (list(layers), notes) == (["qkv", "o", "shared gate_up", "shared down"], [])
    layers, notes = dense_layers(config, tp=3)
    assert list(layers) == ["qkv", "o"]
    assert notes[1] == "Skipped the shared down projection: it cannot be split over 3 GPUs."


def test_a_rule_for_a_few_layers_does_not_decide():
    rules = {r"+:model\.layers\.[01]\.mlp": {"bits": 8}}
    section = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": rules}
    sizes = {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "hidden_size": 128,
        "intermediate_size": 128,
    }
    config = sizes | {"quantization_config": section}
    assert layer_shape(config | {"num_hidden_layers": 48}).bits == 4
    assert layer_shape(config | {"num_hidden_layers": 3}).bits == 8
