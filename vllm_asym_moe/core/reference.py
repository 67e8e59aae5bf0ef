"""The layer in plain torch, from the packed layout: the CPU path, and the kernels' reference."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapted, Adapter
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.layout import PANEL_ROWS, PackedExperts, PackedMatrix
from vllm_asym_moe.core.packing import WEIGHTS_AT_ONCE
from vllm_asym_moe.core.panels import from_panels


def pieces(matrix: PackedMatrix, expert: int) -> Iterator[Codes]:
    """One expert's weight, so few rows at a time that they can be dequantized."""
    layout = matrix.layout
    at_once = max(1, WEIGHTS_AT_ONCE // (PANEL_ROWS * layout.padded_columns))
    for start in range(0, layout.panels, at_once):
        yield from_panels(matrix, expert, slice(start, start + at_once))


def project(x: torch.Tensor, matrix: PackedMatrix, expert: int) -> torch.Tensor:
    """[M, columns] -> float32 [M, rows]"""
    layout = matrix.layout
    x = F.pad(x.float(), (0, layout.padded_columns - x.shape[1]))
    y = torch.cat([x @ piece.dequantize()[0].T for piece in pieces(matrix, expert)], 1)
    if matrix.bias is not None:
        y += matrix.bias[expert]
    return y[:, : layout.rows]


def activate(y: torch.Tensor, activation: Activation, gated: bool) -> torch.Tensor:
    """`y` has gate and up interleaved on its last axis."""
    return activation(y[..., 0::2], y[..., 1::2]) if gated else activation(y)


def activate_apart(
    y: torch.Tensor, activation: Activation, delta: torch.Tensor | None
) -> torch.Tensor:
    """`y` has two rows for each slot: its input in gate's order, then in up's. `delta` has one."""
    gate, up = y[0::2, 0::2].float(), y[1::2, 1::2].float()
    if delta is not None:
        gate, up = gate + delta[:, 0::2], up + delta[:, 1::2]
    return activation(gate, up)


def merge_orders(y: torch.Tensor) -> torch.Tensor:
    """Two rows for each slot -> one, with the gate of the first and the up of the second."""
    return torch.stack([y[0::2, 0::2], y[1::2, 1::2]], -1).flatten(1)


def gather(x: torch.Tensor, experts: PackedExperts, expert: int) -> torch.Tensor:
    """A row for each of the expert's orders, for each row of `x`."""
    return x if experts.order is None else x[:, experts.order[expert]].flatten(0, 1)


def local_ids(topk_ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    ids = topk_ids.long()
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < len(expert_map))
    return torch.where(known, expert_map[torch.where(known, ids, 0)], -1)


def _frame(experts: PackedExperts, expert: int) -> int:
    return expert if experts.frames is None else int(experts.frames[expert])


def _intermediate(
    x: torch.Tensor,
    experts: PackedExperts,
    expert: int,
    activation: Activation,
    delta: torch.Tensor | None,
) -> torch.Tensor:
    y = project(gather(x, experts, expert), experts.gate_up, _frame(experts, expert))
    if len(y) > len(x):
        y = merge_orders(y)
    return activate(y if delta is None else y + delta, activation, experts.layout.gated)


def moe(
    x: torch.Tensor,
    experts: PackedExperts,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: Activation,
    expert_map: torch.Tensor | None,
    adapter: Adapter | None = None,
    stored_as: torch.dtype = torch.float32,
) -> torch.Tensor:
    """float32 [M, hidden]. Unpacks only the experts in use, one at a time.

    `stored_as` rounds each slot's intermediate and output, as the kernels do when they store them.
    """
    ids = local_ids(topk_ids, expert_map)
    layout, out = experts.layout, torch.zeros_like(x, dtype=torch.float32)
    adapted = Adapted(adapter, layout, slice(0, len(x))) if adapter else None
    if adapted:
        deltas = adapted.gate_up(x, ids.numel()).in_rows(layout.gate_up.rows).view(*ids.shape, -1)
        intermediates = x.new_zeros(*ids.shape, layout.down.padded_columns)
    for expert in ids.unique().tolist():
        if not 0 <= expert < experts.num_experts:
            continue
        slots = tokens, _ = (ids == expert).nonzero(as_tuple=True)
        delta = deltas[slots] if adapted else None
        h = _intermediate(x[tokens], experts, expert, activation, delta)
        y = project(h.to(stored_as), experts.down, _frame(experts, expert))
        y = y * topk_weights[slots][:, None].float()
        out.index_add_(0, tokens, y.to(stored_as).float())
        if adapted:
            intermediates[slots] = h.to(x.dtype)
    if adapted:
        terms = adapted.down(intermediates.flatten(0, 1)).values.view(*ids.shape, -1)
        live = (ids >= 0) & (ids < experts.num_experts)
        out += terms.where(live[..., None], 0).sum(1, dtype=torch.float32)
    return out
