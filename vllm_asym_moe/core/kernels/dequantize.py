"""Write some rows of a dense layer's weights out in 16 bits, for torch's GEMM.

A row's own scale would round them. They take only a power of two of it, which keeps the GEMM's
results in range, and the rest is left to multiply those.
"""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import decoder, epilogue, scales
from vllm_asym_moe.core.kernels.integers import zero_points
from vllm_asym_moe.core.kernels.target import launch_options
from vllm_asym_moe.core.kernels.unpack import (
    PANEL_ROWS,
    QUADS,
    Weights,
    code_offset,
    concatenated,
    constants_of,
    group_offset,
    load4,
    power_of_two,
    weights_of,
)
from vllm_asym_moe.core.layout import PackedMatrix
from vllm_asym_moe.core.tiling.gpu import Gpu


@triton.jit(do_not_specialize=["first_panel"])
def dequantize_kernel(
    out_ptr: tl.tensor,  # [some panels * 64, K], STRIDE apart
    rest_ptr: tl.tensor,  # float32 [some panels * 64], or None without row scales
    weights: Weights,
    first_panel: tl.int32,
    STRIDE: tl.constexpr,
    MATRIX: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """A program for each BLOCK_K columns of each panel."""
    PER_WORD: tl.constexpr = 32 // ELEMENT.bits
    WORDS: tl.constexpr = BLOCK_K // PER_WORD  # of a row
    K_BLOCKS: tl.constexpr = (MATRIX.K + BLOCK_K - 1) // BLOCK_K
    panel, k_block = tl.program_id(0) // K_BLOCKS, tl.program_id(0) % K_BLOCKS

    # Each load takes one word of each row of a quad. Words past the end read the last again.
    load = tl.arange(0, WORDS * QUADS)
    word, quad = tl.minimum(k_block * WORDS + load // QUADS, MATRIX.K // PER_WORD - 1), load % QUADS
    group = word * PER_WORD // MATRIX.group_size
    groups = group_offset(0, first_panel + panel, MATRIX) + group * QUADS + quad
    words = load4(weights.codes, code_offset(0, first_panel + panel, MATRIX) + word * QUADS + quad)
    scale = scales.exactly(load4(weights.scale, groups), ELEMENT)
    zero = zero_points(tl.load(weights.zero + groups), ELEMENT.bits) if ELEMENT.has_zero else None
    if rest_ptr is not None:
        row_scale = load4(weights.row_scale, (first_panel + panel) * QUADS + quad)
        power = _exact_power(row_scale)
        scale *= power_of_two(power)
        row = ((panel * QUADS + quad) * 4)[:, None] + tl.arange(0, 4)[None, :]
        tl.store(rest_ptr + row, row_scale * power_of_two(-power), (word == 0)[:, None])

    values = ()
    for column in tl.static_range(PER_WORD):
        value = decoder.value(words, zero, column, ELEMENT, TARGET) * scale
        values += (epilogue.rounded(value, out_ptr.dtype.element_ty, TARGET),)  # type: ignore
    fours = ()
    for i in tl.static_range(0, PER_WORD, 4):
        four = tl.join(tl.join(values[i], values[i + 2]), tl.join(values[i + 1], values[i + 3]))
        fours += (tl.reshape(four, [WORDS * QUADS, 4, 4]),)  # type: ignore
    tile = tl.reshape(concatenated(fours), [WORDS, PANEL_ROWS, PER_WORD])
    tile = tl.reshape(tl.permute(tile, [1, 0, 2]), [PANEL_ROWS, BLOCK_K])

    n = panel * PANEL_ROWS + tl.arange(0, PANEL_ROWS)
    k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)
    tl.store(out_ptr + (n * STRIDE)[:, None] + k[None, :], tile, (k < MATRIX.K)[None, :])


@triton.jit
def _exact_power(row_scale: tl.tensor) -> tl.tensor:
    """The exponent under it, as far as fp16 holds e2m1 times e4m3: 2**-10 to 2688."""
    exponent = (row_scale.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
    return tl.minimum(tl.maximum(exponent, -14), 4)


def dequantize(
    matrix: PackedMatrix, first_panel: int, out: torch.Tensor, rest: torch.Tensor | None, gpu: Gpu
) -> None:
    """`out` holds whole panels, with their padded columns."""
    block_k = 16 * 32 // matrix.layout.element.bits  # one load of codes for each of 256 threads
    programs = len(out) // PANEL_ROWS.value * ceil_div(out.shape[1], block_k)
    dequantize_kernel[(programs,)](
        out,
        rest,
        weights_of(matrix),
        first_panel,
        STRIDE=out.stride(0),
        MATRIX=constants_of(matrix.layout),
        ELEMENT=matrix.layout.element,
        BLOCK_K=block_k,
        num_warps=256 // gpu.warp_size,
        **launch_options(gpu),
    )
