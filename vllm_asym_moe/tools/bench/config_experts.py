"""The shape of a model's commonest MoE layer, from its config alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from vllm_asym_moe.checkpoint.model_config import (
    KEYS,
    declared_activation,
    declared_dtype,
    declared_size,
)
from vllm_asym_moe.formats.base import CheckpointError, WeightScheme
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.formats.detect import find_section, parse_section
from vllm_asym_moe.formats.experts import SPELLINGS, configured_schemes
from vllm_asym_moe.tools.layer_shape import LayerShape

# A config does not say what its modules are called, so we try what the known families call them.
STEMS = ("model", "model.language_model", "language_model.model", "backbone")
BLOCKS = ("mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "moe.", "")


def layer_shape(config: Mapping[str, Any]) -> LayerShape:
    """Raises CheckpointError if the model has no quantized MoE layer."""
    sizes = []
    for what in ("experts", "top_k", "hidden", "intermediate"):
        if (size := declared_size(config, what)) is None:
            raise CheckpointError(
                f"config.json gives no single number for any of {', '.join(KEYS[what])}. "
                "Is this a mixture-of-experts model?"
            )
        sizes.append(size)
    experts, top_k, hidden, intermediate = sizes
    activation = declared_activation(config)
    gated = activation != "relu2"
    quantization, dtype = (
        parse_section(find_section(config)),
        getattr(torch, declared_dtype(config)),
    )
    shape = LayerShape(experts, top_k, hidden, intermediate, gated, activation, dtype=dtype)
    scheme = _commonest_scheme(config, quantization, gated)
    return replace(shape, method=quantization.method).in_scheme(scheme, quantization.narrow_inputs)


def _commonest_scheme(
    model_config: Mapping[str, Any], config: QuantConfig, gated: bool
) -> WeightScheme:
    if len(config.schemes) == 1:
        return config.schemes[0]

    layers = range(min(declared_size(model_config, "layers") or 1, 256))
    found = Counter(_scheme_in(config, layer, gated) for layer in layers)
    if not (scheme := next((each for each, _ in found.most_common() if each), None)):
        raise CheckpointError("no group of the quantization_config targets the experts")
    return scheme


def _scheme_in(config: QuantConfig, layer: int, gated: bool) -> WeightScheme | None:
    """A name that the config targets outranks one that only its class does."""
    by_class = None
    for stem, block in product(STEMS, BLOCKS):
        prefix = f"{stem}.layers.{layer}.{block}experts"
        try:
            experts = configured_schemes(config, prefix, SPELLINGS[0][not gated :], 1)
        except CheckpointError:
            continue
        if experts and config.targets.match(f"{prefix}.0.down_proj"):
            return experts.by_role["down"][0]
        by_class = by_class or (experts.by_role["down"][0] if experts else None)
    return by_class
