"""A model's dense layers, as one tensor-parallel rank holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_asym_moe.checkpoint.names import within_layer
from vllm_asym_moe.core.window import Window
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.plugin import support
from vllm_asym_moe.tools.bench.cases import DEFAULT_FORMAT, PRESETS, in_format
from vllm_asym_moe.tools.dense_layers import DenseWeight, PlainLayer
from vllm_asym_moe.tools.layer_shape import LayerShape

DENSE_NAMES = ("qkv", "o", "shared gate_up", "shared down")
QKV, ATTENTION_OUTPUT, SHARED_GATE_UP, SHARED_DOWN = DENSE_NAMES
HEAD = "lm_head"
_ROW_PARALLEL = (ATTENTION_OUTPUT, SHARED_DOWN)  # ranks share their columns


@dataclass(frozen=True)
class DenseSizes:
    """What a preset or a config says."""

    hidden: int
    heads: int
    key_value_heads: int
    head_dim: int
    shared: int = 0  # the shared expert's intermediate size
    output_gate: bool = False  # which doubles the rows of q
    latent: bool = False  # latent attention has no qkv; `head_dim` is then that of its values
    vocabulary: int = 0  # 0 where the head is tied to the embedding, or unknown

    def weights(self, gated: bool) -> dict[str, DenseWeight]:
        heads = self.heads, self.key_value_heads, self.key_value_heads
        q, k, v = (count * self.head_dim for count in heads)
        weights = {}
        if not self.latent:
            weights[QKV] = DenseWeight((q * (1 + self.output_gate), k, v), self.hidden, heads)
        weights[ATTENTION_OUTPUT] = DenseWeight((self.hidden,), q, heads[:1])
        if self.shared:
            weights[SHARED_GATE_UP] = DenseWeight((self.shared,) * (1 + gated), self.hidden)
            weights[SHARED_DOWN] = DenseWeight((self.hidden,), self.shared)
        return weights

    def plain_layers(self, gated: bool) -> list[PlainLayer]:
        """As if none were quantized."""
        layers = [
            PlainLayer(role, weight, "columns" if role in _ROW_PARALLEL else "rows")
            for role, weight in self.weights(gated).items()
        ]
        head = PlainLayer.head(HEAD, self.vocabulary, self.hidden)
        return [*layers, head] if self.vocabulary else layers


# The presets that are absent have no dense layers in the benchmark.
DENSE_PRESETS = {
    "qwen3-30b-a3b": DenseSizes(2048, 32, 4, 128, vocabulary=151936),
    "qwen3-235b": DenseSizes(4096, 64, 4, 128, vocabulary=151936),
    "qwen3.6-35b": DenseSizes(2048, 16, 2, 256, shared=512, output_gate=True, vocabulary=248320),
    "qwen3-next": DenseSizes(2048, 16, 2, 256, shared=512, output_gate=True, vocabulary=151936),
    "glm-4.5-air": DenseSizes(4096, 96, 8, 128, shared=1408, vocabulary=151552),
    "minimax-m2.5": DenseSizes(3072, 48, 8, 128, vocabulary=200064),
    "gpt-oss": DenseSizes(2880, 64, 8, 64, vocabulary=201088),
    "mixtral-8x7b": DenseSizes(4096, 32, 8, 128, vocabulary=32000),
    "granite-3.1-1b-a400m": DenseSizes(1024, 16, 8, 64),
}


@dataclass(frozen=True)
class DenseShard:
    name: str
    shape: LayerShape  # of one expert, with `intermediate` rows and `hidden` columns
    window: Window | None = None  # what is held of them, where no kernel of vLLM's takes the share
    rounded_from: PlainLayer | None = None  # if `"dense": "int8"` makes it

    @property
    def is_head(self) -> bool:
        return bool(self.rounded_from and self.rounded_from.is_head)


@dataclass(frozen=True)
class Model:
    experts: LayerShape
    dense: DenseSizes | Mapping[str, DenseWeight] | None = None
    # By role, where None is unquantized. A role that is absent has the experts' scheme.
    schemes: Mapping[str, WeightScheme | None] | None = None
    plain: Sequence[PlainLayer] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    narrow_inputs: Mapping[WeightScheme, int] = field(default_factory=dict)

    @property
    def dense_weights(self) -> Mapping[str, DenseWeight]:
        dense = self.dense or {}
        return dense.weights(self.experts.gated) if isinstance(dense, DenseSizes) else dense


def preset_model(name: str, format: str = DEFAULT_FORMAT) -> Model:
    """Its dense layers stand for a checkpoint that quantizes them, and for one that does not."""
    experts, sizes = in_format(PRESETS[name], format), DENSE_PRESETS.get(name)
    return Model(experts, sizes, plain=sizes.plain_layers(experts.gated) if sizes else ())


def rounded_shards(model: Model, tp: int) -> tuple[list[DenseShard], list[str]]:
    """One layer of each shape that `"dense": "int8"` makes, or a note that it makes none."""
    shards: dict[LayerShape, DenseShard] = {}
    for layer in model.plain:
        if layout := layer.rounded(tp, model.config):
            shape = LayerShape(1, 1, layout.columns, layout.rows, dtype=model.experts.dtype)
            shape = replace(shape, bits=layout.element.bits, group_size=layout.group_size)
            name = f"{within_layer(layer.name)}, rounded to int8"
            shards.setdefault(shape, DenseShard(name, shape, rounded_from=layer))
    return list(shards.values()), [] if shards else ["Found no 16-bit layer to round to int8."]


def dense_shards(model: Model, tp: int) -> tuple[list[DenseShard], list[str]]:
    """The layers that our kernel can take, and a note on each of the others."""
    if model.dense is None:
        return [], ["Skipped the linear layers: their shapes are not known for this model."]
    shards, notes, unquantized = [], [], []
    for role, weight in model.dense_weights.items():
        shape = model.experts
        if role in (schemes := model.schemes or {}):
            if (scheme := schemes[role]) is None:
                unquantized.append(role)
                continue
            if scheme.unsupported:
                notes.append(f"Skipped the {role} projection: {scheme.unsupported}.")
                continue
            shape = shape.in_scheme(scheme, model.narrow_inputs)
        if (size := weight.on_rank(tp, role in _ROW_PARALLEL)) is None:
            notes.append(f"Skipped the {role} projection: it cannot be split over {tp} GPUs.")
            continue
        (parts, share), ranks = size, tp if role in _ROW_PARALLEL else 1
        window = support.dense_window(shape.scheme, share * ranks, ranks)
        is_plain = support.vllm_can_shard(shape.scheme, share * ranks, ranks, parts)
        if shape.scheme.is_float:  # which the plugin never gives to vLLM, but `bench` does
            is_plain = share % (shape.group_size or share) == 0
        if reason := support.too_scattered(window):
            notes.append(
                f"Skipped the {role} projection: it is dequantized at load, because {reason}."
            )
        else:
            one = replace(shape, experts=1, top_k=1, intermediate=sum(parts), hidden=share)
            shards.append(DenseShard(role, one, None if is_plain else window))
    if unquantized:
        notes.append(
            f"The checkpoint does not quantize these projections: {', '.join(unquantized)}."
        )
    return shards, notes
