import pytest

pytest.importorskip("vllm")


@pytest.fixture(autouse=True)
def rocm(poisoned_memory):
    from tests.registry.loading import card

    with card():
        yield
