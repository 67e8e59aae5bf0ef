"""A dense layer on the experts' layout and kernels."""

import torch

from vllm_asym_moe.core import reference
from vllm_asym_moe.core.arguments import FLOAT_DTYPES, check_tensor, check_type, uses_triton
from vllm_asym_moe.core.layout import PackedMatrix
from vllm_asym_moe.core.tiling.plan import Plan


def linear(
    x: torch.Tensor, matrix: PackedMatrix, *, backend: str = "auto", plan: Plan | None = None
) -> torch.Tensor:
    """`x @ weight.T + bias` for a matrix from `pack_linear`. The keywords are `fused_moe`'s."""
    check_type("matrix", matrix, PackedMatrix)
    check_type("plan", plan, Plan, optional=True)
    device = matrix.codes.device
    check_tensor("x", x, ("tokens", matrix.layout.columns), FLOAT_DTYPES, device)
    on_triton = uses_triton(backend, device, x.dtype)

    out = torch.empty(len(x), matrix.layout.rows, dtype=x.dtype, device=device)
    if len(x) == 0:
        return out
    if not on_triton:
        return out.copy_(reference.project(x, matrix, 0))

    from vllm_asym_moe.core.pipeline import linear as pipeline  # imports Triton

    with torch.cuda.device_of(x):  # Triton launches on the current device
        pipeline.linear(x, matrix, out, plan)
    return out
