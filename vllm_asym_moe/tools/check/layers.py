"""Who would serve each layer of a checkpoint."""

from collections import Counter

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import model_type
from vllm_asym_moe.checkpoint.modules import ExpertLayer
from vllm_asym_moe.core.layout import COLUMN_MULTIPLE
from vllm_asym_moe.plugin import support
from vllm_asym_moe.tools.check.report import ExpertGroup, Report
from vllm_asym_moe.tools.check.weights import is_loaded

_HANDED_OVER = (
    "The plugin leaves experts to vLLM, because {}. "
    "The load stops unless vLLM gives them its Triton kernel."
)


def add_layers(checkpoint: Checkpoint, report: Report) -> None:
    groups: dict[object, ExpertGroup] = {}
    for prefix, layer in checkpoint.expert_layers.items():
        served_by = _experts_server(checkpoint, layer, report)
        if not is_loaded(checkpoint, prefix):
            continue
        schemes = [str(each) for each in layer.schemes.distinct] if layer.schemes else []
        sizes = layer.experts, layer.hidden, layer.intermediate, layer.gated
        group = groups.setdefault(
            (*sizes, *schemes, served_by), ExpertGroup(*sizes, schemes, served_by)
        )
        group.layers.append(prefix)
    report.expert_groups = list(groups.values())

    modules = [module for name, module in checkpoint.dense.items() if is_loaded(checkpoint, name)]
    report.dense_layers = dict(
        Counter(str(m.scheme or "unquantized") for m in modules if m.is_matrix)
    )
    report.dense_without_plugin = dict.fromkeys(
        str(m.scheme) for m in modules if m.scheme and m.scheme.is_ours_alone
    )
    for module in modules:
        # Headers give the length of a row only to a word, and ranks must divide the true one.
        if module.spec and module.spec.columns % COLUMN_MULTIPLE and not checkpoint.problems:
            module.spec = checkpoint.exact_spec(module)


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
