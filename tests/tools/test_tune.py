"""The search, on a pretended card whose times are a known function of the tiles."""

import math
from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest
import torch

from testing.absent_gpu import absent_gpu
from testing.machine_code.figures import meta_experts
from vllm_asym_moe.core.element import INT4, INT8
from vllm_asym_moe.core.layout import MatrixLayout, plan_experts
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import DecodeTiles, DequantizeTiles, GroupedTiles, Problem
from vllm_asym_moe.core.tiling.tuning_file import choose_plan
from vllm_asym_moe.core.weight import Grouping
from vllm_asym_moe.tools import tune as tuner
from vllm_asym_moe.tools.bench import workload
from vllm_asym_moe.tools.bench.cases import PRESETS
from vllm_asym_moe.tools.bench.workload import shards

GPU, SHAPE = Gpu("gfx1201", 32), PRESETS["qwen3-30b-a3b"]
PROBLEM = Problem.of_experts(meta_experts(SHAPE), SHAPE.dtype, SHAPE.top_k)
BEST_DECODE = (DecodeTiles(16, 2), DecodeTiles(8, 4))
BEST_GROUPED = (GroupedTiles(16, 2, 16, 2), GroupedTiles(16, 8, 32, 2))


class Card:
    """Stands in for `Workload`. Decode wins below 23 tokens, and blocks of 16 from there."""

    shape, problem = SHAPE, PROBLEM

    def __init__(self, is_wrong=lambda plan, tokens: False):
        self.is_wrong, self.timed = is_wrong, 0

    def batch(self, tokens, skew):
        return SimpleNamespace(x=torch.empty(tokens, 0, dtype=SHAPE.dtype))

    def our_error(self, batch, plan):
        return math.inf if self.is_wrong(plan, len(batch.x)) else 0.0

    def our_seconds(self, batch, plan):
        self.timed += 1
        (step,), tokens = plan.steps, len(batch.x)
        best, base = (BEST_DECODE, tokens) if step.kernel == "decode" else (BEST_GROUPED, 22.5)
        matrices = zip(map(astuple, step.tiles), map(astuple, best), strict=True)
        return base * (1 + sum(a != b for pair in matrices for a, b in zip(*pair, strict=True)))


@pytest.fixture
def tune(cache_folder, monkeypatch):
    def run(card, **options):
        monkeypatch.setattr(tuner, "workload_of", lambda shard: card)
        with absent_gpu(GPU.arch):
            return tuner.tune(shards(SHAPE, 1)[0], lambda *progress: None, **options)

    return run


def test_serving_takes_the_best_tiles_and_the_crossover(tune):
    tuned = tune(Card())
    decode, grouped = choose_plan(GPU, PROBLEM).steps
    assert (decode.tiles, grouped.tiles) == (BEST_DECODE, BEST_GROUPED)
    assert 23 <= grouped.min_tokens <= 25
    assert all(after < before for before, after in tuned.microseconds.values())
    assert str(tuned.path) in tuned.as_lines()[-1]


class DenseCard(Card):
    """Writing the weights out costs as much as 300 tokens, and halves the time of each."""

    problem = Problem((MatrixLayout(2048, 4096, INT8, 32),), SHAPE.dtype)

    def our_seconds(self, batch, plan):
        (tiles,), tokens = plan.steps[0].tiles, len(batch.x)
        if tiles.kernel == "dequantize":
            return 300 + tokens / 2 + 20 * (tiles.mebibytes != 16)
        return tokens


def test_it_finds_where_torchs_gemm_overtakes_the_kernels(tune):
    tune(DenseCard())
    _, gemm = choose_plan(GPU, DenseCard.problem).steps
    assert gemm.tiles == (DequantizeTiles(16),)
    assert 600 < gemm.min_tokens <= 600 * 9 / 8


def fails_to_compile(plan, tokens):
    if BEST_DECODE[0] in plan.steps[0].tiles:
        raise RuntimeError("out of registers")


@pytest.mark.parametrize(
    "is_wrong",
    [
        lambda plan, tokens: BEST_DECODE[0] in plan.steps[0].tiles,
        lambda plan, tokens: BEST_DECODE[0] in plan.steps[0].tiles and tokens == 16,
        lambda plan, tokens: plan.steps[0].tiles == BEST_DECODE and tokens == 24,
        fails_to_compile,
    ],
    ids=["always", "at-one-size", "at-the-crossover", "does-not-compile"],
)
def test_the_fastest_tiles_are_left_out_if_wrong(tune, is_wrong):
    assert tune(Card(is_wrong)).rejected
    assert BEST_DECODE not in [step.tiles for step in choose_plan(GPU, PROBLEM).steps]


def test_a_wrong_amd_variant_gives_way_to_the_portable_one(tune):
    tune(Card(lambda plan, tokens: plan.variant == "amd"))
    assert choose_plan(GPU, PROBLEM).variant == "portable"


def test_a_failed_search_leaves_the_earlier_file(tune):
    path = tune(Card()).path
    before = path.read_bytes()
    with pytest.raises(KernelCheckError, match="nothing was saved"):
        tune(Card(lambda plan, tokens: True))
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_sizes_that_were_not_measured_keep_the_heuristics_tiles(tune):
    plan, default = tune(Card(), max_tokens=4).plan, heuristic_plan(GPU, PROBLEM)
    assert plan.step_for(4).tiles == BEST_DECODE
    assert all(plan.step_for(n).tiles == default.step_for(n).tiles for n in range(5, 2000))


def test_a_cache_that_cannot_be_written_stops_it_before_the_search(tune, cache_folder):
    cache_folder.parent.write_text("a file in the folder's place")
    card = Card()
    with pytest.raises(OSError, match="Set XDG_CACHE_HOME"):
        tune(card)
    assert card.timed == 0


@pytest.mark.parametrize(
    ("intermediate", "group", "tp"),
    [(96, 32, 1), (96, 32, 2), (384, 128, 8), (352, 64, 4), (80, None, 2)],
)
def test_it_tunes_the_problems_that_the_ranks_will_look_up(intermediate, group, tp, monkeypatch):
    monkeypatch.setattr(workload, "measuring_device", lambda: torch.device("cpu"))
    shape = replace(SHAPE, experts=2, top_k=1, hidden=128, intermediate=intermediate)
    tuned = {
        workload.workload_of(part).problem for part in shards(replace(shape, group_size=group), tp)
    }
    width, schemes = intermediate // tp, [Grouping(INT4, group)]
    layouts = (plan_experts(128, width, True, schemes, schemes, rank * width) for rank in range(tp))
    assert tuned == {Problem((at.gate_up, at.down), shape.dtype, 2, 2, 1) for at in layouts}
