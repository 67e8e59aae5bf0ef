"""A synthetic layer as a checkpoint in its format would hold it, for vLLM's own loaders."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from vllm_asym_moe.core.reordering import take_codes
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.formats import autoround, awq, gptq
from vllm_asym_moe.formats.compressed_tensors import config as compressed_tensors
from vllm_asym_moe.formats.compressed_tensors.tensors import PACKED, SCALE, SHAPE, ZERO_POINT
from vllm_asym_moe.formats.transposed import Transposed
from vllm_asym_moe.tools.layer_shape import LayerShape


def section(shape: LayerShape) -> dict[str, Any]:
    """Its quantization_config."""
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
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": group},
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
