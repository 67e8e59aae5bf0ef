"""The method of dense layers on our kernel: allocate, repack once they are loaded, and run."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import BasevLLMParameter, ChannelQuantScaleParameter
from vllm.model_executor.utils import replace_parameter

from vllm_asym_moe.core.bitpack import ceil_div, pack_codes, unpack_codes
from vllm_asym_moe.core.element import ELEMENTS
from vllm_asym_moe.core.layout import MatrixLayout, PackedMatrix
from vllm_asym_moe.core.linear import linear
from vllm_asym_moe.core.packing import pack_linear
from vllm_asym_moe.core.reordering import spread
from vllm_asym_moe.core.selfcheck import KernelCheckError, check_linear, linear_plan
from vllm_asym_moe.core.weight import GROUP_MULTIPLE, QuantizedWeight
from vllm_asym_moe.formats.base import weight_in_words
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    GLOBAL_SCALE,
    PACKED,
    SCALE,
    SHAPE,
    ZERO_POINT,
)
from vllm_asym_moe.formats.dense import GROUPS
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.dense.staging import DenseMethod
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.parts import SUFFIXES
from vllm_asym_moe.plugin.source import Source

_FIELDS = ("codes", "scale", "zero", "exponent", "row_scale")  # of a PackedMatrix, but its bias


@torch.library.custom_op("asym_moe::linear", mutates_args=())
def linear_op(
    x: torch.Tensor,
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero: torch.Tensor | None,
    exponent: torch.Tensor | None,
    row_scale: torch.Tensor | None,
    rows: int,
    element: str,
    group_size: int,
    backend: str,
) -> torch.Tensor:
    """Opaque to torch.compile, so that the choice of kernel by token count stays at run time."""
    layout = MatrixLayout(rows, x.shape[1], ELEMENTS[element], group_size)
    matrix = PackedMatrix(layout, codes, scale, zero, exponent, row_scale)
    return linear(x, matrix, backend=backend, plan=linear_plan(layout, x.dtype))


@linear_op.register_fake
def _(
    x: torch.Tensor,
    codes: Any,
    scale: Any,
    zero: Any,
    exponent: Any,
    row_scale: Any,
    rows: int,
    *_: Any,
) -> torch.Tensor:
    return x.new_empty(x.shape[0], rows)


class OnOurKernel:
    """What the methods that call our kernel share."""

    source: Source
    prefix: str

    def set_layout(
        self, layer: Any, layout: MatrixLayout, inputs: int, parts: list[int], dtype: torch.dtype
    ) -> None:
        """In `create_weights`."""
        self.layout, self.dtype, self.backend = layout, dtype, self.source.settings.backend
        self.fields = tuple(layout.tensors(dtype))
        # vLLM's LoRA layers read these.
        layer.input_size_per_partition, layer.params_dtype = inputs, dtype
        layer.output_partition_sizes, layer.output_size_per_partition = parts, sum(parts)
        # vLLM finds a compiled graph by its config alone, and the files decide our layers' forms.
        self._graph_keys = compat.compiled_graph_keys(get_current_vllm_config())
        self._graph_keys[self.prefix] = str(layout)

    def matrix(self, layer: Any) -> PackedMatrix:
        return PackedMatrix(
            self.layout, **{f: getattr(layer, SUFFIXES[f]).data for f in self.fields}
        )

    def check(self, matrix: PackedMatrix) -> None:
        check_linear(matrix, dtype=self.dtype, **self.source.settings.check_options)

    def multiply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = torch.ops.asym_moe.linear(
            x.reshape(-1, x.shape[-1]),
            *(getattr(layer, SUFFIXES[each]) if each in self.fields else None for each in _FIELDS),
            self.layout.rows,
            self.layout.element.name,
            self.layout.group_size,
            self.backend,
        ).reshape(*x.shape[:-1], self.layout.rows)
        return out if bias is None else out + bias


@register_weight_loader_v2_supported_method
class AsymLinearMethod(DenseMethod, OnOurKernel):
    is_unpacked = False  # where the kernel refused the first weights

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        element = self.stored.element.held
        rows, bits = sum(output_partition_sizes), element.bits
        self.prepare(layer, output_partition_sizes, bits, params_dtype)
        self.window = support.dense_window(self.stored, input_size, self.site.ranks)
        sizes = input_size_per_partition, output_partition_sizes
        self.set_layout(layer, self.window.layout(rows), *sizes, params_dtype)

        groups, loader = (
            len(self.group_share.groups(self.stored.group_size)),
            attributes["weight_loader"],
        )
        scale_dtype = params_dtype
        if self.stored.is_float and self.stored.format:  # whose scales are never rounded
            scale_dtype = element.scale_dtype(
                getattr(torch, self.stored.format.held_scale("float32"))
            )
        forms = {PACKED: (self.share.words, torch.int32), SCALE: (groups, scale_dtype)}
        if element.has_row_scale:
            forms[GLOBAL_SCALE] = (1, torch.float32)
        if not self.stored.symmetric:
            forms[ZERO_POINT] = (ceil_div(groups * bits, 32), torch.int32)
        for name, (count, dtype) in forms.items():
            # Of this class, vLLM shards and fuses the rows, and leaves the columns alone.
            data = torch.zeros(rows, count, dtype=dtype)
            parameter = ChannelQuantScaleParameter(data=data, output_dim=0, weight_loader=loader)
            layer.register_parameter(name, parameter)
        shape = torch.zeros(2, dtype=torch.int64)
        layer.register_parameter(SHAPE, BasevLLMParameter(data=shape, weight_loader=loader))

    def pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        """Along the groups, so that vLLM can cut at any row."""
        return pack_codes(zeros, self.share.bits)

    def process(self, layer: Any) -> None:
        weight = self._staged(layer)
        if not self.is_unpacked:
            try:
                return self._pack(layer, weight)
            except (ValueError, KernelCheckError) as error:
                self._give_up_the_kernel(error)
        pieces = (slice(start, start + 1024) for start in range(0, weight.rows, 1024))
        values = torch.cat([weight.unpack(rows).dequantize()[0].to(self.dtype) for rows in pieces])
        replace_parameter(layer, "unpacked_weight", values)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        x = self.gathered(layer, x)
        if self.is_unpacked:
            return F.linear(x, layer.unpacked_weight, bias)
        # Outside our op, so that torch.compile can merge the padding into what computes `x`.
        return self.multiply(layer, self.window.padded(x, self.rank), bias)

    def _staged(self, layer: Any) -> QuantizedWeight:
        """This rank's share, with its columns sorted by group."""
        stored, bits, scale = self.stored, self.share.bits, layer.weight_scale.data
        if stored.is_float:
            factors = layer.weight_global_scale.data[None] if stored.element.has_row_scale else None
            return weight_in_words(
                stored.element,
                layer.weight_packed.data[None],
                scale[None],
                len(self.share.columns),
                factors=factors,
                group_size=stored.group_size,
                first_column=self.share.columns.start,
            )
        if stored.symmetric:
            zero = torch.full_like(scale, 2 ** (stored.bits - 1), dtype=torch.uint8)
        else:
            zero = unpack_codes(layer.weight_zero_point.data, bits, scale.shape[1])
        size, columns = stored.group_size, self.share.columns
        if self.window.scattered:
            size, columns = GROUP_MULTIPLE, range(self.window.width)
            inputs, groups = spread(getattr(layer, GROUPS)[0], len(columns))
            scale, zero = scale[:, groups], zero[:, groups]
            codes = unpack_codes(self.sorted_codes(layer, inputs.clamp(min=0)), bits, len(columns))
            # Padding multiplies the first input, so its weight must be zero.
            words = pack_codes(codes.where(inputs >= 0, zero.repeat_interleave(size, 1)), bits)
        else:
            words = self.sorted_codes(layer) if stored.reordered else layer.weight_packed.data
        signed = (zero.short() - 2 ** (bits - 1)).to(torch.int8)
        tensors = words[None], scale[None], signed[None]
        return QuantizedWeight(*tensors, bits, size, len(columns), first_column=columns.start)

    def _pack(self, layer: Any, weight: QuantizedWeight) -> None:
        matrix = pack_linear(weight, self.layout)
        self.check(matrix)
        for field, tensor in matrix.tensors():
            replace_parameter(layer, SUFFIXES[field], tensor)
            compat.offload_again(getattr(layer, SUFFIXES[field]))

    def _give_up_the_kernel(self, error: Exception) -> None:
        if self.has_loaded:  # captured graphs would go on calling it
            raise AsymMoEError(f"{self.prefix}: {error}") from error
        self.is_unpacked = True
        self._graph_keys[self.prefix] = "unpacked"
        line = f"asym_moe unpacks dense layers such as {self.prefix}, which its kernel refuses"
        self.summary.log_once(logging.WARNING, f"{line}: {error}", key=type(error).__name__)
