"""A layer of experts: gate and up, then down."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from vllm_asym_moe.core import reference
from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapted, Adapter
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.grouped import grouped
from vllm_asym_moe.core.kernels.routing import Routing
from vllm_asym_moe.core.kernels.sort import Blocks
from vllm_asym_moe.core.kernels.states import States, needs_rescaling
from vllm_asym_moe.core.layout import ExpertsLayout, PackedExperts
from vllm_asym_moe.core.pipeline import matrix
from vllm_asym_moe.core.pipeline.chunks import as_input, chunks, in_own_storage
from vllm_asym_moe.core.pipeline.scratch import inputs_of, results_of
from vllm_asym_moe.core.tiling.geometry import geometry_of
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Tiles
from vllm_asym_moe.core.tiling.tuning_file import plan_to_run


def moe(
    x: torch.Tensor,
    experts: PackedExperts,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: Activation,
    expert_map: torch.Tensor | None,
    out: torch.Tensor,
    plan: Plan | None,
    adapter: Adapter | None = None,
) -> None:
    layout, top_k = experts.layout, topk_ids.shape[1]
    gpu, plan = plan_to_run(Problem.of_experts(experts, x.dtype, top_k, expert_map), plan)
    expert_map = None if expert_map is None else expert_map.contiguous()
    orders = 0 if experts.order is None else experts.order.shape[1]
    scratch = _scratch_per_token(layout, x.dtype, top_k, orders, plan.splits, adapter is not None)

    for chunk in chunks(len(x), scratch):
        inputs, y = as_input(x[chunk], layout.gate_up), in_own_storage(out[chunk])
        ids, weights = (in_own_storage(t[chunk].contiguous()) for t in (topk_ids, topk_weights))
        routing = Routing(ids, expert_map, experts.num_experts, experts.frames)
        adapted = Adapted(adapter, layout, chunk) if adapter else None
        delta = adapted.gate_up(x, routing.slots) if adapted else None
        gate_up = Gemm(experts.gate_up, activation, layout.gated, order=experts.order, delta=delta)
        down = Gemm(experts.down, topk_weights=weights, adapted=adapted)
        step = plan.step_for(len(inputs))
        run = _in_two_orders if orders == 2 else BY_KERNEL[step.kernel]
        run(inputs, y, gate_up, down, routing, step.tiles, gpu)
        del inputs, delta, gate_up  # before the next chunk allocates its own


def _by_decode(
    x: torch.Tensor,
    out: torch.Tensor,
    gate_up: Gemm,
    down: Gemm,
    routing: Routing,
    tiles: tuple[DecodeTiles, DecodeTiles],
    gpu: Gpu,
) -> None:
    h = inputs_of(down.matrix.layout, x.dtype).allocate(routing.slots, x)
    matrix.by_decode(x, h, gate_up, routing, tiles[0], gpu)
    matrix.by_decode(h, out, down, routing, tiles[1], gpu)


def _by_grouped(
    x: torch.Tensor,
    out: torch.Tensor,
    gate_up: Gemm,
    down: Gemm,
    routing: Routing,
    tiles: tuple[GroupedTiles, GroupedTiles],
    gpu: Gpu,
) -> None:
    """The slots are sorted once, and gate and up leaves its results as down reads them."""
    first = geometry_of(gate_up.matrix.layout, tiles[0], gpu)
    second = geometry_of(down.matrix.layout, tiles[1], gpu)
    blocks = Blocks.empty(routing, len(x), tiles[0].tokens)
    rescale, amax = (
        needs_rescaling(x.dtype, g.matrix.layout.element, gpu) for g in (gate_up, down)
    )
    states = matrix.prepared(x, gate_up, routing, gpu, blocks, rescale, first.swizzle)
    h = States(
        inputs_of(down.matrix.layout, x.dtype).allocate(routing.slots, x),
        x.new_empty(routing.slots, first.stripes, dtype=torch.bfloat16) if amax else None,
        second.swizzle,
    )
    grouped(states, h, gate_up, blocks, first, gpu)
    del states
    matrix.summed(h, h, out, down, routing, blocks, second, gpu)


BY_KERNEL: dict[str, Callable[..., None]] = {"decode": _by_decode, "grouped": _by_grouped}


def _in_two_orders(
    x: torch.Tensor,
    out: torch.Tensor,
    gate_up: Gemm,
    down: Gemm,
    routing: Routing,
    tiles: tuple[Tiles, ...],
    gpu: Gpu,
) -> None:
    """Gate and up share a matrix but not an order, so it multiplies each slot's input twice."""
    assert gate_up.activation is not None
    multiply = matrix.BY_KERNEL[tiles[0].kernel]
    y = results_of(gate_up.matrix.layout, x.dtype).allocate(2 * routing.slots, x)
    multiply(x, y, Gemm(gate_up.matrix, order=gate_up.order), routing.doubled(), tiles[0], gpu)
    delta = gate_up.delta.in_rows(y.shape[1]) if gate_up.delta else None
    h = reference.activate_apart(y, gate_up.activation, delta).to(x.dtype)
    multiply(h, out, down, routing, tiles[1], gpu)


@cache
def _scratch_per_token(
    layout: ExpertsLayout, dtype: torch.dtype, top_k: int, orders: int, splits: bool, adapted: bool
) -> int:
    """The bytes of every buffer that a sequence above may allocate."""
    gate_up, down = layout.gate_up, layout.down
    if adapted:  # an adapter may call collectives, so no rank's padding or plan may size a chunk
        gate_up = replace(gate_up, rows=(1 + layout.gated) * layout.channels)
        down, splits = replace(down, columns=layout.channels), False
    of_token = 2 * [inputs_of(gate_up, dtype)]  # padded, and rescaled
    of_slot = orders * [inputs_of(gate_up, dtype)]
    of_slot += inputs_of(down, dtype), results_of(down, torch.float32 if splits else dtype)
    of_slot += adapted * [results_of(gate_up, dtype)]
    if orders == 2:  # both products, and torch's values on the way to the activation
        of_slot += 2 * [results_of(gate_up, dtype)] + 3 * [results_of(gate_up, torch.float32)]
    return sum(buffer.row_bytes for buffer in of_token + top_k * of_slot)
