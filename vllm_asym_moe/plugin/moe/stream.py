"""Experts' tensors on their way from the files to the model's own loader.

They leave as one tensor for each expert and projection, under `pack-quantized` names, as every
model knows them. For our own layers they keep their format, so that only their rank converts them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from vllm_asym_moe.checkpoint.names import PROJECTIONS, ExpertName, separate_projections
from vllm_asym_moe.formats.base import BIAS, REDOWNLOAD, WEIGHT, WeightSpec, is_plain
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    PACK_QUANTIZED,
    SHAPE,
    packed_zero_points,
)
from vllm_asym_moe.formats.experts import ROLES
from vllm_asym_moe.plugin.claims import ExpertsClaim
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.support import OWN_STACKING, STACKS_ONLY


def reads(claims: Sequence[ExpertsClaim]) -> bool:
    """Whether we check these experts' tensors. Others pass untouched."""
    return bool(claims and claims[0].schemes and not claims[0].schemes.unsupported)


def passes_loader(claims: Sequence[ExpertsClaim]) -> bool:
    """Whether the tensors go past the model's loader, which would not know them."""
    if not (reads(claims) and (family := claims[0].source.model_type) in STACKS_ONLY):
        return False
    return bool(claims[0].method) or family not in OWN_STACKING


def load_into(layer: Any, claim: ExpertsClaim, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """What `convert` gives, through the layer's own loader."""

    def own_name(name: str) -> str:
        expert, leaf, suffix = name.split(".")[-3:]
        return f"{expert}.{claim.projections[ROLES.index(PROJECTIONS[leaf][0])]}.{suffix}"

    list(layer.load_weights((own_name(name), tensor) for name, tensor in tensors))


def convert(
    name: str, found: ExpertName, suffix: str, tensor: torch.Tensor, claims: Sequence[ExpertsClaim]
) -> Iterator[tuple[str, torch.Tensor]]:
    """`claims` are the layers at the tensor's place: one, but for models that deal experts out."""
    schemes = claims[0].schemes if claims else None
    roles = PROJECTIONS.get(found.projection)
    if suffix == SHAPE and (len(claims) != 1 or (schemes and not roles)):
        return
    if not (schemes and roles and reads(claims)):
        is_codes = suffix == WEIGHT and not is_plain(suffix, tensor.dtype)
        if is_codes and claims and all(claim.schemes is None for claim in claims):
            raise AsymMoEError(f"{name} is quantized, and the running model's experts are not")
        yield name, tensor
        return

    row = schemes.by_role.get(roles[0], schemes.by_role["up"])
    # ERNIE-VL numbers its experts for images, which are narrower, after those for text.
    claim = claims[min((found.expert or 0) // len(row), len(claims) - 1)]
    pieces = [(found.expert or 0, tensor)]
    if found.expert is None and suffix != SHAPE:  # one scale may stand for the whole stack
        pieces = list(
            enumerate(tensor.reshape(1).expand(len(row)) if tensor.numel() == 1 else tensor)
        )
    for expert, piece in pieces:
        if expert >= len(row) and len(claims) == 1:
            raise AsymMoEError(
                f"the checkpoint holds an expert {expert} for {claim.prefix}, but the model's "
                f"config gives it {len(row)}. {REDOWNLOAD}"
            )
        spec = WeightSpec(row[expert % len(row)], *claim.size(roles[0]))
        whole = replace(spec, rows=2 * spec.rows, fused=True) if len(roles) == 2 else spec
        is_wanted = suffix in spec.required or (suffix == BIAS and claim.has_bias)
        if not is_wanted or is_plain(suffix, piece.dtype):
            _check_unused(name, suffix, piece, whole, claim)
            continue
        if len(roles) == 2 or not claim.method:  # our own loader checks what reaches it
            whole.check(name, suffix, piece, claim.source.dtype)
        served = spec.format.renamed(suffix, PACK_QUANTIZED)
        if (
            claim.source.model_type in OWN_STACKING
            and found.expert is not None
            and not passes_loader(claims)
        ):
            piece = piece if claim.method else _for_vllm(suffix, piece, whole)
            yield (name if served == suffix else name.removesuffix(suffix) + served), piece
            continue
        parts: Sequence[torch.Tensor] = [piece]
        if len(roles) == 2:
            with reported(about=name):
                parts = spec.format.split_rows(suffix, piece, spec, claim.interleaved)
        for leaf, part in zip(separate_projections(found.projection), parts, strict=True):
            part = part if claim.method else _for_vllm(suffix, part, spec)
            yield f"{found.prefix}.{expert}.{leaf}.{served}", part


def _for_vllm(suffix: str, tensor: torch.Tensor, spec: WeightSpec) -> torch.Tensor:
    tensor = spec.format.pack_quantized(suffix, tensor, spec)
    return packed_zero_points(tensor, spec.scheme.bits) if suffix == spec.format.zero else tensor


def _check_unused(
    name: str, suffix: str, tensor: torch.Tensor, spec: WeightSpec, claim: ExpertsClaim
) -> None:
    """Leaving the tensor out must change nothing."""
    if suffix == WEIGHT:
        raise AsymMoEError(
            f"{name} is stored unquantized, but its layer was built for {spec.scheme}. "
            "If that is meant, add these experts to the config's ignore list"
        )
    if suffix == BIAS:
        if tensor.any():
            raise AsymMoEError(
                f"{name} is not zero, but vLLM builds this model's experts without a bias. "
                "Use a vLLM release whose model has one"
            )
    elif not spec.is_unused(suffix):
        raise AsymMoEError(f"{name} is no tensor of an expert in {spec.scheme}. {REDOWNLOAD}")
    elif suffix in (SHAPE, spec.format.group_index, spec.format.zero):
        spec.check(name, suffix, tensor)
