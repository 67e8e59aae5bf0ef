"""The parts of `bench` that need a GPU: graph timing, and vLLM's compiled kernels."""

import time

import pytest
import torch

pytest.importorskip("compressed_tensors")

from tests.kernels.qwen3 import QWEN3
from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.tools.bench.baselines import STOCK, installed_vllm
from vllm_asym_moe.tools.bench.dense_cases import DENSE_PRESETS, Model, dense_shards
from vllm_asym_moe.tools.bench.timing import seconds_per_call
from vllm_asym_moe.tools.bench.workload import shards, workload_of

pytestmark = pytest.mark.gpu


def assert_stock_is_right(supplier, shard):
    workload = workload_of(shard)
    offer = supplier.offer(workload)
    if not offer.baselines or offer.baselines[0].name != STOCK:
        pytest.skip(offer.refused.get(STOCK) or supplier.notes[0])
    with offer.baselines[0].copies() as copies:
        for tokens in (1, 16, 512):
            batch = workload.batch(tokens, skew=0.0)
            assert batch.error(copies[-1]) < TOLERANCE[batch.x.dtype]
            assert batch.seconds(copies) > 0


@pytest.mark.parametrize("layer", ["experts", "expert-parallel", "dense"])
def test_vllms_own_layer(layer):
    shard = {
        "experts": shards(QWEN3, tp=1),
        "expert-parallel": shards(QWEN3, tp=2, expert_parallel=True),
        "dense": dense_shards(Model(QWEN3, DENSE_PRESETS["qwen3-30b-a3b"]), tp=1)[0],
    }[layer][0]
    with installed_vllm(None, max_tokens=512) as supplier:
        assert_stock_is_right(supplier, shard)


def test_graph_timing_agrees_with_the_clock():
    large = torch.ones(2**27, device="cuda")
    by_graph = seconds_per_call([large.neg_] * 3)
    start = time.perf_counter()
    for _ in range(200):
        large.neg_()
    torch.cuda.synchronize()
    assert by_graph == pytest.approx((time.perf_counter() - start) / 200, rel=0.5)
