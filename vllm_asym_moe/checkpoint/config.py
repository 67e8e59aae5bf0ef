"""Find a checkpoint's quantization config, and say how it stores each module."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.transform import TransformConfig
from compressed_tensors.utils.match import match_name

from vllm_asym_moe.core.weight import GROUP_MULTIPLE

LINEAR = ("Linear",)


class CheckpointError(ValueError):
    """The checkpoint contradicts itself, or holds a form that we do not serve."""


@dataclass(frozen=True)
class WeightFormat:
    """How one config group stores its weights."""

    bits: int
    group_size: int | None  # None: one scale a row
    symmetric: bool
    obstacle: str | None = None  # why we do not serve it; None if we do
    reordered: bool = False
    quantizes_activations: bool = False
    is_float: bool = False

    def __str__(self) -> str:
        groups = f"g{self.group_size}" if self.group_size else "channel-wise"
        if self.is_float:
            return f"float{self.bits}"
        return f"int{self.bits} {groups} {'symmetric' if self.symmetric else 'asymmetric'}"


class Patterns:
    """A `targets` or `ignore` list: module names, `re:` patterns and class names."""

    def __init__(self, entries: Collection[str]) -> None:
        self._literals = frozenset(entries)
        self._regexes = sorted(entry for entry in entries if entry.startswith("re:"))

    def match(self, name: str, classes: Collection[str] = ()) -> str | None:
        """The entry that decides, ranked as compressed-tensors did when it wrote the weights."""
        if name in self._literals:
            return name
        by_regex = next((regex for regex in self._regexes if match_name(name, regex)), None)
        return by_regex or min(self._literals.intersection(classes), default=None)


@dataclass(frozen=True)
class Quantization:
    """A parsed compressed-tensors config."""

    targets: Mapping[str, WeightFormat]
    ignore: Collection[str] = ()
    # (targets, ignore) of each transform that must be applied to activations at run time.
    transforms: list[tuple[list[str], list[str]]] = field(default_factory=list)

    def ignores(self, name: str, classes: Collection[str] = ()) -> bool:
        return self._ignore.match(name, classes) is not None

    def targets_by_name(self, name: str) -> bool:
        return self._targets.match(name) is not None

    def format_of(self, name: str, classes: Collection[str] = LINEAR) -> WeightFormat | None:
        """The format of the module `name`, or None if it is stored unquantized."""
        target = self._targets.match(name, classes)
        return None if target is None or self.ignores(name, classes) else self.targets[target]

    def is_transformed(self, name: str, classes: Collection[str] = LINEAR) -> bool:
        return any(
            targets.match(name, classes) and not ignore.match(name, classes)
            for targets, ignore in self._transforms
        )

    @cached_property
    def _targets(self) -> Patterns:
        return Patterns(self.targets)

    @cached_property
    def _ignore(self) -> Patterns:
        return Patterns(self.ignore)

    @cached_property
    def _transforms(self) -> list[tuple[Patterns, Patterns]]:
        return [(Patterns(targets), Patterns(ignore)) for targets, ignore in self.transforms]


def find_quantization_config(model_config: Mapping[str, Any]) -> Any:
    """The quantization section of a config.json, looked for in vLLM's order, or None."""
    text_config = model_config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, Mapping) else None
    places = (
        model_config.get("quantization_config"),
        nested,
        model_config.get("compression_config"),
    )
    return next((section for section in places if section is not None), None)


def is_compressed_tensors(section: Any) -> bool:
    """Never raises: vLLM asks about every model that anyone serves."""
    method = section.get("quant_method") if isinstance(section, Mapping) else None
    return str(method).lower().replace("_", "-") == "compressed-tensors"


def has_zero_points(section: Any) -> bool:
    """Whether any group holds asymmetric integer weights. Never raises."""
    groups = section.get("config_groups") if is_compressed_tensors(section) else None
    if not isinstance(groups, Mapping):
        return False
    weights = (group.get("weights") for group in groups.values() if isinstance(group, Mapping))
    return any(
        args.get("symmetric") is False and str(args.get("type", "int")).lower() == "int"
        for args in weights
        if isinstance(args, Mapping)
    )


def reorders_groups(weights: Mapping[str, Any]) -> bool:
    """Whether `actorder` scatters a group's columns, in any of its three spellings."""
    return str(weights.get("actorder")).lower() in ("group", "dynamic", "true")


def with_group_formats(section: Mapping[str, Any]) -> dict[str, Any]:
    """The config_groups of a valid section. Each that we serve says that it is pack-quantized."""

    def is_packed(group: Mapping[str, Any]) -> bool:
        has_weights = group.get("weights") is not None
        return has_weights and _weight_format(group, section.get("format"), "").obstacle is None

    return {
        name: {**group, "format": "pack-quantized"} if is_packed(group) else group
        for name, group in (section.get("config_groups") or {}).items()
    }


def parse_quantization(section: Mapping[str, Any]) -> Quantization:
    """Raises CheckpointError for a malformed config, and for weights stored sparsely."""
    sparsity = _mapping(section.get("sparsity_config") or {}, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":  # "dense" only records that zeros are there
        raise CheckpointError(
            f"sparsity_config stores the weights as {sparsity['format']!r}, "
            "and only dense storage is served"
        )
    targets: dict[str, WeightFormat] = {}
    for name, group in _mapping(section.get("config_groups") or {}, "config_groups").items():
        where = f"config_groups.{name}"
        names = _patterns(_mapping(group, where).get("targets"), f"{where}.targets")
        if group.get("weights") is not None:
            targets |= dict.fromkeys(names, _weight_format(group, section.get("format"), where))
    ignore = _patterns(section.get("ignore") or [], "ignore")
    return Quantization(targets, ignore, _online_transforms(section.get("transform_config")))


def _weight_format(group: Mapping[str, Any], top_format: Any, where: str) -> WeightFormat:
    weights = _mapping(group["weights"], f"{where}.weights")
    # Strictly, so that has_zero_points, which parses nothing, reads the same config as we do.
    for key, kind in (("num_bits", int), ("group_size", int), ("symmetric", bool)):
        if (value := weights.get(key)) is not None and type(value) is not kind:
            wanted = "true or false" if kind is bool else "a whole number"
            raise CheckpointError(f"{where}.weights.{key} must be {wanted}, not {value!r}")
    try:
        # Releases of compressed-tensors disagree on which values of actorder they parse.
        args = QuantizationArgs.model_validate({**weights, "actorder": None})
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{where}.weights is not valid: {error}") from error
    group_size = args.group_size if args.strategy == "group" else None
    obstacle = _obstacle(args, group, group.get("format") or top_format)
    return WeightFormat(
        args.num_bits,
        group_size,
        args.symmetric,
        obstacle,
        reordered=reorders_groups(weights),
        quantizes_activations=_quantizes_activations(group),
        is_float=args.type != "int",
    )


def _quantizes_activations(group: Mapping[str, Any]) -> bool:
    return bool(group.get("input_activations") or group.get("output_activations"))


def _obstacle(args: QuantizationArgs, group: Mapping[str, Any], storage: Any) -> str | None:
    if args.type != "int":
        return f"the weights are {args.num_bits}-bit floats, not integers"
    if _quantizes_activations(group):
        return "the activations are quantized too"
    if reorders_groups(group["weights"]):
        return f"actorder: {group['weights']['actorder']} scatters the columns of each group"
    # Only pack-quantized stores weight-only integers in a config that mixes formats.
    if storage not in ("pack-quantized", "mixed-precision"):
        return f"the weights are stored as {storage!r}, not as 'pack-quantized'"
    if not 2 <= args.num_bits <= 8:
        return f"the weights have {args.num_bits} bits, not 2 to 8"
    if args.dynamic:
        return "the weights' scales are dynamic"
    if args.strategy not in ("group", "channel"):
        strategy = getattr(args.strategy, "value", args.strategy)
        return f"the strategy is {strategy!r}, not 'group' or 'channel'"
    if args.strategy == "group" and args.group_size % GROUP_MULTIPLE:
        return f"the group size {args.group_size} is not a multiple of {GROUP_MULTIPLE}"
    return None


def _online_transforms(section: Any) -> list[tuple[list[str], list[str]]]:
    if not section:
        return []
    try:
        schemes = TransformConfig.model_validate(section).config_groups.values()
    except ValueError as error:
        raise CheckpointError(f"transform_config is not valid: {error}") from error
    # The other locations are already folded into the weights, or belong to attention.
    return [
        (_patterns(args.targets, "transform_config"), _patterns(args.ignore, "transform_config"))
        for scheme in schemes
        for args in scheme.apply
        if args.location in ("input", "output")
    ]


def _mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise CheckpointError(f"{where} must be an object, not {value!r}")
    return value


def _patterns(value: Any, where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        raise CheckpointError(f"{where} must be a list of strings, not {value!r}")
    for entry in value:
        try:
            match_name("", entry)
        except re.error as error:
            raise CheckpointError(f"{where} holds the bad pattern {entry!r}: {error}") from error
    return value
