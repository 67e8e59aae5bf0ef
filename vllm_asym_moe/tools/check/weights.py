"""The bytes that each layer of a checkpoint takes on the fullest tensor-parallel rank."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size
from vllm_asym_moe.checkpoint.modules import ExpertLayer, Module
from vllm_asym_moe.checkpoint.names import ENCODER, LANGUAGE, is_host_table
from vllm_asym_moe.formats.base import BIAS, WEIGHT, CheckpointError
from vllm_asym_moe.plugin import support
from vllm_asym_moe.plugin.offload_plan import Layer
from vllm_asym_moe.plugin.support import DenseSite
from vllm_asym_moe.tools.dense_layers import MLP_OUTPUTS, fused_with, plain_layers, split_of


@dataclass
class RankWeights:
    held: dict[str, int] = field(default_factory=dict)  # by module or layer of experts
    experts: dict[str, Layer] = field(default_factory=dict)  # those that our kernels serve
    problems: list[str] = field(default_factory=list)  # why that many ranks cannot load it


def is_loaded(checkpoint: Checkpoint, name: str) -> bool:
    return checkpoint.towers.place_of(name).tower in (LANGUAGE, ENCODER)


def rank_weights(checkpoint: Checkpoint, ours: Collection[str], tp: int) -> RankWeights:
    """`ours` are the layers of experts that our kernels serve."""
    weights = RankWeights()
    for prefix, layer in checkpoint.expert_layers.items():
        if prefix in ours:
            weights.experts[prefix] = packed = _packed(checkpoint, layer, tp)
            weights.held[prefix] = packed.nbytes + _order_bytes(layer)
        elif is_loaded(checkpoint, prefix):
            weights.held[prefix] = sum(module.nbytes for module in layer.modules) // tp
    heads = declared_size(checkpoint.model_config, "key_value_heads")
    for name, module in checkpoint.dense.items():
        if not is_loaded(checkpoint, name):
            continue
        try:
            nbytes = module.nbytes if weights.problems else _held_bytes(checkpoint, module, tp)
        except CheckpointError as error:
            weights.problems.append(str(error))
        else:
            weights.held[name] = _share(module, nbytes, tp, heads)
    weights.problems += _split_problems(checkpoint, tp)
    return weights


def rounded_bytes(checkpoint: Checkpoint, tp: int) -> Iterator[tuple[list[str], int, int]]:
    """Of each layer that `"dense": "int8"` rounds: its modules, and its bytes before and after."""
    for layer, parts in plain_layers(checkpoint).items():
        if layout := layer.rounded(tp, checkpoint.model_config):
            # Not the files' bytes, since vLLM pads, repeats and casts them.
            yield [each.name for each in parts], 2 * layout.rows * layout.columns, layout.nbytes()


def widened_bytes(checkpoint: Checkpoint) -> int:
    """What all ranks together spend on holding codes in 4 or 8 bits that are stored in fewer."""
    bits = 0
    for prefix, layer in checkpoint.expert_layers.items():
        if layer.schemes and not layer.schemes.unsupported and is_loaded(checkpoint, prefix):
            widths = (each.element for row in layer.schemes.by_role.values() for each in row)
            bits += layer.hidden * layer.intermediate * sum(e.held.bits - e.bits for e in widths)
    for name, module in checkpoint.dense.items():
        if (spec := module.spec) and not spec.scheme.unsupported and is_loaded(checkpoint, name):
            bits += spec.rows * spec.columns * (spec.scheme.element.held.bits - spec.scheme.bits)
    return bits // 8


def _packed(checkpoint: Checkpoint, layer: ExpertLayer, tp: int) -> Layer:
    """Exactly what the packed layout takes, less any bias."""
    assert layer.schemes is not None
    formats = ((module, module.spec.format) for module in layer.modules if module.spec)
    dtypes = {each.held_scale(module.tensors[each.scale].torch_dtype) for module, each in formats}
    scale_dtype = torch.float16 if dtypes in ({"float16"}, {"bfloat16"}) else torch.float32
    shape = layer.schemes.shape(layer.hidden, layer.intermediate)
    ranks = min(tp, layer.intermediate)
    layouts = (shape.layout(rank, ranks) for rank in range(ranks))
    fullest = max(layouts, key=lambda layout: layout.nbytes(scale_dtype))
    return Layer((fullest, frozenset(dtypes)), layer.experts, fullest.nbytes(scale_dtype))


def _order_bytes(layer: ExpertLayer) -> int:
    assert layer.schemes is not None
    *inputs, down = (any(s.reordered for s in row) for row in layer.schemes.by_role.values())
    return (
        4 * layer.experts * (any(inputs) * len(inputs) * layer.hidden + down * layer.intermediate)
    )


def input_ranks(checkpoint: Checkpoint, module: Module, tp: int) -> int:
    in_language_model = checkpoint.towers.place_of(module.name).tower == LANGUAGE
    return tp if split_of(module) == "columns" and in_language_model else 1


def _held_bytes(checkpoint: Checkpoint, module: Module, tp: int) -> int:
    """An estimate for all ranks together. Raises CheckpointError where the load would stop.

    vLLM's model may build other layers unquantized too, which only the load shows.
    """
    if is_host_table(module.name):
        return 0
    spec, scheme = module.spec, module.scheme
    if scheme is None or checkpoint.problems or not (spec or WEIGHT in module.tensors):
        return module.nbytes
    rows, columns = (spec.rows, spec.columns) if spec else (*module.shape(WEIGHT), 1)[:2]
    kind: Any = "embedding" if module.is_embedding else "head" if module.is_head else "linear"
    site = DenseSite(kind, columns, min(input_ranks(checkpoint, module, tp), columns))
    if support.unpack_reason(checkpoint, fused_with(checkpoint, module)[1], site):
        return 2 * rows * columns
    if reason := support.dense_refusal(scheme, columns // site.ranks):
        raise CheckpointError(f"No kernel serves {module.name}: {reason}.")
    is_widened = scheme.element.held != scheme.element
    is_plain = support.vllm_can_shard(scheme, columns, site.ranks, [rows]) and not is_widened
    if scheme.unsupported or is_plain:
        return module.nbytes
    window = support.dense_window(scheme, columns, site.ranks)
    scale = spec.format.held_scale("float32") if spec and scheme.is_float else "float16"
    order = 4 * window.width * window.scattered
    held = site.ranks * (window.layout(rows).nbytes(getattr(torch, scale)) + order)
    return held + sum(entry.nbytes for suffix, entry in module.tensors.items() if suffix == BIAS)


def _share(module: Module, nbytes: int, tp: int, key_value_heads: int | None) -> int:
    if split_of(module) == "none":
        return nbytes
    return nbytes // (min(tp, key_value_heads or tp) if module.leaf in ("k_proj", "v_proj") else tp)


def _split_problems(checkpoint: Checkpoint, tp: int) -> Iterator[str]:
    config = checkpoint.model_config
    layers = (
        each for name, each in checkpoint.expert_layers.items() if is_loaded(checkpoint, name)
    )
    sizes = {"the experts' intermediate size": {layer.intermediate for layer in layers}}
    sizes["a dense MLP's intermediate size"] = {
        module.spec.columns
        for module in checkpoint.dense.values()
        if module.spec and module.leaf in MLP_OUTPUTS and input_ranks(checkpoint, module, tp) > 1
    }
    sizes["the number of attention heads"] = {declared_size(config, "heads") or tp}
    if (heads := declared_size(config, "key_value_heads")) and tp % heads:  # else ranks share one
        sizes["the number of key-value heads"] = {heads}
    for what, counts in sizes.items():
        yield from (f"--tp {tp} does not divide {what}, {n}." for n in counts if n % tp)
