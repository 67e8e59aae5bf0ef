"""Every target, shape and form compiles, and nothing compiles after the self-check."""

import hashlib
import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
import triton

from testing.absent_gpu import absent_gpu
from testing.machine_code import hot_loop
from testing.machine_code.figures import compile_layer, compile_linear, gemms
from tests.kernels.layer import FORMS, mapped
from tests.kernels.lora import LoraLayer
from tests.machine_code.cases import combinations, skip_where_triton_lacks
from vllm_asym_moe import fused_moe, pack_experts
from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.kernels.amd import EXTERN_LIBS
from vllm_asym_moe.core.layout import MatrixLayout
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import Problem
from vllm_asym_moe.tools.bench.cases import PRESETS, LayerShape, random_projections, random_weight

QWEN = PRESETS["qwen3-30b-a3b"]
SMALL = LayerShape(experts=16, top_k=2, hidden=256, intermediate=128)


def spills(launches):
    return sum(hot_loop.read(launch.kernel).spills for launch in launches)


@pytest.mark.parametrize("tokens", [1, pytest.param(16, marks=pytest.mark.release)])
@pytest.mark.parametrize(
    ("arch", "amd"), [("gfx1200", True), ("gfx1101", True), ("gfx1150", True), ("gfx1030", False)]
)
def test_other_cards(arch, amd, tokens):
    skip_where_triton_lacks(arch)
    launches = gemms(compile_layer(arch, QWEN, tokens))
    assert [launch.variant == "amd" for launch in launches] == [amd, amd]
    assert spills(launches) == 0


@combinations(
    lambda arch, form: (arch, form) == ("gfx906", "int4-fp16"),
    arch=["gfx906", "gfx1030"],
    form=FORMS,
)
def test_cards_without_matrix_cores_do_not_spill(arch, form):
    skip_where_triton_lacks(arch)
    shape = replace(QWEN, **FORMS[form])
    assert spills(compile_layer(arch, shape, 16)) == 0
    for tokens in (2, 4, 16):
        layout = MatrixLayout(2048, 4096, shape.element.held, 32)
        assert spills(compile_linear(arch, layout, shape.dtype, tokens)) == 0


@combinations(
    lambda name, tokens: name in ("gpt-oss", "nemotron-3-nano"),  # with biases; without a gate
    name=sorted(PRESETS.keys() - {"qwen3-30b-a3b"}),
    tokens=[1, 8192],
)
def test_published_shapes(name, tokens):
    """Groups of 128, which leave several of these shapes a ragged last one."""
    shape = replace(PRESETS[name], group_size=128)
    assert spills(compile_layer("gfx1201", shape, tokens, bias=name == "gpt-oss")) == 0


@pytest.mark.parametrize("tokens", [1, 16])
def test_weights_over_2_gib_keep_wide_loads(tokens):
    """Triton compiles these without buffer instructions."""
    for launch in gemms(compile_layer("gfx942", PRESETS["kimi-k2"], tokens)):
        assert launch.arguments["weights"].codes.nbytes >= 2**31
        listing = hot_loop.read(launch.kernel)
        assert hot_loop.count(listing.loop, "global_load_dwordx4") >= 4
        assert listing.spills == 0


@pytest.mark.parametrize("arch", [pytest.param("gfx1201", marks=pytest.mark.release), "gfx942"])
def test_the_portable_variant_compiles_for_amd(arch):
    with absent_gpu(arch):
        gpu = current_gpu()
    experts = pack_experts(**random_projections(SMALL, torch.Generator()))
    plan = heuristic_plan(gpu, Problem.of_experts(experts, SMALL.dtype, SMALL.top_k))
    for tokens in (1, 16):
        launches = compile_layer(arch, SMALL, tokens, plan=replace(plan, variant="portable"))
        assert len(gemms(launches)) == 2
        assert not any("extern_elementwise" in each.kernel.asm["ttir"] for each in launches)


@pytest.fixture
def trusting_selfcheck(monkeypatch):
    """Nothing runs on an absent GPU, so there are no results to compare."""
    monkeypatch.setattr(selfcheck, "_disagreement", lambda *_: None)
    monkeypatch.setattr(selfcheck, "_checked", {})


def kernels(launches):
    return {launch.kernel.hash for launch in launches}


TOKEN_COUNTS = [*range(1, 70), 127, 128, 1000, 16384, 16385, 40000]


@pytest.mark.usefixtures("trusting_selfcheck")
def test_no_token_count_compiles_after_the_self_check():
    experts = pack_experts(**random_projections(SMALL, torch.Generator()))
    with absent_gpu("gfx1201") as checked:
        plan = selfcheck.check_experts(experts, dtype=SMALL.dtype, top_k=2, backend="triton")

    # As in vLLM: the result goes into a large workspace, and inputs are slices of buffers.
    workspace = torch.empty(2**30, dtype=SMALL.dtype)
    x = torch.empty(max(TOKEN_COUNTS) + 1, SMALL.hidden, dtype=SMALL.dtype)
    weights, ids = torch.empty(len(x), 2), torch.empty(len(x), 2, dtype=torch.int32)
    with absent_gpu("gfx1201") as served:
        for tokens in TOKEN_COUNTS:
            rows = slice(tokens % 2, tokens % 2 + tokens)
            out = workspace[: tokens * SMALL.hidden].view(tokens, -1)
            fused_moe(
                x[rows], experts, weights[rows], ids[rows], backend="triton", out=out, plan=plan
            )
    assert kernels(served) == kernels(checked)


@pytest.mark.usefixtures("trusting_selfcheck")
@pytest.mark.parametrize(
    ("arch", "form", "rows", "columns"),
    [
        ("gfx1201", {"bits": 8}, 256, 128),
        # Large enough that the split of K changes with the token count.
        pytest.param("gfx1201", {"dtype": torch.bfloat16}, 2048, 4096, marks=pytest.mark.release),
        pytest.param("gfx90a", {"dtype": torch.float16}, 2048, 4096, marks=pytest.mark.release),
    ],
)
def test_no_token_count_compiles_a_dense_layer_after_the_self_check(
    arch, form, rows, columns, monkeypatch
):
    monkeypatch.setattr(torch, "mm", lambda *_, out: out)  # slow on a CPU, and nothing reads it
    shape = replace(SMALL, experts=1, **form)
    matrix = pack_linear(random_weight(shape, rows, columns, torch.Generator()))
    with absent_gpu(arch) as checked:
        plan = selfcheck.check_linear(matrix, dtype=shape.dtype, backend="triton")
    with absent_gpu(arch) as served:
        for tokens in TOKEN_COUNTS:
            x = torch.empty(tokens, columns, dtype=shape.dtype)
            linear(x, matrix, backend="triton", plan=plan)
    assert kernels(served) == kernels(checked)


@pytest.mark.release
@pytest.mark.usefixtures("trusting_selfcheck")
@pytest.mark.parametrize(("arch", "orders"), [("gfx1201", 1), ("gfx90a", 0), ("gfx90a", 2)])
def test_nor_with_an_adapter_an_expert_map_or_reordering(arch, orders):
    layer = LoraLayer(replace(SMALL, experts=3, dtype=torch.float16), orders=orders)
    options = {"expert_map": mapped(layer.inputs(1)[2])[1], "backend": "triton"}
    with absent_gpu(arch) as checked:
        plan = selfcheck.check_experts(
            layer.experts, dtype=torch.float16, top_k=2, lora=True, **options
        )
    with absent_gpu(arch) as served:
        for tokens, adapted in product(TOKEN_COUNTS[:-3], (False, True)):
            x, *routing = layer.inputs(tokens)
            adapter = layer.adapter(x, *routing) if adapted else None
            fused_moe(x, layer.experts, *routing, plan=plan, adapter=adapter, **options)
    assert kernels(served) == kernels(checked)


def test_kernels_compile_under_a_jit_hook(monkeypatch):
    """vLLM installs one, and Triton then writes each kernel's constants as JSON."""
    seen = []

    def hook(*, compile, **_):
        seen.append(json.loads(compile["specialization_data"])["name"])

    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    compile_layer("gfx1201", replace(SMALL, experts=3, activation="swigluoai"), 1)
    assert len(seen) == 2


def test_the_ir_file_is_named_after_its_content():
    """Else Triton's cache would serve kernels linked against an earlier version."""
    (path,) = map(Path, EXTERN_LIBS.values())
    assert path.name == f"amd-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.ll"
