"""A synthetic layer as a checkpoint in its format would hold it, for vLLM's own loaders."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from vllm_asym_moe.core.element import E2M1, FP8
from vllm_asym_moe.core.reordering import take_codes
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.formats import autoround, awq, gptq, modelopt, quark
from vllm_asym_moe.formats.compressed_tensors import config as compressed_tensors
from vllm_asym_moe.formats.compressed_tensors.tensors import PACKED, SCALE, SHAPE, ZERO_POINT
from vllm_asym_moe.formats.floats import DeepSeekBlocks, Float4, Float8Blocks, Floats, MxFloat8
from vllm_asym_moe.formats.transposed import Transposed
from vllm_asym_moe.tools.layer_shape import LayerShape

DENSE_PREFIX, EXPERTS_PREFIX = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts"
_GROUPED_FP8: dict[type, str] = {
    Float8Blocks: "FP8_PB_WO",
    DeepSeekBlocks: "FP8_BLOCK_SCALES",
    MxFloat8: "MXFP8",
}
_LARGEST_INPUT = 64  # that static scales of activations allow for
_LARGEST_E4M3 = 448


def section(shape: LayerShape, ignore: Sequence[str] = ()) -> dict[str, Any]:
    """Its quantization_config. AWQ's, GPTQ's and AutoRound's take no names to `ignore`."""
    if shape.method == modelopt.METHOD:
        return _modelopt_section(shape) | {"ignore": list(ignore)}
    if shape.method == quark.METHOD:
        return _quark_section(shape) | {"exclude": list(ignore)}
    flat = {"bits": shape.bits, "group_size": shape.group_size or -1, "sym": shape.symmetric}
    is_plain = shape.format == gptq.Gptq(gptq.Zeros.PLAIN)
    if shape.method == awq.METHOD:
        return flat | {"quant_method": "awq", "zero_point": True, "version": "gemm"}
    if shape.method == gptq.METHOD:
        return flat | {
            "quant_method": "gptq",
            "desc_act": shape.reordered,
            "checkpoint_format": "gptq_v2" if is_plain else "gptq",
            "modules_in_block_to_quantize": ["o_proj", "experts"],
        }
    if shape.method == autoround.METHOD:
        packing = ":auto_awq" if shape.format == awq.AwqGemm() else "" if is_plain else ":auto_gptq"
        return flat | {"quant_method": "auto-round", "packing_format": f"auto_round{packing}"}
    group = compressed_tensors.group_of(shape.scheme)
    group["weights"] |= {"actorder": "group"} if shape.reordered else {}
    if shape.input_bits < 16:
        dynamic = "local" if shape.element.has_row_scale else True
        inputs = {"num_bits": shape.input_bits, "dynamic": dynamic}
        group["input_activations"] = group["weights"] | inputs
    if shape.element.byte_scale:
        scales = torch.float8_e4m3fn if shape.element.has_row_scale else torch.uint8
        for key in group.keys() & {"weights", "input_activations"}:
            group[key]["scale_dtype"] = str(scales)
    return {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def _modelopt_section(shape: LayerShape) -> dict[str, Any]:
    """Under the name of vLLM's method. FP8 is served only in a checkpoint that mixes it in."""
    weight_only = f"W{shape.bits}A16_" * (shape.input_bits == 16)
    if shape.element != FP8:
        return {"quant_method": "modelopt_fp4", "quant_algo": f"{weight_only}NVFP4"}
    name = (
        f"{weight_only}FP8" if weight_only or not shape.fp8_by_row else "FP8_PER_CHANNEL_PER_TOKEN"
    )
    algorithm = {"quant_algo": _GROUPED_FP8.get(type(shape.format), name)}
    return {
        "quant_method": "modelopt_mixed",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": dict.fromkeys((DENSE_PREFIX, EXPERTS_PREFIX), algorithm),
    }


def _quark_section(shape: LayerShape) -> dict[str, Any]:
    grouped = {"qscheme": "per_group", "group_size": shape.group_size or -1, "ch_axis": -1}
    mx = grouped | {"group_size": 32, "scale_format": "e8m0"}
    fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}
    fp8 |= {"qscheme": "per_channel", "ch_axis": 0} if shape.fp8_by_row else {}
    weight, packing = fp8 if shape.element == FP8 else mx | {"dtype": "fp4"}, "reorder"
    if isinstance(format := shape.format, quark.QuarkInt4):
        weight = grouped | {"dtype": "int4" if format.signed else "uint4"}
        weight["symmetric"], packing = shape.symmetric, "order" if format.in_order else packing
    dynamic = mx | {"is_dynamic": True}
    fp8_inputs = fp8 | {"ch_axis": 1, "is_dynamic": True} if shape.fp8_by_row else fp8
    inputs = {4: dynamic | {"dtype": "fp4"}, 6: dynamic | {"dtype": "fp6_e2m3"}, 8: fp8_inputs}
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": packing},
        "global_quant_config": {
            "weight": weight | {"is_dynamic": False},
            "input_tensors": inputs.get(shape.input_bits),
        },
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    }


def tensors(
    weight: QuantizedWeight, shape: LayerShape, orders: torch.Tensor | None
) -> Iterator[dict[str, torch.Tensor]]:
    """Each expert's, by suffix. `orders` gives the input that each of its columns multiplies."""
    format, size, bits = shape.format, weight.group_size or weight.columns, weight.bits
    if isinstance(format, gptq.Gptq) and format.offsets:  # as `section` declares it
        format = gptq.Gptq(gptq.Zeros.LESS_ONE)
    for expert in range(weight.num_experts):
        one = weight.select(slice(expert, expert + 1))
        if isinstance(format, Floats):
            yield _float_tensors(one, format, shape)
            continue
        places = torch.arange(weight.columns, device=one.packed.device)
        if orders is not None:
            places = orders[expert].argsort()
            one = replace(one, packed=take_codes(one.packed[0], bits, len(places), places)[None])
        if isinstance(format, Transposed):
            stored = format.encode(one.unpack(), bits)
        else:
            stored = {PACKED: one.packed[0], SCALE: one.scale[0]}
            stored[SHAPE] = places.new_tensor([weight.rows, weight.columns])
            stored |= {} if one.zero_point is None else {ZERO_POINT: one.zero_point[0]}
        yield stored | {format.group_index: (places // size).int()}


def _float_tensors(
    weight: QuantizedWeight, format: Floats, shape: LayerShape
) -> dict[str, torch.Tensor]:
    """Of one expert. In FP8, all its rows have the same scales."""
    scale = weight.scale[0] if weight.element.has_row_scale else weight.held_scale[0]
    stored, input_bits = {format.codes: weight.packed[0], format.scale: scale}, shape.input_bits
    inputs = torch.tensor([_LARGEST_INPUT / _LARGEST_E4M3], device=scale.device)
    if isinstance(format, Float8Blocks):
        blocks = scale[:: format.group_size]
        is_flat = isinstance(format, DeepSeekBlocks)
        return stored | {format.scale: blocks if is_flat else blocks[:, None, :, None]}
    if isinstance(format, MxFloat8):
        return stored | {format.scale: scale.to(torch.float8_e8m0fnu).view(torch.uint8)}
    if not isinstance(format, Float4):
        stored[format.scale] = scale[:, 0] if shape.fp8_by_row else scale[0]
    elif (factor := weight.tensor_scale) is not None:
        stored[format.tensor_scale] = 1 / factor if format.divides else factor
        if input_bits < 16 and format.divides:
            return stored | {"input_global_scale": E2M1[-1] / inputs}
        return stored | ({"input_scale": inputs / E2M1[-1]} if input_bits < 16 else {})
    return stored | ({"input_scale": inputs} if input_bits == 8 else {})
