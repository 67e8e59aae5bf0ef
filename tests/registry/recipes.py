"""One set of random weights, stored unquantized or by any recipe in any format.

Codes and zero points each take half of int4's range, so the same values can be stored with zero
points and without, and one unquantized twin is the reference for them all.
"""

import json
import re
import zlib

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import save_file

from tests.plugin import floats
from tests.plugin.checkpoints import group, section
from tests.plugin.writers import AWQ_ORDER

GROUP = 32
EXPERT = r"\bexperts\.(\d+\.|\w+_proj$)|\bmoe\.\w+_proj$"
NOT_LINEAR = r"embed|emb\b|conv|wte|pos_"
# As quantizers' defaults and examples leave them: the head, routers and towers.
USUALLY_KEPT = r"head$|^output$|\bgate$|router|_gate$|vis|audio|sound|projector|merge|^mlp1|vit"
# The first part of each layer that vLLM merges.
FIRST_PARTS = r"\b(q_proj|q_a_proj|wq|wq_a|gate_proj|w1|in_proj_qkv)$"

RECIPES = {
    "experts": lambda module: re.search(EXPERT, module),
    "dense": lambda module: not re.search(USUALLY_KEPT, module),
    "part": lambda module: (
        re.search(EXPERT, module) or not re.search(f"{USUALLY_KEPT}|{FIRST_PARTS}", module)
    ),
    "all": lambda module: True,
    # Each dense module by chance, so that any two parts of a merged layer may differ.
    "half": lambda module: re.search(EXPERT, module) or zlib.crc32(module.encode()) % 7 < 4,
    "rest": lambda module: re.search(EXPERT, module) or zlib.crc32(module.encode()) % 7 >= 4,
}


def _compressed_tensors(codes, zero, scale):
    tensors = {
        "packed": pack_to_int32(codes, 4),
        "scale": scale,
        "shape": torch.tensor(codes.shape),
    }
    if zero.any():
        tensors["zero_point"] = pack_to_int32(zero, 4, packed_dim=0)
    return {f"weight_{suffix}": tensor for suffix, tensor in tensors.items()}


def _awq(codes, zero, scale):
    def pack(values):
        return pack_to_int32(values.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    return {"qweight": pack(codes), "qzeros": pack(zero), "scales": scale.T}


def _autoround(codes, zero, scale):
    zeros = pack_to_int32(zero.T.contiguous() - 1, 4)
    return {"qweight": pack_to_int32(codes, 4).T, "qzeros": zeros, "scales": scale.T}


def _gptq(codes, zero, scale):
    return _autoround(codes, zero, scale) | {"g_idx": torch.arange(codes.shape[1]).int() // GROUP}


def _quark(codes, zero, scale):
    names = {"qweight": "weight", "qzeros": "weight_zero_point", "scales": "weight_scale"}
    return {names[suffix]: tensor for suffix, tensor in _awq(codes, zero, scale).items()}


def _float4(library, element):
    def stored_as(codes, zero, scale):
        e2m1 = torch.tensor([0, 2, 4, 5])[codes.abs().long()] + 8 * (codes < 0)
        factor = 2.0 ** torch.randint(-10, -4, ()) if element == "nvfp4" else 1
        scale = scale.float().repeat_interleave(GROUP // floats.GROUPS[element], 1) / factor
        return floats.stored(library, element, e2m1.to(torch.uint8), scale, factor)

    return stored_as


def _float4_section(element):
    storage = f"{element}-pack-quantized"
    return lambda kept: section(floats.float_group(element), ignore=kept, format=storage)


def _modelopt_fp8(weight):
    scale = 2.0 ** torch.randint(-10, -6, ())
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}


def _fp8(weight, block, scale_name):
    counts = [-(-size // each) for size, each in zip(weight.shape, block, strict=True)]
    scale = 2.0 ** torch.randint(-8, -4, counts)
    whole = torch.kron(scale, torch.ones(block))[: len(weight), : weight.shape[1]]
    return {"weight": (weight / whole).to(torch.float8_e4m3fn), scale_name: scale}


def _with_fp8_section(kept):
    """llm-compressor's FP8_DYNAMIC for what is not an expert."""
    fp8 = dict(num_bits=8, type="float", symmetric=True)
    dense = dict(
        targets=["Linear"], format="float-quantized", weights=fp8 | dict(strategy="channel")
    )
    dense["input_activations"] = fp8 | dict(strategy="token", dynamic=True)
    experts = group(targets=[f"re:.*({EXPERT})"]) | dict(format="pack-quantized")
    return section(experts, dense, ignore=kept, format="mixed-precision")


_INT4 = {"bits": 4, "group_size": GROUP}
# Whether it has zero points, its tensors, and its config given the modules that stay in 16 bits.
FORMATS = {
    "symmetric": (
        False,
        _compressed_tensors,
        lambda kept: section(group(symmetric=True), ignore=kept),
    ),
    "asymmetric": (True, _compressed_tensors, lambda kept: section(group(), ignore=kept)),
    "awq": (
        True,
        _awq,
        lambda kept: (
            _INT4
            | dict(quant_method="awq", version="gemm", zero_point=True, modules_to_not_convert=kept)
        ),
    ),
    "gptq": (
        False,
        _gptq,
        lambda kept: (
            _INT4
            | dict(quant_method="gptq", sym=True, desc_act=False, lm_head="lm_head" not in kept)
            | dict(dynamic={f"-:{re.escape(module)}$": {} for module in kept})
        ),
    ),
    "autoround": (
        False,
        _autoround,
        lambda kept: (
            _INT4
            | dict(quant_method="auto-round", packing_format="auto_round:auto_gptq", sym=True)
            | dict(extra_config={module: dict(bits=16, data_type="float") for module in kept})
        ),
    ),
}
# Integer experts beside dense layers in FP8: declared, and as hybrids of two checkpoints have them.
FORMATS |= {"fp8": (True, _compressed_tensors, _with_fp8_section), "hybrid": FORMATS["autoround"]}
FORMATS |= {
    "nvfp4": (False, _float4("ct", "nvfp4"), _float4_section("nvfp4")),
    "mxfp4": (False, _float4("ct", "mxfp4"), _float4_section("mxfp4")),
    "modelopt": (False, _float4("modelopt", "nvfp4"), lambda k: floats.modelopt_section(ignore=k)),
    "mixed": (False, _float4("modelopt", "nvfp4"), lambda k: floats.modelopt_section({}, k)),
    "quark": (True, _quark, lambda k: floats.quark_section(floats.QUARK_WEIGHTS["uint4"], (), k)),
    "quarkmx": (False, _float4("quark", "mxfp4"), lambda k: floats.quark_section(exclude=k)),
}
_DENSE_AS = {
    "mixed": _modelopt_fp8,
    "fp8": lambda weight: _fp8(weight, (1, weight.shape[1]), "weight_scale"),
    "hybrid": lambda weight: _fp8(weight, (128, 128), "weight_scale_inv"),
}


class Weights:
    """Draws anew every float of a model's (config, tensors), so that no two are alike."""

    def __init__(self, config, tensors):
        torch.manual_seed(0)
        self.config, self.values, self._linear = config, {}, {}
        for name, tensor in tensors.items():
            if not tensor.is_floating_point():
                self.values[name] = tensor
            elif _is_linear(name, tensor):
                self.values[name] = self._draw_codes(name, tensor.shape)
            else:
                self.values[name] = (torch.rand(tensor.shape) + 0.5).bfloat16().float()

    def _draw_codes(self, name, shape):
        """With so few digits that even MXFP4 holds each value exactly."""
        codes = torch.randint(-3, 4, shape, dtype=torch.int8)
        groups = *shape[:-1], -(-shape[-1] // GROUP)
        scale = 2 ** torch.randint(1, 5, groups) / 256
        self._linear[name] = codes, scale.half()
        return codes * scale.repeat_interleave(GROUP, -1)[..., : shape[-1]]

    def quantized(self, recipe, format):
        """The config and the tensors. As quantizers do, it passes over shapes that do not fit."""
        has_zero_points, stored_as, section_of = FORMATS[format]
        tensors, kept = dict(self.values), []
        for name, (codes, scale) in self._linear.items():
            module = name.removesuffix(".weight")
            if not recipe(module) or codes.shape[-1] % GROUP or codes.shape[-2] % 8:
                kept.append(module)
                continue
            zero = torch.randint(-4, 5, scale.shape, dtype=torch.int8) * has_zero_points
            weight = codes + zero.repeat_interleave(GROUP, -1), zero, scale
            if format in _DENSE_AS and not re.search(EXPERT, module):
                stored = _DENSE_AS[format](self.values[name])
            elif codes.ndim == 2:
                stored = stored_as(*weight)
            else:
                each = list(map(stored_as, *weight))
                stored = {suffix: torch.stack([one[suffix] for one in each]) for suffix in each[0]}
            del tensors[name]
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in stored.items()}
        quantization = section_of(kept)
        if format == "mixed":
            modules = {name.removesuffix(".weight") for name in self._linear} - set(kept)
            quantization["quantized_layers"] = {
                name: {"quant_algo": "NVFP4" if re.search(EXPERT, name) else "FP8"}
                for name in sorted(modules)
            }
        return self.config | {"quantization_config": quantization}, tensors


def _is_linear(name, tensor):
    if tensor.ndim == 3:
        return re.search(EXPERT, name.removesuffix(".weight"))
    return tensor.ndim == 2 and name.endswith(".weight") and not re.search(NOT_LINEAR, name)


def save(folder, config, tensors):
    """A config with `dim` is in Mistral's own format."""
    folder.mkdir(exist_ok=True)
    names = ("params", "consolidated") if "dim" in config else ("config", "model")
    (folder / f"{names[0]}.json").write_text(json.dumps(config))
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / f"{names[1]}.safetensors")
    return folder
