"""Who would serve each layer of a checkpoint, and the bytes that it takes on the fullest rank."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size, model_type, ties_embeddings
from vllm_asym_moe.checkpoint.modules import ExpertLayer, Module
from vllm_asym_moe.checkpoint.names import ENCODER, LANGUAGE, is_host_table
from vllm_asym_moe.core.layout import COLUMN_MULTIPLE
from vllm_asym_moe.core.window import Window
from vllm_asym_moe.formats.base import BIAS, WeightSpec
from vllm_asym_moe.plugin import support
from vllm_asym_moe.tools.check.report import ExpertGroup, Memory, Report

_MLP_OUTPUTS = ("down_proj", "w2")
_SPLIT_BY_COLUMN = ("o_proj", "out_proj", "wo", *_MLP_OUTPUTS)
_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
# The low-rank projections of latent attention, which every rank holds whole, as it does routers.
_REPLICATED = re.compile(r"shared_expert_gate|q_a_proj|kv_a_proj\w*")
_HANDED_OVER = (
    "The plugin leaves experts to vLLM, because {}. "
    "The load stops unless vLLM gives them its Triton kernel."
)


def add_layers(checkpoint: Checkpoint, report: Report) -> None:
    report.memory_per_rank = memory = Memory()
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
            memory.our_experts_bytes += _packed_bytes(checkpoint, layer, report.tp)
        else:
            memory.other_bytes += sum(module.nbytes for module in layer.modules) // report.tp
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
        unpacked = _is_unpacked(checkpoint, module, report)
        nbytes = _held_bytes(checkpoint, module, unpacked, report)
        memory.other_bytes += _share(module, nbytes, report.tp, heads)
        checkpoint.record(
            module.name, list(_dense_problems(checkpoint, module, unpacked, report.tp))
        )
    checkpoint.problems += _split_problems(checkpoint, report)


def _is_loaded(checkpoint: Checkpoint, name: str) -> bool:
    return checkpoint.towers.place_of(name).tower in (LANGUAGE, ENCODER)


def _experts_server(checkpoint: Checkpoint, layer: ExpertLayer, report: Report) -> str:
    if layer.schemes is None:
        return "nobody" if any(module.scheme for module in layer.modules) else "vllm"
    family, stacked = model_type(checkpoint.model_config), layer.modules[0].stacked
    if refusal := support.experts_refusal(layer.prefix, layer.schemes, family, stacked):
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


def _is_unpacked(checkpoint: Checkpoint, module: Module, report: Report) -> bool:
    """As far as it shows without vLLM's model, which may build other layers unquantized too."""
    spec = module.spec
    if spec is None or spec.scheme.unsupported or checkpoint.problems:
        return False
    if module.is_embedding:
        return bool(
            support.embedding_unpack_reason(spec) or ties_embeddings(checkpoint.model_config)
        )
    return support.unpack_reason(_window(checkpoint, module, report)) is not None


def _window(checkpoint: Checkpoint, module: Module, report: Report) -> Window | None:
    assert module.spec is not None
    built = support.dense_scheme(module.spec.scheme, report.machine.release)
    ranks = min(_input_ranks(checkpoint, module, report.tp), module.spec.columns)
    return support.dense_window(built, module.spec.columns, ranks, [module.spec.rows])


def _input_ranks(checkpoint: Checkpoint, module: Module, tp: int) -> int:
    in_language_model = checkpoint.towers.place_of(module.name).tower == LANGUAGE
    return tp if module.leaf in _SPLIT_BY_COLUMN and in_language_model else 1


def _held_bytes(checkpoint: Checkpoint, module: Module, unpacked: bool, report: Report) -> int:
    """An estimate for all ranks together, in the checkpoint's own dtype."""
    if is_host_table(module.name):
        return 0
    if (spec := module.spec) is None or spec.scheme.unsupported:
        return module.nbytes
    if unpacked:
        return 2 * spec.rows * spec.columns
    if window := _window(checkpoint, module, report):
        ranks = _input_ranks(checkpoint, module, report.tp)
        held = ranks * (window.layout(spec.rows).nbytes() + 4 * window.width * window.scattered)
    else:
        built = support.dense_scheme(spec.scheme, report.machine.release)
        held = _nbytes(replace(spec, scheme=built))
    return held + sum(entry.nbytes for suffix, entry in module.tensors.items() if suffix == BIAS)


def _nbytes(spec: WeightSpec) -> int:
    bits = spec.scheme.bits
    per_group = 16 + (0 if spec.scheme.symmetric else bits)
    return spec.rows * (spec.columns * bits + spec.groups * per_group) // 8


def _share(module: Module, nbytes: int, tp: int, key_value_heads: int | None) -> int:
    if not module.is_matrix or module.is_router or _REPLICATED.fullmatch(module.leaf):
        return nbytes
    return nbytes // (min(tp, key_value_heads or tp) if module.leaf in ("k_proj", "v_proj") else tp)


def _dense_problems(
    checkpoint: Checkpoint, module: Module, unpacked: bool, tp: int
) -> Iterator[str]:
    if module.spec and not (unpacked or checkpoint.problems):
        share = module.spec.columns // _input_ranks(checkpoint, module, tp)
        if reason := support.dense_refusal(module.spec.scheme, share):
            yield f"No kernel serves {module.name}: {reason}."
    first = checkpoint.dense.get(f"{module.name.rpartition('.')[0]}.{_FUSED_WITH.get(module.leaf)}")
    if first and (refusal := support.fusion_refusal([first, module])):
        yield f"{refusal}."


def _split_problems(checkpoint: Checkpoint, report: Report) -> Iterator[str]:
    config, tp = checkpoint.model_config, report.tp
    sizes = {"expert channels": {group.intermediate_size for group in report.expert_groups}}
    sizes["channels of a dense MLP"] = {
        module.spec.columns
        for module in checkpoint.dense.values()
        if module.spec and module.leaf in _MLP_OUTPUTS and _input_ranks(checkpoint, module, tp) > 1
    }
    sizes["attention heads"] = {declared_size(config, "heads") or tp}
    if (heads := declared_size(config, "key_value_heads")) and tp % heads:  # else ranks share one
        sizes["key-value heads"] = {heads}
    for what, counts in sizes.items():
        yield from (f"--tp {tp} does not divide the model's {n} {what}." for n in counts if n % tp)
