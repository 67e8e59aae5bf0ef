import json
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from tests.tools.models import CONFIG
from vllm_asym_moe.cli import app
from vllm_asym_moe.core.tiling.tuning_file import choose_plan


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty place for tuning files."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    choose_plan.cache_clear()
    yield tmp_path / "cache" / "vllm-asym-moe"
    choose_plan.cache_clear()


@pytest.fixture
def run(tmp_path, monkeypatch, cache_folder):
    """Runs a command beside the folder `model`, which holds `config`. A traceback is raised."""

    def run(line, config=CONFIG):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        with mock.patch.dict(os.environ):
            words = line.split() if isinstance(line, str) else line
            return CliRunner().invoke(app, words, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return run


@pytest.fixture
def platform(request, monkeypatch):
    """ROCm, unless the test names another. vLLM's Triton kernels run there, and no others."""
    from tests.plugin.operators import install_operators
    from tests.plugin.platforms import pretend

    # On 0.27 it wants a real file behind stdout, which CliRunner does not give.
    monkeypatch.setattr("vllm.distributed.parallel_state.suppress_stdout", nullcontext)
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        monkeypatch.setattr(torch.ops._C, name, lambda capability: False, raising=False)
    with pretend(getattr(request, "param", "rocm")):
        install_operators(lambda *where: monkeypatch.setattr(*where, raising=False))
        yield
