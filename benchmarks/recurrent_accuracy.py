"""Whether the error of int8 dense layers builds up along a sequence, in Mamba and linear attention.

    python -m benchmarks.recurrent_accuracy [--steps 400]

Each model is a small one of transformers' own class, trained here on bytes for a few minutes.
Fails if the divergence late in a sequence is over twice the early one.
"""

import argparse
import copy
import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.divergence import compare, mean_and_error, prose_and_code, rounded
from vllm_asym_moe.checkpoint.names import Towers
from vllm_asym_moe.plugin.int8_choice import keep_reason
from vllm_asym_moe.plugin.support import DenseSite

EDGES, SEQUENCES, MOST_GROWTH = (0, 512, 2048, 4096, 8192), 8, 2
BATCH, TRAINED_LENGTH, LAYERS, HEADS = 2, 1024, 3, 8
SIZES = dict(vocab_size=256, hidden_size=128, num_hidden_layers=LAYERS, tie_word_embeddings=False)
MODELS = {
    "Mamba-2": dict(
        model_type="mamba2", num_heads=HEADS, head_dim=32, state_size=60, n_groups=1, chunk_size=64
    ),
    "Gated DeltaNet": dict(
        model_type="qwen3_next",
        layer_types=["linear_attention"] * LAYERS,
        linear_num_key_heads=HEADS // 2,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        num_experts=0,
        intermediate_size=256,
    ),
}


def texts():
    """Bytes to train on, and [SEQUENCES, length] others, from both prose and code."""
    data = torch.tensor(list("".join(prose_and_code()).encode()))
    windows = data.unfold(0, EDGES[-1], EDGES[-1])
    held_out = torch.zeros(len(windows), dtype=torch.bool)
    held_out[torch.linspace(0, len(windows) - 1, SEQUENCES).long()] = True
    return windows[~held_out].flatten(), windows[held_out]


def trained(settings, data, steps):
    """Its heads start with memories of 10 to 10,000 tokens, and its weights end in bf16."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES | settings))
    for mixer in (each for each in model.modules() if hasattr(each, "A_log")):
        # Each token multiplies the state by exp(-A * softplus(dt_bias + its own term)).
        step = torch.logspace(-1, -3, HEADS)
        mixer.dt_bias.data, mixer.A_log.data = (
            step.expm1().log(),
            torch.logspace(0, -1, HEADS).log(),
        )
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.1)
    windows = data.unfold(0, TRAINED_LENGTH, 1)
    for _ in trange(steps, desc="Training"):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.bfloat16().float().eval().requires_grad_(False)


def with_int8(model):
    model, leaves = copy.deepcopy(model), set()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            site = DenseSite("head" if name == "lm_head" else "linear", layer.in_features)
            place, config = Towers().place_of(name), model.config.to_dict()
            if not keep_reason(name, place, site, layer.out_features, config):
                layer.weight.copy_(rounded(layer.weight))
                leaves.add(name.rpartition(".")[2])
    print("Rounded:", ", ".join(sorted(leaves)), file=sys.stderr)
    return model


def logits(model, tokens):
    return torch.cat([model(each, use_cache=False).logits for each in tokens.split(1)])


def row(label, values, style=".1e"):
    """Print the mean in each range of positions, with its standard error over the sequences."""
    cells = [mean_and_error(values[:, start:stop].mean(1)) for start, stop in pairwise(EDGES)]
    print(f"| {label} |", *(f"{mean:{style}} ± {error:{style}} |" for mean, error in cells))
    return [mean for mean, _ in cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400, help="of training, for each model")
    steps = parser.parse_args().steps
    torch.set_flush_denormal(True)  # decayed states would make a CPU crawl
    data, tokens = texts()
    other_start = torch.cat([tokens.roll(1, 0)[:, : EDGES[1]], tokens[:, EDGES[1] :]], 1)

    print("| Positions |", *(f"{start:,} to {stop:,} |" for start, stop in pairwise(EDGES)))
    print("|---" * len(EDGES) + "|")
    failures = []
    for name, settings in MODELS.items():
        model = trained(settings, data, steps)
        exact = logits(model, tokens)
        early, *later = row(f"{name}: int8", compare(exact, logits(with_int8(model), tokens))[0])
        in_bf16 = logits(copy.deepcopy(model).bfloat16(), tokens)
        row(f"{name}: bf16 arithmetic", compare(exact, in_bf16)[0])
        row(f"{name}: another start", compare(exact, logits(model, other_start))[0])
        row(
            f"{name}: loss",
            F.cross_entropy(exact[:, :-1].mT, tokens[:, 1:], reduction="none"),
            ".2f",
        )
        if not max(later) <= MOST_GROWTH * early:
            failures.append(f"{name}'s divergence grows {max(later) / early:.1f} times.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
