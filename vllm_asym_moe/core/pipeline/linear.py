"""A dense layer."""

import torch

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.kernels.dequantize import dequantize
from vllm_asym_moe.core.kernels.gemm import Gemm
from vllm_asym_moe.core.kernels.routing import Routing
from vllm_asym_moe.core.layout import PANEL_ROWS, PackedMatrix
from vllm_asym_moe.core.pipeline.chunks import as_input, chunks, in_own_storage
from vllm_asym_moe.core.pipeline.matrix import BY_KERNEL
from vllm_asym_moe.core.pipeline.scratch import inputs_of, results_of
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import DequantizeTiles, Plan, Problem
from vllm_asym_moe.core.tiling.tuning_file import plan_to_run


def linear(x: torch.Tensor, matrix: PackedMatrix, out: torch.Tensor, plan: Plan | None) -> None:
    layout, gemm = matrix.layout, Gemm(matrix)
    gpu, plan = plan_to_run(Problem.of_linear(matrix, x.dtype), plan)
    (tiles,) = plan.step_for(len(x)).tiles
    if isinstance(tiles, DequantizeTiles):
        return _by_dequantize(x.detach(), matrix, out, tiles, gpu)
    # A padded copy of x and a rescaled one, and partial sums.
    buffers = 2 * [inputs_of(layout, x.dtype)] + [results_of(layout, torch.float32)]
    for chunk in chunks(len(x), sum(buffer.row_bytes for buffer in buffers)):
        inputs, y = as_input(x[chunk], layout), in_own_storage(out[chunk])
        BY_KERNEL[tiles.kernel](inputs, y, gemm, Routing(), tiles, gpu)


def _by_dequantize(
    x: torch.Tensor, matrix: PackedMatrix, out: torch.Tensor, tiles: DequantizeTiles, gpu: Gpu
) -> None:
    """Torch's GEMM on a piece of the rows at a time, so each weight is written out once."""
    layout, buffer = matrix.layout, inputs_of(matrix.layout, x.dtype)
    most = max(1, tiles.mebibytes * 2**20 // (PANEL_ROWS * buffer.row_bytes))
    at_once = ceil_div(layout.panels, ceil_div(layout.panels, most))  # pieces of nearly one size
    scratch = buffer.allocate(at_once * PANEL_ROWS, x)
    rest = None if matrix.row_scale is None else matrix.row_scale.new_empty(len(scratch))
    for panel in range(0, layout.panels, at_once):
        dequantize(matrix, panel, scratch[: (layout.panels - panel) * PANEL_ROWS], rest, gpu)
        rows = slice(panel * PANEL_ROWS, min((panel + at_once) * PANEL_ROWS, layout.rows))
        weights = scratch[: rows.stop - rows.start, : layout.columns].T
        y, bias = out[:, rows], None if matrix.bias is None else matrix.bias[0, rows]
        if rest is not None:
            torch.mm(x, weights, out=y)
            factor = rest[: y.shape[1]]
            y.mul_(factor) if bias is None else torch.addcmul(bias, y, factor, out=y)
        elif bias is None:
            torch.mm(x, weights, out=y)
        else:
            torch.addmm(bias.to(x.dtype), x, weights, out=y)
