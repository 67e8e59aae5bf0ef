"""What `bench` found, as JSON and as Markdown."""

import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from vllm_asym_moe.core.text import printable
from vllm_asym_moe.tools.bench.baselines import STOCK
from vllm_asym_moe.tools.machine import version_lines


@dataclass
class Row:
    tokens: int
    routing: str | None  # None in a dense layer
    kernel: str
    experts_read: int
    error: float
    right: bool
    # By "ours" and each baseline's name. A wrong result gets no time.
    microseconds: dict[str, float] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)  # a baseline's time over ours
    bandwidth_share: float | None = None
    errors: dict[str, float] = field(default_factory=dict)  # of the baselines
    inexact: list[str] = field(default_factory=list)  # baselines timed with more error than ours


@dataclass
class LayerReport:
    name: str
    layer: str
    scheme: str
    variant: str
    tiles: str  # "default" or "tuned"
    rows: list[Row] = field(default_factory=list)
    kernels: dict[str, str] = field(default_factory=dict)  # vLLM's class, by the baseline's name
    refused: dict[str, str] = field(default_factory=dict)  # vLLM's reason, by the same names
    left_to: str | None = None  # vLLM's kernel, if the plugin leaves this layer to it
    rounded: bool = False  # by `"dense": "int8"`, so that stock is in 16 bits
    notes: list[str] = field(default_factory=list)


@dataclass
class Report:
    machine: dict[str, str]
    versions: dict[str, str | None]
    copy_gb_per_s: float
    experts: LayerReport
    dense: list[LayerReport]
    notes: list[str]
    seconds: float

    @property
    def right(self) -> bool:
        return all(row.right for layer in (self.experts, *self.dense) for row in layer.rows)

    def as_json(self) -> str:
        """The experts' keys stand at the top, and a dense layer has the same ones."""
        experts = _as_dict(self.experts)
        content = {
            "right": self.right,
            "machine": self.machine,
            "versions": self.versions,
            "copy_gb_per_s": self.copy_gb_per_s,
            "seconds": self.seconds,
            **experts,
            "notes": self.notes + experts["notes"],
            "dense": [_as_dict(layer) for layer in self.dense],
        }
        return json.dumps(content, indent=2)

    def as_markdown(self) -> str:
        facts = [
            *(f"{label}: {text}" for label, text in version_lines(self.versions).items()),
            f"Measured in {self.seconds:.0f} s on GPU {self.machine['GPU']} "
            f"({self.machine['architecture']}), copy bandwidth {self.copy_gb_per_s:.0f} GB/s",
            *self.notes,
        ]
        parts = [_bullets(facts)]
        for layer in (self.experts, *self.dense):
            is_dense = layer is not self.experts
            parts.append(f"### Linear layer: {layer.name}" if is_dense else "### MoE layer")
            option = "--linear-backend" if is_dense else "--moe-backend"
            parts += [_bullets(_facts(layer, option)), _table(layer)]
        return "\n\n".join(parts)


def _as_dict(layer: LayerReport) -> dict[str, Any]:
    def finite(error: float) -> float | None:  # JSON has no infinity
        return error if math.isfinite(error) else None

    content = asdict(layer)
    for row in content["rows"]:
        row["error"] = finite(row["error"])
        row["errors"] = {name: finite(error) for name, error in row["errors"].items()}
    return content


def _bullets(lines: list[str]) -> str:
    return printable(*(f"- {line}" for line in lines))


def _facts(layer: LayerReport, option: str) -> list[str]:
    facts = [f"Shape {layer.layer}, {layer.scheme}"]
    facts.append(f"asym_moe runs its {layer.variant} kernels, with {layer.tiles} tile sizes")
    if layer.left_to:
        facts.append(f"With the plugin on, vLLM's {layer.left_to} still runs this layer")
    if STOCK in layer.refused:
        facts.append(f"vLLM alone cannot run this layer: {layer.refused[STOCK]}")
    for name, kernel in layer.kernels.items():
        errors = [row.errors[name] for row in layer.rows if name in row.errors]
        chosen = "vLLM's default" if name == STOCK else f"from {option} {name}"
        chosen += ", in 16 bits" * layer.rounded
        facts.append(
            f"{name} is {kernel}, {chosen}" + (f"; error up to {max(errors):.1e}" if errors else "")
        )
    alike = defaultdict(list)
    for name, reason in layer.refused.items():
        if reason != layer.refused.get(STOCK):
            alike[reason.replace(f"'{name}'", "...", 1)].append(name)
    refusals = [f"Unsupported: {option} {', '.join(names)}: {why}" for why, names in alike.items()]
    return facts + layer.notes + refusals


def _table(layer: LayerReport) -> str:
    names = [name for name in layer.kernels if any(name in row.errors for row in layer.rows)]
    rows = [_cells(row, names) for row in layer.rows]
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(f"| {' | '.join(map(str.rjust, cells, widths))} |" for cells in table)


def _cells(row: Row, baselines: list[str]) -> dict[str, str]:
    def show(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    cells = {"tokens": str(row.tokens)} | ({"routing": row.routing} if row.routing else {})
    cells |= {"kernel": row.kernel, "rel. error": f"{row.error:.1e}"}
    cells["asym_moe µs"] = show(row.microseconds.get("ours"), ".1f") if row.right else "WRONG"
    for name in baselines:
        time = ("~" if name in row.inexact else "") + show(row.microseconds.get(name), ".1f")
        cells[f"{name} µs"] = "WRONG" if name in row.errors and time == "-" else time
        cells[f"speedup vs {name}"] = show(row.speedups.get(name), ".2f")
    return cells | {"% of copy bandwidth": show(row.bandwidth_share, ".0%")}
