"""A dense layer."""

import torch

from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.routing import Routing
from vllm_asym_moe.core.layout import PackedMatrix
from vllm_asym_moe.core.pipeline.chunks import as_input, chunks, in_own_storage
from vllm_asym_moe.core.pipeline.matrix import BY_KERNEL
from vllm_asym_moe.core.pipeline.scratch import inputs_of, results_of
from vllm_asym_moe.core.tiling.plan import Plan, Problem
from vllm_asym_moe.core.tiling.tuning_file import plan_to_run


def linear(x: torch.Tensor, matrix: PackedMatrix, out: torch.Tensor, plan: Plan | None) -> None:
    layout, gemm = matrix.layout, Gemm(matrix)
    gpu, plan = plan_to_run(Problem.of_linear(matrix, x.dtype), plan)
    # A padded copy of x and a rescaled one, and partial sums.
    buffers = 2 * [inputs_of(layout, x.dtype)] + [results_of(layout, torch.float32)]
    for chunk in chunks(len(x), sum(buffer.row_bytes for buffer in buffers)):
        inputs, y = as_input(x[chunk], layout), in_own_storage(out[chunk])
        step = plan.step_for(len(inputs))
        BY_KERNEL[step.kernel](inputs, y, gemm, Routing(), *step.tiles, gpu)
