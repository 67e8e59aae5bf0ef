"""Compiling is most of the suite's time, so a commit gets only some of the combinations."""

from itertools import product

import pytest
import triton
from packaging.version import Version


def combinations(on_each_commit, **axes):
    """Parametrize by the product of `axes`. What `on_each_commit` rejects waits for a release."""
    cases = [
        pytest.param(*values, marks=() if on_each_commit(*values) else pytest.mark.release)
        for values in product(*axes.values())
    ]
    return pytest.mark.parametrize(list(axes), cases)


def skip_where_triton_lacks(arch):
    release = Version(triton.__version__).release
    if (arch == "gfx906" and release < (3, 8)) or (arch == "gfx1030" and release >= (3, 9)):
        pytest.skip(f"this Triton compiles nothing for {arch}")
