"""The modules that vLLM finds for an adapter with transformers' names, in each family."""

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.utils import parse_fine_tuned_lora_name

from tests.machine_code.cases import combinations
from tests.plugin import families
from tests.plugin.models import Model
from tests.plugin.test_families import USUAL
from tests.plugin.twins import compress

pytestmark = pytest.mark.usefixtures("any_family")


def with_lora(family, folder, **lora):
    folder = compress(family(), skip=USUAL).save(folder / "model")
    config = LoRAConfig(lora_dtype=torch.float32, **lora)
    return Model(folder, "asym_moe", lora_config=config).module


def found(model, module):
    """As vLLM's loader of adapters does."""
    mapper = model.hf_to_vllm_mapper
    mapper = (getattr(mapper, "get_rename_mapper", None) or mapper.get_unstacked_mapper)()
    return parse_fine_tuned_lora_name(f"base_model.model.{module}.lora_A.weight", mapper)[0]


@combinations(
    lambda family: family in (families.minimax_m2, families.gemma4),
    family=[
        *(families.qwen3, families.qwen3_vl, families.qwen3_5, families.glm4, families.deepseek),
        *(families.minimax_m2, families.gemma4, families.llama4, families.nemotron),
    ],
)
def test_the_experts_are_found_under_any_block_and_prefix(tmp_path, family):
    model = with_lora(family, tmp_path)
    modules = dict(model.named_modules())
    name = [name for name, each in modules.items() if hasattr(each, "routed_experts")][-1]
    layer = next(part for part in name.split(".") if part.isdigit())
    for prefix in ("model", "model.language_model"):
        for block in ("mlp.experts", "experts"):
            for tail in ("", ".base_layer", ".0.up_proj"):
                assert found(model, f"{prefix}.layers.{layer}.{block}{tail}") == name + tail


def test_other_modules_are_found_or_refused(tmp_path, log):
    model = with_lora(families.minimax_m2, tmp_path, target_modules=["up_proj", "q_proj"])
    for module in ("model.layers.1.self_attn.q_proj", "lm_head", "visual.blocks.0.attn.qkv"):
        assert found(model, module) == module
    assert found(model, "model.layers.1.mlp.gate") == "model.layers.1.block_sparse_moe.gate"
    with pytest.raises(ValueError, match=r"layers\.1\.attention\.q_proj, which vLLM's model lacks"):
        found(model, "model.layers.1.attention.q_proj")

    assert not any("left out" in line for line in log())
    for layer in (0, 1):
        found(model, f"model.layers.{layer}.mlp.experts")
    assert sum("does not list `experts`" in line for line in log()) == 1
