"""Which tiles are legal for a problem, and which of them tuning may try."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from vllm_asym_moe.core.tiling.cut import run_depth
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Tiles, Variant

MAX_THREADS = 1024


def blocks(gpu: Gpu) -> tuple[int, ...]:
    """The sizes of block that are worth trying."""
    if gpu.variant == "hopper":
        return (8, 16, 32, 64, 128)
    return (16,) if gpu.family == "other" else (16, 32, 64, 128)


def decode_tiles(gpu: Gpu, problem: Problem, index: int) -> list[DecodeTiles]:
    """Every legal cut of `problem.matrices[index]`."""
    tiles = (DecodeTiles(*each) for each in product((64, 32, 16, 8, 4), (1, 2, 4, 8, 16)))
    return [each for each in tiles if not _fault(gpu, problem, gpu.variant, index, each)]


def candidates(gpu: Gpu, problem: Problem, index: int, like: Tiles) -> Sequence[Tiles]:
    """Tiles that may take the place of `like`, for `problem.matrices[index]`."""
    if isinstance(like, DecodeTiles):
        cuts = decode_tiles(gpu, problem, index)
        found = [replace(like, rows=each.rows, warps=each.warps) for each in cuts]
        return found + [replace(like, stream=not like.stream)] * (gpu.variant == "amd")
    layout = problem.matrices[index]
    depths = sorted({run_depth(layout, most) for most in (16, 32, 64)})
    stages = (2, 3, 4) if gpu.variant == "hopper" else (1, 2)
    grouped: list[GroupedTiles] = [
        replace(like, warps=warps, depth=depth, stages=count)
        for warps, depth, count in product((1, 2, 4, 8), depths, stages)
        if warps <= layout.panels
    ]
    if problem.dense:
        return grouped + [replace(like, fill=fill) for fill in (0, 1, 2, 4, 8)]
    return grouped + [replace(like, tail=tail) for tail in (0, 16, 32, 64) if tail < like.tokens]


def check_plan(gpu: Gpu, problem: Problem, plan: Plan) -> None:
    """Raise ValueError if `plan` cannot compute `problem` on `gpu`."""
    if plan.variant not in (gpu.variant, "portable"):
        raise ValueError(f"plan asks for the {plan.variant} variant, which {gpu.arch} cannot run")
    for step in plan.steps:
        if len(step.tiles) != len(problem.matrices):
            raise ValueError(f"plan must give tiles for {len(problem.matrices)} matrices: {step}")
        for index, tiles in enumerate(step.tiles):
            if fault := _fault(gpu, problem, plan.variant, index, tiles):
                raise ValueError(f"plan has {fault}: {tiles}")


def _fault(gpu: Gpu, problem: Problem, variant: Variant, index: int, tiles: Tiles) -> str | None:
    if isinstance(tiles, DecodeTiles):
        threads = tiles.warps * gpu.warp_size  # each summed slot needs one for each quad
        if not problem.summed_slots(index) * tiles.rows // 4 <= threads <= MAX_THREADS:
            return f"too few threads for top_k={problem.top_k}"
        return None if problem.dense or tiles.tokens == 1 else "tokens that share experts in decode"
    if tiles.tokens < 16 and variant != "hopper":
        return "a block narrower than the matrix instruction"
    activated = index + 1 < len(problem.matrices)
    return "a split of K before the activation" if tiles.fill and activated else None
