"""The parts of `bench` that need a GPU: graph timing, vLLM's compiled steps, and Marlin."""

import pytest
import torch

from tests.gpu import NEEDS_GPU, on_gpu
from tests.gpu.running import QWEN3
from vllm_asym_moe.diagnostics.baselines import find_baselines
from vllm_asym_moe.diagnostics.timing import copy_bandwidth
from vllm_asym_moe.diagnostics.workload import Workload, shards

pytestmark = NEEDS_GPU


@pytest.fixture
def workload():
    return Workload(shards(QWEN3, tp=1)[0])


def test_each_baseline_is_right(workload, request):
    baselines, notes = find_baselines(workload, request.config.getoption("--vllm-folder"))
    if not baselines:
        pytest.skip(notes[0])
    batches = [workload.batch(tokens, skew=0.0) for tokens in on_gpu((1, 16, 512), (2,))]
    for baseline in baselines:
        seconds = list(baseline.measure(workload, batches))  # raises if a result is wrong
        assert len(seconds) == len(batches)
        assert min(seconds) > 0


@pytest.mark.gpu
def test_timed_weights_come_from_memory_and_not_from_a_cache(workload):
    batch = workload.batch(1, skew=0.0)
    read = workload.experts.nbytes * batch.experts_read / QWEN3.experts
    # Reading alone is up to a fifth faster than copying.
    assert read / workload.our_seconds(batch, None) < 1.3 * copy_bandwidth(torch.device("cuda"))
