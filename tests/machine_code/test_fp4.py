"""What FP4 may cost beside int4 in groups of 32, at Qwen3-30B-A3B's shapes."""

from dataclasses import replace

import pytest

from testing.machine_code import hot_loop
from testing.machine_code.figures import TOKENS, compile_layer, compile_linear, gemms, measure
from tests.kernels.layer import FORMS, FP4_FORMS
from tests.machine_code.budgets import ARCHS, recorded
from tests.machine_code.cases import combinations, skip_where_triton_lacks
from tests.machine_code.test_budgets import loads_weights_wide
from vllm_asym_moe.core.layout import MatrixLayout
from vllm_asym_moe.tools.bench.cases import PRESETS

QWEN = PRESETS["qwen3-30b-a3b"]
AMD = [arch for arch in ARCHS if arch != "sm_90"]
MOST_OVER_INT4 = 1.5
ON_EACH_COMMIT = [
    ("gfx1201", "nvfp4-bf16", "decode"),
    ("gfx1201", "nvfp4-bf16", "small batch"),
    ("gfx1100", "mxfp4-bf16", "small batch"),
    ("gfx90a", "mxfp4-fp16", "decode"),
]


def int4_like(form):
    return "int4-" + form.partition("-")[2]


def assert_lean(launch, of_int4):
    figures = measure(launch)
    assert figures.per_weight <= MOST_OVER_INT4 * of_int4
    assert loads_weights_wide(figures, 4)
    # It has a loop for each width, and may have one for the amax.
    if launch.name == "grouped_kernel":
        loops = [each for each in figures.listing.loops if hot_loop.count(each, "v_wmma|v_mfma")]
        assert {hot_loop.trips(loop) for loop in loops} == {1}
    else:  # without a loop, the body also has the trip for the ids
        assert hot_loop.trips(figures.body) <= (1 if figures.listing.loop else 2)


def spills(launches):
    return sum(hot_loop.read(launch.kernel).spills for launch in launches)


@combinations(lambda *case: case in ON_EACH_COMMIT, arch=AMD, form=FP4_FORMS, kind=TOKENS)
def test_experts(arch, form, kind):
    launches = compile_layer(arch, replace(QWEN, **FP4_FORMS[form]), TOKENS[kind])
    names = [launch.name.removesuffix("_kernel") for launch in launches]
    assert names == (
        ["decode"] * 2 if kind == "decode" else ["prepare", "grouped", "grouped", "topk_sum"]
    )
    assert spills(launches) == 0
    for launch, of_int4 in zip(gemms(launches), recorded(arch, int4_like(form), kind), strict=True):
        assert_lean(launch, of_int4)
        assert "inline_asm" not in launch.kernel.asm["ttir"]
        if arch == "gfx90a":  # LLVM may form either by itself, and both flush the code of 0.5
            assert hot_loop.count(measure(launch).body, "v_dot2|v_mad_mix") == 0


@pytest.mark.release
@pytest.mark.parametrize("form", FP4_FORMS)
@pytest.mark.parametrize("arch", AMD)
def test_a_dense_layer(arch, form):
    def launches(form, tokens):
        shape = replace(QWEN, **form)
        layout = MatrixLayout(2048, 4096, shape.element, shape.group_size)
        return compile_linear(arch, layout, shape.dtype, tokens)

    for tokens in (1, 2, 4, 16, 200, 2048):
        ours = launches(FP4_FORMS[form], tokens)
        assert spills(ours) == 0
        for launch in gemms(ours) if tokens <= 200 else ():
            (of_int4,) = gemms(launches(FORMS[int4_like(form)], tokens))
            assert_lean(launch, measure(of_int4).per_weight)


@pytest.mark.release
@pytest.mark.parametrize("name", ["gpt-oss", "nemotron-3-nano", "kimi-k2"])
@pytest.mark.parametrize("arch", ["gfx1201", "gfx1100", "gfx942"])
def test_other_models_do_not_spill(arch, name):
    """With biases, without a gate, and past 2 GiB. Groups of 16 are MXFP4's after a split."""
    for form in ("nvfp4-bf16", "mxfp4-bf16"):
        shape = replace(PRESETS[name], **FP4_FORMS[form] | {"group_size": 16})
        for tokens in (1, 8192):
            assert spills(compile_layer(arch, shape, tokens, bias=name == "gpt-oss")) == 0


@pytest.mark.release
@pytest.mark.parametrize("form", FP4_FORMS)
@pytest.mark.parametrize("arch", ["sm_90", "gfx1030", "gfx906"])
def test_other_cards_do_not_spill_in_a_gemm(arch, form):
    skip_where_triton_lacks(arch)
    for tokens in TOKENS.values():
        assert spills(gemms(compile_layer(arch, replace(QWEN, **FP4_FORMS[form]), tokens))) == 0
