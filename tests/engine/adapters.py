"""Random LoRA adapters for a transformers model, and that model with each merged in."""

import json
import re

import torch
from safetensors.torch import save_file


def weights_of(model):
    """Views of transformers' weights, by the module names that adapters use."""
    for name, weight in model.named_parameters():
        module, leaf = name.rsplit(".", 1)
        if weight.ndim == 2:
            yield module, weight.data
        elif weight.ndim == 3:
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for index, expert in enumerate(weight.data):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{module}.{index}.{part}", rows


def save_and_merge(folder, model, pattern, rank, alpha):
    """For the modules that match, with tensors for each expert, as transformers 4 had them."""
    generator, tensors, targets = torch.Generator().manual_seed(rank), {}, set()
    for module, weight in weights_of(model):
        if re.search(pattern, module):
            a, b = (
                (torch.randn(size, generator=generator) * 0.1).half()
                for size in ((rank, weight.shape[1]), (len(weight), rank))
            )
            weight += alpha / rank * b.float() @ a.float()
            tensors |= {
                f"base_model.model.{module}.lora_{side}.weight": factor
                for side, factor in zip("AB", (a, b), strict=True)
            }
            targets.add(module.rpartition(".")[2])
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": [*targets]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def save_and_merge_with_peft(folder, model, **options):
    """By default for every linear layer, the router, and the experts, which it adapts as stacks."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, lora_alpha=8, **{"target_modules": "all-linear"} | options)
    adapted, generator = get_peft_model(model, config), torch.Generator().manual_seed(0)
    for name, factor in adapted.named_parameters():
        if "lora_" in name:
            factor.data.normal_(0, 0.1, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the Hub
    return adapted.merge_and_unload()
