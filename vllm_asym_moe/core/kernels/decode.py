"""A few tokens: each slot reads its expert's weights by itself, so nothing is sorted.

At each step a thread takes four rows and a run of DEPTH columns. A run lies within one group, so
the scale multiplies its sum and no weight is ever dequantized.
"""

import torch
import triton
import triton.language as tl

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels import activation, amd, launch
from vllm_asym_moe.core.kernels.delta import load_delta
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.routing import Routing, local_expert
from vllm_asym_moe.core.kernels.runs import load_run, run_by_dot2, run_in_float32
from vllm_asym_moe.core.kernels.unpack import PANEL_ROWS, QUADS, load4, panel_start, zero_points
from vllm_asym_moe.core.tiling.cut import run_depth
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, Variant


@triton.jit(
    do_not_specialize=["outputs"],
    do_not_specialize_on_alignment=["ids_ptr", "map_ptr", "weights_ptr"],
)
def decode_kernel(
    x_ptr: tl.tensor,  # int32 [inputs, COLUMNS / 2], X_STRIDE apart: pairs of 16-bit floats
    out_ptr: tl.tensor,  # [outputs, OUT_WIDTH], OUT_STRIDE apart
    codes_ptr: tl.tensor,  # [EXPERTS, PANELS, COLUMNS * BITS / 32, 64], CODE_STRIDES apart
    scale_ptr: tl.tensor,  # [EXPERTS, PANELS, groups, 64], GROUP_STRIDES apart
    zero_ptr: tl.tensor,  # [EXPERTS, PANELS, groups, 16], likewise
    bias_ptr: tl.tensor,  # [EXPERTS, PANELS * 64], or None
    ids_ptr: tl.tensor,  # [slots], or None for a dense layer
    map_ptr: tl.tensor,  # [GLOBAL_EXPERTS], or None
    weights_ptr: tl.tensor,  # [slots] routing weights, or None
    delta_ptr: tl.tensor,  # [slots, any] from an adapter, or None
    outputs: tl.int32,
    code_mask: tl.int32,  # 0x0F0F0F0F; LLVM would merge a constant into each code's own mask
    EXPERTS: tl.constexpr,
    GLOBAL_EXPERTS: tl.constexpr,
    PANELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CODE_STRIDES: tl.constexpr,
    GROUP_STRIDES: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,  # top_k for gate and up, else 1
    SLOTS_PER_OUTPUT: tl.constexpr,  # top_k for down, else 1
    ACTIVATION: tl.constexpr,  # or None
    GATED: tl.constexpr,
    DELTA: tl.constexpr,
    TOKENS: tl.constexpr,  # 1 for experts
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    CACHE: tl.constexpr,
    DOT2: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """A program for each ROWS rows of each TOKENS outputs."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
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
    output = tl.program_id(0) // (PANELS * PANEL_ROWS // ROWS) * TOKENS
    team = tl.arange(0, THREADS) // TEAM_SIZE
    quad = first_quad + tl.arange(0, THREADS) % TEAM_SIZE
    first_run = team % TEAMS_PER_SLOT

    slot = output
    if SLOTS_PER_OUTPUT > 1:
        choice = team // TEAMS_PER_SLOT
        slot = output * SLOTS_PER_OUTPUT + tl.minimum(choice, SLOTS_PER_OUTPUT - 1)
    if weights_ptr is not None:
        weight = tl.load(weights_ptr + slot)  # now, or it would be one more trip to memory
    if delta_ptr is not None:
        once = tl.where(first_run == 0, slot, -1)
        delta = load_delta(delta_ptr, once, (panel * PANEL_ROWS + quad * 4)[:, None], 4, DELTA)
    expert = 0
    if ids_ptr is not None:
        expert = local_expert(ids_ptr, map_ptr, slot, EXPERTS, GLOBAL_EXPERTS)
    if SLOTS_PER_OUTPUT > 1:
        expert = tl.where(choice < SLOTS_PER_OUTPUT, expert, -1)
    if ACTIVATION is not None:  # noqa: SIM102  (the outer test is made at compile time)
        if expert < 0:
            return
    # Idle threads read the first panel, which stays cached, and their sums are dropped below.
    live = expert >= 0
    expert, read_panel = tl.where(live, expert, 0), tl.where(live, panel, 0)
    first_word = panel_start(expert, read_panel, CODE_STRIDES) + quad
    first_group = panel_start(expert, read_panel, GROUP_STRIDES) + quad

    starts, totals = (), ()  # for each token
    for token in tl.static_range(TOKENS):
        source = tl.minimum(slot + token, outputs - 1) if token else slot // SLOTS_PER_INPUT
        starts += (source * (X_STRIDE // 4),)  # type: ignore
        totals += (tl.zeros([THREADS, 4], tl.float32),)  # type: ignore
    for step in tl.range(0, RUNS, TEAMS_PER_SLOT, num_stages=1):
        run = first_run + step
        if RUNS % TEAMS_PER_SLOT:
            run = tl.minimum(run, RUNS - 1)
        group = first_group + run // (GROUP_SIZE // DEPTH) * QUADS
        words = ()  # of int32 [THREADS, 4]
        for i in tl.static_range(WORDS):
            words += (load4(codes_ptr, first_word + (run * WORDS + i) * QUADS, CACHE),)  # type: ignore
        inputs = [load_run(x_ptr, start + run * (DEPTH // 8), DEPTH) for start in starts]  # type: ignore
        scale, zero = load4(scale_ptr, group), tl.load(zero_ptr + group)
        if VARIANT == "amd":  # else LLVM saves registers by loading in several trips
            amd.fence(tl.program_id(0))
        scale, zero = scale.to(tl.float32), zero_points(zero, BITS)

        sums = ()
        for token in tl.static_range(TOKENS):
            if DOT2:
                part = scale * run_by_dot2(words, inputs[token], zero, dtype)
            else:
                part = scale * run_in_float32(words, inputs[token], zero, code_mask, dtype, VARIANT)
            if RUNS % TEAMS_PER_SLOT:
                part = tl.where((first_run + step < RUNS)[:, None], part, 0.0)
            sums += (totals[token] + part,)  # type: ignore
        totals = sums

    for token in tl.static_range(TOKENS):
        total = totals[token]  # type: ignore
        if bias_ptr is not None:
            bias = load4(bias_ptr, (expert * PANELS + read_panel) * QUADS + quad)
            total += tl.where((first_run == 0)[:, None], bias, 0.0)
        if weights_ptr is not None:
            total *= tl.broadcast_to(weight.to(tl.float32), [THREADS])[:, None]
        if delta_ptr is not None:
            total += delta
        if weights_ptr is not None:
            # Selected, not multiplied by zero: a skipped slot's input may be NaN.
            total = tl.where(tl.broadcast_to(live, [THREADS])[:, None], total, 0.0)
        y = tl.reshape(tl.sum(tl.reshape(total, [TEAMS, TEAM_SIZE, 4]), 0), [ROWS])

        first_column = panel * PANEL_ROWS + first_quad * 4
        if GATED:
            gate, up = tl.split(tl.reshape(y, [ROWS // 2, 2]))
            y = activation.gated(gate, up, ACTIVATION)
            first_column //= 2
        elif ACTIVATION is not None:
            y = activation.nonlinear(y, ACTIVATION)
        column = first_column + tl.arange(0, y.shape[0])
        inside = (column < OUT_WIDTH) & (output + token < outputs if token else True)
        tl.store(out_ptr + (output + token) * OUT_STRIDE + column, y.to(dtype), inside)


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
    stripes = layout.panels * PANEL_ROWS.value // tiles.rows
    decode_kernel[(stripes * ceil_div(len(out), tiles.tokens),)](
        x.view(torch.int32),
        out,
        **gemm.arguments,
        **routing.arguments,
        outputs=len(out),
        code_mask=0x0F0F0F0F,
        X_STRIDE=x.stride(0) // 2,
        OUT_WIDTH=out.shape[1],
        OUT_STRIDE=out.stride(0),
        SLOTS_PER_INPUT=slots // len(x),
        SLOTS_PER_OUTPUT=slots // len(out),
        TOKENS=tiles.tokens,
        ROWS=tiles.rows,
        THREADS=tiles.warps * gpu.warp_size,
        DEPTH=run_depth(layout, tiles.depth),
        CACHE=launch.cache_hint(tiles.stream, variant),
        DOT2=variant == "amd" and layout.bits == 4 and gpu.has_dot2(x.dtype),
        num_warps=tiles.warps,
        **launch.options(variant),
    )
