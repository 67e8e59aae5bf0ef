import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")


@pytest.fixture(autouse=True)
def rocm():
    from tests.plugin.platforms import pretend

    with pretend("rocm"):
        yield


@pytest.fixture
def any_family(monkeypatch):
    """Stand-ins for what some families look up as they are built, and only a GPU would run."""
    from vllm.model_executor.layers.attention import mla_attention

    gated = ("gelu_tanh_and_mul", "gelu_and_mul", "swigluoai_and_mul", "silu_and_mul_with_clamp")
    for name in (*gated, "relu_squared", "gelu_quick", "gelu_new", "gelu_fast"):
        monkeypatch.setattr(torch.ops._C, name, None, raising=False)
    monkeypatch.setitem(sys.modules, "vllm.compilation.passes.pass_manager", mock.MagicMock())
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", mock.MagicMock())
