"""The launches that multiply one chunk with one matrix, by either kernel."""

from collections.abc import Callable
from dataclasses import replace

import torch

from vllm_asym_moe.core.kernels.decode import decode
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.grouped import grouped
from vllm_asym_moe.core.kernels.prepare import prepare
from vllm_asym_moe.core.kernels.routing import Routing
from vllm_asym_moe.core.kernels.sort import Blocks
from vllm_asym_moe.core.kernels.states import States, needs_rescaling
from vllm_asym_moe.core.kernels.topk_sum import topk_sum
from vllm_asym_moe.core.pipeline.scratch import inputs_of, results_of
from vllm_asym_moe.core.tiling.geometry import TileGeometry, geometry_of
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles

MAX_SPLIT_BYTES = 2**26  # of partial sums; a rank with few experts would else split a large batch


def by_decode(
    x: torch.Tensor, out: torch.Tensor, gemm: Gemm, routing: Routing, tiles: DecodeTiles, gpu: Gpu
) -> None:
    if gemm.order is not None:
        x = prepared(x, gemm, routing, gpu).values
    if gemm.adapted:
        gemm = replace(gemm, delta=gemm.adapted.down(x))
    decode(x, out, gemm, routing, tiles, gpu)


def by_grouped(
    x: torch.Tensor, out: torch.Tensor, gemm: Gemm, routing: Routing, tiles: GroupedTiles, gpu: Gpu
) -> None:
    geometry = geometry_of(gemm.matrix.layout, tiles, gpu)
    split_dense = routing.ids is None and tiles.fill
    # A program with a few tokens and one split of K rescales them sooner than a launch would.
    rescale = needs_rescaling(x.dtype, gemm.matrix.layout.element, gpu)
    rescale &= not (split_dense and tiles.tokens <= 16)
    blocks = Blocks.empty(routing, len(x), tiles.tokens)
    states = prepared(x, gemm, routing, gpu, blocks, rescale, geometry.swizzle)
    if split_dense or gemm.topk_weights is not None:
        summed(States(x), states, out, gemm, routing, blocks, geometry, gpu)
    else:
        grouped(states, States(out), gemm, blocks, geometry, gpu)


# By the names of `plan.TILES`, which stands apart so that plans can be read without Triton.
BY_KERNEL: dict[str, Callable[..., None]] = {"decode": by_decode, "grouped": by_grouped}


def prepared(
    x: torch.Tensor,
    gemm: Gemm,
    routing: Routing,
    gpu: Gpu,
    blocks: Blocks | None = None,
    rescale: bool = False,
    swizzle: int = 0,
) -> States:
    """`x` as the GEMM reads it, which may be a copy. The same launch fills `blocks`."""
    copy = None
    if rescale or swizzle or gemm.order is not None:
        rows = len(x) if gemm.order is None else routing.slots
        buffer = inputs_of(gemm.matrix.layout, torch.float16 if rescale else x.dtype)
        amax = x.new_empty(rows, 1, dtype=torch.bfloat16) if rescale else None
        copy = States(buffer.allocate(rows, x), amax, swizzle, rescale)
    prepare(x, copy, gemm.order, routing, blocks, gpu)
    return copy or States(x)


def summed(
    unscaled: States,  # what `x` was made from
    x: States,
    out: torch.Tensor,
    gemm: Gemm,
    routing: Routing,
    blocks: Blocks,
    geometry: TileGeometry,
    gpu: Gpu,
) -> None:
    """A GEMM whose results for each slot and each split of K add up to `out`."""
    slots, split_k = len(x.values), None
    if geometry.tiles.fill and not gemm.adapted:
        split_k = geometry.split_k(blocks.live, MAX_SPLIT_BYTES // (4 * slots * out.shape[1]))
    buffer = results_of(gemm.matrix.layout, torch.float32 if split_k else out.dtype)
    terms = buffer.allocate(slots * (split_k or 1), out)
    grouped(x, States(terms), gemm, blocks, geometry, gpu, split_k or 1)
    if gemm.adapted:  # in place, which spares a large batch two passes over its terms
        gemm.adapted.add_down(terms, unscaled.unswizzled())
    topk_sum(terms, out, routing, split_k, gpu)
