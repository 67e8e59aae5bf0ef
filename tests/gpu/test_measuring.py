"""The parts of `bench` that need a GPU: graph timing, vLLM's compiled steps, and Marlin."""

import time

import pytest
import torch

from benchmarks.vllm_source import read_vllm
from tests.gpu import NEEDS_GPU, on_gpu
from tests.gpu.running import QWEN3
from vllm_asym_moe.tools.bench.baselines import find_baselines
from vllm_asym_moe.tools.bench.timing import seconds_per_call
from vllm_asym_moe.tools.bench.vllm_package import import_vllm
from vllm_asym_moe.tools.bench.workload import Workload, shards

pytestmark = NEEDS_GPU


def test_each_baseline_is_right(request):
    workload = Workload(shards(QWEN3, tp=1)[0])
    folder = request.config.getoption("--vllm-folder")
    load = read_vllm if folder else on_gpu(import_vllm, read_vllm)
    baselines, notes = find_baselines(workload, folder, load)
    if not baselines:
        pytest.skip(notes[0])
    batches = [workload.batch(tokens, skew=0.0) for tokens in on_gpu((1, 16, 512), (2,))]
    for baseline in baselines:
        seconds = list(baseline.measure(workload, batches))  # raises if a result is wrong
        assert len(seconds) == len(batches)
        assert min(seconds) > 0


@pytest.mark.gpu
def test_graph_timing_agrees_with_the_clock():
    large = torch.ones(2**27, device="cuda")
    by_graph = seconds_per_call([large.neg_] * 3)
    start = time.perf_counter()
    for _ in range(200):
        large.neg_()
    torch.cuda.synchronize()
    assert by_graph == pytest.approx((time.perf_counter() - start) / 200, rel=0.5)
