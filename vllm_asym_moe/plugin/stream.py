"""The tensors of a checkpoint, made to fit the layers as they were built."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_asym_moe.checkpoint.names import (
    DRAFT,
    LANGUAGE,
    PROJECTIONS,
    Place,
    expert_name,
    split_name,
)
from vllm_asym_moe.formats.base import BIAS, is_plain
from vllm_asym_moe.formats.compressed_tensors.tensors import GROUP_INDEX, PACK_QUANTIZED, SHAPE
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.claims import ExpertsClaim, claim_of
from vllm_asym_moe.plugin.dense.stream import DenseStream
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.kv_scales import KvScales
from vllm_asym_moe.plugin.load import Load
from vllm_asym_moe.plugin.moe import stream as expert_stream

Weights = Iterable[tuple[str, torch.Tensor]]
_VECTORS = (SHAPE, GROUP_INDEX)
_ROUTING_BIAS = "e_score_correction_bias"


class WeightStream:
    """For one model, to which it holds no reference. What it learns in a load goes into that."""

    def __init__(self, model: torch.nn.Module) -> None:
        claims = {layer: claim for layer in model.modules() if (claim := claim_of(layer))}
        self.source = source = next(iter(claims.values())).source
        self._place_of = cache(source.towers.place_of)
        places = {self._place_of(claim.prefix) for claim in claims.values()}
        towers = {place.tower for place in places if place.layer is not None}
        self.is_draft = DRAFT in towers and LANGUAGE not in towers
        # Not every model's loader passes over the draft layers by itself.
        self._drops_drafts = DRAFT not in towers and source.draft_model is None

        experts = {layer: c for layer, c in claims.items() if isinstance(c, ExpertsClaim)}
        self._experts: dict[Place, list[ExpertsClaim]] = defaultdict(list)
        self._routed: dict[Place, Any] = {}
        for layer, claim in experts.items():
            self._experts[self._place_of(claim.prefix)].append(claim)
            self._routed[self._place_of(claim.prefix)] = weakref.proxy(layer)
            claim.is_streamed = True
        routed = (each for each in model.modules() if isinstance(each, RoutedExperts))
        self._unclaimed = {self._place_of(each.layer_name) for each in routed} - set(self._routed)
        wants_w1 = any(claim.projections[0] == "w1" for claim in experts.values())
        self._renames = compat.tensor_renames(model, source.model_type, wants_w1)

        if not self.is_draft:  # whose modules are numbered like its target's
            places |= {source.towers.place_of(name) for name, _ in model.named_parameters()}
        # A model's loader may not know even the names of what another stage would unpack.
        absent = (name for name, each in model.named_modules() if isinstance(each, PPMissingLayer))
        absent_layers = {place for place in map(self._place_of, absent) if place.layer is not None}
        self._other_stages = absent_layers - places
        self._modules = source.checkpoint.dense if source.checkpoint else {}
        stored = source.checkpoint.modules() if source.checkpoint else ()
        self._stacks = {module.name for module in stored if module.stacked}
        self._strays = source.checkpoint.shards.adapter_tensors if source.checkpoint else {}
        self._dense = DenseStream(model, source, places)
        is_plain_kv = source.quant_config.plain_kv_scales
        self._kv_scales = KvScales(model, self._place_of) if is_plain_kv else None

    def __call__(self, weights: Weights, load: Load) -> Iterator[tuple[str, torch.Tensor]]:
        with reported():
            for stored_name, stored in weights:
                if stored_name in self._strays:
                    continue
                for name, tensor in self._convert(stored_name, stored, load):
                    load.names.append(name)
                    name = self._usual(name)
                    left = self._kv_scales.route(name, tensor) if self._kv_scales else tensor
                    for pattern, replacement in self._renames.items():
                        name = pattern.sub(replacement, name)
                    if left is not None:
                        yield name, left

    def _usual(self, name: str) -> str:
        for ending, usual in self.source.quant_config.renames.items():
            if name.endswith(ending):
                return name.removesuffix(ending) + usual
        return name

    def _convert(self, name: str, tensor: torch.Tensor, load: Load) -> Weights:
        module, suffix = split_name(self._usual(name))
        is_vector = self.source.quant_config.format.renamed(suffix, PACK_QUANTIZED) in _VECTORS
        stacked = tensor.ndim == 3 - is_vector or (suffix == SHAPE and tensor.shape == (3,))
        stacked = stacked or module in self._stacks  # a tensor's scales have fewer axes
        found = None if module in self._modules else expert_name(module, stacked)
        place = self._place_of(found.prefix if found else module)
        if place in self._other_stages or (place.tower == DRAFT and self._drops_drafts):
            return []
        if suffix == _ROUTING_BIAS and len(self._experts[place]) == 1:
            self._copy_routing_bias(self._routed[place], tensor, load)
        if (
            found
            and place in self._unclaimed
            and not (suffix == BIAS or is_plain(suffix, tensor.dtype))
        ):
            raise AsymMoEError(
                f"{name} is quantized, and this vLLM takes no quantized experts there. Try a newer "
                "one. If they are a draft's, serve without --speculative-config"
            )
        claims = self._experts[place]
        is_read = (
            expert_stream.reads(claims)
            if found
            else self._dense.must_see(module, suffix, tensor.dtype)
        )
        if tensor.is_meta and is_read:
            # vLLM plans a transfer, and would repeat plain copies without us. It sends whole
            # whatever is copied to a tensor that is not the model's.
            torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape).copy_(tensor)
            return []
        if not found:
            return self._dense.convert(name, module, suffix, tensor, load)
        converted = expert_stream.convert(name, found, suffix, tensor, claims)
        if found.projection in PROJECTIONS and expert_stream.passes_loader(claims):
            expert_stream.load_into(self._routed[place], claims[0], converted)
            return []
        return converted

    def _copy_routing_bias(self, layer: Any, tensor: torch.Tensor, load: Load) -> None:
        """Laguna's loader drops it. Any loader that knows it writes after us."""
        bias = getattr(layer, _ROUTING_BIAS, None)
        if bias is not None and bias.shape == tensor.shape and not bias.is_meta:
            bias.data.copy_(tensor)
            load.copied.add(id(bias))
