"""A model's commonest layers, from the headers of its checkpoint."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import LANGUAGE, PROJECTIONS
from vllm_asym_moe.formats.base import CheckpointError, WeightScheme
from vllm_asym_moe.tools.bench.dense_cases import (
    ATTENTION_OUTPUT,
    DENSE_NAMES,
    QKV,
    SHARED_DOWN,
    SHARED_GATE_UP,
    Model,
)
from vllm_asym_moe.tools.dense_layers import (
    FUSED_QKV,
    DenseWeight,
    head_counts,
    plain_layers,
    size_of,
)
from vllm_asym_moe.tools.layer_shape import LayerShape, shape_of_experts

_ATTENTION = re.compile(r"(self_)?att(n|ention)|mixer")
_ATTENTION_ROLES = {
    **{name: role for role in "qkvo" for name in (f"{role}_proj", f"w{role}")},
    **dict.fromkeys(FUSED_QKV, "qkv"),
    "dense": "o",
}
_Dense = tuple[DenseWeight, WeightScheme | None]


def stored_model(checkpoint: Checkpoint) -> Model:
    """Raises CheckpointError if our kernels serve none of its MoE layers."""
    experts = _commonest_experts(checkpoint)
    found: dict[str, Counter[_Dense]] = defaultdict(Counter)
    for block in _blocks(checkpoint):
        for name, layer in _dense_layers(checkpoint, block):
            found[name][layer] += 1
    layers = {name: found[name].most_common(1)[0][0] for name in DENSE_NAMES if name in found}
    weights = {name: weight for name, (weight, _) in layers.items()}
    schemes = {name: scheme for name, (_, scheme) in layers.items()}
    plain, narrow = list(plain_layers(checkpoint)), checkpoint.quant_config.narrow_inputs
    return Model(experts, weights or None, schemes, plain, checkpoint.model_config, narrow)


def _commonest_experts(checkpoint: Checkpoint) -> LayerShape:
    shapes, reasons = Counter[LayerShape](), list(checkpoint.problems)
    for prefix, layer in checkpoint.expert_layers.items():
        if layer.schemes and checkpoint.towers.place_of(prefix).tower == LANGUAGE:
            if reason := layer.schemes.unsupported:
                reasons.append(f"The plugin's kernels do not serve these experts: {reason}.")
            else:
                shapes[shape_of_experts(checkpoint, layer)] += 1
    if not shapes:
        raise CheckpointError(reasons[0] if reasons else "The checkpoint has no quantized experts.")
    return shapes.most_common(1)[0][0]


def _blocks(checkpoint: Checkpoint) -> list[dict[str, Module]]:
    """The matrices of each attention block and each shared expert, by role."""
    blocks: dict[str, dict[str, Module]] = defaultdict(dict)
    for name, module in checkpoint.dense.items():
        if not module.is_matrix or checkpoint.towers.place_of(name).tower != LANGUAGE:
            continue
        parent = name.rpartition(".")[0]
        kind = parent.rpartition(".")[2]
        if "shared" in kind and module.leaf in PROJECTIONS:
            blocks[parent]["_".join(PROJECTIONS[module.leaf])] = module
        elif _ATTENTION.fullmatch(kind) and module.leaf in _ATTENTION_ROLES:
            blocks[parent][_ATTENTION_ROLES[module.leaf]] = module
    return list(blocks.values())


def _dense_layers(
    checkpoint: Checkpoint, block: Mapping[str, Module]
) -> Iterator[tuple[str, _Dense]]:
    """As vLLM fuses them. Latent attention has no k, and some layers use k as v."""
    counts = head_counts(checkpoint.model_config)
    if "q" in block and "k" in block:
        yield QKV, _fused([block["q"], block["k"], block.get("v", block["k"])], counts)
    elif "qkv" in block:
        whole, scheme = _fused([block["qkv"]], counts)
        parts = tuple(whole.parts[0] * count // sum(counts) for count in counts)
        yield QKV, (whole._replace(parts=parts or whole.parts), scheme)
    if "o" in block:
        yield ATTENTION_OUTPUT, _fused([block["o"]], counts[:1])
    if inputs := [block[role] for role in ("gate", "up", "gate_up") if role in block]:
        yield SHARED_GATE_UP, _fused(inputs)
    if "down" in block:
        yield SHARED_DOWN, _fused([block["down"]])


def _fused(modules: Sequence[Module], heads: tuple[int, ...] = ()) -> _Dense:
    """The load unpacks parts that are not quantized alike, so they have no scheme."""
    parts, columns = zip(*map(size_of, modules), strict=True)
    alike = len({module.scheme for module in modules}) == 1
    return DenseWeight(parts, columns[0], heads), modules[0].scheme if alike else None
