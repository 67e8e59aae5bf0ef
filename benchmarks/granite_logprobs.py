"""Granite's log-probabilities through vLLM and the plugin, against transformers.

    .venvs/vllm-0.36.0/bin/python -m benchmarks.granite_logprobs [DTYPE ...]

vLLM runs the demo's checkpoint on the CPU host, so on the torch path. transformers runs in fp32 on
compressed-tensors' own decompression of the same files. Needs about 12 GB of memory.
"""

import sys

import torch
from transformers import AutoTokenizer

from examples.demo import granite_checkpoint
from tests.engine.engine import serve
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
    """How many of the generated tokens are transformers' likeliest too."""
    agreeing = 0
    for completion in completions:
        tokens = torch.tensor(completion.tokens)
        likeliest = model(tokens[None]).logits[0, :-1].argmax(-1)
        agreeing += int((likeliest == tokens[1:])[-NEW_TOKENS:].sum())
    return agreeing


def main(dtypes: list[str]) -> None:
    checkpoint = granite_checkpoint()
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
        )
        for question in QUESTIONS
    ]
    served = {
        dtype: serve(checkpoint, prompts, ["--dtype", dtype], new_tokens=NEW_TOKENS)[0]
        for dtype in dtypes
    }
    model = load_reference(checkpoint)

    print("| vLLM's dtype | Log-probabilities | Mean gap | Median | Largest | Same greedy token |")
    print("|---|---|---|---|---|---|")
    for dtype, completions in served.items():
        gaps = logprob_gaps(model, completions)
        print(
            f"| {dtype} | {len(gaps)} | {gaps.mean():.1e} | {gaps.median():.1e} | {gaps.max():.1e} "
            f"| {agreeing_tokens(model, completions)} of {NEW_TOKENS * len(prompts)} |"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["float32", "bfloat16"])
