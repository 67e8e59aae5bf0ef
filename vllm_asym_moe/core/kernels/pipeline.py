"""The Triton path: cut the tokens into chunks, and run each through the kernels of its step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.dlpack import from_dlpack, to_dlpack

from vllm_asym_moe.core import reference
from vllm_asym_moe.core.activation import Activation
from vllm_asym_moe.core.adapter import Adapted, Adapter
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels.decode import decode
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.grouped import grouped
from vllm_asym_moe.core.kernels.inputs import Inputs, needs_rescaling
from vllm_asym_moe.core.kernels.launch import scratch
from vllm_asym_moe.core.kernels.prepare import prepare
from vllm_asym_moe.core.kernels.routing import Routing
from vllm_asym_moe.core.kernels.sort import Blocks
from vllm_asym_moe.core.kernels.topk_sum import topk_sum
from vllm_asym_moe.core.layout import MatrixLayout, PackedExperts, PackedMatrix
from vllm_asym_moe.core.tiling.cut import Cut, cut
from vllm_asym_moe.core.tiling.gpu import Gpu, current_gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Tiles, Variant
from vllm_asym_moe.core.tiling.space import check_plan
from vllm_asym_moe.core.tiling.tuning_file import choose_plan

# These also keep every offset into a chunk under 2**31.
MAX_SCRATCH_BYTES = 2**30
MAX_CHUNK_TOKENS = 2**14
MAX_SPLIT_BYTES = 2**26  # of partial sums; a rank with few experts would else split a large batch


def _moe_by_decode(
    x: torch.Tensor,
    out: torch.Tensor,
    ids: torch.Tensor,
    gemms: tuple[Gemm, Gemm],
    routing: Routing,
    tiles: tuple[DecodeTiles, DecodeTiles],
    gpu: Gpu,
    variant: Variant,
) -> None:
    gate_up, down = gemms
    h = scratch(x, ids.numel(), down.matrix.layout.padded_columns, x.dtype)
    _gemm_by_decode(x, h, gate_up, routing, tiles[0], gpu, variant)
    _gemm_by_decode(h, out, down, routing, tiles[1], gpu, variant)


def _moe_by_grouped(
    x: torch.Tensor,
    out: torch.Tensor,
    ids: torch.Tensor,
    gemms: tuple[Gemm, Gemm],
    routing: Routing,
    tiles: tuple[GroupedTiles, GroupedTiles],
    gpu: Gpu,
    variant: Variant,
) -> None:
    gate_up, down = gemms
    first, second = (
        cut(g.matrix.layout, t, gpu, variant) for g, t in zip(gemms, tiles, strict=True)
    )
    slots, rescale = ids.numel(), needs_rescaling(x.dtype, gpu, variant)
    inputs, blocks = prepare(x, routing, tiles[0].tokens, rescale, first.dealt, gate_up.order)
    h = Inputs(
        scratch(x, slots, down.matrix.layout.padded_columns, x.dtype),
        x.new_empty(slots, first.stripes, dtype=torch.bfloat16) if rescale else None,
        second.dealt,
    )
    grouped(inputs, h, gate_up, blocks, first, gpu, variant)
    del inputs
    _summed(h, h, out, down, blocks, routing, second, gpu, variant)


def _moe_in_two_orders(
    x: torch.Tensor,
    out: torch.Tensor,
    ids: torch.Tensor,
    gemms: tuple[Gemm, Gemm],
    routing: Routing,
    tiles: tuple[Tiles, ...],
    gpu: Gpu,
    variant: Variant,
) -> None:
    """Gate and up share a matrix but not an order, so it multiplies each slot's input twice."""
    gate_up, down = gemms
    assert gate_up.activation is not None
    y = scratch(x, 2 * ids.numel(), gate_up.matrix.layout.rows, x.dtype)
    alone = Gemm(gate_up.matrix, order=gate_up.order)
    run = KERNELS[tiles[0].kernel].gemm
    run(x, y, alone, routing.doubled(), tiles[0], gpu, variant)
    delta = gate_up.delta.in_rows(y.shape[1]) if gate_up.delta else None
    h = reference.activate_apart(y, gate_up.activation, delta).to(x.dtype)
    run(h, out, down, routing, tiles[1], gpu, variant)


def _gemm_by_decode(
    x: torch.Tensor,
    out: torch.Tensor,
    gemm: Gemm,
    routing: Routing,
    tiles: DecodeTiles,
    gpu: Gpu,
    variant: Variant,
) -> None:
    if gemm.order is not None:
        x = prepare(x, routing, block=0, order=gemm.order)[0].x
    if gemm.adapted:
        gemm = replace(gemm, delta=gemm.adapted.down(x))
    decode(x, out, gemm, routing, tiles, gpu, variant)


def _gemm_by_grouped(
    x: torch.Tensor,
    out: torch.Tensor,
    gemm: Gemm,
    routing: Routing,
    tiles: GroupedTiles,
    gpu: Gpu,
    variant: Variant,
) -> None:
    how = cut(gemm.matrix.layout, tiles, gpu, variant)
    split_dense = routing.ids is None and tiles.fill
    # A program with a few tokens and a part of K rescales them sooner than a launch would.
    rescale = needs_rescaling(x.dtype, gpu, variant) and not (split_dense and tiles.tokens <= 16)
    inputs, blocks = prepare(x, routing, tiles.tokens, rescale, how.dealt, gemm.order)
    if split_dense or gemm.weights is not None:
        _summed(Inputs(x), inputs, out, gemm, blocks, routing, how, gpu, variant)
    else:
        grouped(inputs, Inputs(out), gemm, blocks, how, gpu, variant)


def _summed(
    unscaled: Inputs,  # what `inputs` were made from
    inputs: Inputs,
    out: torch.Tensor,
    gemm: Gemm,
    blocks: Blocks,
    routing: Routing,
    how: Cut,
    gpu: Gpu,
    variant: Variant,
) -> None:
    """A GEMM whose results for each slot and each part of K add up to `out`."""
    most = MAX_SPLIT_BYTES // (4 * len(inputs.x) * out.shape[1])
    parts = how.parts(blocks.live, most) if how.tiles.fill and not gemm.adapted else None
    dtype = torch.float32 if parts else out.dtype
    terms = scratch(out, len(inputs.x) * (parts or 1), out.shape[1], dtype)
    grouped(inputs, Inputs(terms), gemm, blocks, how, gpu, variant, parts or 1)
    if gemm.adapted:  # in place, which spares a large batch two passes over its terms
        gemm.adapted.add_down(terms, unscaled.undealt())
    topk_sum(terms, out, routing, parts)


class Kernel(NamedTuple):
    """How a kernel computes one chunk: through a layer of experts, or through one matrix."""

    moe: Callable[..., None]
    gemm: Callable[..., None]


# By the names of `plan.TILES`, which stands apart so that plans can be read without Triton.
KERNELS = {
    "decode": Kernel(_moe_by_decode, _gemm_by_decode),
    "grouped": Kernel(_moe_by_grouped, _gemm_by_grouped),
}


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
    gpu, layout, top_k = current_gpu(), experts.layout, topk_ids.shape[1]
    plan = _plan(gpu, Problem.of_experts(experts, x.dtype, top_k, expert_map), plan)
    expert_map = None if expert_map is None else expert_map.contiguous()
    orders = 0 if experts.order is None else experts.order.shape[1]
    width, term_bytes = layout.down.padded_columns, 4 if plan.splits else 2
    if adapter:  # it may call collectives, so the chunks depend on no rank's padding or plan
        width, term_bytes = 3 * layout.channels, 2  # the intermediate, and gate and up's delta
    # Two orders take both products, and torch's float32 values for the activation.
    per_slot = (32 if orders == 2 else 2) * width + (term_bytes + 2 * orders) * layout.hidden_size
    scratch_per_token = top_k * per_slot + 4 * layout.hidden_size

    for chunk in _chunks(len(x), scratch_per_token):
        inputs, y = _input(x[chunk], layout.gate_up), _alone(out[chunk])
        ids = _alone(topk_ids[chunk].contiguous())
        routing = Routing(ids, expert_map, experts.num_experts)
        adapted = Adapted(adapter, layout, chunk) if adapter else None
        delta = adapted.gate_up(x, ids.numel()) if adapted else None
        gate_up = Gemm(experts.gate_up, activation, layout.gated, order=experts.order, delta=delta)
        weights = _alone(topk_weights[chunk].contiguous())
        down = Gemm(experts.down, weights=weights, adapted=adapted)
        step = plan.step_for(len(inputs))
        run = _moe_in_two_orders if orders == 2 else KERNELS[step.kernel].moe
        run(inputs, y, ids, (gate_up, down), routing, step.tiles, gpu, plan.variant)
        del inputs, delta, gate_up  # before the next chunk allocates its own


def linear(x: torch.Tensor, matrix: PackedMatrix, out: torch.Tensor, plan: Plan | None) -> None:
    gpu, layout, gemm = current_gpu(), matrix.layout, Gemm(matrix)
    plan = _plan(gpu, Problem.of_linear(matrix, x.dtype), plan)
    for chunk in _chunks(len(x), 4 * (layout.padded_columns + layout.rows)):
        inputs, y = _input(x[chunk], layout), _alone(out[chunk])
        step = plan.step_for(len(inputs))
        KERNELS[step.kernel].gemm(inputs, y, gemm, Routing(), *step.tiles, gpu, plan.variant)


_check_once = cache(check_plan)


def _plan(gpu: Gpu, problem: Problem, given: Plan | None) -> Plan:
    if given is None:
        return choose_plan(gpu, problem)
    _check_once(gpu, problem, given)
    return given


def _chunks(tokens: int, bytes_per_token: int) -> Iterator[slice]:
    """Chunks of nearly equal size, so that none reads all the weights for just a few tokens."""
    most = min(MAX_CHUNK_TOKENS, MAX_SCRATCH_BYTES // bytes_per_token)
    # A multiple of 8 tokens keeps every chunk's start on a 16-byte boundary.
    size = 8 * ceil_div(tokens, 8 * ceil_div(tokens, max(most // 8, 1) * 8))
    return (slice(start, start + size) for start in range(0, tokens, size))


def _input(x: torch.Tensor, layout: MatrixLayout) -> torch.Tensor:
    """`x` as the kernels read it: contiguous, aligned, and as wide as the matrix."""
    if x.shape[1] != layout.padded_columns:
        x = F.pad(x, (0, layout.padded_columns - x.shape[1]))
    if x.stride() != (x.shape[1], 1) or x.data_ptr() % 16:
        x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return _alone(x)


def _alone(view: torch.Tensor) -> torch.Tensor:
    """The same memory, cut loose from a storage of 2 GiB or more.

    On AMD, Triton compiles a kernel again for a tensor in such a storage, and that would stall
    the first large batch.
    """
    if view.untyped_storage().nbytes() < 2**31 or view.is_meta:
        return view
    return from_dlpack(to_dlpack(view))
