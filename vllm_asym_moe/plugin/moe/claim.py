"""Decide in which schemes a layer of experts is built."""

from typing import Any

from vllm_asym_moe.formats.base import REDOWNLOAD
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.formats.experts import ROLES, ExpertSchemes, configured_schemes
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.claims import ExpertsClaim
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.matching import Matcher
from vllm_asym_moe.plugin.source import Source


def claim_experts(
    layer: Any, prefix: str, source: Source, matcher: Matcher | None, config: QuantConfig
) -> ExpertsClaim:
    """`config`, in vLLM's names, decides where the files have no such layer."""
    moe, names = layer.moe_config, compat.projection_names(layer)
    count, stored = moe.num_logical_experts, matcher.experts(prefix) if matcher else None
    if stored is None:
        with reported():
            schemes = configured_schemes(config, prefix, names, count)
    elif (schemes := stored.schemes) is not None:
        roles = ROLES[-len(names) :]
        if len(schemes.distinct) == 1:  # Whether each expert is there shows as they are loaded.
            schemes = ExpertSchemes(dict.fromkeys(roles, (schemes.distinct[0],) * count))
        elif stored.experts != count or tuple(schemes.by_role) != roles:
            raise AsymMoEError(
                f"{stored.prefix} holds {stored.experts} experts of {len(schemes.by_role)} "
                f"projections, and the model's config gives {count} of {len(roles)}. {REDOWNLOAD}"
            )
    stacked = stored is not None and stored.modules[0].stacked
    if schemes and (
        refusal := support.experts_refusal(prefix, schemes, source.model_type, stacked)
    ):
        raise AsymMoEError(refusal)
    return ExpertsClaim(
        source,
        prefix,
        schemes,
        moe.hidden_dim_unpadded,
        moe.intermediate_size_per_partition_unpadded * moe.tp_size,
        names,
        moe.has_bias,
        interleaved=moe.activation.value == "swigluoai",
    )
