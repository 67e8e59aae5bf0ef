"""A checkpoint's tensors, grouped into modules, and its experts into layers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from sys import intern

from vllm_asym_moe.checkpoint.headers import TensorEntry
from vllm_asym_moe.checkpoint.names import PROJECTIONS, expert_name, split_name
from vllm_asym_moe.formats.base import WEIGHT, Shape, WeightScheme, WeightSpec
from vllm_asym_moe.formats.experts import ExpertSchemes

_EMBEDDING = re.compile(r"embed_tokens\w*|\w*embeddings?|wte")
_ROUTER = re.compile(r".*\.(gate|router(\.\w+)?)")


@dataclass(slots=True)
class Module:
    name: str
    tensors: dict[str, TensorEntry] = field(default_factory=dict)  # by suffix
    expert: int | None = None
    roles: tuple[str, ...] = ()  # of an expert's projection: gate, up or down
    stacked: bool = False  # its tensors hold every expert, on their first axis
    scheme: WeightScheme | None = None  # None: it is stored unquantized
    spec: WeightSpec | None = None  # if its format is one that we read

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_matrix(self) -> bool:
        return self.scheme is not None or (WEIGHT in self.tensors and len(self.shape(WEIGHT)) > 1)

    @property
    def is_embedding(self) -> bool:
        return _EMBEDDING.fullmatch(self.leaf) is not None

    @property
    def is_head(self) -> bool:
        return self.leaf in ("lm_head", "head", "output")

    @property
    def classes(self) -> tuple[str, ...]:
        """What a config may call a dense module, besides its name."""
        return ("Embedding",) if self.is_embedding else ("Linear",)

    @property
    def is_router(self) -> bool:
        return _ROUTER.fullmatch(self.name) is not None

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.values())

    def tensor_name(self, suffix: str) -> str:
        return self.tensors[suffix].name if suffix in self.tensors else f"{self.name}.{suffix}"

    def shape(self, suffix: str) -> Shape:
        """A tensor's shape; for stacked experts, that of one expert."""
        return self.tensors[suffix].shape[self.stacked :]


@dataclass
class ExpertLayer:
    prefix: str  # such as model.layers.0.mlp.experts
    modules: list[Module] = field(default_factory=list)
    gated: bool = True
    # What most of its tensors say.
    experts: int = 0
    hidden: int = 0
    intermediate: int = 0
    schemes: ExpertSchemes | None = None  # None: it is stored unquantized, or damaged


def group_tensors(
    tensors: Iterable[TensorEntry],
) -> tuple[dict[str, Module], dict[str, ExpertLayer]]:
    """The dense modules, which are all but routed experts, and the layers of experts."""
    modules: dict[str, Module] = {}
    for entry in tensors:
        name, suffix = split_name(entry.name)
        module = modules.get(name) or modules.setdefault(name, Module(name))
        module.tensors[intern(suffix)] = entry

    dense, layers = {}, dict[str, ExpertLayer]()
    for name, module in modules.items():
        found = expert_name(name, any(len(entry.shape) == 3 for entry in module.tensors.values()))
        if found is None:
            dense[name] = module
            continue
        module.expert, module.stacked = found.expert, found.expert is None
        module.roles = PROJECTIONS.get(module.leaf, ())
        layer = layers.get(found.prefix) or layers.setdefault(
            found.prefix, ExpertLayer(found.prefix)
        )
        layer.modules.append(module)

    # Decided for the whole model, so that a layer that has lost its gates is seen to lack them.
    gated = any("gate" in module.roles for layer in layers.values() for module in layer.modules)
    for layer in layers.values():
        layer.gated = gated
        layer.modules.sort(key=lambda module: module.expert or 0)
    return (
        {name: dense[name] for name in sorted(dense, key=_natural_order)},
        {name: layers[name] for name in sorted(layers, key=_natural_order)},
    )


def _natural_order(name: str) -> list[str]:
    """Puts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]
