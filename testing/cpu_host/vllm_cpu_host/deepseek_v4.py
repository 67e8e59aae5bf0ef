"""The operators of vLLM's DeepSeek-V4 for CPUs, but for the indexer, which short prompts skip."""

import torch
import torch.nn.functional as F

# A cache row is too narrow for a key that is not in FP8. So it holds the key's place in this list.
KEYS = []
ROW_BYTES = 584


def _rows(cache, block_size, slots):
    """The index of the first four bytes of each slot's row."""
    return (slots // block_size)[:, None], (slots % block_size * ROW_BYTES)[:, None] + torch.arange(
        4
    )


def _store(keys, cache, block_size, slots):
    keys, slots = keys[: len(slots)][slots >= 0], slots[slots >= 0]
    places = torch.arange(len(KEYS), len(KEYS) + len(keys), dtype=torch.int32)
    KEYS.extend(keys)
    cache[_rows(cache, block_size, slots)] = places.view(torch.uint8).view(-1, 4)


def _read(cache, block_size, slots):
    places = cache[_rows(cache, block_size, slots[slots >= 0])].flatten().view(torch.int32)
    return [KEYS[place] for place in places.tolist()]


def _rotated(x, positions, cos_sin, sign=1):
    """The last channels of [tokens, heads, channels], in adjacent pairs."""
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    kept, pairs = x.float().split([x.shape[-1] - cos_sin.shape[1], cos_sin.shape[1]], -1)
    turned = torch.complex(pairs[..., ::2], pairs[..., 1::2]) * torch.complex(cos, sign * sin)
    return torch.cat([kept, torch.view_as_real(turned).flatten(-2)], -1)


def _normed(x, eps):
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps)


def fused_qnorm_rope_kv_insert_cpu(q, kv, positions, cache, slots, cos_sin, _heads, eps, block):
    _store(_rotated(kv[:, None], positions, cos_sin)[:, 0], cache, block, slots)
    return _rotated(_normed(q, eps), positions, cos_sin).to(q.dtype)


def save_partial_states_cpu(kv, score, position_bias, positions, states, slots):
    rows = torch.cat([kv, score + position_bias[positions % len(position_bias)]], 1)
    rows, slots = rows[: len(slots)][slots >= 0], slots[slots >= 0]
    states[slots // states.shape[1], slots % states.shape[1]] = rows


def compress_norm_rope_store_cpu(
    states, windows, positions, slots, norm, eps, cos_sin, cache, block, ratio
):
    """Each `ratio` tokens make a key. Where windows overlap, a token has two sets of channels."""
    ends = ((positions[: len(slots)] + 1) % ratio == 0) & (slots >= 0)
    windows, starts = windows[: len(slots)][ends], positions[: len(slots)][ends] + 1 - ratio
    held = states[windows // states.shape[1], windows % states.shape[1]]
    values, scores = (
        torch.cat([part[:, :-ratio, : len(norm)], part[:, -ratio:, -len(norm) :]], 1)
        for part in held.where(windows[..., None] >= 0, 0).chunk(2, -1)
    )
    shares = scores.where(windows[..., None] >= 0, -torch.inf).softmax(1)
    keys = _normed((shares * values).sum(1, keepdim=True), eps) * norm
    _store(_rotated(keys, starts, cos_sin)[:, 0], cache, block, slots[ends])


def compress_norm_rope_store_indexer_cpu(*_):
    """Only the indexer reads these keys, and the host has none."""


def fused_indexer_q_rope_quant_cpu(*_):
    raise NotImplementedError("The CPU host has no indexer: keep within index_topk keys.")


def flash_mla_with_kvcache_cpu(
    output, q, near, near_slots, near_block, far, far_slots, far_block, sinks, scale
):
    """One head of keys, which are the values too."""
    for token, query in enumerate(q.float()):
        keys = _read(near, near_block, near_slots[token]) + _read(far, far_block, far_slots[token])
        keys = torch.stack(keys)
        scores = torch.cat([query @ keys.T * scale, sinks[: len(query), None]], 1)
        output[token] = scores.softmax(1)[:, :-1] @ keys


def inverse_gptj_rope_o_proj_cpu(x, positions, cos_sin, _rotated_channels):
    return _rotated(x, positions, cos_sin, sign=-1)


def convert_weight_packed(weight):
    return weight


def bmm_cpu(output, x, weight, _is_packed, _scale):
    output.copy_(x.float() @ weight.float().mT)


def _mixes(streams, weight, eps):
    return _normed(streams.flatten(1), eps) @ weight.T


def hc_pre_fused_cpu(streams, weight, scale, base, count, iterations, norm_eps, eps):
    """Hyper-connections: the layer's input, and how its output and the streams are then mixed."""
    sizes = [count, count, count**2]
    logits = _mixes(streams, weight, norm_eps) * scale.repeat_interleave(torch.tensor(sizes)) + base
    before, after, among = logits.split(sizes, 1)
    among = among.unflatten(1, (count, count)).softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (iterations - 1):  # Sinkhorn's normalization
        among = among / (among.sum(axis, keepdim=True) + eps)
    x = ((before.sigmoid() + eps)[..., None] * streams).sum(1)
    return x.to(streams.dtype), 2 * after.sigmoid(), among


def hc_post_fused_cpu(x, streams, after, among):
    return (among.mT @ streams.float() + after[..., None] * x[:, None]).to(streams.dtype)


def hc_head_fused_cpu(streams, weight, scale, base, eps, norm_eps):
    shares = (_mixes(streams, weight, norm_eps) * scale + base).sigmoid() + eps
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def hash_topk_cpu(logits, ids, _top_k, _scoring, _shared, _experts, factor):
    weights = F.softplus(logits.float()).sqrt().gather(1, ids.long())
    return factor * weights / weights.sum(1, keepdim=True), ids.int()


def biased_topk_cpu(_x, logits, bias, top_k, _renormalize, scoring, shared, factor, _on_output):
    ids = (F.softplus(logits.float()).sqrt() + bias).topk(top_k).indices
    return hash_topk_cpu(logits, ids, top_k, scoring, shared, len(bias), factor)


OPERATORS = (
    fused_qnorm_rope_kv_insert_cpu,
    save_partial_states_cpu,
    compress_norm_rope_store_cpu,
    compress_norm_rope_store_indexer_cpu,
    fused_indexer_q_rope_quant_cpu,
    flash_mla_with_kvcache_cpu,
    inverse_gptj_rope_o_proj_cpu,
    convert_weight_packed,
    bmm_cpu,
    hc_pre_fused_cpu,
    hc_post_fused_cpu,
    hc_head_fused_cpu,
    hash_topk_cpu,
    biased_topk_cpu,
)
