"""The `asym_moe` quantization config: which checkpoints and layers we take."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.platforms import current_platform

from vllm_asym_moe.checkpoint.config import (
    Quantization,
    has_zero_points,
    is_compressed_tensors,
    parse_quantization,
    with_group_formats,
)
from vllm_asym_moe.checkpoint.experts import expert_formats
from vllm_asym_moe.checkpoint.stock import check_reordering, loader_obstacle
from vllm_asym_moe.plugin import NAME, compat
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.summary import Summary

_PRESHARDED_FORMATS = ("sharded_state", "runai_streamer_sharded")


class AsymMoEConfig(CompressedTensorsConfig):
    """vLLM's compressed-tensors config, but for the experts.

    `get_name` stays "compressed-tensors", because model code branches on it. The modules that
    serve are imported only once a layer is built, so a model that we do not take never loads them.
    """

    quantization: Quantization
    summary: Summary
    _model_type = ""
    _wants_w1 = False

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant == NAME:  # also a draft model, which inherits the name
            return NAME if is_compressed_tensors(hf_quant_cfg) else None
        by_default = user_quant is None and current_platform.is_rocm()
        return NAME if by_default and has_zero_points(hf_quant_cfg) else None

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        # vLLM asks only when config.json has no quantization section.
        raise AsymMoEError(
            "this checkpoint is not quantized: its config.json has no quantization_config. "
            f"Serve it without --quantization {NAME}"
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AsymMoEConfig":
        with reported():
            quantization = parse_quantization(config)
            check_reordering(quantization, compat.release())
        # What is left of sparsity after parse_quantization is zeros in dense weights.
        dense = {**config, "sparsity_config": None, "ignore": list(quantization.ignore)}
        dense["config_groups"] = with_group_formats(config)
        ours = (each.obstacle for each in quantization.targets.values() if each.obstacle)
        about = ", and ".join([*list(ours)[:1], "vLLM cannot read the quantization config"])
        with reported(Exception, about=about):
            self = super().from_config(dense)
        self.quantization, self.summary = quantization, Summary()
        return self

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """Rename our patterns from the checkpoint's modules to vLLM's, by vLLM's own rules."""
        super().apply_vllm_mapper(hf_to_vllm_mapper)

        def renamed(targets: dict[str, Any], ignore: Any) -> tuple[dict[str, Any], list[str]]:
            scratch = CompressedTensorsConfig(targets, list(ignore), self.quant_format)
            scratch.apply_vllm_mapper(hf_to_vllm_mapper)
            return scratch.target_scheme_map, scratch.ignore

        ours = self.quantization
        targets, ignore = renamed(dict(ours.targets), ours.ignore)
        pairs = (renamed(dict.fromkeys(names), skipped) for names, skipped in ours.transforms)
        transforms = [(list(names), skipped) for names, skipped in pairs]
        self.quantization = replace(ours, targets=targets, ignore=ignore, transforms=transforms)

    def get_cache_scale_mapper(self) -> Any:
        """The one hook through which a config may rename the tensors that vLLM loads."""
        from vllm.model_executor.models.utils import WeightsMapper

        renames = compat.tensor_renames(self._model_type, self._wants_w1)
        return super().get_cache_scale_mapper() | WeightsMapper(orig_to_new_regex=renames)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        load_format = get_current_vllm_config().load_config.load_format
        if load_format in _PRESHARDED_FORMATS:
            raise AsymMoEError(
                f"--load-format {load_format} holds weights in another kernel's layout. "
                "Load the original checkpoint instead"
            )
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        return super().get_quant_method(layer, prefix)

    def get_scheme(self, layer: torch.nn.Module, layer_name: str | None = None) -> Any:
        from vllm_asym_moe.plugin.dense.scheme import checked

        with reported(ValueError, NotImplementedError, about=f"vLLM cannot serve {layer_name}"):
            return checked(super().get_scheme(layer, layer_name), self.summary)

    def _experts_method(self, layer: Any, prefix: str) -> Any:
        from vllm_asym_moe.plugin.moe import fallback as handover
        from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

        names = compat.projection_names(layer)
        model_config = get_current_vllm_config().model_config
        self._model_type = model_config.hf_text_config.model_type if model_config else ""
        self._wants_w1 = names[0] == "w1"

        with reported():
            count = layer.moe_config.num_logical_experts
            formats = expert_formats(self.quantization, prefix, names, count)
        if formats is None:
            return UnquantizedFusedMoEMethod(layer.moe_config)
        if obstacle := loader_obstacle(self._model_type, formats.distinct):
            raise AsymMoEError(obstacle)
        if reason := formats.obstacle or handover.deployment_obstacle(layer):
            stock = super().get_quant_method
            return handover.hand_over(layer, formats, reason, stock, self.summary)
        return AsymMoEMethod(layer.moe_config, formats, self.summary)
