"""What each layer keeps between tokens, from the shapes of its tensors. Doubts are rounded up."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import declared_size, text_config
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import LANGUAGE
from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.formats import modelopt
from vllm_asym_moe.formats.base import WEIGHT
from vllm_asym_moe.formats.compressed_tensors import config as compressed_tensors
from vllm_asym_moe.formats.detect import find_section
from vllm_asym_moe.tools.dense_layers import FUSED_QKV, size_of

LATENTS, UP_PROJECTIONS = ("kv_a_proj_with_mqa", "wkv_a_with_mqa"), ("kv_b_proj", "wkv_b")


class Cache(NamedTuple):
    """On one rank: bytes for each token, or a state of a fixed size."""

    layer: int
    token_bytes: int = 0
    window: int | None = None
    state_bytes: int = 0


class Block(NamedTuple):
    """The modules that share a parent, such as one layer's self_attn."""

    layer: int
    parts: dict[str, Module]  # by leaf
    index_bytes: int  # of a token's key in its sparse attention's indexer
    decays: int  # the elements of A_log, which only a recurrent block has

    def size(self, *leaves: str, axis: int = 0) -> int:
        """The rows or columns of the first of these that it has, or 0."""
        return next((size_of(self.parts[leaf])[axis] for leaf in leaves if leaf in self.parts), 0)


def modelopt_cache(model_config: Mapping[str, Any]) -> str | None:
    """ "fp8" or "nvfp4", if vLLM takes that for `--kv-cache-dtype auto`. It does not for Quark."""
    section = model_config.get("quantization_config")
    if not (isinstance(section, Mapping) and modelopt.matches(section)):
        return None
    if not (section.get("quant_method") or modelopt.nested_algorithm(section)):
        return None  # only its producer says that it is ModelOpt's
    places = [each for each in (section.get("quantization"), section) if isinstance(each, Mapping)]
    named = (each.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo") for each in places)
    if isinstance(kind := next(filter(None, named), None), Mapping):
        bits = kind.get("num_bits") if kind.get("type") == "float" else None
        kind = "nvfp4" if bits == 4 else bits == 8 and kind.get("dynamic") is False and "fp8"
    return name if (name := str(kind).lower()) in ("fp8", "nvfp4") else None


class KvLayers:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.model_config
        self._text = text_config(config)
        self._heads = declared_size(config, "heads") or 1
        self._head_size = self._number("head_dim") or self._number("hidden_size") // self._heads
        section = find_section(config)
        has_scheme = compressed_tensors.matches(section) and section.get("kv_cache_scheme")
        self._latent_bytes = 1 if modelopt_cache(config) else 2  # compressed-tensors' never counts
        self._item_bytes = 1 if has_scheme else self._latent_bytes
        self.blocks = list(self._find_blocks(checkpoint))
        self.layers = 1 + max((block.layer for block in self.blocks), default=0)
        self._is_known = any(each.token_bytes for each in self._known_caches(1))
        self.is_rough = not self._is_known or any("wkv" in block.parts for block in self.blocks)

    def caches(self, tp: int) -> list[Cache]:
        widest = 4 * ceil_div(self._heads, tp) * (self._head_size or 128)
        guessed = [Cache(layer, widest) for layer in range(self.layers) if not self._is_known]
        return [*self._known_caches(tp), *guessed]

    def _known_caches(self, tp: int) -> Iterator[Cache]:
        owners = self.layers - self._number("num_kv_shared_layers")
        for block in self.blocks:
            recurrent = self._recurrent_bytes(block)
            if state := recurrent + _convolution_bytes(block):
                yield Cache(block.layer, state_bytes=ceil_div(state, tp))
            if "wkv" in block.parts:
                yield from self._compressed(block)
            elif not recurrent and block.layer < owners and (width := self._width(block, tp)):
                yield Cache(block.layer, width + block.index_bytes, self._window(block.layer))

    def _find_blocks(self, checkpoint: Checkpoint) -> Iterator[Block]:
        found: dict[tuple[int, str], dict[str, Module]] = defaultdict(dict)
        for name, module in checkpoint.dense.items():
            tower, layer = checkpoint.towers.place_of(name)
            if tower == LANGUAGE and layer is not None:
                found[layer, name.rpartition(".")[0]][module.leaf] = module
        for (layer, name), parts in found.items():
            own = checkpoint.dense[name].tensors if name in checkpoint.dense else {}
            decays = math.prod(own["A_log"].shape) if "A_log" in own else 0
            is_indexed = (layer, f"{name}.indexer") in found or "index_k_proj" in parts
            key = self._number("index_head_dim", "indexer_head_dim") or 128
            pooled = self._number("indexer_compress_ratio") or 1
            # DeepSeek's keys are FP8 with a scale, and the others' may have 16 bits.
            index = key + 4 if parts.keys() & set(LATENTS) else ceil_div(2 * key, pooled)
            if not name.endswith(".indexer"):
                yield Block(layer, parts, index * is_indexed, decays)

    def _width(self, block: Block, tp: int) -> int:
        """The bytes of one token's keys and values. 0 for a block that is no attention."""
        if latent := block.size(*LATENTS):
            # Whole on every rank. Sparse attention's FP8 form has scales, and 16-bit positions.
            return (2 if block.index_bytes else self._latent_bytes) * latent
        heads = self._number("num_attention_groups", "num_key_value_heads", "n_kv_heads")
        heads, size = heads or self._heads, self._head_size
        if keys := block.size("k_proj", "wk"):
            values = block.size("v_proj", "wv") or keys  # Gemma's keys may serve as values too
            norm = block.parts.get("q_norm")
            own = math.prod(norm.shape(WEIGHT)) if norm and WEIGHT in norm.tensors else 0
            size = max(size, own if own < block.size("q_proj") else 0, 1)  # it may vary by layer
            return self._item_bytes * (keys + values) // max(1, min(tp, heads, keys // size))
        if fused := block.size(*FUSED_QKV):
            rows = max(fused - self._heads * size, 0) or 2 * heads * size
            return self._item_bytes * rows // min(tp, heads)
        return 0

    def _window(self, layer: int) -> int | None:
        kind = self._of_layer("layer_types", layer)
        if not self._text.get("use_sliding_window", self._text.get("model_type") != "mellum"):
            return None  # Qwen's switch, which is off in vLLM 0.27's class for Mellum too
        if kind == "sliding_attention" or self._of_layer("hybrid_layer_pattern", layer) == 1:
            return self._number("sliding_window", "sliding_window_size") or None
        return (
            (self._number("attention_chunk_size") or None) if kind == "chunked_attention" else None
        )

    def _recurrent_bytes(self, block: Block) -> int:
        """A float32 for each channel of the output and each of a head's keys."""
        is_lightning = {"g_proj", "query_key_value"} <= block.parts.keys()
        if not (block.decays or is_lightning):
            return 0
        channels = block.size("out_proj", "o_proj", "dense", axis=1)
        if "in_proj" in block.parts:
            keys = self._number("mamba_d_state", "ssm_state_size")
        else:
            keys = self._number("linear_key_head_dim") if "conv1d" in block.parts else 0
        return 4 * channels * (keys or channels // (block.decays or self._heads) or 1)

    def _compressed(self, block: Block) -> Iterator[Cache]:
        """DeepSeek-V4 keeps a window, and its compressors one key for every few tokens."""
        rows, window = block.size("wkv"), self._number("sliding_window") or None
        if "wq_a" in block.parts:
            yield Cache(block.layer, 2 * rows, window)
            return
        ratio = self._of_layer("compress_ratios", block.layer)
        yield Cache(block.layer, 8 * rows, window)  # float32 pairs that wait to be compressed
        yield Cache(block.layer, ceil_div(2 * rows, max(ratio, 1) if type(ratio) is int else 1))

    def _of_layer(self, key: str, layer: int) -> Any:
        values = self._text.get(key)
        return values[layer] if isinstance(values, list) and layer < len(values) else None

    def _number(self, *keys: str) -> int:
        values = (self._text.get(key) for key in keys)
        return next((each for each in values if type(each) is int and each > 0), 0)


def _convolution_bytes(block: Block) -> int:
    """The last inputs of each channel, in 16 bits."""
    weights = (each.tensors.get(WEIGHT) for leaf, each in block.parts.items() if "conv" in leaf)
    shapes = (weight.shape for weight in weights if weight and len(weight.shape) == 3)
    return sum(2 * channels * taps for channels, _, taps in shapes)
