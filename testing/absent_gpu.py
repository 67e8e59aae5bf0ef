"""Compile real Triton launches for a GPU that this machine does not have.

    with absent_gpu("gfx1201") as launches:
        fused_moe(x, experts, topk_weights, topk_ids, backend="triton")
    print(launches[0].kernel.asm["amdgcn"])

Only the driver is substituted, so arguments are specialised exactly as on the card.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

MAX_THREADS = 1024
MAX_SHARED_BYTES = {"gfx950": 160 * 1024, "sm_80": 163 * 1024, "sm_90": 227 * 1024}
DEFAULT_MAX_SHARED_BYTES = 64 * 1024


@dataclass(frozen=True)
class Launch:
    kernel: CompiledKernel
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # by parameter name, constexprs included

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def variant(self) -> str | None:
        """None for a kernel that is the same in all."""
        return self.arguments["TARGET"].variant if "TARGET" in self.arguments else None


def gpu_target(arch: str) -> GPUTarget:
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


class _Launcher:
    def __init__(self, source, metadata):
        self.source = source

    def __call__(self, x, y, z, stream, function, packed, metadata, on_enter, on_exit, *values):
        # Triton keeps a launcher for good, so it must ask which driver is active now.
        active, jitted = driver.active, self.source.fn
        compiled = jitted.device_caches[active.arch][0].values()
        kernel = next(kernel for kernel in compiled if kernel.src is self.source)
        launch = Launch(kernel, (x, y, z), dict(zip(jitted.arg_names, values, strict=True)))
        active.launches.append(launch)
        if active.execute is not None:
            active.execute(launch)


class _Driver:
    launcher_cls = _Launcher

    def __init__(self, arch, execute):
        self.arch = arch
        self.execute = execute
        self.launches = []
        self.utils = self

    def get_current_target(self):
        return gpu_target(self.arch)

    def get_current_device(self):
        # Triton keys its compiled kernels by device, so each architecture is a device of its own.
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": MAX_SHARED_BYTES.get(device, DEFAULT_MAX_SHARED_BYTES)}

    def load_binary(self, name, binary, shared, device):
        # No module handle: Triton would unload it later, through whichever driver is active then.
        return None, None, 0, 0, MAX_THREADS


@contextmanager
def absent_gpu(
    arch: str, execute: Callable[[Launch], None] | None = None
) -> Iterator[list[Launch]]:
    """Yield the list of launches made inside the block. Nothing runs unless `execute` runs it."""
    previous = driver._active  # `driver.active` would look for a real GPU
    substitute = _Driver(arch, execute)
    driver.set_active(substitute)
    try:
        yield substitute.launches
    finally:
        driver.set_active(previous)
