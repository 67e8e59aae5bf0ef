"""Many tokens: a program multiplies a block of one expert's slots on the matrix cores.

Weights are operand A and tokens the narrow side. Each warp loads one panel in such an order that
the loaded registers already are the operand, so weights never pass through shared memory.

The GEMM is always in fp16, the only 16-bit type with packed arithmetic on these cards. Each
row of weights, and each row of a bf16 input, is scaled into its range by a power of two.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import activation, amd
from vllm_asym_moe.core.kernels.dequantize import dequantize
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.sort import Blocks
from vllm_asym_moe.core.kernels.unpack import (
    PANEL_ROWS,
    QUADS,
    high_half,
    load4,
    load_zero_points,
    power_of_two,
)
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import run_depth
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Variant


@triton.jit
def _as_operand(
    weights: tl.tensor, WARPS: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Relabel registers as [(row of quad, warp, quad), (eight, lane, column of eight)]."""
    PER_WORD: tl.constexpr = weights.shape[2]
    weights = tl.reshape(weights, [DEPTH // 8, 8 // PER_WORD, WARPS, LANES, QUADS, 4, PER_WORD])
    weights = tl.permute(weights, [5, 2, 4, 0, 3, 1, 6])
    return tl.reshape(weights, [WARPS * PANEL_ROWS, LANES * DEPTH])


@triton.jit
def _rounded(y: tl.tensor, dtype: tl.constexpr, AMD: tl.constexpr) -> tl.tensor:
    if AMD and dtype == tl.bfloat16:
        # Add half a unit in the last place, and cut: half the instructions of the plain cast.
        leading = (y.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        return high_half(tl.fma(leading, 2**-8, y).to(tl.int32, bitcast=True), dtype)
    else:
        return y.to(dtype)


@triton.jit
def _slots_of(
    block: tl.tensor,
    order_ptr: tl.tensor,
    slots: tl.tensor,
    TOKENS: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """[TOKENS], -1 in spare places."""
    place = block * TOKENS + tl.arange(0, TOKENS)
    if order_ptr is None:
        return tl.where(place < slots, place, -1)
    else:
        return tl.load(order_ptr + place, cache_modifier=CACHE)


@triton.jit
def _per_token(pointer: tl.tensor, index: tl.tensor) -> tl.tensor:
    """[TOKENS] -> float32 [TOKENS, 1], read once and handed to the threads that need it.

    The reduction changes no value. Without it, the compiler has each thread gather for all of its
    tokens, and their addresses spill.
    """
    value = tl.load(pointer + index).to(tl.float32)
    return tl.max(tl.broadcast_to(value[None, :], [2, value.shape[0]]), 0)[:, None]


@triton.jit(do_not_specialize=["slots"], do_not_specialize_on_alignment=["weights_ptr"])
def grouped_kernel(
    x_ptr: tl.tensor,  # fp16 [inputs, COLUMNS]
    x_factor_ptr: tl.tensor,  # float32 [inputs], what undoes the inputs' scaling; or None
    out_ptr: tl.tensor,  # [slots, OUT_WIDTH]
    codes_ptr: tl.tensor,  # [experts, PANELS, COLUMNS * BITS / 32, 64]
    scale_ptr: tl.tensor,  # [experts, PANELS, GROUPS, 64]
    zero_ptr: tl.tensor,  # [experts, PANELS, GROUPS, 16]
    bias_ptr: tl.tensor,  # [experts, PANELS * 64], or None
    exponent_ptr: tl.tensor,  # [experts, PANELS * 64]
    order_ptr: tl.tensor,  # [blocks, TOKENS] from sort_kernel, or None for a dense layer
    blocks_ptr: tl.tensor,  # [blocks] from sort_kernel, or None
    weights_ptr: tl.tensor,  # [slots] routing weights, or None
    slots: tl.int32,
    PANELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,  # top_k for gate and up, else 1
    ACTIVATION: tl.constexpr,  # or None
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    LANES: tl.constexpr,  # threads of a warp that share four rows, each with its own columns
    DEPTH: tl.constexpr,
    AMD: tl.constexpr,
) -> None:
    """A program for each WARPS panels of each block."""
    GROUPS: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    RUNS: tl.constexpr = COLUMNS // DEPTH
    WORDS: tl.constexpr = DEPTH * BITS // 32  # in a run of DEPTH columns
    THREADS: tl.constexpr = WARPS * LANES * QUADS
    ROWS: tl.constexpr = WARPS * PANEL_ROWS
    STRIPES: tl.constexpr = (PANELS + WARPS - 1) // WARPS

    block, stripe = tl.program_id(0) // STRIPES, tl.program_id(0) % STRIPES
    expert = 0
    if blocks_ptr is not None:
        expert = tl.load(blocks_ptr + block)
        if expert < 0:
            return
    # Spare places in a block read slot 0, and spare warps the last panel: no load needs a mask.
    slot = tl.maximum(_slots_of(block, order_ptr, slots, TOKENS, ""), 0)
    first_panel = stripe * WARPS
    last_warp = PANELS - 1 - first_panel if PANELS % WARPS else WARPS - 1

    # In int64, because a layer can hold more than 2**31 words.
    place = tl.cast(expert * PANELS + first_panel, tl.int64)
    codes_ptr += place * (RUNS * WORDS * PANEL_ROWS)
    scale_ptr += place * (GROUPS * PANEL_ROWS)
    zero_ptr += place * (GROUPS * QUADS)
    exponent_ptr += place * PANEL_ROWS

    thread = tl.arange(0, THREADS)  # (warp, lane, quad)
    warp = tl.minimum(thread // (LANES * QUADS), last_warp)
    lane = thread // QUADS % LANES
    first_group = warp * (GROUPS * QUADS) + thread % QUADS
    into_fp16 = power_of_two(-load4(exponent_ptr, warp * QUADS + thread % QUADS))

    load = tl.arange(0, WORDS * THREADS)  # (word, warp, lane, quad)
    load_warp = tl.minimum(load // (LANES * QUADS) % WARPS, last_warp)
    load_lane = load // QUADS % LANES
    first_word = (load_warp * (RUNS * WORDS) + load // THREADS) * QUADS + load % QUADS

    # The instruction deals columns to lanes eight at a time. Dealing the inputs in another order
    # gives each lane a run of DEPTH consecutive columns, and with that one scale.
    k = tl.arange(0, LANES * DEPTH)
    x_column = k // 8 % LANES * DEPTH + k // (8 * LANES) * 8 + k % 8
    x_offset = (slot // SLOTS_PER_INPUT * COLUMNS)[None, :] + x_column[:, None]

    total = tl.zeros([ROWS, TOKENS], tl.float32)
    for step in range(0, RUNS, LANES):
        if RUNS % LANES:  # lanes past the end read the last run again, against inputs of zero
            run = tl.minimum(step + lane, RUNS - 1)
            load_run = tl.minimum(step + load_lane, RUNS - 1)
            inside = (step * DEPTH + x_column < COLUMNS)[:, None]
            x = tl.load(x_ptr + step * DEPTH + x_offset, inside, 0.0)
        else:
            run, load_run = step + lane, step + load_lane
            x = tl.load(x_ptr + step * DEPTH + x_offset)
        word = load4(codes_ptr, first_word + load_run * (WORDS * QUADS))
        group = first_group + run // (GROUP_SIZE // DEPTH) * QUADS
        scale = (load4(scale_ptr, group).to(tl.float32) * into_fp16).to(tl.float16)
        zero = load_zero_points(zero_ptr, group, BITS)
        weights = dequantize(word, zero, scale, BITS, AMD)
        total = tl.dot(_as_operand(weights, WARPS, LANES, DEPTH), x, total)

    y = tl.reshape(tl.permute(tl.reshape(total, [4, ROWS // 4, TOKENS]), [2, 1, 0]), [TOKENS, ROWS])
    row = tl.arange(0, ROWS)
    inside = first_panel * PANEL_ROWS + row < PANELS * PANEL_ROWS if PANELS % WARPS else None
    y *= power_of_two(tl.load(exponent_ptr + row, inside))[None, :]
    if x_factor_ptr is not None:
        y *= _per_token(x_factor_ptr, slot // SLOTS_PER_INPUT)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + place * PANEL_ROWS + row, inside)[None, :]
    if weights_ptr is not None:
        y *= _per_token(weights_ptr, slot)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [TOKENS, ROWS // 2, 2]))
        y = activation.gated(gate, up, ACTIVATION)
    elif ACTIVATION is not None:
        y = activation.nonlinear(y, ACTIVATION)
    # Read again, in a way that the compiler cannot merge: kept through the loop, they would spill.
    slot = _slots_of(block, order_ptr, slots, TOKENS, ".ca")
    column = stripe * y.shape[1] + tl.arange(0, y.shape[1])
    keep = (slot >= 0)[:, None] & (column < OUT_WIDTH)[None, :]
    target = out_ptr + (tl.maximum(slot, 0) * OUT_WIDTH)[:, None] + column[None, :]
    tl.store(target, _rounded(y, out_ptr.dtype.element_ty, AMD), keep)


def grouped(
    x: torch.Tensor,
    x_factor: torch.Tensor | None,
    out: torch.Tensor,
    gemm: Gemm,
    blocks: Blocks,
    tiles: GroupedTiles,
    gpu: Gpu,
    variant: Variant,
) -> None:
    """`x` is fp16, with a row for every token or for every slot. `out` has one for every slot."""
    layout = gemm.matrix.layout
    options: dict[str, Any] = {"extern_libs": amd.EXTERN_LIBS} if variant == "amd" else {}
    if gpu.family == "cdna":
        # The 16x16 instruction with eight columns to a lane is the operand that the kernel loads.
        options |= {"matrix_instr_nonkdim": 16, "kpack": 1 if gpu.arch == "gfx950" else 2}
    grouped_kernel[(ceil_div(layout.panels, tiles.warps) * blocks.count,)](
        x,
        x_factor,
        out,
        **gemm.arguments,
        exponent_ptr=gemm.matrix.exponent,
        order_ptr=blocks.order,
        blocks_ptr=blocks.table,
        slots=len(out),
        OUT_WIDTH=out.shape[1],
        SLOTS_PER_INPUT=len(out) // len(x),
        TOKENS=tiles.tokens,
        WARPS=tiles.warps,
        LANES=gpu.warp_size // 16,
        DEPTH=run_depth(layout, tiles.depth),
        AMD=variant == "amd",
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **options,
    )
