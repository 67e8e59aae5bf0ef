"""The MoE method: allocate a layer's parameters, repack them once they are loaded, and run."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from vllm_asym_moe.core.cache import form_of
from vllm_asym_moe.core.layout import MatrixLayout, PackedExperts, PackedMatrix
from vllm_asym_moe.core.packing import pack_experts
from vllm_asym_moe.core.selfcheck import KernelCheckError, check_experts
from vllm_asym_moe.core.tiling.plan import Plan
from vllm_asym_moe.formats.compressed_tensors.tensors import ZERO_POINT
from vllm_asym_moe.formats.experts import ExpertSchemes
from vllm_asym_moe.plugin import compat
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.load import LayerLoad, StagedMethod, not_streamed
from vllm_asym_moe.plugin.moe.experts import AsymExperts, LayerTensors, activation_of
from vllm_asym_moe.plugin.moe.host import host_of
from vllm_asym_moe.plugin.moe.loader import ExpertLoader
from vllm_asym_moe.plugin.moe.lora import Helpers, lora_refusal
from vllm_asym_moe.plugin.moe.orders import Orders
from vllm_asym_moe.plugin.moe.placement import placement_of
from vllm_asym_moe.plugin.moe.staging import plan_share
from vllm_asym_moe.plugin.offload_plan import Layer
from vllm_asym_moe.plugin.parts import EXPONENT, OF_EXPERTS, SUFFIXES, fill_dummy, loaded_parameters

if TYPE_CHECKING:
    from vllm_asym_moe.plugin.config import AsymMoEConfig


class AsymMoEMethod(StagedMethod, FusedMoEMethodBase):
    """Not a subclass of vLLM's method, whose class name makes its loaders transpose."""

    supports_eplb = True  # every tensor of an expert is one slice of an expert-first parameter

    def __init__(
        self,
        config: "AsymMoEConfig",
        moe: Any,
        schemes: ExpertSchemes,
        scale_dtypes: dict[str, torch.dtype],
    ) -> None:
        super().__init__(moe)
        self._placement, self._stored_dtypes = placement_of(config), scale_dtypes
        self.source, self.summary, self.schemes = config.source, config.summary, schemes
        self.moe_kernel: Any = None
        self._layouts = config.experts_layouts
        self._holds_staged_tensors = False

    def create_weights(
        self, layer: Any, num_experts: int, params_dtype: torch.dtype, **_: Any
    ) -> None:
        moe, self.activation = self.moe, activation_of(self.moe)
        self.layout, projections = plan_share(moe, self.schemes, compat.projection_names(layer))
        self._layouts.add(self.layout)
        if moe.moe_parallel_config.enable_eplb and len(self._layouts) > 1:
            raise AsymMoEError(
                f"--enable-eplb needs experts of one size in every layer, and the scheme of "
                f"{layer.layer_name} differs from the layers before it. Serve without that"
            )
        self._lora = None
        if compat.takes_adapters(layer, config := get_current_vllm_config()):
            if refusal := lora_refusal(layer, config.lora_config, projections["w2"].reordered):
                raise AsymMoEError(
                    f"{layer.layer_name} cannot take LoRA adapters, because {refusal}. Serve "
                    "without that, or leave the experts out of --lora-target-modules"
                )
            self._lora = Helpers(moe, self.layout)
        self.loader = ExpertLoader(layer, projections, params_dtype, self._staging_load)
        self._count = num_experts
        self._is_deferred = not self._placement.add(layer, self.size().nbytes)
        count = 0 if self._is_deferred else num_experts
        for matrix, empty in self._empty(count, torch.get_default_device()).items():
            self._register(layer, matrix, empty)
        self.orders = Orders(layer, self.loader, num_experts)

        widening = sum(each.widening_bytes for each in projections.values())
        self.summary.schemes += self.schemes.distinct
        self.summary.moe_layers += 1
        self.summary.held_bytes += num_experts * self.layout.nbytes()
        self.summary.widening_bytes += num_experts * round(widening)

    def size(self) -> Layer:
        gate_up, down = self._empty(1, "meta").values()
        one = PackedExperts(self.layout, gate_up, down)
        return Layer(form_of(one), self._count, one.nbytes)

    def tensors(self, device: torch.device | str) -> dict[str, torch.Tensor]:
        """New ones, by their parameters' names."""
        matrices = self._empty(self._count, device).items()
        return {f"{m}_{SUFFIXES[field]}": t for m, each in matrices for field, t in each.tensors()}

    def allocate(self, layer: Any, device: torch.device) -> None:
        """If the layer was built without memory."""
        if not self._is_deferred:
            return
        tensors = host.views if (host := host_of(layer)) else self.tensors(device)
        for name, parameter in layer.named_parameters(recurse=False):
            parameter.data = tensors.get(name, parameter.data)
        with device:
            record_metadata_for_reloading(layer)

    def free(self, layer: Any) -> None:
        self._is_deferred = True
        for name in self.tensors("meta").keys() & layer._parameters.keys():
            parameter = getattr(layer, name)
            parameter.data = parameter.data.new_empty(0)

    def begin(self, layer: Any) -> None:
        if host := host_of(layer):
            host.forget()  # a sleep may have spoilt the pool

    def parameters_to_watch(self, layer: Any) -> Iterable[tuple[str, torch.Tensor]]:
        """The experts' own have a loader that counts by itself."""
        return (each for each in loaded_parameters(layer) if not each[0].startswith(OF_EXPERTS))

    def lacking(self, load: LayerLoad) -> Iterator[str]:
        return self.loader.lacking(load)

    def repack(self, layer: Any, load: LayerLoad | None) -> None:
        self._placement.settle()  # with dummy weights, nothing has asked before
        host = host_of(layer)
        with host.on_device(layer) if host else nullcontext():
            if load is None and self._is_deferred:  # vLLM found nothing to fill
                for name, parameter in layer.named_parameters(recurse=False):
                    if name.startswith(OF_EXPERTS):
                        initialize_single_dummy_weight(parameter.data)
            for name, layout in self._matrices().items() if load is None else ():
                matrix = _packed_matrix(layer, name, layout)
                fill_dummy(layout.element, matrix.codes.data, matrix.scale.data)
            self._pack(layer)
        self._holds_staged_tensors = False
        if self.moe_kernel is None and host:
            self._placement.repacked(layer)  # which makes the kernels, once it has the caches
        elif self.moe_kernel is None:
            self.make_kernel(layer)

    def _pack(self, layer: Any) -> None:
        for matrix, layout in self._matrices().items():
            self._add_exponents(layer, matrix, layout)
            scale = getattr(layer, f"{matrix}_weight_scale")
            self.loader.scale_dtypes[matrix] = scale.dtype
            compat.offload_again(scale)  # its dtype may be new

        local = [self.loader.logical(expert) for expert in self.loader.local_experts()]
        self.orders.settle(layer, local)

        experts = self.packed(layer)
        if local:
            *gate, up, down = (
                each.stacks(experts.down if each.matrix == "w2" else experts.gate_up, local)
                for each in self.loader.projections.values()
            )
            with reported(ValueError, about=f"this rank's share of {layer.layer_name}"):
                pack_experts(gate=gate[0] if gate else None, up=up, down=down, out=experts)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FusedMoEQuantConfig.make()  # as vLLM sees it, nothing needs quantizing on the way

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        kernel, expert_map = self.moe_kernel, compat.expert_map(layer)
        dispatch, on_input = kernel.prepare_finalize, layer.apply_router_weight_on_input
        # With nothing to dispatch, the modular kernel would only copy our output, as it does on
        # ROCm. The runner still reads `moe_kernel`, and here runs the shared experts itself.
        if type(dispatch) is MoEPrepareAndFinalizeNoDPEPModular:
            if on_input:
                routing = topk_weights, topk_ids, layer.global_num_experts, expert_map
                x, *_ = dispatch.prepare(x, *routing, on_input, self.moe_quant_config)
            return kernel.fused_experts.run(x, topk_weights, topk_ids, on_input)
        return kernel.apply(
            x,
            layer.w13_weight_packed,
            layer.w2_weight_packed,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=expert_map,
            apply_router_weight_on_input=on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def packed(self, layer: Any) -> PackedExperts:
        """Read anew each time, since offloading and reloading swap the parameters."""
        gate_up, down = (_packed_matrix(layer, *each) for each in self._matrices().items())
        return PackedExperts(self.layout, gate_up, down, self.orders.gathered(layer))

    def _served(self, layer: Any) -> PackedExperts:
        host = host_of(layer)
        return host.cached if host and host.cached else self.packed(layer)

    def _staging_load(self) -> LayerLoad:
        if self.load is None:
            raise not_streamed(self.loader.layer_name)
        self._holds_staged_tensors = True
        return self.load

    def _tensors(self, layer: Any) -> LayerTensors:
        if self._holds_staged_tensors:
            raise AsymMoEError(
                f"{layer.layer_name} got new weights that were never repacked. "
                "Update weights through vLLM's reload_weights"
            )
        return LayerTensors(
            self._served(layer), compat.expert_map(layer), self.orders.of_channels(layer)
        )

    def _matrices(self) -> dict[str, MatrixLayout]:
        return {"w13": self.layout.gate_up, "w2": self.layout.down}

    def _empty(self, count: int, device: torch.device | str) -> dict[str, PackedMatrix]:
        """With the scales' dtype that the load has shown, or else that the headers foretell."""
        dtypes, bias = self._stored_dtypes | self.loader.scale_dtypes, self.moe.has_bias
        return {
            name: PackedMatrix.empty(each, count, dtypes.get(name, self.loader.dtype), device, bias)
            for name, each in self._matrices().items()
        }

    def _register(self, layer: Any, matrix: str, empty: PackedMatrix) -> None:
        held = {SUFFIXES[field]: each for field, each in empty.tensors() if field != "exponent"}
        symmetric = all(each.symmetric for each in self.schemes.distinct)
        for suffix, tensor in held.items():
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            attributes: dict[str, Any] = {"weight_loader": self.loader.weight_loader(suffix)}
            if suffix == ZERO_POINT and symmetric:
                attributes["weight_loader_numel"] = 0  # a reload must not wait for them
            set_weight_attrs(parameter, attributes)
            layer.register_parameter(f"{matrix}_{suffix}", parameter)

    def _add_exponents(self, layer: Any, matrix: str, layout: MatrixLayout) -> None:
        """Registered late, because a reload waits for every parameter that it found at first."""
        spec = layout.tensor_specs(self.loader.dtype).get("exponent")
        if spec and not hasattr(layer, name := f"{matrix}_{EXPONENT}"):
            codes, (shape, dtype) = layer.w2_weight_packed, spec
            replace_parameter(layer, name, codes.data.new_empty(len(codes), *shape, dtype=dtype))

    def checked_plan(self, layer: Any, experts: PackedExperts) -> Plan | None:
        return check_experts(
            experts,
            dtype=self.loader.dtype,
            top_k=self.moe.experts_per_token,
            activation=self.activation,
            expert_map=compat.expert_map(layer),
            lora=self._lora is not None,
            **self.source.settings.check_options,
        )

    def make_kernel(self, layer: Any) -> None:
        experts = self._served(layer)
        with reported(KernelCheckError, about=layer.layer_name):
            plan = self.checked_plan(layer, experts)
        self.summary.announce(experts.device, plan)

        self.moe_quant_config = quant_config = self.get_fused_moe_quant_config(layer)
        dispatch = maybe_make_prepare_finalize(
            moe=self.moe,
            quant_config=quant_config,
            routing_tables=compat.routing_tables(layer),
            allow_new_interface=True,
        )
        held = weakref.proxy(layer)  # a cycle would keep a deleted model's memory until gc runs
        options = {
            "activation": self.activation,
            "backend": self.source.settings.backend,
            "plan": plan,
        }
        kernels = AsymExperts(
            self.moe, quant_config, lambda: self._tensors(held), options, self._lora
        )
        self.moe_kernel = mk.FusedMoEKernel(dispatch, kernels)
        if self._lora:  # vLLM will call the kernel through a method of its own, which wants these
            layer.w13_weight, layer.w2_weight = self._lora.weights.values()


def _packed_matrix(layer: Any, matrix: str, layout: MatrixLayout) -> PackedMatrix:
    tensors: Any = {f: getattr(layer, f"{matrix}_{s}", None) for f, s in SUFFIXES.items()}
    return PackedMatrix(layout, **tensors)
