"""Check and time a model's layers on this GPU, beside the baselines."""

import gc
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
import triton

from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.tools import MAX_TOKENS
from vllm_asym_moe.tools.bench.baselines import STOCK, Baseline, Supplier
from vllm_asym_moe.tools.bench.batch import Batch
from vllm_asym_moe.tools.bench.dense_cases import DenseShard
from vllm_asym_moe.tools.bench.report import LayerReport, Report, Row
from vllm_asym_moe.tools.bench.timing import copy_bandwidth
from vllm_asym_moe.tools.bench.workload import (
    ExpertsWorkload,
    Progress,
    RoundedWorkload,
    Shard,
    Workload,
    limited,
    workload_of,
)
from vllm_asym_moe.tools.machine import measuring_device, this_machine, versions
from vllm_asym_moe.tools.vllm_layers.importing import one_line

SKEWS = {"uniform": 0.0, "skewed": 1.0}
CHECKED_TOKENS = 256
# A baseline may round its activations to 8 bits. Up to this error it is timed, and marked.
INEXACT_BOUND = 5e-2
# Kernels for floats may round them to the weights' width, some even where the config says not to.
# That costs about 3% or 10% in each matrix.
FP8_INPUTS_BOUND, FP4_INPUTS_BOUND = 0.1, 0.4
# After this many seconds no further back end starts, which keeps a run under two minutes.
TIME_LIMIT = 95


def default_tokens(most: int = MAX_TOKENS) -> list[int]:
    largest = 2 ** (most.bit_length() - 1)
    return [*(count for count in (1, 4, 16, 64, 512, 2048) if count < largest), largest]


@dataclass(frozen=True)
class Options:
    tokens: Sequence[int] = field(default_factory=default_tokens)
    routings: Sequence[str] = tuple(SKEWS)
    # Beside stock: these names, or "all". None: as many as the time limit allows.
    backends: Collection[str] | None = None
    started: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class _Measured:
    workload: Workload
    batches: list[Batch]  # one for each row
    report: LayerReport


def bench(
    shard: Shard,
    dense: Sequence[DenseShard],
    supplier: Supplier,
    options: Options,
    progress: Progress,
) -> Report:
    """Ours runs with the variant and the tiles that serving would take."""
    parts: list[Shard | DenseShard] = [shard, *dense]
    device = measuring_device()
    installed = this_machine()
    found = versions(replace(installed, vllm=supplier.version or installed.vllm))
    machine, bandwidth = _machine(device), copy_bandwidth(device)
    layers: list[_Measured] = []
    for part in parts:
        workload = workload_of(part)
        progress(f"{workload.name}: asym_moe", len(layers), 4 * len(parts))
        tokens = list(dict.fromkeys(limited(count, part) for count in options.tokens))
        layers.append(_measure_ours(workload, replace(options, tokens=tokens), bandwidth))

    # A kernel that faults spoils the GPU for the whole process, so what matters most goes first.
    queue = [(layer, each) for layer in layers for each in _baselines(layer, supplier, options)]
    queue.sort(key=lambda entry: (entry[1].name != STOCK, entry[1].name == "emulation"))
    for done, (layer, baseline) in enumerate(queue):
        progress(
            f"{layer.report.name}: {baseline.name}", len(parts) + done, len(parts) + len(queue)
        )
        late = options.backends is None and time.monotonic() - options.started > TIME_LIMIT
        if late and baseline.name != STOCK:
            advice = "Compiled kernels are cached, so run it again, or pass --backends all"
            layer.report.notes.append(f"{baseline.name} was skipped to save time. {advice}.")
            continue
        try:
            _measure_baseline(layer, baseline)
        except Exception as failure:  # someone else's code, which must not cost the other figures
            layer.report.notes.append(f"{baseline.name} failed: {one_line(failure)}")
        gc.collect()  # vLLM's layers hold themselves through their loaders

    notes = list(supplier.notes)
    if device.type == "cpu":
        notes.append("This ran in Triton's interpreter, so its times mean nothing.")
    experts, *others = (layer.report for layer in layers)
    seconds = time.monotonic() - options.started
    return Report(machine, found, bandwidth / 1e9, experts, others, notes, seconds)


def _measure_ours(workload: Workload, options: Options, bandwidth: float) -> _Measured:
    shape, problem, plan = workload.shape, workload.problem, workload.serving_plan()
    assert plan is not None  # a workload is on a GPU or in the interpreter
    default = heuristic_plan(current_gpu(), problem)
    tiles = "default" if plan.steps == default.steps else "tuned"
    scheme = str(shape.scheme)
    if shape.down:
        scheme += f"; down {shape.down}"
    report = LayerReport(workload.name, problem.key, scheme, plan.variant, tiles)
    report.rounded = isinstance(workload, RoundedWorkload)
    if shape.input_bits < 16:
        report.notes.append(
            f"The checkpoint's activations have {shape.input_bits} bits. asym_moe keeps 16, and so "
            "does the reference, so a baseline that rounds them has a larger error."
        )
    if plan.variant != default.variant:
        report.notes.append(f"The {default.variant} kernels are not in use: see stderr's warning.")

    batches = []
    for routing in options.routings if isinstance(workload, ExpertsWorkload) else [None]:
        for tokens in options.tokens:
            batch = workload.batch(tokens, SKEWS[routing] if routing else 0, CHECKED_TOKENS)
            error, kernel = workload.our_error(batch, plan), plan.step_for(tokens).kernel
            right = error < TOLERANCE[shape.dtype]
            row = Row(tokens, routing, kernel, batch.experts_read, error, right)
            if right:
                seconds = workload.our_seconds(batch, plan)
                read = batch.experts_read * sum(each.used_bytes for each in problem.matrices)
                row.microseconds["ours"] = seconds * 1e6
                row.bandwidth_share = read / seconds / bandwidth
            report.rows.append(row)
            batches.append(batch)
    workload.free_copies()
    return _Measured(workload, batches, report)


def _baselines(layer: _Measured, supplier: Supplier, options: Options) -> list[Baseline]:
    def wanted(name: str) -> bool:
        return options.backends is None or not {name, "all"}.isdisjoint([STOCK, *options.backends])

    offer, report = supplier.offer(layer.workload), layer.report
    baselines = [each for each in offer.baselines if wanted(each.name)]
    report.kernels = {each.name: each.kernel for each in baselines}
    report.refused = {name: reason for name, reason in offer.refused.items() if wanted(name)}
    report.left_to = offer.left_to
    report.notes += offer.notes
    return baselines


def _measure_baseline(layer: _Measured, baseline: Baseline) -> None:
    name, shape, bound = baseline.name, layer.workload.shape, INEXACT_BOUND
    if shape.scheme.is_float:
        bound = FP4_INPUTS_BOUND if shape.bits == 4 else FP8_INPUTS_BOUND
    with baseline.copies() as copies:
        for row, batch in zip(layer.report.rows, layer.batches, strict=True):
            if (error := batch.error(copies[-1])) < bound:
                row.microseconds[name] = batch.seconds(copies) * 1e6
                if error >= TOLERANCE[batch.x.dtype]:
                    row.inexact.append(name)
                if row.right:
                    row.speedups[name] = row.microseconds[name] / row.microseconds["ours"]
            row.errors[name] = error


def _machine(device: torch.device) -> dict[str, str]:
    """The GPU that was measured, of all that `versions` lists."""
    return {
        "GPU": torch.cuda.get_device_name(device) if device.type == "cuda" else "none",
        "architecture": current_gpu().arch,
        "torch": str(torch.__version__),
        "Triton": triton.__version__,
    }
