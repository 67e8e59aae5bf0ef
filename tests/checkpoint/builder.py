"""Small checkpoints with random codes, packed by compressed-tensors itself."""

import json
from dataclasses import dataclass, field

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import save_file
from typer.testing import CliRunner

from vllm_asym_moe.cli import app

HIDDEN, INTERMEDIATE, EXPERTS, LAYERS = 128, 64, 3, 2
INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.1.mlp.experts.2.down_proj"
ATTENTION = "model.layers.0.self_attn.o_proj"


def run(*arguments):
    """The command, in this process. An exception that would be a traceback is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def group(*targets, bits=4, group_size=32, symmetric=False, **weights):
    strategy = "group" if group_size else "channel"
    scheme = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": strategy}
    return {"targets": list(targets), "weights": {**scheme, "group_size": group_size, **weights}}


@dataclass
class Checkpoint:
    config: dict
    tensors: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)  # what each quantized module means, in float64
    random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def quantization(self):
        return self.config["quantization_config"]

    def remove(self, prefix):
        self.tensors = {k: v for k, v in self.tensors.items() if not k.startswith(prefix)}
        self.weights = {k: v for k, v in self.weights.items() if not f"{k}.".startswith(prefix)}

    def plain(self, module, *shape):
        self.remove(f"{module}.")
        self.tensors[f"{module}.weight"] = torch.randn(shape, generator=self.random).bfloat16()

    def quantize(self, module, rows, columns, bits=4, group_size=32, symmetric=False, int8=False):
        self.remove(f"{module}.")
        size, half = group_size or columns, 2 ** (bits - 1)
        groups = -(-columns // size)
        codes, zero = (
            torch.randint(-half, half, (rows, n), generator=self.random, dtype=torch.int8)
            for n in (columns, groups)
        )
        scale = (torch.rand(rows, groups, generator=self.random) / 50 + 1e-3).bfloat16()
        self.tensors[f"{module}.weight_packed"] = pack_to_int32(codes, bits)
        self.tensors[f"{module}.weight_scale"] = scale
        self.tensors[f"{module}.weight_shape"] = torch.tensor([rows, columns])
        if symmetric:
            zero = torch.zeros_like(zero)
        else:
            stored = zero if int8 else pack_to_int32(zero, bits, packed_dim=0)
            self.tensors[f"{module}.weight_zero_point"] = stored
        of_column = torch.arange(columns) // size
        self.weights[module] = (codes.double() - zero[:, of_column]) * scale.double()[:, of_column]

    def experts(self, prefix, add, intermediate=INTERMEDIATE, **options):
        for expert in range(EXPERTS):
            add(f"{prefix}.{expert}.gate_proj", intermediate, HIDDEN, **options)
            add(f"{prefix}.{expert}.up_proj", intermediate, HIDDEN, **options)
            add(f"{prefix}.{expert}.down_proj", HIDDEN, intermediate, **options)

    def stack(self, prefix, separator="."):
        """Store a layer's experts in 3-D tensors, with gate and up fused."""
        apart = {k: self.tensors.pop(k) for k in list(self.tensors) if k.startswith(f"{prefix}.")}
        for suffix in {name.rpartition(".")[2] for name in apart} - {"weight_shape"}:
            gate, up, down = (
                torch.stack([apart[f"{prefix}.{e}.{name}_proj.{suffix}"] for e in range(EXPERTS)])
                for name in ("gate", "up", "down")
            )
            ending = "" if suffix == "weight" else separator + suffix
            ending = ending.replace("_weight", "")
            self.tensors[f"{prefix}.gate_up_proj{ending}"] = torch.cat([gate, up], 1)
            self.tensors[f"{prefix}.down_proj{ending}"] = down

    def save(self, folder, shards=1):
        """Dealt out like cards, so that the tensors of one weight lie in different shards."""
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        names = [f"part-{i}.safetensors" for i in range(shards)]
        names = names if shards > 1 else ["model.safetensors"]
        weight_map = {tensor: names[i % shards] for i, tensor in enumerate(self.tensors)}
        for name in names:
            own = {k: v.contiguous() for k, v in self.tensors.items() if weight_map[k] == name}
            save_file(own, folder / name, metadata={"format": "pt"})
        if shards > 1:
            (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2))
        return folder


def moe_checkpoint(layers=LAYERS, intermediate=INTERMEDIATE, int8=False, stem="model", **scheme):
    """A Qwen3-MoE whose attention and experts are all quantized alike."""
    checkpoint = Checkpoint(
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "dtype": "bfloat16",
            "tie_word_embeddings": False,
            "hidden_size": HIDDEN,
            "intermediate_size": 256,
            "moe_intermediate_size": intermediate,
            "num_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "vocab_size": 48,
            "max_position_embeddings": 64,
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "config_groups": {"group_0": group("Linear", **scheme)},
                "ignore": ["lm_head", r"re:.*mlp\.gate$"],
            },
        }
    )
    checkpoint.plain(f"{stem}.embed_tokens", 48, HIDDEN)
    checkpoint.plain(f"{stem}.norm", HIDDEN)
    checkpoint.plain("lm_head", 48, HIDDEN)
    for layer in range(layers):
        prefix = f"{stem}.layers.{layer}"
        checkpoint.plain(f"{prefix}.input_layernorm", HIDDEN)
        checkpoint.plain(f"{prefix}.post_attention_layernorm", HIDDEN)
        for name in ("q_norm", "k_norm"):
            checkpoint.plain(f"{prefix}.self_attn.{name}", 32)
        checkpoint.plain(f"{prefix}.mlp.gate", EXPERTS, HIDDEN)
        for name, rows in (("q", HIDDEN), ("k", 64), ("v", 64), ("o", HIDDEN)):
            module = f"{prefix}.self_attn.{name}_proj"
            checkpoint.quantize(module, rows, HIDDEN, int8=int8, **scheme)
        experts = f"{prefix}.mlp.experts"
        checkpoint.experts(experts, checkpoint.quantize, intermediate, int8=int8, **scheme)
    return checkpoint


def check(folder, *options):
    """The exit status and the parsed --json report."""
    result = run("check", folder, "--json", *options)
    return result.exit_code, json.loads(result.stdout)
