"""The memory that a call takes besides its result."""

import weakref
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from testing.absent_gpu import absent_gpu
from testing.machine_code.figures import compile_layer, gemms, meta_experts, meta_inputs
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.pipeline import chunks, experts, matrix
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Plan, Step
from vllm_asym_moe.tools.bench.cases import PRESETS, LayerShape


class PeakMemory(TorchDispatchMode):
    """Of the storages that are made inside the block."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not any(each.alias_info for each in function._schema.returns):
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(each.nbytes() for each in self.live))
        return result


class Unused:
    """Unlike a mock, it keeps no argument alive."""

    def add_gate_up(self, *_):
        pass

    add_down = __call__ = add_gate_up


@pytest.mark.parametrize(
    ("model", "orders", "adapter"),
    list(product(["qwen3-30b-a3b", "mixtral-8x7b", "gpt-oss"], [0, 1, 2], [None, Unused()])),
)
def test_a_large_batch_keeps_to_the_bound_and_uses_much_of_it(model, orders, adapter, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 2**28)
    shape = PRESETS[model]
    order = torch.empty(shape.experts, orders, shape.hidden, dtype=torch.int32, device="meta")
    layer = replace(meta_experts(shape), order=order if orders else None)
    x, weights, ids = meta_inputs(shape, 60_000)
    options = {"activation": shape.activation, "adapter": adapter, "out": torch.empty_like(x)}
    with (
        mock.patch.multiple(matrix, prepare=Unused(), grouped=Unused(), topk_sum=Unused()),
        mock.patch.object(experts, "grouped", Unused()),
        absent_gpu("gfx1201"),
        PeakMemory() as memory,
    ):
        fused_moe(x, layer, weights, ids, backend="triton", **options)
    assert 0.4 < memory.peak / chunks.MAX_SCRATCH_BYTES <= 1


@pytest.mark.parametrize("tokens", [64, 6400])
def test_split_k_keeps_to_the_bound(tokens):
    """With one expert of 1,024 here, few blocks are expected, but any slot may be this rank's."""
    expert_map = torch.empty(1024, dtype=torch.int32, device="meta")
    tiles = GroupedTiles(16, 1, 32)
    plan = Plan("amd", (Step(1, (tiles, replace(tiles, fill=16))),))
    shape = LayerShape(experts=1, top_k=8, hidden=4096, intermediate=4096)
    launches = gemms(compile_layer("gfx1201", shape, tokens, expert_map=expert_map, plan=plan))
    for down in launches[1::2]:
        assert (down.grid[1] > 1) == (tokens == 64)
        scratch = sum(down.arguments[name].nbytes for name in ("x_ptr", "out_ptr"))
        assert scratch <= chunks.MAX_SCRATCH_BYTES
