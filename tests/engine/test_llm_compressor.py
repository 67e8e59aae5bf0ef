"""Runs in an environment of its own: make test-llm-compressor."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.engine import FIXTURE

pytestmark = pytest.mark.release
pytest.importorskip("llmcompressor")


def test_the_example_writes_the_committed_fixture(tmp_path):
    from tests.fixtures.make_tiny_qwen3_moe import make_fixture

    make_fixture(tmp_path)
    written, committed = (
        json.loads((folder / "config.json").read_bytes())["quantization_config"]
        for folder in (tmp_path, FIXTURE)
    )
    assert written == committed
    # Not the values: torch's random numbers differ between processors.
    written, committed = (
        {name: (tensor.shape, tensor.dtype) for name, tensor in load_file(file).items()}
        for file in (tmp_path / "model.safetensors", FIXTURE / "model.safetensors")
    )
    assert written == committed
    assert written["model.layers.0.mlp.experts.3.up_proj.weight_zero_point"] == (
        (8, 4),
        torch.int32,
    )
