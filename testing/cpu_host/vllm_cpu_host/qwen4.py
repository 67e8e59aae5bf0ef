"""vLLM's Qwen4 models for ROCm, with their Triton kernels in the interpreter. It has none for CPUs."""

from unittest import mock

import torch
from triton.runtime.autotuner import Autotuner
from vllm.models.qwen4_exp.amd.model import Qwen4ExpForCausalLM, Qwen4ExpForConditionalGeneration
from vllm.models.qwen4_exp.amd.mtp import Qwen4ExpMTP
from vllm.models.qwen4_exp.amd.qsa import Qwen4ExpQSAAttention

__all__ = ["Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration", "Qwen4ExpMTP"]


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, *_):
    """Caches are [blocks, block size, kv heads, head size]."""
    tokens = (slots >= 0).nonzero().flatten()
    place = slots[tokens] // key_cache.shape[1], slots[tokens] % key_cache.shape[1]
    key_cache[place], value_cache[place] = key[tokens], value[tokens]


def top_k_per_row_decode(logits, _rows_per_request, lengths, indices, *_):
    indices.fill_(-1)
    for row, length in enumerate(lengths.tolist()):
        best = logits[row, :length].topk(min(length, indices.shape[1])).indices
        indices[row, : len(best)] = best


torch.ops._C_cache_ops.reshape_and_cache_flash = reshape_and_cache_flash
torch.ops._C.top_k_per_row_decode = top_k_per_row_decode
torch.cuda.is_current_stream_capturing = lambda: False
# Sparse attention asks for tensors on a GPU, and then only launches Triton's kernels.
Qwen4ExpQSAAttention.forward = mock.patch.object(torch.Tensor, "is_cuda", True)(
    Qwen4ExpQSAAttention.forward
)
Autotuner.prune_configs = lambda self, _: self.configs[:1]  # the interpreter can time nothing
Autotuner._bench = lambda *_, **__: [0.0]
