"""The weight loader of every expert parameter: check each tensor, and stage this rank's share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vllm_asym_moe.core.reordering import column_order
from vllm_asym_moe.formats.base import BIAS, REDOWNLOAD
from vllm_asym_moe.formats.compressed_tensors.tensors import GROUP_INDEX, PACK_QUANTIZED, PACKED
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.load import LayerLoad
from vllm_asym_moe.plugin.moe.host import host_of
from vllm_asym_moe.plugin.moe.staging import Projection

# gpt-oss's loader passes gate and up as one tensor, under shard ids of its own.
_GATE_UP = "gpt_oss_w13"
_ALIASES = {"gpt_oss_w2": "w2"}


class _Piece(NamedTuple):
    """One tensor of one expert."""

    tensor: torch.Tensor
    suffix: str  # in the checkpoint's own format, as is the tensor
    parameter: torch.Tensor
    shard_id: str
    expert: int  # physical


class ExpertLoader:
    """Holds no reference to the layer, which would keep vLLM's reload records alive."""

    def __init__(
        self,
        layer: Any,
        projections: Mapping[str, Projection],  # by shard id
        dtype: torch.dtype,
        current_load: Callable[[], LayerLoad],
    ) -> None:
        moe = layer.moe_config
        self.layer_name, self.projections, self.dtype = layer.layer_name, projections, dtype
        self.scale_dtypes: dict[str, torch.dtype] = {}  # by matrix; fixed by the first repack
        self._current_load, self._num_physical = current_load, moe.num_experts
        self._local_index = layer.expert_map_manager.map_global_to_local  # -1 on another rank
        self._has_bias, self._interleaved = moe.has_bias, moe.activation.value == "swigluoai"

    def local_experts(self) -> list[int]:
        """The physical expert at each local index."""
        experts = {self._local_index(expert): expert for expert in range(self._num_physical)}
        return [experts[index] for index in sorted(experts) if index >= 0]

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
            elif 0 <= expert_id < self._num_physical and self._local_index(expert_id) < 0:
                # Another rank's. A layerwise update may have repacked this layer already.
                return False if return_success else None
            else:
                pieces = [(expert_id, loaded_weight)]
            load = self._current_load()
            with load.owner.dropped_on_failure(), reported():
                for expert, tensor in pieces:
                    self._load(load, _Piece(tensor, suffix, param, shard_id, expert))
            return bool(pieces) if return_success else None

        load_expert_tensor.supports_moe_loading = True  # type: ignore[attr-defined]
        return load_expert_tensor

    def lacking(self, load: LayerLoad) -> Iterator[str]:
        for expert in self.local_experts():
            for shard_id, projection in self.projections.items():
                for suffix in self._required(projection, expert):
                    if (expert, shard_id) not in load.arrived[suffix]:
                        yield self._name(expert, projection, suffix)

    def _load(self, load: LayerLoad, piece: _Piece) -> None:
        tensor, suffix, param, shard_id, expert = piece
        if shard_id not in self.projections and shard_id != _GATE_UP:
            raise AsymMoEError(f"{self.layer_name} has no projection for shard {shard_id!r}")
        if not 0 <= expert < self._num_physical:
            raise AsymMoEError(
                f"the checkpoint holds an expert {expert} for {self.layer_name}, but the model's "
                f"config gives it {self._num_physical}. {REDOWNLOAD}"
            )
        shard_ids = ("w1", "w3") if shard_id == _GATE_UP else (shard_id,)
        projection = self.projections[shard_ids[0]]
        spec = projection.spec(self.logical(expert))
        suffix = PACK_QUANTIZED.renamed(suffix, spec.format)
        name = self._name(expert, projection, suffix)
        if suffix not in self._required(projection, expert):
            raise AsymMoEError(f"{name} is no tensor of an expert in {spec.scheme}. {REDOWNLOAD}")
        load.arrived[suffix].update((expert, each) for each in shard_ids)
        if param.is_meta:
            # A layerwise reload counts what would be copied, to tell when the layer is whole.
            for each in shard_ids:
                share = self.projections[each].region(param)[0]
                share.copy_(torch.empty_like(share))
            return

        whole = replace(spec, rows=2 * spec.rows, fused=True) if shard_id == _GATE_UP else spec
        whole.check(name, suffix, tensor, self.dtype)
        if suffix == spec.format.scale and not spec.scheme.element.byte_scale:
            scale = spec.format.pack_quantized(suffix, tensor, whole)
            self._fit_scale_dtype(load, param, projection.matrix, name, scale)
        tensors: tuple[torch.Tensor, ...] = (tensor,)
        if shard_id == _GATE_UP:
            with reported(about=name):
                tensors = spec.format.split_rows(suffix, tensor, spec, self._interleaved)
        for each, own in zip(shard_ids, tensors, strict=True):
            self._stage(load, _Piece(own, suffix, param, each, expert))

    def _stage(self, load: LayerLoad, piece: _Piece) -> None:
        """Put a checked tensor where it waits to be repacked, once its orders are known."""
        tensor, suffix, param, shard_id, expert = piece
        projection, logical = self.projections[shard_id], self.logical(expert)
        scratch: dict[Any, Any] = load.scratch
        spec = projection.spec(logical)
        served = spec.format.renamed(suffix, PACK_QUANTIZED)
        # Down's inputs are gate and up's outputs, so sorting their rows spares down a gather.
        sorts_rows = shard_id != "w2" and served != GROUP_INDEX
        needs = [
            ("order", expert, each)
            if sorts and self.projections[each].schemes[logical].reordered
            else None
            for each, sorts in (("w2", sorts_rows), (shard_id, served == PACKED))
        ]
        if any(key and key not in scratch for key in needs):
            # A streaming loader uses its buffer again.
            scratch.setdefault(("waiting", expert), []).append(
                piece._replace(tensor=tensor.clone())
            )
            return

        # Made once for all experts: a view costs as much as a small copy.
        view = ("view", param.data_ptr(), param.dtype, shard_id, served, spec.scheme)
        if view not in scratch:
            memory = host.behind(param) if (host := host_of(load.layer)) else param
            scratch[view] = projection.staged(memory, served, spec.scheme)
        target = scratch[view][self._local_index(expert)]
        if any(needs) or spec.format.rows_axis:  # so that the GPU moves the codes about
            tensor = tensor.to(param.device)
        tensor = spec.format.pack_quantized(suffix, tensor, spec)
        if served == GROUP_INDEX:
            scratch["order", expert, shard_id] = target.copy_(column_order(tensor))
            for waiting in scratch.pop(("waiting", expert), ()):
                self._stage(load, waiting)
            return
        with reported(ValueError, about=self._name(expert, projection, suffix)):
            orders = map(scratch.get, needs)
            target.copy_(projection.cut(tensor, served, spec.scheme, param.device, *orders))

    def _fit_scale_dtype(
        self, load: LayerLoad, param: torch.Tensor, matrix: str, name: str, scale: torch.Tensor
    ) -> None:
        """Scales keep the checkpoint's dtype, which only its tensors tell: a cast would round."""
        holds_scales = ("scales", matrix) in load.scratch
        load.scratch["scales", matrix] = True
        dtype = torch.promote_types(scale.dtype, param.dtype) if holds_scales else scale.dtype
        dtype = self.scale_dtypes.get(matrix, dtype)  # captured graphs and kernels depend on it
        if dtype != param.dtype:
            is_free = dtype.itemsize == param.dtype.itemsize and not holds_scales
            param.data = param.data.view(dtype) if is_free else param.data.to(dtype)
        if dtype != scale.dtype and not torch.equal(scale.to(dtype).to(scale.dtype), scale):
            raise AsymMoEError(
                f"{name} is {scale.dtype}, and the running model holds these scales as {dtype}, "
                "which would round them. Start the server on the new checkpoint"
            )

    def _required(self, projection: Projection, expert: int) -> tuple[str, ...]:
        required = projection.spec(self.logical(expert)).required
        return (*required, BIAS) if self._has_bias else required

    def _name(self, expert: int, projection: Projection, suffix: str) -> str:
        return f"{self.layer_name}.{self.logical(expert)}.{projection.name}.{suffix}"
