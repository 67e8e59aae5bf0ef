"""A whole model under vLLM's torch.compile and Inductor, in a real engine."""

import re
import shutil

import pytest

from tests.engine.engine import FIXTURE, completion, converse
from tests.engine.options import KERNELS, PROMPTS, REORDERED, assert_right, save_mixed_model

pytest.importorskip("vllm_cpu_host")
pytestmark = [pytest.mark.release, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]


def assert_serves_compiled(model, cache, dtype, dense_layers, *options):
    """Returns the log."""
    environment = KERNELS | {"TORCHDYNAMO_DISABLE": "0", "VLLM_CACHE_ROOT": str(cache)}
    flags = ["--dtype", dtype, "--max-num-batched-tokens", "64", "--max-num-seqs", "4", *options]
    # Alone and together, so that one graph meets many batch sizes, and both of our kernels.
    rounds = [[completion(PROMPTS[-1])], [completion(prompt) for prompt in PROMPTS]]
    (alone, together), log = converse(model, flags, rounds, environment)
    print(log)
    assert_right(model, alone + together, dtype)
    (graph,) = (path.read_text() for path in cache.rglob("computation_graph.py"))
    assert len(re.findall(r"asym_moe\.linear\(.*weight_packed", graph)) == dense_layers
    assert "moe_forward" in graph
    return log


def test_a_shared_expert_and_dense_layers_with_and_without_zero_points(tmp_path):
    model = save_mixed_model(tmp_path / "model")
    # The shared expert's run inside vLLM's operator for the MoE layer.
    assert_serves_compiled(model, tmp_path / "cache", "float32", dense_layers=4)


def test_reordered_weights_and_a_second_start_from_the_cache(tmp_path):
    for is_cached in (False, True):
        log = assert_serves_compiled(REORDERED, tmp_path, "float16", dense_layers=2)
        assert ("Compiling a graph" in log) != is_cached
        assert ("Directly load" in log) == is_cached


# In the last, one wrong code would hide in float16's tolerance.
@pytest.mark.parametrize(
    ("name", "dtype"), [("nvfp4", "float16"), ("mxfp4", "float16"), ("modelopt-blocks", "float32")]
)
def test_floats(tmp_path, name, dtype):
    assert_serves_compiled(FIXTURE.parent / f"tiny-{name}", tmp_path, dtype, dense_layers=2)
