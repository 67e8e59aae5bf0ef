"""A model's dense layers, as one tensor-parallel rank holds them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm_asym_moe.core.window import Window
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.plugin import support
from vllm_asym_moe.tools.layer_shape import LayerShape

ROLES = ("qkv", "o", "shared gate_up", "shared down")


@dataclass(frozen=True)
class DenseSizes:
    hidden: int
    heads: int
    key_value_heads: int
    head_dim: int
    shared: int = 0  # the shared expert's intermediate size
    output_gate: bool = False  # which doubles the rows of q
    latent: bool = False  # latent attention has no qkv; `head_dim` is then that of its values


# The presets that are absent have no dense layers in the benchmark.
DENSE_PRESETS = {
    "qwen3-30b-a3b": DenseSizes(2048, 32, 4, 128),
    "qwen3-235b": DenseSizes(4096, 64, 4, 128),
    "qwen3.6-35b": DenseSizes(2048, 16, 2, 256, shared=512, output_gate=True),
    "qwen3-next": DenseSizes(2048, 16, 2, 256, shared=512, output_gate=True),
    "glm-4.5-air": DenseSizes(4096, 96, 8, 128, shared=1408),
    "minimax-m2.5": DenseSizes(3072, 48, 8, 128),
    "gpt-oss": DenseSizes(2880, 64, 8, 64),
    "mixtral-8x7b": DenseSizes(4096, 32, 8, 128),
    "granite-3.1-1b-a400m": DenseSizes(1024, 16, 8, 64),
}


@dataclass(frozen=True)
class DenseShard:
    name: str
    shape: LayerShape  # of one expert, with `intermediate` rows and `hidden` columns
    window: Window | None = None  # what is held of them, where only our kernel serves the layer


@dataclass(frozen=True)
class Model:
    experts: LayerShape
    dense: DenseSizes | None = None
    # By role, where None is unquantized. A role that is absent has the experts' scheme.
    schemes: Mapping[str, WeightScheme | None] | None = None


def dense_shards(model: Model, tp: int) -> tuple[list[DenseShard], list[str]]:
    """The layers that our kernel can take, and a note on each of the others."""
    if model.dense is None:
        return [], ["No dense layers: their sizes are not known for this model."]
    shards, notes, unquantized = [], [], []
    for role, size in _sizes(model.dense, model.experts.gated, tp).items():
        shape = model.experts
        if role in (schemes := model.schemes or {}):
            if (scheme := schemes[role]) is None:
                unquantized.append(role)
                continue
            if scheme.unsupported:
                notes.append(f"Dense {role} is left out: {scheme.unsupported}.")
                continue
            shape = shape.in_scheme(scheme)
        if size is None:
            notes.append(f"Dense {role} is left out: --tp {tp} does not divide it.")
            continue
        (parts, share), ranks = size, tp if role in ROLES[1::2] else 1
        window = support.dense_window(shape.scheme, share * ranks, ranks)
        is_plain = support.vllm_can_shard(shape.scheme, share * ranks, ranks, parts)
        if reason := support.too_scattered(window):
            notes.append(f"Dense {role} is left out: it is unpacked, because {reason}.")
        else:
            one = replace(shape, experts=1, top_k=1, intermediate=sum(parts), hidden=share)
            shards.append(DenseShard(role, one, None if is_plain else window))
    if unquantized:
        notes.append(
            f"The checkpoint does not quantize these dense layers: {', '.join(unquantized)}."
        )
    return shards, notes


def _sizes(dense: DenseSizes, gated: bool, tp: int) -> dict[str, tuple[list[int], int] | None]:
    """The rows of each fused part, and the columns, on one rank. None: ranks cannot share it."""
    qkv, o, gate_up, down = ROLES
    sizes: dict[str, tuple[list[int], int] | None] = {}
    heads, rest = divmod(dense.heads, tp)
    # Where there are fewer of these than ranks, each is on several ranks.
    key_value_heads = max(1, dense.key_value_heads // tp)
    if not dense.latent:
        counts = heads * (2 if dense.output_gate else 1), key_value_heads, key_value_heads
        sizes[qkv] = None if rest else ([n * dense.head_dim for n in counts], dense.hidden)
    sizes[o] = None if rest else ([dense.hidden], heads * dense.head_dim)
    if dense.shared:
        width, rest = divmod(dense.shared, tp)
        sizes[gate_up] = None if rest else ([width] * (2 if gated else 1), dense.hidden)
        sizes[down] = None if rest else ([dense.hidden], width)
    return sizes
