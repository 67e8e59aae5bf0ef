"""At load, run every kernel that serving can reach on the real weights, against the torch path.

That also compiles them all before the first request.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from vllm_asym_moe.core import reference
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.core.activation import Activation, as_activation
from vllm_asym_moe.core.arguments import uses_triton
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.layout import PackedExperts, PackedMatrix
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.core.moe import fused_moe
from vllm_asym_moe.core.tiling import heuristic as tiles
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.plan import Plan, Problem, Step
from vllm_asym_moe.core.tiling.tuning_file import choose_plan

# Given a token count and a plan of one step: the kernels' result, the torch path's, and the torch
# path's when it rounds wherever the kernels store a value.
_Trial = Callable[[int, Plan], tuple[torch.Tensor, torch.Tensor, torch.Tensor]]

_checked: dict[Hashable, Plan] = {}


class KernelCheckError(RuntimeError):
    """No kernel variant gives the right answer on this GPU."""


def check_experts(
    experts: PackedExperts,
    *,
    dtype: torch.dtype,
    top_k: int,
    activation: Activation | str = "silu",
    expert_map: torch.Tensor | None = None,
    backend: str = "auto",
) -> Plan | None:
    """The plan to give `fused_moe`, with int32 ids and float32 weights. None: no kernel is used."""
    device = experts.device
    if not uses_triton(backend, device, dtype) or experts.num_experts == 0:
        return None
    function = as_activation(activation, experts.layout.gated)
    problem = Problem.of_experts(experts, dtype, top_k, expert_map)
    mapped = torch.arange(experts.num_experts, device="cpu") if expert_map is None else expert_map
    # The first and the last expert, which lie farthest apart in memory, and a skipped slot.
    ends = (mapped >= 0).nonzero()[[0, -1], 0].int().to(device)

    def trial(tokens: int, plan: Plan) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        x = _noise(tokens, experts.layout.hidden_size, dtype, device)
        weights = _noise(tokens, top_k, torch.float32, device).softmax(-1)
        ids = ends[torch.arange(tokens * top_k, device=device).view(tokens, top_k) % 2]
        ids[-1, -1] = -1
        inputs = (x, experts, weights, ids)
        return (
            fused_moe(
                *inputs, activation=function, expert_map=expert_map, backend="triton", plan=plan
            ),
            reference.moe(*inputs, function, expert_map),
            reference.moe(*inputs, function, expert_map, stored_as=dtype),
        )

    map_dtype = None if expert_map is None else expert_map.dtype
    form = (_form(experts.gate_up), _form(experts.down), experts.layout.gated, function, map_dtype)
    return _working_plan(problem, form, trial)


def check_linear(matrix: PackedMatrix, *, dtype: torch.dtype, backend: str = "auto") -> Plan | None:
    """The plan to give `linear`. None: no kernel is used."""
    device = matrix.codes.device
    if not uses_triton(backend, device, dtype):
        return None

    def trial(tokens: int, plan: Plan) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        x = _noise(tokens, matrix.layout.columns, dtype, device)
        exact = reference.project(x, matrix, 0)
        return linear(x, matrix, backend="triton", plan=plan), exact, exact

    return _working_plan(Problem.of_linear(matrix, dtype), _form(matrix), trial)


def _form(matrix: PackedMatrix) -> Hashable:
    """What a kernel is compiled for, besides the problem."""
    large = (tensor.untyped_storage().nbytes() >= 2**31 for _, tensor in matrix.tensors())
    return matrix.codes.device, matrix.scale.dtype, *large


def _noise(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # leaves the server's own seed alone
    noise = torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(device, dtype)


def _working_plan(problem: Problem, form: Hashable, trial: _Trial) -> Plan:
    gpu = current_gpu()
    key = (gpu, problem, form)
    if key in _checked:
        return _checked[key]

    by_rule = tiles.rule(gpu, problem)
    plans = dict.fromkeys(
        [choose_plan(gpu, problem), by_rule, replace(by_rule, variant="portable")]
    )
    faults: list[str] = []
    for plan in plans:
        found = (_fault(problem, plan, step, trial) for step in plan.steps)
        if fault := next(filter(None, found), None):
            faults.append(fault)
            continue
        if faults:
            logger.warning(
                "On %s, %s. Using the %s variant with default tiles instead.",
                gpu.arch,
                "; ".join(faults),
                plan.variant,
            )
        _checked[key] = plan
        return plan
    raise KernelCheckError(f"No kernel works on {gpu.arch} for {problem.key}: {'; '.join(faults)}.")


def _fault(problem: Problem, plan: Plan, step: Step, trial: _Trial) -> str | None:
    # Enough tokens that each of the experts in use fills more than one block.
    block = getattr(step.tiles[0], "tokens", 0)
    tokens = max(2, ceil_div(min(2, problem.local_experts) * (block + 2), problem.top_k))
    subject = f"the {plan.variant} variant of the {step.kernel} kernel"
    try:
        actual, exact, rounded = trial(tokens, Plan(plan.variant, (replace(step, min_tokens=1),)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compilers raise many unrelated types
        logger.debug("%s failed", subject, exc_info=True)
        return f"{subject} does not compile or launch ({type(error).__name__}: {error})"
    # Weights whose outputs are subnormal in fp16 lose precision in any kernel.
    bound = max(TOLERANCE[problem.dtype], 2 * relative_error(rounded.to(problem.dtype), exact))
    if (measured := relative_error(actual, exact)) > bound:
        return f"{subject} disagrees with the torch path (error {measured:.1e}, limit {bound:.1e})"
    return None
