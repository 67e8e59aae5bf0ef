"""What the tests of `"dense": "int8"` share."""

import torch
import torch.nn.functional as F

from vllm_asym_moe.plugin.claims import claim_of
from vllm_asym_moe.plugin.dense.int8 import Int8LinearMethod


def int8(**others):
    """As an option of `job`."""
    return {"additional_config": {"asym_moe": {"dense": "int8", **others}}}


def is_rounded(layer):
    return isinstance(getattr(claim_of(layer), "method", None), Int8LinearMethod)


def rounded(model):
    return {name: layer for name, layer in model.module.named_modules() if is_rounded(layer)}


def rounding_error(layer, weight):
    """Of the worst weight that the layer multiplies by, as a share of what rounding allows.

    That is half a step of 255 over the widest group, and the roundings to the model's dtype.
    """
    rows, columns = weight.shape
    dtype, device = layer.params_dtype, layer.weight_exponent.device
    served = layer.quant_method.apply(layer, torch.eye(columns, dtype=dtype).to(device)).cpu().T
    groups = F.pad(weight.double(), (0, -columns % 64)).view(rows, -1, 64)
    span = groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
    allowed = span.repeat_interleave(64, 1)[:, :columns] * (0.51 / 255 + torch.finfo(dtype).eps / 2)
    error = (served.double() - weight.double()).abs() / (allowed + 1e-30)
    return float(error.nan_to_num(torch.inf).max())
