"""`check` and `bench` print every version that a bug report needs."""

import json
import os
import sys

import compressed_tensors
import pytest
import torch
import transformers
import triton

from vllm_asym_moe import __version__
from vllm_asym_moe.tools import machine
from vllm_asym_moe.tools.bench import baselines
from vllm_asym_moe.tools.machine import Card, Machine, version_lines, versions

BENCH = "bench model --tokens 1 --routing uniform --no-dense"


@pytest.mark.parametrize(
    "line", ["check model", pytest.param(BENCH, marks=pytest.mark.interpreter)]
)
def test_they_are_in_the_text_and_the_json_whatever_the_verdict(run, line, monkeypatch):
    monkeypatch.setattr(baselines, "import_vllm", lambda folder: 1 / 0)
    expected = {
        "vllm-asym-moe": __version__,
        "Python": sys.version.split()[0],
        "torch": torch.__version__,
        "Triton": triton.__version__,
        "transformers": transformers.__version__,
        "compressed-tensors": compressed_tensors.__version__,
        "Linux": os.uname().release,
    }
    text, found = run(line).stdout, json.loads(run(f"{line} --json").stdout)["versions"]
    for name, version in expected.items():
        assert found[name].startswith(version)
        assert f"{name} {version}" in text


@pytest.mark.parametrize("driver", ["6.16.6", None])
def test_a_rocm_machine(tmp_path, monkeypatch, driver):
    (tmp_path / "amdgpu").mkdir()
    if driver:
        (tmp_path / "amdgpu/version").write_text(f"{driver}\n")
    monkeypatch.setattr(machine, "_KERNEL_MODULES", tmp_path)
    for name, value in {"rocm": "7.2.0", "hip": "7.2.26015", "cuda": None}.items():
        monkeypatch.setattr(torch.version, name, value, raising=False)
    cards = [Card("Radeon AI PRO R9700", "gfx1201", 2**35)] * 2

    lines = version_lines(versions(Machine("0.36.0+rocm720", "3.8.0", True, cards)))

    assert ", vLLM 0.36.0+rocm720, " in lines["Packages"]
    assert lines["System"].endswith(
        f"ROCm 7.2.0, HIP 7.2.26015, Linux {os.uname().release}, "
        f"driver amdgpu {driver or 'in-tree'}"
    )
    assert lines["GPU"] == "2 x Radeon AI PRO R9700 (gfx1201, 32 GiB)"
