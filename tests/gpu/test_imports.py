"""A GPU machine may have neither vLLM nor our other dependencies."""

import subprocess
import sys

import pytest

ABSENT = "compressed_tensors huggingface_hub hypothesis rich safetensors transformers typer vllm"
COLLECT = f"""
import os, sys, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
sys.modules.update(dict.fromkeys({ABSENT.split()}))
sys.exit(pytest.main("tests/kernels tests/gpu -m gpu --collect-only -q".split()))
"""


@pytest.mark.release
def test_the_gpus_tests_import_without_them(pytestconfig):
    command = [sys.executable, "-c", COLLECT]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
