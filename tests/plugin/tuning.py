"""Adapters that PEFT trained and saved, with the change that its own merge makes to each weight."""

import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from safetensors.torch import load_file, save_file

ENCODER = r"visual|vision|multi_modal"
# How writers other than today's PEFT save the same factors for the experts.
LAYOUTS = ("PEFT", "PEFT 0.18", "Unsloth", "Megatron", "by expert", "some experts", "Tinker")
TINKER = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Tuned:
    """`options` are LoraConfig's. `.changes` are by the checkpoint's names, expert by expert."""

    def __init__(self, config, layout="PEFT", frozen=ENCODER, merge=True, **options):
        model_class = getattr(transformers, config["architectures"][0])
        model = model_class(model_class.config_class.from_dict(json.loads(json.dumps(config))))
        before = _weights(model) if merge else {}
        adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8} | options))
        for name, factor in adapted.named_parameters():
            if "lora_" in name and not re.search(frozen, name):
                factor.data.normal_(0, 0.1)
        stacks = {
            name: each
            for name, each in adapted.named_modules()
            if isinstance(each, ParamWrapper) and each.num_experts > 1
        }
        for stack in stacks.values():
            _constrain(stack, layout)
        with tempfile.TemporaryDirectory() as folder:
            adapted.save_pretrained(folder, save_embedding_layers=False)  # "auto" asks the Hub
            self.tensors = load_file(Path(folder, "adapter_model.safetensors"))
            self.config = json.loads(Path(folder, "adapter_config.json").read_text())
        for name, stack in stacks.items() if layout != "PEFT" else ():
            self._rewrite(name, stack, layout)
        after = _weights(adapted.merge_and_unload()) if merge else before
        self.changes = {n: after[n] - t for n, t in before.items() if not torch.equal(after[n], t)}

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        tensors = {name: each.contiguous().clone() for name, each in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    def put(self, module, a, b):
        self.tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}

    def _rewrite(self, module, stack, layout):
        del self.tensors[f"{module}.lora_A.weight"], self.tensors[f"{module}.lora_B.weight"]
        a, b = _by_expert(stack)
        if layout == "PEFT 0.18":
            self.config["peft_version"] = "0.18.1"
            return self.put(module, b.mT.flatten(0, 1), a.permute(2, 1, 0).flatten(1))
        if layout == "Unsloth":
            self.config["lora_B_layout"] = "grouped_by_expert"
            return self.put(module, a.flatten(0, 1), b.transpose(0, 1).flatten(1))
        if layout == "Megatron":
            return self.put(module, a, b.permute(1, 2, 0))

        stem, leaves = module.removesuffix(".base_layer"), _projections(stack.parameter_name)
        for leaf, rows in zip(leaves, b.chunk(len(leaves), 1), strict=True):
            if layout == "Tinker":
                leaf = "w1" if stack.parameter_name == "up_proj" else TINKER[leaf]
                self.put(f"{stem}.{leaf}", *((a, rows[:1]) if leaf == "w2" else (a[:1], rows)))
            else:
                for expert in (each for each in range(len(a)) if rows[each].any()):
                    self.put(f"{stem}.{expert}.{leaf}", a[expert], rows[expert])
            key = rf"{stem.removeprefix('base_model.model.')}\.(\d+\.)?{leaf}"
            for pattern, values in (("rank_pattern", stack.r), ("alpha_pattern", stack.lora_alpha)):
                self.config[pattern] = {key: values["default"]} | self.config[pattern]


def _by_expert(stack):
    """Views of A as [experts, rank, inputs] and of B as [experts, outputs, rank]."""
    a, b = (side["default"].weight.data for side in (stack.lora_A, stack.lora_B))
    count = stack.num_experts
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def _constrain(stack, layout):
    a, b = _by_expert(stack)
    if layout == "some experts":
        b[int(stack.parameter_name == "down_proj") :: 3] = 0
    elif layout == "Tinker":
        outer = b if stack.parameter_name == "down_proj" else a
        outer[1:] = outer[0].clone()


def _projections(parameter):
    return ("gate_proj", "up_proj") if parameter == "gate_up_proj" else (parameter,)


def _weights(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = {n: t.clone() for n, t in load_file(Path(folder, "model.safetensors")).items()}
    kind = model.config.model_type
    for name in [n for n, t in saved.items() if ".experts." in n and t.ndim == 3]:
        (stem, _, parameter), stack = name.rpartition("."), saved.pop(name)
        leaves = _projections(parameter)
        for expert, weight in enumerate(stack.mT if kind in ("llama4", "gpt_oss") else stack):
            parts = weight.chunk(len(leaves))
            if kind == "gpt_oss":
                parts = [weight[index :: len(leaves)] for index in range(len(leaves))]
            for leaf, rows in zip(leaves, parts, strict=True):
                saved[f"{stem}.{expert}.{leaf}.weight"] = rows
    return {n.replace("backbone.embedding.", "backbone.embeddings."): t for n, t in saved.items()}
