"""Fit scales into float16, the only type that AutoAWQ has for them."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.formats.base import CheckpointError
from vllm_asym_moe.tools.export_awq.plan import Conversion

_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
NEGLIGIBLE = 2.0**-8  # of the mean scale of the same matrix
# A code lies at most 15 from its zero point, and float16's subnormals are 2**-24 apart.
LARGEST_ROUNDING_ERROR = 15 * 2.0**-25


def check_scales(
    checkpoint: Checkpoint, conversions: list[Conversion], round_all_tiny: bool
) -> int:
    """Refuse inexact scales before anything is written. Returns how many will be rounded."""
    problems: dict[str, str] = {}
    rounded, only_tiny = 0, True
    for conversion in conversions:
        suffix, rows = conversion.spec.format.scale, conversion.rows
        scale = conversion.tensor(checkpoint, suffix)[rows.start : rows.stop].float()
        inexact = (scale.half() != scale) | ~scale.isfinite()
        if not inexact.any():
            continue
        # A group of zeros, which often has a tiny scale, is the same with any finite one.
        finite, tiny = scale.half().isfinite(), scale.abs() < _SMALLEST_NORMAL
        if finite.all():
            inexact &= _has_nonzero_weight(conversion.read(checkpoint))
        else:
            inexact = ~finite
        roundable = tiny & (round_all_tiny | (scale.abs() <= NEGLIGIBLE * scale.abs().mean()))
        rounded += int((inexact & roundable).sum())
        if (refused := inexact & ~roundable).any():
            only_tiny &= bool(tiny[refused].all())
            row, group = refused.nonzero()[0].tolist()
            name = conversion.module.tensor_name(suffix)
            problems[name] = (
                f"{name} holds {scale[row, group].item():.9g} in row {rows[row]}, "
                "and AutoAWQ's scales must be finite float16 numbers."
            )
    if problems:
        advice = (
            "Some scales are too small for float16, and not negligible. --round-tiny-scales "
            f"rounds them, and moves no weight by more than {LARGEST_ROUNDING_ERROR:.1e}."
        )
        raise CheckpointError(*[advice] * only_tiny, *problems.values())
    return rounded


def with_tiny_scales_rounded(weight: Codes) -> Codes:
    scale = weight.scale.float()
    return replace(weight, scale=scale.half().float().where(scale.abs() < _SMALLEST_NORMAL, scale))


def _has_nonzero_weight(weight: Codes) -> torch.Tensor:
    """bool [N, groups]"""
    steps = replace(weight, scale=torch.ones_like(weight.scale)).dequantize(torch.int8)[0]
    size = weight.group_size or steps.shape[1]
    return F.pad(steps, (0, -steps.shape[1] % size)).unflatten(1, (-1, size)).ne(0).any(-1)
