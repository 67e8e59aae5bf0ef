"""Tiny random models of real families, as transformers saves them and then quantized."""

import json
import re

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from examples.quantize_granite import quantization_config, quantize

EXPERTS = r".*\.experts\.\d+\..*"
VOCABULARY_SIZE = 64
COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
    # Large enough that the experts decide the logits; the default leaves them near zero.
    "initializer_range": 0.1,
}


def save_tokenizer(folder):
    words = {f"w{index}": index for index in range(VOCABULARY_SIZE)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="w0", chat_template="{{ messages[-1].content }}"
    ).save_pretrained(folder, save_jinja_files=False)


def save_model(folder, model_type, **config):
    """An unquantized bf16 checkpoint."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | config))
    model.to(torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def scheme(target, bits, group_size, symmetric=False):
    """For the modules whose names match the pattern `target`."""
    weights = QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=group_size)
    return QuantizationScheme(targets=[f"re:{target}"], weights=weights)


def per_expert(tensors):
    """Some families save their experts stacked; quantized checkpoints name each one."""
    for name, tensor in tensors.items():
        if tensor.dim() != 3 or ".experts." not in name:
            yield name, tensor
            continue
        experts, kind = name.rsplit(".", 1)
        projections = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for index, expert in enumerate(tensor):
            for projection, weight in zip(projections, expert.chunk(len(projections)), strict=True):
                yield f"{experts}.{index}.{projection}.weight", weight


def quantize_in_place(folder, *schemes):
    tensors = {}
    for name, tensor in per_expert(load_file(folder / "model.safetensors")):
        module = name.removesuffix(".weight")
        matches = [one for one in schemes if re.match(one.targets[0].removeprefix("re:"), module)]
        if matches:
            parts = quantize(tensor, matches[0])
            tensors |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        else:
            tensors[name] = tensor.clone()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = quantization_config(schemes, ignore=["lm_head"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder
