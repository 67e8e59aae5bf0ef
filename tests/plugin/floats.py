"""Random NVFP4, MXFP4 and FP8 weights, as each library stores and declares them."""

from functools import partial

import torch

from tests.engine.float4 import E2M1
from tests.plugin.checkpoints import Experts, section

GROUPS = {"nvfp4": 16, "mxfp4": 32, "fp8 blocks": 128, "fp8 blocks inv": 128}
GROUPS |= {"mxfp8": 32, "mxfp8 inv": 32}


def stored(library, element, codes, scale, factor):
    """`codes` are uint8, one to a byte. `scale` and `factor` are floats that multiply."""
    powers = (scale.float().log2() + 127).round().to(torch.uint8)
    if "fp8" in element:
        name, scale = {
            "fp8": ("weight_scale", scale.flatten() if library == "quark" else factor),
            "mxfp8": ("weight_scale", powers),
            "mxfp8 inv": ("weight_scale_inv", powers),
            "fp8 blocks": ("weight_scale", scale[::128, None, :, None]),
            "fp8 blocks inv": ("weight_scale_inv", scale[::128]),
        }[element]
        return {"weight": codes.view(torch.float8_e4m3fn), name: scale}
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    tensors = {"weight_packed" if library == "ct" else "weight": packed}
    if element == "mxfp4":
        return tensors | {"weight_scale": powers}
    tensors["weight_scale"] = scale.to(torch.float8_e4m3fn)
    if library == "ct":
        return tensors | {
            "weight_global_scale": 1 / factor[None],
            "input_global_scale": torch.ones(1),
        }
    return tensors | {"weight_scale_2": factor, "input_scale": torch.ones(())}


class FloatWeight:
    """Like checkpoints.Weight. No two have the same scale for the tensor."""

    def __init__(self, rows, columns, library, element):
        self.library, self.element, self.size = library, element, GROUPS.get(element, columns)
        self.codes = torch.randint(0, 16, (rows, columns), dtype=torch.uint8)
        unit = torch.tensor(2.0 ** -(columns.bit_length() // 2 + 2))
        if "fp8" in element:
            codes = (torch.randn(rows, columns) * 99).clamp(-448, 448).to(torch.float8_e4m3fn)
            self.codes, unit = codes.view(torch.uint8), unit / 32
        draws = torch.rand(rows, -(-columns // self.size))
        self.scale, self.factor = (draws + 0.5) * unit, torch.ones(())
        if "mx" in element:
            self.scale = unit * 2.0 ** (3 * draws - 1).floor()
        elif "blocks" in element:
            self.scale = self.scale[torch.arange(rows) // 128]
        elif element == "nvfp4":
            self.scale = (draws * 400 + 48).to(torch.float8_e4m3fn).float()
            self.factor = unit / (128 + 256 * torch.rand(()))
            if library == "ct":  # so that its inverse is exact too
                self.factor = unit / 2.0 ** torch.randint(7, 10, ())
        elif library == "modelopt":
            self.scale, self.factor = torch.ones_like(draws), self.scale[0, 0]

    def values(self):
        if "fp8" in self.element:
            values = self.codes.view(torch.float8_e4m3fn).double()
        else:
            values = torch.cat([E2M1, -E2M1]).double()[self.codes.long()]
        scale = self.scale.double() * self.factor.double()
        return values * scale[:, torch.arange(values.shape[1]) // self.size]

    def tensors(self):
        tensors = stored(self.library, self.element, self.codes, self.scale, self.factor)
        return {
            suffix: tensor.clone(memory_format=torch.contiguous_format)
            for suffix, tensor in tensors.items()
        }


def float_group(element, targets=("Linear",), activations=True):
    weights = dict(num_bits=4, type="float", symmetric=True, group_size=GROUPS[element])
    weights["strategy"] = "tensor_group" if element == "nvfp4" else "group"
    inputs = weights | {"dynamic": "local" if element == "nvfp4" else True}
    group = {"targets": list(targets), "weights": weights, "format": f"{element}-pack-quantized"}
    return group | {"input_activations": inputs if activations else None}


def modelopt_section(layers="NVFP4", ignore=("lm_head",), **others):
    """`layers` is one algorithm, or one for each name."""
    settings = {"quant_method": "modelopt", "quant_algo": layers, "ignore": list(ignore)}
    if isinstance(layers, dict):
        settings["quant_algo"] = "MIXED_PRECISION"
        settings["quantized_layers"] = {name: {"quant_algo": each} for name, each in layers.items()}
    return settings | {"producer": {"name": "modelopt", "version": "0.49.0"}} | others


QUARK_WEIGHTS = {
    "mxfp4": dict(dtype="fp4", qscheme="per_group", group_size=32, ch_axis=-1, scale_format="e8m0"),
    "fp8": dict(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=0),
    "uint4": dict(dtype="uint4", qscheme="per_group", group_size=32, ch_axis=-1, symmetric=False),
}


def quark_section(weight=QUARK_WEIGHTS["mxfp4"], layers=(), exclude=("lm_head",), **others):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight},
        "layer_quant_config": {name: {"weight": each} for name, each in dict(layers).items()},
        "exclude": list(exclude),
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    } | others


def beside_nvfp4(algorithm):
    names = ("mlp.experts", "self_attn.o_proj", "self_attn.o_proj1")
    return modelopt_section({"other": "NVFP4"} | {f"model.layers.0.{n}": algorithm for n in names})


# The config under which a weight named by dense.NAME or checkpoints.PREFIX is in this form.
FORMS = {
    ("ct", "nvfp4"): section(float_group("nvfp4"), format="nvfp4-pack-quantized"),
    ("ct", "mxfp4"): section(float_group("mxfp4"), format="mxfp4-pack-quantized"),
    ("modelopt", "nvfp4"): modelopt_section(),
    ("quark", "mxfp4"): quark_section(),
    ("modelopt", "fp8"): beside_nvfp4("FP8"),
    ("modelopt", "mxfp8"): beside_nvfp4("MXFP8"),
    ("modelopt", "fp8 blocks"): beside_nvfp4("FP8_PB_WO"),
    ("modelopt", "fp8 blocks inv"): beside_nvfp4("FP8_BLOCK_SCALES"),
    ("quark", "fp8"): quark_section(layers={"model.layers.0.*": QUARK_WEIGHTS["fp8"]}),
}


def float_experts(form, *sizes, **options):
    library, element = form
    weight = partial(FloatWeight, library=library, element=element)
    return Experts(*sizes, weight=weight, **options)
