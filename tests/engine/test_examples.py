import os
import runpy
import subprocess
import sys

import pytest
import torch

from tests.engine.engine import FIXTURE, ROOT, run_on_cpu_host
from tests.engine.reference import load_reference
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error

cpu_host = pytest.importorskip("vllm_cpu_host")


@torch.no_grad()
def test_python_api_example_computes_the_layer_that_transformers_does():
    example = runpy.run_path(ROOT / "examples/python_api.py")
    layer = load_reference(FIXTURE).model.layers[0].mlp
    expected = layer(example["x"].float().cpu()[None])[0]
    assert relative_error(example["y"].cpu(), expected) < TOLERANCE[torch.bfloat16]


def test_cpu_host_does_nothing_until_it_is_switched_on():
    environment = {name: value for name, value in os.environ.items() if name != cpu_host.SWITCH}
    program = """
import sys, vllm_cpu_host as host
assert host.platform() is None
assert not {"torch", "vllm", "flashinfer"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_cpu_host_runs_its_command_with_nothing_but_loopback():
    log = run_on_cpu_host(["-c", "import socket; print(*dict(socket.if_nameindex()).values())"])
    if "No network namespace" in log:
        pytest.skip("this system allows no network namespace")
    assert log.split() == ["lo"]
