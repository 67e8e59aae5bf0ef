"""Sizes at which 32-bit offsets, 16-bit grids or unbounded scratch memory would fail."""

from dataclasses import replace

import pytest
import torch

from testing.oracle import assert_right
from tests.kernels.cards import GPU, each_kernel
from tests.kernels.layer import Layer, among_empty_experts
from tests.kernels.qwen3 import QWEN3
from vllm_asym_moe.core.pipeline import chunks

pytestmark = pytest.mark.gpu


def require_free_memory(needed):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < needed:
        pytest.skip(f"needs {needed / 2**30:.0f} GiB of free GPU memory")


@each_kernel
@pytest.mark.parametrize("words", [2**29, 2**31])
def test_weights_past_2_gib_and_past_2_to_the_31_words(words, kernel):
    layer = Layer(replace(QWEN3, experts=QWEN3.top_k), "cuda")
    x, weights, ids = layer.inputs(19)
    expected = layer.exact(x, weights, ids)
    before = words // layer.experts.down.codes[0].numel() + 1  # the smaller of the two matrices
    require_free_memory(before * layer.experts.layout.nbytes() + 2**30)

    layer.experts = among_empty_experts(layer.experts, before, lambda t, n: t.new_zeros(n))
    assert_right(GPU.run(layer, kernel, x, weights, ids + before), expected)


def test_65536_tokens_in_bounded_memory():
    require_free_memory(8 * 2**30)
    layer = Layer(QWEN3, "cuda")
    x, weights, ids = layer.inputs(65_536)
    torch.cuda.reset_peak_memory_stats()
    y = GPU.run(layer, None, x, weights, ids)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch < 1.05 * chunks.MAX_SCRATCH_BYTES

    layer.assert_right(y, x, weights, ids)
