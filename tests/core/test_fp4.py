"""NVFP4 and MXFP4 through the Python API: the torch path, and the kernels in the interpreter."""

import random
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from testing.machine_code.figures import meta_experts
from testing.oracle import assert_right
from tests.core.test_fused_moe import options, paths
from tests.core.test_plans import GPUS, PLAN, problem_of
from tests.kernels.cached import Model
from tests.kernels.cards import small_plan
from tests.kernels.every_code import assert_exact, every_code
from tests.kernels.layer import BF16, FP4, FP4_FORMS, FP16, RAGGED_FP4, Layer, values
from tests.kernels.lora import LoraLayer
from vllm_asym_moe import fused_moe, pack_experts
from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.kernels import decoder
from vllm_asym_moe.core.layout import MatrixLayout
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.panels import from_panels
from vllm_asym_moe.core.tiling import space
from vllm_asym_moe.core.tiling.geometry import geometry_of
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import DequantizeTiles, Plan, Problem, Step
from vllm_asym_moe.core.tiling.tuning_file import choose_plan, save_plan
from vllm_asym_moe.core.window import plan_window
from vllm_asym_moe.tools.bench.cases import PRESETS, LayerShape

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
each_element = pytest.mark.parametrize("element", FP4)


def shape_of(element, hidden=64, intermediate=64, **changes):
    return LayerShape(2, 2, hidden, intermediate, **FP4[element] | {"dtype": FP16} | changes)


def dense_weight(element, **changes):
    return Layer(replace(shape_of(element, **changes), experts=1), bias=True).weights["up"]


def test_the_oracle_reads_codes_as_compressed_tensors_does():
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    weight, _ = every_code("nvfp4")
    codes = unpack_fp4_from_uint8(weight.packed[1], 64, 64, torch.float64)
    scale = weight.scale[1].double().repeat_interleave(16, 1) * weight.tensor_scale[1, :, None]
    assert torch.equal(values(weight, 1), codes * scale)


@each_element
def test_packing_changes_no_value(element):
    weight, _ = every_code(element)
    for expert in range(weight.num_experts):
        matrix = pack_linear(weight.select(slice(expert, expert + 1)))
        held = from_panels(matrix, 0).dequantize(torch.float64)[0]
        assert torch.equal(held, values(weight, expert))


@pytest.mark.release
@pytest.mark.interpreter
@pytest.mark.parametrize("form", FP4_FORMS)
def test_every_code_and_scale_is_exact_in_the_interpreter(form):
    assert_exact(form, partial(fused_moe, **options("grouped")))


@paths
@pytest.mark.parametrize("form", RAGGED_FP4)
def test_ragged_experts_with_biases(path, form):
    layer = Layer(RAGGED_FP4[form], bias=True)
    x, weights, ids = layer.inputs(1 if path == "decode" else 9)
    y = fused_moe(
        x, layer.experts, weights, ids, activation=layer.shape.activation, **options(path)
    )
    # The interpreter truncates to bf16, so there a single token can exceed the tolerance.
    assert_right(y, layer.exact(x, weights, ids), by_token=path == "torch" or y.dtype != BF16)


@paths
@pytest.mark.parametrize(("element", "group"), [("nvfp4", 48), ("nvfp4", None), ("mxfp4", 16)])
def test_a_dense_layer_in_other_groups(path, element, group):
    weight = dense_weight(element, hidden=160, intermediate=72, group_size=group)
    x = torch.randn(2, 160, generator=torch.Generator().manual_seed(0)).half()
    y = linear(x, pack_linear(weight), **options(path, matrices=1))
    assert_right(y, x.double() @ values(weight, 0).T + weight.bias)


@pytest.mark.interpreter
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("size", [2.0**-8, 2.0**12])
def test_torchs_gemm_keeps_fp16_results_in_range_whatever_the_tensors_scale(size, bias):
    weight = dense_weight("nvfp4", hidden=160, intermediate=72)
    factor, shift = weight.tensor_scale * size, weight.bias * size if bias else None
    weight = replace(weight, tensor_scale=factor, bias=shift)
    x = torch.randn(5, 160, generator=torch.Generator().manual_seed(0)).half()
    y = linear(x, pack_linear(weight), plan=Plan("portable", (Step(1, (DequantizeTiles(),)),)))
    assert_right(y, x.double() @ values(weight, 0).T + (shift if bias else 0))


@paths
@pytest.mark.parametrize(
    ("element", "cut", "group", "lead"),
    [("mxfp4", 48, 16, 0), ("mxfp4", 40, 32, 8), ("nvfp4", 40, 16, 8)],
)
def test_shards_that_split_a_group_add_up(path, element, cut, group, lead):
    layer = LoraLayer(shape_of(element, intermediate=cut + (64 if cut == 48 else 56)))
    inputs, total = layer.inputs(3), 0
    for channels in (slice(0, cut), slice(cut, layer.shape.intermediate)):
        experts, adapter = layer.shard(channels), layer.adapter(*inputs, channels)
        total += fused_moe(
            inputs[0], experts, *inputs[1:], adapter=adapter, **options(path)
        ).float()
    assert (experts.layout.down.group_size, experts.layout.lead) == (group, lead)
    layer.assert_right(total.half(), *inputs)


@paths
@pytest.mark.parametrize(("element", "share"), [("mxfp4", 48), ("mxfp4", 40), ("nvfp4", 24)])
def test_windows_of_a_dense_layer_add_up(path, element, share):
    weight = replace(dense_weight(element, hidden=4 * share), bias=None)
    x = torch.randn(2, 4 * share, generator=torch.Generator().manual_seed(0)).half()
    window, size, total = plan_window(weight.grouping, 4 * share, 4), weight.group_size, 0
    for rank in range(4):
        start, stop = rank * share, (rank + 1) * share
        packed = weight.packed[..., start // 2 : stop // 2]
        scale = weight.scale[..., start // size : -(-stop // size)]
        own = replace(weight, packed=packed, scale=scale, in_features=share, first_column=start)
        matrix, inputs = pack_linear(own, window.layout(64)), window.padded(x[:, start:stop], rank)
        total += linear(inputs, matrix, **options(path, matrices=1)).float()
    assert_right(total.half(), x.double() @ values(weight, 0).T)


@paths
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(1, 12))]
)
def test_seeded_layers_behind_a_cache(path, seed):
    """With or without a gate, biases, reordering, an expert map and adapters."""
    draw = random.Random(seed)
    gated, bias, with_map, lora = (draw.random() < 0.6 for _ in range(4))
    sizes = 8 * draw.randint(8, 20), 8 * draw.randint(4, 12)
    shape = shape_of(list(FP4)[seed % 2], *sizes, gated=gated)
    model = Model(shape, [2, 2], 3, orders=[0, draw.randint(0, 1 + gated)], bias=bias)

    def run(experts, x, *routing, **keywords):
        return fused_moe(x, experts, *routing, **keywords, **options(path))

    for index, layer in enumerate(model.layers):
        model.check(run, index, 1, with_map, lora)
        x, weights, ids = layer.inputs(2)
        y = run(model.cache[index], x, weights, ids, adapter=layer.adapter(x, weights, ids))
        assert_right(y, layer.exact(x, weights, ids))


@pytest.mark.parametrize("name", PRESETS)
@each_element
def test_a_layer_takes_at_most_3_percent_more_than_in_the_file(element, name):
    shape = replace(PRESETS[name], **FP4[element])
    matrices = (2 + shape.gated) * shape.experts
    weights = matrices * shape.hidden * shape.intermediate
    in_file = weights // 2 + weights // shape.group_size + 4 * matrices * (element == "nvfp4")
    assert 1 < meta_experts(shape).nbytes / in_file <= 1.03


@each_element
def test_so_does_a_dense_layer_from_256_rows_and_columns(element):
    shape = shape_of(element)
    for rows, columns in product((256, 576, 4096), range(256, 4097, 32)):
        in_file = rows * columns // 2 + rows * columns // shape.group_size
        layout = MatrixLayout(rows, columns, shape.element, shape.group_size)
        assert layout.nbytes() <= 1.03 * in_file, (rows, columns)


@pytest.mark.parametrize(("element", "octet"), [("nvfp4", 0x7F), ("nvfp4", 0xFF), ("mxfp4", 255)])
def test_a_scale_that_is_not_a_number_is_named(element, octet):
    weights = Layer(shape_of(element)).weights
    weights["up"].scale.view(torch.uint8)[1, 5, 1] = octet
    with pytest.raises(ValueError, match=r"^up: expert 1 has a scale that is not a number"):
        pack_experts(**weights)


@paths
@pytest.mark.parametrize("octet", [0, 70, 102])
def test_a_dead_group_beside_ordinary_ones_is_served(path, octet):
    weight = dense_weight("mxfp4")
    weight.scale.view(torch.uint8)[0, ::2, 1] = octet
    x = torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).half()
    y = linear(x, pack_linear(weight), **options(path, matrices=1))
    assert_right(y, x.double() @ values(weight, 0).T + weight.bias)


def test_a_live_group_that_fp16_cannot_hold_beside_the_others_is_named():
    weights = Layer(shape_of("mxfp4")).weights
    weights["down"].scale.view(torch.uint8)[1, 5] = torch.tensor([135, 110])
    with pytest.raises(ValueError, match=r"^down: in expert 1, row 5 .* 2\*\*24 "):
        pack_experts(**weights)


@pytest.mark.interpreter
@each_element
def test_the_check_at_load_passes_the_kernels_and_not_a_wrong_factor(element, monkeypatch):
    for name in ("heuristic_plan", "choose_plan"):
        monkeypatch.setattr(selfcheck, name, small_plan)
    monkeypatch.setattr(selfcheck, "_checked", {})
    check = partial(selfcheck.check_experts, Layer(shape_of(element)).experts, dtype=FP16, top_k=2)
    assert check().variant == "portable"
    selfcheck._checked.clear()
    monkeypatch.setattr(
        decoder, "restored", lambda y, *rest, f=decoder.restored: f(y, *rest) * 1.02
    )
    with pytest.raises(selfcheck.KernelCheckError, match="decode kernel disagrees"):
        check()


@pytest.mark.parametrize(("element", "group"), [("nvfp4", 16), ("mxfp4", 32)])
def test_a_tuning_file_has_the_elements_name_and_serves_no_other(
    element, group, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shape, gpu = PRESETS["qwen3-30b-a3b"], GPUS[0]
    problem = problem_of(replace(shape, **FP4[element]))
    of_int4 = problem_of(replace(shape, group_size=group))
    path, scheme = save_plan(gpu, problem, PLAN), f"{element}-g{group}"
    assert path.name == f"E128of128-top8_1536x2048-{scheme}_2048x768-{scheme}_bfloat16.json"
    assert choose_plan(gpu, problem) == PLAN != choose_plan(gpu, of_int4)
    choose_plan.cache_clear()


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"{gpu.arch}-{gpu.variant}")
@pytest.mark.parametrize("form", FP4_FORMS)
def test_every_run_that_tuning_may_try_is_part_of_a_group_or_whole_groups(gpu, form):
    shape = replace(PRESETS["gpt-oss"], **FP4_FORMS[form])
    dense = Problem((MatrixLayout(2880, 4096, shape.element, 48),), shape.dtype)
    for problem in (problem_of(shape), problem_of(shape, 4), dense):
        plan = heuristic_plan(gpu, problem)
        space.check_plan(gpu, problem, plan)
        for step in (step for step in plan.steps if step.kernel == "grouped"):
            for index, layout in enumerate(problem.matrices):
                for tiles in space.candidates(gpu, problem, index, step.tiles[index]):
                    run = geometry_of(layout, tiles, gpu).k_per_thread
                    assert run % 8 == layout.padded_columns % run == 0
                    assert max(run, layout.group_size) % min(run, layout.group_size) == 0


@pytest.mark.parametrize("form", FP4_FORMS)
def test_long_prompts_take_torchs_gemm_unless_it_would_round_a_weight(form):
    shape = replace(PRESETS["gpt-oss"], **FP4_FORMS[form])
    problem = Problem((MatrixLayout(2048, 4096, shape.element, shape.group_size),), shape.dtype)
    kernel = heuristic_plan(GPUS[0], problem).step_for(2048).kernel
    assert kernel == ("grouped" if form == "mxfp4-fp16" else "dequantize")
