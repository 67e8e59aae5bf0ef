"""Load given weights into vLLM's layers through their own loaders, and call them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from vllm.forward_context import set_forward_context

from vllm_asym_moe.core.bitpack import pack_codes
from vllm_asym_moe.core.layout import PackedMatrix
from vllm_asym_moe.core.reference import pieces
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.tools.layer_shape import Site
from vllm_asym_moe.tools.vllm_layers import stored
from vllm_asym_moe.tools.vllm_layers.building import build, default_dtype


@contextmanager
def loaded_copies(
    config: Any,
    site: Site,
    weights: Sequence[QuantizedWeight],
    order: torch.Tensor | None,
    count: int,
) -> Iterator[list[Callable[..., torch.Tensor]]]:
    """Layers that can be called inside this block.

    `weights` are a dense layer's one, or gate if there is one, up and down. `order` gives the
    input that each column multiplies, but for down's.
    """
    load = partial(_loaded, config, site, weights, order)
    first, more = load(), range(1, count)
    if site.of_experts:  # its kernel object holds some of the tensors
        layers = [first, *(load() for _ in more)]
    else:  # hundreds, which would take long to repack
        layers = [first, *(_with_own_tensors(first) for _ in more)]
    with set_forward_context(None, config), torch.no_grad():
        yield [partial(_run_experts if site.of_experts else _run_dense, each) for each in layers]


@contextmanager
def unquantized_copies(
    config: Any, layer: Any, matrix: PackedMatrix, count: int
) -> Iterator[list[Callable[..., torch.Tensor]]]:
    """The same for an empty 16-bit `layer`, which gets the values of `matrix`."""
    with set_forward_context(None, config), torch.no_grad():
        start, columns = 0, matrix.layout.columns
        for piece in pieces(matrix, 0):
            rows = layer.weight.data[start : start + piece.codes.shape[1]]
            start += len(rows.copy_(piece.dequantize()[0, : len(rows), :columns]))
        layer.quant_method.process_weights_after_loading(layer)
        layers = [layer, *(_with_own_tensors(layer) for _ in range(1, count))]
        yield [partial(_run_dense, each) for each in layers]


def _run_experts(layer: Any, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
    """Some FP4 kernels round the hidden size up, and vLLM then pads their inputs."""
    missing = layer.moe_config.hidden_dim - x.shape[1]
    padded = F.pad(x, (0, missing)) if missing else x
    y = layer.quant_method.apply(layer, padded, *routing, None, None)  # no shared experts
    return y[:, : x.shape[1]]


def _run_dense(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return layer.quant_method.apply(layer, x)


def _loaded(
    config: Any, site: Site, weights: Sequence[QuantizedWeight], order: torch.Tensor | None
) -> Any:
    layer = build(config, site)
    with default_dtype(site.shape.dtype), torch.no_grad():
        if site.of_experts:
            _load_experts(layer, site, weights, order)
        else:
            (tensors,) = stored.tensors(weights[0], site.shape, order)
            for suffix, tensor in tensors.items():
                if (parameter := _parameter(layer, suffix)) is not None:
                    parameter.weight_loader(parameter, tensor)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def _load_experts(
    layer: Any, site: Site, weights: Sequence[QuantizedWeight], order: torch.Tensor | None
) -> None:
    *inputs, down = weights
    if site.shape.activation == "swigluoai":
        inputs = _interleaved(*inputs)
    for shard_id, weight in [*zip(("w1", "w3"), inputs, strict=False), ("w2", down)]:
        matrix, orders = ("w2", None) if shard_id == "w2" else ("w13", order)
        for expert, tensors in enumerate(stored.tensors(weight, site.shape, orders)):
            for suffix, tensor in tensors.items():
                if (parameter := _parameter(layer, name := f"{matrix}_{suffix}")) is not None:
                    parameter.weight_loader(parameter, tensor, name, shard_id, expert)


def _parameter(layer: Any, name: str) -> Any:
    """None for a tensor that the layer does without, such as `g_idx`."""
    parameter = getattr(layer, name, None)
    return parameter if parameter is not None and parameter.numel() else None


def _interleaved(gate: QuantizedWeight, up: QuantizedWeight) -> list[QuantizedWeight]:
    """The two halves of a matrix whose rows alternate, as vLLM's swigluoai reads it."""

    def halves(*parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        octets = torch.stack([each.contiguous().view(torch.uint8) for each in parts], 2)
        return octets.view(parts[0].dtype).flatten(1, 2).chunk(2, 1)

    zeros = [
        None if gate.zero_point is None else pack_codes(zero.mT, gate.bits).mT
        for zero in halves(gate.unpack_zero(), up.unpack_zero())
    ]
    parts = zip(halves(gate.packed, up.packed), halves(gate.scale, up.scale), zeros, strict=True)
    return [replace(gate, packed=p, scale=s, zero_point=z, bias=None) for p, s, z in parts]


def _with_own_tensors(layer: Any) -> Any:
    def own(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None:
            return None
        data = copy.deepcopy(tensor.data)  # unlike clone(), it keeps any padding between rows
        parameter = torch.nn.Parameter(data, requires_grad=False)
        vars(parameter).update(vars(tensor))  # vLLM marks those that a kernel must not read
        return parameter

    twin = copy.copy(layer)
    twin._parameters = {name: own(each) for name, each in layer._parameters.items()}
    twin._buffers = {name: own(each) for name, each in layer._buffers.items()}
    return twin
