"""The cache of experts in real engines, with the other features on, against transformers."""

import json
import re
import shutil

import pytest

from tests.engine.engine import Completion, call, completion, converse
from tests.engine.options import (
    CACHE_COUNTS,
    INT8,
    KERNELS,
    PROMPTS,
    assert_cached,
    assert_right,
    on_int8_grid,
    rounded_layers,
    save_mixed_model,
    with_a_cache,
)
from tests.engine.test_compile import assert_serves_compiled
from tests.engine.test_draft import DRAFT, count, edit_config, save_glm
from tests.engine.test_int8 import edited, upside_down
from tests.engine.test_lora import assert_adapts, batch
from tests.engine.test_sleep import post
from tests.engine.tiny_models import EXPERTS, quantize_in_place, save_model, scheme
from vllm_asym_moe.plugin import compat

pytest.importorskip("vllm_cpu_host")
pytestmark = pytest.mark.release

ASK = [completion(prompt, new_tokens=8) for prompt in PROMPTS]
TWO_RANKS = ["--tensor-parallel-size", "2"]
OFTEN = {"VLLM_LOG_STATS_INTERVAL": "0.05"}


def save_qwen2(folder, layers, *schemes):
    sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=96)
    save_model(
        folder, "qwen2_moe", num_hidden_layers=layers, shared_expert_intermediate_size=64, **sizes
    )
    edited(folder, on_int8_grid)
    return quantize_in_place(folder, *schemes or [scheme(EXPERTS, bits=4, group_size=32)])


def with_other_codes(tensors):
    return {name: ~each if name.endswith("_packed") else each for name, each in tensors.items()}


def test_expert_parallel_int8_a_reload_and_both_sleeps_on_the_kernels(tmp_path):
    model = save_qwen2(tmp_path / "model", 3)
    flags = [*with_a_cache(model, 0.4, ranks=2), *TWO_RANKS, "--enable-expert-parallel", *INT8]
    flags += ["--enforce-eager", "--enable-sleep-mode", "--dtype", "float16"]
    reload = [call("reload_weights", weights_path=str(model))]
    rounds = [ASK[-1:], reload, ASK, post("/sleep?level=1"), post("/wake_up"), ASK]
    rounds += [post("/sleep?level=2"), post("/wake_up"), reload, ASK, CACHE_COUNTS]
    other = edited(upside_down(model, tmp_path / "other"), with_other_codes)
    responses, log = converse(other, flags, rounds, KERNELS | OFTEN)
    print(log)
    for sent, answers in zip(rounds, responses, strict=True):
        if sent is ASK:
            assert_right(model, answers, "float16")
    assert_cached(responses[-1], (1, 1))
    assert len(rounded_layers(log)) == log.count("asym_moe caches") == 2
    before, _, serving = log.partition("Application startup complete")
    assert "expert cache hit rate" not in before
    assert re.search(r"asym_moe expert cache hit rate: [\d.]+% of \d+ reads", serving)


def test_pipeline_parallel_with_two_forms_on_one_stage_and_no_log(tmp_path):
    """The first stage has no experts of ours, and must still meet the other."""
    forms = [(r".*\.layers\.[45]", 4), (r".*\.layers\.[67]", 8)]
    schemes = (scheme(layers + EXPERTS, bits=bits, group_size=32) for layers, bits in forms)
    model = save_qwen2(tmp_path, 8, *schemes)
    flags = [*with_a_cache(model, 0.08), "--pipeline-parallel-size", "2", "--disable-log-stats"]
    flags += ["--enforce-eager", "--dtype", "float32"]
    (answers, counts), log = converse(model, flags, [ASK, CACHE_COUNTS], OFTEN)
    print(log)
    assert_right(model, answers)
    assert_cached(counts, (0, 2))
    assert "hit rate" not in log


def test_data_parallel(tmp_path):
    model = save_qwen2(tmp_path, 3)
    flags = [*with_a_cache(model, 0.4, ranks=2), "--data-parallel-size", "2"]
    flags += ["--enable-expert-parallel", "--enforce-eager", "--dtype", "float32"]
    ask = [completion(prompt, 8, rank=index % 2) for index, prompt in enumerate(PROMPTS)]
    (answers, counts), log = converse(model, flags, [ask, CACHE_COUNTS])
    print(log)
    assert_right(model, answers)
    assert_cached(counts)
    assert log.count("asym_moe caches") == 2


def test_lora_on_two_ranks_after_a_reload(tmp_path):
    model = save_qwen2(tmp_path / "model", 2)
    # vLLM 0.27 cannot reload experts that have adapters, with or without a cache.
    reload = [[call("reload_weights")]] * (compat.release() != (0, 27))
    rounds = [batch("base"), *reload, batch("base", "all", "experts"), CACHE_COUNTS]
    flags = [*with_a_cache(model, 0.3, ranks=2), *TWO_RANKS]
    assert_cached(assert_adapts(model, tmp_path, ["all", "experts"], rounds, *flags)[-2], (1, 1))


def test_a_draft_shares_the_budget_and_guesses_as_it_does_beside_resident_experts(tmp_path):
    def with_a_second_layer(tensors):
        moved = {n.replace(DRAFT, "model.layers.2."): t for n, t in tensors.items()}
        first = {n: t for n, t in tensors.items() if n.startswith("model.layers.0.")}
        return moved | {n.replace(".0.", ".1.", 1): t.flip(0) for n, t in first.items()}

    edit_config(model := save_glm(tmp_path, "", with_a_second_layer), num_hidden_layers=2)
    flags = ["--enforce-eager", "--dtype", "float32", "--max-num-seqs", "4"]
    flags += ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 1})]
    rounds = [[completion(PROMPTS[1], new_tokens=24)], [{"path": "/metrics"}]]
    runner = {"ASYM_MOE_CPU_HOST_RUNNER": "gpu"}
    ((expected,), (usual,)), _ = converse(model, flags, rounds, runner)
    flags += with_a_cache(model, 0.25)
    ((answer,), (metrics,), counts), log = converse(model, flags, [*rounds, CACHE_COUNTS], runner)
    print(log)
    assert Completion.from_response(answer) == Completion.from_response(expected)
    assert count(metrics, "accepted_tokens") == count(usual, "accepted_tokens") > 0
    assert_cached(counts)
    assert log.count("asym_moe caches 5 of 8 experts") == 1
    assert "has no cache" not in log


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_compiled_after_a_resident_start_with_the_same_cache_folder(tmp_path):
    """The experts run inside an opaque operator, so either graph serves both."""
    model, folder = save_mixed_model(tmp_path / "model"), tmp_path / "cache"
    assert_serves_compiled(model, folder, "float32", 4)
    for graph in folder.rglob("computation_graph.py"):
        assert not re.search(r"w(13|2)_weight|cache_frames", graph.read_text())
    environment = KERNELS | {"TORCHDYNAMO_DISABLE": "0", "VLLM_CACHE_ROOT": str(folder)}
    flags = ["--dtype", "float32", "--max-num-batched-tokens", "64", "--max-num-seqs", "4"]
    flags += with_a_cache(model, 0.3)
    (answers, counts), _ = converse(model, flags, [ASK, CACHE_COUNTS], environment)
    assert_right(model, answers)
    assert_cached(counts)
