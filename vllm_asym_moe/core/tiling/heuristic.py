"""The plan that serves where no tuned one is known."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import torch

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.element import INT4
from vllm_asym_moe.core.layout import PANEL_QUADS, PANEL_ROWS
from vllm_asym_moe.core.tiling import space
from vllm_asym_moe.core.tiling.geometry import geometry_of, run_length
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import (
    DecodeTiles,
    DequantizeTiles,
    GroupedTiles,
    Plan,
    Problem,
    Step,
)

MAX_DECODE_TOKENS = 16
# The fastest on an H100 over four models' shapes, for int4 in bf16.
_HOPPER = {
    8: GroupedTiles(8, 4, 32, stages=1, stream=True, registers=72),
    16: GroupedTiles(16, 4, 32, stages=3),
    32: GroupedTiles(32, 4, 16, stages=4, registers=96),
    64: GroupedTiles(64, 4, 16, stages=4, registers=128),
    128: GroupedTiles(128, 4, 16, stages=4),
}


def heuristic_plan(gpu: Gpu, problem: Problem, torch_gemm: bool = True) -> Plan:
    steps = list(_dense_steps(gpu, problem) if problem.dense else _expert_steps(gpu, problem))
    if torch_gemm and space.can_dequantize(gpu, problem):
        last = Step(gpu.traits.gemm_from, (DequantizeTiles(),))
        steps = [*(step for step in steps if step.min_tokens < last.min_tokens), last]
    distinct = (next(same) for _, same in groupby(steps, lambda step: step.tiles))
    return Plan(gpu.variant, tuple(distinct))


def _expert_steps(gpu: Gpu, problem: Problem) -> Iterator[Step]:
    """Decode while few tokens share an expert, then blocks that grow with an expert's share."""
    tokens_per_slot_each = problem.global_experts / problem.top_k
    # Decode reads an expert once for each slot: at 0.5 tokens for each expert, that is 25% more
    # than `grouped` reads. Hopper has no dot2, so there arithmetic ends it sooner.
    last_decode = int(tokens_per_slot_each / (4 if gpu.variant == "hopper" else 2))
    last_decode = min(max(1, last_decode), MAX_DECODE_TOKENS)
    for tokens in (tokens for tokens in (1, 2, 4) if tokens <= last_decode):
        yield Step(tokens, tuple(decode_tiles(gpu, problem, i, tokens) for i in (0, 1)))
    start = last_decode + 1
    for block, most_slots in _blocks(gpu).items():
        yield Step(start, tuple(grouped_tiles(gpu, problem, i, start, block) for i in (0, 1)))
        start = max(start, int(most_slots * tokens_per_slot_each)) + 1


def _blocks(gpu: Gpu) -> dict[int, int]:
    """Each size of block, and up to how many slots of an average expert it serves.

    Routing is uneven, so many experts overflow a block before the average one does.
    """
    if gpu.variant == "hopper":
        return {8: 4, 16: 12, 32: 24, 64: 72, 128: 0}
    return {16: 0} if gpu.family == "other" else {16: 12, 32: 24, 64: 0}


def _dense_steps(gpu: Gpu, problem: Problem) -> Iterator[Step]:
    """One launch up to four tokens; then K is split until the tokens alone fill the card."""
    (layout,) = problem.matrices

    def filled_from(tiles: GroupedTiles, programs: int) -> int:
        return tiles.tokens * (ceil_div(programs, geometry_of(layout, tiles, gpu).stripes) - 1) + 1

    for start, tokens in ((1, 1), (2, 2), (3, 4)):
        yield Step(start, (decode_tiles(gpu, problem, 0, tokens),))
    narrow, start = grouped_tiles(gpu, problem, 0, 5, 16), 5
    if gpu.variant == "amd" and narrow.fill and not narrow.warps_split_k:
        # So small a matrix stays in the cache, and its partial sums would outweigh it.
        yield Step(start, (replace(decode_tiles(gpu, problem, 0, 4), stream=False),))
        start = MAX_DECODE_TOKENS + 1
    yield Step(start, (narrow,))
    if gpu.family == "other":
        return

    # The partial sums of wide blocks cost more than unpacking the weights again for each narrow
    # one, until each wave has about eight steps to do.
    wave_steps = narrow.warps * geometry_of(layout, narrow, gpu).k_steps
    start = max(start + 1, 17, filled_from(narrow, 8 * gpu.waves // wave_steps))
    wide = grouped_tiles(gpu, problem, 0, start, 64)
    if (full := filled_from(wide, gpu.compute_units)) > start:
        yield Step(start, (wide,))
    yield Step(start := max(start, full), (replace(wide, fill=0),))
    if gpu.variant == "hopper":
        widest = _widest(gpu, problem, 0, 128)
        yield Step(max(start, filled_from(widest, 3 * gpu.compute_units)) + 1, (widest,))


def decode_tiles(gpu: Gpu, problem: Problem, index: int, tokens: int) -> DecodeTiles:
    """The decode kernel's tiles for `problem.matrices[index]`."""
    layout, summed = problem.matrices[index], problem.summed_slots(index)
    outputs = 1 if problem.dense else tokens * problem.top_k // summed
    runs = layout.padded_columns // run_length(layout, 32)

    def merit(tiles: DecodeTiles) -> tuple[float, ...]:
        programs = outputs * layout.panels * PANEL_ROWS // tiles.rows
        threads = tiles.warps * gpu.warp_size
        teams = threads // (tiles.rows // 4)
        steps = ceil_div(runs, teams // summed)
        busy = runs * summed / (steps * teams)
        if gpu.family == "interpreter":  # its time goes by operations, whatever their size
            return tiles.rows, -steps, -threads
        if gpu.variant == "hopper":  # as timed: several programs of eight warps for each SM
            most_rows = 32 if layout.rows < 8192 else 64
            some, several = (min(programs, each * gpu.compute_units) for each in (0.95, 2.5))
            return (
                some,
                tiles.rows >= 16,
                several,
                tiles.rows <= most_rows,
                tiles.rows,
                -abs(tiles.warps - 8),
            )
        # Fill the card; then read whole cache lines; then keep threads busy; then have many.
        filled = min(programs, 0.8 * gpu.compute_units)
        waves = min(programs * tiles.warps * busy, gpu.waves)
        return filled, waves, tiles.rows, threads <= 512, min(busy, 0.85), min(steps, 3), threads

    legal = space.decode_tiles(gpu, problem, index)
    if not legal:
        raise ValueError(
            f"topk_ids may choose at most {space.MAX_THREADS // 2} experts for a token"
        )
    best = max(legal, key=merit)
    # Where even one run for each thread leaves SIMDs idle, twice the threads take half a run each.
    most_waves = outputs * layout.panels * PANEL_QUADS * summed * runs // gpu.warp_size
    halved = replace(best, warps=min(16, 2 * best.warps), depth=16)
    if gpu.family == "cdna" and most_waves < gpu.waves and halved.warps > best.warps:
        best = halved
    is_lean = gpu.variant == "hopper" or (layout.element.bits == 4 and gpu.has_dot2(problem.dtype))
    if problem.dense and tokens >= (2 if gpu.family == "other" else 4) and not is_lean:
        best = replace(best, depth=16)  # a whole run's weights, kept for each token, would spill
        if gpu.family == "other":  # with more warps, gfx906 halves each one's registers
            best = replace(best, warps=min(best.warps, 4))
    # With several tokens, the cache saves reading twice an expert that two of them chose. And
    # narrower tiles than 32 rows share their cache lines with other programs.
    stream = gpu.variant == "amd" and (problem.dense or tokens == 1) and best.rows >= 32
    return replace(best, tokens=tokens if problem.dense else 1, stream=stream)


def grouped_tiles(gpu: Gpu, problem: Problem, index: int, tokens: int, block: int) -> GroupedTiles:
    """The grouped kernel's tiles for `problem.matrices[index]` at `tokens`, in such blocks."""
    layout = problem.matrices[index]
    slots = tokens * problem.top_k * problem.local_experts // problem.global_experts
    blocks = max(min(slots, problem.local_experts), ceil_div(slots, block), 1)

    def programs(tiles: GroupedTiles) -> int:
        return blocks * geometry_of(layout, tiles, gpu).stripes

    def split(tiles: GroupedTiles, fill: int) -> GroupedTiles:
        return replace(tiles, fill=fill) if programs(tiles) < fill * gpu.compute_units else tiles

    tiles = _widest(gpu, problem, index, block)
    if problem.dense:
        if block <= 16:  # many small programs need few splits of K
            tiles = GroupedTiles(block, 2 if gpu.variant == "hopper" else 1, tiles.depth)
        if block <= 16 and gpu.variant == "amd" and programs(tiles) < gpu.waves:
            # Warps that split K leave a quarter of the partial sums, and of the programs.
            shared = replace(tiles, warps=4, warps_split_k=True)
            most_programs = programs(shared) * geometry_of(layout, shared, gpu).k_steps
            tiles = shared if most_programs >= 0.8 * gpu.compute_units else tiles
        return split(tiles, max(1, gpu.waves // gpu.compute_units // tiles.warps))

    if block >= 64:
        tiles = replace(tiles, tail=block // 4)
    if gpu.variant == "hopper":  # few experts with long rows, as Mixtral has, leave SMs idle
        long = index == 1 and layout.columns >= 4096 and block < 128
        return split(tiles, 16 if block == 8 else 4) if long else tiles
    # Warps share the inputs that they load, but each takes a panel, which leaves fewer programs.
    while block < 64 and tiles.warps > 1 and programs(tiles) < gpu.compute_units:
        tiles = replace(tiles, warps=tiles.warps // 2)
    return tiles


def _widest(gpu: Gpu, problem: Problem, index: int, block: int) -> GroupedTiles:
    """The tiles for work enough to fill the card."""
    layout = problem.matrices[index]
    if gpu.family == "interpreter":
        return GroupedTiles(block, warps=min(8, 2 ** layout.panels.bit_length() // 2), depth=64)
    if gpu.variant == "hopper":
        tiles = _HOPPER[block]
        as_timed = (layout.element, problem.dtype) == (INT4, torch.bfloat16)
        return tiles if as_timed else replace(tiles, registers=0)
    # RDNA3 holds each operand twice, which leaves no registers for long runs beside 64 tokens.
    return GroupedTiles(block, 4, depth=16 if block >= 64 and gpu.family == "rdna3" else 32)
