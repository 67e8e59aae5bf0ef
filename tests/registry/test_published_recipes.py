"""Recipes of published checkpoints that the walk's own do not cover."""

import pytest
import torch

from tests.checkpoint.builder import check
from tests.plugin import families, newest_families
from tests.plugin.checkpoints import group
from tests.plugin.newest_families import autoround, with_fp8, with_fp8_group
from tests.plugin.twins import compress
from tests.registry.comparison import differences
from tests.registry.discovery import REGISTERED
from tests.registry.loading import load

INT4 = group(size=128, symmetric=True, targets=[r"re:.*\.experts\.\d+\..*"])


def loaded(twins, folder, dtype="bfloat16", **options):
    """Our model, which `check` passes, and vLLM's of the same values."""
    assert check(twins.save(folder / "model"))[1]["problems"] == []
    twin = load(twins.save(folder / "twin", quantized=False), dtype=dtype, **options)
    return load(folder / "model", "asym_moe", dtype), twin


@pytest.mark.skipif("Qwen4ExpForConditionalGeneration" not in REGISTERED, reason="no Qwen4 yet")
def test_flash_next_from_autoround_with_its_table_and_its_padded_merge(tmp_path):
    kept = ("_attn", "shared_expert", "hyper_connection", "indexer", "ple", "embed_tokens")
    twins = autoround(compress(newest_families.qwen4(), [INT4]), kept)
    assert differences(*loaded(twins, tmp_path)) == {}


def test_laguna_in_two_widths_with_rotations_and_its_routing_bias(tmp_path):
    late = group(8, 128, True, [r"re:.*layers\.2\.mlp\.experts\.\d.*"])
    twins = compress(newest_families.laguna(), [late, INT4])
    rotations = [
        dict(targets=["re:.*(embed_tokens|o_proj|down_proj)$"], location="weight_output"),
        dict(targets=["re:.*([qkvg]|gate|up)_proj$"], location="weight_input", inverse=True),
    ]
    twins.quantization |= dict(
        transform_config={"config_groups": {"R1": dict(type="hadamard", apply=rotations)}},
        kv_cache_scheme=dict(num_bits=8, type="float", strategy="tensor", symmetric=True),
    )
    scales = (f"model.layers.{n}.self_attn.{kind}_scale" for n in range(3) for kind in "kv")
    twins.packed |= {name: torch.tensor([0.02]) for name in scales}
    model, twin = loaded(twins, tmp_path, "float32", tracked=False)
    stored = [tensor for name, tensor in sorted(twins.packed.items()) if "e_score" in name]
    held = [tensor for name, tensor in model.module.named_parameters() if "e_score" in name]
    assert torch.equal(torch.stack(held), torch.stack(stored))
    assert [name for name in differences(model, twin) if "e_score" not in name] == []


def test_deepseek_v4_gives_rocms_attention_the_weight_that_it_reads_itself(tmp_path):
    kept = [r"^head|^embed|\.gate$|compressor|weights_proj"]
    twins = compress(newest_families.deepseek_v4(), [INT4 | {"targets": ["Linear"]}], kept)
    model, _ = loaded(autoround(twins), tmp_path)
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import _get_cached_wo_a_bf16

    expected = twins.plain["layers.0.attn.wo_a.weight"].bfloat16()
    layer = model.module.model.layers[0].attn.wo_a
    weight = _get_cached_wo_a_bf16(layer, 2, 128, expected.shape[1])
    assert torch.equal(weight.flatten(0, 1), expected)


def test_deepseek_v4_with_attention_and_compressors_in_fp8_blocks(tmp_path):
    twins = compress(newest_families.deepseek_v4(), [INT4])
    twins = with_fp8_group(twins, newest_families.DEEPSEEK_V4_FP8)
    assert differences(*loaded(twins, tmp_path)) == {}


def test_autoround_experts_beside_fp8_blocks_that_the_config_does_not_declare(tmp_path):
    twins = autoround(compress(families.qwen3_5(), [INT4], skip=["mtp"]))
    twins = with_fp8(twins, newest_families.QWEN_FP8, scale_name="weight_scale_inv")
    assert differences(*loaded(twins, tmp_path)) == {}
