"""vLLM's offloaders in a real engine, whose model is on a pretended card."""

import re

import pytest

from tests.engine.engine import call, completion, converse
from tests.engine.options import KERNELS, PROMPTS, assert_right, model_named

pytest.importorskip("vllm_cpu_host")
pytestmark = pytest.mark.release

OFFLOADERS = {
    "uva": (["--cpu-offload-gb", "1"], {}),  # more than the experts, so vLLM takes the rest
    "copying": (["--cpu-offload-gb", "1"], {"VLLM_WEIGHT_OFFLOADING_DISABLE_UVA": "1"}),
    "prefetch": (["--offload-group-size", "1"], {}),
}


@pytest.mark.parametrize(
    ("offloader", "name", "dtype"),
    [
        ("uva", "mixed", "float32"),
        ("copying", "mixed", "float32"),
        ("prefetch", "mixed", "float16"),  # two layers take turns in one buffer
        ("uva", "reordered", "float32"),
        ("copying", "reordered", "float32"),
        ("prefetch", "reordered", "float32"),
    ],
)
def test_offloaded_layers(tmp_path, offloader, name, dtype):
    model, (flags, environment) = model_named(name, tmp_path), OFFLOADERS[offloader]
    flags = [*flags, "--enforce-eager", "--dtype", dtype]
    flags += ["--worker-cls", "tests.engine.workers.CardWorker"]
    rounds = [[call("resident")], [completion(prompt) for prompt in PROMPTS]]
    ((resident,), answers), log = converse(model, flags, rounds, environment | KERNELS)
    print(log)
    assert_right(model, answers, dtype)

    # vLLM offloads only the parameters that a layer was built with.
    made_later = r"exponent$|shared_expert.*zero_point$"
    names = resident["results"][0]["names"]
    kept = [name for name in names if ".layers." in name and "weight" in name]
    assert any(name.endswith("proj.weight_exponent") for name in kept)
    assert any(name.endswith("w13_weight_exponent") for name in kept) == (offloader != "uva")
    assert log.count("asym_moe has no cache of experts") == 1
    others = [name.rpartition(".")[2] for name in kept if not re.search(made_later, name)]
    # Where the plugin places the experts itself, their small orders of columns stay.
    has_orders = (offloader, name) == ("uva", "reordered")
    assert others == (["w13_weight_g_idx", "w2_weight_g_idx"] if has_orders else [])
