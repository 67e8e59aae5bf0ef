"""What a layer must be given: its parameters, and the parts in which a fused one arrives."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from vllm_asym_moe.core.element import Element
from vllm_asym_moe.formats.base import BIAS
from vllm_asym_moe.formats.compressed_tensors.tensors import GLOBAL_SCALE, PACKED, SCALE, ZERO_POINT
from vllm_asym_moe.plugin import compat

EXPONENT = "weight_exponent"
# The parameter that holds each tensor of a PackedMatrix.
SUFFIXES = {
    "codes": PACKED,
    "scale": SCALE,
    "zero": ZERO_POINT,
    "exponent": EXPONENT,
    "row_scale": GLOBAL_SCALE,
    "bias": BIAS,
}

Part = Hashable  # vLLM's shard id; for experts, the expert and the shard id
WHOLE = None  # in place of a part
OF_EXPERTS = ("w13_", "w2_")  # how the names of experts' parameters start
# Parameters that vLLM's quantization methods fill themselves, or do without.
_DERIVED = re.compile(r"weight_shape|g_idx|_ub$|^w_zp$|workspace")
KV_CACHE_SCALE = re.compile(r"([qkv]|prob)_(scale|zero_point)")


def loaded_parameters(layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those whose values come from the checkpoint."""
    method = vars(layer).get("quant_method")
    for name, parameter in layer.named_parameters(recurse=False):
        has_default = isinstance(method, BaseKVCacheMethod) and KV_CACHE_SCALE.fullmatch(name)
        if parameter.numel() and not (has_default or (method and _DERIVED.search(name))):
            yield name, parameter


def fill_dummy(element: Element, codes: torch.Tensor, scale: torch.Tensor) -> None:
    """--load-format dummy fills only floats, and any other byte may stand for NaN."""
    if element.byte_scale:
        scale.view(element.byte_scale).fill_(2.0**-9)
    if element.code == "e4m3":
        codes.bitwise_and_(0x37B737B7)


def rows_of_parts(layer: Any, parent: Any = None) -> dict[Part, int]:
    """Of a linear layer, on all ranks together."""
    if isinstance(layer, QKVParallelLinear):
        heads = (layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads)
        sizes = (layer.head_size, layer.head_size, layer.v_head_size)
        return {part: n * size for part, n, size in zip("qkv", heads, sizes, strict=True)}
    if isinstance(layer, MergedColumnParallelLinear):
        stored = layer.output_sizes[: -1 if compat.ends_in_padding(layer, parent) else None]
        return {index: size for index, size in enumerate(stored) if size}
    return {WHOLE: layer.output_size} if isinstance(layer, LinearBase) else {}


def experts_parts(layer: Any, parameter: str) -> list[Part]:
    if not (isinstance(layer, RoutedExperts) and parameter.startswith(OF_EXPERTS)):
        return []
    inputs = ("w1", "w3") if layer.moe_config.is_act_and_mul else ("w1",)
    local_index = layer.expert_map_manager.map_global_to_local
    local = [each for each in range(layer.moe_config.num_experts) if local_index(each) >= 0]
    return [(e, part) for e in local for part in (("w2",) if "w2_" in parameter else inputs)]


def parts_in_call(
    layer: Any, tensor: torch.Tensor, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Part]:
    """Those that a weight loader fills. `args` are the ones that follow the tensor."""
    if isinstance(layer, RoutedExperts):
        call = dict(zip(("weight_name", "shard_id", "expert_id"), args, strict=False)) | kwargs
        return [WHOLE if tensor.ndim == 3 else (call.get("expert_id"), call.get("shard_id"))]
    part = args[0] if args else kwargs.get("loaded_shard_id", kwargs.get("shard_id"))
    return part if isinstance(part, tuple) else [part]


def tensor_name(layer: Any, name: str, parameter: str, part: Part) -> str:
    """A checkpoint's usual name for one part of a parameter. vLLM calls the layer `name`."""
    if part is WHOLE:
        return f"{name}.{parameter}".lstrip(".")
    if isinstance(part, tuple):
        names = (layer.ckpt_gate_proj_name, layer.ckpt_down_proj_name, layer.ckpt_up_proj_name)
        projection = names[("w1", "w2", "w3").index(part[1])]
        return f"{layer.layer_name}.{part[0]}.{projection}.{parameter.partition('_')[2]}"
    parent, _, leaf = name.rpartition(".")
    parts = list(rows_of_parts(layer))
    names = getattr(layer.quant_config, "packed_modules_mapping", {}).get(leaf, ())
    if len(names) == len(parts):
        return f"{parent}.{names[parts.index(part)]}.{parameter}"
    return f"part {part} of {name}.{parameter}"
