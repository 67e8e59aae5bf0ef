"""Paged causal attention. Caches are [blocks, kv heads, block size, head size]."""

import torch


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    block_size = key_cache.shape[2]
    tokens = (slots[: len(key)] >= 0).nonzero().flatten()  # padding has slot -1
    block, offset = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[block, :, offset] = key[tokens]
    value_cache[block, :, offset] = value[tokens]


def read_cache(cache, blocks, length):
    """One request's keys or values, as [kv heads, length, head size]."""
    used = blocks[: -(-length // cache.shape[2])].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[:, :length].float()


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
            read_cache(key_cache, block_table[request], length),
            read_cache(value_cache, block_table[request], length),
            attn_mask=visible,
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


OPERATORS = (cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache)
