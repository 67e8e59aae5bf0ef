"""A tiny model in a real engine, with vLLM's default graphs and torch.compile."""

import random
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

pytestmark = pytest.mark.gpu
pytest.importorskip("vllm", reason="needs vLLM")

from safetensors.torch import load_file  # noqa: E402

from tests.engine.engine import Completion  # noqa: E402
from tests.engine.reference import (  # noqa: E402
    load_reference,
    logprob_gaps,
    with_one_wrong_zero_point,
)
from tests.engine.tiny_models import (  # noqa: E402
    EXPERTS,
    VOCABULARY_SIZE,
    quantize_in_place,
    save_model,
    scheme,
)

TOLERANCE = 2e-2  # as for fp16 on the CPU host


def complete(model, prompts):
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(model),
        quantization="asym_moe",
        dtype="float16",
        max_num_seqs=4,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.05,
        attention_backend="TRITON_ATTN",  # the one that every card has
    )
    greedy = SamplingParams(
        temperature=0, max_tokens=4, ignore_eos=True, logprobs=5, prompt_logprobs=5
    )
    completions = []
    # Alone and together, which are different graphs and kernels.
    for batch in (*([prompt] for prompt in prompts), prompts):
        for output in llm.generate([{"prompt_token_ids": each} for each in batch], greedy):
            answer = output.outputs[0]
            steps = [*output.prompt_logprobs[1:], *answer.logprobs]
            logprobs = [{token: one.logprob for token, one in step.items()} for step in steps]
            completions.append(Completion([*output.prompt_token_ids, *answer.token_ids], logprobs))
    (methods,) = llm.apply_model(
        lambda model: {type(getattr(m, "quant_method", None)).__name__ for m in model.modules()}
    )
    return completions, methods


@pytest.mark.parametrize("int8_attention", [False, True])
def test_a_tiny_model_matches_transformers(tmp_path, monkeypatch, int8_attention):
    for name, value in {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_DISABLED_KERNELS": "HummingLinearKernel",  # so that NVIDIA, too, takes ours
    }.items():
        monkeypatch.setenv(name, value)
    # Each token takes every expert: in fp16 a near tie in the router could fall either way.
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    model = save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2, head_dim=64, **sizes)
    attention = [scheme(r".*\.self_attn\.\w_proj$", bits=8, group_size=32)] * int8_attention
    quantize_in_place(model, scheme(EXPERTS, bits=4, group_size=32), *attention)
    generator = random.Random(0)
    prompts = [generator.choices(range(2, VOCABULARY_SIZE), k=length) for length in (90, 7, 2)]

    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # which frees the GPU at its end
        completions, methods = process.submit(complete, model, prompts).result()
    assert ("AsymLinearMethod" in methods) == int8_attention

    gap = logprob_gaps(load_reference(model), completions).max()
    print(f"largest gap in a log-probability: {gap:.1e}")
    assert gap < TOLERANCE
    damaged = with_one_wrong_zero_point(load_file(model / "model.safetensors"))
    assert logprob_gaps(load_reference(model, damaged), completions).max() > TOLERANCE
