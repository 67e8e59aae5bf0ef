"""The baselines that can run on this machine, each checked before it is timed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from vllm_asym_moe.diagnostics import stock_steps
from vllm_asym_moe.diagnostics.error import TOLERANCE, relative_error
from vllm_asym_moe.diagnostics.marlin import Marlin, MarlinMatrix
from vllm_asym_moe.diagnostics.stock import Stock, StockMatrix, StockNotFoundError, stock_matrices
from vllm_asym_moe.diagnostics.stock_steps import Steps
from vllm_asym_moe.diagnostics.workload import Batch, Workload, seconds


@dataclass(frozen=True)
class Baseline:
    name: str
    kernel: Stock
    form: type[StockMatrix]
    compiled: Steps | None  # without vLLM's own steps, only the two products are timed

    def measure(self, workload: Workload, batches: list[Batch]) -> Iterator[float]:
        """Seconds for each batch. Raises ValueError at the first wrong result."""
        copies = workload.copies(stock_matrices(workload.projections, self.form))
        steps = self.compiled or stock_steps.torch_steps(workload.activation, workload.shape.gated)
        for batch in batches:
            y = self._layer(batch, steps, copies[0], batch.rotations[0])
            if (error := relative_error(y, batch.expected)) > TOLERANCE[y.dtype]:
                raise ValueError(f"its result is off by {error:.1e} at {len(y)} tokens")
            timed = self.compiled or stock_steps.remembered(steps)
            yield seconds(partial(self._layer, batch, timed), copies, batch)

    def _layer(
        self,
        batch: Batch,
        steps: Steps,
        matrices: tuple[StockMatrix, StockMatrix],
        ids: torch.Tensor,
    ) -> torch.Tensor:
        return self.kernel.moe(batch.x, *matrices, batch.topk_weights, ids, steps)


def find_baselines(workload: Workload, folder: Path | None) -> tuple[list[Baseline], list[str]]:
    """The baselines, and notes on what is missing. A `folder` that was given must be right."""
    device, shape = workload.device, workload.shape
    on_gpu = device.type == "cuda"
    try:
        stock = Stock(folder, torch.cuda.get_device_name(device) if on_gpu else "")
    except StockNotFoundError as error:
        if folder is not None:
            raise
        return [], [f"No baseline: {error}. Give --vllm-folder a copy of its package folder."]

    group = shape.group_size
    aligned = group and not (shape.hidden % group or shape.intermediate % group)
    if not aligned or shape.bits not in (4, 8) or workload.projections["down"].group_size != group:
        return [], ["No baseline: stock's kernels take only int4 or int8 in whole groups."]

    ops, steps, notes = None, None, []
    try:
        ops = stock_steps.load_compiled_ops(stock.folder) if on_gpu else None
    except OSError as error:
        notes.append(f"vLLM's compiled kernels do not load: {error}")
    if ops is not None:
        steps = stock_steps.compiled_steps(ops, workload.activation, shape.gated)
    if steps is None:
        notes.append(
            "A baseline's time is that of its two matrix products alone, without its sort, "
            "activation and sum. Ours is the whole layer's."
        )
    baselines = [Baseline("stock", stock, StockMatrix, steps)]
    if ops is not None and hasattr(ops._moe_C, "moe_wna16_marlin_gemm"):
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        marlin = Marlin(ops._moe_C.moe_wna16_marlin_gemm, multiprocessors, device)
        baselines.append(Baseline("marlin", marlin, MarlinMatrix, steps))
    return baselines, notes
