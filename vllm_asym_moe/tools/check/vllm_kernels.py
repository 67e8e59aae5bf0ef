"""Which kernels the installed vLLM would give the layers without the plugin, asked of vLLM."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_dtype
from vllm_asym_moe.checkpoint.modules import ExpertLayer
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools import MAX_TOKENS
from vllm_asym_moe.tools.check.report import Report, VllmKernel
from vllm_asym_moe.tools.check.weights import input_ranks, is_loaded
from vllm_asym_moe.tools.layer_shape import LayerShape, Site, has_fp8_by_row, shape_of_experts
from vllm_asym_moe.tools.vllm_layers.importing import import_vllm, one_line

_META = torch.device("meta")


def sites_of(checkpoint: Checkpoint, report: Report) -> list[Site]:
    """One for each of the report's groups of our experts, and then for each dense float."""
    groups = (group for group in report.expert_groups if group.served_by == "asym_moe")
    sites = [_experts(checkpoint, checkpoint.expert_layers[g.layers[0]], report.tp) for g in groups]
    return sites + [_dense(checkpoint, name, report.tp) for name in report.dense_without_plugin]


def add_vllm_kernels(sites: Sequence[Site], report: Report, with_aiter: bool) -> list[VllmKernel]:
    """For `sites_of`. vLLM chooses by the card, so without one there is no answer."""
    if not (sites and report.machine.vllm and report.machine.gpus):
        return []
    try:
        kernels = list(_kernels(sites, with_aiter))
    except Exception as error:  # such as a vLLM that was built for another kind of GPU
        report.warnings.append(f"vLLM could not be asked for its own kernel: {one_line(error)}.")
        return []
    groups = [group for group in report.expert_groups if group.served_by == "asym_moe"]
    for group, kernel in zip(groups, kernels, strict=False):
        group.without_plugin = kernel
    report.dense_without_plugin.update(
        zip(list(report.dense_without_plugin), kernels[len(groups) :], strict=True)
    )
    return kernels


def _kernels(sites: Sequence[Site], with_aiter: bool) -> Iterator[VllmKernel]:
    import_vllm(None)
    from vllm_asym_moe.tools.vllm_layers import building, kernels

    aiter = building.aiter_on() if with_aiter else nullcontext()
    with aiter, building.worker(MAX_TOKENS) as config:
        for site in sites:
            if site.splits_a_group:  # which building one rank's layer need not show
                yield VllmKernel(None, refusal="a rank's inputs end inside a group")
                continue
            try:
                kernel = kernels.kernel_of(config, site)
            except Exception as refusal:  # vLLM refuses with many types
                if isinstance(refusal, AttributeError) and site.shape.scheme.is_float:
                    raise  # it lacks something outside a server, which must not earn the flag
                yield VllmKernel(None, refusal=one_line(refusal))
            else:
                name = kernel.__name__
                yield VllmKernel(name, compat.is_hip(kernel), is_emulation="Emulation" in name)


def _experts(checkpoint: Checkpoint, layer: ExpertLayer, tp: int) -> Site:
    assert layer.schemes is not None
    first = layer.schemes.distinct[0]  # which vLLM takes for all
    whole = shape_of_experts(checkpoint, layer)
    whole = whole.in_scheme(first, checkpoint.quant_config.narrow_inputs)
    shape = replace(whole, top_k=whole.top_k or 1, intermediate=whole.intermediate // tp)
    has_bias = shape.activation == "swigluoai"  # gpt-oss
    return Site(shape, _META, of_experts=True, has_bias=has_bias)


def _dense(checkpoint: Checkpoint, scheme: str, tp: int) -> Site:
    """The largest layer in that scheme, unless ranks split another's groups."""
    config, dtype = checkpoint.quant_config, getattr(torch, declared_dtype(checkpoint.model_config))
    sizes = {
        (spec.rows, spec.columns // input_ranks(checkpoint, module, tp) or 1): spec.scheme
        for name, module in checkpoint.dense.items()
        if (spec := module.spec) and str(spec.scheme) == scheme and is_loaded(checkpoint, name)
    }
    like = LayerShape(1, 1, 1, 1, dtype=dtype, method=config.method)
    like = replace(like, fp8_by_row=has_fp8_by_row(checkpoint.dense.values()))
    shapes = (
        replace(like, hidden=columns, intermediate=rows).in_scheme(each, config.narrow_inputs)
        for (rows, columns), each in sizes.items()
    )
    sites = (Site(shape, _META, of_experts=False) for shape in shapes)
    return max(sites, key=lambda s: (s.splits_a_group, s.shape.hidden * s.shape.intermediate))
