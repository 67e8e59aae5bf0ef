"""Each family's real tensor names, through vLLM's own model and loader, and through `check`."""

import contextlib
import re

import pytest
import torch
from vllm.model_executor.layers.linear import LinearBase

from tests.checkpoint.builder import check
from tests.machine_code.cases import combinations
from tests.plugin import families
from tests.plugin.checkpoints import group
from tests.plugin.families import ACTIVATIONS, FAMILIES
from tests.plugin.models import Model
from tests.plugin.twins import compress, rewritten
from tests.plugin.writers import WRITERS
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

pytestmark = pytest.mark.usefixtures("any_family")

HEAD, ROUTERS = r"lm_head|^output", r"\.gate$|router|shared_expert_gate"
TOWERS = r"vis|projector|patch_merge"
USUAL = [HEAD, ROUTERS, TOWERS]
EMBEDDING = group(8, targets=[r"re:.*(embed_tokens|tok_embeddings|backbone\.embeddings)$"])


def skip_if_vllm_cannot_load(family):
    if family is families.minimax_m3 and (0, 31) <= compat.release() < (0, 34):
        pytest.skip("this release cannot load the vision tower, even without the plugin")
    if family is families.minimax_m3 and compat.release() < (0, 27):
        pytest.skip("this release imports the model only with its compiled operators")


def assert_served_and_passed(twins, folder, family=None, ranks=1, **options):
    skip_if_vllm_cannot_load(family)
    model = twins.assert_served(folder, ACTIVATIONS.get(family), ranks, **options)
    assert check(folder / "model", "--tp", ranks)[1]["problems"] == []
    return model


def our_layers(model):
    return [isinstance(layer.quant_method, AsymMoEMethod) for layer in model.layers]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.release)])
@pytest.mark.parametrize("family", FAMILIES)
def test_as_usually_quantized(tmp_path, family, ranks):
    """Nothing is in `ignore`, and attention must not fall back to being unpacked."""
    twins = compress(family(), skip=USUAL, ignore=[])
    model = assert_served_and_passed(twins, tmp_path, family, ranks)
    assert all(our_layers(model))
    outputs = [layer for name, layer in model.module.named_modules() if name.endswith(".o_proj")]
    assert any(hasattr(layer, "weight_packed") for layer in outputs)


@pytest.mark.release
@pytest.mark.parametrize("family", FAMILIES)
def test_with_ragged_groups_that_two_ranks_split(tmp_path, family):
    twins = compress(family(), [group(size=48)], USUAL)
    model = assert_served_and_passed(twins, tmp_path, family, 2)
    outputs = [layer for name, layer in model.module.named_modules() if name.endswith(".o_proj")]
    assert any(hasattr(layer, "weight_packed") for layer in outputs)


@combinations(
    lambda name, family: name == "GPTQModel" or family in (families.llama4, families.minimax_m2),
    name=["GPTQModel", "AWQ"],
    family=[family for family in FAMILIES if family is not families.mistral_large],
)
def test_in_other_formats(tmp_path, family, name):
    skip = [*USUAL, r"\.g_proj"]  # Step-3.5's has fewer rows than AWQ packs into a word
    twins = rewritten(compress(family(), skip=skip), WRITERS[name])
    model = assert_served_and_passed(twins, tmp_path, family)
    assert all(our_layers(model))
    outputs = [layer for name, layer in model.module.named_modules() if name.endswith(".o_proj")]
    assert any(hasattr(layer, "weight_packed") for layer in outputs)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("family", [families.qwen3_5, families.glm4])
def test_draft_layers_in_gptq(tmp_path, family, quantized):
    skip = USUAL if quantized else [*USUAL, r"^mtp|layers\.2\."]
    twins = rewritten(compress(family(), skip=skip), WRITERS["GPTQModel"])
    assert our_layers(assert_served_and_passed(twins, tmp_path, draft=True)) == [quantized]


@pytest.mark.parametrize("family", FAMILIES)
def test_with_routers_towers_heads_and_embeddings_quantized_too(tmp_path, family):
    assert_served_and_passed(compress(family(), [EMBEDDING, group()]), tmp_path, family)


def test_a_pipeline_stage_passes_over_another_stages_quantized_router(tmp_path):
    twins, options = compress(families.mistral_large()), dict(size=2, across=["_PP"])
    twin = Model(twins.save(tmp_path / "twin", quantized=False), **options).module
    model = Model(twins.save(tmp_path / "model"), **options).module
    assert torch.equal(model.model.embed_tokens.weight, twin.model.embed_tokens.weight)
    assert "layers.1.gate.weight_packed" in twins.packed


@pytest.mark.parametrize("family", [families.minimax_m2, families.gemma4, families.nemotron])
def test_patterns_in_the_files_own_names(tmp_path, family):
    config, tensors = family()
    down = next(n for n in tensors if re.search(r"experts\.0\.(w2|down_proj)\.weight", n))
    anchored = re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(down.removesuffix(".weight")))
    groups = [group(8, targets=[f"re:^{anchored}$"]), group(targets=[r"re:.*\.experts\.\d+\."])]
    model = assert_served_and_passed(compress((config, tensors), groups), tmp_path, family)
    assert model.layers[-1].quant_method.layout.down.element.bits == 8


@pytest.mark.parametrize("family", [families.minimax_m2, families.gemma4, families.qwen3_vl])
def test_a_first_layer_and_a_tower_ignored_by_their_literal_names(tmp_path, family):
    twins = compress(family(), skip=[*USUAL, r"layers\.0\."])
    assert our_layers(assert_served_and_passed(twins, tmp_path, family)) == [False, True]


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("family", [families.qwen3_5, families.glm4])
def test_draft_layers_that_ignore_forgot(tmp_path, family, quantized):
    skip = USUAL if quantized else [*USUAL, r"^mtp|layers\.2\."]
    twins = compress(family(), skip=skip, ignore=["lm_head"])
    assert our_layers(assert_served_and_passed(twins, tmp_path, draft=True)) == [quantized]


def test_a_draft_model_without_draft_layers_is_told_to_drop_the_option(tmp_path):
    twins = compress(families.qwen3_5(), skip=USUAL)
    twins.packed = {name: t for name, t in twins.packed.items() if not name.startswith("mtp")}
    with pytest.raises(AsymMoEError, match="Serve it without --speculative-config"):
        Model(twins.save(tmp_path), draft=True)


def test_a_damaged_draft_layer_stops_only_speculative_decoding(tmp_path):
    twins, name = (
        compress(families.qwen3_5(), skip=USUAL),
        "mtp.layers.0.self_attn.o_proj.weight_scale",
    )
    del twins.packed[name]
    assert_served_and_passed(twins, tmp_path)
    with pytest.raises(AsymMoEError, match=f"{name} is missing"):
        Model(tmp_path / "model", draft=True)


def test_a_model_that_shards_only_the_scales_in_its_own_way(tmp_path):
    twins = compress(families.nemotron(n_groups=1), skip=USUAL)
    twins.assert_served(tmp_path, families.ACTIVATIONS[families.nemotron], ranks=2)
    # Without headers it cannot be unpacked. Older releases refuse this by themselves.
    error = AsymMoEError if compat.release() == compat.NEWEST_VLLM else Exception
    with pytest.raises(error, match=r"shard the scales|weight|n_groups|quantiz"):
        Model(tmp_path / "model", None, "dummy", size=2, parallel_config__tensor_parallel_size=2)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("form", [(8, 32, False), (8, 32, True), (3, 48, False)], ids=str)
@pytest.mark.parametrize("family", [families.llama4, families.mistral_dense])
def test_loaders_that_reorder_queries_and_keys(tmp_path, family, form, ranks):
    groups = [group(*form, targets=[r"re:.*\.(w[qkv]|[qkv]_proj)$"]), group()]
    model = compress(family(), groups, USUAL).assert_served(tmp_path, ranks=ranks)
    layers = (layer for layer in model.module.modules() if isinstance(layer, LinearBase))
    assert any("qkv" in layer.prefix and hasattr(layer, "weight_packed") for layer in layers)


def test_a_reload_reorders_them_too(tmp_path):
    twins = compress(families.llama4(), skip=USUAL)
    model, x = twins.assert_served(tmp_path), torch.randn(3, families.HIDDEN)
    qkv = model.module.get_submodule("language_model.model.layers.0.self_attn.qkv_proj")
    before = qkv(x)[0]
    model.reload(twins.packed)
    assert torch.equal(qkv(x)[0], before)


def kinds_of_module(tensors):
    """One tensor's module for each kind, of the last language layer and of what lies outside."""
    names = (
        name
        for name in tensors
        if not re.search(rf"{TOWERS}|mtp|layers\.[02]\.|experts\.[1-9]", name)
    )
    return list(dict.fromkeys(re.sub(r"\.weight(_\w+)?$", ".weight", name) for name in names))


@pytest.mark.parametrize(
    "family",
    [
        family
        if family in (families.glm4, families.gemma4)
        else pytest.param(family, marks=pytest.mark.release)
        for family in FAMILIES
    ],
)
def test_without_any_one_module_neither_the_load_nor_check_passes(tmp_path, family):
    skip_if_vllm_cannot_load(family)
    twins = compress(family(), skip=[*USUAL, "[qkv]_proj"])
    whole, passed = twins.packed, []
    knows_family = "no class" not in str(check(twins.save(tmp_path))[1]["warnings"])
    for stem in kinds_of_module(whole):
        twins.packed = {name: t for name, t in whole.items() if not name.startswith(stem)}
        if check(twins.save(tmp_path))[0] == 0 and knows_family:
            passed.append(f"check without {stem}")
        with contextlib.suppress(AsymMoEError):
            Model(tmp_path)
            passed.append(f"the load without {stem}")
    assert passed == []


@pytest.mark.parametrize("skip", [[], ["_proj"]], ids=["quantized", "unquantized"])
def test_layers_that_share_a_kv_cache_need_no_keys_or_values(tmp_path, skip):
    kinds = ["sliding_attention", "full_attention"] * 2
    model = families.gemma4(num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    twins = compress(model, skip=[*USUAL, *(f"attn.*{each}" for each in skip)])
    twins.packed = {
        n: t for n, t in twins.packed.items() if not re.search(r"[23]\.self_attn\.[kv]_", n)
    }
    assert all(our_layers(Model(twins.save(tmp_path))))
    assert check(tmp_path)[1]["problems"] == []
