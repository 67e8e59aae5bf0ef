"""Checks of the Python API's arguments. Each error starts with the argument's name."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import torch

KERNEL_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_type(name: str, value: object, kind: type, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def as_integer(name: str, value: Any) -> int:
    """Also takes numpy's and torch's integers."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    """A string in `shape` names an axis of any size."""
    check_type(name, tensor, torch.Tensor)
    if tensor.ndim != len(shape) or any(
        not isinstance(want, str) and want != got
        for want, got in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the weights are on {device}")


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def uses_triton(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f'backend must be "auto", "triton" or "torch", got {backend!r}')
    if backend == "auto":
        return dtype in KERNEL_DTYPES and (device.type == "cuda" or interpreting())
    if backend == "triton" and dtype not in KERNEL_DTYPES:
        raise ValueError(f'x must be float16 or bfloat16 for backend="triton", got {dtype}')
    return backend == "triton"
