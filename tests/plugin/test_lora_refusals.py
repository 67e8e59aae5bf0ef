"""What vLLM cannot apply exactly is refused as it loads, and the adapters before it go on."""

import copy
import json
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora import layers
from vllm.lora.model_manager import create_lora_manager
from vllm.lora.utils import from_layer
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonWNA16Experts

from tests.plugin import families
from tests.plugin.checkpoints import group
from tests.plugin.lora_server import LoraServer, without_pinned_memory
from tests.plugin.models import Model
from tests.plugin.platforms import pretend
from tests.plugin.ranks import assert_close, process_groups
from tests.plugin.test_families import ROUTERS, USUAL
from tests.plugin.test_lora_merge import EXPERTS, ONE_LAYER, STACKS, qwen2, qwen3, serve
from tests.plugin.tuning import Tuned
from tests.plugin.twins import compress
from tests.registry.architectures import BUILT
from tests.registry.discovery import REGISTERED
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe import method

pytestmark = pytest.mark.interpreter
release = pytest.mark.release

MODEL = "base_model.model.model"
LAYER = f"{MODEL}.layers.0"
QUERIES, STACK = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts"
EMBEDDINGS_ARE_OPTIONAL = hasattr(LoRAConfig, "enable_embedding_modules")
EMBEDDINGS = {"enable_embedding_modules": True} if EMBEDDINGS_ARE_OPTIONAL else {}


@pytest.fixture(scope="module", autouse=True)
def without_a_gpu():
    with pytest.MonkeyPatch.context() as patch, pretend("rocm"):
        without_pinned_memory(partial(patch.setattr, raising=False))
        patch.setattr(method, "check_experts", mock.Mock(return_value=None))  # slow, interpreted
        yield


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server, and the sound adapter that it holds as number 2."""
    server, config = serve(qwen3, tmp_path_factory.mktemp("served"), **EMBEDDINGS)
    server.use(tuned := Tuned(config, **EXPERTS))
    return server, tuned


def square_llama4():
    sizes = {"intermediate_size": 128, "intermediate_size_mlp": 128, "num_local_experts": 4}
    return families.from_transformers("Llama4ForCausalLM", **ONE_LAYER | sizes)


def sparse_attention():
    if "DeepseekV32ForCausalLM" not in REGISTERED or compat.release() < (0, 36):
        pytest.skip("this release gives its indexer no adapters")
    return BUILT["DeepseekV32ForCausalLM"].build("DeepseekV32ForCausalLM")


def assert_refused(server, adapter, cause):
    before = server.manager.list_adapters()
    with pytest.raises(AsymMoEError, match=rf"the LoRA adapter 'adapter\d+' is refused: .*{cause}"):
        server.use(adapter)
    assert server.manager.list_adapters() == before


def pair(module, rows=256, columns=128, rank=4):
    a, b = torch.randn(rank, columns), torch.randn(rows, rank)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def edited(tuned, config=(), tensors=()):
    """A tensor that is None goes."""
    tuned = copy.copy(tuned)
    tuned.config = tuned.config | dict(config)
    tuned.tensors = {n: t for n, t in (tuned.tensors | dict(tensors)).items() if t is not None}
    return tuned


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "'bias'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "changed the base model's weights"),
        ({"init_lora_weights": "olora"}, "changed the base model's weights"),
        ({"r": 32}, "has rank 32, and the limit is 16. Raise --max-lora-rank"),
        ({"target_modules": "all-linear", "r": 16}, "experts.* has rank 32, and the limit is 16"),
    ],
)
def test_options_with_which_peft_does_more_than_vllm_can(served, options, cause):
    server, _ = served
    tuned = Tuned(server.twins.config, merge=False, **{"target_modules": ["q_proj"]} | options)
    assert_refused(server, tuned, cause)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "ADALORA"}, "peft_type is 'ADALORA'"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"r": 8}, "the rank 8, but A is"),
        ({"lora_alpha": None}, "needs numbers for lora_alpha"),
        ({"lora_alpha": float("inf")}, "not finite"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern is no mapping"),
        ({"rank_pattern": {"(": 4}}, "holds the bad pattern"),
        ({"rank_pattern": {r"(.|.|..?)*\1\1[xy]": 4}}, "past the time limit"),
        ({"modules_to_save": 7}, "no list of names"),
        ({"lora_B_layout": "another"}, "'another' is unknown"),
    ],
)
def test_configs(served, config, cause):
    assert_refused(served[0], edited(served[1], config), cause)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, "needs both lora_A and lora_B"),
        ({f"{QUERIES}.base_layer.bias": torch.ones(256)}, "is no LoRA factor"),
        ({f"{LAYER}.input_layernorm.weight": torch.ones(128)}, "is no LoRA factor"),
        ({f"{MODEL}.embed_tokens.weight": torch.ones(256, 128)}, "replaces 'model.embed_tokens'"),
        ({"lm_head.base_layer.weight": torch.ones(260, 128)}, "replaces 'lm_head'"),
        (pair(QUERIES, rows=128), r"does not fit a weight of \[256, 128\]"),
        (pair(QUERIES, columns=64), r"does not fit a weight of \[256, 128\]"),
        (pair("lm_head", rows=260), r"does not fit a weight of \[256, 128\]"),
        (pair(f"{LAYER}.self_attn.qkv_proj", rows=512), "two sets of factors"),
        (pair(f"{LAYER}.attention.q_proj"), "would leave out .*no such layer"),
        (pair(f"{LAYER}.mlp.up_proj"), "would leave out"),
        (pair(f"{MODEL}.layers.1.self_attn.q_proj"), "would leave out"),
        (pair(f"{LAYER}.\x1b[2Jq_proj"), r"would leave out .*\\x1b"),
        (pair(STACK, rows=128, columns=96, rank=20), "does not fit 5 experts of 192 channels"),
        (pair(STACK, rows=128, columns=192, rank=16), "does not fit 5 experts"),
        (pair(f"{STACK}.5.up_proj", rows=192), "does not fit 5 experts"),
        (pair(f"{STACK}.0.side_proj", rows=192), "does not fit 5 experts"),
        (pair(f"{STACK}.0.up_proj", rows=192), "two sets of factors for up"),
    ],
)
def test_tensors(served, tensors, cause):
    assert_refused(served[0], edited(served[1], tensors=tensors), cause)


def test_files(served, tmp_path):
    server, tuned = served
    with pytest.raises(LoRAAdapterNotFoundError):
        server.use(tmp_path)
    weights = tuned.save(tmp_path) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(server, tmp_path, "adapter_model.safetensors is damaged")
    weights.unlink()
    assert_refused(server, tmp_path, "it has no adapter_model.safetensors")


def test_the_server_goes_on_after_a_refusal(served, tmp_path):
    """Then with a file from torch.save, a byte-order mark and tensors that change no answer."""
    server, tuned = served
    with pytest.raises(AsymMoEError):
        server.use(edited(tuned, {"use_dora": True}), number=2, load_inplace=True)
    server.use(tuned.save(tmp_path), number=2)
    server.assert_merged(tuned.changes)

    tuned = Tuned(server.twins.config, **EXPERTS)
    idle = pair("visual.blocks.0.attn.qkv") | pair("mtp.layers.0.self_attn.q_proj")
    idle["visual.blocks.0.attn.qkv.lora_B.weight"].zero_()
    idle["lm_head.base_layer.weight"] = server.twins.plain["lm_head.weight"].bfloat16()
    (tmp_path / "adapter_model.safetensors").unlink()
    torch.save(tuned.tensors | idle, tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_config.json").write_text(json.dumps(tuned.config), encoding="utf-8-sig")
    server.use(tmp_path)
    server.assert_merged(tuned.changes)


@pytest.mark.parametrize(
    "targets", [["lm_head", "embed_tokens"], pytest.param(None, marks=release)]
)
def test_the_embedding_and_a_quantized_head(tmp_path, targets):
    twins = compress(qwen3(), [group(targets=["Linear", "lm_head"])], skip=[ROUTERS])
    server = LoraServer(twins, tmp_path, target_modules=targets, **EMBEDDINGS)
    options = {"use_rslora": True, "alpha_pattern": {"lm_head": 3}}
    server.use(tuned := Tuned(twins.config, target_modules=["lm_head", "embed_tokens"], **options))
    head, table = server.model.module.logits_processor, server.model.module.model.embed_tokens
    a, b = head.lora_a_stacked[server.slot, 0], head.lora_b_stacked[server.slot, 0]
    assert_close(b @ a, tuned.changes["lm_head.weight"])
    a, b = table.lora_a_stacked[server.slot], table.lora_b_stacked[server.slot, 0]
    assert_close(a @ b.T, tuned.changes["model.embed_tokens.weight"])
    assert not hasattr(server.model.module.lm_head, "weight")


@pytest.mark.parametrize(
    ("family", "flags", "options", "cause"),
    [
        (qwen3, {"target_modules": ["q_proj"]}, EXPERTS, "Add it to --lora-target-modules"),
        *(
            pytest.param(*case, marks=release)
            for case in [
                (sparse_attention, {}, {"target_modules": ["wk"]}, "reads that layer's weight"),
                (qwen3, {"enable_moe_shared_loras": True}, EXPERTS, "do not share"),
                (
                    qwen2,
                    {},
                    {"target_modules": [], "target_parameters": STACKS[:1], "layout": "PEFT 0.18"},
                    "which side is the input",
                ),
                (
                    square_llama4,
                    {},
                    {"target_modules": [], "target_parameters": STACKS[1:]},
                    "which side is the input",
                ),
                (
                    partial(qwen3, tie_word_embeddings=True),
                    EMBEDDINGS,
                    {"target_modules": ["embed_tokens"]},
                    "ties its",
                ),
                (
                    families.qwen3_vl,
                    {},
                    {"target_modules": ["qkv"], "frozen": "^$"},
                    "--enable-tower-connector-lora",
                ),
            ]
        ),
    ],
)
def test_what_this_server_would_leave_out(tmp_path, any_family, family, flags, options, cause):
    server, config = serve(family, tmp_path, **flags)
    assert_refused(server, Tuned(config, **options), cause)


@release
@pytest.mark.skipif(not EMBEDDINGS_ARE_OPTIONAL, reason="this vLLM always wraps them")
def test_an_embedding_that_vllm_has_not_wrapped(tmp_path):
    server, config = serve(qwen3, tmp_path)
    tuned = Tuned(config, target_modules=["lm_head"])
    assert_refused(server, tuned, "--enable-lora-embedding-modules")


@release
@pytest.mark.skipif(hasattr(layers, "MLAKVBProjWithLoRA"), reason="this vLLM applies it")
def test_a_weight_that_latent_attention_has_absorbed(tmp_path, any_family):
    server, config = serve(families.deepseek, tmp_path)
    assert_refused(server, Tuned(config, target_modules=["kv_b_proj"]), "folds that weight")


def test_layers_that_would_not_call_their_adapter(served, monkeypatch):
    server, tuned = served
    experts = server.model.module.model.layers[0].mlp.experts
    monkeypatch.setattr(experts.base_layer, "_fse_fuse_gate", True)  # as with AITER
    router = pair(f"{LAYER}.mlp.gate", rows=5)
    assert_refused(server, edited(tuned, tensors=router), "fuses the router")
    generic = SimpleNamespace(fused_experts=object.__new__(TritonWNA16Experts))
    monkeypatch.setattr(experts.base_layer.routed_experts.quant_method, "moe_kernel", generic)
    assert_refused(server, tuned, "TritonWNA16Experts runs these experts")


@release
@pytest.mark.parametrize("stage", [0, 1])
def test_a_pipeline_stage_takes_its_own_layers(tmp_path, stage):
    twins = compress(qwen3(num_hidden_layers=2), skip=USUAL)
    server = LoraServer(twins, tmp_path, rank=stage, size=2, split="pipeline")
    options = {"target_modules": ["o_proj"], "layers_to_transform": [1]}
    server.use(tuned := Tuned(twins.config, **options))
    layer = server.model.module.model.layers[stage].self_attn.o_proj
    change = layer.lora_b_stacked[0][server.slot, 0] @ layer.lora_a_stacked[0][server.slot, 0]
    expected = stage * tuned.changes["model.layers.1.self_attn.o_proj.weight"]
    torch.testing.assert_close(change, expected)


def test_a_vllm_that_sets_up_lora_in_another_way_does_not_start(tmp_path):
    config = LoRAConfig(lora_dtype=torch.float32)
    model = Model(compress(qwen3(), skip=USUAL).save(tmp_path), "asym_moe", lora_config=config)
    attention = model.module.model.layers[0].self_attn
    attention.o_proj = from_layer(attention.o_proj, 1, config, [])
    with pytest.raises(AsymMoEError, match="in a way that the plugin does not know"):
        model.module(None, None)  # no manager has announced itself

    attention.o_proj = attention.o_proj.base_layer
    with (
        process_groups(),
        set_current_vllm_config(model.vllm_config),
        pytest.raises(AsymMoEError, match="in a way that the plugin does not know"),
    ):  # nor is this one a worker's
        create_lora_manager(model.module, 1, 8, 256, config, model.vllm_config, torch.device("cpu"))


def test_an_adapter_that_vllm_has_read_itself(served, monkeypatch):
    server, _ = served
    monkeypatch.delattr(server.manager, "_load_adapter")  # as if vLLM no longer called ours
    with pytest.raises(AsymMoEError, match="in a way that the plugin does not know"):
        server.use(Tuned(server.twins.config, merge=False, target_modules=["q_proj"]))


def test_a_vllm_that_has_renamed_its_reader_does_not_start(tmp_path, monkeypatch):
    monkeypatch.delattr(WorkerLoRAManager, "_load_adapter")
    with pytest.raises(AsymMoEError, match="in a way that the plugin does not know"):
        serve(qwen3, tmp_path)


def test_without_the_flag_an_operator_may_pick_an_adapters_modules(tmp_path, log):
    server, config = serve(qwen3, tmp_path, flag=None, target_modules=["o_proj"])
    server.use(tuned := Tuned(config, target_modules=["q_proj", "o_proj"]))
    for name, change in tuned.changes.items():
        layer = name.removesuffix(".weight")
        if layer.endswith("o_proj"):
            assert_close(server._weight(layer), server.twins.plain[name] + change)
    assert re.search(r"leaves out this adapter's \S+\.q_proj", log()[-1])


@pytest.mark.skipif(compat.release() < (0, 36), reason="it cannot reload experts with adapters")
def test_a_reload_that_lacks_the_router(tmp_path):
    server, _ = serve(qwen3, tmp_path)
    tensors = {name: t for name, t in server.twins.packed.items() if ".gate." not in name}
    folder = replace(server.twins, packed=tensors).save(tmp_path / "new")
    with server.running():
        with pytest.raises(AsymMoEError, match=r"lacks \S+mlp.gate\.(base_layer.)?weight"):
            server.model.reload_from(folder)
        server.model.reload_from(tmp_path / "model")


def test_a_server_that_started_on_dummy_weights(tmp_path):
    twins = compress(qwen3(), skip=USUAL)
    server = LoraServer(twins, tmp_path, load_format="dummy")
    server.use(tuned := Tuned(twins.config, **EXPERTS))
    if compat.release() >= (0, 36):  # older releases cannot reload experts that have adapters
        with server.running():
            server.model.reload(twins.packed)
        server.use(tuned)
        server.assert_merged(tuned.changes)
    assert_refused(
        server,
        Tuned(twins.config, merge=False, target_modules=["q_proj"], use_dora=True),
        "use_dora",
    )
