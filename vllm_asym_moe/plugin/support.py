"""Who serves a layer, as far as the checkpoint and the release tell. `check` asks the same.

Each function returns a reason, or None. Nothing here imports vLLM.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.core.weight import GROUP_MULTIPLE
from vllm_asym_moe.core.window import Window, plan_window
from vllm_asym_moe.formats.base import WeightScheme, WeightSpec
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


def dense_scheme(stored: WeightScheme, release: compat.Release) -> WeightScheme:
    """The `pack-quantized` scheme that a dense layer is built in."""
    if stored.unsupported:
        return stored
    scheme = replace(stored, format=PACK_QUANTIZED)
    vllm_lacks = not stored.symmetric and release < compat.DENSE_ODD_ZERO_POINTS
    if stored.bits not in (4, 8) and (vllm_lacks or stored.reordered):
        return scheme.widened
    return scheme


def dense_window(
    built: WeightScheme, columns: int, ranks: int, rows: Iterable[int]
) -> Window | None:
    """What each rank holds for our kernel, or None where vLLM can shard the layer by itself.

    `ranks` share the `columns`. `rows` are the whole weight's, and a rank's of each fused part.
    """
    share, bits = columns // ranks, built.bits
    cuts_group = built.group_size and (share % built.group_size or (built.reordered and ranks > 1))
    cuts_codes = ranks > 1 and share * bits % 32
    cuts_zero_points = not built.symmetric and any(count * bits % 32 for count in rows)
    if built.unsupported or not (cuts_group or cuts_codes or cuts_zero_points):
        return None
    return plan_window(built.grouping, columns, ranks, built.reordered)


def unpack_reason(window: Window | None) -> str | None:
    """Why a dense weight is served unquantized, though our kernel could take it."""
    if window and window.scattered and window.row_bytes >= 2 * window.share:
        return "activation reordering leaves each rank too few columns of each group"
    return None


def embedding_unpack_reason(spec: WeightSpec) -> str | None:
    scheme = spec.scheme
    if not scheme.symmetric or 32 % scheme.bits or scheme.reordered:
        return f"vLLM has no embedding in {scheme}"
    if spec.columns % (scheme.group_size or spec.columns):
        return "vLLM has no embedding with a ragged last group"
    return None


def fusion_refusal(modules: Sequence[Module]) -> str | None:
    """Weights that vLLM fuses into one layer must be alike, unless we can unpack them all."""
    schemes = {module.scheme for module in modules}
    if len(schemes) == 1 or not any(each and each.unsupported for each in schemes):
        return None
    stored = " and ".join(f"{each.name} is {each.scheme or 'unquantized'}" for each in modules)
    return f"{stored}, but vLLM fuses them into one layer. Quantize them alike"


def group_refusal(group_size: int | None) -> str | None:
    if group_size and group_size % GROUP_MULTIPLE:
        return (
            f"its group size, {group_size}, is not a multiple of {GROUP_MULTIPLE}. "
            "Quantize it with another"
        )
    return None


def dense_refusal(scheme: WeightScheme, share: int) -> str | None:
    """Why no kernel takes a dense weight with `share` inputs on each rank."""
    if reason := group_refusal(scheme.group_size):
        return reason
    if scheme.unsupported and share % (scheme.group_size or 1):
        return (
            f"the {share} inputs of each rank end inside a group of {scheme.group_size}, and our "
            f"kernel cannot step in, because {scheme.unsupported}. "
            "Use a smaller tensor-parallel size"
        )
    return None
