"""The weight loader of every expert parameter: check each tensor, stage it, miss none."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from vllm_asym_moe.formats.base import BIAS, REDOWNLOAD
from vllm_asym_moe.formats.compressed_tensors.tensors import (
    PACK_QUANTIZED,
)
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.moe.placing import Arrival, Placer
from vllm_asym_moe.plugin.moe.staging import Projection
from vllm_asym_moe.plugin.validation import check_loaded

# gpt-oss's loader passes gate and up as one tensor, under shard ids of its own.
_GATE_UP = "gpt_oss_w13"
_ALIASES = {"gpt_oss_w2": "w2"}


class ExpertLoader:
    """Holds no reference to the layer, which would keep vLLM's reload records alive."""

    def __init__(
        self,
        layer_name: str,
        projections: Mapping[str, Projection],  # by shard id
        local_index: Callable[[int], int],  # of a physical expert; -1 on another rank
        num_physical: int,
        dtype: torch.dtype,
        has_bias: bool,
        interleaved: bool,
    ) -> None:
        self.layer_name, self.projections, self.dtype = layer_name, projections, dtype
        self._local_index, self._num_physical = local_index, num_physical
        self._has_bias, self._interleaved = has_bias, interleaved
        self._arrived: set[tuple[int, str, str]] = set()  # local expert, shard id, suffix
        self._placer = Placer(projections)
        self._scales_seen: set[str] = set()
        self._scale_dtypes: dict[str, torch.dtype] = {}  # fixed by the first finished load

    @property
    def is_loading(self) -> bool:
        return bool(self._arrived)

    def local_experts(self) -> list[int]:
        """The physical expert at each local index."""
        places = {self._local_index(expert): expert for expert in range(self._num_physical)}
        return [places[index] for index in sorted(places) if index >= 0]

    def logical(self, expert: int) -> int:
        """Load balancing's redundant experts start as copies of the first ones."""
        return expert % len(self.projections["w2"].schemes)

    def weight_loader(self, suffix: str) -> Callable[..., bool | None]:
        """The `weight_loader` attribute of the parameters whose name ends in `suffix`."""

        def load_expert_tensor(
            param: torch.Tensor,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool | None:
            shard_id = _ALIASES.get(shard_id, shard_id)
            if loaded_weight.ndim == 3:  # the model has picked this rank's experts itself
                experts = self.local_experts()
                if len(loaded_weight) != len(experts):
                    raise AsymMoEError(
                        f"{weight_name} stacks {len(loaded_weight)} experts, but this rank holds "
                        f"{len(experts)}. {REDOWNLOAD}"
                    )
                pieces = list(zip(experts, loaded_weight, strict=True))
            else:
                pieces = [(expert_id, loaded_weight)]
            loaded = [self._load(param, tensor, suffix, shard_id, e) for e, tensor in pieces]
            return any(loaded) if return_success else None

        load_expert_tensor.supports_moe_loading = True  # type: ignore[attr-defined]
        return load_expert_tensor

    def finish(self, scale_dtypes: Mapping[str, torch.dtype], may_be_empty: bool) -> None:
        """Raise unless every tensor of every local expert has arrived since the last call."""
        arrived, self._arrived, self._placer = self._arrived, set(), Placer(self.projections)
        missing = [
            self._name(expert, projection, suffix)
            for index, expert in enumerate(self.local_experts())
            for shard_id, projection in self.projections.items()
            for suffix in self._required(projection, expert)
            if (index, shard_id, suffix) not in arrived
        ]
        if missing and (arrived or not may_be_empty):
            others = f" and {len(missing) - 1} more of the layer's tensors" * (len(missing) > 1)
            advice = REDOWNLOAD if arrived else "vLLM's loader may not know the checkpoint's names"
            raise AsymMoEError(f"the checkpoint lacks {missing[0]}{others}. {advice}")
        self._scale_dtypes = dict(scale_dtypes)

    def _load(
        self, param: torch.Tensor, tensor: torch.Tensor, suffix: str, shard_id: str, expert: int
    ) -> bool:
        if shard_id not in self.projections and shard_id != _GATE_UP:
            raise AsymMoEError(f"{self.layer_name} has no projection for shard {shard_id!r}")
        if not 0 <= expert < self._num_physical:
            raise AsymMoEError(
                f"the checkpoint holds an expert {expert} for {self.layer_name}, but the model's "
                f"config gives it {self._num_physical}. {REDOWNLOAD}"
            )
        if (index := self._local_index(expert)) < 0:
            return False
        shard_ids = ("w1", "w3") if shard_id == _GATE_UP else (shard_id,)
        projection = self.projections[shard_ids[0]]
        spec = projection.spec(self.logical(expert))
        suffix = PACK_QUANTIZED.renamed(suffix, spec.format)  # as the checkpoint has it
        name = self._name(expert, projection, suffix)
        if suffix not in self._required(projection, expert):
            raise AsymMoEError(f"{name} is no tensor of an expert in {spec.scheme}. {REDOWNLOAD}")
        if param.is_meta or tensor.is_meta:
            # A reload's rehearsal. vLLM counts what is copied to tell when the layer is whole, and
            # would replay a plain copy without us: so copy the full share, from a new tensor.
            for each in shard_ids:
                share = self.projections[each].region(param)[index]
                share.copy_(tensor.new_empty(share.shape, device="meta"))
        elif shard_id == _GATE_UP:
            check_loaded(name, suffix, tensor, replace(spec, rows=2 * spec.rows), self.dtype)
            with reported(about=name):
                parts = spec.format.split_rows(suffix, tensor, spec, self._interleaved)
            for each, part in zip(shard_ids, parts, strict=True):
                self._stage(param, part, suffix, each, expert, index)
        else:
            self._stage(param, tensor, suffix, shard_id, expert, index)
        return True

    def _stage(
        self,
        param: torch.Tensor,
        tensor: torch.Tensor,
        suffix: str,
        shard_id: str,
        expert: int,
        index: int,
    ) -> None:
        projection = self.projections[shard_id]
        spec, name = projection.spec(self.logical(expert)), self._name(expert, projection, suffix)
        if suffix == spec.format.scale and tensor.is_floating_point():
            self._fit_scale_dtype(param, projection.matrix, tensor.dtype)
        check_loaded(name, suffix, tensor, spec, self.dtype)
        if suffix == spec.format.scale and tensor.dtype != param.dtype:
            _require_exact(name, tensor, param.dtype)
        self._arrived.add((index, shard_id, suffix))
        self._placer.place(
            Arrival(name, suffix, tensor, param, shard_id, self.logical(expert), index)
        )

    def _fit_scale_dtype(self, param: torch.Tensor, matrix: str, dtype: torch.dtype) -> None:
        """Scales keep the checkpoint's dtype, which only its tensors tell: a cast would round."""
        if matrix in self._scale_dtypes:  # captured graphs and compiled kernels depend on it now
            dtype = self._scale_dtypes[matrix]
        elif matrix in self._scales_seen:
            dtype = torch.promote_types(dtype, param.dtype)
        holds_scales = matrix in self._scales_seen
        self._scales_seen.add(matrix)
        if dtype.itemsize == param.dtype.itemsize and not holds_scales:
            param.data = param.data.view(dtype)
        elif dtype != param.dtype:
            param.data = param.data.to(dtype)

    def _required(self, projection: Projection, expert: int) -> tuple[str, ...]:
        required = projection.spec(self.logical(expert)).required
        return (*required, BIAS) if self._has_bias else required

    def _name(self, expert: int, projection: Projection, suffix: str) -> str:
        return f"{self.layer_name}.{self.logical(expert)}.{projection.name}.{suffix}"


def _require_exact(name: str, scale: torch.Tensor, held_as: torch.dtype) -> None:
    if not torch.equal(scale.to(held_as).to(scale.dtype), scale):
        raise AsymMoEError(
            f"{name} is {scale.dtype}, and the running model holds these scales as {held_as}, "
            "which would round them. Start the server on the new checkpoint"
        )
