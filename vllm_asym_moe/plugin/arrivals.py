"""What a layer's weight loaders have been given. A fused parameter arrives in parts."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from functools import wraps
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

WHOLE = None  # in place of a part


class Arrivals:
    """For one layer, to which it holds no reference."""

    def __init__(self, layer: Any) -> None:
        self.seen: dict[str, set[Hashable]] = defaultdict(set)  # by parameter
        self._of_experts = isinstance(layer, RoutedExperts)

    def watch(self, name: str, parameter: Any) -> None:
        loader = parameter.weight_loader

        @wraps(loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            self.seen[name].update(self._parts_in(args, kwargs))
            return loader(*args, **kwargs)

        load.watched = True  # type: ignore[attr-defined]
        parameter.weight_loader = load

    def lacking(self, layer: Any, name: str, optional: Collection[Hashable] = ()) -> list[Hashable]:
        """The parts of a parameter that have not arrived."""
        seen, parts = self.seen[name], _parts(layer, name)
        if seen and (WHOLE in seen or seen.isdisjoint(parts)):  # or a subclass's own names
            return []
        return [part for part in parts if part not in seen and part not in optional]

    def _parts_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Collection[Hashable]:
        if self._of_experts:
            names = ("param", "loaded_weight", "weight_name", "shard_id", "expert_id")
            call = dict(zip(names, args, strict=False)) | kwargs
            stacked = call["loaded_weight"].ndim == 3
            return [WHOLE if stacked else (call.get("expert_id"), call.get("shard_id"))]
        part = args[2] if len(args) > 2 else kwargs.get("loaded_shard_id", kwargs.get("shard_id"))
        return part if isinstance(part, tuple) else [part]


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


def _parts(layer: Any, parameter: str) -> list[Hashable]:
    if isinstance(layer, QKVParallelLinear):
        return ["q", "k", "v"]
    if isinstance(layer, MergedColumnParallelLinear):
        return [index for index, size in enumerate(layer.output_sizes) if size]
    if isinstance(layer, RoutedExperts) and parameter.startswith(("w13_", "w2_")):
        inputs = ("w1", "w3") if layer.moe_config.is_act_and_mul else ("w1",)
        local_index = layer.expert_map_manager.map_global_to_local
        local = [each for each in range(layer.moe_config.num_experts) if local_index(each) >= 0]
        return [(e, part) for e in local for part in (("w2",) if "w2_" in parameter else inputs)]
    return [WHOLE]
