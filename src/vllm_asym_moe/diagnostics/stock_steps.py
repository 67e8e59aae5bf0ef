"""What stock vLLM does around its two matrix products: sort, activate and sum."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.bitpack import ceil_div

_LIBRARIES = ("_C.*so", "_C_stable_libtorch.*so", "_moe_C*.so")
# By activation and whether it is gated.
_ACTIVATION_OPS = {
    ("silu", True): "silu_and_mul",
    ("gelu", True): "gelu_and_mul",
    ("gelu_tanh", True): "gelu_tanh_and_mul",
    ("relu2", False): "relu_squared",
}


class Blocks(NamedTuple):
    """Slots sorted by expert, each expert's padded to whole blocks with the slot count."""

    slots: torch.Tensor
    experts: torch.Tensor
    padded_count: torch.Tensor

    @classmethod
    def empty(cls, topk_ids: torch.Tensor, rows: int, num_experts: int) -> "Blocks":
        slots = topk_ids.numel()
        most = min(slots + num_experts * (rows - 1), slots * rows)
        sizes = most, ceil_div(most, rows), 1
        return cls(*(topk_ids.new_empty(size, dtype=torch.int32) for size in sizes))


class Steps(NamedTuple):
    sort: Callable[[torch.Tensor, int, int], Blocks]  # topk_ids, rows in a block, experts
    activate: Callable[[torch.Tensor], torch.Tensor]  # [slots, gate then up] -> [slots, channels]
    total: Callable[[torch.Tensor], torch.Tensor]  # [tokens, top_k, hidden] -> [tokens, hidden]


def torch_steps(activation: Activation, gated: bool) -> Steps:
    """Right anywhere, but slower than vLLM's own, so never timed."""

    def activate(projected: torch.Tensor) -> torch.Tensor:
        parts = projected.float().chunk(2 if gated else 1, dim=-1)
        return activation(*parts).to(projected.dtype)

    return Steps(_sort_into_blocks, activate, lambda weighted: weighted.sum(1))


def _sort_into_blocks(topk_ids: torch.Tensor, rows: int, num_experts: int) -> Blocks:
    blocks = Blocks.empty(topk_ids, rows, num_experts)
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
    """Steps that cost nothing after their first call, so that the products alone can be timed."""

    def once(step: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
        results: list[torch.Tensor] = []

        def first_result(tensor: torch.Tensor) -> torch.Tensor:
            if not results:
                results.append(step(tensor))
            return results[0]

        return first_result

    return Steps(functools.cache(steps.sort), once(steps.activate), once(steps.total))


def load_compiled_ops(folder: Path) -> Any:
    """`torch.ops`, holding vLLM's kernels. OSError if they were built for another machine."""
    libraries = [path for pattern in _LIBRARIES for path in folder.glob(pattern)]
    if not libraries:
        raise OSError(f"{folder} holds no compiled kernels")
    for library in libraries:
        torch.ops.load_library(str(library))
    return torch.ops


def compiled_steps(ops: Any, activation: Activation, gated: bool) -> Steps | None:
    """vLLM's own kernels, or None if one is missing."""
    activation_op = _ACTIVATION_OPS.get((activation.name, gated))
    if not (activation_op and hasattr(ops._C, activation_op) and hasattr(ops._moe_C, "moe_sum")):
        return None

    def sort(topk_ids: torch.Tensor, rows: int, num_experts: int) -> Blocks:
        blocks = Blocks.empty(topk_ids, rows, num_experts)
        ops._moe_C.moe_align_block_size(topk_ids, num_experts, rows, *blocks, None)
        return blocks

    def activate(projected: torch.Tensor) -> torch.Tensor:
        out = projected.new_empty(len(projected), projected.shape[1] // (2 if gated else 1))
        getattr(ops._C, activation_op)(out, projected)
        return out

    def total(weighted: torch.Tensor) -> torch.Tensor:
        out = weighted.new_empty(len(weighted), weighted.shape[2])
        ops._moe_C.moe_sum(weighted, out)
        return out

    return Steps(sort, activate, total)
