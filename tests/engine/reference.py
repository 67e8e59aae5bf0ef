"""The independent answer: transformers, in fp32, on compressed-tensors' own decompression."""

import hashlib
import json
import re
from collections import defaultdict

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    AutoConfig,
)

from tests.engine import float4
from vllm_asym_moe.checkpoint.description import read_checkpoint
from vllm_asym_moe.checkpoint.locations import Folder
from vllm_asym_moe.formats.dense import unpacked

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
KV_SCALE = re.compile(r"(.*\.[kv]_proj)\.([kv]|output)_scale")
ZERO_POINTS = ("zero_point", "qzeros")
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def decompress(tensors, config):
    schemes = [QuantizationScheme(**group) for group in config["config_groups"].values()]
    modules = [name.removesuffix(".weight_packed") for name in tensors if "weight_packed" in name]
    for module in modules:
        scheme = next(
            scheme
            for scheme in schemes
            if any(target == "Linear" or match_name(module, target) for target in scheme.targets)
        )
        suffixes = PackedQuantizationCompressor.compression_param_names(scheme)
        parts = {suffix: tensors.pop(f"{module}.{suffix}") for suffix in suffixes}
        parts["weight_scale"] = parts["weight_scale"].float()  # or weights are rounded to bf16
        weight = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
        tensors[f"{module}.weight"] = weight


def quantization_section(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


def decode_with_the_plugin(tensors, folder):
    """AWQ, GPTQ and AutoRound. Returns the quantized modules."""
    modules = [module for module in read_checkpoint(Folder(folder)).modules() if module.spec]
    for module in modules:
        stored = {suffix: tensors.pop(entry.name) for suffix, entry in module.tensors.items()}
        tensors[f"{module.name}.weight"] = unpacked(stored, module.spec, torch.float32)
    return [module.name for module in modules]


def decode(tensors, folder):
    """For a fixture whose library is not installed: our decoders stand in for it.

    Returns the modules whose weight is not, bit for bit, the one that their library recorded.
    """
    section, differing = quantization_section(folder), []
    recorded = json.loads((folder / "dequantized.json").read_bytes())
    if float4.is_for(section):
        modules = float4.dequantize(tensors, section)
    else:
        modules = decode_with_the_plugin(tensors, folder)
    for module in modules:
        weight = tensors[f"{module}.weight"]
        digest = hashlib.sha256((weight + 0.0).contiguous().numpy().tobytes()).hexdigest()
        differing += [module] * (digest != recorded.pop(module))
    return [*differing, *recorded]


def stack_experts(tensors):
    """transformers holds a layer's experts in 3-D tensors, with gate and up fused."""
    layers = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(EXPERT.fullmatch, list(tensors))):
        layer, index, projection = match.groups()
        layers[layer][PROJECTIONS.get(projection, projection)][int(index)] = tensors.pop(match[0])
    while layers:
        layer, projections = layers.popitem()
        stacked = {
            projection: torch.stack([weights[index] for index in range(len(weights))])
            for projection, weights in projections.items()
        }
        if "gate_proj" in stacked:
            stacked["gate_up_proj"] = torch.cat(
                [stacked.pop("gate_proj"), stacked.pop("up_proj")], 1
            )
        tensors |= {f"{layer}.{projection}": weight for projection, weight in stacked.items()}


def with_one_wrong_zero_point(tensors):
    name = min(name for name in tensors if ".experts.1." in name and name.endswith(ZERO_POINTS))
    wrong = tensors[name].clone()
    wrong[0, 0] ^= 0b1000
    return tensors | {name: wrong}


def round_keys_and_values(model, scales):
    """To FP8, as a KV cache with these scales holds them."""
    plain = AttentionInterface()["sdpa"]

    def attention(module, query, key, value, mask, **options):
        layer = f"model.layers.{module.layer_idx}.self_attn"
        own = (scales[f"{layer}.{each}_proj"] for each in "kv")
        key, value = (
            (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for each, scale in zip((key, value), own, strict=True)
        )
        return plain(module, query, key, value, mask, **options)

    AttentionInterface.register(name := f"fp8_{id(model)}", attention)
    model.config._attn_implementation = name


def load_reference(folder, tensors=None):
    """The model in `folder`; `tensors` stands in for its weight file."""
    is_damaged, tensors = bool(tensors), dict(tensors or load_file(folder / "model.safetensors"))
    section = quantization_section(folder)
    kv_scales = {m[1]: t.float() for name, t in tensors.items() if (m := KV_SCALE.fullmatch(name))}
    if (folder / "dequantized.json").exists():
        assert len(decode(tensors, folder)) == is_damaged
    elif float4.is_for(section):
        float4.dequantize(tensors, section)
    else:
        assert section["quant_method"] == "compressed-tensors"
        decompress(tensors, section)
    stack_experts(tensors)
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    sees = hasattr(config, "vision_config")
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if sees else MODEL_FOR_CAUSAL_LM_MAPPING
    model, report = classes[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,
    )
    assert not any(report.values()), report
    if kv_scales:
        round_keys_and_values(model, kv_scales)
    return model


@torch.no_grad()
def logprob_gaps(model, completions):
    """|vLLM - transformers| for each log-probability that the server reported."""
    gaps = []
    for completion in completions:
        logits = model(torch.tensor([completion.tokens]), use_cache=False).logits[0]
        for expected, served in zip(logits[:-1].log_softmax(-1), completion.logprobs, strict=True):
            gaps += [abs(float(expected[token]) - logprob) for token, logprob in served.items()]
    return torch.tensor(gaps)
