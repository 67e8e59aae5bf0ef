import logging.handlers
import os

import pytest
import torch

if not torch.cuda.is_available():
    # vLLM hides Triton from its models without a GPU, unless it is told that they are all hidden.
    os.environ.update(HIP_VISIBLE_DEVICES="", CUDA_VISIBLE_DEVICES="")


def pytest_collection_modifyitems(items):
    # The longest tests go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.parent.name != "engine")
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    for item in items:
        if item.get_closest_marker("interpreter") and not interpreting:
            item.add_marker(pytest.mark.skip(reason="needs TRITON_INTERPRET=1"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def default_dtype():
    yield
    torch.set_default_dtype(torch.float32)  # vLLM 0.27 leaves the model's after a failed load


@pytest.fixture
def poisoned_memory():
    """In this mode torch fills new tensors with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def log(caplog):
    """The plugin's own lines. vLLM's loggers do not pass theirs on to pytest's handler."""
    logger = logging.getLogger("vllm.asym_moe")
    handler = logging.handlers.BufferingHandler(capacity=1000)
    logger.addHandler(handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield lambda: [r.getMessage() for r in handler.buffer]
    logger.removeHandler(handler)
