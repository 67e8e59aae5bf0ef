"""A few tokens: each slot reads its expert's weights by itself, so nothing is sorted.

A thread takes four rows and DEPTH columns at each step. Those columns share a group, so

    sum((code - zero) * scale * x) = scale * (sum(code * x) - zero * sum(x))

and no weight is ever dequantized.
"""

import triton
import triton.language as tl

from vllm_asym_moe.core.kernels import activation, amd
from vllm_asym_moe.core.kernels.routing import local_expert
from vllm_asym_moe.core.kernels.unpack import (
    PANEL_ROWS,
    QUADS,
    high_half,
    load4,
    load_zero_points,
    low_half,
)

# The smallest float whose mantissa counts in ones through a 4-bit code. A larger one, such as
# fp16's usual 1024, cancels badly when a large input meets a weight that equals its zero point.
_CODE_BIAS = tl.constexpr(16)


@triton.jit
def _split4(t: tl.tensor) -> tuple[tl.tensor, ...]:
    """[T, 4] -> four of [T]"""
    even, odd = tl.split(tl.reshape(t, [t.shape[0], 2, 2]))
    t0, t2 = tl.split(even)
    t1, t3 = tl.split(odd)
    return t0, t1, t2, t3


@triton.jit
def _biased_pair(word: tl.tensor, PAIR: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Two 4-bit codes as the floats 16 + code: each is moved to the top of a mantissa."""
    TOP: tl.constexpr = 3 if dtype == tl.bfloat16 else 6
    SIXTEENS: tl.constexpr = 0x41804180 if dtype == tl.bfloat16 else 0x4C004C00
    moved = word << (TOP - 4 * PAIR) if 4 * PAIR < TOP else word >> (4 * PAIR - TOP)
    return (moved & (0x000F000F << TOP)) | SIXTEENS


@triton.jit
def _add_pair(
    dot: tl.tensor,  # float32 [T, 4], the running sum(code * x)
    x_sum: tl.tensor,  # float32 [T]
    word: tl.tensor,  # int32 [T, 4]
    x: tl.tensor,  # int32 [T], two inputs
    PAIR: tl.constexpr,
    BITS: tl.constexpr,
    dtype: tl.constexpr,
    DOT2: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if DOT2:
        ones = tl.full(x.shape, 0x3F803F80 if dtype == tl.bfloat16 else 0x3C003C00, tl.int32)
        dot = amd.dot2(_biased_pair(word, PAIR, dtype), x[:, None], dot, dtype)
        x_sum = amd.dot2(ones, x, x_sum, dtype)
    else:
        for half in tl.static_range(2):
            value = (high_half(x, dtype) if half else low_half(x, dtype)).to(tl.float32)
            code = (word >> (PAIR * BITS + 16 * half)) & (2**BITS - 1)
            dot += code.to(tl.float32) * value[:, None]
            x_sum += value
    return dot, x_sum


@triton.jit(do_not_specialize=["ids_ptr", "map_ptr", "weights_ptr"])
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
    DOT2: tl.constexpr,
) -> None:
    """A program for each ROWS rows of each output."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    GROUPS: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    RUNS: tl.constexpr = COLUMNS // DEPTH
    WORDS: tl.constexpr = DEPTH * BITS // 32  # in a run of DEPTH columns
    PAIRS: tl.constexpr = 16 // BITS  # in a word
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
        scale = load4(scale_ptr, group).to(tl.float32)
        zero = load_zero_points(zero_ptr, group, BITS) + (_CODE_BIAS if DOT2 else 0)

        dot = tl.zeros([THREADS, 4], tl.float32)
        x_sum = tl.zeros([THREADS], tl.float32)
        for i in tl.static_range(DEPTH // 8):
            x = _split4(load4(x_ptr, first_input + run * (DEPTH // 8) + i))
            for j in tl.static_range(4 // PAIRS):
                word = load4(codes_ptr, first_word + (run * WORDS + i * (4 // PAIRS) + j) * QUADS)
                for pair in tl.static_range(PAIRS):
                    inputs = x[j * PAIRS + pair]
                    dot, x_sum = _add_pair(dot, x_sum, word, inputs, pair, BITS, dtype, DOT2)

        part = scale * (dot - zero.to(tl.float32) * x_sum[:, None])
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
