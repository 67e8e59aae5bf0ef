"""What a model's config says of its sizes, whatever its family calls them."""

from collections.abc import Mapping
from typing import Any

from vllm_asym_moe.formats.base import CheckpointError

# The first key that a config holds decides, so the more specific ones come first.
KEYS = {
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
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size", "dim"),
    "intermediate": (
        "moe_intermediate_size",
        "expert_intermediate_size",
        "expert_ffn_hidden_size",
        "expert_hidden_dim",
        "intermediate_size",
        "hidden_dim",
    ),
    "layers": ("num_hidden_layers", "num_layers", "n_layers"),
    "heads": ("num_attention_heads", "n_heads"),
    "key_value_heads": ("num_key_value_heads", "n_kv_heads"),
    "vocabulary": ("vocab_size",),
    "mamba_groups": ("mamba_n_groups", "n_groups"),
    "mamba_state": ("mamba_d_state", "ssm_state_size"),
}
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_ACTIVATION_SPELLINGS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's own section, which a multimodal config nests."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), Mapping):
            return text_config(config[key])
    return config


def model_type(config: Mapping[str, Any]) -> str:
    return str(text_config(config).get("model_type"))


def declared_sizes(config: Mapping[str, Any], what: str) -> set[int]:
    """A size by its name in `KEYS`. Some configs give one for each layer or modality."""
    section = text_config(config)
    key = next((key for key in KEYS[what] if section.get(key) is not None), None)
    value = section[key] if key else []
    values = value if isinstance(value, list) else [value]
    if any(type(each) is not int or each < 0 for each in values):
        raise CheckpointError(f"{key} in config.json must be a whole number, not {value!r}")
    return set(values) - {0}


def declared_size(config: Mapping[str, Any], what: str) -> int | None:
    """None if the config gives no single number."""
    sizes = declared_sizes(config, what)
    return sizes.pop() if len(sizes) == 1 else None


def ties_embeddings(config: Mapping[str, Any]) -> bool:
    sections = (config, text_config(config))
    return any(each.get("tie_word_embeddings") or each.get("tied_embeddings") for each in sections)


def declared_dtype(config: Mapping[str, Any]) -> str:
    """The activations' dtype that vLLM takes by default."""
    sections = (text_config(config), config)
    names = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return "float16" if next(filter(None, names), None) == "float16" else "bfloat16"


def declared_activation(config: Mapping[str, Any]) -> str:
    if model_type(config) == "gpt_oss":  # its config says "silu"
        return "swigluoai"
    section = text_config(config)
    name = str(next((section[key] for key in _ACTIVATION_KEYS if section.get(key)), "silu"))
    return _ACTIVATION_SPELLINGS.get(name, name)
