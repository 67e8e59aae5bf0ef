"""Who serves a layer, as far as the checkpoint and the release tell. `check` asks the same.

Nothing here imports vLLM.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.headers import read_tensor
from vllm_asym_moe.checkpoint.model_config import model_type, ties_embeddings
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import DRAFT, ENCODER, Place
from vllm_asym_moe.core.reordering import column_order
from vllm_asym_moe.core.weight import GROUP_SIZES, is_group_size
from vllm_asym_moe.core.window import Window, plan_window
from vllm_asym_moe.formats.base import CheckpointError, WeightScheme
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.formats.experts import ExpertSchemes
from vllm_asym_moe.formats.scaled_bytes import UNDECLARED_FP8
from vllm_asym_moe.plugin import compat

PLUGIN_OFF = (
    "The checkpoint's own method, such as --quantization compressed-tensors, turns this plugin "
    "off, and lets vLLM try unchecked"
)
GPT_OSS = ("gpt_oss", "openai_privacy_filter")  # model types
# Their loaders take stacked or fused experts that are interleaved or transposed.
OWN_STACKING = (*GPT_OSS, "llama4_text")
# Their loaders know no experts that are stored one by one, under the usual names.
STACKS_ONLY = (*GPT_OSS, "step3_text", "step5", "zaya")
# Besides multimodal projectors: DeepSeek-V4's grouped output projection, and Alice AI's mixer.
_READ_DIRECTLY = ("wo_a", "res_proj")
_PRESHARDED_FP8 = "mimo_v2", "qkv_proj"
# The parts of fused layers, for models that declare none and for `check`, which builds no model.
FUSED = {
    "in_proj_qkvgfab": [["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj"]],
    "qkv_proj": [["q_proj", "k_proj", "v_proj"], ["wq", "wk", "wv"]],
    "gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]],
    "fused_qkv_a_proj": [["q_a_proj", "kv_a_proj_with_mqa"]],
    "fused_wqa_wkv": [["wq_a", "wkv"]],
    "in_proj_qkvz": [["in_proj_qkv", "in_proj_z"]],
    "in_proj_ba": [["in_proj_b", "in_proj_a"]],
}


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
    """Why vLLM's loader would misread these experts, whoever serves them."""
    if stacked and model_type in OWN_STACKING and not schemes.unsupported:
        return (
            f"vLLM's loader for {model_type} would transpose the stacked, packed tensors of "
            f"{prefix}. Save each expert by itself, as llm-compressor does"
        )
    return None


def untested_format(prefix: str, schemes: ExpertSchemes) -> str | None:
    """Why --quantization asym_moe does not leave these experts to vLLM."""
    if schemes.unsupported and not (len(schemes.distinct) == 1 and schemes.distinct[0].is_w8a8):
        return (
            f"our kernels do not serve {prefix}, because {schemes.unsupported}, and we have not "
            f"tested vLLM's on that. {PLUGIN_OFF}"
        )
    return None


def vllm_fault(
    schemes: ExpertSchemes, release: compat.Release, on_rocm: bool, generic: bool
) -> str | None:
    """What vLLM is known to get wrong of these experts. `generic`: on its Triton kernel."""
    scheme, *others = schemes.distinct
    if others:
        return "it gives every expert the first one's scheme"
    if scheme.reordered:
        return "it does not undo activation reordering"
    if scheme.unsupported or not generic:
        return None
    if scheme.bits not in (4, 8):
        return f"its Triton kernel takes no {scheme.bits}-bit weights"
    if not scheme.symmetric and scheme.bits != 4:
        return "it applies zero points only to int4 weights"
    if not scheme.symmetric and on_rocm and release < compat.EXPERT_ZERO_POINTS_ON_ROCM:
        return "it applies zero points on ROCm only from 0.29"
    return None


class DenseSite(NamedTuple):
    """Where in a model a dense weight is used."""

    kind: Literal["linear", "embedding", "head"]
    columns: int
    ranks: int = 1  # that share those


def unpack_reason(checkpoint: Checkpoint, modules: Sequence[Module], site: DenseSite) -> str | None:
    """Why the layer that is loaded from `modules`, of which some are quantized, is not.

    Raises CheckpointError where they can neither stay packed nor be unpacked.
    """
    first, schemes = modules[0], {module.scheme for module in modules}
    if len(schemes) > 1:
        if all(each.can_unpack for each in schemes if each):
            return "vLLM fuses them with weights in another scheme"
        stored = " and ".join(f"{each.name} is {each.scheme or 'unquantized'}" for each in modules)
        raise CheckpointError(f"{stored}, but vLLM fuses them into one layer. Quantize them alike.")
    scheme, place = first.scheme, checkpoint.towers.place_of(first.name)
    assert scheme is not None
    is_fp8 = scheme.is_float and scheme.bits == 8
    if is_fp8 and (model_type(checkpoint.model_config), first.leaf) == _PRESHARDED_FP8:
        raise CheckpointError(
            f"{first.name} is fused and in FP8, which MiMo stores cut up for several ranks, and "
            "vLLM reads only beside FP8 experts. Store q_proj, k_proj and v_proj apart."
        )
    if scheme == UNDECLARED_FP8:
        return scheme.unsupported
    if site.kind == "embedding" and scheme.can_unpack and _no_embedding(scheme, site.columns):
        return f"vLLM has no embedding in {scheme} for rows of {site.columns}"
    if scheme.unsupported:
        return None
    if place == Place(ENCODER, None) or first.leaf in _READ_DIRECTLY:
        return "vLLM's model reads the weight of such a layer directly"
    if site.kind != "linear" and place.tower == DRAFT:
        return "a draft model also loads the main model's into them"
    if site.kind != "linear" and ties_embeddings(checkpoint.model_config):
        return "the output head is tied to the embedding"
    if scheme.reordered and not _share_an_order(checkpoint, modules):
        return "vLLM fuses them with weights whose columns are in another order"
    return too_scattered(dense_window(scheme, site.columns, site.ranks))


def dense_window(scheme: WeightScheme, columns: int, ranks: int) -> Window:
    return plan_window(scheme.grouping, columns, ranks, scheme.reordered)


def too_scattered(window: Window) -> str | None:
    if window.scattered and window.row_bytes >= 2 * window.share:
        return "activation reordering leaves each rank too few columns of each group"
    return None


def vllm_can_shard(scheme: WeightScheme, columns: int, ranks: int, rows: Iterable[int]) -> bool:
    """Whether vLLM's own parameters hold a rank's share, which then cuts no group and no word.

    `ranks` share the `columns`. `rows` are the whole weight's, and a rank's of each fused part.
    """
    share, bits = columns // ranks, scheme.bits
    cuts_group = scheme.group_size and share % scheme.group_size
    cuts_codes = ranks > 1 and share * bits % 32
    cuts_zero_points = not scheme.symmetric and any(count * bits % 32 for count in rows)
    cannot_sort = scheme.reordered and (ranks > 1 or bits not in (4, 8))
    return not (cuts_group or cuts_codes or cuts_zero_points or cannot_sort or scheme.is_float)


def dense_refusal(scheme: WeightScheme, share: int) -> str | None:
    """Why no kernel takes a packed dense weight with `share` inputs on each rank."""
    if not (scheme.format and scheme.unsupported and scheme.group_size):
        return None
    if not is_group_size(scheme.group_size):
        return (
            f"its group size, {scheme.group_size}, is not {GROUP_SIZES}. Quantize it with another"
        )
    if share % scheme.group_size:
        return (
            f"the {share} inputs of each rank end inside a group of {scheme.group_size}, and our "
            f"kernel cannot step in, because {scheme.unsupported}. "
            "Use a smaller tensor-parallel size"
        )
    return None


def _no_embedding(scheme: WeightScheme, columns: int) -> bool:
    is_ragged = columns % (scheme.group_size or columns) > 0
    is_plain = scheme.symmetric and not (scheme.reordered or scheme.is_bytes or 32 % scheme.bits)
    return is_ragged or scheme.is_ours_alone or not is_plain


def _share_an_order(checkpoint: Checkpoint, modules: Sequence[Module]) -> bool:
    """The parts of a fused layer share its inputs, and as a rule their order too."""
    suffix = checkpoint.quant_config.format.group_index
    entries = [module.tensors[suffix] for module in modules if len(modules) > 1]
    orders = [column_order(read_tensor(checkpoint.location, entry)) for entry in entries]
    return all(order.equal(orders[0]) for order in orders)
