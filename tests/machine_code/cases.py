"""Compiling is most of the suite's time, so a commit gets only some of the combinations."""

from itertools import product

import pytest


def combinations(on_each_commit, **axes):
    """Parametrize by the product of `axes`. What `on_each_commit` rejects waits for a release."""
    cases = [
        pytest.param(*values, marks=() if on_each_commit(*values) else pytest.mark.release)
        for values in product(*axes.values())
    ]
    return pytest.mark.parametrize(list(axes), cases)
