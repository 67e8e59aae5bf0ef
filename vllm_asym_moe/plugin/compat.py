"""Every difference between the vLLM releases that we serve on."""

import re
from typing import Any

import vllm

from vllm_asym_moe.checkpoint.stock import NEWEST_VLLM, OLDEST_VLLM, Release, parse_release
from vllm_asym_moe.core.log import logger

Renames = dict[re.Pattern[str], str | None]


def release() -> Release:
    return parse_release(vllm.__version__)


def warn_if_untested() -> None:
    if not OLDEST_VLLM <= release() <= NEWEST_VLLM:
        logger.warning(
            "asym_moe is tested on vLLM %d.%d to %d.%d, and this is %s",
            *OLDEST_VLLM,
            *NEWEST_VLLM,
            vllm.__version__,
        )


def projection_names(layer: Any) -> tuple[str, ...]:
    """(gate, up, down), or (up, down). Ungated experts name `up` first, then "" or None."""
    names = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    return names if layer.moe_config.is_act_and_mul else (names[0], names[2])


def keep_stacks_upright(layer: Any) -> None:
    """Qwen3-VL's unquantized stacks are stored transposed, but packed weights never are."""
    if getattr(layer, "is_fused_checkpoint_transposed", False):
        layer.is_fused_checkpoint_transposed = False


def expert_map(layer: Any) -> Any:
    """On 0.27 with AITER on, `layer.expert_map` is a 0/1 mask instead."""
    return layer._expert_map


def misreads_zero_points(kernel: Any) -> bool:
    """Before 0.29, this dense kernel tells by their shape whether to transpose the zero points."""
    if release() >= (0, 29) or type(kernel).__name__ != "TritonW4A16LinearKernel":
        return False
    columns, rows = kernel.config.partition_weight_shape
    groups = columns // kernel.config.group_size if kernel.config.group_size > 0 else 1
    return kernel.config.zero_points and groups == rows // 8


def tensor_renames(model_type: str, wants_w1: bool) -> Renames:
    """Rewrites of published tensor names into those that this release's loaders know."""
    stacked = r"(\bexperts\.(?:gate_up_proj|up_proj|down_proj|w13|w2))"
    # The shape of a stack has three entries, which vLLM would split as if they were experts.
    renames: Renames = {re.compile(stacked + r"(?:\.weight)?_shape$"): None}
    if not _maps_stacked_modules():
        renames[re.compile(stacked + r"\.weight_(packed|scale|zero_point)$")] = r"\1_\2"

    pairs = [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")]
    if model_type == "granitemoe":
        from vllm.model_executor.models.granitemoe import GraniteMoeModel

        # Granite's first loader has names of its own, whatever its MoE layer says.
        wants_w1 = not hasattr(GraniteMoeModel, "hf_to_vllm_mapper")
        if wants_w1:
            renames[re.compile(r"\.router\.weight$")] = ".router.layer.weight"
        else:
            pairs = [(new, old) for old, new in pairs]
    elif not wants_w1:
        pairs = []
    return renames | {
        re.compile(rf"(\bexperts\.\d+)\.{old}\."): rf"\1.{new}." for old, new in pairs
    }


def _maps_stacked_modules() -> bool:
    """Whether the MoE layer loads `experts.gate_up_proj.weight_packed` under that name."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    return ".w13_weight." in RoutedExperts.load_weights.__code__.co_consts
