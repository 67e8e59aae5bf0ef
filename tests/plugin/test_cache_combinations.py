"""The cache of experts beside the other features, against the resident model bit for bit."""

import gc
import random
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from vllm.v1.worker.worker_base import WorkerBase

from tests.plugin.cached import (
    LAYER_BYTES,
    Checkpoint,
    Server,
    assert_in_use,
    of_groups,
    offloading_on_the_cpu,
    quick_collection,
)
from tests.plugin.checkpoints import group
from tests.plugin.floats import FloatWeight, modelopt_section, quark_section
from tests.plugin.int8 import int8, rounded
from tests.plugin.models import Model
from tests.plugin.ranks import assert_close, run_layer
from tests.plugin.writers import WRITERS
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.hit_rate import HitRate
from vllm_asym_moe.plugin.moe.host import caches_in, host_of

POISON = 0x7F  # far outside any table, and a huge or no number in every float
release = pytest.mark.release

EARLY, LATE = r"re:.*layers\.[0-2]\..*experts\..*", r"re:.*layers\.[3-5]\..*experts\..*"
GPTQ = WRITERS["GPTQ v2"]


def floats(library, element, config):
    weight = partial(FloatWeight, library=library, element=element)
    return dict(weight=weight, config={"quantization_config": config})


# Checkpoint's keywords, and the number of caches on one rank.
SCHEMES = {
    "int4": ({}, 1),
    "symmetric": (dict(symmetric=True, config=of_groups(group(symmetric=True))), 1),
    "3 bits": (dict(bits=3, config=of_groups(group(3))), 1),
    "wide scales": (dict(dtype=torch.float32), 1),
    "split groups": (dict(size=128, config=of_groups(group(size=128))), 1),
    "mixed": (
        dict(
            form_of=lambda layer: {"bits": 4 if layer < 3 else 8},
            config=of_groups(group(4, targets=[EARLY]), group(8, targets=[LATE])),
        ),
        2,
    ),
    "reordered": (
        dict(order=1, writer=GPTQ, config={"quantization_config": GPTQ.section(reordered=True)}),
        1,
    ),
    "nvfp4": (floats("modelopt", "nvfp4", modelopt_section()), 1),
    "mxfp4": (floats("quark", "mxfp4", quark_section()), 1),
}
TWO = {"parallel_config__tensor_parallel_size": 2, "ranks": (1, 2)}
SPLITS = {
    "one rank": {},
    "tensor": TWO,
    # Its layers are whole, and repacked, before the other rank's experts have passed.
    "expert": TWO | {"parallel_config__enable_expert_parallel": True, "ranks": (0, 2)},
    "pipeline": {"parallel_config__pipeline_parallel_size": 2, "ranks": (1, 2), "across": ["_PP"]},
}


@pytest.fixture(autouse=True)
def _collection():
    with quick_collection():
        yield


def of_layers(tensors, layers):
    return {n: t for n, t in tensors.items() if any(f".{i}.mlp.experts." in n for i in layers)}


class Pair:
    """A cached rank and a resident one, to which the same things happen."""

    def __init__(self, folder, scheme="int4", split="one rank", **options):
        form, self.caches = SCHEMES[scheme]
        self.caches = 1 if split == "pipeline" else self.caches
        self.checkpoint = partial(Checkpoint, layers=6, count=6, **form)
        self.checkpoint().save(folder)
        options |= SPLITS[split]
        self.resident = Server(folder, **options)
        held = sum(p.nbytes for each in self.resident.model.layers for p in each.parameters())
        self.cached = Server(folder, held * 2 // 5, **options)
        self.addresses = self._addresses()

    def check(self):
        self.cached.assert_as(self.resident, self.caches)
        assert self._addresses() == self.addresses  # graphs stay valid
        assert self.cached.memory.stores_to_host == 0

    def reload(self, seed):
        before = self.resident.outputs()
        self._both(self.checkpoint(seed).tensors)
        assert not self.resident.outputs().equal(before)

    def reload_in_part(self, seed):
        self._both(of_layers(self.checkpoint(seed).tensors, [0, 4]))

    def fail_and_repair(self, seed):
        tensors = self.checkpoint(seed + 50).tensors
        scales = {
            n: t for n, t in of_layers(tensors, [5]).items() if n.endswith(("scale", "scales"))
        }
        last = {
            n: torch.full_like(t.view(torch.uint8), 0xFF).view(t.dtype)
            for n, t in scales.items()
            if t.ndim
        }
        for server in (self.resident, self.cached):
            with pytest.raises(AsymMoEError):
                server.reload(tensors | last)
        self._both(self.checkpoint(seed).tensors)

    def sleep_and_reload(self, seed):
        """At level 2 on vLLM 0.27, which keeps only buffers. A layer in host memory needs none."""
        kept = {each.data_ptr() for each in self.cached.model.module.buffers()}
        for cache in self.cached.caches:
            pool = (t for m in (cache.pool.gate_up, cache.pool.down) for _, t in m.tensors())
            for tensor in (*pool, *cache.directory):
                if tensor.data_ptr() not in kept:
                    tensor.view(torch.uint8).fill_(POISON)
            assert cache.directory.frames.max() < cache.capacity
        tensors = self.checkpoint(seed).tensors
        self._both({name: tensor for name, tensor in tensors.items() if "experts" not in name})

    def reload_in_kernel_format(self, seed):
        self.resident.reload(self.checkpoint(seed).tensors)
        before = self.cached.memory.stores_to_host
        with self.cached.running(), torch.no_grad():
            for name, tensor in self.resident.model.module.named_parameters():
                self.cached.model.module.get_parameter(name).copy_(tensor)  # as vLLM does
        self.cached.memory.stores_to_host = before

    def _both(self, tensors):
        for server in (self.resident, self.cached):
            server.reload(tensors)

    def _addresses(self):
        caches = self.cached.caches
        tensors = [t for cache in caches for t in (cache.pool.down.codes, *cache.directory)]
        return [each.data_ptr() for each in (*tensors, *self.cached.model.module.parameters())]


EVENTS = [
    Pair.reload,
    Pair.reload_in_part,
    Pair.fail_and_repair,
    Pair.sleep_and_reload,
    Pair.reload_in_kernel_format,
]


@pytest.fixture
def _layerwise(monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")  # as vLLM chooses with an offloader


@pytest.mark.usefixtures("_layerwise")
@pytest.mark.parametrize(
    ("scheme", "split"),
    [
        ("mixed", "expert"),
        ("nvfp4", "tensor"),
        pytest.param("reordered", "tensor", marks=release),
        *(pytest.param(scheme, "one rank", marks=release) for scheme in SCHEMES),
        *(pytest.param("split groups", each, marks=release) for each in list(SPLITS)[1:]),
    ],
)
def test_no_update_leaves_old_weights_in_the_pool(tmp_path, scheme, split):
    pair = Pair(tmp_path, scheme, split)
    pair.check()
    for seed, event in enumerate(EVENTS, 1):
        event(pair, seed)
        pair.check()


@pytest.mark.usefixtures("_layerwise")
@pytest.mark.parametrize("seed", range(24))
@release
def test_drawn_combinations(tmp_path, seed):
    draw = random.Random(seed)
    scheme, split = draw.choice(list(SCHEMES)), draw.choice(list(SPLITS))
    rounds = seed == 0 or draw.random() < 0.5
    options = (int8() if rounds else {}) | {"dtype": draw.choice(["float16", "bfloat16"])}
    pair = Pair(tmp_path, scheme, split, **options)
    assert bool(rounded(pair.cached.model)) == rounds
    pair.check()
    for step in range(1, 3):
        draw.choice(EVENTS)(pair, step)
        pair.check()


def test_an_update_in_several_calls_with_requests_between(tmp_path, monkeypatch):
    """The pool has filled again since the update began."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    pair, tensors = Pair(tmp_path), Checkpoint(1, layers=6, count=6).tensors
    pair.resident.reload(tensors)
    model, last = pair.cached.model, of_layers(tensors, [5])
    with pair.cached.running(), model.updating():
        model.module.load_weights((n, t) for n, t in tensors.items() if n not in last)
        (cache,) = pair.cached.caches
        cache.fetch(5, torch.arange(6).to(cache.pool.device), None, on_triton=False)
        model.module.load_weights(last.items())
    assert cache.directory.frames.max() == -1
    pair.check()


@pytest.mark.interpreter
def test_a_graph_replays_across_a_reload(tmp_path, monkeypatch):
    from tests.plugin.adapters import stand_in_for_a_gpu
    from tests.plugin.graphs import Graph

    stand_in_for_a_gpu(partial(monkeypatch.setattr, raising=False))
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    checkpoint = Checkpoint(layers=2)
    with offloading_on_the_cpu(LAYER_BYTES * 3 // 4):
        model = Model(checkpoint.save(tmp_path), "asym_moe", dtype="float16")
    captured = checkpoint.layers[0].inputs(1, dtype=torch.float16)
    calls = (partial(run_layer, layer, model.vllm_config, *captured) for layer in model.layers)
    graphs = [Graph(call, on_host=()) for call in calls]
    for reloads in (False, True, False, False):
        if reloads:
            model.reload((checkpoint := Checkpoint(1, layers=2)).tensors)
        for graph, experts in zip(graphs, checkpoint.layers, strict=True):
            for old, new in zip(captured, experts.inputs(1), strict=True):
                old.copy_(new)
            assert_close(graph.replay(), experts.answer(*captured))
    (cache,) = caches_in(model.module)
    assert_in_use(cache)
    assert sum(cache.recent_counts) == 2 * 5  # as of the first layer's last replay


def lines(log):
    return [line for line in log() if "hit rate" in line]


def test_the_hit_rate_is_of_the_reads_since_the_last_line(tmp_path, log):
    server = Server(Checkpoint().save(tmp_path), 2 * LAYER_BYTES)
    (cache,), rate = server.caches, HitRate(server.caches, None)

    def read(*experts):
        cache.fetch(0, torch.tensor(experts), None, on_triton=False)

    read(0, 1, 2, 3)  # the warm-up
    rate.start()
    for calls in ([], [(0, 1), (1, 2)], [], [(0, 1, 2)]):
        for experts in calls:
            read(*experts)
        rate.report()
    host_of(server.model.layers[0]).forget()
    read(3)
    rate.report()
    assert [line.removeprefix("asym_moe expert cache hit rate: ") for line in lines(log)] == [
        "25.0% of 4 reads; 0.1 MiB copied to the GPU",
        "100.0% of 3 reads; 0.0 MiB copied to the GPU",
        "0.0% of 1 reads; 0.0 MiB copied to the GPU",
    ]


class Worker(WorkerBase):
    def __init__(self):
        pass

    def get_model(self):
        pass

    def load_model(self, folder):
        """Inside a method of vLLM's, as a real worker does."""
        self.server = self.apply_model(lambda _: Server(folder, 2 * LAYER_BYTES))

    def compile_or_warm_up_model(self):
        return self.server.outputs()


def threads():
    return [each for each in threading.enumerate() if "asym_moe" in each.name]


def test_the_thread_begins_after_the_warm_up_and_ends_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "0.01")
    (worker := Worker()).load_model(Checkpoint().save(tmp_path))
    assert threads() == []
    assert worker.compile_or_warm_up_model().any()
    assert worker.server.caches[0].recent_counts == (0, 0)
    (thread,), spoke = threads(), threading.Event()
    with mock.patch.object(logger, "info", side_effect=lambda *_: spoke.set()):
        worker.server.outputs()
        assert spoke.wait(60)
    del worker
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_disable_log_stats_starts_no_thread(tmp_path):
    arguments = mock.Mock(disable_log_stats=True, quantization="asym_moe")
    with mock.patch.object(compat, "engine_arguments", return_value=arguments):
        (worker := Worker()).load_model(Checkpoint().save(tmp_path))
    worker.compile_or_warm_up_model()
    assert worker.server.caches
    assert threads() == []
