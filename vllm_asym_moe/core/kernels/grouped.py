"""Many tokens: a program multiplies a block of one expert's slots on the matrix cores.

Weights are operand A and tokens the narrow side. Each warp loads its rows in such an order that the
loaded registers already are the operand, so dequantized weights never pass through shared memory.

Hopper multiplies bf16 as it is. Elsewhere the GEMM is in fp16, into whose range each row of weights
is scaled by a power of two, and each row of inputs that `needs_rescaling`.
"""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import epilogue, launch
from vllm_asym_moe.core.kernels.delta import load_delta
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.inputs import Inputs, needs_rescaling, peak, row_exponents
from vllm_asym_moe.core.kernels.mainloop import multiply
from vllm_asym_moe.core.kernels.operand import dealt_place
from vllm_asym_moe.core.kernels.sort import Blocks
from vllm_asym_moe.core.kernels.unpack import PANEL_ROWS, panel_start, power_of_two
from vllm_asym_moe.core.tiling.cut import Cut, takes_wgmma
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import Variant


@triton.jit
def _slots_at(
    place: tl.tensor, order_ptr: tl.tensor, slots: tl.tensor, CACHE: tl.constexpr
) -> tl.tensor:
    """-1 in spare places."""
    if order_ptr is None:
        return tl.where(place < slots, place, -1)
    else:
        return tl.load(order_ptr + place, cache_modifier=CACHE)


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
    delta_ptr: tl.tensor,  # [slots, any] from an adapter, or None
    slots: tl.int32,
    steps_each: tl.int32,  # in a part of K
    PANELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CODE_STRIDES: tl.constexpr,
    GROUP_STRIDES: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_PEAKS: tl.constexpr,
    RESCALE: tl.constexpr,  # x has yet to be scaled into fp16's range
    OUT_WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUT_DEALT: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,  # top_k for gate and up, else 1
    ACTIVATION: tl.constexpr,  # or None
    GATED: tl.constexpr,
    DELTA: tl.constexpr,
    TOKENS: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    LANES: tl.constexpr,  # threads of a warp that share a quad, each with its own columns
    DEPTH: tl.constexpr,
    WGMMA: tl.constexpr,
    CACHE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Grid (blocks * STRIPES, parts of K). A stripe is ROWS rows."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    PEAKS_AT_ONCE: tl.constexpr = min(32, triton.next_power_of_2(max(X_PEAKS, 1)))
    STRIPES: tl.constexpr = (PANELS * PANEL_ROWS + ROWS - 1) // ROWS
    RAGGED: tl.constexpr = PANELS * PANEL_ROWS % ROWS != 0
    block, stripe = tl.program_id(0) // STRIPES, tl.program_id(0) % STRIPES
    expert = 0
    if blocks_ptr is not None:
        expert = tl.load(blocks_ptr + block)
        if expert < 0:
            return
    part, parts = 0, 1  # peaks are of whole sums, and the constants save registers
    if out_peaks_ptr is None:
        part, parts = tl.program_id(1), tl.num_programs(1)
    first_run = part * steps_each * LANES
    last_run = tl.minimum(first_run + steps_each * LANES, COLUMNS // DEPTH)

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
                x_exponent = row_exponents(x_peaks_ptr, source * X_PEAKS, 0, X_PEAKS, PEAKS_AT_ONCE)
            elif RESCALE:
                x_exponent = row_exponents(
                    x_ptr, source * X_STRIDE, first_run * DEPTH, last_run * DEPTH, LANES * DEPTH
                )
            y = multiply(
                x_ptr,
                tl.where(slot < 0, -1, source) * X_STRIDE,
                x_exponent if RESCALE else None,
                codes_ptr,
                scale_ptr,
                zero_ptr,
                None if exponent_ptr is None else exponent_ptr + expert_rows + panel * PANEL_ROWS,
                first_row % PANEL_ROWS // 4 if ROWS < PANEL_ROWS else 0,
                PANELS - 1 - panel if RAGGED else None,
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
                WGMMA,
                CACHE,
                VARIANT,
            )

            row = first_row + tl.arange(0, ROWS)
            inside = row < PANELS * PANEL_ROWS if RAGGED else None
            if exponent_ptr is not None:
                y *= power_of_two(tl.load(exponent_ptr + expert_rows + row, inside))[None, :]
            if x_peaks_ptr is not None or RESCALE:
                y *= epilogue.per_token(power_of_two(x_exponent))
            if bias_ptr is not None:
                bias = tl.load(bias_ptr + expert_rows + row, inside)
                y += tl.where(part == 0, bias, 0.0)[None, :]
            if weights_ptr is not None:
                if RESCALE and BITS == 4:  # as below; on RDNA4, int8 spills only if it does this
                    slot = _slots_at(place, order_ptr, slots, ".ca")
                y *= epilogue.per_token(tl.load(weights_ptr + tl.maximum(slot, 0)))
            if delta_ptr is not None:
                slot = _slots_at(place, order_ptr, slots, ".ca")  # as below
                y += load_delta(delta_ptr, slot, first_row, ROWS, DELTA)
            y = epilogue.rounded(epilogue.activated(y, ACTIVATION, GATED), dtype, VARIANT)

            # Read again, so that the compiler cannot merge: kept through the loop, they spill.
            slot = _slots_at(place, order_ptr, slots, ".ca")
            column = stripe * y.shape[1] + tl.arange(0, y.shape[1])
            inside = (column < OUT_WIDTH)[None, :]
            if out_peaks_ptr is not None:
                largest = peak(tl.where(inside, y, 0.0) if RAGGED else y)
                tl.store(out_peaks_ptr + slot * STRIPES + stripe, largest, slot >= 0)
            target = slot * parts + part
            offset = (target * OUT_STRIDE)[:, None] + dealt_place(column, OUT_DEALT)[None, :]
            tl.store(out_ptr + offset, y, (slot >= 0)[:, None] & inside)


def grouped(
    inputs: Inputs,
    out: Inputs,
    gemm: Gemm,
    blocks: Blocks,
    cut: Cut,
    gpu: Gpu,
    variant: Variant,
    parts: int = 1,
) -> None:
    """`inputs` has a row for every token or for every slot. `out` has `parts` for every slot."""
    x, tiles = inputs.x, cut.tiles
    slots = len(out.x) // parts
    in_bf16 = variant == "hopper" and x.dtype == torch.bfloat16
    rescale = needs_rescaling(x.dtype, gpu, variant) and not inputs.rescaled
    options = launch.options(variant)
    if tiles.registers:
        options["maxnreg"] = tiles.registers
    if gpu.family == "cdna":
        # The 16x16 instruction with eight columns to a lane is the operand that the kernel loads.
        options |= {"matrix_instr_nonkdim": 16, "kpack": 1 if gpu.arch == "gfx950" else 2}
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
        RESCALE=rescale,
        OUT_WIDTH=out.x.shape[1],
        OUT_STRIDE=out.x.stride(0),
        OUT_DEALT=out.dealt,
        SLOTS_PER_INPUT=slots // len(x),
        TOKENS=tiles.tokens,
        TAIL=tiles.tail,
        ROWS=cut.rows,
        WARPS=tiles.warps,
        LANES=cut.lanes,
        DEPTH=cut.depth,
        WGMMA=takes_wgmma(tiles, gpu),
        CACHE=launch.cache_hint(tiles.stream, variant),
        num_warps=tiles.warps,
        # Triton cannot pipeline a loop that calls `amd.pin`.
        num_stages=1 if rescale and variant == "amd" else tiles.stages,
        **options,
    )
