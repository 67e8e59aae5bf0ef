"""Write a checkpoint of Qwen3-30B-A3B's shape with random weights.

    python -m benchmarks.random_checkpoint FOLDER LAYERS [--format NAME]

Experts and attention are quantized, by default to int4 g32 with zero points.
The real model has 48 layers, or 17 GiB.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig

from vllm_asym_moe.tools.bench.cases import DEFAULT_FORMAT, FORMATS, in_format, random_weight
from vllm_asym_moe.tools.layer_shape import LayerShape
from vllm_asym_moe.tools.vllm_layers import stored

SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
# Larger outputs would drown each token's embedding, and all tokens would choose the same experts.
ATTENTION_GAIN, EXPERT_GAIN = 0.02, 0.3


def write_checkpoint(folder: Path, layers: int, format: str = DEFAULT_FORMAT, **sizes: int) -> None:
    config = Qwen3MoeConfig(
        **SIZES | sizes,
        num_hidden_layers=layers,
        norm_topk_prob=True,
        tie_word_embeddings=False,
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
    )
    shape = in_format(LayerShape(1, 1, 1, 1), format)
    plain = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(layers))]
    config.quantization_config = stored.section(shape, plain)
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    vocabulary, hidden = config.vocab_size, config.hidden_size
    outer = {
        "model.embed_tokens.weight": _normal(generator, vocabulary, hidden, std=1),
        "model.norm.weight": _ones(hidden),
        "lm_head.weight": _normal(generator, vocabulary, hidden, std=hidden**-0.5),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(outer, folder / "model-0.safetensors")
    for layer in range(layers):
        tensors = _layer(config, shape, generator)
        named = {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}
        save_file(named, folder / f"model-{layer + 1}.safetensors")
    config.save_pretrained(folder)  # last, so that half a checkpoint does not load


def _layer(
    config: Qwen3MoeConfig, shape: LayerShape, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    hidden, width, head = config.hidden_size, config.moe_intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    tensors = {
        "input_layernorm.weight": _ones(hidden),
        "post_attention_layernorm.weight": _ones(hidden),
        "self_attn.q_norm.weight": _ones(head),
        "self_attn.k_norm.weight": _ones(head),
        "mlp.gate.weight": _normal(generator, config.num_experts, hidden, std=hidden**-0.5),
    }
    weight = None
    for name, count, rows, columns, gain in (
        ("self_attn.q_proj", 1, queries, hidden, 1),
        ("self_attn.k_proj", 1, keys, hidden, 1),
        ("self_attn.v_proj", 1, keys, hidden, 1),
        ("self_attn.o_proj", 1, hidden, queries, ATTENTION_GAIN),
        ("mlp.experts.{}.gate_proj", config.num_experts, width, hidden, 1),
        ("mlp.experts.{}.up_proj", config.num_experts, width, hidden, 1),
        ("mlp.experts.{}.down_proj", config.num_experts, hidden, width, EXPERT_GAIN),
    ):
        fused = weight if name.endswith(("k_proj", "v_proj", "up_proj")) else None
        weight = random_weight(replace(shape, experts=count), rows, columns, generator, gain, fused)
        for index, own in enumerate(stored.tensors(weight, shape, None)):
            own.pop(shape.format.group_index, None)
            for suffix, tensor in own.items():
                tensors[f"{name.format(index)}.{suffix}"] = tensor.to("cpu", copy=True).contiguous()
    return tensors


def _normal(generator: torch.Generator, *size: int, std: float) -> torch.Tensor:
    return (torch.randn(size, generator=generator, device=generator.device) * std).bfloat16().cpu()


def _ones(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("layers", type=int)
    parser.add_argument("--format", choices=FORMATS, default=DEFAULT_FORMAT)
    options = parser.parse_args()
    if options.layers < 1:
        parser.error(f"layers must be positive, not {options.layers}")
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} exists, and is no empty folder")
    write_checkpoint(options.folder, options.layers, options.format)


if __name__ == "__main__":
    main()
