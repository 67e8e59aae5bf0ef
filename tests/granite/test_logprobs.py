"""Granite's log-probabilities through vLLM and the plugin, against transformers.

vLLM runs the demo's checkpoint on the CPU host, so on the torch path. transformers runs in fp32 on
compressed-tensors' own decompression of the same files. The last row is a control:
what bf16 costs in transformers itself. Needs about 10 GB of memory.
"""

import pytest
import torch
from transformers import AutoTokenizer

from tests.engine.engine import Completion, serve
from tests.engine.reference import load_reference, logprob_gaps

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue? Answer in one sentence.",
    "Übersetze ins Englische: Der Zug fährt um acht Uhr ab.",
]
NEW_TOKENS = 8


@torch.no_grad()
def agreeing_tokens(model, completions) -> int:
    """At how many of the generated positions the likeliest token is the reference's too."""
    agreeing = 0
    for completion in completions:
        tokens = torch.tensor(completion.tokens)
        likeliest = model(tokens[None]).logits[0, :-1].argmax(-1)
        reported = torch.tensor([max(each, key=each.get) for each in completion.logprobs])
        agreeing += int((likeliest == reported)[-NEW_TOKENS:].sum())
    return agreeing


@torch.no_grad()
def in_bfloat16(model, sequences) -> list[Completion]:
    """What a server would report for these tokens, from transformers in bf16."""
    weights = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    completions = []
    for tokens in sequences:
        logits = torch.func.functional_call(model, weights, torch.tensor([tokens])).logits
        logprobs = [
            {token: float(row[token]) for token in [following, *row.topk(5).indices.tolist()]}
            for following, row in zip(
                tokens[1:], logits[0, :-1].float().log_softmax(-1), strict=True
            )
        ]
        completions.append(Completion(tokens, logprobs))
    return completions


def prompts_for(checkpoint) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    return [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
        )
        for question in QUESTIONS
    ]


@pytest.mark.release
def test_fp32_agrees_and_bf16_costs_no_more_than_in_transformers(granite):
    prompts = prompts_for(granite)
    served = {
        f"vLLM, {dtype}": serve(granite, prompts, ["--dtype", dtype], new_tokens=NEW_TOKENS)[0]
        for dtype in ("float32", "bfloat16")
    }
    model = load_reference(granite)
    sequences = [completion.tokens for completion in served["vLLM, bfloat16"]]
    served["transformers, bfloat16"] = in_bfloat16(model, sequences)

    print("\n| Run | Log-probabilities | Mean gap | Median | Largest | Same greedy token |")
    print("|---|---|---|---|---|---|")
    fp32, bf16, control = all_gaps = [logprob_gaps(model, each) for each in served.values()]
    for (name, completions), gaps in zip(served.items(), all_gaps, strict=True):
        print(
            f"| {name} | {len(gaps)} | {gaps.mean():.1e} | {gaps.median():.1e} | {gaps.max():.1e} "
            f"| {agreeing_tokens(model, completions)} of {NEW_TOKENS * len(prompts)} |"
        )
    assert fp32.max() < 1e-3
    assert bf16.mean() < 1.5 * control.mean()
