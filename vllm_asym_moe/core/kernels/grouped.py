"""Many tokens: a program multiplies a block of one expert's slots on the matrix cores.

Weights are operand A and tokens the narrow side. Each warp loads its rows in such an order that the
loaded registers already are the operand, so dequantized weights never pass through shared memory.

But for bf16 on Hopper, the GEMM is in fp16, and each row of weights is scaled into its range.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import activation, launch
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.inputs import Inputs, peak, row_exponents
from vllm_asym_moe.core.kernels.mainloop import multiply
from vllm_asym_moe.core.kernels.operand import dealt_place
from vllm_asym_moe.core.kernels.sort import Blocks
from vllm_asym_moe.core.kernels.unpack import PANEL_ROWS, high_half, panel_start, power_of_two
from vllm_asym_moe.core.tiling.cut import Cut
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import Variant


@triton.jit
def _rounded(y: tl.tensor, dtype: tl.constexpr, VARIANT: tl.constexpr) -> tl.tensor:
    if VARIANT == "amd" and dtype == tl.bfloat16:
        # Add half a unit in the last place, and cut: half the instructions of the plain cast.
        leading = (y.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        return high_half(tl.fma(leading, 2**-8, y).to(tl.int32, bitcast=True), dtype)
    else:
        return y.to(dtype)


@triton.jit
def _slots_at(
    place: tl.tensor, order_ptr: tl.tensor, slots: tl.tensor, CACHE: tl.constexpr
) -> tl.tensor:
    """-1 in spare places."""
    if order_ptr is None:
        return tl.where(place < slots, place, -1)
    else:
        return tl.load(order_ptr + place, cache_modifier=CACHE)


@triton.jit
def _per_token(value: tl.tensor) -> tl.tensor:
    """[TOKENS] -> float32 [TOKENS, 1], computed once and handed to the threads that need it.

    The reduction changes no value. Without it, the compiler has each thread gather for all of its
    tokens, and their addresses spill.
    """
    return tl.max(tl.broadcast_to(value.to(tl.float32)[None, :], [2, value.shape[0]]), 0)[:, None]


@triton.jit(
    do_not_specialize=["slots", "steps_each"], do_not_specialize_on_alignment=["weights_ptr"]
)
def grouped_kernel(
    x_ptr: tl.tensor,  # [inputs, COLUMNS], X_STRIDE apart
    x_peaks_ptr: tl.tensor,  # [inputs, X_PEAKS], or None
    out_ptr: tl.tensor,  # [slots * parts of K, OUT_WIDTH], OUT_STRIDE apart
    out_peaks_ptr: tl.tensor,  # [slots, STRIPES], or None
    codes_ptr: tl.tensor,  # [experts, PANELS, COLUMNS * BITS / 32, 64], CODE_STRIDES apart
    scale_ptr: tl.tensor,  # [experts, PANELS, groups, 64], GROUP_STRIDES apart
    zero_ptr: tl.tensor,  # [experts, PANELS, groups, 16], likewise
    bias_ptr: tl.tensor,  # [experts, PANELS * 64], or None
    exponent_ptr: tl.tensor,  # [experts, PANELS * 64]; None where the GEMM is in bf16
    order_ptr: tl.tensor,  # [blocks, TOKENS] from sort_slots, or None for a dense layer
    blocks_ptr: tl.tensor,  # [blocks] from sort_slots, or None
    weights_ptr: tl.tensor,  # [slots] routing weights, or None
    slots: tl.int32,
    steps_each: tl.int32,  # in a part of K, or 0
    PANELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CODE_STRIDES: tl.constexpr,
    GROUP_STRIDES: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_PEAKS: tl.constexpr,
    X_DEALT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUT_DEALT: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,  # top_k for gate and up, else 1
    ACTIVATION: tl.constexpr,  # or None
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    TAIL: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    LANES: tl.constexpr,  # threads of a warp that share a quad, each with its own columns
    DEPTH: tl.constexpr,
    ADJACENT: tl.constexpr,
    WGMMA: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Grid (blocks * STRIPES, parts of K). A stripe is ROWS rows."""
    STRIPES: tl.constexpr = (PANELS * PANEL_ROWS + ROWS - 1) // ROWS
    RAGGED: tl.constexpr = PANELS * PANEL_ROWS % ROWS != 0
    RESCALE: tl.constexpr = exponent_ptr is not None and x_ptr.dtype.element_ty == tl.bfloat16
    block, stripe = tl.program_id(0) // STRIPES, tl.program_id(0) % STRIPES
    expert = 0
    if blocks_ptr is not None:
        expert = tl.load(blocks_ptr + block)
        if expert < 0:
            return
    first_run, last_run = 0, COLUMNS // DEPTH
    if SPLIT:
        first_run = tl.program_id(1) * steps_each * LANES
        last_run = tl.minimum(first_run + steps_each * LANES, last_run)

    first_row = stripe * ROWS
    panel = first_row // PANEL_ROWS
    codes_ptr += panel_start(expert, panel, CODE_STRIDES) * 4
    scale_ptr += panel_start(expert, panel, GROUP_STRIDES) * 4
    zero_ptr += panel_start(expert, panel, GROUP_STRIDES)
    expert_rows = tl.cast(expert, tl.int64) * (PANELS * PANEL_ROWS)

    # An expert's last block is often mostly spare.
    short = _slots_at(block * TOKENS + TAIL, order_ptr, slots, "") < 0 if TAIL else False
    for SHORT in tl.static_range(2 if TAIL else 1):
        if short == (SHORT == 1):
            place = block * TOKENS + tl.arange(0, TAIL if SHORT else TOKENS)
            slot = _slots_at(place, order_ptr, slots, "")
            source = tl.maximum(slot, 0) // SLOTS_PER_INPUT
            if x_peaks_ptr is not None:
                x_exponent = row_exponents(
                    x_peaks_ptr,
                    source * X_PEAKS,
                    0,
                    X_PEAKS,
                    min(32, triton.next_power_of_2(X_PEAKS)),
                )
            elif RESCALE:
                x_exponent = row_exponents(
                    x_ptr, source * X_STRIDE, first_run * DEPTH, last_run * DEPTH, LANES * DEPTH
                )
            y = multiply(
                x_ptr,
                tl.where(slot < 0, -1, source) * X_STRIDE
                if VARIANT == "hopper"
                else source * X_STRIDE,
                x_exponent if RESCALE else None,
                codes_ptr,
                scale_ptr,
                zero_ptr,
                None if exponent_ptr is None else exponent_ptr + expert_rows + panel * PANEL_ROWS,
                first_row % PANEL_ROWS // 4 if ROWS < PANEL_ROWS else 0,
                PANELS - 1 - panel if RAGGED else PANELS,
                first_run,
                last_run,
                COLUMNS,
                BITS,
                GROUP_SIZE,
                CODE_STRIDES[1],
                GROUP_STRIDES[1],
                ROWS,
                WARPS,
                LANES,
                DEPTH,
                X_DEALT,
                ADJACENT,
                WGMMA,
                VARIANT,
            )

            row = first_row + tl.arange(0, ROWS)
            inside = row < PANELS * PANEL_ROWS if RAGGED else None
            if exponent_ptr is not None:
                y *= power_of_two(tl.load(exponent_ptr + expert_rows + row, inside))[None, :]
            if x_peaks_ptr is not None or RESCALE:
                y *= _per_token(power_of_two(x_exponent))
            if bias_ptr is not None:
                bias = tl.load(bias_ptr + expert_rows + row, inside)
                y += tl.where(first_run == 0, bias, 0.0)[None, :]
            if weights_ptr is not None:
                y *= _per_token(tl.load(weights_ptr + tl.maximum(slot, 0)))
            if GATED:
                gate, up = tl.split(tl.reshape(y, [y.shape[0], ROWS // 2, 2]))
                y = activation.gated(gate, up, ACTIVATION)
            elif ACTIVATION is not None:
                y = activation.nonlinear(y, ACTIVATION)
            y = _rounded(y, out_ptr.dtype.element_ty, VARIANT)

            # Read again, so that the compiler cannot merge: kept through the loop, they spill.
            slot = _slots_at(place, order_ptr, slots, ".ca")
            column = stripe * y.shape[1] + tl.arange(0, y.shape[1])
            inside = (column < OUT_WIDTH)[None, :]
            if out_peaks_ptr is not None:
                largest = peak(tl.where(inside, y, 0.0) if RAGGED else y)
                tl.store(out_peaks_ptr + slot * STRIPES + stripe, largest, slot >= 0)
            target = tl.maximum(slot, 0)
            if SPLIT:
                target = target * tl.num_programs(1) + tl.program_id(1)
            offset = (target * OUT_STRIDE)[:, None] + dealt_place(column, OUT_DEALT)[None, :]
            tl.store(out_ptr + offset, y, (slot >= 0)[:, None] & inside)


def grouped(
    inputs: Inputs, out: Inputs, gemm: Gemm, blocks: Blocks, cut: Cut, gpu: Gpu, variant: Variant
) -> None:
    """`inputs` has a row for every token or for every slot. `out` is filled in its own form."""
    x, tiles = inputs.x, cut.tiles
    parts = cut.parts(blocks.live)
    slots = len(out.x) // parts
    options: dict[str, Any] = launch.options(variant)
    if gpu.family == "cdna":
        # The 16x16 instruction with eight columns to a lane is the operand that the kernel loads.
        options |= {"matrix_instr_nonkdim": 16, "kpack": 1 if gpu.arch == "gfx950" else 2}
    in_bf16 = variant == "hopper" and x.dtype == torch.bfloat16
    grouped_kernel[(blocks.count * cut.stripes, parts)](
        x,
        inputs.peaks,
        out.x,
        out.peaks,
        **gemm.arguments,
        exponent_ptr=None if in_bf16 else gemm.matrix.exponent,
        order_ptr=blocks.order,
        blocks_ptr=blocks.table,
        slots=slots,
        steps_each=ceil_div(cut.steps, parts),
        X_STRIDE=x.stride(0),
        X_PEAKS=0 if inputs.peaks is None else inputs.peaks.shape[1],
        X_DEALT=inputs.dealt,
        OUT_WIDTH=out.x.shape[1],
        OUT_STRIDE=out.x.stride(0),
        OUT_DEALT=out.dealt,
        SLOTS_PER_INPUT=slots // len(x),
        TOKENS=tiles.tokens,
        TAIL=tiles.tail,
        SPLIT=tiles.fill > 0,
        ROWS=cut.rows,
        WARPS=tiles.warps,
        LANES=cut.lanes,
        DEPTH=cut.depth,
        ADJACENT=tiles.adjacent if variant == "hopper" else 16,
        WGMMA=gpu.arch == "sm_90" and tiles.warps >= 4 and tiles.tokens >= 16,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **({"maxnreg": tiles.regs} if tiles.regs else {}),
        **options,
    )
