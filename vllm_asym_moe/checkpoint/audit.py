"""Hold each module's headers against the config, by the rules that the plugin loads with."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_asym_moe.checkpoint.config import WeightFormat
from vllm_asym_moe.checkpoint.experts import ExpertFormats
from vllm_asym_moe.checkpoint.inventory import ROLES, WEIGHT, ExpertLayer, Module, format_of_expert
from vllm_asym_moe.checkpoint.tensor_rules import PACKED, SCALE, ZERO_POINT, WeightRules

_READS_HIDDEN = re.compile(r"\.\d+\.(self_attn\.[qkv]|mlp\.(gate|up))_proj$")
_WRITES_HIDDEN = re.compile(r"\.\d+\.(self_attn\.o|mlp\.down)_proj$")


@dataclass(frozen=True)
class ExpertSizes:
    experts: int
    hidden: int
    intermediate: int


def expert_sizes(
    layer: ExpertLayer,
    formats: ExpertFormats | None,
    declared: tuple[int | None, int | None, int | None],
) -> ExpertSizes:
    """The `declared` sizes, in ExpertSizes' order; for each None, what most tensors say."""
    hidden: Counter[int] = Counter()
    intermediate: Counter[int] = Counter()
    for module in layer.modules:
        suffix = PACKED if formats else WEIGHT
        if module.leaf in ROLES and suffix in module.tensors and (shape := module.shape(suffix)):
            roles = ROLES[module.leaf]
            (hidden if "down" in roles else intermediate)[shape[0] // len(roles)] += 1
    return ExpertSizes(
        declared[0] or layer.stored_experts,
        declared[1] or max(hidden, key=hidden.__getitem__, default=1),
        declared[2] or max(intermediate, key=intermediate.__getitem__, default=1),
    )


def expert_problems(
    layer: ExpertLayer, formats: ExpertFormats | None, sizes: ExpertSizes
) -> Iterator[str]:
    if layer.quantized != (formats is not None):
        module = next(m for m in layer.modules if m.quantized == layer.quantized)
        yield _disagreement(module, formats.down[0] if formats else None)
        return
    if not all(module.leaf in ROLES for module in layer.modules):
        return  # Unquantized, under names that only the model's own loader knows.
    yield from _missing_experts(layer, sizes.experts, PACKED if formats else WEIGHT)
    for module in layer.modules:
        roles = ROLES[module.leaf]
        shape = (sizes.intermediate * len(roles), sizes.hidden)
        rows, columns = shape[::-1] if "down" in roles else shape
        if formats and not module.quantized:
            yield _disagreement(module, format_of_expert(formats, module))
        elif formats:
            rules = WeightRules(format_of_expert(formats, module), rows, columns)
            yield from weight_problems(module, rules)
        elif module.quantized:
            yield _disagreement(module, None)
        elif module.is_plain_matrix and sorted(module.shape(WEIGHT)) != sorted((rows, columns)):
            # Sorted, since some families store unquantized experts transposed.
            name, found = module.tensor_name(WEIGHT), list(module.shape(WEIGHT))
            yield f"{name} has shape {found}, but the config gives [{rows}, {columns}]."


def weight_problems(module: Module, rules: WeightRules) -> Iterator[str]:
    yield from module.problems(rules)
    entry = module.tensors.get(ZERO_POINT)
    if entry and (problem := rules.symmetry_problem(entry.dtype == "I32")):
        yield f"{module.tensor_name(ZERO_POINT)} {problem}."


def dense_rules(module: Module, stored: WeightFormat, hidden: int | None) -> WeightRules:
    """Headers do not hold a dense weight's shape, so it is inferred. Raises CheckpointError."""
    rows, words = module.packed_shape()
    if hidden and _WRITES_HIDDEN.search(module.name):
        rows = hidden
    if hidden and _READS_HIDDEN.search(module.name):
        return WeightRules(stored, rows, hidden)
    # The two packings of an odd width put different numbers of codes in the same words.
    counts = (words * 32 // stored.bits, words * (32 // stored.bits))
    options = [WeightRules(stored, rows, count) for count in counts]
    if stored.group_size and SCALE in module.tensors and len(module.shape(SCALE)) == 2:
        options.insert(0, WeightRules(stored, rows, module.shape(SCALE)[1] * stored.group_size))
    fitting = [rules for rules in options if not rules.problem(PACKED, "int32", (rows, words))]
    return next((rules for rules in fitting if not any(module.problems(rules))), fitting[0])


def plain_dense_problems(module: Module, hidden: int) -> Iterator[str]:
    shape = module.shape(WEIGHT)
    for pattern, size, side in ((_READS_HIDDEN, shape[1], "in"), (_WRITES_HIDDEN, shape[0], "out")):
        if pattern.search(module.name) and size != hidden:
            yield (
                f"{module.tensor_name(WEIGHT)} has shape {list(shape)}, "
                f"but the config's hidden size gives it {hidden} {side}puts."
            )


def dense_disagreement(module: Module, stored: WeightFormat | None, is_linear: bool) -> str | None:
    """A class target such as Linear says nothing of a tensor that may be an embedding's."""
    if module.quantized:
        return _disagreement(module, None) if stored is None else None
    return _disagreement(module, stored) if stored and is_linear else None


def _disagreement(module: Module, stored: WeightFormat | None) -> str:
    if stored is None:
        return (
            f"{module.tensor_name(PACKED)} is quantized, but the config ignores its module or "
            "does not target it. Mend the config's targets and ignore."
        )
    advice = " If it is meant to be unquantized, add it to the config's ignore."
    return (
        f"{module.tensor_name(PACKED)} is missing: the config says that this weight is {stored}."
        + (advice if WEIGHT in module.tensors else "")
    )


def _missing_experts(layer: ExpertLayer, experts: int, suffix: str) -> Iterator[str]:
    if layer.stored_experts > experts:
        yield (
            f"{layer.prefix} holds {layer.stored_experts} experts, "
            f"but config.json declares {experts}."
        )
    held = {(module.expert, role) for module in layer.modules for role in ROLES[module.leaf]}
    roles = ("gate", "up", "down")[-len(layer.projections) :]
    stacked = layer.modules[0].stacked
    # One expert past the stored ones is enough to name, whatever the config declares.
    for expert in [None] if stacked else range(min(experts, layer.stored_experts + 1)):
        for role, projection in zip(roles, layer.projections, strict=True):
            if (expert, role) not in held:
                name = projection if stacked else f"{expert}.{projection}"
                yield (
                    f"{layer.prefix}.{name}.{suffix} is missing: "
                    f"each of the layer's {experts} experts needs one."
                )
    for module in layer.modules if stacked else ():
        for entry_suffix, entry in module.tensors.items():
            if len(entry.shape) == 3 and entry.shape[0] != experts:
                name = module.tensor_name(entry_suffix)
                yield f"{name} stacks {entry.shape[0]} experts, not {experts}."
