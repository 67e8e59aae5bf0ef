"""Which kernel the installed vLLM would give the experts without the plugin, asked of vLLM."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.modules import ExpertLayer
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.tools import MAX_TOKENS
from vllm_asym_moe.tools.check.report import Report, VllmKernel
from vllm_asym_moe.tools.layer_shape import Site, shape_of_experts
from vllm_asym_moe.tools.vllm_layers.importing import import_vllm, one_line


def add_vllm_kernels(checkpoint: Checkpoint, report: Report) -> None:
    """vLLM chooses by the card, so without one there is no answer."""
    groups = [group for group in report.expert_groups if group.served_by == "asym_moe"]
    if not (groups and report.machine.vllm and report.machine.gpus):
        return
    sites = [_site(checkpoint, checkpoint.expert_layers[g.layers[0]], report.tp) for g in groups]
    try:
        for group, kernel in zip(groups, _kernels(sites), strict=True):
            group.without_plugin = kernel
    except Exception as error:  # such as a vLLM that was built for another kind of GPU
        report.warnings.append(f"vLLM could not be asked for its own kernel: {one_line(error)}.")


def _kernels(sites: list[Site]) -> Iterator[VllmKernel]:
    import_vllm(None)
    from vllm_asym_moe.tools.vllm_layers import building, kernels

    with building.worker(MAX_TOKENS) as config:
        for site in sites:
            try:
                kernel = kernels.kernel_of(config, site)
            except Exception as refusal:  # vLLM refuses with many types
                yield VllmKernel(None, refusal=one_line(refusal))
            else:
                yield VllmKernel(kernel.__name__, is_hip=compat.is_hip(kernel))


def _site(checkpoint: Checkpoint, layer: ExpertLayer, tp: int) -> Site:
    assert layer.schemes is not None
    whole = shape_of_experts(checkpoint, layer).in_scheme(layer.schemes.distinct[0])  # as vLLM does
    shape = replace(whole, top_k=whole.top_k or 1, intermediate=whole.intermediate // tp)
    has_bias = shape.activation == "swigluoai"  # gpt-oss
    return Site(shape, torch.device("meta"), of_experts=True, has_bias=has_bias)
