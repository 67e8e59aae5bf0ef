"""FP4, and what ModelOpt and Quark write, decoded in plain torch and apart from the plugin.

Each decoder keeps its library's order of operations, and so its float32 bit for bit.
"""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The half-byte of a word that holds each of eight columns.
QUARK_PLACES = {"order": [0, 1, 2, 3, 4, 5, 6, 7], "reorder": [0, 4, 1, 5, 2, 6, 3, 7]}
# These are no part of a weight.
UNUSED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".output_scale")
PARTS = ("", "_packed", "_scale", "_scale_2", "_global_scale", "_zero_point")


def is_for(section):
    """Whether a checkpoint with this `quantization_config` is decoded here."""
    return section["quant_method"] in ("modelopt", "quark") or "fp4" in section.get("format", "")


def float4(packed, scale):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    values = torch.cat([E2M1, -E2M1])[codes]
    return values * scale.repeat_interleave(values.shape[1] // scale.shape[1], 1)


def quark_int4(parts, section):
    def unpack(words):
        places = torch.tensor(QUARK_PLACES[section["export"]["pack_method"]])
        codes = (words[..., None] >> 4 * places & 15).flatten(1)
        is_signed = section["global_quant_config"]["weight"]["dtype"] == "int4"
        return (codes ^ 8) - 8 if is_signed else codes

    scale = parts["weight_scale"].float()
    groups = unpack(parts["weight"]).unflatten(0, (len(scale), -1))
    groups = groups - unpack(parts["weight_zero_point"])[:, None]
    return (groups * scale[:, None]).flatten(0, 1).T.contiguous()


def weight_of(parts, section):
    codes, scale = parts.get("weight_packed", parts.get("weight")), parts["weight_scale"]
    if codes.dtype == torch.int32:
        return quark_int4(parts, section)
    if codes.dtype == torch.float8_e4m3fn:
        scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
        scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
        block = torch.ones(len(codes) // len(scale), codes.shape[1] // scale.shape[1])
        return codes.float() * torch.kron(scale, block)
    if scale.dtype == torch.uint8:
        return float4(codes, 2.0 ** (scale.float() - 127))
    if "weight_global_scale" in parts:
        return float4(codes, scale.float() / parts["weight_global_scale"])
    return float4(codes, scale.float() * parts["weight_scale_2"])


def dequantize(tensors, section):
    """Replace each quantized module's tensors with its weight, and return those modules."""
    for name in [name for name in tensors if name.endswith(UNUSED)]:
        del tensors[name]
    modules = [name.rpartition(".")[0] for name in tensors if name.endswith(".weight_scale")]
    for module in modules:
        names = {f"weight{part}": f"{module}.weight{part}" for part in PARTS}
        parts = {suffix: tensors.pop(name) for suffix, name in names.items() if name in tensors}
        tensors[f"{module}.weight"] = weight_of(parts, section)
    return modules


def with_one_wrong_code(tensors):
    """In FP4 the bit is the sign, so the code is a large one: zero would not change."""
    names = (".weight", ".weight_packed")
    name = min(name for name in tensors if ".experts.1." in name and name.endswith(names))
    wrong = tensors[name].clone()
    wrong[0, (wrong[0] & 0b0111).argmax()] ^= 0b1000
    return tensors | {name: wrong}
