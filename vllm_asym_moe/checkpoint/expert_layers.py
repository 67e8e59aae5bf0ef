"""Describe one layer of experts: its sizes, its schemes, and what is wrong with it."""

import math
from collections import Counter
from collections.abc import Iterator

from vllm_asym_moe.checkpoint.modules import ExpertLayer, Module
from vllm_asym_moe.checkpoint.names import PROJECTIONS
from vllm_asym_moe.checkpoint.schemes import SchemeFinder
from vllm_asym_moe.formats.base import BIAS, WEIGHT, Format, WeightScheme, is_plain
from vllm_asym_moe.formats.config import QuantConfig
from vllm_asym_moe.formats.experts import (
    FUSED_SPELLINGS,
    ROLES,
    SPELLINGS,
    ExpertSchemes,
    expert_classes,
    partial_problem,
    rotation_problem,
)

MAX_EXPERTS = 65_536


class ExpertDescriber:
    def __init__(self, config: QuantConfig, finder: SchemeFinder, uniform: bool) -> None:
        """`uniform`: all experts of a layer have one size, as in nearly every family."""
        self._config, self._finder, self._uniform = config, finder, uniform
        self._classes = expert_classes(config)

    def describe(self, layer: ExpertLayer) -> list[str]:
        """Fill in `layer`, and return its problems."""
        quantized = [module for module in layer.modules if self._finder.is_quantized(module)]
        self._measure(layer)
        if layer.experts > MAX_EXPERTS:
            return [f"{layer.prefix} is past the limit of {MAX_EXPERTS:,} experts."]
        if stranger := next((module for module in layer.modules if not module.roles), None):
            known = f"is not a projection that we know: those are called {', '.join(PROJECTIONS)}"
            return [f"{stranger.name} {known}."] if quantized else []
        if 0 < len(quantized) < len(layer.modules):
            plain = next(each for each in layer.modules if not self._finder.is_quantized(each))
            return [partial_problem(layer.prefix, quantized[0].name, plain.name)]
        if turned := next(filter(self._is_transposed, quantized), None):
            return [
                f"{turned.name} stacks its experts transposed, which the plugin does not decode. "
                "Serve the model without it, or use an export that saves each expert by itself."
            ]

        format = self._config.format
        suffix = format.codes if quantized else WEIGHT
        problems = [*_gaps(layer, suffix), *_wrong_heights(layer, format)]
        for module in layer.modules:
            size = (layer.intermediate * len(module.roles), layer.hidden)
            size = size[::-1] if "down" in module.roles else size
            if quantized:
                problems += self._assign(
                    layer, module, size if self._uniform and all(size) else None
                )
            elif self._uniform and module.is_matrix and not module.stacked:
                problems += _plain_problems(module, size)
        if quantized and not problems:
            layer.schemes = _schemes(layer)
            problems += self._lost_zero_points(layer)
        return problems

    def _measure(self, layer: ExpertLayer) -> None:
        votes = {role: Counter[int]() for role in ("up", "down")}
        for module in layer.modules:
            side, format = (
                votes["down" if "down" in module.roles else "up"],
                self._finder.format_of(module),
            )
            for suffix in dict.fromkeys((format.codes, format.scale, WEIGHT)):
                if suffix in module.tensors and len(shape := module.shape(suffix)) == 2:
                    plain = is_plain(suffix, module.tensors[suffix].torch_dtype)
                    rows = (
                        shape[0]
                        if plain or suffix == WEIGHT != format.codes
                        else format.rows(suffix, shape)
                    )
                    side.update([rows // max(len(module.roles), 1)] if rows is not None else [])
        layer.intermediate, layer.hidden = (
            max(side, key=side.__getitem__, default=0) for side in votes.values()
        )
        layer.experts = max(map(_experts_up_to, layer.modules))

    def _is_transposed(self, module: Module) -> bool:
        """As ModelOpt stores Llama 4's: the last axis of codes and scales is the rows."""
        format = self._finder.format_of(module)
        if not module.stacked or format.rows_axis or format.codes_dtype != "uint8":
            return False
        shapes = [module.shape(s) for s in (format.codes, format.scale) if s in module.tensors]
        return [*map(len, shapes)] == [2, 2] and shapes[0][1] == shapes[1][1]

    def _assign(
        self, layer: ExpertLayer, module: Module, size: tuple[int, int] | None
    ) -> list[str]:
        problems = self._finder.assign(module, size, _spellings(layer, module), self._classes)
        if self._config.transforms and any(
            self._config.is_transformed(name, self._classes) for name in _spellings(layer, module)
        ):
            problems.append(rotation_problem(module.name))
        if (spec := module.spec) and not spec.scheme.unsupported:
            problems += [
                f"{entry.name} is no tensor of an expert in {spec.scheme}."
                for suffix, entry in module.tensors.items()
                if not (suffix.startswith(WEIGHT) or suffix == BIAS or spec.scheme.holds(suffix))
            ]
        return problems

    def _lost_zero_points(self, layer: ExpertLayer) -> Iterator[str]:
        """A weight without them is symmetric only if the config sets it apart from the others."""
        assert layer.schemes is not None
        if len({scheme.symmetric for scheme in layer.schemes.distinct}) == 1:
            return
        kinds: dict[object, dict[bool, Module]] = {}
        for module in layer.modules:
            assert module.scheme is not None
            named = next(self._config.ranked(_spellings(layer, module), self._classes), None)
            kind = kinds.setdefault((module.leaf, module.scheme.grouping, named), {})
            kind.setdefault(module.scheme.symmetric, module)
        for kind in kinds.values():
            if len(kind) == 2:
                name = kind[True].tensor_name(self._config.format.zero)
                yield f"{name} is missing: {kind[False].name} has one, under the same config."


def _plain_problems(module: Module, size: tuple[int, int]) -> Iterator[str]:
    if (found := module.shape(WEIGHT)) != size:
        yield f"{module.tensor_name(WEIGHT)} is {list(found)}, and its layer's are {list(size)}."


def _experts_up_to(module: Module) -> int:
    if module.expert is not None:
        return module.expert + 1
    return max(
        (entry.shape[0] for entry in module.tensors.values() if len(entry.shape) == 3), default=0
    )


def _spellings(layer: ExpertLayer, module: Module) -> Iterator[str]:
    """What a config may call the module."""
    role, parent = ROLES.index(module.roles[0]), module.name.rpartition(".")[0]
    yield module.name
    yield from (f"{parent}.{each[role]}" for each in (*SPELLINGS, *FUSED_SPELLINGS))
    yield from (f"{layer.prefix}.{each[role]}" for each in FUSED_SPELLINGS)
    yield from (f"{layer.prefix}.0.{each[role]}" for each in SPELLINGS if module.stacked)
    yield layer.prefix


def _gaps(layer: ExpertLayer, suffix: str) -> Iterator[str]:
    """The first missing projection."""
    roles = ROLES[0 if layer.gated else 1 :]
    held = {(module.expert, role) for module in layer.modules for role in module.roles}
    names = {role: module.leaf for module in layer.modules for role in module.roles}
    stacked = any(module.stacked for module in layer.modules)
    gaps = (
        (expert, role)
        for expert in ([None] if stacked else range(layer.experts))
        for role in roles
        if (expert, role) not in held
    )
    if gap := next(gaps, None):
        expert, role = gap
        name = names.get(role, SPELLINGS[0][ROLES.index(role)])
        yield (
            f"{layer.prefix}{'' if stacked else f'.{expert}'}.{name}.{suffix} is missing: "
            f"each of the layer's {layer.experts} experts needs one."
        )


def _wrong_heights(layer: ExpertLayer, format: Format) -> Iterator[str]:
    """Of stacks. One scale for the tensor may stand for all of theirs."""
    stacked = any(module.stacked for module in layer.modules)
    for module in layer.modules if stacked else ():
        for suffix, entry in module.tensors.items():
            is_scale = suffix in (format.scale, format.tensor_scale) and math.prod(entry.shape) > 1
            if (is_scale or len(entry.shape) == 3) and entry.shape[0] != layer.experts:
                yield f"{entry.name} stacks {entry.shape[0]} experts, not {layer.experts}."


def _schemes(layer: ExpertLayer) -> ExpertSchemes:
    rows: dict[str, dict[int, WeightScheme]] = {role: {} for role in ROLES}
    for module in layer.modules:
        assert module.scheme is not None
        experts = range(layer.experts) if module.expert is None else [module.expert]
        for role in module.roles:
            rows[role].update(dict.fromkeys(experts, module.scheme))
    by_role = {
        role: tuple(row[e] for e in range(layer.experts)) for role, row in rows.items() if row
    }
    return ExpertSchemes(by_role)
