"""`bench` and `tune` on the layers that `"dense": "int8"` rounds."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.tools.models import model_config, table
from vllm_asym_moe.core import reference
from vllm_asym_moe.core.accuracy import TOLERANCE
from vllm_asym_moe.tools import tune as tuner
from vllm_asym_moe.tools.bench import vllm_backends, workload
from vllm_asym_moe.tools.bench.baselines import installed_vllm
from vllm_asym_moe.tools.bench.config_dense import configured_model
from vllm_asym_moe.tools.bench.dense_cases import preset_model, rounded_shards

PLAIN = model_config(["re:.*self_attn", "lm_head"]) | {"vocab_size": 100}
FP16 = TOLERANCE[torch.float16]


def shapes(model, tp=1):
    return [(each.shape.intermediate, each.shape.hidden) for each in rounded_shards(model, tp)[0]]


@pytest.fixture
def rocm_gemms(platform, monkeypatch):
    """The weights' shapes that reach vLLM's GEMM for ROCm, which chooses its skinny kernels."""
    from vllm.model_executor.layers import utils

    seen = []

    def gemm(layer, x, weight, bias=None):
        seen.append(tuple(weight.shape))
        return torch.nn.functional.linear(x, weight, bias)

    monkeypatch.setattr(utils, "rocm_unquantized_gemm", gemm)
    return seen


@pytest.mark.parametrize(
    ("preset", "tp", "expected"),
    [
        ("qwen3-30b-a3b", 1, [(5120, 2048), (2048, 4096), (151936, 2048)]),
        ("qwen3-30b-a3b", 8, [(768, 2048), (2048, 512), (18992, 2048)]),
        ("granite-3.1-1b-a400m", 1, [(2048, 1024), (1024, 1024)]),  # its head is tied
    ],
)
def test_a_presets_layers(preset, tp, expected):
    assert shapes(preset_model(preset), tp) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (PLAIN, [(192, 64), (64, 64), (128, 64)]),
        (PLAIN | {"tie_word_embeddings": True}, [(192, 64), (64, 64)]),
        (model_config() | {"vocab_size": 100}, [(128, 64)]),
    ],
)
def test_a_config_alone_says_which_layers_are_rounded(config, expected):
    assert shapes(configured_model(config)) == expected


@pytest.mark.interpreter
def test_each_is_timed_beside_vllms_16_bit_gemm(run, rocm_gemms):
    line = "bench model --tokens 2 --routing uniform --backends stock --int8-dense --json"
    layers = json.loads(run(line, PLAIN).stdout)["dense"]
    assert [(each["name"], each["rounded"], each["kernels"]) for each in layers] == [
        ("qkv, rounded to int8", True, {"stock": "UnquantizedLinearMethod"}),
        ("o, rounded to int8", True, {"stock": "UnquantizedLinearMethod"}),
        ("lm_head, rounded to int8", True, {"stock": "UnquantizedEmbeddingMethod"}),
    ]
    assert set(rocm_gemms) == {(192, 64), (64, 64), (128, 64)}
    for (row,) in (each["rows"] for each in layers):
        assert 0 < row["errors"]["stock"] < FP16
        assert (row["right"], list(row["speedups"])) == (True, ["stock"])


@pytest.mark.interpreter
def test_a_baseline_is_loaded_in_pieces_and_copied(rocm_gemms, monkeypatch):
    monkeypatch.setattr(vllm_backends, "copies_needed", lambda nbytes: 2)
    monkeypatch.setattr(reference, "WEIGHTS_AT_ONCE", 1)
    config = PLAIN | {"vocab_size": 2200, "hidden_size": 1000}
    head = workload.workload_of(rounded_shards(configured_model(config), 2)[0][-1])
    batch = head.batch(1, 0.0)
    with installed_vllm(None, 1) as vllm, vllm.offer(head).baselines[0].copies() as copies:
        copies[0].args[0].weight.data.zero_()
        assert batch.error(copies[0]) == 1
        assert batch.error(copies[1]) < FP16
    assert set(rocm_gemms) == {(1120, 1000)}


@pytest.mark.interpreter
def test_a_head_takes_no_long_prompt(run, rocm_gemms, monkeypatch):
    config, asked = model_config() | {"vocab_size": 64}, []
    monkeypatch.setattr(workload, "_HEAD_TOKENS", 2)
    line = "model --no-dense --int8-dense"
    text = run(f"bench {line} --tokens 1,3,4 --routing uniform --backends stock", config).stdout
    experts, head = text.split("### Linear layer: lm_head, rounded to int8")
    assert [[row["tokens"] for row in table(each)] for each in (experts, head)] == [
        ["1", "3", "4"],
        ["1", "2"],
    ]
    assert "stock is UnquantizedEmbeddingMethod, vLLM's default, in 16 bits" in head

    def tune(shard, progress, max_tokens, candidates):
        asked.append(max_tokens)
        return SimpleNamespace(as_lines=list)

    monkeypatch.setattr(tuner, "tune", tune)
    assert run(f"tune {line}", config).exit_code == 0
    assert asked == [8192, 2]


def test_a_huge_head_is_refused(run):
    result = run("bench model --int8-dense", PLAIN | {"vocab_size": 2**70})
    assert (result.exit_code, "past the limit" in result.stderr) == (1, True)
