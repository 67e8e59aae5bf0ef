"""What only a tensor's values can show. Shapes and dtypes are in checkpoint/tensor_rules.py."""

import torch

from vllm_asym_moe.checkpoint.tensor_rules import (
    BIAS,
    GROUP_INDEX,
    SCALE,
    SHAPE,
    ZERO_POINT,
    WeightRules,
)
from vllm_asym_moe.plugin.errors import REDOWNLOAD, AsymMoEError

UNQUANTIZED = "weight"


def check_tensor(
    name: str, suffix: str, tensor: torch.Tensor, rules: WeightRules, dtype: torch.dtype
) -> None:
    """For a tensor that will be used. `dtype` is the one that the model computes in."""
    if problem := rules.problem(suffix, tensor.dtype, tensor.shape):
        raise AsymMoEError(f"{name} {problem}. {REDOWNLOAD}")
    if tensor.is_meta:
        return
    if suffix in (SCALE, BIAS):
        largest = tensor.abs().max()
        if not largest.isfinite():
            raise AsymMoEError(f"{name} holds {largest.item()}, not finite numbers. {REDOWNLOAD}")
        if dtype == torch.float16 and largest.item() > torch.finfo(dtype).max:
            raise AsymMoEError(
                f"{name} holds {largest.item():g}, and float16 ends at 65504. "
                "Serve with --dtype bfloat16"
            )
    elif suffix == ZERO_POINT and tensor.dtype == torch.int8:
        low, high, limit = int(tensor.min()), int(tensor.max()), 2 ** (rules.format.bits - 1)
        if low < -limit or high >= limit:
            raise AsymMoEError(
                f"{name} runs from {low} to {high}, but {rules.format} zero points lie between "
                f"{-limit} and {limit - 1}. {REDOWNLOAD}"
            )


def check_unused(name: str, suffix: str, tensor: torch.Tensor, rules: WeightRules) -> None:
    """For a tensor that the config gives no part: leaving it out must change nothing."""
    if suffix == UNQUANTIZED:
        raise AsymMoEError(
            f"{name} is stored unquantized, but the config makes it {rules.format}. "
            "If that is meant, add these experts to the config's ignore list"
        )
    if suffix == ZERO_POINT and (problem := rules.symmetry_problem(tensor.dtype == torch.int32)):
        raise AsymMoEError(f"{name} {problem}")
    if tensor.is_meta:
        return
    shape = [rules.out_features, rules.in_features]
    # A stacked or fused tensor's shape arrives in pieces, which tell nothing.
    if suffix == SHAPE and tensor.shape == (2,) and tensor.tolist() != shape:
        problem = f"says {tensor.tolist()}, but the model's config makes the weight {shape}"
    elif suffix == GROUP_INDEX and (tensor.diff() < 0).any():
        problem = "reorders the columns, but the config does not say actorder: group"
    elif suffix == BIAS and tensor.any():
        raise AsymMoEError(
            f"{name} is not zero, but vLLM builds this model's experts without a bias. "
            "Use a vLLM release whose model has one"
        )
    elif suffix == ZERO_POINT and tensor.any():
        problem = "is not zero, but the config says symmetric: true"
    else:
        return
    raise AsymMoEError(f"{name} {problem}. {REDOWNLOAD}")
