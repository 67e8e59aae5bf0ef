"""What tests/kernels cannot ask of every card: RDNA's tiles, and tensors that are mostly holes."""

from itertools import cycle, product

import pytest

from testing.machine_code.figures import meta_experts
from tests.kernels.cards import Card, each_kernel, sparse_zeros
from tests.kernels.layer import FORMS, RAGGED, Layer, make_hard
from tests.kernels.qwen3 import QWEN3, SparseQwen3
from tests.machine_code.cases import combinations
from vllm_asym_moe.core.pipeline import chunks
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import Plan, Problem, Step
from vllm_asym_moe.tools.bench.cases import PRESETS
from vllm_asym_moe.tools.bench.workload import shards
from vllm_asym_moe.tools.layer_shape import LayerShape

ARCHS = ["gfx1201", "gfx1100"]
pytestmark = pytest.mark.usefixtures("poisoned_memory")


@each_kernel
@combinations(
    lambda *case: case == ("gfx1201", "int4-bf16"), arch=ARCHS, form=["int4-bf16", "int8-fp16"]
)
def test_offsets_past_2_to_the_31(arch, kernel, form):
    words = QWEN3.hidden * QWEN3.intermediate * FORMS[form]["bits"] // 32  # in the smaller matrix
    layer = SparseQwen3(form, count=2**31 // words + 3)
    x, weights, ids = layer.inputs(1)
    ids[:, 2:] = -1
    Card(arch).check(layer, kernel, x, weights, ids)


@each_kernel
def test_chunks_of_tokens_from_past_2_gib(arch, kernel, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_TOKENS", 16)
    layer = Layer(RAGGED["int8-g64-bf16"], bias=True)
    x, weights, ids = layer.inputs(27)
    x = sparse_zeros(x, 2**31 + x.numel())[2**31 :].view_as(x).copy_(x)
    Card(arch).check(layer, kernel, x, weights, ids, with_map=True)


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


@combinations(lambda arch: arch == "gfx1201", arch=ARCHS)
def test_the_tiles_of_other_models(arch):
    card = Card(arch)
    steps = list(other_steps(card.gpu))
    assert {step.kernel for step in steps} == {"decode", "grouped"}
    for step, form in zip(steps, cycle(FORMS.values())):
        layer = Layer(LayerShape(3, 2, 320, 160, **form))
        card.check(layer, Plan("amd", (step,)), *make_hard(*layer.inputs(4)))
