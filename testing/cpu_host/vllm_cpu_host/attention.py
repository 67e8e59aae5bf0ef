"""Paged causal attention. Caches are [blocks, kv heads, block size, head size]."""

import torch

FP8 = torch.float8_e4m3fn  # what a cache of bytes holds


def stored(values, cache, scale):
    if cache.itemsize > 1:
        return values
    largest = torch.finfo(FP8).max
    return (values.float() / scale).clamp(-largest, largest).to(FP8).view(cache.dtype)


def cpu_attn_reshape_and_cache(
    key, value, key_cache, value_cache, slots, _isa, k_scale=1, v_scale=1, *_
):
    block_size = key_cache.shape[2]
    tokens = (slots[: len(key)] >= 0).nonzero().flatten()  # padding has slot -1
    block, offset = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[block, :, offset] = stored(key[tokens], key_cache, k_scale)
    value_cache[block, :, offset] = stored(value[tokens], value_cache, v_scale)


def read_cache(cache, blocks, length, scale):
    """One request's keys or values, as [kv heads, length, head size]."""
    used = blocks[: -(-length // cache.shape[2])].long()
    held = cache[used].transpose(0, 1).flatten(1, 2)[:, :length]
    return held.float() if cache.itemsize > 1 else held.view(FP8).float() * scale


def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_starts,
    lengths,
    scale,
    causal,
    alibi_slopes,
    window,
    block_table,
    softcap,
    _scheduler_metadata,
    sinks,
    _dynamic_causal=None,
    k_scale=1,
    v_scale=1,
    *_,
):
    if not causal or alibi_slopes is not None or sinks is not None or softcap:
        raise NotImplementedError("The CPU host has only plain causal attention.")
    for request, length in enumerate(lengths.tolist()):
        start, end = query_starts[request : request + 2].tolist()
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1).float(),
            read_cache(key_cache, block_table[request], length, k_scale),
            read_cache(value_cache, block_table[request], length, v_scale),
            attn_mask=visible,
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


OPERATORS = (cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache)
