"""Check and time one layer on this GPU, beside vLLM's own kernel."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
import triton

from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.core.selfcheck import check_experts
from vllm_asym_moe.core.tiling.gpu import current_gpu
from vllm_asym_moe.core.tiling.heuristic import heuristic_plan
from vllm_asym_moe.tools.bench.baselines import find_baselines
from vllm_asym_moe.tools.bench.timing import copy_bandwidth
from vllm_asym_moe.tools.bench.vllm_package import VllmLoader, import_vllm
from vllm_asym_moe.tools.bench.workload import MAX_TOKENS, Progress, Shard, Workload, token_counts

SKEWS = {"uniform": 0.0, "skewed": 1.0}


@dataclass
class Row:
    tokens: int
    routing: str
    kernel: str
    experts_read: int
    error: float
    right: bool
    # By "ours", "stock" and "marlin". A wrong result gets no time.
    microseconds: dict[str, float] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)  # a baseline's time over ours
    bandwidth_share: float | None = None


@dataclass
class Report:
    machine: dict[str, str]
    layer: str
    variant: str
    tiles: str  # "default" or "tuned"
    copy_gb_per_s: float
    rows: list[Row]
    notes: list[str]

    @property
    def right(self) -> bool:
        return all(row.right for row in self.rows)

    def as_json(self) -> str:
        content = asdict(self)
        for row in content["rows"]:  # JSON has no infinity
            row["error"] = None if row["error"] == torch.inf else row["error"]
        return json.dumps({"right": self.right, **content}, indent=2)

    def as_markdown(self) -> str:
        baselines = list(dict.fromkeys(name for row in self.rows for name in row.speedups))
        header = ["tokens", "routing", "kernel", "error", "ours µs"]
        header += [title for name in baselines for title in (f"{name} µs", f"{name}/ours")]
        table = [[*header, "of copy"], *(_cells(row, baselines) for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * (width - 1) + ":" for width in widths])
        lines = [f"| {' | '.join(map(str.rjust, cells, widths))} |" for cells in table]
        facts = [
            ", ".join(f"{name} {value}" for name, value in self.machine.items()),
            f"Layer {self.layer}, {self.variant} kernels, {self.tiles} tiles",
            f"Copy bandwidth {self.copy_gb_per_s:.0f} GB/s",
            *self.notes,
        ]
        return "\n".join([*(f"- {fact}" for fact in facts), "", *lines])


def _cells(row: Row, baselines: list[str]) -> list[str]:
    def show(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    cells = [str(row.tokens), row.routing, row.kernel, f"{row.error:.1e}"]
    cells.append(show(row.microseconds.get("ours"), ".1f") if row.right else "WRONG")
    for name in baselines:
        cells += [show(row.microseconds.get(name), ".1f"), show(row.speedups.get(name), ".2f")]
    return [*cells, show(row.bandwidth_share, ".0%")]


def bench(
    shard: Shard,
    progress: Progress,
    max_tokens: int = MAX_TOKENS,
    vllm_folder: Path | None = None,
    load_vllm: VllmLoader = import_vllm,
) -> Report:
    """Ours runs with the variant and the tiles that serving would take."""
    workload, shape = Workload(shard), shard.shape
    baselines, notes = find_baselines(workload, vllm_folder, load_vllm)
    cases = [(tokens, routing) for routing in SKEWS for tokens in token_counts(max_tokens)]
    steps = len(cases) * (1 + len(baselines))
    progress("compiling", 0, steps)
    plan = check_experts(
        workload.experts, dtype=shape.dtype, top_k=shape.top_k, activation=workload.activation
    )
    assert plan is not None  # a workload is on a GPU or in the interpreter
    default = heuristic_plan(current_gpu(), workload.problem)
    tiles = "default" if plan.steps == default.steps else "tuned"
    if plan.variant != default.variant:
        notes.append(f"The {default.variant} kernels are not in use: see the warning on stderr.")
    machine, bandwidth = _machine(workload.device), copy_bandwidth(workload.device)

    rows: list[Row] = []
    batches = []
    for tokens, routing in cases:
        progress("ours", len(rows), steps)
        batch = workload.batch(tokens, SKEWS[routing])
        error = workload.our_error(batch, plan)
        right = error < TOLERANCE[shape.dtype]
        row = Row(tokens, routing, plan.step_for(tokens).kernel, batch.experts_read, error, right)
        if right:
            seconds = workload.our_seconds(batch, plan)
            read = workload.experts.nbytes * batch.experts_read / shape.experts
            row.microseconds["ours"] = seconds * 1e6
            row.bandwidth_share = read / seconds / bandwidth
        rows.append(row)
        batches.append(batch)

    for number, baseline in enumerate(baselines, 1):
        try:
            for index, seconds in enumerate(baseline.measure(workload, batches)):
                progress(baseline.name, number * len(rows) + index + 1, steps)
                row = rows[index]
                row.microseconds[baseline.name] = seconds * 1e6
                if row.right:
                    row.speedups[baseline.name] = seconds * 1e6 / row.microseconds["ours"]
        except Exception as failure:  # someone else's code, which must not cost us our figures
            notes.append(f"{baseline.name} stopped: {' '.join(str(failure).split())[:300]}")

    if workload.device.type == "cpu":
        notes.append("This ran in Triton's interpreter, so its times mean nothing.")
    return Report(machine, workload.problem.key, plan.variant, tiles, bandwidth / 1e9, rows, notes)


def _machine(device: torch.device) -> dict[str, str]:
    return {
        "GPU": torch.cuda.get_device_name(device) if device.type == "cuda" else "none",
        "architecture": current_gpu().arch,
        "torch": str(torch.__version__),
        "Triton": triton.__version__,
    }
