"""The sizes that a config.json gives a model's MoE layers, whatever its family calls them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_asym_moe.checkpoint.config import (
    CheckpointError,
    WeightFormat,
    parse_quantization,
)
from vllm_asym_moe.checkpoint.experts import expert_formats
from vllm_asym_moe.checkpoint.identify import compressed_tensors_section

# The first key that a config holds decides, so the more specific ones come first.
_KEYS = {
    "experts": ("n_routed_experts", "num_local_experts", "moe_num_experts", "num_experts"),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size"),
    "intermediate": (
        "moe_intermediate_size",
        "expert_intermediate_size",
        "expert_ffn_hidden_size",
        "intermediate_size",
    ),
    "model_hidden": ("hidden_size",),  # wider than "hidden" where the experts are latent
    "layers": ("num_hidden_layers", "num_layers"),
    "heads": ("num_attention_heads",),
    "key_value_heads": ("num_key_value_heads",),
}
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_ACTIVATION_SPELLINGS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}


@dataclass(frozen=True)
class MoeShape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool
    activation: str
    bits: int
    group_size: int | None  # None: one scale a row
    dtype: str  # "float16" or "bfloat16"


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's own section, which a multimodal config nests."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), Mapping):
            return text_config(config[key])
    return config


def declared_size(config: Mapping[str, Any], what: str) -> int | None:
    """A size by its name in `_KEYS`, or None if the config gives no single number for it."""
    section = text_config(config)
    key = next((key for key in _KEYS[what] if section.get(key) is not None), None)
    value = section[key] if key else None
    if isinstance(value, list):  # one for each layer, or for each modality
        value = value[0] if value and value.count(value[0]) == len(value) else None
    if value is not None and (type(value) is not int or value < 0):
        raise CheckpointError(f"{key} in config.json must be a whole number, not {value!r}")
    return value or None


def declared_dtype(config: Mapping[str, Any]) -> str:
    """The activations' dtype that vLLM takes by default."""
    sections = (text_config(config), config)
    names = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return "float16" if next(filter(None, names), None) == "float16" else "bfloat16"


def moe_shape(config: Mapping[str, Any]) -> MoeShape:
    """The commonest MoE layer of a quantized model. Raises CheckpointError if there is none."""
    sizes = []
    for what in ("experts", "top_k", "hidden", "intermediate"):
        if (size := declared_size(config, what)) is None:
            raise CheckpointError(
                f"config.json gives no single number for any of {', '.join(_KEYS[what])}. "
                "Is this a mixture-of-experts model?"
            )
        sizes.append(size)
    experts, top_k, hidden, intermediate = sizes
    activation = _activation(text_config(config))
    gated = activation != "relu2"
    stored = _commonest_format(config, gated)
    return MoeShape(
        experts=experts,
        top_k=top_k,
        hidden=hidden,
        intermediate=intermediate,
        gated=gated,
        activation=activation,
        bits=stored.bits,
        group_size=stored.group_size,
        dtype=declared_dtype(config),
    )


def _activation(section: Mapping[str, Any]) -> str:
    if section.get("model_type") == "gpt_oss":  # its config says "silu"
        return "swigluoai"
    name = str(next((section[key] for key in _ACTIVATION_KEYS if section.get(key)), "silu"))
    return _ACTIVATION_SPELLINGS.get(name, name)


def _commonest_format(config: Mapping[str, Any], gated: bool) -> WeightFormat:
    quantization = parse_quantization(compressed_tensors_section(config))
    if len(formats := set(quantization.targets.values())) == 1:
        return formats.pop()

    # A config does not say what its modules are called, so try what the known families call them.
    projections = ("gate_proj", "up_proj", "down_proj")[0 if gated else 1 :]
    found: list[WeightFormat] = []
    named: list[WeightFormat] = []
    for stem in ("model", "model.language_model", "language_model.model", "backbone"):
        for block in ("mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "moe.", ""):
            for layer in range(declared_size(config, "layers") or 1):
                prefix = f"{stem}.layers.{layer}.{block}experts"
                try:
                    experts = expert_formats(quantization, prefix, projections, 1)
                except CheckpointError:
                    continue
                if experts:
                    by_name = quantization.targets_by_name(f"{prefix}.0.down_proj")
                    (named if by_name else found).append(experts.down[0])
    if not named and not found:
        raise CheckpointError("no group of the quantization_config targets the experts")
    return Counter(named or found).most_common(1)[0][0]
