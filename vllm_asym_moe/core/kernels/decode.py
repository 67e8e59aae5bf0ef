"""A few tokens: each slot reads its expert's weights by itself, so nothing is sorted.

At each step a thread takes four rows and a run of DEPTH columns. A run lies within one group, so
the scale multiplies its sum and no weight is ever dequantized.
"""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import activation, amd
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.routing import Routing, local_expert
from vllm_asym_moe.core.kernels.unpack import (
    PANEL_ROWS,
    QUADS,
    high_half,
    load4,
    load_zero_points,
    low_half,
)
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import run_depth
from vllm_asym_moe.core.tiling.plan import DecodeTiles, Variant


@triton.jit
def _split4(t: tl.tensor) -> tuple[tl.tensor, ...]:
    """[T, 4] -> four of [T]"""
    even, odd = tl.split(tl.reshape(t, [t.shape[0], 2, 2]))
    t0, t2 = tl.split(even)
    t1, t3 = tl.split(odd)
    return t0, t1, t2, t3


@triton.jit
def _biased_pair(word: tl.tensor, PAIR: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Two 4-bit codes as the floats 16 + code: each is moved to the top of a mantissa.

    The usual bias of 1024 saves a shift, but cancels badly when a large input meets a weight that
    equals its zero point.
    """
    TOP: tl.constexpr = 3 if dtype == tl.bfloat16 else 6
    SIXTEENS: tl.constexpr = 0x41804180 if dtype == tl.bfloat16 else 0x4C004C00
    moved = word << (TOP - 4 * PAIR) if 4 * PAIR < TOP else word >> (4 * PAIR - TOP)
    return (moved & (0x000F000F << TOP)) | SIXTEENS


@triton.jit
def _run_by_dot2(words: tl.tuple, x: tl.tuple, zero: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """sum((code - zero) * x) as sum((16 + code) * x) - (16 + zero) * sum(x), for 4-bit codes."""
    ones = tl.full(x[0].shape, 0x3F803F80 if dtype == tl.bfloat16 else 0x3C003C00, tl.int32)
    dot = tl.zeros(zero.shape, tl.float32)
    x_sum = tl.zeros(x[0].shape, tl.float32)
    for i in tl.static_range(len(x)):
        dot = amd.dot2(_biased_pair(words[i // 4], i % 4, dtype), x[i][:, None], dot, dtype)
        x_sum = amd.dot2(ones, x[i], x_sum, dtype)
    return dot - (16 + zero).to(tl.float32) * x_sum[:, None]


@triton.jit
def _difference(code: tl.tensor, zero: tl.tensor, AMD: tl.constexpr) -> tl.tensor:
    """code - zero, exactly. In the mantissa of 2**23, an integer is a float unconverted."""
    zero = (zero | 0x4B000000).to(tl.float32, bitcast=True)
    if AMD:  # converts any byte of a word at full rate, which NVIDIA does not
        return code.to(tl.float32) - (zero - 8388608.0)
    else:
        return (code | 0x4B000000).to(tl.float32, bitcast=True) - zero


@triton.jit
def _run_in_float32(
    words: tl.tuple,
    x: tl.tuple,
    zero: tl.tensor,
    code_mask: tl.tensor,
    dtype: tl.constexpr,
    AMD: tl.constexpr,
) -> tl.tensor:
    """sum((code - zero) * x)"""
    PAIRS: tl.constexpr = len(x) // len(words)  # in a word
    dot = tl.zeros(zero.shape, tl.float32)
    for i in tl.static_range(len(x)):
        octets = words[i // PAIRS]
        if PAIRS == 4:  # spread the codes out to a byte each, which one instruction can pick
            octets = (octets >> (i % 2 * 4)) & code_mask
        for half in tl.static_range(2):
            code = (octets >> (i % PAIRS * 2 // PAIRS * 8 + half * 16)) & 0xFF
            value = (high_half(x[i], dtype) if half else low_half(x[i], dtype)).to(tl.float32)
            dot = tl.fma(_difference(code, zero, AMD), value[:, None], dot)
    return dot


@triton.jit(do_not_specialize_on_alignment=["ids_ptr", "map_ptr", "weights_ptr"])
def decode_kernel(
    x_ptr: tl.tensor,  # int32 [inputs, COLUMNS / 2], pairs of 16-bit floats
    out_ptr: tl.tensor,  # [outputs, OUT_WIDTH]
    codes_ptr: tl.tensor,  # [EXPERTS, PANELS, COLUMNS * BITS / 32, 64]
    scale_ptr: tl.tensor,  # [EXPERTS, PANELS, GROUPS, 64]
    zero_ptr: tl.tensor,  # [EXPERTS, PANELS, GROUPS, 16]
    bias_ptr: tl.tensor,  # [EXPERTS, PANELS * 64], or None
    ids_ptr: tl.tensor,  # [slots], or None for a dense layer
    map_ptr: tl.tensor,  # [GLOBAL_EXPERTS], or None
    weights_ptr: tl.tensor,  # [slots] routing weights, or None
    code_mask: tl.int32,  # 0x0F0F0F0F; LLVM would merge a constant into each code's own mask
    EXPERTS: tl.constexpr,
    GLOBAL_EXPERTS: tl.constexpr,
    PANELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,  # top_k for gate and up, else 1
    SLOTS_PER_OUTPUT: tl.constexpr,  # top_k for down, else 1
    ACTIVATION: tl.constexpr,  # or None
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    AMD: tl.constexpr,
    DOT2: tl.constexpr,
) -> None:
    """A program for each ROWS rows of each output."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    GROUPS: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    RUNS: tl.constexpr = COLUMNS // DEPTH
    WORDS: tl.constexpr = DEPTH * BITS // 32  # in a run of DEPTH columns
    # A team of threads covers the program's rows. Teams divide the slots, then the runs.
    TEAM_SIZE: tl.constexpr = ROWS // 4
    TEAMS: tl.constexpr = THREADS // TEAM_SIZE
    TEAMS_PER_SLOT: tl.constexpr = TEAMS // SLOTS_PER_OUTPUT

    # Programs of one panel share cache lines. Their ids lie PANELS apart, which as a rule puts
    # them on the same chiplet of an Instinct card, behind one L2 cache.
    panel = tl.program_id(0) % PANELS
    first_quad = tl.program_id(0) // PANELS * TEAM_SIZE % QUADS
    output = tl.program_id(0) // (PANELS * PANEL_ROWS // ROWS)
    team = tl.arange(0, THREADS) // TEAM_SIZE
    quad = first_quad + tl.arange(0, THREADS) % TEAM_SIZE
    first_run = team % TEAMS_PER_SLOT

    slot = output
    if SLOTS_PER_OUTPUT > 1:
        choice = team // TEAMS_PER_SLOT
        slot = output * SLOTS_PER_OUTPUT + tl.minimum(choice, SLOTS_PER_OUTPUT - 1)
    expert = 0
    if ids_ptr is not None:
        expert = local_expert(ids_ptr, map_ptr, slot, EXPERTS, GLOBAL_EXPERTS)
    if SLOTS_PER_OUTPUT > 1:
        expert = tl.where(choice < SLOTS_PER_OUTPUT, expert, -1)
    if ACTIVATION is not None:  # noqa: SIM102  (the outer test is made at compile time)
        if expert < 0:
            return
    # Idle threads read the first panel, which stays cached, and their sums are dropped below.
    # In int64, because a layer can hold more than 2**31 words.
    place = tl.where(expert >= 0, expert * PANELS + panel, 0).to(tl.int64)
    first_word = place * (RUNS * WORDS * QUADS) + quad
    first_group = place * (GROUPS * QUADS) + quad
    first_input = slot // SLOTS_PER_INPUT * (COLUMNS // 8)

    total = tl.zeros([THREADS, 4], tl.float32)
    for step in tl.range(0, RUNS, TEAMS_PER_SLOT, num_stages=1):
        run = first_run + step
        if RUNS % TEAMS_PER_SLOT:
            run = tl.minimum(run, RUNS - 1)
        group = first_group + run // (GROUP_SIZE // DEPTH) * QUADS
        words, x = (), ()  # of int32 [THREADS, 4], and of int32 [THREADS] with two inputs in each
        for i in tl.static_range(WORDS):
            words += (load4(codes_ptr, first_word + (run * WORDS + i) * QUADS),)  # type: ignore
        for i in tl.static_range(DEPTH // 8):
            x += _split4(load4(x_ptr, first_input + run * (DEPTH // 8) + i))
        scale = load4(scale_ptr, group).to(tl.float32)
        zero = load_zero_points(zero_ptr, group, BITS)

        if DOT2:
            part = scale * _run_by_dot2(words, x, zero, dtype)
        else:
            part = scale * _run_in_float32(words, x, zero, code_mask, dtype, AMD)
        if RUNS % TEAMS_PER_SLOT:
            part = tl.where((first_run + step < RUNS)[:, None], part, 0.0)
        total += part

    if bias_ptr is not None:
        total += tl.where((first_run == 0)[:, None], load4(bias_ptr, place * QUADS + quad), 0.0)
    if weights_ptr is not None:
        weight = tl.broadcast_to(tl.load(weights_ptr + slot).to(tl.float32), [THREADS])
        live = tl.broadcast_to(expert >= 0, [THREADS])
        # Selected, not multiplied by zero: a skipped slot's input may be NaN.
        total = tl.where(live[:, None], total * weight[:, None], 0.0)
    y = tl.reshape(tl.sum(tl.reshape(total, [TEAMS, TEAM_SIZE, 4]), 0), [ROWS])

    first_column = panel * PANEL_ROWS + first_quad * 4
    if GATED:
        gate, up = tl.split(tl.reshape(y, [ROWS // 2, 2]))
        y = activation.gated(gate, up, ACTIVATION)
        first_column //= 2
    elif ACTIVATION is not None:
        y = activation.nonlinear(y, ACTIVATION)
    column = first_column + tl.arange(0, y.shape[0])
    tl.store(out_ptr + output * OUT_WIDTH + column, y.to(dtype), column < OUT_WIDTH)


def decode(
    x: torch.Tensor,
    out: torch.Tensor,
    gemm: Gemm,
    routing: Routing,
    tiles: DecodeTiles,
    gpu: Gpu,
    variant: Variant,
) -> None:
    """`x` and `out` each have a row for every token or for every slot."""
    layout = gemm.matrix.layout
    slots = max(len(x), len(out))
    dot2 = variant == "amd" and layout.bits == 4 and gpu.has_dot2(x.dtype)
    decode_kernel[(layout.panels * PANEL_ROWS.value // tiles.rows * len(out),)](
        x.view(torch.int32),
        out,
        **gemm.arguments,
        **routing.arguments,
        code_mask=0x0F0F0F0F,
        OUT_WIDTH=out.shape[1],
        SLOTS_PER_INPUT=slots // len(x),
        SLOTS_PER_OUTPUT=slots // len(out),
        ROWS=tiles.rows,
        THREADS=tiles.warps * gpu.warp_size,
        DEPTH=run_depth(layout),
        AMD=variant == "amd",
        DOT2=dot2,
        num_warps=tiles.warps,
        **({"extern_libs": amd.EXTERN_LIBS} if dot2 else {}),
    )
