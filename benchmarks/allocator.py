"""Make the process's resident memory follow what its tensors hold."""

import ctypes

M_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """glibc otherwise keeps freed blocks, which hides some peaks and inflates others."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)
