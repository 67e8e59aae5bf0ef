"""What `check` says that a decode step reads, with and without int8 dense layers."""

import json
import shlex

import pytest

from tests.checkpoint.builder import EXPERTS, HIDDEN, LAYERS, check, moe_checkpoint, run
from vllm_asym_moe.plugin.settings import read_settings

VOCABULARY = 1000  # which vLLM pads to 1024
ATTENTION = {"q": HIDDEN, "k": 64, "v": 64, "o": HIDDEN}
# In each layer: a router and four norms. And the last norm.
KEPT_BYTES = 2 * (LAYERS * (EXPERTS * HIDDEN + 2 * HIDDEN + 2 * 32) + HIDDEN)


def as_published(vocabulary=VOCABULARY):
    """Only its experts are quantized."""
    checkpoint = moe_checkpoint()
    checkpoint.config["vocab_size"] = vocabulary
    checkpoint.quantization["ignore"].append("re:.*self_attn")
    for name in ("lm_head", "model.embed_tokens"):
        checkpoint.plain(name, vocabulary, HIDDEN)
    for layer in range(LAYERS):
        for name, rows in ATTENTION.items():
            checkpoint.plain(f"model.layers.{layer}.self_attn.{name}_proj", rows, HIDDEN)
    return checkpoint


@pytest.fixture
def report(tmp_path_factory):
    def report(checkpoint, *options):
        status, found = check(checkpoint.save(tmp_path_factory.mktemp("step") / "model"), *options)
        assert (status, found["problems"]) == (0, [])
        return found

    return report


@pytest.mark.parametrize("tp", [1, 2])
def test_a_step_reads_top_k_experts_and_all_else_but_the_embedding(report, tp):
    found = report(as_published(), "--tp", tp)
    step, dense = found["step_bytes"], (LAYERS * sum(ATTENTION.values()) + 1024) * HIDDEN // tp
    assert step["experts"] == found["memory_per_rank"]["our_experts_bytes"] * 2 // EXPERTS
    assert step["total"] == step["experts"] + KEPT_BYTES + 2 * dense
    assert dense < step["total_with_int8_dense"] - step["experts"] - KEPT_BYTES <= 1.12 * dense


def test_encoders_drafts_and_tables_are_not_read(report):
    checkpoint = as_published()
    del checkpoint.config["architectures"]
    expected = report(checkpoint)["step_bytes"]
    checkpoint.plain("visual.blocks.0.attn.proj", 256, 256)
    checkpoint.plain("model.embed_tokens_per_layer", VOCABULARY, 2 * HIDDEN)
    checkpoint.plain("mtp.layers.0.self_attn.o_proj", HIDDEN, HIDDEN)
    checkpoint.experts("mtp.layers.0.mlp.experts", checkpoint.quantize)
    assert report(checkpoint)["step_bytes"] == expected


@pytest.mark.parametrize("stores_its_head", [False, True])
def test_a_tied_head_is_read_once_and_keeps_its_bits(report, stores_its_head):
    checkpoint = as_published(1024)
    untied = report(checkpoint)["step_bytes"]
    checkpoint.config["tie_word_embeddings"] = True
    if not stores_its_head:
        checkpoint.remove("lm_head")
    tied = report(checkpoint)["step_bytes"]
    assert tied["total"] == untied["total"]
    more = tied["total_with_int8_dense"] - untied["total_with_int8_dense"]
    assert 0.88 <= more / (1024 * HIDDEN) < 1


@pytest.mark.parametrize(("vocabulary", "suggested"), [(64, False), (320, False), (512, True)])
def test_the_option_is_suggested_from_a_fifth(report, vocabulary, suggested):
    checkpoint = moe_checkpoint()  # whose attention is quantized, so only the head is rounded
    checkpoint.config["vocab_size"] = vocabulary
    for name in ("lm_head", "model.embed_tokens"):
        checkpoint.plain(name, vocabulary, HIDDEN)
    found = report(checkpoint)
    step = found["step_bytes"]
    assert (step["total_with_int8_dense"] <= 0.8 * step["total"]) == suggested
    assert bool(found["int8_command"]) == suggested


def test_the_suggestion_can_be_pasted(tmp_path):
    folder = as_published().save(tmp_path / "my model")
    lines = [" ".join(line.split()) for line in run("check", folder, "--tp", 2).stdout.splitlines()]
    assert "Decode step reads 0.25 MiB per GPU for one request, 0.03 MiB of it experts" in lines
    step = check(folder, "--tp", 2)[1]["step_bytes"]
    less = 1 - step["total_with_int8_dense"] / step["total"]
    assert f"0.15 MiB with int8 dense layers, {less:.0%} less" in lines
    (suggested,) = (shlex.split(line) for line in lines if "--additional-config" in line)
    assert suggested[:-1] == [*shlex.split(lines[-1]), "--additional-config"]
    assert read_settings(json.loads(suggested[-1])).dense == "int8"


def test_a_checkpoint_that_fails_gets_no_suggestion(tmp_path):
    checkpoint = as_published()
    checkpoint.remove("model.layers.1.self_attn.o_proj")
    status, found = check(checkpoint.save(tmp_path / "model"))
    assert (status, found["int8_command"]) == (1, None)


def test_without_a_top_k_there_is_no_figure(report):
    checkpoint = as_published()
    del checkpoint.config["num_experts_per_tok"]
    assert report(checkpoint)["step_bytes"] is None
