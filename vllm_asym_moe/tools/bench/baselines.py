"""The baselines that can run on this machine, each checked before it is timed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.tools.bench import vllm_steps
from vllm_asym_moe.tools.bench.marlin import Marlin, MarlinMatrix
from vllm_asym_moe.tools.bench.vllm_layer import VllmLayer, VllmMatrix, vllm_matrices
from vllm_asym_moe.tools.bench.vllm_package import VllmLoader, VllmNotFoundError
from vllm_asym_moe.tools.bench.vllm_steps import Steps
from vllm_asym_moe.tools.bench.workload import Batch, Workload, poisoned_memory, seconds

_STEP_WORDS = {"sort": "sort", "activate": "activation", "total": "sum"}


@dataclass(frozen=True)
class Baseline:
    name: str  # its column and JSON key
    kernel: VllmLayer
    form: type[VllmMatrix]
    compiled: dict[str, Any]  # vLLM's own steps; one that torch must stand in for is not timed

    def measure(self, workload: Workload, batches: list[Batch]) -> Iterator[float]:
        """Seconds for each batch. Raises ValueError at the first wrong result."""
        copies = workload.copies(vllm_matrices(workload.projections, self.form))
        in_torch = vllm_steps.torch_steps(workload.activation, workload.shape.gated)
        for batch in batches:
            steps = vllm_steps.remembered(in_torch)._replace(**self.compiled)
            with poisoned_memory():
                y = self._layer(batch, steps, copies[0], batch.rotations[0])
            if (error := relative_error(y, batch.expected)) > TOLERANCE[y.dtype]:
                raise ValueError(f"its result is off by {error:.1e} at {len(y)} tokens")
            yield seconds(partial(self._layer, batch, steps), copies, batch)

    def _layer(
        self,
        batch: Batch,
        steps: Steps,
        matrices: tuple[VllmMatrix, VllmMatrix],
        ids: torch.Tensor,
    ) -> torch.Tensor:
        return self.kernel.moe(batch.x, *matrices, batch.topk_weights, ids, steps)


def find_baselines(
    workload: Workload, folder: Path | None, load: VllmLoader
) -> tuple[list[Baseline], list[str]]:
    """The baselines, and notes on what is missing. A `folder` that was given must be right."""
    device, shape = workload.device, workload.shape
    on_gpu = device.type == "cuda"
    try:
        vllm = load(folder)
    except VllmNotFoundError as error:
        if folder is not None:
            raise
        return [], [f"No baseline: {error}. Give --vllm-folder a copy of its package folder."]

    group = shape.group_size
    aligned = group and not (shape.hidden % group or shape.intermediate % group)
    if not aligned or shape.bits not in (4, 8) or workload.projections["down"].group_size != group:
        return [], ["No baseline: vLLM's kernels take only int4 or int8 in whole groups."]

    notes = list(vllm.notes)
    steps = vllm_steps.compiled_steps(torch.ops, workload.activation, shape.gated) if on_gpu else {}
    if untimed := [word for step, word in _STEP_WORDS.items() if step not in steps]:
        notes.append(
            f"A baseline's time leaves out its {', '.join(untimed)}, for want of vLLM's compiled "
            "kernel. Ours is the whole layer's."
        )
    baselines = [Baseline("stock", VllmLayer(vllm), VllmMatrix, steps)]
    if on_gpu and hasattr(torch.ops._moe_C, "moe_wna16_marlin_gemm"):
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        marlin = Marlin(torch.ops._moe_C.moe_wna16_marlin_gemm, multiprocessors, device)
        baselines.append(Baseline("marlin", marlin, MarlinMatrix, steps))
    return baselines, [f"Baselines from vLLM {vllm.version}", *notes]
