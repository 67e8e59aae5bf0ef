"""Who serves a layer, as far as the checkpoint and the release tell. `check` asks the same.

Each function returns a reason, or None. Nothing here imports vLLM.
"""

from collections.abc import Sequence
from dataclasses import replace

from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.core.layout import PANEL_ROWS, plan_matrix
from vllm_asym_moe.core.reordering import spread_width
from vllm_asym_moe.core.weight import GROUP_MULTIPLE
from vllm_asym_moe.formats.base import Shape, WeightScheme, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import PACK_QUANTIZED
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.formats.experts import ExpertSchemes
from vllm_asym_moe.plugin import compat

PLUGIN_OFF = (
    "The checkpoint's own method, such as --quantization compressed-tensors, turns this plugin "
    "off, and lets vLLM try unchecked"
)
# Their loaders take stacked or fused experts that are interleaved or transposed.
OWN_STACKING = ("gpt_oss", "llama4_text")


def config_refusal(config: QuantConfig, release: compat.Release) -> str | None:
    left = (each.unsupported for each in config.schemes if each.reordered and each.unsupported)
    if release >= compat.NO_REORDERING and (reason := next(left, None)):
        return (
            f"our kernels do not serve some weights, because {reason}, and vLLM dropped "
            "actorder: group in 0.30. Quantize with actorder: weight"
        )
    return None


def experts_refusal(
    prefix: str, schemes: ExpertSchemes, model_type: str, stacked: bool = False
) -> str | None:
    """Why nobody serves these experts, whatever the server's options are."""
    if model_type == "gpt_oss" and not all(each.symmetric for each in schemes.distinct):
        return "vLLM's loader for gpt-oss skips zero points. Quantize it with symmetric: true"
    if stacked and model_type in OWN_STACKING and not schemes.unsupported:
        return (
            f"vLLM's loader for {model_type} would transpose the stacked, packed tensors of "
            f"{prefix}. Save each expert by itself, as llm-compressor does"
        )
    if schemes.unsupported and not (len(schemes.distinct) == 1 and schemes.distinct[0].is_w8a8):
        return (
            f"our kernels do not serve {prefix}, because {schemes.unsupported}, and we have not "
            f"tested vLLM's on that. {PLUGIN_OFF}"
        )
    return None


def handover_fault(schemes: ExpertSchemes, release: compat.Release, on_rocm: bool) -> str | None:
    """Why vLLM cannot take over experts that an option keeps from our kernels."""
    scheme, *others = schemes.distinct
    if others:
        return "it gives every expert the first one's scheme"
    if scheme.reordered:
        return "its Triton kernel does not undo activation reordering"
    if scheme.bits not in (4, 8):
        return f"its Triton kernel takes no {scheme.bits}-bit weights"
    if not scheme.symmetric and scheme.bits != 4:
        return "it applies zero points only to int4 weights"
    if not scheme.symmetric and on_rocm and release < compat.EXPERT_ZERO_POINTS_ON_ROCM:
        return "it applies zero points on ROCm only from 0.29"
    return None


def dense_scheme(stored: WeightScheme, ranks: int, release: compat.Release) -> WeightScheme:
    """The `pack-quantized` scheme that a dense layer is built in. `ranks` share its inputs."""
    if stored.unsupported:
        return stored
    scheme = replace(stored, format=PACK_QUANTIZED)
    vllm_lacks = not stored.symmetric and release < compat.DENSE_ODD_ZERO_POINTS
    if stored.bits not in (4, 8) and (vllm_lacks or stored.reordered):
        scheme = scheme.widened
    return replace(scheme, group_size=GROUP_MULTIPLE) if stored.reordered and ranks > 1 else scheme


def built_columns(stored: WeightScheme, columns: int, ranks: int) -> int:
    """Of all `ranks` together. Where they share reordered columns, each has padding."""
    if stored.reordered and stored.group_size and ranks > 1:
        return ranks * spread_width(columns, stored.group_size, ranks)
    return columns


def unpack_reason(
    spec: WeightSpec, codes: Shape, ranks: int, release: compat.Release
) -> str | None:
    """Why a dense weight is served unquantized, given the shape of its codes."""
    stored, built = spec.scheme, dense_scheme(spec.scheme, ranks, release)
    if spec.columns % (stored.group_size or spec.columns):
        return "their last group is ragged"
    if spec.format == PACK_QUANTIZED and codes[1] != ceil_div(spec.columns * stored.bits, 32):
        return "their codes are padded to whole words"
    if (columns := built_columns(stored, spec.columns, ranks)) > spec.columns:
        row_bytes = plan_matrix(PANEL_ROWS, columns, [built.grouping]).used_bytes / PANEL_ROWS
        if row_bytes >= 2 * spec.columns:
            return "activation reordering leaves each rank too few columns of each group"
    return cuts_zero_points(built, spec.rows)


def cuts_zero_points(scheme: WeightScheme, *rows: int) -> str | None:
    """vLLM shards and fuses zero points by whole words."""
    if not scheme.symmetric and any(count * scheme.bits % 32 for count in rows):
        return "their rows end inside a word of zero points"
    return None


def embedding_unpack_reason(scheme: WeightScheme) -> str | None:
    has_one = scheme.symmetric and 32 % scheme.bits == 0 and not scheme.reordered
    return None if has_one else f"vLLM has no embedding in {scheme}"


def fusion_refusal(modules: Sequence[Module]) -> str | None:
    """Weights that vLLM fuses into one layer must be alike, unless we can unpack them all."""
    schemes = {module.scheme for module in modules}
    if len(schemes) == 1 or not any(each and each.unsupported for each in schemes):
        return None
    stored = " and ".join(f"{each.name} is {each.scheme or 'unquantized'}" for each in modules)
    return f"{stored}, but vLLM fuses them into one layer. Quantize them alike"


def dense_refusal(group_size: int | None, columns: int) -> str | None:
    """Why no kernel takes a dense weight with `columns` inputs on each rank."""
    if group_size and group_size % GROUP_MULTIPLE:
        return (
            f"its group size, {group_size}, is not a multiple of {GROUP_MULTIPLE}. "
            "Quantize it with another"
        )
    if group_size and columns % group_size:
        return (
            f"the {columns} inputs of each rank end inside a group of {group_size}. "
            "Use a smaller tensor-parallel size"
        )
    return None
