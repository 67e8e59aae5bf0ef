"""What the kernels need to know about a GPU, from the name of its architecture."""

from dataclasses import dataclass
from functools import cache

import torch

from vllm_asym_moe.core.arguments import interpreting
from vllm_asym_moe.core.tiling.plan import Variant

_FAMILIES = {
    "rdna4": ("gfx120",),
    "rdna3": ("gfx110", "gfx115"),
    "cdna": ("gfx90a", "gfx942", "gfx950"),
    "nvidia": ("sm_8", "sm_9", "sm_1"),  # older cards have too little shared memory for large tiles
    "interpreter": ("interpreter",),
}

# Of the largest card of each architecture.
_COMPUTE_UNITS = {
    "interpreter": 1,
    "gfx1100": 96,
    "gfx1101": 60,
    "gfx1150": 16,
    "gfx1151": 40,
    "gfx1200": 32,
    "gfx1201": 64,
    "gfx90a": 110,
    "gfx942": 304,
    "gfx950": 256,
    "sm_90": 132,
}


@dataclass(frozen=True)
class Gpu:
    arch: str  # "gfx1201", "sm_90", or "interpreter"
    warp_size: int
    portable: bool = False  # plan for it without its own variant

    @property
    def family(self) -> str:
        names = (name for name, prefixes in _FAMILIES.items() if self.arch.startswith(prefixes))
        return next(names, "other")

    @property
    def variant(self) -> Variant:
        if self.portable:
            return "portable"
        if self.arch == "sm_90":
            return "hopper"
        return "amd" if self.family in ("rdna4", "rdna3", "cdna") else "portable"

    @property
    def compute_units(self) -> int:
        return _COMPUTE_UNITS.get(self.arch, 64)

    @property
    def waves(self) -> int:
        """That fill the card: one for each SIMD of an Instinct, more where a wave loads less."""
        return self.compute_units * (4 if self.family == "cdna" else 8)

    @property
    def flushes_fp16(self) -> bool:
        """Whether its matrix and dot instructions read fp16 subnormals as zero. No other's do."""
        return self.arch == "gfx90a"

    def has_dot2(self, dtype: torch.dtype) -> bool:
        """Whether it has a v_dot2_f32_f16, or v_dot2_f32_bf16, that we can use."""
        if self.flushes_fp16:
            return False
        return self.variant == "amd" and (self.arch, dtype) != ("gfx942", torch.bfloat16)


def current_gpu() -> Gpu:
    if interpreting():
        return Gpu("interpreter", 32)
    from triton.runtime import driver

    return _gpu(driver.active.get_current_device())


@cache  # on ROCm, each question about the target goes to the driver
def _gpu(current_device: int) -> Gpu:
    from triton.runtime import driver

    target = driver.active.get_current_target()
    return Gpu(f"sm_{target.arch}" if target.backend == "cuda" else target.arch, target.warp_size)
