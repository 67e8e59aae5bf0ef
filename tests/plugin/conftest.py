import logging.handlers

import pytest

pytest.importorskip("vllm")


@pytest.fixture(autouse=True)
def rocm():
    from tests.plugin.platforms import pretend

    with pretend("rocm"):
        yield


@pytest.fixture
def log(caplog):
    """The plugin's own lines. vLLM's loggers do not pass theirs on to pytest's handler."""
    logger = logging.getLogger("vllm.asym_moe")
    handler = logging.handlers.BufferingHandler(capacity=1000)
    logger.addHandler(handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield lambda: [r.getMessage() for r in handler.buffer]
    logger.removeHandler(handler)
