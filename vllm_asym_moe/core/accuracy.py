"""The one error metric, and the bounds on it."""

import math

import torch

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 1e-5}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """L2 norm of the difference over that of `expected`; infinite if either holds a NaN."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    difference = (actual - expected).norm()
    if difference == 0:
        return 0.0
    error = float(difference / expected.norm())
    return math.inf if math.isnan(error) else error
