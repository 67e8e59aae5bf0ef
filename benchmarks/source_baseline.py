"""A baseline without vLLM: the Triton kernel that it runs on ROCm, with ROCm's tiles."""

from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks import vllm_steps
from benchmarks.vllm_layer import VllmLayer, vllm_matrices
from benchmarks.vllm_source import VllmPackage, read_vllm
from vllm_asym_moe.tools.bench.baselines import STOCK, Baseline, Offer, Supplier
from vllm_asym_moe.tools.bench.batch import copies_needed
from vllm_asym_moe.tools.bench.workload import ExpertsWorkload, Workload
from vllm_asym_moe.tools.vllm_layers.importing import VllmNotFoundError

KERNEL = "fused_moe_kernel_gptq_awq as on ROCm"
_STEP_WORDS = {"sort": "sort", "activate": "activation", "total": "sum"}


def from_source(folder: Path | None) -> Supplier:
    """A `folder` that was given must be right."""
    try:
        vllm = read_vllm(folder)
    except VllmNotFoundError as error:
        if folder is not None:
            raise
        return Supplier([f"No baseline: {error}. Give --vllm-folder a copy of its package folder."])
    notes = [f"Baseline from the source of vLLM {vllm.version}", *vllm.notes]
    return Supplier(notes, partial(_offer, vllm))


def _offer(vllm: VllmPackage, workload: Workload) -> Offer:
    if not isinstance(workload, ExpertsWorkload) or workload.ep_size > 1:
        return Offer(notes=["Only `vllm-asym-moe bench` has a baseline for such a layer."])
    shape, group = workload.shape, workload.shape.group_size
    aligned = group and not (shape.hidden % group or shape.intermediate % group)
    if not aligned or shape.bits not in (4, 8):
        return Offer(refused={STOCK: "its kernel takes only int4 or int8 in whole groups"})

    compiled, notes = {}, []
    if workload.device.type == "cuda":
        compiled = vllm_steps.compiled_steps(torch.ops, workload.activation, shape.gated)
    if untimed := [word for step, word in _STEP_WORDS.items() if step not in compiled]:
        notes.append(
            f"The baseline's time leaves out its {', '.join(untimed)}, for want of vLLM's compiled "
            "kernel. Ours is the whole layer's."
        )
    copies = partial(_copies, VllmLayer(vllm), workload, compiled)
    return Offer([Baseline(STOCK, KERNEL, copies)], notes=notes)


@contextmanager
def _copies(kernel: VllmLayer, workload: ExpertsWorkload, compiled: dict):
    in_torch = vllm_steps.torch_steps(workload.activation, workload.shape.gated)

    @cache  # a tensor's hash is its identity
    def steps_for(x):
        return vllm_steps.remembered(in_torch)._replace(**compiled)

    def layer(matrices, x, topk_weights, topk_ids):
        return kernel.moe(x, *matrices, topk_weights, topk_ids, steps_for(x))

    first = vllm_matrices(workload.projections)
    more = range(1, copies_needed(workload.packed.nbytes))
    yield [partial(layer, each) for each in (first, *(deepcopy(first) for _ in more))]
