"""Our kernels as RDNA machine code, against float64.

Compiling is most of the cost, so cases share Qwen3-30B-A3B's kernels where they can.
"""

import functools
from dataclasses import replace
from itertools import cycle, product

import pytest
import torch

from tests.emulator import execute
from tests.emulator.harness import emulate_moe, sparse_zeros
from tests.gpu.layer import (
    FORMS,
    RAGGED,
    Layer,
    among_empty_experts,
    assert_right,
    each_step,
    first_step,
    make_hard,
    mapped,
)
from tests.machine_code.absent_gpu import absent_gpu
from tests.machine_code.cases import combinations
from tests.machine_code.figures import meta_experts
from vllm_asym_moe import pack_experts
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.core.kernels import pipeline
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import GroupedTiles, Plan, Problem, Step
from vllm_asym_moe.tools.bench.cases import PRESETS, LayerShape
from vllm_asym_moe.tools.bench.workload import shards

QWEN3 = PRESETS["qwen3-30b-a3b"]
ARCHS = ["gfx1201", "gfx1100"]
pytestmark = pytest.mark.usefixtures("poisoned_memory")
# For code that is the same on both architectures.
rdna3_at_release = combinations(lambda arch: arch == "gfx1201", arch=ARCHS)
each_kernel = pytest.mark.parametrize("kernel", ["decode", "grouped"])


class Qwen3(Layer):
    """Two real experts, which are the last of `count`."""

    def __init__(self, form, count=QWEN3.experts):
        super().__init__(replace(QWEN3, experts=2, top_k=2, **FORMS[form]))
        self.first = count - 2
        self.experts = among_empty_experts(self.experts, self.first, sparse_zeros)

    def inputs(self, tokens):
        """Every token chooses expert 1. The last fills all its slots, and the others one."""
        x, _, _ = super().inputs(tokens)
        weights = torch.rand(tokens, QWEN3.top_k, generator=self.random)
        ids = torch.eye(QWEN3.top_k, dtype=torch.int32)[torch.arange(tokens) % QWEN3.top_k] * 2 - 1
        ids[-1] = torch.arange(QWEN3.top_k) % 2
        return x, weights, ids

    def emulate(self, arch, plan, x, weights, ids):
        ids = torch.where(ids < 0, -1, ids + self.first)
        return emulate_moe(arch, plan, self.experts, x, weights, ids)

    def check(self, arch, plan, *inputs):
        self.assert_right(self.emulate(arch, plan, *inputs), *inputs, plan)


qwen3 = functools.cache(Qwen3)


# Both architectures, and both dtypes of the dot product. The ragged shapes have int8.
ON_EACH_COMMIT = [("gfx1201", "int4-bf16"), ("gfx1100", "int4-fp16")]


@combinations(lambda *case: case in ON_EACH_COMMIT, arch=ARCHS, form=FORMS)
def test_every_step_that_serves_qwen3_30b(arch, form):
    """With NaN in skipped slots, outliers, and more tokens on one expert than a block holds."""
    layer = qwen3(form)
    problem = Problem.of_experts(layer.experts, layer.shape.dtype, QWEN3.top_k)
    for plan in each_step(Gpu(arch, 32), problem):
        tokens = max(plan.steps[0].block, 3) + 1
        layer.check(arch, plan, *make_hard(*layer.inputs(tokens)))


@each_kernel
@pytest.mark.parametrize("expert", [1, -1], ids=["one-expert", "all-skipped"])
@rdna3_at_release
def test_every_slot_has_the_same_id(arch, kernel, expert):
    layer = qwen3("int4-bf16")
    x, weights, ids = layer.inputs(3 if kernel == "grouped" else 1)
    layer.check(arch, kernel, x, weights, ids.fill_(expert))


@each_kernel
@combinations(lambda *case: case == ON_EACH_COMMIT[0], arch=ARCHS, form=["int4-bf16", "int8-fp16"])
def test_offsets_past_2_to_the_31(arch, kernel, form):
    words = QWEN3.hidden * QWEN3.intermediate * FORMS[form]["bits"] // 32  # in the smaller matrix
    layer = Qwen3(form, count=2**31 // words + 3)
    x, weights, ids = layer.inputs(1)
    ids[:, 2:] = -1
    layer.check(arch, kernel, x, weights, ids)


def run_ragged(arch, plan, layer, x, weights, ids):
    global_ids, expert_map, local_ids = mapped(ids)
    options = {"activation": layer.shape.activation, "expert_map": expert_map}
    y = emulate_moe(arch, plan, layer.experts, x, weights, global_ids, **options)
    return y, (x, weights, local_ids)


@each_kernel
@combinations(lambda arch, name: arch == "gfx1201" or "g64" in name, arch=ARCHS, name=RAGGED)
def test_ragged_sizes_with_bias_and_an_expert_map(arch, kernel, name):
    layer = Layer(RAGGED[name], bias=True)
    y, inputs = run_ragged(arch, kernel, layer, *make_hard(*layer.inputs(37)))
    layer.assert_right(y, *inputs)


@each_kernel
@pytest.mark.parametrize("orders", [1, 2])
@combinations(lambda *case: case == ("gfx1201", "int4-g128-bf16"), arch=ARCHS, name=RAGGED)
def test_reordered_inputs(arch, kernel, name, orders):
    layer = Layer(RAGGED[name], bias=True, orders=min(orders, 1 + RAGGED[name].gated))
    y, inputs = run_ragged(arch, kernel, layer, *make_hard(*layer.inputs(19), outliers=False))
    layer.assert_right(y, *inputs)


@each_kernel
def test_chunks_of_tokens_from_past_2_gib(arch, kernel, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_CHUNK_TOKENS", 16)
    layer = Layer(RAGGED["int8-g64-bf16"], bias=True)
    x, weights, ids = layer.inputs(27)
    x = sparse_zeros(x, 2**31 + x.numel())[2**31 :].view_as(x).copy_(x)
    y, inputs = run_ragged(arch, kernel, layer, x, weights, ids)
    layer.assert_right(y, *inputs)


@each_kernel
@pytest.mark.parametrize("name", ["int4-g16-fp16", "int4-g128-bf16"])
@rdna3_at_release
def test_one_wrong_zero_point_exceeds_the_tolerance(arch, kernel, name):
    layer = Layer(RAGGED[name], bias=True)
    wrong = layer.weights["down"].zero_point.clone()
    wrong[1, 0, 0] ^= 8
    down = replace(layer.weights["down"], zero_point=wrong)
    layer.experts = pack_experts(**layer.weights | {"down": down})
    y, inputs = run_ragged(arch, kernel, layer, *layer.inputs(5))
    assert relative_error(y, layer.exact(*inputs)) > TOLERANCE[y.dtype]


def other_steps(gpu):
    """Steps that hold each tile that the heuristic gives a preset, but not Qwen3-30B."""

    def tiles_of(shape):
        problem = Problem.of_experts(meta_experts(shape), shape.dtype, shape.top_k)
        return [tiles for step in heuristic_plan(gpu, problem).steps for tiles in step.tiles]

    parts = (shards(shape, tp)[0] for shape, tp in product(PRESETS.values(), (1, 2, 4, 8)))
    others = {tiles for part in parts for tiles in tiles_of(part.shape)} - set(tiles_of(QWEN3))
    for block in (0, 16, 32, 64, 128):
        alike = sorted((t for t in others if t.block == block), key=repr)
        for index in range(0, len(alike), 2):
            yield Step(1, (alike[index], alike[(index + 1) % len(alike)]))


@rdna3_at_release
def test_the_tiles_of_other_models(arch):
    steps = list(other_steps(Gpu(arch, 32)))
    assert {step.kernel for step in steps} == {"decode", "grouped"}
    for step, form in zip(steps, cycle(FORMS.values())):
        layer = Layer(LayerShape(3, 2, 320, 160, **form))
        inputs = make_hard(*layer.inputs(4))
        y = emulate_moe(arch, Plan("amd", (step,)), layer.experts, *inputs)
        layer.assert_right(y, *inputs, step)


# A form for each architecture covers both widths and both dtypes with half the compiling.
CROSSED = {"gfx1201": "int4-g128-bf16", "gfx1100": "int8-channel-fp16"}


@each_kernel
def test_the_portable_variant(arch, kernel):
    layer = Layer(RAGGED[CROSSED[arch]])
    problem = Problem.of_experts(layer.experts, layer.shape.dtype, layer.shape.top_k)
    plan = replace(first_step(Gpu(arch, 32), problem, kernel), variant="portable")
    y, inputs = run_ragged(arch, plan, layer, *make_hard(*layer.inputs(9)))
    layer.assert_right(y, *inputs)


@combinations(lambda arch, name: name == CROSSED[arch], arch=ARCHS, name=RAGGED)
def test_every_step_of_a_dense_layer(arch, name):
    """With outliers, and a token of NaN that must spoil no other."""
    layer = Layer(replace(RAGGED[name], experts=1, top_k=1), bias=True)
    matrix, x = pack_linear(layer.weights["up"]), make_hard(*layer.inputs(19))[0]
    plans = each_step(Gpu(arch, 32), Problem.of_linear(matrix, x.dtype))
    plans.append(Plan("amd", (Step(1, (GroupedTiles(64, 4, 16, fill=1),)),)))  # of larger layers
    for plan in plans:
        with absent_gpu(arch, execute):
            y = linear(x, matrix, backend="triton", plan=plan)
        for pair in zip(y[1:], layer.project("up", 0, x[1:]), strict=True):
            assert_right(*pair, plan)


@rdna3_at_release
def test_bf16_rows_far_outside_fp16s_range(arch):
    """Tokens differ by 2**80, and the stripes of one token's intermediate by 2**40."""
    layer = Layer(LayerShape(2, 2, 256, 160, gated=False, activation="relu2"))
    layer.weights["up"].scale[:, 64:128] *= 2.0**-20
    layer.experts = pack_experts(**layer.weights)
    x, weights, ids = layer.inputs(3)
    x *= torch.tensor([[2.0**-40], [1], [2.0**40]])
    tiles = (GroupedTiles(16, 1, 32), GroupedTiles(16, 2, 32, fill=1))
    y = emulate_moe(
        arch, Plan("amd", (Step(1, tiles),)), layer.experts, x, weights, ids, activation="relu2"
    )
    layer.assert_right(y, x, weights, ids)
