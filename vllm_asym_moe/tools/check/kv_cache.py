"""The KV cache that vLLM asks for before it starts, and the context that it asks it for."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_asym_moe.checkpoint.model_config import text_config
from vllm_asym_moe.core.bitpack import ceil_div, round_up
from vllm_asym_moe.plugin.compat import NEWEST_VLLM, Release
from vllm_asym_moe.tools.check.kv_layers import Cache

OLDEST_READ = (0, 27)  # Releases between this and the newest may behave as either does.

_BLOCK_TOKENS = 128  # the most that a backend rounds to
_STATES_PER_REQUEST = 4  # the running one, and those that prefix caching keeps
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)


class Pool(NamedTuple):
    """vLLM deals the layers into groups of one kind, which draw blocks from one pool."""

    groups: list[list[Cache]]
    page_bytes: int = 0  # one layer's part of a block. 0: each layer has its own
    is_rough: bool = False

    @classmethod
    def of(cls, caches: list[Cache], is_rough: bool) -> "Pool":
        if is_rough:
            return cls([[each] for each in caches], is_rough=True)
        kinds: dict[object, list[Cache]] = defaultdict(list)
        for cache in caches:
            kinds[cache.state_bytes > 0, cache.window].append(cache)
        if len(kinds) < 2:
            return cls(list(kinds.values()))
        fewest, most = min(map(len, kinds.values())), max(map(len, kinds.values()))
        size = most if most < 1.5 * fewest else fewest
        counts = ((kind, ceil_div(len(kind), size)) for kind in kinds.values())
        least = _BLOCK_TOKENS * max(cache.token_bytes for cache in caches)
        page = round_up(max(least, *(cache.state_bytes for cache in caches)), least)
        return cls([kind[i::count] for kind, count in counts for i in range(count)], page)

    @property
    def has_states(self) -> bool:
        return any(group[0].state_bytes for group in self.groups)

    def block_bytes(self, layers: range) -> int:
        """On the pipeline stage that holds `layers`."""
        own = ([each for each in group if each.layer in layers] for group in self.groups)
        return max(sum(map(self._page, group)) for group in own)

    def needed_bytes(self, layers: range, context: int, in_flight: int) -> int:
        """For one request. A window also holds the tokens that are `in_flight`."""
        blocks = [self._blocks(group, context, in_flight) for group in self.groups]
        if self.is_rough:  # each by itself, and as much again for however vLLM packs them
            pages = (self._page(each) * (each.layer in layers) for (each,) in self.groups)
            return 2 * sum(count * page for count, page in zip(blocks, pages, strict=True))
        return (1 + sum(blocks)) * self.block_bytes(layers)  # block 0 is never used

    def _page(self, cache: Cache) -> int:
        return self.page_bytes or cache.state_bytes or _BLOCK_TOKENS * cache.token_bytes

    def _blocks(self, group: list[Cache], context: int, in_flight: int) -> int:
        if group[0].state_bytes:
            return _STATES_PER_REQUEST
        tokens = _BLOCK_TOKENS
        if self.page_bytes:
            # A narrower layer gets longer blocks only if they fill the page exactly.
            own = max(cache.token_bytes for cache in group)
            widest = max(cache.token_bytes for each in self.groups for cache in each)
            tokens = self.page_bytes // (widest if widest % own else own)
        if (window := group[0].window) is None:
            return ceil_div(context, tokens)
        return ceil_div(min(context, window + in_flight), tokens) + 1


def default_context(model_config: Mapping[str, Any], release: Release) -> int | None:
    """What vLLM takes without --max-model-len. None: config.json does not settle it."""
    config = text_config(model_config)
    stated = [config[key] for key in _LENGTH_KEYS if config.get(key) is not None]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    try:
        length = config.get("model_max_length") or min(stated)
        by_layer = [each for each in rope.values() if isinstance(each, Mapping)] or [rope]
        old, new = (int(_scaled(length, by_layer, has_yarn)) for has_yarn in (True, False))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        return None
    if "yarn" in config or "gemma3" in str(config.get("model_type")):  # with rules of their own
        return None
    lengths = {old} if release <= OLDEST_READ else {new} if release >= NEWEST_VLLM else {old, new}
    return lengths.pop() if len(lengths) == 1 and 0 < min(lengths) < 2**31 else None


def _scaled(length: float, ropes: list[Mapping[str, Any]], scales_yarn: bool) -> float:
    factor = 1.0
    for rope in ropes:
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind == "yarn" and scales_yarn:
            length, factor = rope["original_max_position_embeddings"], rope["factor"]
        elif kind in ("linear", "dynamic", "default", "mrope"):
            factor = rope.get("factor") or factor
        elif kind not in ("yarn", "llama3", "proportional"):
            raise LookupError(kind)
    return float(length) * float(factor)
