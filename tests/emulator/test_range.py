"""The edges of the range that docs/python-api.md states."""

import pytest

from benchmarks.kernel_range import BF16, FP16, intermediate, outlier, span
from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.core.panels import scale_span


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (span, (4, scale_span(4) - 1)),  # a case's scales differ by up to 2 to begin with
        pytest.param(span, (8, scale_span(8) - 1), marks=pytest.mark.release),
        (outlier, (BF16, 1e5)),
        pytest.param(intermediate, (FP16, 1e-3), marks=pytest.mark.release),
        pytest.param(intermediate, (FP16, 6e4), marks=pytest.mark.release),
    ],
)
def test_both_kernels_are_right_at_the_edge(make, arguments):
    case = make(*arguments)
    assert max(case.errors().values()) < TOLERANCE[case.dtype]
