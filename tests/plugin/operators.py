"""The C++ operators around vLLM's Triton MoE kernels, written in torch."""

import torch
import torch.nn.functional as F

from testing.oracle import clamped_swiglu


def align_blocks(ids, _experts, block, slots, block_experts, padded_count, expert_map=None, *_):
    flat, start = ids.flatten() if expert_map is None else expert_map[ids.flatten()], 0
    slots.fill_(len(flat))
    block_experts.fill_(-1)
    for expert in flat[flat >= 0].unique().tolist():
        own = (flat == expert).nonzero()[:, 0]
        blocks = -(-len(own) // block)
        slots[start * block :][: len(own)] = own
        block_experts[start : start + blocks] = expert
        start += blocks
    padded_count.fill_(start * block)


def by_token(x, dtype):
    """Codes of 8 bits, and a scale for each token."""
    largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
    scale = x.abs().amax(-1, keepdim=True) / largest
    return (x / scale if dtype.is_floating_point else (x / scale).round()).to(dtype), scale


def gelu_tanh_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(F.gelu(gate, approximate="tanh") * up)


def silu_and_mul_with_clamp(out, x, *parameters):
    out.copy_(clamped_swiglu(*x.float().chunk(2, -1), *parameters))


def dynamic_per_token_scaled_fp8_quant(out, x, scale, _):
    for target, value in zip((out, scale), by_token(x.float(), out.dtype), strict=True):
        target.copy_(value)


def silu_mul_token_quant(x, *_):
    gate, up = x.float().chunk(2, -1)
    return by_token(F.silu(gate) * up, torch.float8_e4m3fn)


def install_operators(put=setattr):
    from vllm.model_executor.layers.fused_moe import utils
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    put(torch.ops._moe_C, "moe_align_block_size", align_blocks)
    put(torch.ops._moe_C, "moe_sum", lambda parts, out, *_: out.copy_(parts.float().sum(1)))
    put(torch.ops._C, "relu_squared", lambda out, x: out.copy_(x.relu() ** 2))
    for operator in (
        gelu_tanh_and_mul,
        silu_and_mul_with_clamp,
        dynamic_per_token_scaled_fp8_quant,
    ):
        put(torch.ops._C, operator.__name__, operator)
    # These two are Triton kernels, but the interpreter does not round to 8 bits as a GPU does.
    put(utils, "per_token_quant_int8", lambda x: by_token(x.float(), torch.int8))
    put(triton_moe, "silu_mul_token_quant", silu_mul_token_quant)
