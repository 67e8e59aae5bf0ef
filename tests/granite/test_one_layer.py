"""A real granite layer, on a real prompt, through both kernels as gfx1201 machine code.

transformers runs the demo's checkpoint up to the layer, and gives its hidden states and routing.
The emulator runs our kernels on those. The answer is that of transformers' own experts in float64,
on compressed-tensors' decompression.
"""

import json
import re
import tempfile
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from testing.oracle import assert_right
from tests.engine.reference import load_reference
from tests.kernels.cards import GFX1201
from vllm_asym_moe import QuantizedWeight, pack_experts
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error

LAYER = 8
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


@pytest.mark.release
@pytest.mark.usefixtures("poisoned_memory")
@torch.no_grad()
def test_both_kernels_in_both_dtypes(granite):
    config = json.loads((granite / "config.json").read_bytes())
    tensors = load_file(granite / "model.safetensors")
    model = first_layers(config, tensors, LAYER + 1)
    module, seen = model.model.layers[LAYER].block_sparse_moe.experts, []
    prompt = AutoTokenizer.from_pretrained(granite).apply_chat_template(
        PROMPT, add_generation_prompt=True, return_dict=False
    )
    with module.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        model(torch.tensor([prompt]))
    states, ids, weights = seen
    names = ("gate", "up", "down")
    experts = pack_experts(**{name: projection(config, tensors, LAYER, name) for name in names})

    print(f"\nLayer {LAYER}, {len(prompt)} tokens, inputs up to {states.abs().max():.0f}\n")
    print("| dtype | Kernel | Error | Worst token | Limit |\n|---|---|---|---|---|")
    for dtype in (torch.float16, torch.bfloat16):
        x = states.to(dtype)
        expected = deepcopy(module).double()(x.double(), ids, weights.double())
        for kernel in ("decode", "grouped"):
            y = GFX1201.moe(kernel, experts, x, weights, ids.int())
            error, worst = relative_error(y, expected), max(map(relative_error, y, expected))
            print(f"| {dtype} | {kernel} | {error:.1e} | {worst:.1e} | {TOLERANCE[dtype]:.0e} |")
            assert_right(y, expected, f"in {kernel}")
