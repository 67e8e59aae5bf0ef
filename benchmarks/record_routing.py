"""Record which experts the demo's granite chooses as it answers six questions.

    python -m benchmarks.record_routing [FILE]

transformers runs the int4 checkpoint in float32, and samples with a fixed seed. The file gets
`prompt_0`, `answer_0` and so on, each uint8 [tokens, layers, top_k]. Needs about 8 GB of memory.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from examples.demo import granite_checkpoint
from tests.engine.reference import load_reference

RECORDED = Path(__file__).with_name("granite_routing.npz")
ANSWER_TOKENS = 160
QUESTIONS = (
    "Explain how vaccines train the immune system.",
    "Write a Python class for a priority queue, with tests.",
    "Tell a story about a lighthouse keeper who finds a map.",
    "A train covers 420 km in 3.5 hours. How long does it need for 1,000 km? Show each step.",
    "Beschreibe die Geschichte der Stadt Wien.",
    "Plan three days in Kyoto on a small budget.",
)


def answered(model, tokenizer):
    """The tokens of each prompt, and of its answer."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    options = {"add_generation_prompt": True, "padding": True, "return_dict": True}
    prompts = tokenizer.apply_chat_template(chats, return_tensors="pt", **options)
    torch.manual_seed(0)
    lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    tokens = model.generate(**prompts, **lengths, do_sample=True, temperature=0.7)
    for ids, mask, row in zip(prompts.input_ids, prompts.attention_mask, tokens, strict=True):
        yield ids[mask.bool()], row[-ANSWER_TOKENS:]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, nargs="?", default=RECORDED)
    file, checkpoint = parser.parse_args().file, granite_checkpoint()
    model = load_reference(checkpoint)
    texts = list(answered(model, AutoTokenizer.from_pretrained(checkpoint, padding_side="left")))

    chosen, arrays = [], {}
    for layer in model.model.layers:  # the experts' second argument is [tokens, top_k]
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, a: chosen.append(a[1]))
    for index, (prompt, answer) in enumerate(texts):
        chosen.clear()
        model.model(torch.cat([prompt, answer])[None], use_cache=False)
        routing = torch.stack(chosen, 1).to(torch.uint8).numpy()
        arrays[f"prompt_{index}"], arrays[f"answer_{index}"] = np.split(routing, [len(prompt)])
    np.savez_compressed(file, **arrays)


if __name__ == "__main__":
    main()
