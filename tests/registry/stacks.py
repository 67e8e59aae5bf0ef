"""Experts that a checkpoint or a model's loader has in stacks, and not one by one."""

import re

import torch

# For each stack's name after the block's, the projections that it holds.
GRANITE = {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)}
STEP = {f"{leaf}.weight": (leaf,) for leaf in ("gate_proj", "up_proj", "down_proj")}
FUSED = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}
EXPERTS = range(4)


def together(stacks):
    def stack(tensors):
        tensors = dict(tensors)
        for block in _blocks(tensors):
            for name, leaves in stacks.items():
                parts = [_take(tensors, block, f"{leaf}.weight") for leaf in leaves]
                tensors[f"{block}.{name}"] = torch.cat(parts, 1)
        return tensors

    return stack


def granite_apart(tensors):
    """As llm-compressor saves Granite."""
    tensors = dict(tensors)
    for name in list(tensors):
        if found := re.fullmatch(r"(.*moe)\.(\w+put_linear\.weight)", name):
            leaves = GRANITE[found[2]]
            for expert, whole in enumerate(tensors.pop(name)):
                for leaf, part in zip(leaves, whole.chunk(len(leaves)), strict=True):
                    tensors[f"{found[1]}.experts.{expert}.{leaf}.weight"] = part
    return tensors


def gpt_oss_apart(tensors):
    """As llm-compressor saves gpt-oss: its biases too are stored expert by expert."""
    tensors = dict(tensors)
    for block in _blocks(tensors):
        gate, up = tensors.pop(f"{block}.experts.gate_up_proj_bias").chunk(2, 1)
        down = tensors.pop(f"{block}.experts.down_proj_bias")
        for leaf, biases in dict(gate_proj=gate, up_proj=up, down_proj=down).items():
            tensors |= {f"{block}.experts.{e}.{leaf}.bias": biases[e] for e in EXPERTS}
    return tensors


def gpt_oss_together(tensors, interleaved=True):
    """Each matrix is transposed."""
    tensors = dict(tensors)
    for block in _blocks(tensors):
        for suffix, ending in (("weight", ""), ("bias", "_bias")):
            leaves = (f"{leaf}_proj.{suffix}" for leaf in ("gate", "up", "down"))
            gate, up, down = (_take(tensors, block, leaf) for leaf in leaves)
            gate_up = torch.stack([gate, up], 2 if interleaved else 1).flatten(1, 2)
            tensors[f"{block}.experts.gate_up_proj{ending}"] = gate_up.transpose(1, -1)
            tensors[f"{block}.experts.down_proj{ending}"] = down.transpose(1, -1)
    return tensors


def _blocks(tensors):
    return {name.partition(".experts.0.")[0] for name in tensors if ".experts.0." in name}


def _take(tensors, block, ending):
    return torch.stack([tensors.pop(f"{block}.experts.{expert}.{ending}") for expert in EXPERTS])
