"""What a layer's weight loaders have been given. A fused parameter arrives in parts."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import wraps
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
)

from vllm_asym_moe.formats.base import REDOWNLOAD, WEIGHT
from vllm_asym_moe.formats.compressed_tensors.tensors import PACKED
from vllm_asym_moe.plugin.errors import AsymMoEError

WHOLE = None  # in place of a part


class Arrivals:
    """For one layer, to which it holds no reference."""

    def __init__(self, layer: Any) -> None:
        self.seen: dict[str, set[Hashable]] = defaultdict(set)  # by parameter
        self._of_experts = isinstance(layer, RoutedExperts)
        self._rows = _rows_of_parts(layer)
        self._columns = layer.input_size if self._rows else 0
        self._names = {part: part_name(layer, layer.prefix, part) for part in self._rows}

    def watch(self, name: str, parameter: Any) -> None:
        loader = parameter.weight_loader

        @wraps(loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            tensor, parts = self._read_call(args, kwargs)
            if name in (WEIGHT, PACKED) and tensor.ndim == 2:
                self._check_size(name, tensor.shape, parts)
            self.seen[name].update(parts)
            return loader(*args, **kwargs)

        load.watched = True  # type: ignore[attr-defined]
        parameter.weight_loader = load

    def lacking(self, layer: Any, name: str, optional: Collection[Hashable] = ()) -> list[Hashable]:
        """The parts of a parameter that have not arrived."""
        seen, parts = self.seen[name], _parts(layer, name)
        if seen and (WHOLE in seen or seen.isdisjoint(parts)):  # or a subclass's own names
            return []
        return [part for part in parts if part not in seen and part not in optional]

    def _read_call(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Sequence[Hashable]]:
        """The tensor that a loader is given, and the parts that it fills."""
        tensor = args[1] if len(args) > 1 else kwargs["loaded_weight"]
        if self._of_experts:
            call = (
                dict(zip(("weight_name", "shard_id", "expert_id"), args[2:], strict=False)) | kwargs
            )
            return tensor, [
                WHOLE if tensor.ndim == 3 else (call.get("expert_id"), call.get("shard_id"))
            ]
        part = args[2] if len(args) > 2 else kwargs.get("loaded_shard_id", kwargs.get("shard_id"))
        return tensor, part if isinstance(part, tuple) else [part]

    def _check_size(self, name: str, shape: Sequence[int], parts: Sequence[Hashable]) -> None:
        """vLLM would take the first rows and columns of a weight that has too many."""
        if all(part in self._rows for part in parts):
            rows = sum(self._rows[part] for part in parts)
            if shape[0] > rows or shape[1] > self._columns:
                raise AsymMoEError(
                    f"{self._names[parts[0]]}.{name} has shape {list(shape)}, and the model's "
                    f"config makes the weight [{rows}, {self._columns}]. {REDOWNLOAD}"
                )


def part_name(layer: Any, name: str, part: Hashable) -> str:
    """A checkpoint's usual name for one part of the layer that vLLM calls `name`."""
    parent, _, leaf = name.rpartition(".")
    if isinstance(part, tuple):
        names = (layer.ckpt_gate_proj_name, layer.ckpt_down_proj_name, layer.ckpt_up_proj_name)
        return f"{layer.layer_name}.{part[0]}.{names[('w1', 'w2', 'w3').index(part[1])]}"
    if part is WHOLE:
        return name
    parts = _parts(layer, "")
    names = getattr(layer.quant_config, "packed_modules_mapping", {}).get(leaf, ())
    if len(names) == len(parts):
        return f"{parent}.{names[parts.index(part)]}"
    return f"part {part} of {name}"


def _rows_of_parts(layer: Any) -> dict[Hashable, int]:
    if isinstance(layer, QKVParallelLinear):
        heads = (layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads)
        sizes = (layer.head_size, layer.head_size, layer.v_head_size)
        return {part: n * size for part, n, size in zip("qkv", heads, sizes, strict=True)}
    if isinstance(layer, MergedColumnParallelLinear):
        return {index: size for index, size in enumerate(layer.output_sizes) if size}
    return {WHOLE: layer.output_size} if isinstance(layer, LinearBase) else {}


def _parts(layer: Any, parameter: str) -> list[Hashable]:
    if isinstance(layer, RoutedExperts) and parameter.startswith(("w13_", "w2_")):
        inputs = ("w1", "w3") if layer.moe_config.is_act_and_mul else ("w1",)
        local_index = layer.expert_map_manager.map_global_to_local
        local = [each for each in range(layer.moe_config.num_experts) if local_index(each) >= 0]
        return [(e, part) for e in local for part in (("w2",) if "w2_" in parameter else inputs)]
    return list(_rows_of_parts(layer)) or [WHOLE]
