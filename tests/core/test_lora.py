"""An adapter on the torch path and in Triton's interpreter, against merged weights in float64."""

from dataclasses import replace

import pytest

from tests.core.test_fused_moe import options, paths
from tests.kernels.layer import RAGGED, make_hard
from tests.kernels.lora import LoraLayer
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.pipeline import chunks
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Plan, Step

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SHAPE = replace(RAGGED["int4-g16-fp16"], hidden=72, top_k=2, activation="silu")


def assert_serves(layer, tokens=4, **keywords):
    x, weights, ids = make_hard(*layer.inputs(tokens), outliers=False)
    adapter = layer.adapter(x, weights, ids)
    y = fused_moe(x, layer.experts, weights, ids, adapter=adapter, **keywords)
    layer.assert_right(y, x, weights, ids)


@paths
@pytest.mark.parametrize("orders", [1, 2])
def test_reordered_inputs(path, orders):
    assert_serves(LoraLayer(SHAPE, orders=orders), **options(path))


@pytest.mark.interpreter
def test_chunks_with_tiles_that_would_split_k(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 1)
    plan = Plan("portable", (Step(1, (GroupedTiles(16, 4, 16), GroupedTiles(16, 4, 16, fill=4))),))
    assert_serves(LoraLayer(SHAPE), tokens=11, plan=plan)
