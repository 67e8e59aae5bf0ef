"""Adapters that PEFT wrote give what its own merge gives, in each family, layout and sharding."""

import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.lora import layers

from tests.plugin import families, models
from tests.plugin.checkpoints import PREFIX, Experts, group, section
from tests.plugin.families import QWEN_EXPERTS, TEXT, from_transformers
from tests.plugin.lora_server import LoraServer, without_pinned_memory
from tests.plugin.operators import install_operators
from tests.plugin.ranks import assert_close
from tests.plugin.test_families import USUAL
from tests.plugin.tuning import LAYOUTS, Tuned
from tests.plugin.twins import compress
from vllm_asym_moe.plugin.moe import method

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("any_family")]
release = pytest.mark.release

ONE_LAYER = TEXT | {"num_hidden_layers": 1}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": STACKS}
# PEFT refuses the first two, and we the last where vLLM cannot apply it.
EXCLUDED = r".*(vision_tower\..*_proj|mixer\.out_proj)"
EXCLUDED += "" if hasattr(layers, "MLAKVBProjWithLoRA") else "|.*kv_b_proj"


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    without_pinned_memory(partial(monkeypatch.setattr, raising=False))
    monkeypatch.setattr(method, "check_experts", mock.Mock(return_value=None))  # slow, interpreted


def qwen3(**others):
    """Five experts, so that expert-parallel ranks hold unequal numbers."""
    experts = QWEN_EXPERTS | {"num_experts": 5, "moe_intermediate_size": 192}
    return from_transformers("Qwen3MoeForCausalLM", **ONE_LAYER | experts | others)


def qwen2():
    """With a gated shared expert, one head of keys, and a square stack of gate and up."""
    experts = {"num_experts": 3, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    sizes = ONE_LAYER | QWEN_EXPERTS | experts | {"head_dim": 32, "num_key_value_heads": 1}
    return from_transformers("Qwen2MoeForCausalLM", **sizes)


def mixtral():
    return from_transformers(
        "MixtralForCausalLM", **ONE_LAYER, intermediate_size=192, num_local_experts=7
    )


FAMILIES = [
    *(qwen3, qwen2, mixtral, families.qwen3_next, families.qwen3_vl, families.qwen3_5),
    *(families.glm4, families.glm4_flash, families.deepseek, families.minimax_m2),
    *(families.gemma4, families.nemotron, families.llama4),
]

IN_CI = (13, 14, 15, 23)  # seeds: Qwen3, Qwen2, Mixtral and Gemma 4


def serve(family, folder, **options):
    twins = compress(family(), skip=USUAL)
    return LoraServer(twins, folder, **options), twins.config


def assert_applied(server, tuned, **request):
    server.use(tuned, **request)
    server.assert_merged(tuned.changes)


def stacks_of(family):
    return ["experts.up_proj", "experts.down_proj"] if family is families.nemotron else STACKS


def draw_options(draw, family):
    stacks = stacks_of(family)
    options = {
        "r": draw.choice([1, 3, 4, 8]),
        "lora_alpha": draw.choice([2, 5, 16]),
        "use_rslora": draw.random() < 0.5,
        "target_modules": draw.choice(
            ["all-linear", "all-linear", ["k_proj", "o_proj", "in_proj_z"]]
        ),
        "target_parameters": draw.choice([stacks, stacks, stacks[:1], stacks[1:]]),
    }
    keys = [*stacks, "down_proj", "k_proj", "o_proj", "gate.weight", r"layers\.0\..*_proj"]
    for pattern, values in (("rank_pattern", [2, 5, 16]), ("alpha_pattern", [1, 7.5, 32])):
        options[pattern] = {
            key: draw.choice(values) for key in draw.sample(keys, draw.randrange(4))
        }
    if options["target_modules"] != "all-linear" and draw.random() < 0.5:
        options["layers_to_transform"] = [0]
    return options | {"exclude_modules": EXCLUDED + draw.choice(["", "", r"|.*\.o_proj"])}


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in IN_CI else release) for seed in range(52)]
)
def test_drawn_options_families_and_shardings(tmp_path, seed):
    draw, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    size = draw.choice([1, 2, 2])
    sharding = {
        "size": size,
        "rank": draw.randrange(size),
        "split": draw.choice(["tensor", "expert"]),
    }
    server, config = serve(family, tmp_path, **sharding)
    for _ in range(3):  # more than the server has slots
        options, layout = draw_options(draw, family), draw.choice(LAYOUTS)
        if family is families.llama4:  # PEFT already saves its stacks transposed
            layout = "PEFT"
        if family is families.llama4 or layout == "PEFT 0.18":  # a square one alone would not tell
            options["target_parameters"] = stacks_of(family)
        print(family.__name__, sharding, layout, options)
        assert_applied(server, tuned := Tuned(config, layout, **options))
    if seed < len(FAMILIES):
        server.assert_experts_answer(tuned.changes, families.ACTIVATIONS.get(family))


def test_all_linear_covers_the_router(tmp_path):
    server, config = serve(qwen3, tmp_path)
    tuned = Tuned(config, target_modules="all-linear")
    assert "model.layers.0.mlp.gate.weight" in tuned.changes
    assert_applied(server, tuned)


def test_a_shared_expert_that_transformers_names_otherwise(tmp_path):
    server, config = serve(qwen2, tmp_path)
    tuned = Tuned(config, target_modules=r".*shared_expert\.\w+_proj")
    tuned.tensors = families.renamed(tuned.tensors, "_expert.", "_experts.")  # as Laguna's is
    assert_applied(server, tuned)


def test_stacks_for_ungated_experts(tmp_path):
    server, config = serve(families.nemotron, tmp_path)
    tuned = Tuned(config, target_modules=["q_proj"], target_parameters=stacks_of(families.nemotron))
    assert_applied(server, tuned)
    server.assert_experts_answer(tuned.changes, families.ACTIVATIONS[families.nemotron])


@pytest.mark.parametrize("layout", ["by expert", "PEFT"])
def test_ranks_with_unequal_numbers_of_experts(tmp_path, layout):
    server, config = serve(qwen3, tmp_path, rank=1, size=2, split="expert")
    assert_applied(server, Tuned(config, layout, **EXPERTS))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_with_a_scale_for_each_weight(tmp_path, layout):
    server, config = serve(qwen3, tmp_path)
    ranks, alphas = {STACKS[0]: 2, "q_proj": 8}, {"down_proj": 3, "q_proj": 5}
    options = {"use_rslora": True, "rank_pattern": ranks, "alpha_pattern": alphas}
    assert_applied(server, Tuned(config, layout, **EXPERTS, **options))


@release
@pytest.mark.parametrize(
    ("flag", "layout"),
    [("enable_mixed_moe_lora_format", "PEFT"), ("enable_moe_shared_loras", "Tinker")],
)
def test_vllms_flags_for_a_layout_still_work(tmp_path, flag, layout):
    server, config = serve(qwen3, tmp_path, size=2, split="expert", **{flag: True})
    tuned = Tuned(config, layout, **EXPERTS)
    assert_applied(server, tuned, is_3d_lora_weight=layout == "PEFT")
    server.assert_experts_answer(tuned.changes)


@release
@pytest.mark.parametrize("family", [families.llama4, families.gemma4, families.qwen3_next])
def test_rows_that_the_models_loader_reorders_or_copies(tmp_path, family):
    server, config = serve(family, tmp_path, rank=1, size=2)
    targets = ["q_proj", "k_proj", "in_proj_qkvz", "in_proj_ba"]
    assert_applied(server, Tuned(config, target_modules=targets, exclude_modules=EXCLUDED))


@release
def test_a_text_models_adapter_in_tinkers_names_for_a_gated_delta_net(tmp_path):
    server, config = serve(families.qwen3_5, tmp_path)
    tuned = Tuned(config, "Tinker", target_modules=["in_proj_qkv"], target_parameters=STACKS)
    tuned.tensors = families.renamed(tuned.tensors, ".language_model.", ".")
    stem = "base_model.model.model.layers.0.linear_attn.in_proj_"
    a, b = (tuned.tensors.pop(f"{stem}qkv.lora_{side}.weight") for side in "AB")
    for letter, rows in zip("qkv", b.split([256, 256, 1024]), strict=True):
        tuned.put(stem + letter, a, rows)
    assert_applied(server, tuned)


@release
def test_experts_that_stay_with_vllms_own_method(tmp_path, monkeypatch):
    install_operators(partial(monkeypatch.setattr, raising=False))
    twins = compress(qwen3(num_hidden_layers=2), skip=[*USUAL, r"0\.mlp\.experts"])
    server = LoraServer(twins, tmp_path, rank=1, size=2)
    assert_applied(server, tuned := Tuned(twins.config, target_modules="all-linear"))
    server.assert_experts_answer(tuned.changes)


@release
def test_the_stacks_of_gpt_oss_interleave_gate_and_up(tmp_path):
    from vllm.model_executor.models import gpt_oss

    if "w2_weight_packed" not in getattr(gpt_oss, "_GPT_OSS_STREAMED_EXPERT_SUFFIX_TO_SHARD", ()):
        pytest.skip("this release's gpt-oss loads no packed integers")
    experts = Experts(bias=True, symmetric=True)
    stored = {
        n.replace("down_proj.", "w2_"): t for n, t in experts.tensors().items() if "down" in n
    }
    for expert in range(3):
        stored |= {f"{expert}.w13_{name}": t for name, t in experts.gate_up(expert, True).items()}
    stored = models.under(PREFIX, {name: t for name, t in stored.items() if "shape" not in name})
    quantization = section(group(symmetric=True, targets=[r"re:.*\.experts\."]))
    folder = models.save(tmp_path, stored, "gpt_oss", quantization_config=quantization)
    server = LoraServer(SimpleNamespace(save=lambda _: folder), tmp_path)
    config = models.config_of("gpt_oss", quantization_config=None)
    server.use(tuned := Tuned(config, **EXPERTS))

    layer = server.model.module.model.layers[0].mlp.experts
    all_a = *layer.w13_lora_a_stacked, *layer.w2_lora_a_stacked
    all_b = *layer.w13_lora_b_stacked, *layer.w2_lora_b_stacked
    for name, a, b in zip(("gate", "up", "down"), all_a, all_b, strict=True):
        changes = [tuned.changes[f"{PREFIX}.{expert}.{name}_proj.weight"] for expert in range(3)]
        assert_close(b[server.slot] @ a[server.slot], torch.stack(changes))
    with pytest.raises(ValueError, match="reads that layer's weight itself"):
        server.use(Tuned(config, target_modules=[], target_parameters=["router.weight"]))


@release
@pytest.mark.skipif(not hasattr(layers, "ClassificationHeadWithLoRA"), reason="new in vLLM")
def test_a_classifier_that_the_adapter_replaces(tmp_path):
    config, tensors = qwen3()
    config |= {"architectures": ["Qwen3MoeForSequenceClassification"], "num_labels": 3}
    tensors["score.weight"] = tensors.pop("lm_head.weight")[:3]
    server = LoraServer(compress((config, tensors), skip=[*USUAL, "score"]), tmp_path)
    server.use(tuned := Tuned(config, target_modules=["q_proj"], task_type="SEQ_CLS"))
    loaded = server.model.module.score.full_weight_stacked[server.slot, 0]
    assert torch.equal(loaded, tuned.tensors["base_model.model.score.weight"])
