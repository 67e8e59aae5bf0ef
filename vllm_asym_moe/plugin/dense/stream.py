"""Dense tensors on their way from the files to the model's own loader."""

from collections import Counter
from collections.abc import Collection, Iterator

import torch

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import DRAFT, LANGUAGE, SPEECH, Place
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.formats.base import WEIGHT, WeightSpec
from vllm_asym_moe.plugin.claims import DenseClaim
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.validation import check_loaded

_WEIGHTS_AT_ONCE = 2**24


class DenseStream:
    """Drops tensors that play no part, and unpacks the modules that vLLM built unquantized."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        claims: Collection[DenseClaim],
        built: Collection[Place],
        dtype: torch.dtype,
    ) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self._waiting: dict[str, dict[str, torch.Tensor]] = {}
        packed = {name for claim in claims if claim.scheme for name in claim.modules}
        self._unpacked = {
            name
            for name, module in checkpoint.dense.items()
            if module.scheme and not module.scheme.unsupported and name not in packed
            if _is_wanted(checkpoint.towers.place_of(name), built)
        }
        reasons = {name: claim.unpack_reason for claim in claims for name in claim.modules}
        self._announce({name: reasons.get(name) for name in sorted(self._unpacked)})

    def convert(
        self, name: str, module: Module, suffix: str, tensor: torch.Tensor
    ) -> Iterator[tuple[str, torch.Tensor]]:
        spec, format = module.spec, self._checkpoint.quant_config.format
        if module.scheme is None and suffix == format.codes:
            raise AsymMoEError(f"{name} is quantized, and the running model's weight is not")
        if spec is None or spec.scheme.unsupported:
            yield name, tensor
        elif module.name in self._unpacked and suffix in spec.required:
            tensors = self._waiting.setdefault(module.name, {})
            tensors[suffix] = tensor.clone()  # a streaming loader uses its buffer again
            if len(tensors) == len(spec.required):
                yield (
                    f"{module.name}.{WEIGHT}",
                    self._unpack(module, self._waiting.pop(module.name)),
                )
        elif not spec.is_idle(suffix):
            yield name, tensor
        elif suffix != format.shape:
            check_loaded(name, suffix, tensor, spec, self._dtype)
        elif module.name not in self._unpacked:
            yield name, tensor  # a reload waits for it

    def finish(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for name, tensors in waiting.items():
            spec = self._checkpoint.dense[name].spec
            assert spec is not None
            lacking = next(suffix for suffix in spec.required if suffix not in tensors)
            raise AsymMoEError(
                f"the checkpoint lacks {name}.{lacking}. vLLM holds this weight unquantized, so "
                "its tensors must come in one call"
            )

    def _unpack(self, module: Module, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        spec: WeightSpec = self._checkpoint.exact_spec(module)
        for suffix, tensor in tensors.items():
            check_loaded(module.tensor_name(suffix), suffix, tensor, spec, self._dtype)
        weight = tensors[spec.format.codes].new_empty(spec.rows, spec.columns, dtype=self._dtype)
        step = max(1, _WEIGHTS_AT_ONCE // spec.columns)
        for start in range(0, spec.rows, step):
            rows = slice(start, start + step)
            weight[rows] = spec.format.decode(tensors, spec, rows).dequantize()[0]
        return weight

    def _announce(self, reasons: dict[str, str | None]) -> None:
        for reason, count in Counter(reasons.values()).items():
            logger.warning(
                "asym_moe unpacks %d dense weights to %s, such as %s, because %s",
                count,
                str(self._dtype).removeprefix("torch."),
                next(name for name in reasons if reasons[name] == reason),
                reason or "vLLM builds their layers unquantized",
            )


def _is_wanted(place: Place, built: Collection[Place]) -> bool:
    """Another pipeline stage's layers are not, nor are a target model's by its draft."""
    if place.tower in (LANGUAGE, DRAFT) and place.layer is not None:
        return place in built
    return place.tower == LANGUAGE or (
        place.tower != SPEECH and any(each.tower == place.tower for each in built)
    )
