import pytest

pytest.importorskip("vllm")


@pytest.fixture(autouse=True)
def rocm(poisoned_memory):
    from vllm.model_executor.layers import rotary_embedding

    from tests.registry.loading import card

    rotary_embedding._ROPE_DICT.clear()  # models share them, and a failed update spoils them
    with card():
        yield
