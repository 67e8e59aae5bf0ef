"""Layers behind a cache, and seeded calls whose results must equal those of resident layers."""

from dataclasses import replace

import torch

from tests.kernels.layer import make_hard
from tests.kernels.lora import LoraLayer
from vllm_asym_moe import ExpertCache
from vllm_asym_moe.core.layout import PackedMatrix


def on_host(experts):
    gate_up, down = (
        PackedMatrix(matrix.layout, **{name: each.cpu() for name, each in matrix.tensors()})
        for matrix in (experts.gate_up, experts.down)
    )
    order = None if experts.order is None else experts.order.cpu()
    return replace(experts, gate_up=gate_up, down=down, order=order)


def poison(cache, frames=slice(None)):
    """NaN in every scale and bias."""
    for matrix in (cache.pool.gate_up, cache.pool.down):
        for _, tensor in matrix.tensors():
            tensor.view(torch.uint8)[frames] = 0xFF


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def assert_consistent(directory):
    """Each frame has one owner, who knows it."""
    frames, owners = directory.frames.flatten(), directory.owners
    (held,), (taken,) = (frames >= 0).nonzero(as_tuple=True), (owners >= 0).nonzero(as_tuple=True)
    assert owners[frames[held]].tolist() == held.tolist()
    assert frames[owners[taken]].tolist() == taken.tolist()


class Model:
    """Layer i has `counts[i]` experts, and gathers its inputs in `orders[i]` orders."""

    def __init__(self, shape, counts, capacity, device="cpu", orders=None, bias=False):
        orders = orders or [0] * len(counts)
        self.layers = [
            LoraLayer(replace(shape, experts=count), device, bias=bias, orders=order, seed=seed)
            for seed, (count, order) in enumerate(zip(counts, orders, strict=True))
        ]
        self.cache = ExpertCache((on_host(each.experts) for each in self.layers), capacity, device)
        poison(self.cache)

    def check(self, run, index, tokens, with_map=False, lora=False):
        """`run` is like `fused_moe`, but takes the experts first."""
        layer, cache = self.layers[index], self.cache
        x, weights, ids = layer.inputs(tokens)
        if tokens > 2:
            make_hard(x, weights, ids, outliers=False)
        given, options = ids, {"activation": layer.shape.activation}
        if with_map:  # the experts in reverse, after two of another rank
            count, given = layer.shape.experts, torch.where(ids < 0, 1, ids + 2)
            options["expert_map"] = ids.new_tensor([-1, -1, *reversed(range(count))])
            ids = torch.where(ids < 0, -1, count - 1 - ids)
        if lora:
            options["adapter"] = layer.adapter(x, weights, ids)
        used = ids[ids >= 0].unique()
        absent = int((cache[index].frames[used] < 0).sum())
        counts = cache.hits + len(used) - absent, cache.misses + absent

        y = run(cache[index], x, weights, given, **options)
        assert_same_bits(y, run(layer.experts, x, weights, given, **options))
        assert y.isfinite().all()
        assert (cache.hits, cache.misses) == counts
        assert (cache[index].frames[used] >= 0).all()
        assert_consistent(cache.directory)
