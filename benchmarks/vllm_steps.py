"""What vLLM does around its two GEMMs: sort, activate and sum."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.bitpack import ceil_div

# By activation and whether it is gated.
_ACTIVATION_OPS = {
    ("silu", True): "silu_and_mul",
    ("gelu", True): "gelu_and_mul",
    ("gelu_tanh", True): "gelu_tanh_and_mul",
    ("relu2", False): "relu_squared",
}


class AlignedSlots(NamedTuple):
    """Slots sorted by expert, each expert's padded to whole blocks with the slot count."""

    slots: torch.Tensor
    experts: torch.Tensor
    padded_count: torch.Tensor

    @classmethod
    def empty(cls, topk_ids: torch.Tensor, rows: int, num_experts: int) -> "AlignedSlots":
        slots = topk_ids.numel()
        most = min(slots + num_experts * (rows - 1), slots * rows)
        sizes = most, ceil_div(most, rows), 1
        return cls(*(topk_ids.new_empty(size, dtype=torch.int32) for size in sizes))


class Steps(NamedTuple):
    sort: Callable[[torch.Tensor, int, int], AlignedSlots]  # topk_ids, rows in a block, experts
    activate: Callable[[torch.Tensor], torch.Tensor]  # [slots, gate then up] -> [slots, channels]
    total: Callable[[torch.Tensor], torch.Tensor]  # [tokens, top_k, hidden] -> [tokens, hidden]


def torch_steps(activation: Activation, gated: bool) -> Steps:
    """Right anywhere, but slower than vLLM's own, so never timed."""

    def activate(projected: torch.Tensor) -> torch.Tensor:
        parts = projected.float().chunk(2 if gated else 1, dim=-1)
        return activation(*parts).to(projected.dtype)

    return Steps(_sort_into_blocks, activate, lambda weighted: weighted.sum(1))


def _sort_into_blocks(topk_ids: torch.Tensor, rows: int, num_experts: int) -> AlignedSlots:
    blocks = AlignedSlots.empty(topk_ids, rows, num_experts)
    ids, order = topk_ids.flatten().long().sort(stable=True)
    counts = ids.new_zeros(num_experts).scatter_add_(0, ids, torch.ones_like(ids))
    padding = -counts % rows
    ends = (counts + padding).cumsum(0)
    positions = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[ids]
    blocks.slots.fill_(len(ids))[positions] = order.int()
    starts = torch.arange(len(blocks.experts), device=ids.device) * rows
    blocks.experts.copy_(torch.searchsorted(ends, starts, right=True))
    blocks.padded_count.copy_(ends[-1:])
    return blocks


def remembered(steps: Steps) -> Steps:
    """Steps that cost nothing after their first call, so that the rest alone is timed."""

    def once(step: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
        results: list[torch.Tensor] = []

        def first_result(tensor: torch.Tensor) -> torch.Tensor:
            if not results:
                results.append(step(tensor))
            return results[0]

        return first_result

    return Steps(functools.cache(steps.sort), once(steps.activate), once(steps.total))


def compiled_steps(ops: Any, activation: Activation, gated: bool) -> dict[str, Any]:
    """The steps for which `ops` holds vLLM's own kernel, by their names in `Steps`."""
    sort_op = getattr(ops._moe_C, "moe_align_block_size", None)
    activation_op = getattr(ops._C, _ACTIVATION_OPS.get((activation.name, gated), "none"), None)
    sum_op = getattr(ops._moe_C, "moe_sum", None)
    steps: dict[str, Any] = {}

    def sort(op: Any, topk_ids: torch.Tensor, rows: int, num_experts: int) -> AlignedSlots:
        blocks = AlignedSlots.empty(topk_ids, rows, num_experts)
        op(topk_ids, num_experts, rows, *blocks, None)
        return blocks

    def activate(op: Any, projected: torch.Tensor) -> torch.Tensor:
        out = projected.new_empty(len(projected), projected.shape[1] // (2 if gated else 1))
        op(out, projected)
        return out

    def total(op: Any, weighted: torch.Tensor) -> torch.Tensor:
        out = weighted.new_empty(len(weighted), weighted.shape[2])
        op(weighted, out)
        return out

    for step, op in ((sort, sort_op), (activate, activation_op), (total, sum_op)):
        if op is not None:
            steps[step.__name__] = functools.partial(step, op)
    return steps
