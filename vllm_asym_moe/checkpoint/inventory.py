"""A checkpoint's tensors, grouped into modules, and its experts into layers."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vllm_asym_moe.checkpoint.config import CheckpointError, Quantization, WeightFormat
from vllm_asym_moe.checkpoint.experts import ExpertFormats, expert_formats
from vllm_asym_moe.checkpoint.reader import DTYPES, TensorEntry
from vllm_asym_moe.checkpoint.tensor_rules import (
    BIAS,
    GROUP_INDEX,
    PACKED,
    SCALE,
    SHAPE,
    ZERO_POINT,
    WeightRules,
)

WEIGHT = "weight"
QUANTIZED_SUFFIXES = (PACKED, SCALE, ZERO_POINT, SHAPE, GROUP_INDEX)

# What each family calls the projections, and the roles that a name covers.
ROLES = {
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "gate_up_proj": ("gate", "up"),
    "w1": ("gate",),
    "w3": ("up",),
    "w2": ("down",),
    "w13": ("gate", "up"),
    "input_linear": ("gate", "up"),
    "output_linear": ("down",),
}
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.+)")
_BARE_PARAMETER = re.compile(r"(.*\bexperts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
_BARE_SUFFIXES = {suffix.removeprefix("weight_"): suffix for suffix in QUANTIZED_SUFFIXES}


@dataclass
class Module:
    name: str
    tensors: dict[str, TensorEntry] = field(default_factory=dict)  # by suffix
    tensor_names: dict[str, str] = field(default_factory=dict)  # by suffix
    expert: int | None = None
    stacked: bool = False  # its tensors hold every expert, on their first axis

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def quantized(self) -> bool:
        return not self.tensors.keys().isdisjoint(QUANTIZED_SUFFIXES)

    @property
    def is_plain_matrix(self) -> bool:
        return not self.quantized and WEIGHT in self.tensors and len(self.shape(WEIGHT)) > 1

    @property
    def is_embedding(self) -> bool:
        return self.leaf in ("embed_tokens", "embeddings", "word_embeddings", "wte")

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.values())

    def tensor_name(self, suffix: str) -> str:
        return self.tensor_names.get(suffix, f"{self.name}.{suffix}")

    def shape(self, suffix: str) -> tuple[int, ...]:
        """A tensor's shape; for stacked experts, that of one expert."""
        return self.tensors[suffix].shape[1 if self.stacked else 0 :]

    def packed_shape(self) -> tuple[int, ...]:
        """Rows and words of the codes. Raises CheckpointError unless they are a matrix."""
        name = self.tensor_name(PACKED)
        if PACKED not in self.tensors:
            raise CheckpointError(f"{name} is missing.")
        if len(shape := self.shape(PACKED)) != 2 or 0 in shape:
            raise CheckpointError(f"{name} has shape {list(shape)}, which is not a matrix.")
        return shape

    def problems(self, rules: WeightRules) -> Iterator[str]:
        """How the tensors differ from what the plugin's loader demands."""
        for suffix in rules.required:
            if suffix not in self.tensors:
                yield f"{self.tensor_name(suffix)} is missing: an {rules.format} weight needs it."
        if PACKED in self.tensors and WEIGHT in self.tensors:
            yield f"{self.tensor_name(WEIGHT)} is stored beside its quantized form. Remove one."
        for suffix in (PACKED, SCALE, ZERO_POINT, BIAS):
            if entry := self.tensors.get(suffix):
                dtype = DTYPES[entry.dtype][0] if entry.dtype in DTYPES else entry.dtype
                if problem := rules.problem(suffix, dtype, self.shape(suffix)):
                    each = ", for each expert," if self.stacked else ""
                    yield f"{self.tensor_name(suffix)}{each} {problem}."


@dataclass
class ExpertLayer:
    prefix: str  # as vLLM names it, such as model.layers.0.mlp.experts
    modules: list[Module] = field(default_factory=list)
    gated: bool = True

    @property
    def quantized(self) -> bool:
        return any(module.quantized for module in self.modules)

    @property
    def stored_experts(self) -> int:
        first = self.modules[0]
        if first.stacked:
            return max(first.tensors.values(), key=lambda entry: len(entry.shape)).shape[0]
        return 1 + max(module.expert or 0 for module in self.modules)

    @property
    def projections(self) -> tuple[str, ...]:
        """The names (gate, up, down), or (up, down), as one expert's own tensors would be named."""
        if any(module.leaf in ("w1", "w2", "w3", "w13") for module in self.modules):
            return ("w1", "w3", "w2")
        return ("gate_proj", "up_proj", "down_proj")[0 if self.gated else 1 :]

    def formats(self, quantization: Quantization) -> ExpertFormats | None:
        """The plugin's own verdict on this layer. Raises CheckpointError."""
        if stranger := next((m for m in self.modules if m.quantized and m.leaf not in ROLES), None):
            raise CheckpointError(
                f"{stranger.name} is not a projection that we know: "
                f"those are called {', '.join(ROLES)}"
            )
        return expert_formats(quantization, self.prefix, self.projections, self.stored_experts)


@dataclass
class Inventory:
    dense: dict[str, Module] = field(default_factory=dict)  # everything but routed experts
    expert_layers: dict[str, ExpertLayer] = field(default_factory=dict)

    def modules(self) -> Iterator[Module]:
        yield from self.dense.values()
        for layer in self.expert_layers.values():
            yield from layer.modules


def take_inventory(tensors: Mapping[str, TensorEntry]) -> Inventory:
    modules: dict[str, Module] = {}
    for tensor_name, entry in tensors.items():
        name, suffix = _split_tensor_name(tensor_name)
        module = modules.get(name) or modules.setdefault(name, Module(name))
        module.tensors[suffix] = entry
        module.tensor_names[suffix] = tensor_name

    inventory = Inventory()
    for name in sorted(modules, key=natural_order):
        module = modules[name]
        if one_expert := _ONE_EXPERT.fullmatch(name):
            prefix, module.expert = one_expert[1], int(one_expert[2])
        elif module.leaf in ROLES and any(len(e.shape) == 3 for e in module.tensors.values()):
            prefix = name.rpartition(".")[0].removesuffix(".experts") + ".experts"
            module.stacked = True
        else:
            inventory.dense[name] = module
            continue
        inventory.expert_layers.setdefault(prefix, ExpertLayer(prefix)).modules.append(module)

    # Decided for the whole model, so that a layer that has lost its gates is seen to lack them.
    layers = inventory.expert_layers.values()
    if not any("gate" in ROLES.get(m.leaf, ()) for layer in layers for m in layer.modules):
        for layer in layers:
            layer.gated = False
    return inventory


def format_of_expert(formats: ExpertFormats, module: Module) -> WeightFormat:
    return getattr(formats, ROLES[module.leaf][0])[module.expert or 0]


def natural_order(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def _split_tensor_name(name: str) -> tuple[str, str]:
    """Stacked experts may be bare parameters: experts.down_proj, experts.down_proj_scale."""
    module, _, suffix = name.rpartition(".")
    if "_proj" in suffix and (bare := _BARE_PARAMETER.fullmatch(name)):
        module, suffix = bare[1], bare[2] or WEIGHT
        return module, _BARE_SUFFIXES.get(suffix, suffix)
    return module, suffix
