"""The tensors of a checkpoint, made to fit the layers as they were built."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import torch
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_asym_moe.checkpoint.names import DRAFT, LANGUAGE, Place, expert_name, split_name
from vllm_asym_moe.formats.compressed_tensors.tensors import SHAPE
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.claims import CLAIMS, DenseClaim, ExpertsClaim
from vllm_asym_moe.plugin.dense.stream import DenseStream
from vllm_asym_moe.plugin.moe import stream as expert_stream
from vllm_asym_moe.plugin.row_order import RowOrder

Weights = Iterable[tuple[str, torch.Tensor]]


class WeightStream:
    """For one model, to which it holds no reference."""

    def __init__(self, model: torch.nn.Module) -> None:
        claims = [CLAIMS[layer] for layer in model.modules() if layer in CLAIMS]
        self.source = source = claims[0].source
        self.current = ""  # the tensor that the model was given last
        self._place_of = cache(source.towers.place_of)
        places = {self._place_of(claim.prefix) for claim in claims}
        towers = {place.tower for place in places if place.layer is not None}
        self.is_draft = DRAFT in towers and LANGUAGE not in towers
        # Not every model's loader passes over the draft layers by itself.
        self._drops_drafts = DRAFT not in towers and source.draft_model is None

        experts = [claim for claim in claims if isinstance(claim, ExpertsClaim)]
        self._experts: dict[Place, list[ExpertsClaim]] = defaultdict(list)
        for claim in experts:
            self._experts[self._place_of(claim.prefix)].append(claim)
        wants_w1 = any(claim.projections[0] == "w1" for claim in experts)
        self._renames = compat.tensor_renames(source.model_type, wants_w1)

        self._row_order = RowOrder(model)
        if not self.is_draft:  # whose modules are numbered like its target's
            places |= {source.towers.place_of(name) for name, _ in model.named_parameters()}
        # A model's loader may not know even the names of what another stage would unpack.
        absent = (name for name, each in model.named_modules() if isinstance(each, PPMissingLayer))
        absent_layers = {place for place in map(self._place_of, absent) if place.layer is not None}
        self._other_stages = absent_layers - places
        self._modules = source.checkpoint.dense if source.checkpoint else {}
        dense = {
            layer: c for layer in model.modules() if isinstance(c := CLAIMS.get(layer), DenseClaim)
        }
        biased = (c for layer, c in dense.items() if getattr(layer, "bias", None) is not None)
        modules = {name for claim in dense.values() for name in claim.modules}
        modules -= {name for claim in biased for name in claim.modules}
        self._dense = DenseStream(source, list(dense.values()), places, modules)

    def __call__(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for self.current, stored in weights:
            for name, tensor in self._convert(self.current, stored):
                for pattern, replacement in self._renames.items():
                    name = pattern.sub(replacement, name)
                yield name, tensor
        self._dense.finish()

    def _convert(self, name: str, tensor: torch.Tensor) -> Weights:
        module, suffix = split_name(name)
        stacked = tensor.ndim == 3 or (suffix == SHAPE and tensor.shape == (3,))
        found = None if module in self._modules else expert_name(module, stacked)
        place = self._place_of(found.prefix if found else module)
        if place in self._other_stages or (place.tower == DRAFT and self._drops_drafts):
            return []
        if found:
            return expert_stream.convert(name, found, suffix, tensor, self._experts[place])
        return (
            (own, self._row_order.apply(*split_name(own), place, each))
            for own, each in self._dense.convert(name, module, suffix, tensor)
        )
