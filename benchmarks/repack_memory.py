"""CPU time of `pack_experts`, and its temporary memory beyond its input and its result.

    python -m benchmarks.repack_memory

Exits with 1 above the target of 512 MiB. Linux only.
"""

import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.allocator import return_freed_memory
from vllm_asym_moe import pack_experts
from vllm_asym_moe.tools.bench.cases import PRESETS, random_projections

TARGET_MIB = 512
LAYERS = {
    "qwen3-30b-a3b, int4": PRESETS["qwen3-30b-a3b"],
    "mixtral-8x7b, int4, 2 experts": replace(PRESETS["mixtral-8x7b"], experts=2),
    "kimi-k2, int8, 4 experts": replace(PRESETS["kimi-k2"], experts=4, bits=8),
    "kimi-k2, int3, 4 experts": replace(PRESETS["kimi-k2"], experts=4, bits=3),
}


def resident_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main() -> None:
    return_freed_memory()
    worst = 0.0
    for name, shape in LAYERS.items():
        weights = random_projections(shape, torch.Generator())
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = resident_mib("VmRSS"), time.process_time()
        packed = pack_experts(**weights).nbytes / 2**20
        temporary = resident_mib("VmHWM") - before - packed
        memory = f"{packed:.0f} MiB packed, {temporary:.0f} MiB temporary"
        print(f"{name}: {time.process_time() - start:.2f} s, {memory}", flush=True)
        worst = max(worst, temporary)
    sys.exit(worst > TARGET_MIB)


if __name__ == "__main__":
    main()
