"""Many tokens: a program multiplies a block of one expert's slots on the matrix cores.

Weights are operand A and tokens the narrow side. Each warp loads its rows in such an order that the
loaded registers already are the operand, so dequantized weights never pass through shared memory.

Unless it `stays_in_bf16`, the GEMM is in fp16, into whose range each row of weights is scaled by a
power of two, and each row of inputs that `needs_rescaling`.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.element import Element
from vllm_asym_moe.core.kernels import decoder, epilogue, operand
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.mainloop import Stripe, multiply
from vllm_asym_moe.core.kernels.sort import Blocks
from vllm_asym_moe.core.kernels.states import (
    States,
    amax_of,
    needs_rescaling,
    row_exponents,
    stays_in_bf16,
)
from vllm_asym_moe.core.kernels.target import cache_hint, launch_options
from vllm_asym_moe.core.kernels.unpack import (
    PANEL_ROWS,
    Weights,
    code_offset,
    group_offset,
    power_of_two,
    weights_of,
)
from vllm_asym_moe.core.layout import MatrixLayout
from vllm_asym_moe.core.tiling.geometry import TileGeometry, takes_wgmma
from vllm_asym_moe.core.tiling.gpu import Gpu


class GroupedConstants(NamedTuple):
    BLOCK_M: int
    TAIL_M: int  # a block with no more slots is multiplied at this width; or 0
    BLOCK_N: int
    BLOCK_K: int
    K_PER_THREAD: int  # the length of a run
    k_lanes: int  # BLOCK_K / K_PER_THREAD
    stripes: int
    n_warps: int
    k_warps: int  # one of the two is 1
    wgmma: bool
    fence: bool
    pin_weights: bool
    flushes: bool  # the matrix instruction reads subnormals as zero
    cache: str


@triton.jit
def _slots(
    sorted_ids_ptr: tl.tensor, index: tl.tensor, M: tl.tensor, AGAIN: tl.constexpr
) -> tl.tensor:
    """The slots at `index` of the sorted list, and -1 where a block has none.

    Slots that are kept through the main loop spill, so the epilogue loads them AGAIN. The other
    cache modifier stops the compiler from merging the loads.
    """
    if sorted_ids_ptr is None:
        return tl.where(index < M, index, -1)
    else:
        return tl.load(sorted_ids_ptr + index, cache_modifier=".ca" if AGAIN else "")


@triton.jit
def _per_row(value: tl.tensor) -> tl.tensor:
    """[M] -> float32 [M, 1], computed once and sent to the threads that need it.

    The reduction changes no value. Without it, the compiler has each thread gather for all of its
    rows, and their addresses spill.
    """
    return tl.max(tl.broadcast_to(value.to(tl.float32)[None, :], [2, value.shape[0]]), 0)[:, None]


@triton.jit
def _input_exponents(
    x_ptr: tl.tensor,
    x_amax_ptr: tl.tensor,
    x_row: tl.tensor,  # [M]
    stripe: Stripe,
    X: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[M]: from the amax that an earlier launch noted, or else from this split's own inputs."""
    if x_amax_ptr is not None:
        AT_ONCE: tl.constexpr = min(32, triton.next_power_of_2(X.amax_width))
        return row_exponents(x_amax_ptr, x_row * X.amax_width, 0, X.amax_width, AT_ONCE)
    else:
        start = x_row * X.stride
        first, last = stripe.first_run * TILE.K_PER_THREAD, stripe.last_run * TILE.K_PER_THREAD
        return row_exponents(x_ptr, start, first, last, TILE.BLOCK_K)


@triton.jit(
    do_not_specialize=["M", "steps_per_split"], do_not_specialize_on_alignment=["topk_weights_ptr"]
)
def grouped_kernel(
    x_ptr: tl.tensor,  # [tokens or slots, K]
    x_amax_ptr: tl.tensor,  # [tokens or slots, X.amax_width], or None
    out_ptr: tl.tensor,  # [M * splits of K, OUT.width]
    out_amax_ptr: tl.tensor,  # [M, stripes], or None
    weights: Weights,
    sorted_ids_ptr: tl.tensor,  # [blocks, BLOCK_M] from sort_slots, or None for a dense layer
    block_experts_ptr: tl.tensor,  # [blocks] from sort_slots, or None
    topk_weights_ptr: tl.tensor,  # [M], for down; else None
    delta_ptr: tl.tensor,  # [M, any] from an adapter, or None
    M: tl.int32,  # slots
    steps_per_split: tl.int32,
    X: tl.constexpr,  # StateConstants
    OUT: tl.constexpr,
    RESCALE: tl.constexpr,  # x has yet to be scaled into fp16's range
    MATRIX: tl.constexpr,
    ELEMENT: tl.constexpr,
    ACTIVATION: tl.constexpr,  # or None
    DELTA: tl.constexpr,  # or None
    TILE: tl.constexpr,  # GroupedConstants
    OPERAND: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Grid (blocks * stripes, splits of K)."""
    BLOCK_N: tl.constexpr = TILE.BLOCK_N
    RAGGED: tl.constexpr = MATRIX.N % BLOCK_N != 0
    X_SCALED: tl.constexpr = x_amax_ptr is not None or RESCALE

    # Find the block's expert, and the program's share of its matrix.
    block, n_block = tl.program_id(0) // TILE.stripes, tl.program_id(0) % TILE.stripes
    expert = 0
    if block_experts_ptr is not None:
        expert = tl.load(block_experts_ptr + block)
        if expert < 0:
            return
    split, split_k = 0, 1  # an amax is of whole sums, and the constants save registers
    if out_amax_ptr is None:
        split, split_k = tl.program_id(1), tl.num_programs(1)
    first_run = split * steps_per_split * TILE.k_lanes
    last_run = tl.minimum(first_run + steps_per_split * TILE.k_lanes, MATRIX.K // TILE.K_PER_THREAD)
    first_row = n_block * BLOCK_N
    panel = first_row // PANEL_ROWS
    stripe = Stripe(
        first_row,
        weights.codes + code_offset(expert, panel, MATRIX) * 4,
        weights.scale + group_offset(expert, panel, MATRIX) * 4,
        weights.zero + group_offset(expert, panel, MATRIX) if ELEMENT.has_zero else None,
        tl.cast(expert, tl.int64) * MATRIX.N,
        first_run,
        last_run,
    )

    # An expert's last block is often nearly empty, so the rest is compiled at two widths.
    is_tail = False
    if TILE.TAIL_M:
        is_tail = _slots(sorted_ids_ptr, block * TILE.BLOCK_M + TILE.TAIL_M, M, False) < 0
    for TAIL in tl.static_range(2 if TILE.TAIL_M else 1):
        if is_tail == (TAIL == 1):
            # Multiply.
            index = block * TILE.BLOCK_M + tl.arange(0, TILE.TAIL_M if TAIL else TILE.BLOCK_M)
            slot = _slots(sorted_ids_ptr, index, M, False)
            x_row = tl.maximum(slot, 0) // X.slots_per_row
            if X_SCALED:
                x_exponent = _input_exponents(x_ptr, x_amax_ptr, x_row, stripe, X, TILE)
            y = multiply(
                x_ptr,
                tl.where(slot < 0, -1, x_row) * X.stride,
                x_exponent if RESCALE else None,
                weights.exponent,
                stripe,
                MATRIX,
                ELEMENT,
                TILE,
                OPERAND,
                TARGET,
            )

            # Undo the scaling into fp16, and apply what follows the matrix.
            row = first_row + tl.arange(0, BLOCK_N)
            inside = row < MATRIX.N if RAGGED else None
            # A scale of one byte may reach the ends of float32, so there the inputs' goes first.
            if X_SCALED and ELEMENT.scale != "float":
                y *= _per_row(power_of_two(x_exponent))
            if weights.exponent is not None:
                exponent = tl.load(weights.exponent + stripe.expert_start + row, inside)
                y = decoder.restored_product(y, power_of_two(exponent), TILE.flushes, ELEMENT)
            if weights.row_scale is not None:
                row_scale = tl.load(weights.row_scale + stripe.expert_start + row, inside)
                y = decoder.restored_product(y, row_scale, TILE.flushes, ELEMENT)
            if X_SCALED and ELEMENT.scale == "float":
                y *= _per_row(power_of_two(x_exponent))
            if weights.bias is not None:
                bias = tl.load(weights.bias + stripe.expert_start + row, inside)
                y += tl.where(split == 0, bias, 0.0)[None, :]
            if topk_weights_ptr is not None:
                # On RDNA4 this reload avoids a spill for int4, and would cause one for int8.
                if RESCALE and ELEMENT.bits == 4:
                    slot = _slots(sorted_ids_ptr, index, M, True)
                y *= _per_row(tl.load(topk_weights_ptr + tl.maximum(slot, 0)))
            if delta_ptr is not None:
                slot = _slots(sorted_ids_ptr, index, M, True)
                y += epilogue.load_delta(delta_ptr, slot, first_row, BLOCK_N, DELTA)
            y = epilogue.activated(y, ACTIVATION)
            y = epilogue.rounded(y, out_ptr.dtype.element_ty, TARGET)

            # Store.
            slot = _slots(sorted_ids_ptr, index, M, True)
            n = n_block * y.shape[1] + tl.arange(0, y.shape[1])
            inside = (n < OUT.width)[None, :]
            if out_amax_ptr is not None:
                amax = amax_of(tl.where(inside, y, 0.0) if RAGGED else y)
                tl.store(out_amax_ptr + slot * TILE.stripes + n_block, amax, slot >= 0)
            out_start = (slot * split_k + split) * OUT.stride
            offset = out_start[:, None] + operand.swizzled(n, OUT.swizzle)[None, :]
            tl.store(out_ptr + offset, y, (slot >= 0)[:, None] & inside)


_most_stages: dict[tuple[TileGeometry, MatrixLayout, torch.dtype], int] = {}


def grouped(
    x: States,
    out: States,
    gemm: Gemm,
    blocks: Blocks,
    geometry: TileGeometry,
    gpu: Gpu,
    split_k: int = 1,
) -> None:
    """`x` has a row for every token or for every slot. `out` has `split_k` for every slot."""
    tiles, dtype, slots = geometry.tiles, x.values.dtype, len(out.values) // split_k
    element = gemm.matrix.layout.element
    in_bf16 = stays_in_bf16(dtype, element, gpu)
    scales_fit = in_bf16 and element.scale == "float"
    rescale = needs_rescaling(dtype, element, gpu) and not x.rescaled
    key = geometry, gemm.matrix.layout, dtype
    # Triton cannot pipeline a loop that calls `amd.pin` or `amd.fence`.
    stages = 1 if rescale and gpu.variant == "amd" else _most_stages.get(key, tiles.stages)
    tile, options = _launch_settings(geometry, element, gpu, stages, in_bf16)
    try:
        grouped_kernel[(blocks.count * geometry.stripes, split_k)](
            x.values,
            x.amax,
            out.values,
            out.amax,
            weights_of(gemm.matrix, with_exponent=not scales_fit),
            blocks.sorted_ids,
            blocks.experts,
            **gemm.arguments,
            M=slots,
            steps_per_split=ceil_div(geometry.k_steps, split_k),
            X=x.constants(slots // len(x.values)),
            OUT=out.constants(),
            RESCALE=rescale,
            TILE=tile,
            OPERAND=geometry.operand,
            **options,
        )
    except triton.OutOfResources:  # only the compiler knows what a stage takes of shared memory
        if stages == 1:
            raise
        _most_stages[key] = stages - 1
        grouped(x, out, gemm, blocks, geometry, gpu, split_k)


@cache
def _launch_settings(
    geometry: TileGeometry, element: Element, gpu: Gpu, stages: int, in_bf16: bool
) -> tuple[GroupedConstants, dict[str, Any]]:
    tiles = geometry.tiles
    is_fp4 = element.code == "e2m1"  # whose loads LLVM would put in two trips on any card
    needs_fence = gpu.traits.serializes_loads or tiles.warps_split_k or is_fp4
    fence = needs_fence and gpu.variant == "amd" and stages == 1
    tile = GroupedConstants(
        BLOCK_M=tiles.tokens,
        TAIL_M=tiles.tail,
        BLOCK_N=geometry.block_n,
        BLOCK_K=geometry.k_lanes * geometry.k_per_thread,
        K_PER_THREAD=geometry.k_per_thread,
        k_lanes=geometry.k_lanes,
        stripes=geometry.stripes,
        n_warps=1 if tiles.warps_split_k else tiles.warps,
        k_warps=tiles.warps if tiles.warps_split_k else 1,
        wgmma=takes_wgmma(tiles, gpu),
        fence=fence,
        # In wider blocks they would pass through shared memory, at four times the size of codes.
        pin_weights=fence and is_fp4 and gpu.family == "rdna3" and tiles.tokens <= 64,
        flushes=gpu.traits.flushes_fp16 and not in_bf16,
        cache=cache_hint(tiles.stream, gpu),
    )
    options = launch_options(gpu) | {"num_warps": tiles.warps, "num_stages": stages}
    if tiles.registers:
        options["maxnreg"] = tiles.registers
    if gpu.traits.kpack:  # the 16x16 MFMA with eight columns a thread is the operand that we load
        options |= {"matrix_instr_nonkdim": 16, "kpack": gpu.traits.kpack}
    return tile, options
