"""A real granite layer, on a real prompt, through both kernels as gfx1201 machine code.

    .venvs/vllm-0.36.0/bin/python -m benchmarks.real_layer [LAYER ...]

transformers runs the demo's checkpoint up to the layer, and gives its hidden states and routing.
The emulator runs our kernels on those. The answer is that of transformers' own experts in float64,
on compressed-tensors' decompression.
"""

import argparse
import json
import re
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from examples.demo import granite_checkpoint
from tests.emulator.harness import emulate_moe
from tests.engine.reference import load_reference
from vllm_asym_moe import QuantizedWeight, pack_experts
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error

ARCH = "gfx1201"
PROMPT = [{"role": "user", "content": "What is the capital of France?"}]


def first_layers(config: dict, tensors: dict[str, torch.Tensor], count: int) -> torch.nn.Module:
    def wanted(name: str) -> bool:
        layer = re.search(r"layers\.(\d+)", name)
        return not layer or int(layer[1]) < count

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
        model = load_reference(Path(folder), {k: v for k, v in tensors.items() if wanted(k)})
    model.set_experts_implementation("eager")  # the others take no float64
    return model


def projection(config: dict, tensors: dict, layer: int, name: str) -> QuantizedWeight:
    scheme = config["quantization_config"]["config_groups"]["group_0"]["weights"]
    prefix, count = f"model.layers.{layer}.block_sparse_moe.experts", config["num_local_experts"]
    stacked = (
        torch.stack([tensors[f"{prefix}.{i}.{name}_proj.weight_{part}"] for i in range(count)])
        for part in ("packed", "scale", "zero_point")
    )
    return QuantizedWeight(*stacked, scheme["num_bits"], scheme["group_size"])


@torch.no_grad()
def main(layers: list[int]) -> bool:
    checkpoint = granite_checkpoint()
    config = json.loads((checkpoint / "config.json").read_bytes())
    tensors = load_file(checkpoint / "model.safetensors")
    model = first_layers(config, tensors, max(layers) + 1)
    modules = {layer: model.model.layers[layer].block_sparse_moe.experts for layer in layers}
    seen: dict[torch.nn.Module, tuple[torch.Tensor, ...]] = {}
    hooks = [module.register_forward_pre_hook(seen.__setitem__) for module in modules.values()]
    prompt = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        PROMPT, add_generation_prompt=True, return_dict=False
    )
    model(torch.tensor([prompt]))
    for hook in hooks:
        hook.remove()

    print(f"{len(prompt)} tokens on {ARCH}\n")
    print("| Layer | Largest input | dtype | Kernel | Error | Worst token | Limit |")
    print("|---|---|---|---|---|---|---|")
    right = True
    for layer, module in modules.items():
        states, ids, weights = seen[module]
        names = ("gate", "up", "down")
        experts = pack_experts(**{name: projection(config, tensors, layer, name) for name in names})
        for dtype in (torch.float16, torch.bfloat16):
            x = states.to(dtype)
            expected = deepcopy(module).double()(x.double(), ids, weights.double())
            for kernel in ("decode", "grouped"):
                y = emulate_moe(ARCH, kernel, experts, x, weights, ids.int())
                error, worst = relative_error(y, expected), max(map(relative_error, y, expected))
                right &= error < TOLERANCE[dtype]
                print(
                    f"| {layer} | {x.abs().max():.0f} | {str(dtype).removeprefix('torch.')} "
                    f"| {kernel} | {error:.1e} | {worst:.1e} | {TOLERANCE[dtype]:.0e} |",
                    flush=True,
                )
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", type=int, default=[8], metavar="LAYER")
    torch.use_deterministic_algorithms(True, warn_only=True)  # new tensors then hold NaN
    sys.exit(0 if main(parser.parse_args().layers) else "A result was wrong.")
