"""What int8 dense layers cost the demo's granite in accuracy, beside its int4 experts.

    python -m benchmarks.dense_accuracy [--sequences 32] [--group-sizes 32 64 128]

transformers runs the model in float32, on weights that went through the plugin's rounding.
Fails if the divergence from the unquantized model grows by 2% or more. Needs about 9 GB of memory.
"""

import argparse
import platform
import sys

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.divergence import compare, mean_and_error, prose_and_code, rounded
from examples.demo import granite_checkpoint
from examples.quantize_granite import download
from tests.engine.reference import load_reference
from vllm_asym_moe.core.rounding import GROUP_SIZE

LENGTH, MOST_GROWTH = 512, 0.02


def sample(tokenizer, count):
    """[count, LENGTH]: half prose and half code, each spread evenly over its text."""
    halves = []
    for text in prose_and_code():
        windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
        halves.append(windows[torch.linspace(0, len(windows) - 1, count // 2).long()])
    return torch.cat(halves)


def head_inputs(model, tokens, label):
    states = [model.model(each).last_hidden_state for each in tqdm(tokens.split(2), label)]
    return torch.cat(states) / model.config.logits_scaling


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequences", type=int, default=32, help=f"of {LENGTH} tokens each")
    parser.add_argument("--group-sizes", type=int, nargs="+", default=[GROUP_SIZE], metavar="N")
    options = parser.parse_args()
    checkpoint, source = granite_checkpoint(), download()
    tokens = sample(AutoTokenizer.from_pretrained(source), options.sequences)

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    exact = head_inputs(model, tokens, "Unquantized")
    del model
    model = load_reference(checkpoint)
    head = model.lm_head.weight

    def against_exact(states, weight):
        pairs = (compare(a @ head.T, b @ weight.T) for a, b in zip(exact, states, strict=True))
        return [torch.stack(each).mean(1) for each in zip(*pairs, strict=True)]

    rows = {"16 bits": against_exact(head_inputs(model, tokens, "int4 experts"), head)}
    stored = {w: w.bfloat16() for name, w in model.named_parameters() if "self_attn" in name}
    for size in options.group_sizes:
        for parameter, weight in stored.items():
            parameter.copy_(rounded(weight, size))
        states = head_inputs(model, tokens, label := f"int8 in groups of {size}")
        rows[f"{label}: attention"] = against_exact(states, head)
        rows[f"{label}: attention and the head"] = against_exact(states, rounded(head, size))

    print(f"\n{tokens.numel():,} tokens of Python {platform.python_version()}'s manual and code\n")
    print("| Dense layers | Mean KL divergence | Growth | Same top token |\n|---|---|---|---|")
    (alone, _), growths = rows["16 bits"], []
    for label, (divergence, same) in rows.items():
        growth, error = mean_and_error((divergence - alone) / alone.mean())
        figures = f"{divergence.mean():.5f} | {growth:+.2%} ± {error:.2%} | {same.mean():.2%}"
        print(f"| {label} | {figures} |")
        growths.append(growth)
    sys.exit(f"It grows by {max(growths):.1%}." if max(growths) >= MOST_GROWTH else None)


if __name__ == "__main__":
    main()
