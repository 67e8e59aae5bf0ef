"""Dense weights in FP8 or plain int8, with a scale for the tensor, each row or each block.

Our kernels do not multiply these. They are unpacked where vLLM's do not either.
"""

from collections.abc import Mapping

import torch

from vllm_asym_moe.core.bitpack import ceil_div
from vllm_asym_moe.formats.base import REDOWNLOAD, WEIGHT, CheckpointError, Shape, WeightScheme

# compressed-tensors' name, transformers' and DeepSeek's. Each multiplies, whatever it is called.
SCALES = ("weight_scale", "weight_scale_inv", "scale")
UNDECLARED_FP8 = WeightScheme(
    None, 8, None, True, "the config does not declare its FP8 weights", is_float=True
)


def problem(module: str, shapes: Mapping[str, Shape]) -> str | None:
    """`shapes` are by suffix."""
    suffix = next((each for each in SCALES if each in shapes), None)
    if suffix is None or WEIGHT not in shapes:
        return f"{module}.{WEIGHT if suffix else SCALES[0]} is missing: FP8 and int8 need it."
    if _block(shapes[WEIGHT], shapes[suffix]) is None:
        found, weight = list(shapes[suffix]), list(shapes[WEIGHT])
        return f"{module}.{suffix} is {found}, which fits no blocks of its 8-bit weight, {weight}."
    return None


def unpacked(
    module: str,
    tensors: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
    group_size: int | None = None,  # the config's. Shapes may also fit a power of two
) -> torch.Tensor:
    if fault := problem(module, {suffix: tuple(each.shape) for suffix, each in tensors.items()}):
        raise CheckpointError(f"{fault} {REDOWNLOAD}.")
    weight, scale = tensors[WEIGHT], next(tensors[each] for each in SCALES if each in tensors)
    block = _block(tuple(weight.shape), tuple(scale.shape))
    assert block is not None
    if group_size and scale.shape[1:] == (ceil_div(weight.shape[1], group_size),):
        block = block[0], group_size
    if scale.dtype == torch.uint8:  # powers of two, as the MX formats store them
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.float().reshape(ceil_div(len(weight), block[0]), -1)
    rows, columns = (
        torch.arange(count, device=scale.device) // size
        for count, size in zip(weight.shape, block, strict=True)
    )
    pieces = zip(weight.split(1024), rows.split(1024), strict=True)
    result = torch.cat(
        [(piece.float() * scale[own][:, columns]).to(dtype) for piece, own in pieces]
    )
    if not result.isfinite().all():
        raise CheckpointError(f"{module}.{WEIGHT} times its scales is not finite in {dtype}.")
    return result


def _block(weight: Shape, scale: Shape) -> tuple[int, int] | None:
    """The rows and columns that share a scale. The last block may be short."""
    if len(weight) != 2 or len(scale) > 2 or 0 in (*weight, *scale):
        return None
    rows, columns = map(_block_size, weight, (*scale, 1, 1))
    return (rows, columns) if rows and columns else None


def _block_size(size: int, count: int) -> int | None:
    """At most one power of two gives two or more blocks, and blocks have no other ragged size."""
    sizes = [2**exponent for exponent in range(12)] + [size // count] * (size % count == 0)
    return next((each for each in sizes if ceil_div(size, each) == count), None)
