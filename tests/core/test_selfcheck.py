"""The self-check, on gfx1201 machine code in the emulator, with faults planted in the kernels."""

import logging
from pathlib import Path

import pytest
import torch

from testing.absent_gpu import absent_gpu
from testing.emulator import execute
from tests.core.compressed import Layer, quantized
from tests.kernels.cards import small_plan
from vllm_asym_moe import fused_moe, pack_experts
from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.core.kernels import amd
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import Problem
from vllm_asym_moe.core.tiling.tuning_file import choose_plan, save_plan

LAYER = Layer(2, 64, 32)
EXPERTS = pack_experts(**LAYER.weights)


@pytest.fixture(autouse=True)
def small_plans(monkeypatch):
    monkeypatch.setattr(selfcheck, "heuristic_plan", small_plan)
    monkeypatch.setattr(selfcheck, "choose_plan", small_plan)
    monkeypatch.setattr(selfcheck, "_checked", {})


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Edit the IR that only the AMD variant links."""

    def edit(old, new):
        ((key, original),) = amd.EXTERN_LIBS.items()
        text, path = Path(original).read_text(), tmp_path / "planted.ll"
        assert old in text
        path.write_text(text.replace(old, new))
        monkeypatch.setitem(amd.EXTERN_LIBS, key, str(path))

    return edit


def check(experts=EXPERTS, **options):
    return selfcheck.check_experts(
        experts, dtype=torch.float16, top_k=2, backend="triton", **options
    )


def test_sound_kernels_pass_once_for_each_shape(caplog):
    with absent_gpu("gfx1201", execute) as launches, caplog.at_level(logging.WARNING):
        plan = check()
        assert plan.variant == "amd"
        assert {"decode_kernel", "grouped_kernel"} <= {launch.name for launch in launches}
        launches.clear()
        assert check(pack_experts(**Layer(2, 64, 32, seed=1).weights)) is plan
        assert not launches
    assert not caplog.text


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("<2 x half> %y, float %sum", "<2 x half> %x, float %sum", "decode kernel disagrees"),
        ("%codes, %zero2", "%zero2, %codes", "grouped kernel disagrees"),
        ("ret i32 %result", "not IR", "decode kernel does not compile"),
    ],
    ids=["decode", "grouped", "compiler"],
)
def test_a_fault_in_the_amd_variant_falls_back_to_the_portable_one(
    plant, caplog, old, new, complaint
):
    plant(old, new)
    x, weights, ids = LAYER.inputs(3)
    with absent_gpu("gfx1201", execute), caplog.at_level(logging.WARNING):
        plan = check()
        y = fused_moe(x, EXPERTS, weights, ids, backend="triton", plan=plan)
    assert plan.variant == "portable"
    assert f"the amd variant of the {complaint}" in caplog.text
    assert "Using the portable variant" in caplog.text
    assert relative_error(y, LAYER(x, weights, ids)) < 2e-3


def test_portable_launches_no_other_variant(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(selfcheck, "choose_plan", choose_plan)
    gpu, matrix = Gpu("gfx1201", 32), pack_linear(quantized(1, 64, 64, bits=8)[0])
    dense = Problem.of_linear(matrix, torch.float16)
    for problem in (Problem.of_experts(EXPERTS, torch.float16, 2), dense):
        save_plan(gpu, problem, small_plan(gpu, problem))

    with absent_gpu("gfx1201", execute) as launches:
        assert check().variant == "amd"  # what is remembered of this must not serve below
        launches.clear()
        plans = (
            check(portable=True),
            selfcheck.check_linear(matrix, dtype=torch.float16, backend="triton", portable=True),
        )
    choose_plan.cache_clear()
    assert {plan.variant for plan in plans} == {"portable"}
    assert {launch.variant for launch in launches} == {"portable", None}


def execute_then_zero_a_row(launch):
    execute(launch)
    if launch.name == "grouped_kernel":
        launch.arguments["out_ptr"][0] = 0


def test_a_fault_in_both_variants_refuses():
    with (
        absent_gpu("gfx1201", execute_then_zero_a_row),
        pytest.raises(selfcheck.KernelCheckError, match=r"gfx1201.*amd variant.*portable variant"),
    ):
        check()


@pytest.mark.parametrize(
    ("kernel", "gated"), [("decode", True), ("decode", False), ("grouped", True)]
)
def test_a_kernel_that_loses_an_adapters_terms_refuses(kernel, gated):
    def execute_without_them(launch):
        arguments = launch.arguments
        is_meant = launch.name == f"{kernel}_kernel" and bool(arguments["ACTIVATION"]) == gated
        if is_meant and arguments["DELTA"]:
            arguments["delta_ptr"].zero_()
        execute(launch)

    with (
        absent_gpu("gfx1201", execute_without_them),
        pytest.raises(selfcheck.KernelCheckError, match=f"{kernel} kernel for LoRA disagrees"),
    ):
        check(lora=True)


def test_a_dense_layer_is_checked_too():
    matrix = pack_linear(quantized(1, 64, 64, bits=8)[0])
    options = {"dtype": torch.float16, "backend": "triton"}
    with absent_gpu("gfx1201", execute_then_zero_a_row), pytest.raises(selfcheck.KernelCheckError):
        selfcheck.check_linear(matrix, **options)
    with absent_gpu("gfx1201", execute):
        assert selfcheck.check_linear(matrix, **options).variant == "amd"


def test_a_dense_layer_keeps_its_kernels_where_torchs_gemm_is_wrong(monkeypatch):
    monkeypatch.setattr(selfcheck, "heuristic_plan", heuristic_plan)
    monkeypatch.setattr(selfcheck, "choose_plan", heuristic_plan)
    monkeypatch.setattr(torch, "mm", lambda *_, out: out.zero_())
    matrix = pack_linear(quantized(1, 64, 64, bits=8)[0])
    with absent_gpu("gfx1201", execute):
        plan = selfcheck.check_linear(matrix, dtype=torch.float16, backend="triton")
    assert (plan.variant, plan.step_for(8192).kernel) == ("amd", "grouped")


@pytest.mark.parametrize("factor", [1, 0], ids=["live", "dead"])
def test_a_dense_layer_finds_its_fallback_again(factor):
    def refuse_amd(launch):
        assert launch.variant != "amd"
        execute(launch)

    weight = quantized(1, 64, 64, bits=8)[0]
    weight.scale.mul_(factor)
    matrix = pack_linear(weight)
    with absent_gpu("gfx1201", refuse_amd):
        selfcheck.check_linear(matrix, dtype=torch.float16, backend="triton")
    assert selfcheck.linear_plan(matrix.layout, torch.float16).variant == "portable"


def test_the_torch_path_needs_no_check():
    assert selfcheck.check_experts(EXPERTS, dtype=torch.float16, top_k=2) is None
