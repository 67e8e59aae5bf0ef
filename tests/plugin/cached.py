"""Whole models under --cpu-offload-gb on the pretended card, with a host of a chosen size."""

import gc
from contextlib import ExitStack, contextmanager
from itertools import product
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm.model_executor import offloader as offloading
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.offloader import uva

from tests.plugin.card import CARD, Card, Memory, card_services, is_mapped
from tests.plugin.checkpoints import Experts, section
from tests.plugin.models import Model, completed, config_of, save, under
from tests.plugin.ranks import process_groups, run_layer
from vllm_asym_moe.plugin import host_memory
from vllm_asym_moe.plugin.moe.host import caches_in

LAYERS, COUNT, HIDDEN = 4, 4, 128
# Three matrices of int4, with a 16-bit scale and a zero point for each 32. The layout adds gaps.
LAYER_BYTES = COUNT * 3 * 128 * (64 + 4 * 2 + 2)


class Checkpoint:
    """`form_of(layer)` gives more of Experts' keywords."""

    def __init__(
        self, seed=0, layers=LAYERS, form_of=lambda layer: {}, config=(), count=COUNT, **form
    ):
        storage = {"writer": form.pop("writer")} if "writer" in form else {}
        self.layers = [
            Experts(count, seed=100 * seed + layer, **form | form_of(layer))
            for layer in range(layers)
        ]
        self.config = dict(num_hidden_layers=layers, num_experts=count, num_local_experts=count)
        self.config |= dict(config)
        stored = {}
        for index, experts in enumerate(self.layers):
            stored |= under(f"model.layers.{index}.mlp.experts", experts.tensors(**storage))
        self.tensors = completed(config_of(**self.config), stored)

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        save_file(self.tensors, save(folder, **self.config) / "model.safetensors")
        return folder


def of_groups(*groups):
    ignore = ["lm_head", "re:.*(attn|gate$|router)"]
    return {"quantization_config": section(*groups, ignore=ignore)}


class Server:
    """One rank. `offload` is in bytes, `host` what it may pin, and `card` the card's size.

    With `spills`, the card never runs out: the scratch memory of tiny layers is out of proportion.
    """

    def __init__(self, folder, offload=0, host=2**40, card=2**36, ranks=(0, 1), **options):
        self.memory, self.ranks = Memory() if options.pop("spills", False) else Memory(card), ranks
        self._across = options.setdefault("across", ("_TP", "_EP"))
        self._card = {"total_memory": card} | options.pop("properties", {})
        share = options.pop("share", lambda *_: host)
        rotary_embedding._ROPE_DICT.clear()  # or only the first model would hold its table
        make = options.pop("offloader", offloading.UVAOffloader)
        options.setdefault("quantization", "asym_moe")
        options.setdefault("cache_config__gpu_memory_utilization", 0.92)
        options["offload_config__uva__cpu_offload_gb"] = offload / 2**30
        with self.running(), mock.patch.object(host_memory, "share_to_pin", share):
            self.offloader = make(offload) if offload else offloading.NoopOffloader()
            offloading.set_offloader(self.offloader)
            try:
                rank = dict(rank=ranks[0], size=ranks[1], load_config__device=CARD)
                self.model = Model(folder, **rank, **options)
            finally:
                offloading.set_offloader(offloading.NoopOffloader())

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            stack.enter_context(card_services(self.memory, **self._card))
            stack.enter_context(process_groups(*self.ranks, self._across))
            yield stack.enter_context(Card(self.memory))

    @property
    def caches(self):
        return caches_in(self.model.module)

    @property
    def on_host(self):
        return [name for name, each in self.model.module.named_parameters() if is_mapped(each)]

    def outputs(self, steps=4):
        """Of each layer of experts in turn, always on the same inputs."""
        draw, calls = torch.Generator().manual_seed(0), []
        for step, layer in product(range(steps), self.model.layers):
            tokens = 8 if step == 1 else 1
            x = torch.randn(tokens, HIDDEN, generator=draw).to(self.model.config.dtype)
            weights, ids = torch.rand(tokens, layer.global_num_experts, generator=draw).topk(2)
            calls.append((layer, x, weights, ids.int()))
        with self.running():
            config = self.model.vllm_config
            results = [run_layer(each, config, *(t.to(CARD) for t in x)) for each, *x in calls]
            return torch.cat(results).cpu()

    def reload(self, tensors):
        with self.running():
            self.model.reload(tensors)

    def assert_as(self, resident, caches=1):
        """Bit for bit, and through caches that were too small for their layers."""
        expected = resident.outputs()
        assert expected.any()
        assert self.outputs().equal(expected)
        assert len(self.caches) == caches
        for cache in self.caches:
            with self.running():
                assert_in_use(cache)


@contextmanager
def offloading_on_the_cpu(nbytes):
    """For the interpreter, which cannot run on the pretended card. The pool is still a copy."""
    with mock.patch.object(uva, "is_uva_available", return_value=True):
        offloading.set_offloader(offloading.UVAOffloader(nbytes))
    try:
        with mock.patch.object(host_memory, "share_to_pin", return_value=2**40):
            yield
    finally:
        offloading.set_offloader(offloading.NoopOffloader())


def assert_in_use(cache):
    assert cache.hits > 0
    assert cache.misses > cache.capacity
    assert cache.capacity < sum(layer.num_experts for layer in cache.layers)


@contextmanager
def quick_collection():
    """A full collection would scan all that is imported."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
