"""Decide how a dense layer, an embedding or an output head is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_asym_moe.checkpoint.headers import read_tensor
from vllm_asym_moe.checkpoint.model_config import ties_embeddings
from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import DRAFT, ENCODER, Place
from vllm_asym_moe.core.reordering import column_order
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.plugin import compat, support
from vllm_asym_moe.plugin.claims import DenseClaim
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.matching import Matcher
from vllm_asym_moe.plugin.source import Source

_OWN_INPUTS = "input_size_per_partition"
# For models that declare no mapping of their own.
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_MISTRAL = {"qkv_proj": ["wq", "wk", "wv"]}  # in its own format


def claim_dense(
    layer: Any,
    prefix: str,
    source: Source,
    matcher: Matcher | None,
    fused: Mapping[str, Sequence[str]],
    configured: Callable[[], WeightScheme | None],
) -> DenseClaim:
    """`configured` gives the config's own word on the layer, for where the files have none."""
    is_table = isinstance(layer, VocabParallelEmbedding)
    modules = _find(layer, prefix, matcher, {**_FUSED, **fused}) if matcher else []
    ranks = 1 if is_table else layer.input_size // vars(layer).get(_OWN_INPUTS, layer.input_size)
    if not modules and not (matcher and matcher.knows(prefix)):
        return DenseClaim(source, prefix, configured(), ranks=ranks)
    if not modules and matcher and not is_table:
        modules = matcher.by_shape(prefix, layer.output_size, layer.input_size)
        if len({module.scheme for module in modules}) > 1:
            scheme = configured()
            modules = [module for module in modules if module.scheme == scheme]

    schemes = list(dict.fromkeys(module.scheme for module in modules))
    claim = DenseClaim(source, prefix, None, tuple(module.name for module in modules), ranks=ranks)
    if not any(schemes):
        return claim
    if refusal := support.fusion_refusal(modules):
        raise AsymMoEError(refusal)
    if schemes[0] and schemes[0].unsupported:
        return replace(claim, scheme=schemes[0])
    if len(schemes) > 1:
        return replace(claim, unpack_reason="vLLM fuses them with weights in another scheme")
    assert matcher is not None
    reasons = (_unpack_reason(layer, module, claim, matcher) for module in modules)
    reason = next(filter(None, reasons), None) or _unlike_orders(modules, source)
    return replace(claim, scheme=None if reason else schemes[0], unpack_reason=reason)


def _find(
    layer: Any, prefix: str, matcher: Matcher, fused: Mapping[str, Sequence[str]]
) -> list[Module]:
    is_table = isinstance(layer, VocabParallelEmbedding)
    columns = layer.embedding_dim if is_table else layer.input_size
    parent, dot, leaf = prefix.rpartition(".")
    for leaves in ([leaf], fused.get(leaf, []), _MISTRAL.get(leaf, [])):
        found = (matcher.by_name(parent + dot + each, columns) for each in leaves)
        if modules := [module for module in found if module is not None]:
            return modules
    return []


def _unpack_reason(layer: Any, module: Module, claim: DenseClaim, matcher: Matcher) -> str | None:
    source = claim.source
    assert module.spec is not None
    assert source.checkpoint is not None
    if not matcher.renames_alike(module):
        return "vLLM's loader knows only the names of their unquantized tensors"
    if (place := source.towers.place_of(module.name)) == Place(ENCODER, None):
        return "vLLM's models read the weight of a multimodal projector directly"
    if isinstance(layer, VocabParallelEmbedding):
        if place.tower == DRAFT:
            return "a draft model also loads the main model's into them"
        if ties_embeddings(source.checkpoint.model_config):
            return "the output head is tied to the embedding"
        if not isinstance(layer, ParallelLMHead):
            return support.embedding_unpack_reason(
                replace(module.spec, columns=layer.embedding_dim)
            )
        columns, parts = layer.embedding_dim, list[int]()
    else:
        columns, parts = layer.input_size, getattr(layer, "output_partition_sizes", [])
    built = support.dense_scheme(module.spec.scheme, compat.release())
    window = support.dense_window(built, columns, claim.ranks, [module.spec.rows, *parts])
    if window and envs.VLLM_BATCH_INVARIANT:
        return "the sums of the only kernel for them depend on the batch size"
    return support.unpack_reason(window)


def _unlike_orders(modules: Sequence[Module], source: Source) -> str | None:
    """The parts of a fused layer share its inputs, and as a rule their order too."""
    assert source.checkpoint is not None
    with reported():
        orders = [
            column_order(
                read_tensor(source.checkpoint.location, m.tensors[m.spec.format.group_index])
            )
            for m in modules
            if len(modules) > 1 and m.spec and m.spec.scheme.reordered
        ]
    alike = all(order.equal(orders[0]) for order in orders)
    return None if alike else "vLLM fuses them with weights whose columns are in another order"
