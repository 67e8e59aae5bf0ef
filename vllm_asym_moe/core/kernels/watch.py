"""See each launch before Triton compiles and runs it. Outside the block, launches pay nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from vllm_asym_moe.core.kernels.admit import admit_kernel
from vllm_asym_moe.core.kernels.decode import decode_kernel
from vllm_asym_moe.core.kernels.dequantize import dequantize_kernel
from vllm_asym_moe.core.kernels.fetch import fetch_kernel
from vllm_asym_moe.core.kernels.grouped import grouped_kernel
from vllm_asym_moe.core.kernels.prepare import prepare_kernel
from vllm_asym_moe.core.kernels.states import States
from vllm_asym_moe.core.kernels.topk_sum import topk_sum_kernel

_KERNELS = (
    admit_kernel,
    fetch_kernel,
    prepare_kernel,
    decode_kernel,
    grouped_kernel,
    topk_sum_kernel,
    dequantize_kernel,
)


@contextmanager
def before_each_launch(
    device: torch.device, notice: Callable[[str, dict[str, Any]], None]
) -> Iterator[None]:
    """Call `notice` with each kernel's name and arguments, when all earlier work has finished.

    A GPU reports a fault only when the host waits for it. So we wait before each call and at the
    end, and a kernel's fault surfaces before the next kernel is noticed.
    """
    wait = partial(torch.get_device_module(device).synchronize, device)

    def hook(kernel: Any, *positional: Any, **named: Any) -> None:
        wait()
        notice(kernel.fn.__name__, dict(zip(kernel.arg_names, positional, strict=False)) | named)

    with ExitStack() as stack:
        stack.callback(wait)
        for kernel in _KERNELS:
            kernel.add_pre_run_hook(own := partial(hook, kernel))
            stack.callback(kernel.pre_run_hooks.remove, own)
        yield


def stored_intermediate(launches: list[dict[str, Any]]) -> torch.Tensor | None:
    """Down's input before any copy, found in one chunk's launches. None for a dense layer."""
    for index, first in enumerate(launches):
        if "weights" in first:
            for x in (later.get("x_ptr") for later in launches[index + 1 :]):
                if x is not None:  # decode takes it as words
                    h = x.view(first["out_ptr"].dtype)
                    return States(h, swizzle=first["OUT"].swizzle).unswizzled()
    return None
