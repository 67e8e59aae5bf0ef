"""Which tiles are legal for a problem, and which of them tuning may try."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from vllm_asym_moe.core.tiling.geometry import run_length
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import (
    FILLS,
    MEBIBYTES,
    DecodeTiles,
    DequantizeTiles,
    Plan,
    Problem,
    Tiles,
    Variant,
    tails,
)

MAX_THREADS = 1024


def blocks(gpu: Gpu) -> tuple[int, ...]:
    """The sizes of block that are worth trying."""
    if gpu.variant == "hopper":
        return (8, 16, 32, 64, 128)
    return (16,) if gpu.family == "other" else (16, 32, 64, 128)


def decode_tiles(gpu: Gpu, problem: Problem, index: int) -> list[DecodeTiles]:
    """All legal tiles for `problem.matrices[index]`."""
    tiles = (DecodeTiles(*each) for each in product((64, 32, 16, 8, 4), (1, 2, 4, 8, 16)))
    return [each for each in tiles if not _fault(gpu, problem, gpu.variant, index, each)]


def can_dequantize(gpu: Gpu, problem: Problem) -> bool:
    """Torch's GEMM rescales nothing.

    In fp16 it would lose small values on a card that flushes, and weights with e8m0 scales on any.
    """
    loses = gpu.traits.flushes_fp16 or problem.matrices[0].element.scale == "e8m0"
    return problem.dense and not (loses and problem.dtype == torch.float16)


def candidates(gpu: Gpu, problem: Problem, index: int, like: Tiles) -> Sequence[Tiles]:
    """Tiles that may take the place of `like`, for `problem.matrices[index]`."""
    if isinstance(like, DequantizeTiles):
        return [DequantizeTiles(size) for size in MEBIBYTES]
    changes: list[dict[str, Any]] = [{"stream": not like.stream}] * (gpu.variant != "portable")
    if isinstance(like, DecodeTiles):
        changes += ({"rows": t.rows, "warps": t.warps} for t in decode_tiles(gpu, problem, index))
        changes += ({"depth": depth} for depth in (16, 32))
    else:
        layout = problem.matrices[index]
        depths = sorted({run_length(layout, most) for most in (16, 32, 64)})
        stages = (1, 3, 4) if gpu.variant == "hopper" else (1, 2)
        changes += (
            {"warps": warps, "depth": depth, "stages": count, "registers": 0}
            for warps, depth, count in product((1, 2, 4, 8), depths, stages)
            if warps <= layout.panels or like.warps_split_k
        )
        changes += [{"warps_split_k": not like.warps_split_k, "warps": max(2, like.warps)}]
        changes += ({"fill": fill} for fill in FILLS)
        changes += ({"tail": tail} for tail in tails(like.tokens))
    found = dict.fromkeys(replace(like, **change) for change in changes)
    return [tiles for tiles in found if not _fault(gpu, problem, gpu.variant, index, tiles)]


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
    if isinstance(tiles, DequantizeTiles):
        return None if can_dequantize(gpu, problem) else "a step through torch's GEMM"
    if isinstance(tiles, DecodeTiles):
        threads = tiles.warps * gpu.warp_size  # each summed slot needs one for each quad
        if not problem.summed_slots(index) * tiles.rows // 4 <= threads <= MAX_THREADS:
            return f"too few threads for top_k={problem.top_k}"
        return None if problem.dense or tiles.tokens == 1 else "tokens that share experts in decode"
    if (tiles.tokens < 16 or tiles.registers) and variant != "hopper":
        return "a block or a limit on registers that only the hopper variant takes"
    if tiles.warps_split_k and (variant, tiles.tokens) != ("amd", 16):
        return "warps that split K, which only the amd variant has, for blocks of 16"
    result_bytes = tiles.tokens * tiles.warps * gpu.warp_size * (4 if tiles.fill else 2)
    if result_bytes > 2**16 and not gpu.traits.matrix_cores:
        return "more results than this card's shared memory holds"
    activated = index + 1 < len(problem.matrices)
    return "a split of K before the activation" if tiles.fill and activated else None
