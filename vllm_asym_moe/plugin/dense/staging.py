"""What the methods of quantized dense layers share: we cut a rank's columns, and vLLM its rows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from vllm_asym_moe.core.bitpack import as_unsigned, ceil_div
from vllm_asym_moe.core.reordering import column_order
from vllm_asym_moe.core.share import Share, rank_range
from vllm_asym_moe.formats.base import BIAS, WeightScheme, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    GLOBAL_SCALE,
    PACK_QUANTIZED,
    PACKED,
    SCALE,
    ZERO_POINT,
    plain_zero_points,
)
from vllm_asym_moe.formats.dense import GROUPS
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.load import LayerLoad, StagedMethod
from vllm_asym_moe.plugin.parts import fill_dummy, loaded_parameters
from vllm_asym_moe.plugin.support import DenseSite

if TYPE_CHECKING:
    from vllm_asym_moe.plugin.config import AsymMoEConfig

ORDER = "input_order"  # of a reordered layer: the input that each of its columns multiplies


class DenseMethod(StagedMethod, LinearMethodBase):
    def __init__(
        self, config: "AsymMoEConfig", prefix: str, scheme: WeightScheme, site: DenseSite
    ) -> None:
        self.source, self.summary = config.source, config.summary
        self.prefix, self.stored, self.site = prefix, scheme, site

    def pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        """uint8 [rows, groups], as the layer's parameter holds them."""
        raise NotImplementedError

    def process(self, layer: Any) -> None:
        raise NotImplementedError

    def prepare(self, layer: Any, parts: list[int], bits: int, dtype: torch.dtype) -> None:
        """In `create_weights`. The codes will be held at `bits`."""
        _, columns, ranks = self.site
        self.rank, self.dtype, self._parts = layer.tp_rank if ranks > 1 else 0, dtype, parts
        own, rows = rank_range(columns, self.rank, ranks), sum(parts)
        self.share = Share((rows, columns), range(rows), own, bits)
        # A reordered share has columns of every group.
        self.group_share = self.share
        if self.stored.reordered:
            self.group_share = replace(self.share, columns=range(columns))
            # A row for each part, because a reload counts what is copied. They are all alike.
            groups = torch.nn.Parameter(torch.zeros(len(parts), len(own), dtype=torch.int32), False)
            set_weight_attrs(groups, {"weight_loader": _load_groups})
            layer.register_parameter(GROUPS, groups)

    def parameters_to_watch(self, layer: Any) -> Iterable[tuple[str, torch.Tensor]]:
        """Not those that repacking adds."""
        names = (
            PACKED,
            SCALE,
            GLOBAL_SCALE,
            GROUPS,
            BIAS,
            *[ZERO_POINT] * (not self.stored.symmetric),
        )
        return (each for each in loaded_parameters(layer) if each[0] in names)

    def fit(self, parameter: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        stored, columns = self.stored, self.site.columns
        if parameter == GROUPS:
            return self._own_groups(tensor)
        if parameter not in (PACKED, SCALE, ZERO_POINT):
            return tensor
        if parameter == ZERO_POINT:  # the stream leaves some packed
            tensor = plain_zero_points(tensor, stored.bits, len(tensor) * 32 // stored.bits)
        rows = range(len(tensor))
        spec = WeightSpec(replace(stored, format=PACK_QUANTIZED), len(rows), columns)
        if stored.is_float:  # the stream has checked all but their width
            words = ceil_div(columns * stored.bits, 32)
            if tensor.shape[1] != (words if parameter == PACKED else spec.groups):
                raise ValueError(f"the layer has {columns} inputs")
        elif problem := spec.form_problem(parameter, tensor.dtype, tensor.shape):
            raise ValueError(f"it {problem}")
        if parameter == PACKED:
            padded = None if stored.format == PACK_QUANTIZED else False
            return replace(self.share, rows=rows).codes(tensor, stored.bits, device, padded)
        own = replace(self.group_share, rows=rows).per_group(tensor, stored.group_size)
        return own if parameter == SCALE else self.pack_zeros(as_unsigned(own, stored.bits))

    def repack(self, layer: Any, load: LayerLoad | None) -> None:
        self._check_loaders(layer)
        is_filled = load is not None and load.has_begun
        # Rows that the model does without may lie in new memory, or hold an old layout's bytes.
        for name in (SCALE, PACKED, GLOBAL_SCALE)[: 3 if self.stored.is_float else 1]:
            held = getattr(layer, name).data.split(self._parts) if hasattr(layer, name) else ()
            for part, rows in zip("qkv", held, strict=False):
                if load and (not is_filled or part in load.absent(SCALE)):
                    rows.zero_()
        if load is None:
            fill_dummy(self.stored.element, layer.weight_packed.data, layer.weight_scale.data)
        if self.stored.reordered and not is_filled:
            getattr(layer, GROUPS).data.zero_()
        device = layer.weight_packed.device  # some kernels delete this parameter
        self.process(layer)
        if not self.summary.moe_layers:
            self.summary.announce(device, plan=None)

    def sorted_codes(self, layer: Any, order: torch.Tensor | None = None) -> torch.Tensor:
        """The layer's, with their columns in `order` or else by group. It keeps the order."""
        order = column_order(getattr(layer, GROUPS)[0]) if order is None else order
        replace_parameter(layer, ORDER, order.int())
        held = replace(self.share, shape=(len(self.share.rows), len(self.share.columns)))
        words = layer.weight_packed.data
        return replace(held, columns=range(len(order))).codes(
            words, held.bits, words.device, column_order=order
        )

    def gathered(self, layer: Any, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(-1, layer.input_order) if self.stored.reordered else x

    def _own_groups(self, groups: torch.Tensor) -> torch.Tensor:
        assert self.load is not None
        if len(groups) != self.site.columns:
            raise ValueError(f"the layer has {self.site.columns} inputs")
        own = groups[self.share.columns.start : self.share.columns.stop]
        if not own.equal(self.load.scratch.setdefault(GROUPS, own)):
            raise AsymMoEError(
                f"the weights that vLLM fuses into {self.prefix} differ in g_idx. Start the server "
                "on a folder of these safetensors files, whose headers let us unpack them"
            )
        return own

    def _check_loaders(self, layer: Any) -> None:
        """Some models give `weight` and `weight_scale` a loader that shards in its own way."""
        if (
            not self.has_loaded
            and layer.weight_scale.weight_loader != layer.weight_packed.weight_loader
        ):
            raise AsymMoEError(
                f"vLLM's model would shard the scales of {self.prefix} differently from its codes. "
                "Use a smaller tensor-parallel size"
            )


def _load_groups(param: torch.Tensor, loaded_weight: torch.Tensor, shard_id: Any = None) -> None:
    count = len(shard_id) if isinstance(shard_id, tuple) else None if shard_id is None else 1
    rows = param.data[:count]
    rows.copy_(loaded_weight.expand(rows.shape))
