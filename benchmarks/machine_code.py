"""Hot-loop instructions for each weight and lane: ours beside the installed vLLM's kernel.

    python -m benchmarks.machine_code [--element int8] [--chart docs/instructions.svg]

Needs no GPU. Each cell is the costlier of the layer's two matrices. These are counts, not times.
That kernel has no FP4, which stands beside our own int4 instead.
"""

import argparse
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch
import triton

from testing.machine_code.figures import TOKENS, compile_layer, compile_vllm, gemms, measure
from vllm_asym_moe.formats.compressed_tensors.tensors import MXFP4_PACKED, NVFP4_PACKED
from vllm_asym_moe.tools.bench.cases import PRESETS
from vllm_asym_moe.tools.layer_shape import LayerShape

TARGETS = ["gfx1201", "gfx1100", "gfx1151", "gfx90a", "gfx942", "gfx950", "sm_90"]
INT4 = PRESETS["qwen3-30b-a3b"]
SHAPES = {
    "int4": INT4,
    "int8": replace(INT4, bits=8),
    "nvfp4": replace(INT4, format=NVFP4_PACKED, group_size=16),
    "mxfp4": replace(INT4, format=MXFP4_PACKED),
}

Row = dict[str, tuple[float, float]]  # for each kind of tile: ours, the baseline's


def count(arch: str, shape: LayerShape) -> Row:
    row = {}
    for kind, tokens in TOKENS.items():
        ours = gemms(compile_layer(arch, shape, tokens))
        if shape.element.code == "int":
            theirs = compile_vllm(arch, shape, tokens)
        else:
            theirs = gemms(compile_layer(arch, replace(INT4, dtype=shape.dtype), tokens))
        row[kind] = tuple(max(measure(each).per_weight for each in side) for side in (ours, theirs))
    return row


def draw(rows: dict[str, Row], subject: str, baseline: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9})
    figure, panels = plt.subplots(1, len(TOKENS), figsize=(9, 3.4), sharex=True, sharey=True)
    for panel, (kind, tokens) in zip(panels, TOKENS.items(), strict=True):
        for side, (name, colour) in enumerate([("asym_moe", "#0b6e99"), (baseline, "#b8b8b8")]):
            places = [index + 0.4 * side - 0.2 for index in range(len(rows))]
            values = [row[kind][side] for row in rows.values()]
            panel.bar_label(panel.barh(places, values, 0.4, color=colour, label=name), fmt=" %.1f")
        panel.set_title(f"{kind} (M={tokens})")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.15)
    panels[0].set_yticks(range(len(rows)), rows)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="upper right", ncols=2, frameon=False)
    figure.suptitle("Instructions for each weight: counted, not timed", x=0.01, ha="left")
    figure.supxlabel(subject, fontsize=9)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--element", choices=SHAPES, default="int4")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--chart", type=Path, help="draw it too; needs the group `chart`")
    options = parser.parse_args()

    dtype = getattr(torch, options.dtype)
    shape = replace(SHAPES[options.element], dtype=dtype)
    baseline, digits = ("vLLM", 1) if shape.element.code == "int" else ("int4", 2)
    subject = (
        f"Qwen3-30B-A3B, {options.element}, groups of {shape.group_size}, {options.dtype}, "
        f"Triton {triton.__version__}, vLLM {version('vllm')}"
    )
    print(f"{subject}: ours / {baseline}'s\n")
    print("| Target |", " | ".join(f"{kind}, M={m}" for kind, m in TOKENS.items()), "|")
    print("|---" * (1 + len(TOKENS)) + "|")
    rows = {}
    for arch in options.targets:
        rows[arch] = count(arch, shape)
        cells = (f"{ours:.2f} / {theirs:.{digits}f}" for ours, theirs in rows[arch].values())
        print(f"| {arch} |", " | ".join(cells), "|", flush=True)
    if options.chart:
        draw(rows, subject, baseline, options.chart)


if __name__ == "__main__":
    main()
