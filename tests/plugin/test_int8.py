"""`"dense": "int8"`: what is rounded, the load, and bad input. tests/registry has each family."""

import gc
import re
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import offloader as offloading
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry
from vllm.model_executor.models.qwen3_moe import Qwen3MoeAttention

from tests.plugin import families
from tests.plugin.card import CARD, Card, card_services, resident
from tests.plugin.checkpoints import group
from tests.plugin.int8 import int8, rounded, rounding_error
from tests.plugin.models import Model
from tests.plugin.twins import compress
from vllm_asym_moe.checkpoint.names import Towers
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.plugin import compat, register
from vllm_asym_moe.plugin.dense import int8_compat, method
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.int8_choice import keep_reason
from vllm_asym_moe.plugin.support import DenseSite

EXPERTS = [r"re:.*\.experts\."]
ATTENTION = "model.layers.0.self_attn"
OUTPUT, KEYS = f"{ATTENTION}.o_proj", f"{ATTENTION}.k_proj.weight"


def qwen3(**sizes):
    sizes = families.TEXT | families.QWEN_EXPERTS | dict(num_hidden_layers=1) | sizes
    model = families.from_transformers("Qwen3MoeForCausalLM", **sizes)
    return compress(model, [group(targets=EXPERTS)])


@pytest.fixture(scope="module")
def twins():
    return qwen3()


@pytest.fixture
def start(tmp_path, twins):
    def load(tensors=None, **options):
        stored = type(twins)(twins.config, twins.quantization, tensors or twins.packed, None)
        return Model(stored.save(tmp_path), "asym_moe", **int8() | options)

    return load


def assert_holds(model, twins):
    parts = [twins.plain[f"{ATTENTION}.{each}_proj.weight"] for each in "qkv"]
    weights = {
        f"{ATTENTION}.qkv_proj": torch.cat(parts),
        **{name: twins.plain[f"{name}.weight"] for name in (OUTPUT, "lm_head")},
    }
    assert rounded(model).keys() == weights.keys()
    for name, layer in rounded(model).items():
        assert rounding_error(layer, weights[name].to(model.config.dtype)) <= 1


@pytest.mark.parametrize(
    ("name", "rows", "columns", "reason"),
    [  # in the sizes of published models
        ("model.layers.0.self_attn.o_proj", 1024, 1024, None),
        ("model.layers.0.mlp.shared_expert.down_proj", 2048, 512, None),
        ("model.layers.0.mlp.gate_proj", 5632, 2048, None),
        ("model.layers.0.mixer.in_proj", 10304, 2688, None),
        ("model.layers.0.self_attn.fused_qkv_a_proj", 2112, 7168, None),
        ("mtp.fc", 2048, 4096, None),
        ("model.layers.0.mlp.gate", 512, 2048, "router or gate"),
        ("model.layers.0.mlp.router.classifier", 768, 6144, "router or gate"),
        ("model.layers.0.self_attn.indexer.wq_b", 8192, 1536, "router or gate"),
        ("model.layers.0.self_attn.g_proj", 64, 4096, "small"),
        ("model.layers.0.self_attn.kv_b_proj", 32768, 512, "read by the model"),
        ("model.layers.0.self_attn.v_experts.3", 1024, 2048, "read by the model"),
        ("model.layers.0.self_attn.qkv_indexer_proj", 9216, 4096, "read by the model"),
        ("visual.blocks.0.mlp.linear_fc1", 4304, 1152, "encoder"),
        ("mlp1.1", 2048, 4096, "outside the layers"),
    ],
)
def test_the_choice(name, rows, columns, reason):
    site, config = DenseSite("linear", columns), {"hidden_size": 2048}
    assert keep_reason(name, Towers().place_of(name), site, rows, config) == reason


def test_what_it_holds_and_says(start, twins, log):
    model = start(dtype="bfloat16")
    assert_holds(model, twins)
    before = 2 * (512 * 128 + 128 * 256 + 256 * 128)
    after = sum(each.nbytes for layer in rounded(model).values() for each in layer.parameters())
    assert after <= 0.56 * before
    (line,) = (each for each in log() if "int8" in each)
    assert f"3 dense layers to int8: {after / 2**20:.1f} MiB in place of 0.2 MiB" in line
    assert "1 router or gate" in line
    with pytest.raises(AttributeError, match="weight"):
        model.module.lm_head.weight  # noqa: B018


def test_a_float32_weight_whose_low_bits_look_unwritten(start, twins):
    head = twins.packed["lm_head.weight"].float()
    head.view(torch.int16)[7, 0] = 0x7FA5
    model = start(twins.packed | {"lm_head.weight": head}, dtype="float32")
    assert rounding_error(model.module.lm_head, head) <= 1


def test_a_sparse_update_is_refused_and_changes_nothing(start, twins):
    patches = pytest.importorskip("vllm.model_executor.model_loader.checkpoint_weight_patch")
    model, name = start(dtype="bfloat16"), f"{OUTPUT}.weight"
    change = torch.tensor([2.0]).bfloat16(), torch.tensor([5])
    patch = patches.CheckpointWeightPatch(name, twins.packed[name].shape, torch.bfloat16, *change)
    with pytest.raises(AsymMoEError, match="a sparse update needs the 16 bits"):
        patches.load_checkpoint_weight_patches(model.module, [patch])
    assert_holds(model, twins)


def test_it_is_never_the_default(start):
    assert rounded(start(additional_config={"asym_moe": {}})) == {}


class Memory(TorchDispatchMode):
    """Of the tensors that torch's operators allocate."""

    now = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(values):
            tensors = filter(torch.is_tensor, tree_leaves(values))
            return {t.untyped_storage() for t in tensors if not t.is_meta}

        result = function(*args, **kwargs or {})
        for storage in storages(result) - storages((args, kwargs)):
            self.count(storage.nbytes())
            weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


def test_the_16_bit_model_is_never_whole_though_no_layer_is_until_the_end(tmp_path):
    twins = qwen3(num_hidden_layers=24, num_attention_heads=8, num_experts=2)
    by_kind = sorted(twins.packed.items(), key=lambda each: ("v_proj" in each[0], each[0]))

    def peak(**options):
        given = mock.patch.object(DefaultModelLoader, "get_all_weights", return_value=by_kind)
        with given, Memory() as memory:
            Model(tmp_path, "asym_moe", dtype="bfloat16", **options)
        return memory.peak

    twins.save(tmp_path)
    dense = sum(2 * each.numel() for name, each in by_kind if re.search(r"[qkvo]_proj", name))
    assert peak(**int8()) < peak() - 0.3 * dense


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e6])
@pytest.mark.parametrize("column", [0, 77])
def test_a_weight_that_is_not_finite(start, twins, value, column):
    damaged = twins.packed[KEYS].clone()
    damaged[5, column] = value
    with pytest.raises(AsymMoEError, match=r"qkv_proj\.weight holds values that are not finite"):
        start(twins.packed | {KEYS: damaged}, dtype="float16")


@pytest.mark.parametrize("name", [KEYS, f"{OUTPUT}.weight", "lm_head.weight"])
def test_a_missing_weight(start, twins, name):
    with pytest.raises(AsymMoEError, match=f"lacks {name}"):
        start({own: each for own, each in twins.packed.items() if own != name})


def test_dummy_weights_and_then_real_ones(start, twins):
    model = start(load_format="dummy")
    for layer in rounded(model).values():
        x = torch.eye(layer.input_size_per_partition)
        assert 0 < layer.quant_method.apply(layer, x).abs().max() < 0.002
    model.reload(twins.packed)
    assert_holds(model, twins)


def test_a_reload_after_the_inner_model_got_a_new_module(start, twins):
    """As LoRA wraps the embedding, or a draft takes its target's."""
    model = start()
    model.module.model.embed_tokens = model.module.model.embed_tokens
    model.reload_from(model.config.model)
    assert_holds(model, twins)
    assert "load_weights" not in vars(model.module.model)


def test_files_without_headers(tmp_path, twins):
    (twins.save(tmp_path) / "model.safetensors").unlink()
    torch.save(twins.packed, tmp_path / "model.pt")
    assert_holds(Model(tmp_path, "asym_moe", load_format="pt", **int8()), twins)


@pytest.mark.skipif(compat.release() < (0, 36), reason="it changes transformers' class for good")
def test_the_transformers_back_end(start, twins):
    model = start(arguments={"model_impl": "transformers"})
    assert "Transformers" in type(model.module).__name__
    assert rounding_error(rounded(model)[OUTPUT], twins.plain[f"{OUTPUT}.weight"]) <= 1


def test_a_deleted_model_is_freed(start):
    model = start()
    codes = weakref.ref(model.module.get_submodule(OUTPUT).weight_packed)
    del model
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize(
    "offloader",
    [
        lambda: offloading.UVAOffloader(2**30),
        lambda: offloading.PrefetchOffloader(group_size=1, num_in_group=1, prefetch_step=1),
    ],
    ids=["uva", "prefetch"],
)
def test_offloading_takes_the_rounded_weights(start, twins, monkeypatch, offloader):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")  # as vLLM chooses with an offloader
    with card_services(), Card():
        offloading.set_offloader(offloader())
        try:
            model = start(dtype="float16", load_config__device=CARD)
            offloading.get_offloader().post_init()
            if not compat.prefetches_weights():
                model.reload(twins.packed)
            assert [name for name in resident(model.module) if "_proj" in name] == []
            assert_holds(model, twins)
        finally:
            offloading.set_offloader(offloading.NoopOffloader())


@pytest.mark.parametrize("overrides", [{"head_dtype": "float32"}, {"tie_word_embeddings": True}])
def test_the_head_stays_where_its_weight_is_read(start, overrides):
    names = rounded(start(dtype="bfloat16", arguments={"hf_overrides": overrides}))
    assert names.keys() == {OUTPUT, f"{ATTENTION}.qkv_proj"}


@pytest.mark.parametrize(
    ("draft", "is_rounded"),
    [
        (dict(method="mtp"), True),
        (dict(method="dflash"), False),
        (dict(method="mtp", draft_lm_head_quantization="fp8"), False),
    ],
)
def test_the_head_stays_for_a_draft_that_reads_it(start, monkeypatch, draft, is_rounded):
    reads = int8_compat.draft_reads_weights(
        SimpleNamespace(speculative_config=SimpleNamespace(**draft))
    )
    monkeypatch.setattr(int8_compat, "draft_reads_weights", lambda _: reads)
    assert rounded(start()).keys() >= {OUTPUT}
    assert ("lm_head" in rounded(start())) == is_rounded


def test_batch_invariance_comes_first(tmp_path, twins, monkeypatch, log):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    symmetric = compress((twins.config, twins.plain), [group(targets=EXPERTS, symmetric=True)])
    assert rounded(Model(symmetric.save(tmp_path), "asym_moe", dtype="bfloat16", **int8())) == {}
    assert re.search("rounds no dense layer.* 3 under VLLM_BATCH_INVARIANT", "".join(log()))


@pytest.mark.parametrize(
    ("kernels", "options"),
    [("torch", ("torch", False)), ("portable", ("auto", True))],
)
def test_the_kernels_are_checked_as_the_settings_say(start, kernels, options):
    with mock.patch.object(method, "check_linear") as check:
        model = start(**int8(kernels=kernels))
    calls = [(each.kwargs["backend"], each.kwargs["portable"]) for each in check.call_args_list]
    assert calls == 3 * [options]
    assert compat.compiled_graph_keys(model.vllm_config).keys() >= rounded(model).keys()


def test_what_stops_the_kernel_stops_the_load(start, monkeypatch):
    refusal = mock.patch.object(method, "check_linear", side_effect=KernelCheckError("wrong"))
    with refusal, pytest.raises(AsymMoEError, match=r'without "dense": "int8".*qkv_proj: wrong'):
        start()
    with pytest.raises(AsymMoEError, match="--monokernel"):
        start(kernel_config__monokernel=True)
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "AsymLinearKernel")
    with pytest.raises(AsymMoEError, match="VLLM_DISABLED_KERNELS"):
        start()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(1))), "replaces"),
        (lambda layer: setattr(layer.weight, "data", layer.weight.data.clone()), "replaces"),
        (lambda layer: setattr(layer.weight, "weight_loader", lambda *_: None), "puts"),
    ],
)
def test_a_model_that_does_more_with_a_weight_is_refused(start, change, said):
    build = Qwen3MoeAttention.__init__

    def and_change(self, *args, **kwargs):
        build(self, *args, **kwargs)
        change(self.o_proj)

    patched = mock.patch.object(Qwen3MoeAttention, "__init__", and_change)
    with patched, pytest.raises(AsymMoEError, match=f"{said}.*o_proj"):
        start()


def test_a_fast_path_on_the_16_bit_weight_is_left(start):
    build = Qwen3MoeAttention.__init__

    def and_choose(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.o_proj._use_min_latency_gemm = self.use_hpc_gated_mla = True

    with mock.patch.object(Qwen3MoeAttention, "__init__", and_choose):
        attention = start().module.get_submodule(ATTENTION)
    assert not attention.o_proj._use_min_latency_gemm
    assert not attention.use_hpc_gated_mla


@pytest.mark.parametrize("symmetric", [False, True], ids=["ours by default", "vLLM's"])
@pytest.mark.parametrize("flag", [None, "compressed-tensors"])
def test_without_the_flag(tmp_path, twins, symmetric, flag):
    register()
    section = compress((twins.config, {}), [group(symmetric=symmetric)]).quantization
    folder = type(twins)(twins.config, section, twins.packed, None).save(tmp_path)
    arguments = EngineArgs(str(folder), quantization=flag, skip_tokenizer_init=True, **int8())
    inspected = mock.patch.object(registry, "_run_in_subprocess", lambda function: function())
    with inspected, pytest.raises(ValueError, match='"int8" needs --quantization asym_moe'):
        arguments.create_model_config()
    arguments.additional_config = {}
    with inspected:
        assert arguments.create_model_config().quantization != "asym_moe"


@pytest.mark.skipif(compat.release() < (0, 36), reason="it takes no quantized checkpoint yet")
def test_beside_vllms_own_quantization(start):
    from vllm.config.quantization import QuantizationConfigArgs

    config = QuantizationConfigArgs(targets={"lm_head": {"weight": "int8_per_channel_static"}})
    model = start(dtype="bfloat16", arguments={"quantization_config": config})
    assert rounded(model).keys() == {OUTPUT, f"{ATTENTION}.qkv_proj"}
    assert type(model.module.lm_head.quant_method).__name__ == "Int8PerChannelLMHeadMethod"
