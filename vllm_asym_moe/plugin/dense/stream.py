"""Dense tensors on their way from the files to the model's own loader."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import torch

from vllm_asym_moe.checkpoint.names import DRAFT, LANGUAGE, SPEECH, Place
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.formats.base import BIAS, WEIGHT, WeightScheme, WeightSpec
from vllm_asym_moe.formats.compressed_tensors.tensors import SHAPE
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.claims import DenseClaim
from vllm_asym_moe.plugin.dense.convert import converted, needs_converting, unpacked
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.source import Source
from vllm_asym_moe.plugin.validation import check_loaded


class DenseStream:
    """Drops tensors that play no part, and converts the modules that vLLM built in another form."""

    def __init__(
        self,
        source: Source,
        claims: Collection[DenseClaim],
        built: Collection[Place],
        unbiased: Collection[str],  # modules whose layer has no bias
    ) -> None:
        self._source, self._unbiased, self._release = source, unbiased, compat.release()
        self._modules = source.checkpoint.dense if source.checkpoint else {}
        self._waiting: dict[str, dict[str, torch.Tensor]] = {}
        self._specs = {name: module.spec for name, module in self._modules.items()}
        packed = {name for claim in claims if claim.scheme for name in claim.modules}
        self._unpacked = {
            name
            for name, module in self._modules.items()
            if module.scheme and not module.scheme.unsupported and name not in packed
            if _is_wanted(source.towers.place_of(name), built)
        }
        reasons = {name: claim.unpack_reason for claim in claims for name in claim.modules}
        self._announce({name: reasons.get(name) for name in sorted(self._unpacked)})

    def convert(
        self, name: str, module: str, suffix: str, tensor: torch.Tensor
    ) -> Iterator[tuple[str, torch.Tensor]]:
        scheme, spec = self._scheme_of(module), self._specs.get(module)
        is_codes = suffix == self._source.quant_config.format.codes
        if is_codes and scheme is None and module in self._modules:
            raise AsymMoEError(f"{name} is quantized, and the running model's weight is not")
        if scheme is None or scheme.unsupported:
            yield name, tensor
        elif suffix == BIAS and module in self._unbiased:  # AutoGPTQ gives every weight one
            if not tensor.is_meta and tensor.any():
                raise AsymMoEError(
                    f"{name} is not zero, but vLLM builds this layer without a bias. "
                    "Use the config.json that was saved with the weights"
                )
        elif spec and spec.is_idle(suffix) and suffix != SHAPE:
            if suffix == spec.format.group_index and module not in self._modules:
                spec = replace(spec, columns=max(tensor.numel(), 1))  # they were only a guess
            check_loaded(name, suffix, tensor, spec, self._source.dtype)
        elif not (scheme.holds(suffix) and self._is_converted(module, scheme)):
            yield name, tensor  # its shape too, for which a reload waits
        elif suffix != SHAPE:
            # A streaming loader uses its buffer again.
            self._waiting.setdefault(module, {})[suffix] = tensor.clone()
            if self._lacking(module, scheme) is None:
                yield from ((f"{module}.{s}", t) for s, t in self._whole(module, scheme))

    def finish(self) -> None:
        if module := next(iter(self._waiting), None):
            scheme = self._scheme_of(module)
            assert scheme is not None
            lacking, self._waiting = self._lacking(module, scheme), {}
            raise AsymMoEError(
                f"the checkpoint lacks {module}.{lacking}. vLLM holds this weight in another "
                "form, so its tensors must come in one call"
            )

    def _scheme_of(self, module: str) -> WeightScheme | None:
        stored = self._modules.get(module)
        return stored.scheme if stored else self._source.quant_config.scheme_of(module)

    def _is_converted(self, module: str, scheme: WeightScheme) -> bool:
        return module in self._unpacked or needs_converting(scheme)

    def _lacking(self, module: str, scheme: WeightScheme) -> str | None:
        required = scheme.required
        return next((suffix for suffix in required if suffix not in self._waiting[module]), None)

    def _whole(self, module: str, scheme: WeightScheme) -> Iterable[tuple[str, torch.Tensor]]:
        tensors, dtype = self._waiting.pop(module), self._source.dtype
        specs = self._fitting(module, scheme, tensors)
        spec = self._specs[module] = specs[0]
        for suffix, tensor in tensors.items():
            check_loaded(f"{module}.{suffix}", suffix, tensor, spec, dtype)
        if module in self._unpacked:
            return [(WEIGHT, unpacked(tensors, spec, dtype))]
        built = support.dense_scheme(scheme, self._release)
        with reported(ValueError, about=f"cannot read the zero points of {module}"):
            return converted(tensors, specs, built).items()

    def _fitting(
        self, module: str, scheme: WeightScheme, tensors: dict[str, torch.Tensor]
    ) -> list[WeightSpec]:
        """The likeliest first. Without headers, a row's last word leaves its length in doubt."""
        if (checkpoint := self._source.checkpoint) and module in self._modules:
            return [checkpoint.exact_spec(self._modules[module])]
        assert scheme.format is not None
        sizes = scheme.format.sizes(scheme, {s: tuple(each.shape) for s, each in tensors.items()})
        specs = [WeightSpec(scheme, *size) for size in sizes or [(1, 1)]]
        forms = [(suffix, each.dtype, each.shape) for suffix, each in tensors.items()]
        fitting = [spec for spec in specs if not any(spec.form_problem(*form) for form in forms)]
        return fitting or specs  # which a misshapen tensor then fails

    def _announce(self, reasons: dict[str, str | None]) -> None:
        for reason, count in Counter(reasons.values()).items():
            logger.warning(
                "asym_moe unpacks %d dense weights to %s, such as %s, because %s",
                count,
                str(self._source.dtype).removeprefix("torch."),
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
