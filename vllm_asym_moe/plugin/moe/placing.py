"""Put each checked tensor where it waits to be repacked, once the orders for it are known."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import torch

from vllm_asym_moe.core.reordering import column_order
from vllm_asym_moe.formats.compressed_tensors.tensors import GROUP_INDEX, PACK_QUANTIZED, PACKED
from vllm_asym_moe.plugin.errors import reported
from vllm_asym_moe.plugin.moe.staging import Projection


@dataclass(frozen=True)
class Arrival:
    name: str
    suffix: str  # in the checkpoint's own format, as is the tensor
    tensor: torch.Tensor
    parameter: torch.Tensor
    shard_id: str
    expert: int  # logical
    index: int  # local


class Placer:
    """For one load of one layer."""

    def __init__(self, projections: Mapping[str, Projection]) -> None:
        self._projections = projections
        # Made once for all experts: a view costs as much as a small copy.
        self._staged: dict[Hashable, torch.Tensor] = {}
        self._orders: dict[tuple[int, str], torch.Tensor] = {}  # by local expert and shard id
        self._waiting: dict[int, list[Arrival]] = {}  # by local expert

    def place(self, arrival: Arrival) -> None:
        tensor, parameter, index = arrival.tensor, arrival.parameter, arrival.index
        projection = self._projections[arrival.shard_id]
        spec = projection.spec(arrival.expert)
        suffix = spec.format.renamed(arrival.suffix, PACK_QUANTIZED)
        needs = self._needed_orders(arrival, suffix)
        if any(each and (index, each) not in self._orders for each in needs):
            # A streaming loader uses its buffer again.
            self._waiting.setdefault(index, []).append(replace(arrival, tensor=tensor.clone()))
            return

        key = (parameter.data_ptr(), parameter.dtype, arrival.shard_id, suffix, spec.scheme)
        if key not in self._staged:
            self._staged[key] = projection.staged(parameter, suffix, spec.scheme)
        target = self._staged[key][index]
        if any(needs) or spec.format != PACK_QUANTIZED:  # so that the GPU moves the codes about
            tensor = spec.format.pack_quantized(arrival.suffix, tensor.to(parameter.device), spec)
        if suffix == GROUP_INDEX:
            self._orders[index, arrival.shard_id] = target.copy_(column_order(tensor))
            for waiting in self._waiting.pop(index, ()):
                self.place(waiting)
            return
        orders = (self._orders[index, each] if each else None for each in needs)
        with reported(ValueError, about=arrival.name):
            target.copy_(projection.shard(tensor, suffix, spec.scheme, parameter.device, *orders))

    def _needed_orders(self, arrival: Arrival, suffix: str) -> list[str | None]:
        """The shard ids whose order of columns the tensor's rows, and its columns, are put in.

        Down's inputs are gate and up's outputs, so sorting their rows spares down a gather.
        """

        def if_reordered(shard_id: str, applies: bool) -> str | None:
            scheme = self._projections[shard_id].schemes[arrival.expert]
            return shard_id if applies and scheme.reordered else None

        feeds_down = arrival.shard_id != "w2" and suffix != GROUP_INDEX
        return [if_reordered("w2", feeds_down), if_reordered(arrival.shard_id, suffix == PACKED)]
