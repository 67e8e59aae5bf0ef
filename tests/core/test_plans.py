"""The heuristic and the tuning file."""

import json
import logging
import os
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from vllm_asym_moe.core.element import INT4, INT8
from vllm_asym_moe.core.layout import MatrixLayout, plan_experts
from vllm_asym_moe.core.tiling import tuning_file
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import (
    DecodeTiles,
    DequantizeTiles,
    GroupedTiles,
    Plan,
    Problem,
    Step,
)
from vllm_asym_moe.core.tiling.space import check_plan
from vllm_asym_moe.core.tiling.tuning_file import choose_plan, save_plan
from vllm_asym_moe.core.weight import Grouping
from vllm_asym_moe.tools.bench.cases import PRESETS

GPU = Gpu("gfx1201", 32)
GPUS = [
    GPU,
    Gpu("gfx942", 64),
    Gpu("sm_90", 32),
    Gpu("sm_90", 32, portable=True),
    Gpu("gfx1030", 32),
    Gpu("gfx906", 64),
]
NAME = "gfx1201/E128of128-top8_1536x2048-int4-g32_2048x768-int4-g32_bfloat16.json"
VERSION_1 = (Path(__file__).parent / "tuning_file_v1.json").read_text()
VERSION_2 = (Path(__file__).parent / "tuning_file_v2.json").read_text()
VERSION_3 = (Path(__file__).parent / "tuning_file_v3.json").read_text()
PLAN = Plan(
    "amd",
    (
        Step(1, (DecodeTiles(rows=32, warps=4), DecodeTiles(rows=16, warps=8))),
        Step(6, (GroupedTiles(16, warps=2, depth=32, stages=2), GroupedTiles(16, 4, 16, 1))),
    ),
)


def problem_of(shape, tp=1):
    scheme = [Grouping(shape.element, shape.group_size)]
    layout = plan_experts(shape.hidden, shape.intermediate // tp, shape.gated, scheme, scheme)
    matrices = (layout.gate_up, layout.down)
    return Problem(matrices, shape.dtype, shape.experts, shape.experts, shape.top_k)


PROBLEM = problem_of(PRESETS["qwen3-30b-a3b"])


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where the user's file for PROBLEM belongs, in an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "vllm-asym-moe" / NAME
    path.parent.mkdir(parents=True)
    choose_plan.cache_clear()
    yield path
    choose_plan.cache_clear()


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("tp", [1, 8])
def test_the_heuristic_gives_every_published_shape_a_legal_plan(gpu, tp):
    for shape in PRESETS.values():
        problem = problem_of(shape, tp)
        plan = heuristic_plan(gpu, problem)
        check_plan(gpu, problem, plan)
        assert (plan.step_for(1).kernel, plan.step_for(17).kernel) == ("decode", "grouped")


@pytest.mark.parametrize("gpu", GPUS)
def test_the_heuristic_gives_dense_layers_of_any_size_a_legal_plan(gpu):
    for rows, columns in product((8, 200, 2048, 5120, 151936), (32, 96, 4096, 28672)):
        problem = Problem((MatrixLayout(rows, columns, INT4, 32),), torch.bfloat16)
        check_plan(gpu, problem, heuristic_plan(gpu, problem))


def test_a_version_1_file_opens(path):
    path.write_text(VERSION_1)
    assert choose_plan(GPU, PROBLEM) == PLAN


def test_a_shard_that_starts_inside_a_group_keeps_the_name_of_its_version_1_file():
    scheme = [Grouping(INT4, 64)]
    layout = plan_experts(2688, 464, False, scheme, scheme, first_column=928)
    problem = Problem((layout.gate_up, layout.down), torch.bfloat16, 128, 128, 6)
    assert problem.key == "E128of128-top6_512x2688-int4-g64_2688x496-int4-g64_bfloat16"


def test_a_version_2_file_opens(path):
    path.write_text(VERSION_2)
    plan = choose_plan(GPU, PROBLEM)
    assert plan.steps == (
        Step(1, (DecodeTiles(64, 8, stream=True), DecodeTiles(32, 16, depth=16))),
        Step(
            9, (GroupedTiles(64, 4, 32, tail=16), GroupedTiles(64, 2, 16, 2, fill=4, stream=True))
        ),
    )


def test_a_version_3_file_opens_and_is_what_is_saved(path):
    dense = Problem((MatrixLayout(2048, 4096, INT8, 32),), torch.bfloat16)
    path = path.with_name("E1of1-top1_2048x4096-int8-g32_bfloat16.json")
    path.write_text(VERSION_3)
    plan = choose_plan(GPU, dense)
    assert plan.steps == (
        Step(1, (GroupedTiles(16, 4, 32, fill=2, warps_split_k=True),)),
        Step(700, (DequantizeTiles(32),)),
    )
    save_plan(GPU, dense, plan)
    assert json.loads(path.read_text()) == json.loads(VERSION_3)


@pytest.mark.parametrize("gpu", [*GPUS, Gpu("gfx90a", 64)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_long_prompts_take_torchs_gemm_unless_it_would_flush_them(gpu, dtype):
    plan = heuristic_plan(gpu, Problem((MatrixLayout(2048, 4096, INT8, 32),), dtype))
    flushes = (gpu.arch, dtype) == ("gfx90a", torch.float16)
    assert plan.step_for(32).kernel == "grouped"
    assert plan.step_for(2048).kernel == ("grouped" if flushes else "dequantize")


@pytest.mark.parametrize(
    ("tiles", "fault"),
    [
        (DecodeTiles(32, 16, tokens=2), "tokens that share experts"),
        (GroupedTiles(16, 1, 32, fill=1), "a split of K before the activation"),
        (GroupedTiles(8, 1, 32), "only the hopper variant"),
        (GroupedTiles(16, 1, 32, registers=64), "only the hopper variant"),
        (GroupedTiles(32, 4, 32, warps_split_k=True), "for blocks of 16"),
        (DequantizeTiles(), "torch's GEMM"),
    ],
)
def test_tiles_that_would_give_a_wrong_answer_or_not_compile_are_refused(tiles, fault):
    with pytest.raises(ValueError, match=fault):
        check_plan(GPU, PROBLEM, Plan("amd", (Step(1, (tiles, tiles)),)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(path, encoding):
    path.write_text(VERSION_1, encoding, newline="\r\n")
    assert choose_plan(GPU, PROBLEM) == PLAN


def test_a_saved_plan_serves_only_its_own_card_and_problem(path):
    assert choose_plan(GPU, PROBLEM) == heuristic_plan(GPU, PROBLEM) != PLAN
    assert save_plan(GPU, PROBLEM, PLAN) == path
    assert choose_plan(GPU, PROBLEM) == PLAN
    assert choose_plan(Gpu("gfx1200", 32), PROBLEM) != PLAN
    assert choose_plan(GPU, replace(PROBLEM, dtype=torch.float16)) != PLAN


def test_a_failed_save_keeps_the_earlier_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path.write_text(VERSION_1)
    monkeypatch.setattr(tuning_file.os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_plan(GPU, PROBLEM, heuristic_plan(GPU, PROBLEM))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == VERSION_1


def test_the_users_file_comes_before_a_shipped_one(path, tmp_path, monkeypatch):
    shipped = tmp_path / "shipped" / NAME
    shipped.parent.mkdir(parents=True)
    shipped.write_text(VERSION_1)
    monkeypatch.setattr(tuning_file, "SHIPPED", tmp_path / "shipped")
    assert choose_plan(GPU, PROBLEM) == PLAN
    own = replace(PLAN, steps=PLAN.steps[:1])
    save_plan(GPU, PROBLEM, own)
    assert choose_plan(GPU, PROBLEM) == own


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        VERSION_1[:100],
        VERSION_1.replace('"version": 1', '"version": 4'),
        VERSION_1.replace('"rows": 32', '"rows": 48'),
        VERSION_1.replace('"rows": 32', '"rows": "32"'),
        VERSION_1.replace('"warps": 8', '"warps": 1').replace('"rows": 16', '"rows": 64'),
        VERSION_1.replace('"min_tokens": 1', '"min_tokens": 2'),
        VERSION_1.replace('"min_tokens": 6', '"min_tokens": Infinity'),
        VERSION_1.replace('"tokens": 16', '"tokens": 32', 1),
        VERSION_1.replace('"grouped"', '"other"'),
        "[" * 50_000,
        VERSION_1 + " " * 2**16,
        VERSION_1.replace('"amd"', f'"{"a" * 50_000}"'),
    ],
    ids=range(14),
)
def test_a_damaged_file_gets_one_warning_and_the_heuristic(path, caplog, text):
    path.write_text(text)
    with caplog.at_level(logging.WARNING, tuning_file.logger.name):
        assert (
            choose_plan(GPU, PROBLEM) == choose_plan(GPU, PROBLEM) == heuristic_plan(GPU, PROBLEM)
        )
    assert caplog.text.count(f"Ignoring the tuning file {path}") == 1
    assert len(caplog.text) < 1000
    assert path.read_text() == text


def terabyte(path):
    with path.open("wb") as file:
        file.truncate(2**40)


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, terabyte, lambda path: path.symlink_to(path)]
)
def test_something_else_in_the_files_place_gets_one_warning(path, caplog, make):
    make(path)
    assert choose_plan(GPU, PROBLEM) == heuristic_plan(GPU, PROBLEM)
    (message,) = caplog.messages
    assert message.startswith(f"Ignoring the tuning file {path}")


def test_a_folder_that_cannot_be_entered_gets_one_warning_for_all_shapes(path, caplog):
    path.parent.rmdir()
    path.parent.symlink_to(path.parent)  # unlike a mode, a loop stops root too
    for problem in (PROBLEM, replace(PROBLEM, top_k=4)):
        assert choose_plan(GPU, problem) == heuristic_plan(GPU, problem)
    (message,) = caplog.messages
    assert message.startswith(f"Ignoring any tuning files in {path.parents[1]}")


def test_without_a_home_folder_serving_goes_on_and_saving_says_why_not(path, monkeypatch, caplog):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert choose_plan(GPU, PROBLEM) == heuristic_plan(GPU, PROBLEM)
    assert not caplog.messages
    with pytest.raises(OSError, match="Set XDG_CACHE_HOME"):
        save_plan(GPU, PROBLEM, PLAN)


def test_tiles_of_an_unknown_kernel_are_refused():
    with pytest.raises(ValueError, match="kernel must be one of"):
        Step(1, (SimpleNamespace(kernel="split_k", block=16),) * 2)
