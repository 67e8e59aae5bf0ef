"""Host memory that a GPU's kernels can read. torch's own rounds each size up to a power of two."""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch

_PORTABLE = 1  # pinned for every GPU


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor, pinned for as long as it or a view of it lives. Without a GPU, a plain one.

    Raises MemoryError if the system or the driver refuses.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes or not torch.cuda.is_available():
        return torch.empty(shape, dtype=dtype, device="cpu")
    try:
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the host has no {nbytes:,} bytes to pin: {error}") from None
    mapping.madvise(mmap.MADV_DONTFORK)  # or a fork would have to copy every page
    with suppress(OSError):  # a kernel may lack huge pages, and the driver's work is by the page
        mapping.madvise(mmap.MADV_HUGEPAGE)
    owner = memoryview(mapping)  # the tensor's storage keeps it alive
    tensor = torch.frombuffer(owner, dtype=dtype).view(tuple(shape))
    if code := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), nbytes, _PORTABLE)):
        # The runtime keeps the error for the next launch to report, so let that be a spare one.
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")
        raise MemoryError(f"the GPU's driver refused to pin {nbytes:,} bytes (error {code})")
    weakref.finalize(owner, _unpin, tensor.data_ptr(), mapping).atexit = False
    return tensor


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` if a GPU can read it, else a pinned copy."""
    if tensor.device.type != "cpu" or tensor.is_pinned():
        return tensor
    return pinned_empty(tensor.shape, tensor.dtype).copy_(tensor)


def _unpin(address: int, mapping: mmap.mmap) -> None:
    """Holds the mapping until the driver, which waits for its kernels, has let go of it."""
    torch.cuda.cudart().cudaHostUnregister(address)
