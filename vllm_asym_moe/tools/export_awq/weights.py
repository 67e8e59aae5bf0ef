"""Read the source's weights with float16 scales, the only type that AutoAWQ has for them."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from vllm_asym_moe.checkpoint.config import CheckpointError
from vllm_asym_moe.checkpoint.tensor_rules import PACKED, SCALE, ZERO_POINT
from vllm_asym_moe.core.codes import Codes
from vllm_asym_moe.core.weight import QuantizedWeight
from vllm_asym_moe.tools.export_awq.plan import Conversion
from vllm_asym_moe.tools.export_awq.source import Source, first_of
from vllm_asym_moe.tools.export_awq.tensor_files import one_expert, read_tensor

_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
# A code lies at most 15 from its zero point, and float16's subnormals are 2**-24 apart.
LARGEST_ROUNDING_ERROR = 15 * 2.0**-25


@dataclass(frozen=True)
class WeightReader:
    source: Source
    round_tiny_scales: bool

    def read(self, conversion: Conversion) -> Codes:
        """The source's weight, changed only if `round_tiny_scales` allows it."""
        rules, rows = conversion.rules, conversion.rows
        tensors = {suffix: self._tensor(conversion, suffix) for suffix in rules.required}
        try:
            weight = QuantizedWeight(
                packed=tensors[PACKED],
                scale=tensors[SCALE],
                zero_point=tensors.get(ZERO_POINT),
                bits=rules.format.bits,
                group_size=rules.format.group_size,
                in_features=rules.in_features,
            ).unpack(slice(rows.start, rows.stop))
        except ValueError as error:  # The shapes have passed, so it is a plain zero point's range.
            name = conversion.module.tensor_name(ZERO_POINT)
            raise CheckpointError(f"{name}: {error}.") from error
        if not self.round_tiny_scales:
            return weight
        scale = weight.scale.float()
        return replace(weight, scale=scale.half().float().where(_is_tiny(scale), scale))

    def check_scales(self, conversions: list[Conversion]) -> int:
        """Refuse inexact scales before anything is written. Returns how many will be rounded."""
        problems: dict[str, str] = {}
        rounded, only_tiny = 0, True
        for conversion in conversions:
            rows = conversion.rows
            scale = self._tensor(conversion, SCALE)[0, rows.start : rows.stop]
            inexact = (scale.half().to(scale.dtype) != scale) | ~scale.isfinite()
            if not inexact.any():
                continue
            # A group of zeros, which often has a tiny scale, is the same with any finite one.
            inexact &= _has_nonzero_weight(self.read(conversion)) | ~scale.half().isfinite()
            if self.round_tiny_scales:
                rounded += int((inexact & _is_tiny(scale)).sum())
                inexact &= ~_is_tiny(scale)
            if inexact.any():
                only_tiny &= bool(_is_tiny(scale[inexact]).all())
                row, group = inexact.nonzero()[0].tolist()
                name = conversion.module.tensor_name(SCALE)
                problems[name] = (
                    f"{name} holds {scale[row, group].item():.9g} in row {rows[row]}, "
                    "and AutoAWQ's scales must be finite float16 numbers."
                )
        if problems:
            advice = (
                "\nThese scales are all tiny, as those of dead channels are. --round-tiny-scales "
                f"rounds them, and moves no weight by more than {LARGEST_ROUNDING_ERROR:.1e}."
            )
            raise CheckpointError(first_of([*problems.values()]) + advice * only_tiny)
        return rounded

    def _tensor(self, conversion: Conversion, suffix: str) -> torch.Tensor:
        entry = conversion.module.tensors[suffix]
        entry = entry if conversion.expert is None else one_expert(entry, conversion.expert)
        return read_tensor(self.source.folder, entry)[None]


def _is_tiny(scale: torch.Tensor) -> torch.Tensor:
    return scale.abs() < _SMALLEST_NORMAL


def _has_nonzero_weight(weight: Codes) -> torch.Tensor:
    """bool [N, groups]"""
    steps = replace(weight, scale=torch.ones_like(weight.scale)).dequantize(torch.int8)[0]
    size = weight.group_size or steps.shape[1]
    return F.pad(steps, (0, -steps.shape[1] % size)).unflatten(1, (-1, size)).ne(0).any(-1)
