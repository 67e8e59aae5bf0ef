"""The layer's shape, from configs as transformers writes them for each family."""

import pytest
import torch
from transformers import AutoConfig

from tests.checkpoint.builder import group, moe_checkpoint
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.tools.bench.cases import LayerShape
from vllm_asym_moe.tools.layer_shape import layer_shape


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
