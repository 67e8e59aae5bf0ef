"""The plan that serves where no tuned one is known, and the tiles that tuning may try."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby, product

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.layout import PANEL_ROWS, MatrixLayout
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Step, Tiles

MAX_DECODE_TOKENS = 16
_MAX_THREADS = 1024


def run_depth(layout: MatrixLayout, most: int = 32) -> int:
    """Consecutive columns that a thread takes at each step. They must share a group."""
    return math.gcd(most, layout.group_size, layout.padded_columns)


def heuristic_plan(gpu: Gpu, problem: Problem) -> Plan:
    """Decode while few tokens share an expert, then blocks that grow with an expert's share."""
    tokens_per_slot_each = problem.global_experts / problem.top_k
    # Decode reads an expert once for each slot: about 1.25 times the weights at this size.
    last_decode = min(max(1, int(tokens_per_slot_each / 2)), MAX_DECODE_TOKENS)
    matrices = range(len(problem.matrices))
    steps = [
        Step(tokens, tuple(_decode(gpu, problem, index, tokens) for index in matrices))
        for tokens in (1, 4)
        if tokens <= last_decode
    ]
    start = last_decode + 1
    for block in (16, 32, 64) if gpu.family != "other" else (16,):
        steps.append(Step(start, tuple(_grouped(gpu, problem, i, start, block) for i in matrices)))
        # Routing is uneven, so many experts overflow a block before the average one does.
        fill = 1 if problem.global_experts == 1 else 0.75
        start = max(start, int(fill * block * tokens_per_slot_each)) + 1
    distinct = (next(same) for _, same in groupby(steps, lambda step: step.tiles))
    return Plan(gpu.variant, tuple(distinct))


def _decode_candidates(gpu: Gpu, problem: Problem, index: int) -> list[DecodeTiles]:
    """Every legal tile for `problem.matrices[index]`: each summed slot needs a team of threads."""
    return [
        DecodeTiles(rows, warps)
        for rows, warps in product((64, 32, 16, 8, 4), (1, 2, 4, 8, 16))
        if _summed_slots(problem, index) * rows // 4 <= warps * gpu.warp_size <= _MAX_THREADS
    ]


def _grouped_candidates(problem: Problem, index: int, tokens: int) -> list[GroupedTiles]:
    """Tiles worth trying for `problem.matrices[index]`, with blocks of `tokens`."""
    layout = problem.matrices[index]
    depths = sorted({run_depth(layout, most) for most in (16, 32, 64)})
    return [
        GroupedTiles(tokens, warps, depth, stages)
        for warps, depth, stages in product((1, 2, 4, 8), depths, (1, 2))
        if warps <= layout.panels
    ]


def candidates(gpu: Gpu, problem: Problem, index: int, like: Tiles) -> Sequence[Tiles]:
    """Tiles that may take the place of `like`, for `problem.matrices[index]`."""
    by_kernel: dict[str, Callable[[], Sequence[Tiles]]] = {
        "decode": lambda: _decode_candidates(gpu, problem, index),
        "grouped": lambda: _grouped_candidates(problem, index, like.block),
    }
    return by_kernel[like.kernel]()


def check_plan(gpu: Gpu, problem: Problem, plan: Plan) -> None:
    """Raise ValueError if `plan` cannot compute `problem` on `gpu`."""
    if plan.variant not in (gpu.variant, "portable"):
        raise ValueError(f"plan asks for the {plan.variant} variant, which {gpu.arch} cannot run")
    for step in plan.steps:
        if len(step.tiles) != len(problem.matrices):
            raise ValueError(f"plan must give tiles for {len(problem.matrices)} matrices: {step}")
        for index, tiles in enumerate(step.tiles):
            if step.kernel == "decode" and tiles not in _decode_candidates(gpu, problem, index):
                raise ValueError(f"plan has too few threads for top_k={problem.top_k}: {tiles}")


def _summed_slots(problem: Problem, index: int) -> int:
    return problem.top_k if index == 1 else 1


def _decode(gpu: Gpu, problem: Problem, index: int, tokens: int) -> DecodeTiles:
    layout, summed = problem.matrices[index], _summed_slots(problem, index)
    outputs = tokens * problem.top_k // summed
    runs = layout.padded_columns // run_depth(layout)

    def merit(tiles: DecodeTiles) -> tuple[float, ...]:
        programs = outputs * layout.panels * PANEL_ROWS // tiles.rows
        threads = tiles.warps * gpu.warp_size
        teams = threads // (tiles.rows // 4)
        steps = ceil_div(runs, teams // summed)
        busy = runs * summed / (steps * teams)
        if gpu.family == "interpreter":  # its time goes by operations, whatever their size
            return tiles.rows, -steps, -threads
        # Fill the card; then read whole cache lines; then keep threads busy; then have many.
        filled = min(programs, gpu.compute_units)
        return filled, tiles.rows, threads <= 512, min(busy, 0.85), min(steps, 3), threads

    legal = _decode_candidates(gpu, problem, index)
    if not legal:
        raise ValueError(f"topk_ids may choose at most {_MAX_THREADS // 2} experts for a token")
    return max(legal, key=merit)


def _grouped(gpu: Gpu, problem: Problem, index: int, tokens: int, block: int) -> GroupedTiles:
    layout = problem.matrices[index]
    if gpu.family == "interpreter":
        return GroupedTiles(block, warps=min(8, 2 ** layout.panels.bit_length() // 2), depth=64)
    slots = tokens * problem.top_k * problem.local_experts // problem.global_experts
    blocks = max(min(slots, problem.local_experts), ceil_div(slots, block), 1)
    # Warps share the inputs that they load, but each takes a panel, which leaves fewer programs.
    warps = 4
    while block < 64 and warps > 1 and blocks * (layout.panels // warps) < gpu.compute_units:
        warps //= 2
    # RDNA3 holds each operand twice, which leaves no registers for long runs beside 64 tokens.
    return GroupedTiles(block, warps, depth=16 if block == 64 and gpu.family == "rdna3" else 32)
