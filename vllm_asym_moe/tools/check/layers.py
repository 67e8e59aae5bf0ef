"""Who would serve each layer of a checkpoint, and the bytes that it takes on the fullest rank."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size, model_type
from vllm_asym_moe.checkpoint.modules import ExpertLayer, Module
from vllm_asym_moe.checkpoint.names import ENCODER, LANGUAGE, is_host_table
from vllm_asym_moe.core.layout import COLUMN_MULTIPLE, held_bits
from vllm_asym_moe.formats.base import BIAS, WEIGHT, CheckpointError
from vllm_asym_moe.plugin import support
from vllm_asym_moe.plugin.support import DenseSite
from vllm_asym_moe.tools.check.report import ExpertGroup, Memory, Report
from vllm_asym_moe.tools.check.step import step_bytes
from vllm_asym_moe.tools.dense_layers import MLP_OUTPUTS, fused_with, split_of

_HANDED_OVER = (
    "The plugin leaves experts to vLLM, because {}. "
    "The load stops unless vLLM gives them its Triton kernel."
)


def add_layers(checkpoint: Checkpoint, report: Report) -> None:
    report.memory_per_rank = memory = Memory()
    held: dict[str, int] = {}
    groups: dict[object, ExpertGroup] = {}
    for prefix, layer in checkpoint.expert_layers.items():
        served_by = _experts_server(checkpoint, layer, report)
        if not _is_loaded(checkpoint, prefix):
            continue
        schemes = [str(each) for each in layer.schemes.distinct] if layer.schemes else []
        sizes = layer.experts, layer.hidden, layer.intermediate, layer.gated
        group = groups.setdefault(
            (*sizes, *schemes, served_by), ExpertGroup(*sizes, schemes, served_by)
        )
        group.layers.append(prefix)
        if served_by == "asym_moe":
            held[prefix] = _packed_bytes(checkpoint, layer, report.tp)
            memory.our_experts_bytes += held[prefix]
        else:
            held[prefix] = sum(module.nbytes for module in layer.modules) // report.tp
    report.expert_groups = list(groups.values())

    modules = [module for name, module in checkpoint.dense.items() if _is_loaded(checkpoint, name)]
    report.dense_layers = dict(
        Counter(str(m.scheme or "unquantized") for m in modules if m.is_matrix)
    )
    heads = declared_size(checkpoint.model_config, "key_value_heads")
    for module in modules:
        # Headers give the length of a row only to a word, and ranks must divide the true one.
        if module.spec and module.spec.columns % COLUMN_MULTIPLE and not checkpoint.problems:
            module.spec = checkpoint.exact_spec(module)
        try:
            nbytes = _held_bytes(checkpoint, module, report.tp)
        except CheckpointError as error:
            checkpoint.record(module.name, [str(error)])
        else:
            held[module.name] = _share(module, nbytes, report.tp, heads)
    memory.other_bytes = sum(held.values()) - memory.our_experts_bytes
    checkpoint.problems += _split_problems(checkpoint, report)
    if not checkpoint.problems:
        with suppress(CheckpointError):  # a size that is no number, which transformers judges
            report.step_bytes = step_bytes(checkpoint, held, report.tp)


def _is_loaded(checkpoint: Checkpoint, name: str) -> bool:
    return checkpoint.towers.place_of(name).tower in (LANGUAGE, ENCODER)


def _experts_server(checkpoint: Checkpoint, layer: ExpertLayer, report: Report) -> str:
    if layer.schemes is None:
        return "nobody" if any(module.scheme for module in layer.modules) else "vllm"
    family, stacked = model_type(checkpoint.model_config), layer.modules[0].stacked
    refusal = support.experts_refusal(layer.prefix, layer.schemes, family, stacked)
    if refusal := refusal or support.untested_format(layer.prefix, layer.schemes):
        checkpoint.record(layer.prefix, [f"{layer.prefix} cannot be served: {refusal}."])
        return "nobody"
    if not layer.schemes.unsupported:
        return "asym_moe"
    if (warning := _HANDED_OVER.format(layer.schemes.unsupported)) not in report.warnings:
        report.warnings.append(warning)
    return "vllm"


def _packed_bytes(checkpoint: Checkpoint, layer: ExpertLayer, tp: int) -> int:
    """Exactly what the packed layout takes, less any bias."""
    assert layer.schemes is not None
    dtypes = {
        module.tensors[checkpoint.quant_config.format.scale].dtype for module in layer.modules
    }
    scale_dtype = torch.float16 if dtypes in ({"F16"}, {"BF16"}) else torch.float32
    shape = layer.schemes.shape(layer.hidden, layer.intermediate)
    ranks = min(tp, layer.intermediate)
    fullest = max(shape.layout(rank, ranks).nbytes(scale_dtype) for rank in range(ranks))
    *inputs, down = (any(s.reordered for s in row) for row in layer.schemes.by_role.values())
    orders = any(inputs) * len(inputs) * layer.hidden + down * layer.intermediate
    return layer.experts * (fullest + 4 * orders)


def _input_ranks(checkpoint: Checkpoint, module: Module, tp: int) -> int:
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
    site = DenseSite(kind, columns, min(_input_ranks(checkpoint, module, tp), columns))
    if support.unpack_reason(checkpoint, fused_with(checkpoint, module)[1], site):
        return 2 * rows * columns
    if reason := support.dense_refusal(scheme, columns // site.ranks):
        raise CheckpointError(f"No kernel serves {module.name}: {reason}.")
    is_widened = held_bits(scheme.bits) != scheme.bits
    is_plain = support.vllm_can_shard(scheme, columns, site.ranks, [rows]) and not is_widened
    if scheme.unsupported or is_plain:
        return module.nbytes
    window = support.dense_window(scheme, columns, site.ranks)
    held = site.ranks * (window.layout(rows).nbytes() + 4 * window.width * window.scattered)
    return held + sum(entry.nbytes for suffix, entry in module.tensors.items() if suffix == BIAS)


def _share(module: Module, nbytes: int, tp: int, key_value_heads: int | None) -> int:
    if split_of(module) == "none":
        return nbytes
    return nbytes // (min(tp, key_value_heads or tp) if module.leaf in ("k_proj", "v_proj") else tp)


def _split_problems(checkpoint: Checkpoint, report: Report) -> Iterator[str]:
    config, tp = checkpoint.model_config, report.tp
    sizes = {
        "the experts' intermediate size": {
            group.intermediate_size for group in report.expert_groups
        }
    }
    sizes["a dense MLP's intermediate size"] = {
        module.spec.columns
        for module in checkpoint.dense.values()
        if module.spec and module.leaf in MLP_OUTPUTS and _input_ranks(checkpoint, module, tp) > 1
    }
    sizes["the number of attention heads"] = {declared_size(config, "heads") or tp}
    if (heads := declared_size(config, "key_value_heads")) and tp % heads:  # else ranks share one
        sizes["the number of key-value heads"] = {heads}
    for what, counts in sizes.items():
        yield from (f"--tp {tp} does not divide {what}, {n}." for n in counts if n % tp)
