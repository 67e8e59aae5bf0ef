"""A few tokens: each slot reads its expert's weights by itself, so nothing is sorted.

At each step a thread takes a quad of rows and a run of columns. A scale multiplies the sum of
its group's columns in the run, so no weight is ever dequantized.

A team of BLOCK_N / 4 threads covers the program's rows. The teams divide among themselves the slots
that add up to one output, and then each slot's runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import amd, decoder, epilogue, scales
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.integers import zero_points
from vllm_asym_moe.core.kernels.routing import Routing, frame_of, local_id
from vllm_asym_moe.core.kernels.states import States
from vllm_asym_moe.core.kernels.target import cache_hint, launch_options
from vllm_asym_moe.core.kernels.unpack import (
    PANEL_ROWS,
    QUADS,
    Weights,
    code_offset,
    group_of,
    group_offset,
    load4,
    split4,
    weights_of,
)
from vllm_asym_moe.core.tiling.geometry import run_length
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles


class DecodeConstants(NamedTuple):
    BLOCK_M: int  # 1 for experts
    BLOCK_N: int
    K_PER_THREAD: int  # the length of a run
    threads: int
    teams_per_slot: int
    cache: str
    dot2: bool


@triton.jit
def _load_run(x_ptr: tl.tensor, first: tl.tensor, K_PER_THREAD: tl.constexpr) -> tl.tuple:
    """K_PER_THREAD / 2 of int32 [T], with two inputs in each. `first` counts in eights."""
    x = ()
    for i in tl.static_range(K_PER_THREAD // 8):
        x += split4(load4(x_ptr, first + i))
    return x


@triton.jit
def _part(run: tl.tuple, INDEX: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    SIZE: tl.constexpr = len(run) // PARTS
    return run[INDEX * SIZE : (INDEX + 1) * SIZE]


@triton.jit
def _sum_runs(
    x_ptr: tl.tensor,
    x_starts: tl.tuple,  # BLOCK_M of them: where each token's row starts, in eights
    weights: Weights,
    first_word: tl.tensor,  # [threads]: where each thread's quad starts in the codes
    first_group: tl.tensor,  # [threads]: and in the scales and zero points
    first_run: tl.tensor,  # [threads]
    code_mask: tl.tensor,
    dtype: tl.constexpr,
    MATRIX: tl.constexpr,
    ELEMENT: tl.constexpr,
    TILE: tl.constexpr,
    TARGET: tl.constexpr,
) -> tl.tuple:
    """The loop over K. Returns BLOCK_M of float32 [threads, 4]."""
    BLOCK_M: tl.constexpr = TILE.BLOCK_M
    THREADS: tl.constexpr = TILE.threads
    K_PER_THREAD: tl.constexpr = TILE.K_PER_THREAD
    RUNS: tl.constexpr = MATRIX.K // K_PER_THREAD
    RAGGED: tl.constexpr = RUNS % TILE.teams_per_slot != 0
    WORDS: tl.constexpr = K_PER_THREAD * ELEMENT.bits // 32  # in a run
    GROUPS: tl.constexpr = max(1, K_PER_THREAD // MATRIX.group_size)  # that it touches
    EIGHTS: tl.constexpr = K_PER_THREAD // 8
    CACHE: tl.constexpr = TILE.cache

    totals = [tl.zeros([THREADS, 4], tl.float32) for _ in x_starts]
    for step in tl.range(0, RUNS, TILE.teams_per_slot, num_stages=1):
        run = first_run + step
        if RAGGED:
            run = tl.minimum(run, RUNS - 1)
        group = first_group + group_of(run, K_PER_THREAD, MATRIX) * QUADS
        words = ()  # of int32 [threads, 4]
        for i in tl.static_range(WORDS):
            words += (load4(weights.codes, first_word + (run * WORDS + i) * QUADS, CACHE),)  # type: ignore
        xs = [_load_run(x_ptr, start + run * EIGHTS, K_PER_THREAD) for start in x_starts]
        held = ()  # of [threads, 4]
        for g in tl.static_range(GROUPS):
            held += (load4(weights.scale, group + g * QUADS),)  # type: ignore
        zero = tl.load(weights.zero + group) if ELEMENT.has_zero else None
        if TARGET.schedules:
            amd.fence()
        scale = [scales.in_float32(each, ELEMENT) for each in held]  # type: ignore
        zeros = zero_points(zero, ELEMENT.bits) if ELEMENT.has_zero else None

        sums = ()
        for m in tl.static_range(BLOCK_M):
            total = totals[m]
            for g in tl.static_range(GROUPS):
                codes, x = _part(words, g, GROUPS), _part(xs[m], g, GROUPS)
                dot = decoder.dot(codes, x, zeros, code_mask, dtype, TILE, ELEMENT, TARGET)
                term = scale[g] * dot
                if RAGGED:
                    term = tl.where((first_run + step < RUNS)[:, None], term, 0.0)
                total += term
            sums += (total,)  # type: ignore
        totals = sums  # type: ignore
    return totals


@triton.jit(
    do_not_specialize=["M"],
    do_not_specialize_on_alignment=["ids_ptr", "map_ptr", "topk_weights_ptr"],
)
def decode_kernel(
    x_ptr: tl.tensor,  # int32 [tokens or slots, K / 2]: pairs of 16-bit floats
    out_ptr: tl.tensor,  # [M, OUT.width]
    weights: Weights,
    ids_ptr: tl.tensor,  # [slots], or None for a dense layer
    map_ptr: tl.tensor,  # [EXPERTS.total], or None
    frames_ptr: tl.tensor,  # [EXPERTS.local], or None
    topk_weights_ptr: tl.tensor,  # [slots], for down; else None
    delta_ptr: tl.tensor,  # [slots, any] from an adapter, or None
    M: tl.int32,
    code_mask: tl.int32,  # 0x0F0F0F0F; LLVM would merge a constant into each code's own mask
    X: tl.constexpr,  # StateConstants
    OUT: tl.constexpr,
    MATRIX: tl.constexpr,
    ELEMENT: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,  # or None
    DELTA: tl.constexpr,  # or None
    IS_GATE_UP: tl.constexpr,
    TILE: tl.constexpr,  # DecodeConstants
    TARGET: tl.constexpr,
) -> None:
    """A program for each BLOCK_M x BLOCK_N of the output."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    BLOCK_M: tl.constexpr = TILE.BLOCK_M
    BLOCK_N: tl.constexpr = TILE.BLOCK_N
    THREADS: tl.constexpr = TILE.threads
    TEAM_SIZE: tl.constexpr = BLOCK_N // 4
    SUMMED: tl.constexpr = OUT.slots_per_row

    # Find each thread's rows. Programs of one panel share cache lines. Their ids lie `panels`
    # apart, which as a rule puts them on one chiplet of an Instinct card, behind one L2 cache.
    panel = tl.program_id(0) % MATRIX.panels
    first_quad = tl.program_id(0) // MATRIX.panels * TEAM_SIZE % QUADS
    first_m = tl.program_id(0) // (MATRIX.N // BLOCK_N) * BLOCK_M
    team = tl.arange(0, THREADS) // TEAM_SIZE
    quad = first_quad + tl.arange(0, THREADS) % TEAM_SIZE
    first_run = team % TILE.teams_per_slot

    # Find its slot and expert. The epilogue's loads start now, to share this trip to memory.
    slot = first_m
    if SUMMED > 1:
        choice = team // TILE.teams_per_slot
        slot = first_m * SUMMED + tl.minimum(choice, SUMMED - 1)
    if topk_weights_ptr is not None:
        topk_weight = tl.load(topk_weights_ptr + slot)
    if delta_ptr is not None:
        once = tl.where(first_run == 0, slot, -1)
        first_row = (panel * PANEL_ROWS + quad * 4)[:, None]
        delta = epilogue.load_delta(delta_ptr, once, first_row, 4, DELTA)
    expert = 0
    if ids_ptr is not None:
        expert = frame_of(local_id(tl.load(ids_ptr + slot), map_ptr, EXPERTS), frames_ptr)
    if SUMMED > 1:
        expert = tl.where(choice < SUMMED, expert, -1)
    if IS_GATE_UP and expert < 0:
        return

    # Multiply. Idle threads read the first panel, which stays cached, and their sums are dropped.
    live = expert >= 0
    expert, read_panel = tl.where(live, expert, 0), tl.where(live, panel, 0)
    first_word = code_offset(expert, read_panel, MATRIX) + quad
    first_group = group_offset(expert, read_panel, MATRIX) + quad
    x_starts = ()
    for m in tl.static_range(BLOCK_M):
        x_row = tl.minimum(slot + m, M - 1) if m else slot // X.slots_per_row
        x_starts += (x_row * (X.stride // 8),)  # type: ignore
    row_scale = 1.0
    if weights.row_scale is not None:
        row_scale = load4(weights.row_scale, (expert * MATRIX.panels + read_panel) * QUADS + quad)
    where = first_word, first_group, first_run
    totals = _sum_runs(
        x_ptr, x_starts, weights, *where, code_mask, dtype, MATRIX, ELEMENT, TILE, TARGET
    )

    # Finish each thread's sum, add up the teams', and store.
    for m in tl.static_range(BLOCK_M):
        total = decoder.restored(totals[m], ELEMENT) * row_scale
        if weights.bias is not None:
            bias = load4(weights.bias, (expert * MATRIX.panels + read_panel) * QUADS + quad)
            total += tl.where((first_run == 0)[:, None], bias, 0.0)
        if topk_weights_ptr is not None:
            total *= tl.broadcast_to(topk_weight.to(tl.float32), [THREADS])[:, None]
        if delta_ptr is not None:
            total += delta
        if topk_weights_ptr is not None:
            # Selected, not multiplied by zero: a skipped slot's input may be NaN.
            total = tl.where(tl.broadcast_to(live, [THREADS])[:, None], total, 0.0)
        y = tl.sum(tl.reshape(total, [THREADS // TEAM_SIZE, TEAM_SIZE, 4]), 0)
        first_n = panel * PANEL_ROWS + first_quad * 4
        y = epilogue.activated(tl.reshape(y, [BLOCK_N]), ACTIVATION)
        n = first_n // (BLOCK_N // y.shape[0]) + tl.arange(0, y.shape[0])
        inside = (n < OUT.width) & (first_m + m < M if m else True)
        tl.store(out_ptr + (first_m + m) * OUT.stride + n, y.to(dtype), inside)


def decode(
    x: torch.Tensor, out: torch.Tensor, gemm: Gemm, routing: Routing, tiles: DecodeTiles, gpu: Gpu
) -> None:
    """`x` and `out` each have a row for every token or for every slot."""
    layout, slots = gemm.matrix.layout, max(len(x), len(out))
    threads, summed = tiles.warps * gpu.warp_size, slots // len(out)
    stripes = layout.panels * PANEL_ROWS.value // tiles.rows
    decode_kernel[(stripes * ceil_div(len(out), tiles.tokens),)](
        x.view(torch.int32),
        out,
        weights_of(gemm.matrix),
        **gemm.arguments,
        **routing.arguments,
        frames_ptr=routing.frames,
        M=len(out),
        code_mask=0x0F0F0F0F,
        X=States(x).constants(slots // len(x)),
        OUT=States(out).constants(summed),
        IS_GATE_UP=gemm.activation is not None,
        TILE=DecodeConstants(
            BLOCK_M=tiles.tokens,
            BLOCK_N=tiles.rows,
            K_PER_THREAD=run_length(layout, tiles.depth),
            threads=threads,
            teams_per_slot=threads // (tiles.rows // 4) // summed,
            cache=cache_hint(tiles.stream, gpu),
            dot2=gpu.has_dot2(x.dtype),
        ),
        num_warps=tiles.warps,
        **launch_options(gpu),
    )
