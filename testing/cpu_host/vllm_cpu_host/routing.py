"""Top-k routing, for the releases that have no PyTorch form of it, and LoRA's sort of slots."""


def topk_softmax(weights, ids, _token_expert_indices, logits, renormalize, bias=None, *_):
    if bias is not None:
        raise NotImplementedError("The CPU host has no softmax routing with a bias.")
    top = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def topk_sigmoid(weights, ids, _token_expert_indices, logits, renormalize, bias, factor=1.0, *_):
    """The bias only chooses the experts."""
    scores = logits.float().sigmoid()
    ids.copy_((scores if bias is None else scores + bias).topk(weights.shape[1]).indices)
    top = scores.gather(1, ids.long())
    weights.copy_(factor * (top / top.sum(-1, keepdim=True) if renormalize else top))


def moe_lora_align_block_size(
    ids, adapters, _experts, block, max_loras, _, __, slots, blocks, counts, enabled, active, local
):
    """For each adapter, its slots in blocks of one expert. A spare place holds `ids.numel()`."""
    adapters = adapters[: len(ids), None].expand_as(ids).flatten()
    ids = (ids if local is None else local[ids].where(ids >= 0, -1)).flatten()
    slots, blocks = slots.view(max_loras, -1), blocks.view(max_loras, -1)
    for adapter in (each for each in active.tolist() if each >= 0 and enabled[each]):
        slots[adapter], blocks[adapter], start = len(ids), -1, 0
        for expert in ids[(adapters == adapter) & (ids >= 0)].unique().tolist():
            own = ((adapters == adapter) & (ids == expert)).nonzero()[:, 0]
            end = start - (-len(own) // block)
            slots[adapter, start * block :][: len(own)] = own
            blocks[adapter, start:end], start = expert, end
        counts[adapter] = start * block


OPERATORS = (topk_softmax, topk_sigmoid, moe_lora_align_block_size)
