"""Whatever ends a first start, the last line names the kernel that did it."""

import logging
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from testing.absent_gpu import absent_gpu
from testing.emulator import execute
from tests.kernels.cards import small_plan
from tests.kernels.layer import FP16, Layer
from vllm_asym_moe import fused_moe, pack_experts
from vllm_asym_moe.core import selfcheck
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.tools.bench.cases import LayerShape

LAYER = Layer(LayerShape(2, 2, 64, 32, dtype=FP16))
SHAPE = "E2of2-top2_64x64-int4-g32_64x32-int4-g32_float16"
LINES = [
    f"Running {launch} on gfx1201 for {SHAPE}"
    for launch in (
        "decode_kernel (amd, gate and up, rows=64 warps=1)",
        "decode_kernel (amd, down, rows=64 warps=1)",
        "prepare_kernel (amd, blocks of 16)",
        "grouped_kernel (amd, gate and up, tokens=16 warps=1 depth=32)",
        "grouped_kernel (amd, down, tokens=16 warps=1 depth=32)",
        "topk_sum_kernel (amd, blocks of 16)",
    )
]


@pytest.fixture(autouse=True)
def lines(monkeypatch, caplog):
    monkeypatch.setattr(selfcheck, "heuristic_plan", small_plan)
    monkeypatch.setattr(selfcheck, "choose_plan", small_plan)
    monkeypatch.setattr(selfcheck, "_checked", {})
    monkeypatch.setattr(logger, "propagate", False)  # as it is below vLLM's logger
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, logger.name)
    return lambda: caplog.messages


def check(experts=LAYER.experts, **options):
    return selfcheck.check_experts(experts, dtype=FP16, top_k=2, backend="triton", **options)


def test_each_launch_has_its_line_and_serving_adds_none(lines, monkeypatch):
    with absent_gpu("gfx1201", execute) as launches:
        plan = check()
        assert [launch.name for launch in launches] == [line.split()[1] for line in LINES]
        monkeypatch.delattr(torch.cpu, "synchronize")  # a wait would break a graph's capture
        check()
        x, weights, ids = LAYER.inputs(5)
        fused_moe(x, LAYER.experts, weights, ids, backend="triton", plan=plan)
    assert lines() == [*LINES, f"The kernels for {SHAPE} have run"]


def test_dense_layers_and_lora_are_named(lines):
    with absent_gpu("gfx1201", execute):
        selfcheck.check_linear(
            pack_linear(Layer(replace(LAYER.shape, experts=1)).weights["down"]),
            dtype=FP16,
            backend="triton",
        )
        check(lora=True)
    assert lines()[0].startswith("Running decode_kernel (amd, dense, rows=64 warps=1) on gfx1201")
    assert lines()[-2].startswith("Running topk_sum_kernel (amd, blocks of 16, LoRA) on gfx1201")


def test_dead_layers_do_not_repeat_the_lines(lines):
    dead = {name: replace(each, scale=each.scale * 0) for name, each in LAYER.weights.items()}
    with absent_gpu("gfx1201", execute) as launches:
        for _ in range(2):
            check(pack_experts(**dead))
    assert (len(launches), len(lines())) == (2 * len(LINES), len(LINES) + 1)


@pytest.mark.parametrize("faulty", range(len(LINES)))
def test_a_fault_that_the_gpu_reports_late(lines, monkeypatch, faulty):
    """As on a card: the launch returns, and every wait after it fails."""

    def synchronize(device):
        if len(launches) > faulty:
            raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
    with (
        absent_gpu("gfx1201", execute) as launches,
        pytest.raises(RuntimeError, match=r"^an illegal memory access"),
    ):
        check()
    assert lines() == LINES[: faulty + 1]


def test_the_fallback_from_a_launch_that_raises_has_its_own_lines(lines):
    def refuse_amd(launch):
        if launch.variant == "amd":
            raise RuntimeError("out of resources")
        execute(launch)

    with absent_gpu("gfx1201", refuse_amd):
        check()
    assert lines()[:-2] == [LINES[0], *(line.replace("amd", "portable") for line in LINES)]


ABORT_IN_THE_COMPILER = """
import logging, os, resource, sys, triton
from tests.core import test_launch_log as test

def compiling(*, fn, **_):
    if fn.name.endswith("prepare_kernel"):
        os.abort()

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
triton.knobs.runtime.jit_cache_hook = compiling
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
test.selfcheck.choose_plan = test.small_plan
with test.absent_gpu("gfx1201", test.execute):
    test.check()
"""


def test_the_line_outlives_an_abort_in_the_compiler(monkeypatch, pytestconfig):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-c", ABORT_IN_THE_COMPILER]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == -signal.SIGABRT, result.stderr
    assert result.stdout.splitlines() == LINES[:3]
