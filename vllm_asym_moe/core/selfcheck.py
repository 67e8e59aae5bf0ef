"""At load, run every kernel that serving can reach on the real weights, against the torch path.

That also compiles them all before the first request, and logs each before its first launch.
"""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch

from vllm_asym_moe.core.accuracy import relative_error
from vllm_asym_moe.core.activation import Activation, as_activation
from vllm_asym_moe.core.arguments import uses_triton
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.bounds import Rounding
from vllm_asym_moe.core.cache import CachedExperts
from vllm_asym_moe.core.launch_log import LaunchLog
from vllm_asym_moe.core.layout import MatrixLayout, PackedExperts, PackedMatrix
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.moe import fused_moe
from vllm_asym_moe.core.tiling.gpu import Gpu, current_gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.core.tiling.plan import Plan, Problem, Step
from vllm_asym_moe.core.tiling.tuning_file import choose_plan
from vllm_asym_moe.core.trial import ExpertTrials, Trial, linear_trial

_Run = Callable[[Trial, Plan], torch.Tensor]


class _Verdict(NamedTuple):
    plan: Plan
    setting: Hashable  # the card, and what else the kernels were compiled for
    conclusive: bool  # else the weights showed too little, and the next such layer is checked too


_checked: dict[Hashable, _Verdict] = {}


class KernelCheckError(RuntimeError):
    """No kernel variant gives the right answer on this GPU."""


def check_experts(
    experts: PackedExperts,
    *,
    dtype: torch.dtype,
    top_k: int,
    activation: Activation | str = "silu",
    expert_map: torch.Tensor | None = None,
    lora: bool = False,
    backend: str = "auto",
    portable: bool = False,
) -> Plan | None:
    """The plan to give `fused_moe`, with int32 ids and float32 weights. None: no kernel is used.

    With `lora`, the kernels that take an adapter's terms are checked too. With `portable`, only
    that variant is compiled and run, with its default tiles, whatever a tuning file says.
    """
    device = experts.device
    if not uses_triton(backend, device, dtype) or experts.num_experts == 0:
        return None
    gpu = replace(current_gpu(), portable=portable)
    function = as_activation(activation, experts.layout.gated)
    problem = Problem.of_experts(experts, dtype, top_k, expert_map)

    def run(trial: Trial, plan: Plan) -> torch.Tensor:
        weights, ids = trial.routing
        inputs = (trial.x, experts, weights, ids)
        options: dict[str, Any] = {"expert_map": expert_map, "adapter": trial.adapter}
        return fused_moe(*inputs, activation=function, backend="triton", plan=plan, **options)

    map_dtype = None if expert_map is None else expert_map.dtype
    order = None if experts.order is None else (experts.order.shape, experts.order.stride())
    matrices = _form(experts.gate_up), _form(experts.down)
    lead = experts.layout.lead if lora else None
    cached = experts if isinstance(experts, CachedExperts) else None
    directory = cached and (cached.cache.directory.frames.shape, cached.cache.capacity)
    form = (*matrices, experts.layout.gated, function, map_dtype, order, lead, directory)

    @cache
    def kinds() -> list[ExpertTrials]:
        whole = cached.resident() if cached else experts  # so that a wrong copy shows too
        trials = ExpertTrials(whole, Rounding(dtype, gpu), top_k, function, expert_map)
        return [trials, replace(trials, lora=True)] if lora else [trials]

    def make_trials(tokens: int, kernel: str) -> list[Trial]:
        return [kind(tokens) for kind in kinds()]

    return _checked_plan((problem, form), gpu, problem, device, form, make_trials, run)


def check_linear(
    matrix: PackedMatrix, *, dtype: torch.dtype, backend: str = "auto", portable: bool = False
) -> Plan | None:
    """The plan to give `linear`. The keywords and the result are `check_experts`'s."""
    device = matrix.codes.device
    if not uses_triton(backend, device, dtype):
        return None

    def run(trial: Trial, plan: Plan) -> torch.Tensor:
        return linear(trial.x, matrix, backend="triton", plan=plan)

    gpu, problem = replace(current_gpu(), portable=portable), Problem.of_linear(matrix, dtype)

    def make_trials(tokens: int, kernel: str) -> list[Trial]:
        return [linear_trial(matrix, Rounding(dtype, gpu, kernel == "dequantize"), tokens)]

    key = matrix.layout, dtype
    return _checked_plan(key, gpu, problem, device, _form(matrix), make_trials, run)


def linear_plan(layout: MatrixLayout, dtype: torch.dtype) -> Plan | None:
    """What `check_linear` last gave for such a matrix. A torch operator cannot take a plan."""
    verdict = _checked.get((layout, dtype))
    return verdict.plan if verdict else None


def first_working_plan(
    gpu: Gpu, problem: Problem, preferred: Plan, fault_of: Callable[[Plan], str | None]
) -> Plan:
    """`preferred`, else the heuristic's plan, else its plan for the portable variant.

    A dense layer tries each of those with torch's GEMM, and then without.
    """
    choices = product((gpu, replace(gpu, portable=True)), (True, False))
    defaults = (heuristic_plan(each, problem, torch_gemm) for each, torch_gemm in choices)
    faults: dict[str, None] = {}  # each once
    for plan in dict.fromkeys([preferred, *defaults]):
        if fault := fault_of(plan):
            faults[fault] = None
            continue
        if faults:
            logger.warning(
                "On %s, %s. Using the %s variant with default tiles instead.",
                gpu.arch,
                "; ".join(faults),
                plan.variant,
            )
        return plan
    raise KernelCheckError(f"No kernel works on {gpu.arch} for {problem.key}: {'; '.join(faults)}.")


def _form(matrix: PackedMatrix) -> Hashable:
    """What a kernel is compiled for, besides the problem."""
    large = (tensor.untyped_storage().nbytes() >= 2**31 for _, tensor in matrix.tensors())
    return matrix.scale.dtype, *large


def _checked_plan(
    key: Hashable,
    gpu: Gpu,
    problem: Problem,
    device: torch.device,
    form: Hashable,
    make_trials: Callable[[int, str], list[Trial]],  # for a token count and a kernel
    run: _Run,
) -> Plan:
    setting, level = (gpu, device, form), logging.INFO
    if (known := _checked.get(key)) and known.setting == setting:
        if known.conclusive:
            return known.plan
        level = logging.DEBUG  # these kernels have run before
    log = LaunchLog(gpu.arch, device, problem, level)
    trials_on = cache(make_trials)

    def trials_for(step: Step) -> list[Trial]:
        # Enough tokens that each of the experts in use fills more than one block.
        slots = min(2, problem.local_experts) * (step.tiles[0].tokens + 2)
        trials = trials_on(max(2, ceil_div(slots, problem.top_k)), step.kernel)
        if any(trial.bound == math.inf for trial in trials):
            dtype = str(problem.dtype).removeprefix("torch.")
            raise KernelCheckError(
                f"The weights of {problem.key} give no finite result in {dtype}, even in plain "
                "torch. Their scales or biases are damaged, or too large for that dtype."
            )
        return trials

    def fault_of(plan: Plan) -> str | None:
        faults = (
            _fault(plan, step, each, run, log) for step in plan.steps for each in trials_for(step)
        )
        return next(filter(None, faults), None)

    preferred = heuristic_plan(gpu, problem) if gpu.portable else choose_plan(gpu, problem)
    plan = first_working_plan(gpu, problem, preferred, fault_of)
    log.close()
    conclusive = all(each.conclusive for step in plan.steps for each in trials_for(step))
    _checked[key] = _Verdict(plan, setting, conclusive)
    return plan


def _fault(plan: Plan, step: Step, trial: Trial, run: _Run, log: LaunchLog) -> str | None:
    subject = f"the {plan.variant} variant of the {step.kernel} kernel"
    subject += " for LoRA" if trial.adapter else ""
    # A fault on the GPU is raised again as this block ends. No other variant could run after it.
    with log.step(plan.variant, step, lora=trial.adapter is not None) as launches:
        try:
            actual = run(trial, Plan(plan.variant, (replace(step, min_tokens=1),)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compilers raise many unrelated types
            logger.debug("%s failed", subject, exc_info=True)
            return f"{subject} does not compile or launch ({type(error).__name__}: {error})"
    if figures := _disagreement(trial, actual, launches):
        return f"{subject} disagrees with the torch path ({figures})"
    return None


def _disagreement(trial: Trial, actual: torch.Tensor, launches: list[dict[str, Any]]) -> str | None:
    from vllm_asym_moe.core.kernels.watch import stored_intermediate  # imports Triton

    assert trial.result is not None
    # Where a few large terms cancel, rounding alone can exceed the tolerance.
    if trial.exact.any():  # else there is nothing to be relative to
        limit = max(trial.bound, trial.result.relative)
        if (error := relative_error(actual, trial.exact)) > limit:
            return f"error {error:.1e}, limit {limit:.1e}"
    # A fault in gate or up spreads thinly over all outputs, but stands out in the intermediate.
    for name, expected, values in (
        ("an intermediate value", trial.intermediate, stored_intermediate(launches)),
        ("an output", trial.result, actual),
    ):
        if expected and values is not None and (excess := expected.excess(values)) > 1:
            return f"{name} is off by {excess:.2g} times what rounding allows"
    return None
