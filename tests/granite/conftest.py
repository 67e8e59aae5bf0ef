import pytest

from examples.demo import CHECKPOINT


@pytest.fixture
def granite():
    if not CHECKPOINT.exists():
        pytest.skip("needs the demo's checkpoint: run `make granite`")
    return CHECKPOINT
