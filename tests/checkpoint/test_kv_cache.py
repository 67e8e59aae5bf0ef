"""The KV cache and the default context that `check` plans for, against vLLM's own."""

import json
import shutil
from itertools import accumulate, pairwise

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import set_current_vllm_config
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.models.interfaces import supports_pp
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string
from vllm.v1.worker.gpu import attn_utils

from tests.checkpoint.published import FIXTURES, save_headers, save_published
from tests.plugin import models
from tests.plugin.ranks import process_groups
from tests.registry.architectures import BUILT
from tests.registry.loading import card, load
from tests.registry.test_architectures import IS_NEWEST, built
from tests.registry.tiny import Draft, merged
from vllm_asym_moe.checkpoint.description import read_checkpoint
from vllm_asym_moe.checkpoint.locations import locate
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools.check.kv_cache import default_context
from vllm_asym_moe.tools.check.placement import Model, even_partition
from vllm_asym_moe.tools.check.planner import Planner
from vllm_asym_moe.tools.machine import Card

BATCH = 2048
FP8 = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
release = pytest.mark.release


@pytest.fixture(autouse=True)
def rocm():
    rotary_embedding._ROPE_DICT.clear()
    with card():
        yield


class InVllm:
    """vLLM's model for the folder's config, and the KV cache that its engine would ask for."""

    def __init__(self, folder, tp=1):
        config = json.loads((folder / "config.json").read_text())
        section = config.pop("quantization_config")
        if "kv_cache_scheme" in section:
            config["quantization_config"] = section
        (plain := folder / "plain").mkdir()
        (plain / "config.json").write_text(json.dumps(config))
        options = dict(size=tp, parallel_config__tensor_parallel_size=tp)
        if "kv_cache_quant_algo" in section:  # as another test here shows that a server does
            options["cache_config__cache_dtype"] = "fp8_e4m3"
        loaded = load(plain, dtype="bfloat16", weights=False, **options)
        self.module, self.config = loaded.module, loaded.vllm_config
        self.config.scheduler_config.max_num_batched_tokens = BATCH
        self.config.scheduler_config.async_scheduling = True
        if not IS_NEWEST:  # as its server's defaults leave it, without prefix caching for hybrids
            self.config.cache_config.mamba_cache_mode = "none"
        self._groups = process_groups(0, tp)

    def asks(self, context, layers=None, stages=1):
        """The bytes for one request with the block that is never used, and those of a block."""
        self.config.model_config.max_model_len = context
        self.config.parallel_config.pipeline_parallel_size = stages
        with self._groups, set_current_vllm_config(self.config):
            current_platform.update_block_size_for_backend(self.config)
            own = lambda name: layers is None or extract_layer_index(name) in layers  # noqa: E731
            needed, block = (_in_the_newest if IS_NEWEST else _in_the_oldest)(self.config, own)
        return needed + block, block


def _in_the_newest(config, is_own):
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.worker_base import WorkerBase

    worker = type("Worker", (), {"vllm_config": config})
    if not (layers := attn_utils.get_kv_cache_layer_configs(config)):
        pytest.skip("it has no KV cache")
    if size := planning.resolve_mamba_block_size(config, [layers]):
        config.cache_config.mamba_block_size = size
        layers = attn_utils.get_kv_cache_layer_configs(config)
    layouts = [WorkerBase.get_supported_kv_cache_layouts(worker)]
    resolve_kv_cache_layout(config, layouts, list(layers.values()))
    own, builder = frozenset(filter(is_own, layers)), planning.get_kv_cache_config_builder(config)
    groups = [
        each.for_layers(own) for each in planning.get_global_kv_cache_groups(config, [layers])
    ]
    return (
        planning._max_memory_usage_bytes_from_groups(builder, config, groups),
        planning._pool_bytes_per_block_from_builder(builder, config, groups),
    )


def _in_the_oldest(config, is_own):
    from vllm.v1.core import kv_cache_utils as planning

    if not (specs := attn_utils.get_kv_cache_spec(config)):
        pytest.skip("it has no KV cache")
    own = {name: spec for name, spec in specs.items() if is_own(name)}
    groups = planning.get_kv_cache_groups(config, specs)
    groups = planning._project_kv_cache_groups_to_worker(groups, own)
    return (
        planning._max_memory_usage_bytes_from_groups(config, groups),
        planning._pool_bytes_per_block(config, groups),
    )


def ours(folder):
    return Model(read_checkpoint(locate(str(folder), None)), set(), compat.release())


@pytest.mark.parametrize(
    ("name", "tp", "changes", "slack"),
    [
        ("Qwen3-30B", 1, {}, 1.02),
        ("Qwen3-30B", 8, {"quantization_config": FP8}, 1.02),  # two ranks to a head
        ("Qwen3.5-35B", 2, {}, 1.25),
        ("Gemma-4", 1, {}, 1.05),
        ("GLM-4.7-Flash", 2, {"quantization_config": FP8}, 1.02),
        ("GLM-4.7-Flash", 1, {"quantization_config": MODELOPT}, 1.02),
        pytest.param("Qwen3.5-35B", 1, {"quantization_config": MODELOPT}, 1.4, marks=release),
        pytest.param("Qwen3.5-122B", 4, {"quantization_config": FP8}, 1.4, marks=release),
        pytest.param("Qwen3-Next", 1, {}, 1.5, marks=release),  # its states have 16 bits
        pytest.param("Flash-Next", 1, {}, 1.5, marks=release),
        pytest.param("Gemma-4", 4, {}, 1.05, marks=release),
        pytest.param("Gemma-4", 1, {"num_kv_shared_layers": 12}, 1.05, marks=release),
        pytest.param("DeepSeek-V3.2", 8, {}, 1.02, marks=release),
        pytest.param("gpt-oss", 2, {}, 1.05, marks=release),
        pytest.param("Llama-4", 1, {}, 1.05, marks=release),
        pytest.param("Mixtral", 1, {}, 1.02, marks=release),
    ],
)
def test_at_published_sizes_it_is_vllms_or_a_little_more(tmp_path, name, tp, changes, slack):
    if name in ("Flash-Next", "Gemma-4") and not IS_NEWEST:
        pytest.skip("this vLLM cannot read the config")
    model = ours(folder := save_published(tmp_path, name, **changes))
    with torch.device("meta"):
        vllm = InVllm(folder, tp)
    pool, count = model.pool(tp), model.kv_layers.layers
    assert not pool.is_rough
    for stages in (1, 3) if model.has_stages else (1,):
        for ends in pairwise(accumulate(even_partition(count, stages), initial=0)):
            for context in (1000, 16384, 200_000):
                needed, block = vllm.asks(context, layers := range(*ends), stages)
                planned = pool.needed_bytes(layers, context, (stages + 1) * BATCH)
                assert needed <= planned
                assert planned <= slack * needed or context == 1000 or not IS_NEWEST
                assert pool.block_bytes(layers) >= block or not pool.has_states


# Below that size, transformers' code in vLLM does without the latent cache.
LATENT = dict(kv_lora_rank=512, qk_rope_head_dim=64, qk_head_dim=96, head_dim=64)
CHANGES = {"AXK1ForCausalLM": LATENT, "SarvamMLAForCausalLM": LATENT}


@release
@pytest.mark.parametrize("name", [name for name in built() if not isinstance(BUILT[name], Draft)])
def test_no_architecture_needs_more_or_lacks_the_stages_that_are_planned(tmp_path, name):
    config, tensors = BUILT[name].build(name)
    if "architectures" not in config:
        pytest.skip("Mistral's own format")
    text = config.get("text_config") or config
    if text.get("sliding_window") and text.get("layer_types") == ["full_attention"] * 2:
        text |= dict(layer_types=["sliding_attention", "full_attention"])
        text |= dict(use_sliding_window=True) if name.startswith("Mellum") and IS_NEWEST else {}
    shapes = {name: ("BF16", tensor.shape) for name, tensor in tensors.items()}
    if name in CHANGES:
        config = merged(config, CHANGES[name])
        shapes |= {n: ("BF16", (576, 128)) for n in shapes if "kv_a_proj_with_mqa" in n}
    model = ours(save_headers(tmp_path, config, shapes))
    vllm, layers = InVllm(tmp_path), range(model.kv_layers.layers)
    for context in (4096, 200_000):
        planned = model.pool(1).needed_bytes(layers, context, 2 * BATCH)
        is_loose = model.kv_layers.is_rough or name.startswith("Glm5Next")  # with pooled keys
        assert 1 <= planned / vllm.asks(context)[0] < (1.15 if IS_NEWEST and not is_loose else 6)
    assert Planner(model, [Card("", "", 16 * 2**30)], None).plan().cpu_offload_gb == 0
    assert model.kv_layers.is_rough == name.startswith("DeepseekV4")
    assert supports_pp(vllm.module) or not model.has_stages


def in_its_own_file(config):
    del config["quantization_config"]


def named_only_by_its_producer(config):
    del config["quantization_config"]["quant_method"]


def with_scheme(**changes):
    return lambda config: config["quantization_config"]["kv_cache_scheme"].update(changes)


def with_quarks_scales(config):
    scales = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    section, names = config["quantization_config"], ["*k_proj", "*v_proj"]
    own = section["global_quant_config"] | {"output_tensors": scales}
    section["kv_cache_quant_config"] = section["layer_quant_config"] = dict.fromkeys(names, own)
    section["export"]["kv_cache_group"] = names


@pytest.mark.parametrize(
    ("name", "change", "item_bytes"),
    [
        ("modelopt-mixed", with_scheme(), 1),
        ("modelopt-nvfp4", in_its_own_file, 1),
        ("modelopt-nvfp4", with_scheme(dynamic=True), 2),
        ("modelopt-nvfp4", named_only_by_its_producer, 2),
        ("quark-mxfp4", with_quarks_scales, 2),
    ],
)
def test_a_checkpoints_scales_make_the_cache_fp8_where_vllm_does(
    tmp_path, name, change, item_bytes
):
    folder = shutil.copytree(FIXTURES / f"tiny-{name}", tmp_path / "model")
    change(config := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    dtype = resolve_kv_cache_dtype_string("auto", models.model_config(folder, "asym_moe"))
    assert dtype == {1: "fp8_e4m3", 2: "auto"}[item_bytes]
    (cache,) = ours(folder).kv_layers.caches(1)
    assert cache.token_bytes == 2 * config["num_key_value_heads"] * config["head_dim"] * item_bytes


def test_an_unknown_attention_is_taken_for_one_without_shared_heads(tmp_path):
    config = models.config_of(num_hidden_layers=2)
    shapes = {f"model.layers.{n}.mixer.novel.weight": ("BF16", (8, 8)) for n in range(2)}
    model = ours(save_headers(tmp_path, config, shapes))
    assert model.kv_layers.is_rough
    assert model.pool(1).needed_bytes(range(2), 9999, 0) >= InVllm(tmp_path).asks(9999)[0]


YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"seq_length": 8192},
        {"model_max_length": 65536},
        {"rope_scaling": {"type": "yarn", **YARN}},
        {"rope_parameters": {"rope_type": "yarn", **YARN}, "max_position_embeddings": 131072},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 1.5}},
    ],
    ids=str,
)
def test_the_default_context_is_vllms(tmp_path, changes):
    models.save(tmp_path, **{"max_position_embeddings": 40960} | changes)
    expected = models.model_config(tmp_path, "asym_moe", max_model_len=None).max_model_len
    config = json.loads((tmp_path / "config.json").read_text())
    assert default_context(config, compat.release()) == expected


def test_stages_get_the_layers_that_vllm_gives_them():
    for layers, stages in ((48, 1), (48, 3), (47, 2), (61, 8), (30, 7), (5, 5)):
        expected = [get_pp_indices(layers, stage, stages) for stage in range(stages)]
        assert even_partition(layers, stages) == [end - start for start, end in expected]
