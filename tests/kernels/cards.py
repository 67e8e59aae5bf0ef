"""Where the real launch code runs: on this machine's GPU, or through the compiler and emulator."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import pytest
import torch

from testing.absent_gpu import absent_gpu
from testing.emulator import execute
from tests.kernels.layer import mapped
from tests.kernels.lora import LoraLayer
from vllm_asym_moe import fused_moe
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.tiling.gpu import Gpu, current_gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import DecodeTiles, GroupedTiles, Plan, Problem, Step

each_kernel = pytest.mark.parametrize("kernel", ["decode", "grouped"])


@dataclass(frozen=True)
class Card:
    """Its methods take a plan, a kernel's name for its first step, or None for what serves."""

    arch: str | None  # to emulate

    @property
    def device(self):
        return "cpu" if self.arch else "cuda"

    @property
    def gpu(self):
        return Gpu(self.arch, 32) if self.arch else current_gpu()

    def steps(self, problem, portable=False):
        """Each step that serving would take, as a plan that takes it for any number of tokens."""
        plan = heuristic_plan(replace(self.gpu, portable=portable), problem)
        return [Plan(plan.variant, (replace(step, min_tokens=1),)) for step in plan.steps]

    def first_step(self, problem, kernel, portable=False):
        return next(p for p in self.steps(problem, portable) if p.steps[0].kernel == kernel)

    def steps_with_tokens(self, layer, portable=False):
        """With so many tokens that an expert overflows a block."""
        sharing = max(1, layer.shape.experts // layer.shape.top_k)
        for plan in self.steps(problem_of(layer), portable):
            yield plan, max(plan.steps[0].block * sharing, 3) + 1

    def moe(self, plan, experts, x, weights, ids, **options):
        if isinstance(plan, str):
            problem = Problem.of_experts(experts, x.dtype, ids.shape[1], options.get("expert_map"))
            plan = self.first_step(problem, plan)
        with self.running(plan):
            return fused_moe(x, experts, weights, ids, backend="triton", plan=plan, **options)

    def linear(self, plan, matrix, x):
        with self.running(plan):
            return linear(x, matrix, backend="triton", plan=plan)

    def run(self, layer, plan, *inputs, **options):
        return self.moe(plan, layer.experts, *inputs, activation=layer.shape.activation, **options)

    def check(self, layer, plan, x, weights, ids, with_map=False):
        """Against float64, and with its adapters if the layer has them."""
        given, expert_map, ids = mapped(ids) if with_map else (ids, None, ids)
        adapter = layer.adapter(x, weights, ids) if isinstance(layer, LoraLayer) else None
        y = self.run(layer, plan, x, weights, given, expert_map=expert_map, adapter=adapter)
        layer.assert_right(y, x, weights, ids, plan)

    @contextmanager
    def running(self, plan=None):
        if not self.arch:
            yield
            return
        with absent_gpu(self.arch, execute) as launches:
            yield
        assert not plan or f"{plan.steps[0].kernel}_kernel" in {each.name for each in launches}


GPU, GFX1201, GFX1100 = Card(None), Card("gfx1201"), Card("gfx1100")


def on_cards(on_each_commit=lambda arch: arch == "gfx1201", **axes):
    """Parametrize by `card` and the product of `axes`. A real GPU runs all of them.

    Compiling is slow, so what `on_each_commit(arch, ...)` rejects is emulated only for a release.
    """

    def case(card, *values):
        marks = pytest.mark.gpu
        if card.arch:
            marks = () if on_each_commit(card.arch, *values) else pytest.mark.release
        name = "-".join(map(str, [card.arch or "gpu", *values]))
        return pytest.param(card, *values, marks=marks, id=name)

    cases = product([GPU, GFX1201, GFX1100], *axes.values())
    return pytest.mark.parametrize(("card", *axes), [case(*each) for each in cases])


def at_release(*_):
    return False


def problem_of(layer):
    return Problem.of_experts(layer.experts, layer.shape.dtype, layer.shape.top_k)


def small_plan(gpu, problem, torch_gemm=False):
    """One tile for each kernel, which spares the compiler and the emulator."""
    count = len(problem.matrices)
    decode, grouped = (DecodeTiles(64, 1),) * count, (GroupedTiles(16, 1, 32),) * count
    return Plan(gpu.variant, (Step(1, decode), Step(3, grouped)))


def sparse_zeros(like, size):
    """A flat tensor that takes memory only where it is written."""
    with tempfile.NamedTemporaryFile() as file:
        return torch.from_file(file.name, shared=True, size=size, dtype=like.dtype)
