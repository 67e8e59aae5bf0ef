"""vLLM has no Qwen4 for CPUs. This is ROCm's, with its Triton kernels in the interpreter."""

import sys
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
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


def causal_conv1d_update(
    x, states, weight, bias, activation, conv_state_indices, query_start_loc=None, **options
):
    """vLLM's for CPUs is C++, and forgets how many of a draft's tokens were accepted."""
    assert activation == "silu"
    starts = range(len(x) + 1) if query_start_loc is None else query_start_loc.tolist()
    accepted, output = options.get("num_accepted_tokens"), torch.empty_like(x)
    for row, slot in enumerate(conv_state_indices.tolist()):
        tokens, first = slice(*starts[row : row + 2]), 0 if accepted is None else accepted[row] - 1
        inputs = torch.cat([states[slot, :, first:][:, : weight.shape[1] - 1], x[tokens].T], 1)
        output[tokens] = F.silu(F.conv1d(inputs, weight[:, None], bias, groups=len(weight))).T
        states[slot, :, : inputs.shape[1] - 1] = inputs[:, 1:]
    return output


def logical_and(*operands):
    """The interpreter broadcasts the result of comparing two scalars in their own type."""
    return np.bitwise_and(*(each != 0 if each.dtype.kind == "f" else each for each in operands))


class LoopIndex(int):
    """Compiled, a loop's index is a tensor. The interpreter makes it a plain integer."""

    def to(self, _dtype):
        return int(self)


with mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(gcnArchName="gfx1201")):
    import vllm.platforms.rocm  # noqa: F401  It asks for the card as it is imported.

torch.ops._C_cache_ops.reshape_and_cache_flash = reshape_and_cache_flash
torch.ops._C.top_k_per_row_decode = top_k_per_row_decode
qwen_gdn_linear_attn.causal_conv1d_update = causal_conv1d_update
torch.cuda.is_current_stream_capturing = lambda: False
# Sparse attention asks for tensors on a GPU, and then only launches Triton's kernels.
Qwen4ExpQSAAttention.forward = mock.patch.object(torch.Tensor, "is_cuda", True)(
    Qwen4ExpQSAAttention.forward
)
InterpreterBuilder.create_and = lambda self, left, right: self.binary_op(left, right, logical_and)
Autotuner.prune_configs = lambda self, _: self.configs[:1]  # the interpreter can time nothing
Autotuner._bench = lambda *_, **__: [0.0]
for module in [each for name, each in sys.modules.items() if "flash_linear_attention" in name]:
    module.range = lambda *bounds: map(LoopIndex, range(*bounds))
    # It binds these on import, before the interpreter puts its own in their place.
    for name in vars(module).keys() & {"exp", "exp2", "log", "log2"}:
        setattr(module, name, lambda x, name=name: getattr(tl, name)(x))
