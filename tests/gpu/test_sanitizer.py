"""NVIDIA's compute-sanitizer sees an access outside a tensor even where the result is right."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_asym_moe.core.tiling.gpu import current_gpu

pytestmark = pytest.mark.gpu

# Without torch's cache, each tensor is an allocation of its own, and so has edges.
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
MEMCHECK = [
    "--tool=memcheck",
    "--kernel-name=regex=^[a-z_]+_kernel$",  # ours, and none of torch's mangled names
    "--padding=256",
    "--error-exitcode=99",
    "--report-api-errors=no",
    "--target-processes=application-only",  # not the compilers that Triton starts
    "--launch-timeout=300",  # importing torch can outlast the default
]
READ_PAST_A_TENSOR = """
import torch, triton, triton.language as tl

@triton.jit
def faulty_kernel(source, target):
    tl.store(target, tl.load(source + 64))

faulty_kernel[(1,)](torch.ones(64, device="cuda"), torch.ones(1, device="cuda"))
torch.cuda.synchronize()
"""


def python_under_memcheck(*arguments):
    tool = [shutil.which("compute-sanitizer"), *MEMCHECK]
    if current_gpu().family != "nvidia" or tool[0] is None:
        pytest.skip("needs an NVIDIA GPU, and compute-sanitizer on the PATH")
    result = subprocess.run(
        [*tool, sys.executable, *map(str, arguments)],
        env=os.environ | UNCACHED,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    return result


def test_no_kernel_reaches_outside_a_tensor():
    tests = Path(__file__).parents[1] / "kernels"
    result = python_under_memcheck(
        "-m", "pytest", "-q", "-m", "gpu", "-k", "ragged or same_id", tests
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert " passed" in result.stdout


def test_the_sanitizer_sees_a_planted_fault(tmp_path):
    (tmp_path / "fault.py").write_text(READ_PAST_A_TENSOR)
    assert "Invalid __global__ read" in python_under_memcheck(tmp_path / "fault.py").stdout
