"""Synthetic layers and inputs."""

from dataclasses import replace
from typing import Any

import torch

from vllm_asym_moe.core.bitpack import ceil_div, packed_widths
from vllm_asym_moe.core.codes import group_count
from vllm_asym_moe.core.element import FP8, MXFP4, NVFP4
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.formats import modelopt, quark
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    METHOD,
    MXFP4_PACKED,
    NVFP4_PACKED,
    PACK_QUANTIZED,
)
from vllm_asym_moe.formats.floats import Float4
from vllm_asym_moe.tools.layer_shape import LayerShape

PRESETS = {
    "qwen3-30b-a3b": LayerShape(128, 8, 2048, 768),
    "qwen3-235b": LayerShape(128, 8, 4096, 1536),
    "qwen3.6-35b": LayerShape(256, 8, 2048, 512),
    "qwen3.5-122b": LayerShape(256, 8, 3072, 1024),
    "qwen3-next": LayerShape(512, 10, 2048, 512),
    "glm-4.5-air": LayerShape(128, 8, 4096, 1408),
    "minimax-m2.5": LayerShape(256, 8, 3072, 1536),
    "kimi-k2": LayerShape(384, 8, 7168, 2048),
    "gemma-4": LayerShape(128, 8, 2816, 704, activation="gelu_tanh"),
    "nemotron-3-nano": LayerShape(128, 6, 2688, 1856, gated=False, activation="relu2"),
    "nemotron-3-super": LayerShape(512, 22, 1024, 2688, gated=False, activation="relu2"),
    "gpt-oss": LayerShape(32, 4, 2880, 2880, activation="swigluoai"),
    "mixtral-8x7b": LayerShape(8, 2, 4096, 14336),
    "granite-3.1-1b-a400m": LayerShape(32, 8, 1024, 512),
}
DEFAULT_FORMAT = "int4"
FORMATS = {
    DEFAULT_FORMAT: (METHOD, WeightScheme(PACK_QUANTIZED, 4, 32, symmetric=False)),
    "nvfp4": (METHOD, NVFP4_PACKED.scheme),
    "mxfp4": (METHOD, MXFP4_PACKED.scheme),
    "modelopt-nvfp4": (modelopt.METHOD, Float4(NVFP4).scheme),
    "quark-mxfp4": (quark.METHOD, Float4(MXFP4).scheme),
    "quark-int4": (quark.METHOD, WeightScheme(quark.QuarkInt4(False, False), 4, 32, False)),
}
_E2M1_SPREAD = 2.93  # the root mean square of its values
_FP8_RANGE = 256  # below e4m3's largest value


def in_format(shape: LayerShape, name: str) -> LayerShape:
    """FP4 declares 4-bit activations, as each library's scheme of that name does."""
    method, scheme = FORMATS[name]
    return replace(shape, method=method).in_scheme(scheme, {scheme: 4} if scheme.is_float else {})


def random_weight(
    shape: LayerShape,
    rows: int,
    columns: int,
    generator: torch.Generator,
    gain: float = 1.0,
    fused_with: QuantizedWeight | None = None,
) -> QuantizedWeight:
    """Uniform codes and zero points, scaled so that an output is about `gain` times an input.

    It takes the tensor scale of `fused_with`, since vLLM's own layers keep one for all their parts.
    """
    where: dict[str, Any] = {"generator": generator, "device": generator.device}

    def words(*size: int) -> torch.Tensor:
        octets = torch.randint(256, (*size[:-1], size[-1] * 4), dtype=torch.uint8, **where)
        return octets.view(torch.int32)

    groups = group_count(columns, shape.group_size)
    if shape.element.code == "e2m1":
        return _random_float4(shape, rows, columns, where, gain, fused_with)
    if shape.element == FP8:
        return _random_float8(shape, rows, columns, where, gain)
    spread = 2**shape.bits / (12 if shape.symmetric else 6) ** 0.5  # of code - zero
    scale = (torch.rand(shape.experts, rows, groups, **where) + 0.5) / (spread * columns**0.5)
    packed = words(shape.experts, rows, packed_widths(columns, shape.bits)[0])
    zero_point = words(shape.experts, packed_widths(rows, shape.bits)[0], groups)
    if shape.format != PACK_QUANTIZED and shape.bits in (4, 8):
        zero_point |= 0x11111111  # none is 0, which readers of GPTQ disagree on
    return QuantizedWeight(
        packed=packed,
        scale=(gain * scale).to(shape.dtype),
        zero_point=None if shape.symmetric else zero_point,
        bits=shape.bits,
        group_size=shape.group_size,
        in_features=columns,
    )


def _random_float4(
    shape: LayerShape,
    rows: int,
    columns: int,
    where: dict[str, Any],
    gain: float,
    fused_with: QuantizedWeight | None,
) -> QuantizedWeight:
    size, step = (shape.experts, rows), gain / (_E2M1_SPREAD * columns**0.5)
    packed = torch.randint(256, (*size, ceil_div(columns, 2)), dtype=torch.uint8, **where)
    scale = torch.rand(*size, group_count(columns, shape.group_size), **where) + 0.5
    tensor_scale = None
    if shape.element.has_row_scale:  # which differs between experts and projections
        tensor_scale = step / (16 + 240 * torch.rand(shape.experts, **where))
        if fused_with and fused_with.tensor_scale is not None:
            tensor_scale = fused_with.tensor_scale
        scale = scale * (step / tensor_scale)[:, None, None]
    else:
        scale = (scale * step).log2().round().exp2()
    form = shape.bits, shape.group_size, columns
    stored = scale.to(shape.element.byte_scale)
    return QuantizedWeight(packed, stored, None, *form, tensor_scale=tensor_scale)


def _random_float8(
    shape: LayerShape, rows: int, columns: int, where: dict[str, Any], gain: float
) -> QuantizedWeight:
    """Scales that every form of FP8 can store: powers of two, and the same in each row."""
    codes = (2 * torch.rand(shape.experts, rows, columns, **where) - 1) * _FP8_RANGE
    groups, step = group_count(columns, shape.group_size), gain * (3 / columns) ** 0.5 / _FP8_RANGE
    scale = torch.rand(shape.experts, 1, groups, **where) * (groups > 1) + 0.5
    dtype = getattr(torch, shape.format.held_scale("float32"))
    scale = (scale * step).log2().round().exp2().to(dtype).repeat(1, rows, 1)
    return QuantizedWeight(codes.to(torch.float8_e4m3fn), scale, None, 8, shape.group_size, columns)


def random_projections(
    shape: LayerShape, generator: torch.Generator, fused: bool = False
) -> dict[str, QuantizedWeight]:
    """The keyword arguments of `pack_experts`, on the generator's device.

    With `fused`, gate and up share their tensor scales.
    """
    size = shape.intermediate, shape.hidden
    weights = {"gate": random_weight(shape, *size, generator)} if shape.gated else {}
    gate = weights.get("gate") if fused else None
    weights["up"] = random_weight(shape, *size, generator, fused_with=gate)
    return weights | {"down": random_weight(shape, shape.hidden, shape.intermediate, generator)}


def random_orders(experts: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    """int32 [experts, columns]"""
    noise = torch.rand(experts, columns, generator=generator, device=generator.device)
    return noise.argsort().int()


def random_inputs(
    shape: LayerShape, tokens: int, generator: torch.Generator, skew: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """x, topk_weights and topk_ids. Expert i is drawn in proportion to (i + 1) ** -skew."""
    device = generator.device
    x = torch.randn(tokens, shape.hidden, generator=generator, device=device).to(shape.dtype)
    weights = torch.randn(tokens, shape.top_k, generator=generator, device=device).softmax(-1)
    popularity = torch.arange(1.0, shape.experts + 1, device=device) ** -skew
    ids = torch.multinomial(popularity.expand(tokens, -1), shape.top_k, generator=generator)
    return x, weights, ids.int()
