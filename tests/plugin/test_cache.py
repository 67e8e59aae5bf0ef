"""--cpu-offload-gb makes a cache of experts: what lies where, and what is left to vLLM."""

import copy
import gc
import re
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.model_executor import offloader as offloading

from tests.plugin.cached import (
    LAYER_BYTES,
    LAYERS,
    Checkpoint,
    Server,
    of_groups,
    offloading_on_the_cpu,
    quick_collection,
)
from tests.plugin.card import CARD
from tests.plugin.checkpoints import group
from tests.plugin.ranks import assert_close, job, run_layer
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.plugin import card_memory, compat, host_memory, offload_compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe import host, method

HALF = LAYERS * LAYER_BYTES // 2
AS_BEFORE = {"additional_config": {"asym_moe": {"offload": "vllm"}}}


@pytest.fixture(autouse=True)
def _collection():
    with quick_collection():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Checkpoint().save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def resident(folder):
    return Server(folder)


def used_by(server):
    """While it lives: a deleted model gives its memory back at once."""
    return server.memory.used


def freed(server, resident):
    return resident.memory.used - server.memory.used


def assert_frees(server, resident, wanted, within):
    """A cache's directory, of up to 2 KiB here, is not counted."""
    assert wanted - 2048 <= freed(server, resident) < wanted + within


def layers_of(names):
    return sorted({int(name.split(".")[2]) for name in names if ".experts." in name})


def test_the_experts_give_it_all_and_the_rest_of_them_is_a_cache(folder, resident, log):
    server = Server(folder, HALF)
    assert_frees(server, resident, HALF, within=LAYER_BYTES // 3)
    assert all(".experts." in name for name in server.on_host)
    assert layers_of(server.on_host) == [0, 1, 2, 3]
    assert server.memory.stores_to_host == 0
    assert server.offloader.cpu_offload_bytes >= HALF  # so a draft gets none
    (line,) = (line for line in log() if "cache" in line)
    assert line == (
        "asym_moe caches 8 of 16 experts in 0.2 MiB on the GPU; 4 of 4 MoE layers lie in "
        "0.5 MiB of pinned host memory"
    )
    server.assert_as(resident)

    for layer, experts in zip(server.model.layers, Checkpoint().layers, strict=True):
        inputs = experts.inputs()
        with server.running():
            result = run_layer(layer, server.model.vllm_config, *(t.to(CARD) for t in inputs)).cpu()
        assert_close(result, experts.answer(*inputs))


def test_a_load_or_a_reload_needs_one_layer_more_than_a_resident_one(tmp_path):
    """Both need scratch memory to repack, which for layers as small as these is the most."""
    folder = (checkpoint := Checkpoint(layers=8)).save(tmp_path)
    resident, server = Server(folder), Server(folder, 6 * LAYER_BYTES)
    scratch = resident.memory.peak - resident.memory.used
    assert server.memory.peak - server.memory.used < scratch + 1.1 * LAYER_BYTES
    server.reload(checkpoint.tensors)
    assert server.memory.peak - server.memory.used < scratch + 1.1 * LAYER_BYTES


@pytest.mark.parametrize("load_format", ["auto", "pt"])
def test_wide_scales_are_pinned_at_their_size(tmp_path, load_format):
    """The headers foretell them. Without any, the scales alone are pinned again."""
    folder = (checkpoint := Checkpoint(dtype=torch.float32)).save(tmp_path)
    torch.save(checkpoint.tensors, folder / "model.pt")
    options = dict(dtype="float16", load_format=load_format)
    with mock.patch.object(host, "pinned_empty", wraps=host.pinned_empty) as pin:
        server = Server(folder, HALF, **options)
    assert pin.call_count == LAYERS * (8 if load_format == "auto" else 10)
    assert len(server.on_host) == LAYERS * 8
    assert_frees(server, resident := Server(folder, **options), HALF, within=LAYER_BYTES // 3)
    server.assert_as(resident)


def test_vllm_offloads_only_what_the_experts_cannot_give(folder, resident, log):
    wanted = LAYERS * LAYER_BYTES + 190_000
    server = Server(folder, wanted)
    assert_frees(server, resident, wanted, within=3 * 128 * 128 * 4)  # vLLM takes whole weights
    assert layers_of(server.on_host) == [0, 1, 2, 3]
    assert "model.layers.0.self_attn.qkv_proj.weight" in server.on_host
    assert "model.layers.3.self_attn.qkv_proj.weight" not in server.on_host
    for layer in server.model.layers:  # vLLM has made no copy of its own
        assert (
            layer.w2_weight_packed.data_ptr()
            == host.host_of(layer).views["w2_weight_packed"].data_ptr()
        )
    assert any("leaves less than a layer" in line for line in log())
    server.assert_as(resident, caches=0)
    for name, parameter in resident.model.module.named_parameters():
        assert server.model.module.get_parameter(name).equal(parameter)


def test_dense_layers_that_overfill_the_card_go_as_they_are_built(tmp_path):
    folder = Checkpoint(layers=8, config={"num_attention_heads": 16}).save(tmp_path)
    size = used_by(Server(folder))
    for options in (AS_BEFORE, {}):
        server = Server(folder, size * 9 // 10, card=size * 3 // 4, **options)
        assert server.memory.used < size // 10


@pytest.mark.parametrize(("layers", "caches", "on_host"), [(3.5, 1, 3), (1.5, 0, 1), (0, 0, 1)])
def test_a_host_that_is_short_holds_fewer_layers(folder, resident, log, layers, caches, on_host):
    """Even a host that seems to have nothing gets what vLLM would have put there."""
    server = Server(folder, LAYER_BYTES, host=int(layers * LAYER_BYTES))
    assert len(layers_of(server.on_host)) == on_host
    assert_frees(server, resident, LAYER_BYTES, within=LAYER_BYTES // 3)
    assert sum("too little free memory" in line for line in log()) == 1
    server.assert_as(resident, caches)


@pytest.mark.parametrize(("pinned", "caches"), [(0, 0), (1, 0), (5, 1)])
def test_pinning_that_is_refused_halfway(tmp_path, log, pinned, caches):
    folder, allowed = Checkpoint(layers=6).save(tmp_path), iter(range(8 * pinned + 3))

    def pin(shape, dtype):
        if next(allowed, None) is None:
            raise MemoryError("the driver refused")
        return torch.empty(shape, dtype=dtype, device="cpu")

    with mock.patch.object(host, "pinned_empty", pin):
        server = Server(folder, 2 * LAYER_BYTES)
    assert_frees(server, resident := Server(folder), 2 * LAYER_BYTES, within=LAYER_BYTES)
    assert all(".experts." in name for name in server.on_host)
    assert sum("the driver refused" in line for line in log()) == 1
    server.assert_as(resident, caches)


def test_the_ranks_of_one_host_share_the_least_that_any_has_seen(folder):
    here, asked = host_memory.host_id(), []
    others = [(here, 2**30, True), (here, 2**31, False), ("another host", 1, True)]
    with mock.patch.object(offload_compat, "from_every_rank", lambda own: [own, *others]):
        Server(folder, HALF, share=lambda *each: asked.append(each) or 2**40)
    assert asked == [(2**30, 2)]


def test_sleep_needs_host_memory_for_what_is_on_the_card(folder):
    room = 2 * LAYERS * LAYER_BYTES  # attention is larger than the experts here
    assert Server(folder, HALF, host=room).caches
    assert not Server(folder, HALF, host=room, model_config__enable_sleep_mode=True).caches


def connector(**extra):
    return KVTransferConfig(
        kv_connector="OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=extra
    )


@pytest.mark.parametrize(
    "options",
    [
        {"cache_config__kv_offloading_size": 2 * HALF / 2**30},
        {"kv_transfer_config": connector(cpu_bytes_to_use=2 * HALF)},
        {"load_config__safetensors_load_strategy": "eager"},
    ],
)
def test_host_memory_that_is_taken_later_is_left_free(folder, options):
    with mock.patch.object(host_memory, "available_bytes", return_value=3 * HALF):
        assert Server(folder, HALF, share=lambda nbytes, _: nbytes).caches
        assert not Server(folder, HALF, share=lambda nbytes, _: nbytes, **options).caches


def without(attribute):
    def make(nbytes):
        setattr(offloader := offloading.UVAOffloader(nbytes), attribute, False)
        return offloader

    return {"offloader": make}


def naming(*names):
    return {"offloader": partial(offloading.UVAOffloader, cpu_offload_params=set(names))}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (without("pin_memory"), "pinned memory is turned off"),
        (naming("experts", "o_proj"), "--cpu-offload-params"),
        (without("uva_offloading"), "UVA or pinned memory"),
        ({"model_share_config": SimpleNamespace()}, "other processes share"),
        ({"parallel_config__enable_dbo": True}, "micro-batches overlap"),
        ({"parallel_config__enable_elastic_ep": True}, "--enable-elastic-ep"),
        ({"weight_transfer_config": SimpleNamespace(backend="sparse_nccl")}, "sparse updates"),
        ({"properties": {"is_integrated": True}}, "shares the host's memory"),
        ({"properties": {"gcnArchName": "gfx1151"}}, "shares the host's memory"),
        ({"kv_transfer_config": connector()}, "a KV connector"),
    ],
)
def test_what_cannot_work_is_left_to_vllm(folder, log, options, reason):
    server = Server(folder, HALF, **options)
    (line,) = (line for line in log() if "cache" in line)
    assert "leaves offloading to vLLM" in line
    assert reason in line
    assert not server.caches
    before = Server(folder, HALF, **options | AS_BEFORE)
    assert server.on_host == before.on_host
    assert server.memory.used == before.memory.used
    assert server.offloader.cpu_offload_bytes >= HALF


def test_load_balancing_is_left_to_vllm():
    with offloading_on_the_cpu(1), job(parallel_config__enable_eplb=True) as config:
        obstacle = offload_compat.Budget(config).obstacle(config, torch.device("cpu"))
    assert "--enable-eplb" in obstacle


def test_a_runner_that_ignores_the_option_still_has_a_cache(folder, resident, log):
    server = Server(folder, HALF, offloader=lambda _: offloading.NoopOffloader())
    assert_frees(server, resident, HALF, within=LAYER_BYTES // 3)
    assert sum("VLLM_USE_V2_MODEL_RUNNER=0" in line for line in log()) == 1
    server.assert_as(resident)
    with server.running():
        draft = offload_compat.Budget(copy.copy(server.model.vllm_config))
    assert (draft.is_first, draft.left) == (False, 0)


def test_experts_may_be_named(folder, resident):
    Server(folder, HALF, **naming("experts")).assert_as(resident)


def test_the_old_behaviour(folder, resident, log):
    server = Server(folder, HALF, **AS_BEFORE)
    assert "model.layers.0.self_attn.qkv_proj.weight" in server.on_host
    assert not any("cache" in line for line in log())
    server.assert_as(resident, caches=0)


def test_a_checkpoint_that_is_taken_without_the_flag_has_a_cache_too(folder, resident):
    server = Server(folder, HALF, quantization=None)
    assert not server.model.vllm_config.quant_config.is_asked_for
    server.assert_as(resident)
    Server(folder, HALF, quantization=None, **AS_BEFORE).assert_as(resident, caches=0)


def test_experts_that_keep_a_hip_kernel_are_offloaded_as_by_vllm_alone(tmp_path):
    groups = group(symmetric=True, targets=["re:.*experts.*"]), group(targets=["nothing"])
    folder = Checkpoint(symmetric=True, config=of_groups(*groups)).save(tmp_path)
    with mock.patch.object(compat, "is_hip", return_value=True):
        taken, alone = (
            Server(folder, 2 * HALF, quantization=each, dtype="float16")
            for each in (None, "compressed-tensors")
        )
    assert not taken.model.vllm_config.quant_config.is_asked_for
    assert taken.on_host == alone.on_host != []
    assert taken.memory.used == alone.memory.used


def test_a_pipeline_stage_without_layers_is_not_waited_for(folder, log, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "4,0")
    stages = {"parallel_config__pipeline_parallel_size": 2, "ranks": (0, 2), "across": ["_PP"]}
    with mock.patch.object(offload_compat, "from_every_rank") as meeting:
        server = Server(folder, HALF, **stages)
    assert server.on_host
    assert not meeting.called
    assert sum("stage has no layers" in line for line in log()) == 1


def test_a_cache_that_fails_the_check_gives_way(folder, resident, log):
    def check(experts, **_):
        if experts.frames is not None:
            raise KernelCheckError("no kernel works")

    with mock.patch.object(method, "check_experts", check):
        server = Server(folder, HALF)
    assert sum("fail their check here (no kernel works)" in line for line in log()) == 1
    assert freed(server, resident) >= HALF
    server.assert_as(resident, caches=0)


def test_experts_that_are_handed_over_are_vllms_to_offload(folder, log):
    options = {"kernel_config__moe_backend": "triton", "dtype": "float16"}
    symmetric = Checkpoint(symmetric=True, config=of_groups(group(symmetric=True)))
    folder = symmetric.save(folder / "symmetric")
    server = Server(folder, 2 * HALF, **options)
    assert sum("its own kernels serve the experts" in line for line in log()) == 1
    assert server.on_host == Server(folder, 2 * HALF, **options | AS_BEFORE).on_host != []


def test_dummy_weights_and_then_real_ones(folder, resident):
    server = Server(folder, HALF, load_format="dummy")
    assert server.caches
    assert server.outputs().isfinite().all()
    assert all(0 < each.w2_weight_scale.abs().max() < 2e-3 for each in server.model.layers)
    server.reload(Checkpoint().tensors)
    server.assert_as(resident)


def test_a_deleted_model_frees_its_pool_and_its_pinned_memory(folder):
    server = Server(folder, HALF)
    server.reload(Checkpoint(1).tensors)
    layer, config = server.model.layers[0], server.model.vllm_config
    pinned = host.host_of(layer).behind(layer.w2_weight_packed).untyped_storage()
    held = [weakref.ref(each) for each in (pinned, *server.caches)]
    config.compilation_config.static_forward_context.clear()  # as vLLM's runner does
    del server, layer, pinned
    gc.collect()  # the model
    gc.collect()  # the layers that vLLM's record of the reload had kept
    assert [each() is None for each in held] == [True, True]


@pytest.mark.parametrize(
    ("offload", "options"),
    [(0, {}), (LAYER_BYTES, {}), (LAYER_BYTES, AS_BEFORE), (0, {"load_format": "dummy"})],
)
def test_weights_that_cannot_fit_name_a_value_that_starts(tmp_path, offload, options):
    small = {"num_attention_heads": 1, "num_key_value_heads": 1}
    folder = Checkpoint(count=32, layers=5, config=small).save(tmp_path)
    options = options | {"dtype": "float16", "cache_config__enable_extensible_kv_cache": False}
    size = used_by(Server(folder, **options))
    everything = {"cache_config__gpu_memory_utilization": 1.0, "spills": "load_format" in options}
    reading = mock.patch("vllm_asym_moe.plugin.stream.WeightStream.__call__")
    with reading as read, pytest.raises(AsymMoEError, match="--cpu-offload-gb") as error:
        Server(folder, offload, card=size * 3 // 4, **options | everything)
    assert not read.called
    value = float(re.search(r"--cpu-offload-gb (\S+)", str(error.value))[1])
    server = Server(folder, int(value * 2**30), card=size * 3 // 4, spills=True, **options)
    assert 0.35 < server.memory.used / (size * 3 // 4) < 0.51  # so small a card keeps half free


def test_the_value_to_pass_leaves_the_margin_of_a_kv_cache_that_grows(folder, resident):
    size, values = resident.memory.used, []
    for grows in (False, True):
        options = {"cache_config__enable_extensible_kv_cache": grows, "spills": True}
        margin = mock.patch.object(card_memory, "free_margin", return_value=size // 4)
        with margin, pytest.raises(AsymMoEError, match="--cpu-offload-gb") as error:
            Server(folder, card=size * 3 // 4, **options)
        values += re.findall(r"--cpu-offload-gb (\S+)", str(error.value))
    assert float(values[0]) < float(values[1])


@pytest.mark.parametrize(
    ("share", "options", "starts"),
    [
        (0.91, {}, True),
        (0.97, {}, False),
        (0.97, {"cache_config__gpu_memory_utilization": 0.98}, True),
        (0.97, {"cache_config__kv_cache_memory_bytes": 1}, True),
        (0.97, {"quantization": None}, False),
        (1.5, {"properties": {"is_integrated": True}}, True),
    ],
)
def test_only_what_vllm_could_not_start_is_refused(folder, resident, share, options, starts):
    start = partial(Server, folder, card=int(resident.memory.used / share), spills=True, **options)
    if starts:
        server = start()
        assert server.outputs().equal(resident.outputs())
        server.reload(Checkpoint(1).tensors)  # its last layers got their memory late
        resident.reload(Checkpoint(1).tensors)
        assert server.outputs().equal(resident.outputs())
    else:
        with pytest.raises(AsymMoEError, match="the weights would take"):
            start()
