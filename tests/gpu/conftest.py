from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--vllm-folder", type=Path, help="vLLM's package folder, for the baselines")


@pytest.fixture(autouse=True)
def no_tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
