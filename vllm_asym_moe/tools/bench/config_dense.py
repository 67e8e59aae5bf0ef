"""The sizes and schemes of a model's attention and shared expert, from its config alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from vllm_asym_moe.checkpoint.model_config import declared_size, model_type, text_config
from vllm_asym_moe.formats.base import CheckpointError, WeightScheme
from vllm_asym_moe.formats.config import LINEAR, QuantConfig
from vllm_asym_moe.formats.detect import find_section, parse_section
from vllm_asym_moe.tools.bench.config_experts import BLOCKS, STEMS, layer_shape
from vllm_asym_moe.tools.bench.dense_cases import DENSE_NAMES, HEAD, DenseSizes, Model

_SHARED_SIZE_KEYS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
)
_ATTENTION = ("self_attn", "attn", "attention", "mixer")
_SHARED = [block + name for block in BLOCKS for name in ("shared_expert", "shared_experts")]
_GATED_ATTENTION = ("qwen3_next", "qwen3_5_moe_text")


def configured_model(config: Mapping[str, Any]) -> Model:
    """Raises CheckpointError if the model has no quantized MoE layer."""
    experts, quantization = layer_shape(config), parse_section(find_section(config))
    attention, moe = _layers(config)
    places = [
        (attention, product(_ATTENTION, ("q_proj", "qkv_proj"))),
        (attention, product(_ATTENTION, ("o_proj",))),
        (moe, [*product(_SHARED, ("up_proj", "gate_up_proj")), ("shared_mlp", "input_linear")]),
        (moe, [*product(_SHARED, ("down_proj",)), ("shared_mlp", "output_linear")]),
    ]
    schemes = {
        role: _commonest_scheme(quantization, layers, [".".join(name) for name in names])
        for role, (layers, names) in zip(DENSE_NAMES, places, strict=True)
    }
    sizes = _sizes(config, experts.intermediate)
    layers = sizes.plain_layers(experts.gated) if sizes else []
    # Few checkpoints quantize the head, and then they name it.
    plain = [
        each
        for each in layers
        if not (quantization.targets.match(HEAD) if each.is_head else schemes[each.name])
    ]
    return Model(experts, sizes, schemes, plain, config, quantization.narrow_inputs)


def _sizes(config: Mapping[str, Any], intermediate: int) -> DenseSizes | None:
    section = text_config(config)

    def number(*keys: str) -> int:
        key = next((key for key in keys if section.get(key)), None)
        if key and (type(section[key]) is not int or section[key] < 0):
            raise CheckpointError(
                f"{key} in config.json must be a whole number, not {section[key]!r}"
            )
        return section[key] if key else 0

    hidden, heads = number("hidden_size", "dim"), declared_size(config, "heads")
    if not hidden or not heads:
        return None
    latent = bool(section.get("kv_lora_rank"))
    shared_count = section.get("n_shared_experts") or section.get("num_shared_experts")
    return DenseSizes(
        hidden,
        heads,
        declared_size(config, "key_value_heads") or heads,
        number("v_head_dim" if latent else "head_dim") or hidden // heads,
        number(*_SHARED_SIZE_KEYS)
        or intermediate * (shared_count if type(shared_count) is int else 0),
        bool(section.get("attn_output_gate", model_type(config) in _GATED_ATTENTION)),
        latent,
        declared_size(config, "vocabulary") or 0,
    )


def _layers(config: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The layers that have attention, and those that have experts. Hybrid models have fewer."""
    section = text_config(config)
    keys = ("layer_types", "layers_block_type", "hybrid_override_pattern")
    kinds: Sequence[Any] = next(
        (section[key] for key in keys if isinstance(section.get(key), list | str)), []
    )
    every = list(range(min(declared_size(config, "layers") or len(kinds) or 1, 256)))

    def of_kind(*names: str) -> list[int]:
        return [layer for layer, kind in zip(every, kinds, strict=False) if kind in names]

    interval = section.get("full_attention_interval")
    periodic = every[interval - 1 :: interval] if type(interval) is int and interval > 0 else []
    attention = of_kind(
        "*", "attention", "full_attention", "sliding_attention", "chunked_attention"
    )
    return attention or periodic or every, of_kind("E", "moe") or every


def _commonest_scheme(
    config: QuantConfig, layers: Sequence[int], endings: Sequence[str]
) -> WeightScheme | None:
    def scheme_in(layer: int) -> WeightScheme | None:
        names = [f"{stem}.layers.{layer}.{ending}" for ending in endings for stem in STEMS]
        if any(config.ignore.match(name, LINEAR) for name in names):
            return None
        return next(config.ranked(names, LINEAR), None)

    return Counter(map(scheme_in, layers)).most_common(1)[0][0]
