"""A model that the plugin loaded, against the unquantized twin that vLLM loaded alone."""

import re

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from tests.plugin.int8 import is_rounded, rounding_error
from tests.plugin.ranks import process_groups, run_layer
from tests.registry.loading import from_fp8, is_fp8
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error

# vLLM makes these parameters for some quantization configs, and buffers without one.
KV_CACHE_SCALES = r"_?([qkv]|prob)_(scale|zero_point)(_cpu)?"


def differences(model, twin):
    """What differs, by name: any tensor that a module holds, or the result of a quantized layer."""
    layers, found = dict(model.module.named_modules(remove_duplicate=False)), {}
    for name, reference in twin.module.named_modules():
        layer, expected = layers.get(name), tensors_of(reference)
        if layer is None:
            found |= {f"{name}.{own}": "absent" for own in expected}
            continue
        if is_rounded(layer):
            weight = expected.pop("weight")  # all NaN in a head that a draft takes from its target
            if not (weight.isnan().all() or (gap := rounding_error(layer, weight)) <= 1):
                found[name] = f"off by {gap:.2g} of what rounding allows"
        elif is_quantized(layer):
            error = _experts_error if isinstance(layer, RoutedExperts) else _linear_error
            if not (gap := error(layer, reference, model)) < TOLERANCE[model.config.dtype]:
                found[name] = f"off by {gap:.2g}"
            expected = {
                own: t for own, t in expected.items() if not re.match("w13_|w2_|weight", own)
            }
        actual = tensors_of(layer)
        for own, tensor in expected.items():
            if own not in actual or not _same(actual[own], tensor):
                found[f"{name}.{own}"] = "differs" if own in actual else "absent"
    return found


def tensors_of(layer):
    """Its parameters, its buffers, and what it derived from them after the load."""
    held = vars(layer) | layer._parameters | layer._buffers
    return {
        name: tensor
        for name, tensor in held.items()
        if isinstance(tensor, torch.Tensor) and not re.fullmatch(KV_CACHE_SCALES, name)
    }


def is_quantized(layer):
    can_be = isinstance(layer, RoutedExperts | LinearBase | ParallelLMHead)
    return can_be and "Unquantized" not in type(layer.quant_method).__name__


def _same(actual, expected):
    """Scratch memory is NaN in both."""
    return actual.shape == expected.shape and torch.allclose(
        actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True
    )


def _linear_error(layer, reference, model):
    if is_fp8(layer):
        return relative_error(from_fp8(layer), reference.weight.double())
    x = torch.randn(4, reference.weight.shape[1]).to(model.config.dtype)
    expected = x.double() @ reference.weight.double().T
    return relative_error(layer.quant_method.apply(layer, x), expected)


def _experts_error(layer, reference, model):
    gate_up, down = reference.w13_weight.double(), reference.w2_weight.double()
    x = (4 * torch.randn(8, gate_up.shape[2])).to(model.config.dtype)  # large enough to be clamped
    ids = (torch.arange(8)[:, None] + torch.arange(reference.top_k)) % len(down)  # every expert
    routing = torch.rand(ids.shape)
    share = routing.double()[..., None]
    before, after = (share, 1) if reference.apply_router_weight_on_input else (1, share)
    hidden = (gate_up[ids] @ (x.double()[:, None] * before).expand(*ids.shape, -1)[..., None])[
        ..., 0
    ]
    if reference.moe_config.has_bias:
        hidden += reference.w13_bias[ids]
    terms = (down[ids] @ _activated(hidden, reference.moe_config)[..., None])[..., 0]
    if reference.moe_config.has_bias:
        terms += reference.w2_bias[ids]
    with process_groups():
        actual = run_layer(layer, model.vllm_config, x, routing, ids.int())
    return relative_error(actual, (terms * after).sum(1))


def _activated(x, config):
    """As vLLM's `apply_moe_activation` and its kernels define each."""
    limit, (gate, up) = config.swiglu_limit or torch.inf, x.chunk(2, -1)
    match config.activation.value:
        case "silu" | "swigluoai_uninterleave":
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + (config.swiglu_beta or 0)
            return gate * torch.sigmoid((config.swiglu_alpha or 1) * gate) * up
        case "swigluoai":
            gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
            return gate * torch.sigmoid(1.702 * gate) * (up + 1)
        case "swiglustep":
            limit = config.swiglu_limit or 7
            return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        case "situ":
            cap, up_cap = config.activation_situ_beta, config.activation_situ_linear_beta
            up = up_cap * torch.tanh(up / up_cap) if up_cap else up
            return cap * torch.tanh(gate / cap) * torch.sigmoid(gate) * up
        case "gelu":
            return F.gelu(gate) * up
        case "gelu_tanh":
            return F.gelu(gate, approximate="tanh") * up
        case "relu2_no_mul":
            return x.relu() ** 2
    raise NotImplementedError(f"Add a formula for {config.activation}.")
