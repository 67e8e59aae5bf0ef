"""Families whose own code does much around the layers that we serve, in real engines."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers

from tests.engine.engine import Completion, call, completion, converse
from tests.engine.options import KERNELS, PROMPTS
from tests.engine.reference import logprob_gaps
from tests.engine.test_engines import TOLERANCE
from tests.engine.tiny_models import save_tokenizer
from tests.plugin import newest_families as families
from tests.plugin.checkpoints import group
from tests.plugin.twins import Twins, compress
from vllm_asym_moe.plugin import compat

pytest.importorskip("vllm_cpu_host")
pytestmark = pytest.mark.release

needs_newest = pytest.mark.skipif(
    compat.release() < compat.NEWEST_VLLM, reason="this release cannot run the model on a CPU"
)
EXPERTS = [r"re:.*\.experts\.\d+\..*"]
INT4, ONE_EXPERT = group(targets=EXPERTS), r"experts\.1\.(up|w3)"
# vLLM multiplies by DeepSeek-V4's wo_a in bfloat16, which has three bits less.
IN_BFLOAT16 = 2**3 * TOLERANCE["float16"]
SHORT = PROMPTS[1:]  # the interpreter takes a second for each of Qwen4's tokens
GPU_RUNNER = {"ASYM_MOE_CPU_HOST_RUNNER": "gpu"}


def in_transformers(twins, folder, tensors=None):
    plain = Twins(twins.config, {}, {}, tensors or twins.plain).save(folder, quantized=False)
    model_class = getattr(transformers, twins.config["architectures"][0])
    model, report = model_class.from_pretrained(
        plain, dtype=torch.float32, output_loading_info=True, use_kernels=False
    )
    assert not report["missing_keys"]
    return model


def serve(twins, folder, *flags, prompts=PROMPTS, environment=GPU_RUNNER, before=(), after=()):
    """The completions, and the responses to the requests `before` and `after` them."""
    save_tokenizer(model := twins.save(folder / "model"))
    flags = ["--enforce-eager", "--dtype", "float16", "--max-num-seqs", "4", *flags]
    rounds = [list(before), *([completion(each)] for each in prompts), list(after)]
    (first, *responses, last), log = converse(model, flags, rounds, environment)
    print(log)
    assert "asym_moe is on" in log
    return [Completion.from_response(response) for (response,) in responses], first + last


def assert_right(twins, folder, completions, spoiled, tolerance=TOLERANCE["float16"]):
    """As transformers answers, and not as it does without the tensors that match each `spoiled`."""
    gap = logprob_gaps(in_transformers(twins, folder / "plain"), completions).max()
    print(f"largest gap in a log-probability: {gap:.1e}")
    assert gap < tolerance
    for pattern in spoiled:
        zeros = {name: 0 * t for name, t in twins.plain.items() if re.search(pattern, name)}
        wrong = in_transformers(twins, folder / "wrong", twins.plain | zeros)
        assert logprob_gaps(wrong, completions).max() > tolerance, pattern


def test_laguna_with_its_routing_bias_and_fp8_attention(tmp_path):
    twins = compress(families.laguna(), [INT4])
    twins = families.with_fp8_group(twins, r"self_attn\.[qkvo]_proj", block=None)
    completions, _ = serve(twins, tmp_path, environment=KERNELS)
    assert_right(twins, tmp_path, completions, ["e_score", ONE_EXPERT])


@needs_newest
def test_deepseek_v4_with_fp8_attention_and_compressors(tmp_path):
    twins = compress(families.deepseek_v4(), [INT4])
    twins = families.with_fp8_group(twins, families.DEEPSEEK_V4_FP8, block=None)
    twins.config["expert_dtype"] = "fp8"  # or the model for CPUs renames every dense scale
    completions, _ = serve(twins, tmp_path)
    spoiled = [r"gate\.bias", ONE_EXPERT, r"attn\.compressor\.wkv"]
    assert_right(twins, tmp_path, completions, spoiled, IN_BFLOAT16)


@needs_newest
def test_qwen4_moe_with_fp8_blocks_that_its_config_does_not_declare(tmp_path):
    model = families.qwen4("Qwen4MoeForConditionalGeneration", ple_layer_ids=[], indexer_budget=64)
    twins = families.autoround(compress(model, [group(size=128, symmetric=True, targets=EXPERTS)]))
    twins = families.with_fp8(twins, families.QWEN_FP8, scale_name="weight_scale_inv")
    completions, _ = serve(twins, tmp_path, "--language-model-only", prompts=SHORT)
    assert_right(twins, tmp_path, completions, [ONE_EXPERT, "in_proj_qkv"])


@needs_newest
def test_flash_next_with_its_ngram_table_and_its_draft(tmp_path):
    """transformers has no draft, so that is held against the same values, left unquantized."""
    twins = compress(families.with_qwen4_draft(families.qwen4(indexer_budget=64)), [INT4])
    target = {name: t for name, t in twins.packed.items() if not name.startswith("mtp")}
    draft = {name: t for name, t in twins.plain.items() if name.startswith("mtp")}
    flags = ["--language-model-only", "--engram-config", json.dumps({"cpu_offload": False})]
    flags += ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 1})]
    flags += ["--worker-cls", "tests.engine.workers.DraftWorker"]
    requests, logits = dict(before=[call("watch_draft")], after=[call("draft_logits")]), {}
    for each in (twins, replace(twins, packed=target | draft)):
        completions, (watched, drafted) = serve(each, tmp_path, *flags, prompts=SHORT, **requests)
        assert_right(twins, tmp_path, completions, ["ngram_embedding", ONE_EXPERT])
        (method,) = watched["results"][0]["methods"]
        logits[method] = torch.tensor(drafted["results"][0]["logits"])
    ours, expected = logits["AsymMoEMethod"], logits["UnquantizedFusedMoEMethod"]
    assert len(ours) >= 4
    assert (ours - expected).abs().max() < TOLERANCE["float16"] < expected.std()
