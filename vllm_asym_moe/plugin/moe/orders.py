"""The parameters that hold reordered experts' `g_idx`, as the order that sorts their columns."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.utils import set_weight_attrs

from vllm_asym_moe.formats.compressed_tensors.tensors import GROUP_INDEX
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.moe.loader import ExpertLoader
from vllm_asym_moe.plugin.moe.staging import Projection


class Orders:
    """For one layer, to which it holds no reference."""

    def __init__(self, layer: Any, loader: ExpertLoader, experts: int) -> None:
        *self._inputs, self._down = loader.projections.values()
        self._count = 0  # of the orders in which a slot's input is gathered
        for projections in (self._inputs, [self._down]):
            if any(each.reordered for each in projections):
                first = projections[0]
                order = torch.zeros(experts, first.count * first.share.shape[1], dtype=torch.int32)
                parameter = torch.nn.Parameter(order, requires_grad=False)
                set_weight_attrs(parameter, {"weight_loader": loader.weight_loader(GROUP_INDEX)})
                layer.register_parameter(f"{first.matrix}_{GROUP_INDEX}", parameter)

    def gathered(self, layer: Any) -> torch.Tensor | None:
        """PackedExperts' `order`."""
        return self._of_inputs(layer)[:, : self._count] if self._count else None

    def of_channels(self, layer: Any) -> torch.Tensor | None:
        """int32 [local experts, intermediate]: the stored channel at each sorted position."""
        return layer.w2_weight_g_idx.data if self._down.reordered else None

    def settle(self, layer: Any, local: Sequence[int]) -> None:
        """After each load of the logical experts `local`. The first decides the launches."""
        if (channels := self.of_channels(layer)) is not None:
            _fill_plain(channels, self._down, local)
        if not any(each.reordered for each in self._inputs):
            return
        orders = self._of_inputs(layer)
        for projection in self._inputs:
            _fill_plain(orders[:, projection.index], projection, local)
        differ = not orders[:, 0].equal(orders[:, -1])
        if not self._count:
            # Load balancing may bring another rank's expert.
            may_come = layer.moe_config.moe_parallel_config.enable_eplb
            self._count = len(self._inputs) if differ or may_come else 1
        elif differ and self._count == 1:
            raise AsymMoEError(
                f"gate and up of {layer.layer_name} now differ in g_idx, and the running model "
                "gathers their inputs once. Start the server on the new checkpoint"
            )

    def _of_inputs(self, layer: Any) -> torch.Tensor:
        """int32 [local experts, gate and up, hidden]"""
        return layer.w13_weight_g_idx.data.unflatten(1, (len(self._inputs), -1))


def _fill_plain(orders: torch.Tensor, projection: Projection, local: Sequence[int]) -> None:
    """For the experts that are stored in order."""
    plain = [i for i, expert in enumerate(local) if not projection.schemes[expert].reordered]
    orders[plain] = torch.arange(orders.shape[1], dtype=torch.int32, device=orders.device)
