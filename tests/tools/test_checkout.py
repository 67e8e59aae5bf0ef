"""The benchmark, the tuner and the GPU tests, from a checkout that has only torch and Triton."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.vllm_source import installed_folder

pytestmark = pytest.mark.interpreter

ROOT = Path(__file__).parents[2]
VLLM_FILES = ("_version.py", "model_executor/layers/fused_moe/fused_moe.py")
ABSENT = "compressed_tensors huggingface_hub hypothesis rich safetensors transformers typer vllm"


@pytest.fixture
def vllm_folder(tmp_path):
    for name in VLLM_FILES:
        (tmp_path / "vllm-files" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(installed_folder() / name, tmp_path / "vllm-files" / name)
    return tmp_path / "vllm-files"


@pytest.fixture
def python(tmp_path, cache_folder):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    assert "ModuleNotFoundError" in run("-c", "import typer").stderr
    return run


def test_tune_and_bench(python, vllm_folder, cache_folder):
    layer = "--experts 2 --top-k 1 --hidden 64 --intermediate 32 --dtype float16"
    search = "--max-tokens 1 --tune --candidates 1 --json"
    result = python(
        "benchmarks/speed.py", *layer.split(), *search.split(), "--vllm-folder", vllm_folder
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["right"]
    assert [set(row["microseconds"]) for row in report["rows"]] == [{"ours", "stock"}] * 2
    assert (cache_folder / "interpreter" / f"{report['layer']}.json").is_file()


def test_the_gpu_tests(python, vllm_folder):
    result = python("-m", "pytest", "tests/gpu", "-rs", f"--vllm-folder={vllm_folder}")
    assert result.returncode == 0, result.stdout[-5000:]
    skipped = [line for line in result.stdout.splitlines() if line.startswith("SKIPPED")]
    assert all(
        line.endswith(("needs a GPU", "needs another GPU", "needs vLLM")) for line in skipped
    )
