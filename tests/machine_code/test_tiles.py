"""Every tile that `tune` offers, or that a tuning file may hold, compiles."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch

from testing.absent_gpu import gpu_target
from testing.machine_code.figures import compile_layer, gemms, meta_experts
from tests.kernels.layer import FORMS, FP4_FORMS
from tests.machine_code.cases import skip_where_triton_lacks
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import FILLS, DecodeTiles, GroupedTiles, Plan, Problem, Step
from vllm_asym_moe.core.tiling.space import check_plan
from vllm_asym_moe.tools.bench.cases import LayerShape

SHAPE = LayerShape(experts=16, top_k=2, hidden=2048, intermediate=1024, group_size=128)
ARCHS = ["gfx1201", "gfx1100", "gfx90a", "gfx942", "gfx950", "gfx906", "gfx1030", "sm_90"]


def plan_of(*tiles, variant="amd"):
    return Plan(variant, (Step(1, tiles),))


@pytest.mark.parametrize(("arch", "dtype"), [("gfx90a", torch.half), ("gfx1201", torch.bfloat16)])
def test_two_stages_compile_where_down_rescales_its_inputs(arch, dtype):
    tiles = GroupedTiles(16, 1, 16, stages=2)
    launches = compile_layer(arch, replace(SHAPE, dtype=dtype), 16, plan=plan_of(tiles, tiles))
    assert [launch.arguments["RESCALE"] for launch in gemms(launches)] == [False, True]


def test_stages_give_way_where_shared_memory_does_not_hold_them():
    """Each stage but the last takes 32 KiB of gfx942's 64."""
    tiles = GroupedTiles(64, 1, 64, stages=4)
    gate_up, _ = gemms(compile_layer("gfx942", SHAPE, 16, plan=plan_of(tiles, tiles)))
    assert 1 < gate_up.kernel.metadata.num_stages < 4


def test_results_that_shared_memory_cannot_hold_are_refused():
    tiles = GroupedTiles(128, 8, 16)
    with pytest.raises(ValueError, match="shared memory"):
        compile_layer("gfx906", SHAPE, 16, plan=plan_of(tiles, tiles, variant="portable"))


def draw_tiles(draw, kernel, tokens):
    stream = draw([False, True])
    if kernel == "decode":
        sizes = draw([4, 8, 16, 32, 64]), draw([1, 2, 4, 8, 16]), draw([16, 32])
        return DecodeTiles(*sizes, stream=stream)
    sizes = tokens, draw([1, 2, 4, 8]), draw([16, 32, 64]), draw([1, 2, 3, 4])
    tail = draw([width for width in (0, 16, 32, 64) if width < tokens])
    return GroupedTiles(*sizes, tail, draw(FILLS), stream, warps_split_k=draw([False, True]))


@pytest.mark.release
@pytest.mark.parametrize(("arch", "seed"), list(product(ARCHS, range(10))))
def test_a_drawn_plan(arch, seed):
    gpu = Gpu(arch, gpu_target(arch).warp_size)
    skip_where_triton_lacks(arch)
    draw = random.Random(f"{arch} {seed}").choice
    if seed < 6:
        shape = replace(SHAPE, **FORMS[draw(sorted(FORMS))] | {"group_size": 128})
    else:
        shape = replace(SHAPE, **FP4_FORMS[draw(sorted(FP4_FORMS))])
    problem = Problem.of_experts(meta_experts(shape), shape.dtype, shape.top_k)
    kernel, tokens = "grouped" if seed % 6 else "decode", draw([16, 16, 32, 64, 128])
    while True:
        plan = plan_of(*(draw_tiles(draw, kernel, tokens) for _ in range(2)), variant=gpu.variant)
        try:
            check_plan(gpu, problem, plan)
        except ValueError:
            continue
        assert len(gemms(compile_layer(arch, shape, 16, plan=plan))) == 2
        return
