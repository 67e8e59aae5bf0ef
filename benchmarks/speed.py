"""`vllm-asym-moe bench` and `tune` from a checkout, with nothing installed but torch and Triton.

PYTHONPATH=. python benchmarks/speed.py mixtral-8x7b --vllm-folder FOLDER

Its one baseline is the Triton kernel that vLLM runs on ROCm, with ROCm's tiles, on any card.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.source_baseline import from_source
from vllm_asym_moe.core.selfcheck import KernelCheckError
from vllm_asym_moe.tools import MAX_TOKENS
from vllm_asym_moe.tools.bench.cases import PRESETS
from vllm_asym_moe.tools.bench.dense_cases import DENSE_PRESETS, Model, dense_shards
from vllm_asym_moe.tools.bench.run import SKEWS, Options, bench, default_tokens
from vllm_asym_moe.tools.bench.workload import shards
from vllm_asym_moe.tools.machine import NoGpuError
from vllm_asym_moe.tools.tune import tune
from vllm_asym_moe.tools.vllm_layers.importing import VllmNotFoundError

SIZES = ("experts", "top_k", "hidden", "intermediate", "bits", "group_size")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def counts(text: str) -> list[int]:
    return sorted(set(map(positive, text.split(","))))


def show_progress(doing: str, done: int, total: int) -> None:
    print(f"[{done}/{total}] {doing}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("preset", nargs="?", default="qwen3-30b-a3b", choices=PRESETS)
    for size in SIZES:
        parser.add_argument(
            f"--{size.replace('_', '-')}", type=positive, help="if not the preset's"
        )
    parser.add_argument("--dtype", default="bfloat16", choices=["float16", "bfloat16"])
    parser.add_argument("--tp", type=positive, default=1)
    parser.add_argument("--enable-expert-parallel", action="store_true")
    parser.add_argument("--max-tokens", type=positive, default=MAX_TOKENS)
    parser.add_argument("--tokens", type=counts, help="batch sizes, such as 1,16,512")
    parser.add_argument("--routing", choices=SKEWS, help="only this one")
    parser.add_argument("--dense", action="store_true", help="also the preset's dense layers")
    parser.add_argument("--vllm-folder", type=Path, help="a copy of vLLM's package folder")
    parser.add_argument("--tune", action="store_true", help="tune first, and save the tiles")
    parser.add_argument("--candidates", type=positive, help="tiles of each kind to try")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    sizes = {size: value for size in SIZES if (value := getattr(options, size))}
    shape = replace(PRESETS[options.preset], dtype=getattr(torch, options.dtype), **sizes)
    try:
        parts = shards(shape, options.tp, options.enable_expert_parallel)
        model = Model(shape, DENSE_PRESETS.get(options.preset))
        dense, notes = dense_shards(model, options.tp) if options.dense else ([], [])
        supplier = from_source(options.vllm_folder)
        for part in [*parts, *dense] if options.tune else []:
            tuned = tune(part, show_progress, options.max_tokens, options.candidates)
            print(tuned.as_text(), file=sys.stderr)
        tokens = options.tokens or default_tokens(options.max_tokens)
        routings = [options.routing] if options.routing else list(SKEWS)
        report = bench(parts[0], dense, supplier, Options(tokens, routings), show_progress)
        report.notes += notes
    except (NoGpuError, VllmNotFoundError, ValueError) as error:
        parser.error(str(error))
    except (KernelCheckError, OSError) as error:
        sys.exit(str(error))
    print(report.as_json() if options.json else report.as_markdown())
    return 0 if report.right else 1


if __name__ == "__main__":
    sys.exit(main())
