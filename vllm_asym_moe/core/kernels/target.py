"""What each variant of the kernels does in its own way, and how it is launched."""

from functools import cache
from typing import Any, NamedTuple

import triton

from vllm_asym_moe.core.kernels.amd import EXTERN_LIBS
from vllm_asym_moe.core.tiling.gpu import Gpu
from vllm_asym_moe.core.tiling.plan import Variant

FUSED = {"enable_fp_fusion": True}  # Triton 3.9 warns that this will no longer be the default
_TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


class Target(NamedTuple):
    variant: Variant  # whose packed 16-bit arithmetic dequantizes: amd.py's, hopper.py's or none
    streaming: str = ""  # the hint that keeps a load out of the caches, where Triton has one
    streams_scales: bool = False
    schedules: bool = False  # `amd.fence` and `amd.pin` steer the compiler
    converts_bytes: bool = False  # any byte of a word becomes a float at full rate
    slow_bf16_cast: bool = False
    free_masks: bool = False  # a masked load costs no instruction


TARGETS = {
    "portable": Target("portable"),
    "amd": Target(
        "amd",
        streaming=".cs" if _TRITON >= (3, 8) else "",
        schedules=True,
        converts_bytes=True,
        slow_bf16_cast=True,
    ),
    "hopper": Target("hopper", streaming="evict_first", streams_scales=True, free_masks=True),
}


@cache
def launch_options(gpu: Gpu) -> dict[str, Any]:
    linked = {"extern_libs": EXTERN_LIBS} if gpu.variant == "amd" else {}
    return {"TARGET": TARGETS[gpu.variant], **FUSED, **linked}


def cache_hint(stream: bool, gpu: Gpu) -> str:
    """The CACHE argument of `load4`."""
    return TARGETS[gpu.variant].streaming if stream else ""
