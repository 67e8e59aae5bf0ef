"""Find the checkpoint's modules that a vLLM layer will be loaded from.

A layer's prefix is not the files' name for it: MiniMax's `block_sparse_moe` is `mlp`, and towers
have other stems. So a name is looked for within its tower and layer, by its ending.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.modules import ExpertLayer, Module
from vllm_asym_moe.checkpoint.names import LANGUAGE, Place
from vllm_asym_moe.formats.base import WEIGHT
from vllm_asym_moe.formats.compressed_tensors.tensors import GLOBAL_SCALE, PACKED, SCALE

Stored = TypeVar("Stored", Module, ExpertLayer)


class Matcher:
    def __init__(self, checkpoint: Checkpoint, mappers: Sequence[Any]) -> None:
        """`mappers` are the WeightsMappers that the model has declared, in order."""
        self._place_of, self._mappers = checkpoint.towers.place_of, mappers
        self._by_name: dict[str, Module] = {}
        self._dense: dict[Place, list[tuple[str, Module]]] = defaultdict(list)
        self._experts: dict[Place, list[tuple[str, ExpertLayer]]] = defaultdict(list)
        for prefix, layer in checkpoint.expert_layers.items():
            self._experts[self._place_of(prefix)].append((prefix, layer))
        for module in checkpoint.dense.values():
            for name in self._renamed(module.name, WEIGHT) if module.is_matrix else ():
                self._by_name[name] = module
                self._dense[self._place_of(module.name)].append((name, module))

    def experts(self, prefix: str) -> ExpertLayer | None:
        return _closest(prefix, self._experts[self._place_of(prefix)])

    def knows(self, prefix: str) -> bool:
        """Whether the files hold anything of this tower and layer."""
        return prefix in self._by_name or bool(self._dense[self._place_of(prefix)])

    def by_name(self, name: str, columns: int) -> Module | None:
        if name in self._by_name:
            return self._by_name[name]
        leaf, neighbours = name.rpartition(".")[2], self._dense[self._place_of(name)]
        namesakes = ((own, m) for own, m in neighbours if own.rpartition(".")[2] == leaf)
        return _closest(name, [(own, m) for own, m in namesakes if _has_columns(m, columns)])

    def siblings(self, prefix: str, rows: int, columns: int) -> list[Module]:
        """The modules beside a merged layer, if together they have just its rows."""
        parts = self._beside(prefix, columns)
        return parts if len(parts) > 1 and sum(map(_rows, parts)) == rows else []

    def by_shape(self, prefix: str, rows: int, columns: int) -> list[Module]:
        """For a layer whose name the files do not have: the modules that could make it up."""
        neighbours = {module.name: module for _, module in self._dense[self._place_of(prefix)]}
        wide = [m for m in neighbours.values() if _has_columns(m, columns) and not m.is_embedding]
        whole = [module for module in wide if _rows(module) == rows]
        near = self._beside(prefix, columns) or wide
        parts = [module for module in near if _rows(module) < rows and not module.is_router]
        # Too few are not its parts: those are stored as a bare parameter, and so unquantized.
        return whole or (parts if 2 * sum(map(_rows, parts)) >= rows else [])

    def in_every_layer(self, leaves: Sequence[str], columns: int) -> list[Module]:
        """For a layer with no name, which stays packed only if all of these are alike."""
        inside = (pairs for place, pairs in self._dense.items() if place.tower == LANGUAGE)
        namesakes = (module for pairs in inside for _, module in pairs if module.leaf in leaves)
        return [module for module in namesakes if _has_columns(module, columns)]

    def renames_alike(self, module: Module) -> bool:
        """Whether the model's mappers do for codes and scales what they do for a `weight`."""
        own: tuple[str, ...] = (
            (SCALE,) if module.scheme and module.scheme.is_bytes else (PACKED, SCALE)
        )
        own += (GLOBAL_SCALE,) * bool(module.scheme and module.scheme.element.has_row_scale)
        return len({self._renamed(module.name, suffix)[-1] for suffix in (WEIGHT, *own)}) == 1

    def _beside(self, prefix: str, columns: int) -> list[Module]:
        parent, neighbours = prefix.split(".")[-2:-1], self._dense[self._place_of(prefix)]
        beside = {m.name: m for own, m in neighbours if own.split(".")[-2:-1] == parent}
        return [module for module in beside.values() if _has_columns(module, columns)]

    def _renamed(self, name: str, suffix: str) -> list[str]:
        names = [f"{name}.{suffix}"]  # some mappers know only whole tensor names
        for mapper in self._mappers:
            names += mapper.apply_list(names[-1:])
        return list(dict.fromkeys(each.removesuffix(f".{suffix}") for each in names))


def _closest(name: str, candidates: Sequence[tuple[str, Stored]]) -> Stored | None:
    wanted = name.split(".")

    def likeness(candidate: tuple[str, Stored]) -> tuple[list[bool], int]:
        own = candidate[0].split(".")
        ending = [a == b for a, b in zip(wanted[::-1], own[::-1], strict=False)]
        return ending, -len(set(wanted).symmetric_difference(own))

    return max(candidates, key=likeness)[1] if candidates else None


def _rows(module: Module) -> int:
    if module.spec:
        return module.spec.rows
    return max(module.tensors.values(), key=lambda entry: entry.nbytes).shape[0]


def _has_columns(module: Module, columns: int) -> bool:
    if module.spec is None:  # bytes of 4-bit floats hide it
        return WEIGHT not in module.tensors or module.shape(WEIGHT)[-1] == columns
    spec, codes = replace(module.spec, columns=columns), module.spec.format.codes
    return spec.form_problem(codes, module.tensors[codes].torch_dtype, module.shape(codes)) is None
