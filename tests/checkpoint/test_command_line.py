"""Wrong calls, and a machine that has our package but not vLLM's."""

import subprocess
import sys

import pytest

from tests.checkpoint.builder import moe_checkpoint, run
from vllm_asym_moe import __version__

WITHOUT_TORCH = """
import sys
for name in ("torch", "triton", "vllm", "compressed_tensors", "huggingface_hub", "safetensors"):
    sys.modules[name] = None
from vllm_asym_moe.cli import main
main()
"""


def run_without_torch(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_help_needs_no_torch():
    result = run_without_torch("--help")
    assert result.returncode == 0
    assert "export-awq" in result.stdout


def test_the_version_is_the_projects_and_needs_no_torch():
    result = run_without_torch("--version")
    assert (result.returncode, result.stdout) == (0, f"vllm-asym-moe {__version__}\n")


@pytest.mark.parametrize("command", ["check", "export-awq"])
def test_a_missing_package_gets_a_plain_message(tmp_path, command):
    (source := tmp_path / "model").mkdir()
    result = run_without_torch(command, source, *[tmp_path / "awq"] * (command != "check"))
    assert result.returncode == 2
    assert "which is not installed" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", ["check", "bench", "tune"])
@pytest.mark.parametrize(
    "option", ["--tensor-parallel-size 3", "--tensor-parallel-size=3", "-tp 3", "-tp=3", "--tp 3"]
)
def test_vllms_spellings_of_the_tensor_parallel_size(tmp_path, command, option):
    result = run(command, moe_checkpoint(layers=1).save(tmp_path / "model"), *option.split())
    assert " 3 does not divide" in result.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check"], "MODEL"),
        (["check", "model", "--tp", "0"], "--tp"),
        (["check", "model", "--tp", 2**40], "--tp"),
        (["check", "./gone"], "no folder './gone'"),
        (["check", "model/gone"], "no folder 'model/gone'"),
        (["check", "model/config.json"], "not a folder"),
        (["export-awq", "model"], "DST"),
        (["export-awq", "gone", "awq"], "not a folder"),
        (["export-awq", "model", f"{__file__}/awq"], "is not a folder"),
    ],
)
def test_a_wrong_call_exits_with_2(tmp_path, monkeypatch, arguments, cause):
    moe_checkpoint(layers=1).save(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr
