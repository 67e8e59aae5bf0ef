"""What the kernels and their tiles need to know about a GPU: one record for each architecture."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch

from vllm_asym_moe.core.arguments import KERNEL_DTYPES, interpreting
from vllm_asym_moe.core.tiling.plan import Variant


@dataclass(frozen=True)
class Architecture:
    family: str
    variant: Variant = "portable"
    compute_units: int = 64  # of its largest card
    waves_per_unit: int = 8  # that keep a compute unit busy
    dot2: tuple[torch.dtype, ...] = ()  # for which it has a v_dot2_f32 that we can use
    flushes_fp16: bool = False  # its matrix and dot instructions read subnormals as zero
    kpack: int = 0  # with MFMA: the instructions that it takes to multiply eight columns a thread
    serializes_loads: bool = False  # in `grouped`, unless a fence follows them
    wgmma: bool = False
    # From this many tokens, a faster GEMM repays writing a dense layer's weights out in 16 bits.
    # docs/tuning.md has the estimate.
    gemm_from: int = 512
    matrix_cores: bool = True
    ids_per_thread: int = 8  # in a step of the sort; with more, RDNA3 spills


_RDNA4 = Architecture("rdna4", "amd", dot2=KERNEL_DTYPES, gemm_from=1024)
_RDNA3 = Architecture("rdna3", "amd", dot2=KERNEL_DTYPES)
_CDNA = Architecture("cdna", "amd", waves_per_unit=4, kpack=2, serializes_loads=True, gemm_from=256)
_NO_MATRIX_CORES = Architecture("other", matrix_cores=False, gemm_from=64)
_NVIDIA = Architecture("nvidia", ids_per_thread=16)

# The longest prefix of a GPU's name applies.
ARCHITECTURES = {
    "": Architecture("other", gemm_from=64),
    "interpreter": Architecture("interpreter", compute_units=1),
    "gfx120": _RDNA4,
    "gfx1200": replace(_RDNA4, compute_units=32),
    "gfx110": _RDNA3,
    "gfx1100": replace(_RDNA3, compute_units=96),
    "gfx1101": replace(_RDNA3, compute_units=60),
    "gfx115": _RDNA3,
    "gfx1150": replace(_RDNA3, compute_units=16),
    "gfx1151": replace(_RDNA3, compute_units=40),
    "gfx10": _NO_MATRIX_CORES,
    "gfx900": _NO_MATRIX_CORES,
    "gfx906": _NO_MATRIX_CORES,
    "gfx90a": replace(_CDNA, compute_units=110, flushes_fp16=True),
    "gfx942": replace(_CDNA, compute_units=304, dot2=(torch.float16,)),
    "gfx950": replace(_CDNA, compute_units=256, dot2=KERNEL_DTYPES, kpack=1),
    # Older cards have too little shared memory for large tiles.
    "sm_8": _NVIDIA,
    "sm_9": _NVIDIA,
    "sm_90": replace(_NVIDIA, variant="hopper", compute_units=132, wgmma=True),
    "sm_1": _NVIDIA,
}


@dataclass(frozen=True)
class Gpu:
    arch: str  # "gfx1201", "sm_90", or "interpreter"
    warp_size: int
    portable: bool = False  # do without its own variant

    @cached_property
    def traits(self) -> Architecture:
        return ARCHITECTURES[max(filter(self.arch.startswith, ARCHITECTURES), key=len)]

    @property
    def family(self) -> str:
        return self.traits.family

    @property
    def variant(self) -> Variant:
        return "portable" if self.portable else self.traits.variant

    @property
    def compute_units(self) -> int:
        return self.traits.compute_units

    @property
    def waves(self) -> int:
        """The number of waves that fills the GPU."""
        return self.compute_units * self.traits.waves_per_unit

    def has_dot2(self, dtype: torch.dtype) -> bool:
        return self.variant == "amd" and dtype in self.traits.dot2


@cache
def with_variant(gpu: Gpu, variant: Variant) -> Gpu:
    return replace(gpu, portable=variant == "portable")


def current_gpu() -> Gpu:
    if interpreting():
        return _INTERPRETER
    from triton.runtime import driver

    return _gpu(driver.active.get_current_device())


_INTERPRETER = Gpu("interpreter", 32)


@cache  # on ROCm, each question about the target goes to the driver
def _gpu(current_device: int) -> Gpu:
    from triton.runtime import driver

    target = driver.active.get_current_target()
    return Gpu(f"sm_{target.arch}" if target.backend == "cuda" else target.arch, target.warp_size)
