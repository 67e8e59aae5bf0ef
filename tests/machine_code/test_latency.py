"""What takes an AMD card's time besides instructions: launches, trips, waves, strides, padding."""

import math
import re
from dataclasses import replace

import pytest
import torch
import triton
from packaging.version import Version

from testing.absent_gpu import gpu_target
from testing.machine_code import hot_loop
from testing.machine_code.figures import compile_layer, gemms, measure, meta_experts
from tests.kernels.layer import FORMS
from tests.machine_code.cases import combinations
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import Problem
from vllm_asym_moe.tools.bench.cases import PRESETS, random_inputs

MODELS = ["qwen3-30b-a3b", "qwen3.6-35b", "gemma-4"]
ARCHS = ["gfx1201", "gfx942"]
SIMDS_OF_GFX942 = 1216
# At 2,048 tokens an expert of Qwen3.6 has only 64, and the matrix instruction is 16 wide. Even if
# every instruction without a token were skipped, 10.5% would be padding.
MOST_PADDING = {"qwen3-30b-a3b": 0.10, "qwen3.6-35b": 0.12, "gemma-4": 0.10}


def shape_of(model, form):
    return replace(PRESETS[model], **FORMS[form])


def the_commonest(model, form, arch="gfx1201"):
    return (model, form) == (MODELS[0], "int4-bf16")


each_layer = combinations(the_commonest, model=MODELS, form=FORMS)
each_layer_and_card = combinations(the_commonest, model=MODELS, form=FORMS, arch=ARCHS)


@each_layer_and_card
def test_decode_takes_two_launches_and_a_batch_four(model, form, arch):
    def names(tokens):
        launches = compile_layer(arch, shape_of(model, form), tokens)
        return [launch.name.removesuffix("_kernel") for launch in launches]

    assert names(1) == names(4) == ["decode", "decode"]
    assert names(2048) == ["prepare", "grouped", "grouped", "topk_sum"]


@each_layer_and_card
def test_a_step_of_decode_is_one_trip_to_memory(model, form, arch):
    for tokens in (1, 2, 4):
        gate_up, down = map(measure, compile_layer(arch, shape_of(model, form), tokens))
        assert hot_loop.trips(gate_up.body) == 1
        # Without a loop, the body also has the trip for the ids. Gate and up's is a scalar load.
        assert hot_loop.trips(down.body) == (1 if down.listing.loop else 2)


@combinations(
    lambda arch, form, tokens: (arch, tokens) == ("gfx942", 16) and form.endswith("bf16"),
    arch=["gfx942", "gfx950", "gfx90a"],
    form=FORMS,
    tokens=[16, 256, 512],
)
def test_a_step_of_grouped_is_one_trip_on_instinct(arch, form, tokens):
    for launch in gemms(compile_layer(arch, shape_of(MODELS[0], form), tokens)):
        listing = hot_loop.read(launch.kernel)
        assert {hot_loop.trips(loop) for loop in listing.loops} == {1}
        # Gate and up's 16 steps, all other vector loads, and the scalar ones: arguments and expert.
        if launch.arguments["ACTIVATION"] and not launch.arguments["TILE"].TAIL_M:
            assert 15 + hot_loop.trips(listing.instructions) + 2 <= 24


@combinations(
    lambda arch, top_k, mapped: (arch, top_k, mapped) == ("gfx1201", 8, False),
    arch=["gfx1201", "gfx1100", "gfx1151"],
    top_k=[4, 8, 16],
    mapped=[False, True],
)
def test_the_sum_of_a_tokens_slots_is_one_trip(arch, top_k, mapped):
    """Besides the kernel's arguments. With a map, the terms wait for it, and it for the ids."""
    expert_map = torch.empty(256, dtype=torch.int32, device="meta") if mapped else None
    shape = replace(PRESETS[MODELS[0]], top_k=top_k)
    launch = compile_layer(arch, shape, 17, expert_map=expert_map)[-1]
    listing = hot_loop.read(launch.kernel)
    assert (launch.name, listing.loop) == ("topk_sum_kernel", None)
    assert hot_loop.trips(listing.instructions) == (3 if mapped else 1)


@each_layer
def test_one_token_has_a_wave_for_each_simd_of_gfx942(model, form):
    for launch in compile_layer("gfx942", shape_of(model, form), 1):
        assert math.prod(launch.grid) * launch.kernel.metadata.num_warps >= SIMDS_OF_GFX942


@each_layer
def test_no_stride_is_a_multiple_of_2_kib(model, form):
    shape = shape_of(model, form)
    launches = [each for tokens in (1, 2048) for each in compile_layer("gfx1201", shape, tokens)]
    strides = {}
    for index, launch in enumerate(gemms(launches)):
        given = launch.arguments
        for name, quad_bytes in {"codes": 16, "scale": 8, "zero": shape.bits // 2}.items():
            kind, matrix = "code" if name == "codes" else "group", given["MATRIX"]._asdict()
            expert, panel = matrix[f"{kind}_expert_stride"], matrix[f"{kind}_panel_stride"]
            strides[index, name, "panel"] = panel * quad_bytes
            strides[index, name, "expert"] = expert * quad_bytes
            assert getattr(given["weights"], name)[0].nbytes == expert * quad_bytes
    decode_first, _, prepare, first, second, _ = (launch.arguments for launch in launches)
    strides |= {
        "decode's intermediate": 2 * decode_first["OUT"].stride,
        "the input's copy": prepare["COPY"] and 2 * prepare["COPY"].stride,
        "the intermediate": 2 * first["OUT"].stride,
        "the slots' results": 2 * second["OUT"].stride,
    }
    assert [name for name, stride in strides.items() if stride and stride % 2048 == 0] == []

    weights = shape.experts * 3 * shape.hidden * shape.intermediate
    exponents = shape.experts * (2 * shape.intermediate + shape.hidden)
    without_gaps = weights * (shape.bits + (16 + shape.bits) / shape.group_size) / 8 + exponents
    assert 1 < meta_experts(shape).nbytes / without_gaps < 1.01


@each_layer_and_card
def test_little_matrix_work_is_padding_at_2048_tokens(model, form, arch):
    shape = shape_of(model, form)
    slots = random_inputs(shape, 2048, torch.Generator().manual_seed(0))[2].flatten().bincount()
    problem = Problem.of_experts(meta_experts(shape), shape.dtype, shape.top_k)
    step = heuristic_plan(Gpu(arch, gpu_target(arch).warp_size), problem).step_for(2048)
    for launch, tiles in zip(gemms(compile_layer(arch, shape, 2048)), step.tiles, strict=True):
        block, tail = tiles.tokens, tiles.tail
        listing = hot_loop.read(launch.kernel)
        products = {hot_loop.count(loop, "v_wmma|v_mfma") for loop in listing.loops} - {0}
        assert (min(products) * block, listing.spills) == (max(products) * tail, 0)

        rest = slots % block
        multiplied = slots - rest + torch.where(rest > tail, block, tail * (rest > 0))
        assert 1 - slots.sum() / multiplied.sum() < MOST_PADDING[model]


@each_layer_and_card
def test_the_sort_reads_8192_tokens_ids_in_16_steps(model, form, arch):
    prepare = compile_layer(arch, shape_of(model, form), 8192)[0]
    metadata = prepare.kernel.metadata
    loops = hot_loop.read(prepare.kernel).loops
    ids_at_once = [
        metadata.num_warps * metadata.target.warp_size * ids
        for loop in loops
        if (ids := sum(bits * n for bits, n in hot_loop.load_widths(loop).items()) // 32)
    ]
    assert len(ids_at_once) == 2
    assert sum(math.ceil(prepare.arguments["slots"] / ids) for ids in ids_at_once) <= 16


@pytest.mark.parametrize("arch", ARCHS)
def test_only_one_tokens_weights_pass_the_caches(arch):
    def streamed(tokens):
        gate_up = measure(compile_layer(arch, PRESETS[MODELS[0]], tokens)[0])
        return sum(bool(re.search(r"load.*(TH_LOAD_NT| nt\b)", each)) for each in gate_up.body)

    # A step loads four words of codes. Earlier releases of Triton cannot say it.
    assert streamed(1) == (4 if Version(triton.__version__).release >= (3, 8) else 0)
    assert streamed(2) == 0


@pytest.mark.parametrize(("arch", "takes_dot2"), [("gfx90a", False), ("gfx942", True)])
def test_gfx90a_avoids_the_dot_product_that_flushes_small_inputs(arch, takes_dot2):
    for launch in compile_layer(arch, shape_of(MODELS[0], "int4-fp16"), 1):
        assert ("v_dot2" in launch.kernel.asm["amdgcn"]) == takes_dot2
