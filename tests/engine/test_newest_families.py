"""Families whose own code does much around the layers that we serve, in real engines."""

import json
import re

import pytest
import torch
import transformers

from tests.engine.engine import Completion, completion, converse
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
INT4 = group(targets=[r"re:.*\.experts\.\d+\..*"])
GPU_RUNNER = {"ASYM_MOE_CPU_HOST_RUNNER": "gpu"}


def in_transformers(twins, folder, tensors=None):
    plain = Twins(twins.config, {}, {}, tensors or twins.plain).save(folder, quantized=False)
    model_class = getattr(transformers, twins.config["architectures"][0])
    model, report = model_class.from_pretrained(
        plain, dtype=torch.float32, output_loading_info=True, use_kernels=False
    )
    assert not report["missing_keys"]
    return model


def assert_served(twins, folder, spoiled, *flags, dtype="float16", environment=KERNELS, before=()):
    """As transformers answers, and not as it does without the tensors that match each `spoiled`."""
    save_tokenizer(model := twins.save(folder / "model"))
    flags = ["--enforce-eager", "--dtype", dtype, "--max-num-seqs", "4", *flags]
    (*first, responses), log = converse(
        model, flags, [*before, [completion(each) for each in PROMPTS]], environment
    )
    print(log)
    assert "asym_moe is on" in log
    completions = [Completion.from_response(response) for response in responses]
    gap = logprob_gaps(in_transformers(twins, folder / "plain"), completions).max()
    print(f"largest gap in a log-probability: {gap:.1e}")
    assert gap < TOLERANCE[dtype]
    for pattern in spoiled:
        zeros = {name: 0 * t for name, t in twins.plain.items() if re.search(pattern, name)}
        wrong = in_transformers(twins, folder / "wrong", twins.plain | zeros)
        assert logprob_gaps(wrong, completions).max() > TOLERANCE[dtype], pattern
    return first


def test_laguna_with_its_routing_bias_and_fp8_attention(tmp_path):
    twins = compress(families.laguna(), [INT4])
    twins = families.with_fp8_group(twins, r"self_attn\.[qkvo]_proj", block=None)
    assert_served(twins, tmp_path, ["e_score", r"experts\.1\.up"])


@needs_newest
def test_deepseek_v4_with_fp8_attention_and_compressors(tmp_path):
    twins = compress(families.deepseek_v4(), [INT4])
    twins = families.with_fp8_group(twins, families.DEEPSEEK_V4_FP8, block=None)
    assert_served(twins, tmp_path, [r"gate\.bias", r"experts\.1\.w3", r"attn\.compressor\.wkv"])


@needs_newest
def test_flash_next_with_its_ngram_table(tmp_path):
    twins = compress(families.qwen4(), [INT4])
    flags = ["--language-model-only", "--engram-config", json.dumps({"cpu_offload": False})]
    assert_served(
        twins, tmp_path, ["ngram_embedding", r"experts\.1\.up"], *flags, environment=GPU_RUNNER
    )
