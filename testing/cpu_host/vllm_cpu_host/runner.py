"""The model runner's bookkeeping, without speculative decoding.

vLLM keeps each request's state in a slot. `slots[row]` is the slot of a batch row, and the row's
tokens are `starts[row]` to `starts[row + 1]`.
"""

import torch


def batch_rows(slots, starts):
    """Each row of the batch as (row, slot, first token, end token)."""
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, int(starts[row]), int(starts[row + 1])


def cache_positions(blocks, positions, block_size):
    return blocks[positions // block_size].long() * block_size + positions % block_size


def compute_slot_mapping_kernel_impl(starts, positions, block_table, mapping, block_size):
    """The only operator of 0.27's runner, whose block table has one row for each batch row."""
    for row, _, start, end in batch_rows(torch.arange(len(starts) - 1), starts):
        mapping[start:end] = cache_positions(block_table[row], positions[start:end], block_size)


def compute_slot_mapping_cpu(
    block_table, mapping, slots, starts, positions, block_size, enabled, padding
):
    mapping.fill_(padding)
    if not enabled:
        return
    for _, slot, start, end in batch_rows(slots, starts):
        mapping[start:end] = cache_positions(block_table[slot], positions[start:end], block_size)


def gather_block_table_cpu(block_table, output, slots, block_counts, _row_count):
    for row, slot in enumerate(slots.tolist()):
        output[row, : block_counts[slot]] = block_table[slot, : block_counts[slot]]


def prepare_prefill_inputs_cpu(
    input_ids, _next_tokens, slots, starts, tokens, prompt_lengths, computed
):
    for _, slot, start, end in batch_rows(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            input_ids[start:end] = tokens[slot, computed[slot] :][: end - start]


def get_prompt_logprobs_token_ids_cpu(token_count, starts, slots, computed, tokens):
    next_ids = torch.zeros(token_count, dtype=torch.int64)
    for _, slot, start, end in batch_rows(slots, starts):
        following = tokens[slot, computed[slot] + 1 :][: end - start]
        next_ids[start : start + len(following)] = following
    return next_ids


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, start, end in batch_rows(slots, starts):
        lengths[row] = computed[slot] + end - start
        positions[start:end] = computed[slot] + torch.arange(end - start)


def prepare_mrope_positions_cpu(
    positions, of_prompts, shifts, slots, starts, prompt_lengths, computed
):
    """With images, a token has a position on each of several axes."""
    axes = len(positions)
    for _, slot, start, end in batch_rows(slots, starts):
        places = computed[slot] + torch.arange(end - start)
        if computed[slot] < prompt_lengths[slot]:
            positions[:, start:end] = of_prompts[slot * axes : (slot + 1) * axes, places]
        else:
            positions[:, start:end] = places + shifts[slot]


def combine_sampled_and_draft_tokens_cpu(
    input_ids, slots, last_sampled, starts, lengths, prompt_lengths, _drafts, _ends, logit_count, _
):
    """Feed back the last sampled tokens, and return the tokens whose logits are wanted."""
    if logit_count != len(slots):
        raise NotImplementedError("Speculative decoding needs ASYM_MOE_CPU_HOST_RUNNER=gpu.")
    for row, slot, _, end in batch_rows(slots, starts):
        if lengths[row] > prompt_lengths[slot]:
            input_ids[end - 1] = int(last_sampled[slot])
    return starts[1 : logit_count + 1].long() - 1


def post_update_cpu(
    slots, computed, last_sampled, token_counts, sampled, accepted, rejected, starts, tokens, totals
):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : accepted[row]].tolist():
            last_sampled[slot] = tokens[slot, totals[slot]] = token
            totals[slot] += 1
            if token_counts is not None:
                token_counts[slot, token] += 1
        scheduled = 0 if starts is None else starts[row + 1] - starts[row]
        computed[slot] += scheduled - rejected[row]


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    sampled = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperatures[slot] == 0:
            continue
        seed = hash((int(seeds[slot]), int(positions[row]))) % 2**63
        scaled = logits[row].float() / (temperatures[slot] if apply_temperature else 1)
        generator = torch.Generator().manual_seed(seed)
        sampled[row] = torch.multinomial(scaled.softmax(-1), 1, generator=generator)
    return sampled


OPERATORS = (
    compute_slot_mapping_kernel_impl,
    compute_slot_mapping_cpu,
    gather_block_table_cpu,
    prepare_prefill_inputs_cpu,
    get_prompt_logprobs_token_ids_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
)
