"""Which of the config's schemes a module is stored in.

Its tensors decide whether it is quantized, and as a rule their shapes fit one scheme. Only where
they fit several are the config's patterns consulted.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.formats.base import (
    BIAS,
    WEIGHT,
    Format,
    Shape,
    WeightScheme,
    WeightSpec,
    is_plain,
)
from vllm_asym_moe.formats.config import QuantConfig

_NARROW_DTYPES = ("I8", "F8_E4M3")
# ModelOpt's and Quark's, with which a layer is more than its weight.
_BEYOND_WEIGHTS = ("pre_quant_scale", "input_rotation", "svdquant_lora_a")
Size = tuple[int, int]
_Forms = tuple[tuple[str, str, Shape], ...]  # each tensor's suffix, dtype and shape


class _Fit(NamedTuple):
    """How a module's tensors compare with one scheme."""

    scheme: WeightScheme
    spec: WeightSpec | None
    misshapen: dict[str, str]  # a problem for each suffix
    missing: list[str]


class SchemeFinder:
    def __init__(self, config: QuantConfig) -> None:
        self._config, self._format, self._schemes = config, config.format, config.schemes
        self._by_dtype = {
            each.format.codes_dtype: each.format for each in self._schemes if each.format
        }
        self._fits: dict[tuple[_Forms, Size | None, bool], list[_Fit]] = {}  # most are alike

    def is_quantized(self, module: Module) -> bool:
        format, weight = self._format, module.tensors.get(WEIGHT)
        if weight is None:
            return any(each in module.tensors for each in (format.codes, format.scale, format.zero))
        has_codes = format.codes in module.tensors
        if format.codes == WEIGHT:
            has_codes = len(weight.shape) > 1 and not is_plain(WEIGHT, weight.torch_dtype)
        narrow = weight.dtype in _NARROW_DTYPES and len(weight.shape) > 1
        return narrow or has_codes or format.scale in module.tensors

    def format_of(self, module: Module) -> Format:
        """One that has the shapes of its tensors, if it is quantized."""
        codes = module.tensors.get(self._format.codes)
        return self._by_dtype.get(codes.torch_dtype, self._format) if codes else self._format

    def is_undeclared_fp8(self, module: Module) -> bool:
        """As it is left where the experts of an FP8 model were quantized afterwards."""
        weight = module.tensors.get(WEIGHT)
        if weight is None or weight.dtype != "F8_E4M3":
            return False
        declared = (s for s in self._schemes if s.is_float and s.bits == 8 and s.symmetric)
        return not any((each.format or self._format).scale in module.tensors for each in declared)

    def assign(
        self, module: Module, size: Size | None, spellings: Iterable[str], classes: Collection[str]
    ) -> list[str]:
        """Set a quantized module's scheme and spec, and return its problems.

        `size` is the weight's rows and columns, if they are known. `spellings` and `classes` are
        what the config may call the module.
        """
        forms = tuple(
            (s, entry.torch_dtype, module.shape(s)) for s, entry in module.tensors.items()
        )
        if (fits := self._fits.get(key := (forms, size, len(module.roles) == 2))) is None:
            fits = self._fits[key] = self._compare(*key)
        possible = [fit for fit in fits if not fit.misshapen] or fits
        chosen, problems = possible[0], list[str]()
        if len(possible) > 1:
            ranked = self._config.ranked(spellings, classes)
            chosen, problems = self._choose(module, possible, ranked)
        module.scheme, module.spec = chosen.scheme, chosen.spec
        each = ", for each expert," if module.stacked else ""
        problems += [
            f"{module.tensor_name(suffix)} is missing: a weight in {chosen.scheme} needs it."
            for suffix in chosen.missing
        ]
        return problems + [
            f"{module.tensor_name(suffix)}{each} {problem}."
            for suffix, problem in chosen.misshapen.items()
        ]

    def _choose(
        self, module: Module, possible: list[_Fit], ranked: Iterator[WeightScheme]
    ) -> tuple[_Fit, list[str]]:
        # A symmetric scheme gives way to its twin where there are zero points. Without them it
        # does not win by that alone, since they may have been lost.
        has_zero_points = (
            self._format.zero in module.tensors and not self.format_of(module).always_stores_zero
        )
        by_scheme = {fit.scheme: fit for fit in possible}
        if has_zero_points:
            twins = {s: replace(s, symmetric=False) for s in by_scheme if s.symmetric}
            by_scheme |= {s: by_scheme[twin] for s, twin in twins.items() if twin in by_scheme}
        distinct = list({fit.scheme: fit for fit in by_scheme.values()}.values())
        if len(distinct) > 1 and (named := next(filter(None, map(by_scheme.get, ranked)), None)):
            return named, []
        first, *others = [f for f in distinct if f.scheme.symmetric != has_zero_points] or distinct
        if not others or first.misshapen or first.missing:
            return first, []
        return first, [
            f"{module.name} fits both {first.scheme} and {others[0].scheme}, and the config "
            "targets it with neither. Add its name to the targets of its own group."
        ]

    def _compare(self, forms: _Forms, size: Size | None, fused: bool) -> list[_Fit]:
        """With the schemes that store such tensors, the closest first."""
        dtypes = {suffix: dtype for suffix, dtype, _ in forms}
        stored_as = dtypes.get(self._format.codes) or dtypes.get(WEIGHT)
        unread = [scheme for scheme in self._schemes if scheme.format is None]
        read = [s for s in self._schemes if s.format and stored_as in (None, s.format.codes_dtype)]
        if read or not unread:
            fits = [_closest(scheme, forms, size, fused) for scheme in read or self._schemes]
            return sorted(fits, key=lambda fit: len(fit.misshapen) + len(fit.missing))
        alike = [scheme for scheme in unread if _holder(scheme) == stored_as]
        missing = [] if self._format.scale in dtypes else [self._format.scale]
        return [_Fit(scheme, None, {}, missing) for scheme in alike or unread]


def _closest(scheme: WeightScheme, forms: _Forms, size: Size | None, fused: bool) -> _Fit:
    assert scheme.format is not None
    shapes, codes = {suffix: shape for suffix, _, shape in forms}, scheme.format.codes
    fits = []
    for rows, columns in [size] if size else scheme.format.sizes(scheme, shapes):
        spec = WeightSpec(scheme, rows, columns, fused)
        problems = {form[0]: _problem(spec, *form) for form in sorted(forms)}
        misshapen = {suffix: problem for suffix, problem in problems.items() if problem}
        fits.append(_Fit(scheme, spec, misshapen, [s for s in spec.required if s not in shapes]))
    if not fits:
        found = {codes: f"has shape {list(shapes[codes])}"} if codes in shapes else {}
        return _Fit(scheme, None, found, [] if found else [codes])
    # The codes are trusted over the rest: a wrong group size is the commoner fault.
    return min(fits, key=lambda fit: (len(fit.misshapen), _blames_width(fit, codes, shapes)))


def _holder(scheme: WeightScheme) -> str:
    """The dtype of a weight in a format that we do not read."""
    if scheme.is_float:
        return "float8_e4m3fn" if scheme.bits == 8 else "uint8"
    return "int8"


def _blames_width(fit: _Fit, codes: str, shapes: dict[str, Shape]) -> bool:
    if codes not in fit.misshapen or fit.spec is None or len(shapes[codes]) != 2:
        return False
    return fit.spec.rows == fit.spec.format.rows(codes, shapes[codes])


def _problem(spec: WeightSpec, suffix: str, dtype: str, shape: Shape) -> str | None:
    if suffix == BIAS or spec.scheme.holds(suffix):
        return spec.form_problem(suffix, dtype, shape)
    if suffix == WEIGHT:
        return "is stored beside a quantized weight's tensors. Remove one or the other"
    if suffix in _BEYOND_WEIGHTS:
        return "changes what the layer computes, which the plugin does not decode"
    if suffix.startswith(WEIGHT) and not spec.scheme.unsupported:
        return f"is no tensor of a weight in {spec.scheme}. Use the config that it was saved with"
    return None
