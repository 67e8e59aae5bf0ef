"""The `asym_moe` quantization config: which checkpoints we take, and how each layer is built."""

import logging
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from vllm_asym_moe.checkpoint.matching import Matcher
from vllm_asym_moe.checkpoint.names import is_host_table
from vllm_asym_moe.core.layout import ExpertsLayout
from vllm_asym_moe.formats import modelopt, quark
from vllm_asym_moe.formats.base import WeightScheme
from vllm_asym_moe.formats.compressed_tensors import config as compressed_tensors
from vllm_asym_moe.formats.compressed_tensors.tensors import PACK_QUANTIZED
from vllm_asym_moe.formats.config import Patterns, QuantConfig
from vllm_asym_moe.formats.detect import parse_section, whole_section
from vllm_asym_moe.formats.patterns import from_wildcards, wildcard_stem
from vllm_asym_moe.plugin import BY_DEFAULT, NAME, compat, support
from vllm_asym_moe.plugin.claims import DenseClaim, ExpertsClaim, claim_of
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.settings import read_settings
from vllm_asym_moe.plugin.source import PRESHARDED, Origin, Source, open_source, read_json
from vllm_asym_moe.plugin.summary import Summary

_WIDE_INPUTS = "asym_moe keeps activations in 16 bits, where this checkpoint would quantize them"


class AsymMoEConfig(CompressedTensorsConfig):
    """vLLM's compressed-tensors config, but that the checkpoint's tensors decide for each layer.

    `get_name` stays "compressed-tensors", because model code branches on it, and vLLM sees every
    format's tensors as that one's. The modules that serve are imported only once a layer is built,
    so a model that we do not take never loads them.
    """

    is_asked_for = True  # by the flag
    logs_stats = True  # only the process that reads the options knows
    summary: Summary
    experts_layouts: set[ExpertsLayout]  # of the layers so far
    _stored: QuantConfig  # in the files' names
    renamed: QuantConfig  # in vLLM's
    _vllm_schemes: dict[WeightScheme, dict[str, Any]]  # vLLM's own record of each of our schemes
    _mappers: tuple[Any, ...] = ()
    _origin: Origin | None = None
    _section: Any = None  # config.json's, while the rest of it is still to be read

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """With no arguments it is empty, until `maybe_update_config` finds its file."""
        super().__init__(*(args if args or kwargs else ({}, [], None)), **kwargs)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        # For any format, or another method would take the checkpoint without a word.
        return NAME if user_quant == NAME else None

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        """vLLM asks where config.json has no section, and then builds us with no arguments."""
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AsymMoEConfig":
        if not modelopt.lacks_layers(config):
            return cls._from_section(config)
        self = cls()
        self._section = config
        return self

    @classmethod
    def _from_section(cls, config: dict[str, Any]) -> "AsymMoEConfig":
        with reported():
            parsed = parse_section(config, cls.is_asked_for)
        if refusal := support.config_refusal(parsed, compat.release()):
            raise AsymMoEError(refusal)
        if parsed.format != PACK_QUANTIZED:
            config = compressed_tensors.section_of(parsed)
        groups, left = dict(config.get("config_groups") or {}), {}
        for name, group in groups.items():
            if (scheme := parsed.groups.get(name)) and scheme.unsupported:
                left[scheme] = group
            elif scheme:  # with the format, which a config may leave unsaid, and with no actorder
                groups[name] = compressed_tensors.group_of(scheme, group["targets"])
        # What parsing lets pass of sparsity is zeros in dense weights.
        config = {**config, "sparsity_config": None, "ignore": list(config.get("ignore") or [])}
        reasons = [each.unsupported for each in parsed.schemes if each.unsupported]
        about = ", and ".join([*reasons[:1], "vLLM cannot read the quantization config"])
        with reported(Exception, about=about):
            self = super().from_config({**config, "config_groups": groups})
            self._vllm_schemes = {s: _vllm_scheme(g, config.get("format")) for s, g in left.items()}
        self._stored = self.renamed = parsed
        self.summary, self.experts_layouts = Summary(), set()
        self.logs_stats = not getattr(compat.engine_arguments(), "disable_log_stats", False)
        return self

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """The headers are read later, by each worker: only then is `--load-format` known."""
        if not hasattr(self, "_stored"):
            with reported(ValueError, about="cannot read the quantization config"):
                section = whole_section(self._section, partial(read_json, model_name, revision))
            if section is None:
                raise AsymMoEError(
                    "this checkpoint is not quantized: its config.json has no "
                    f"quantization_config. Serve it without --quantization {NAME}"
                )
            self.__dict__.update(vars(self._from_section(section)))
        if hf_config is not None:
            revision = revision or getattr(hf_config, "_commit_hash", None)
            self._origin = Origin(model_name, hf_config, revision)
            for name, scheme in self._stored.by_target.items():
                if scheme.is_ours_alone and is_host_table(name):
                    compat.declare_host_table(hf_config, scheme.element.name)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """Rename our patterns from the checkpoint's modules to vLLM's, by vLLM's own rules."""
        # vLLM 0.27 renames no pattern, and ModelOpt and Quark exclude by a name and a star.
        stems = [f"{stem}." for stem in map(wildcard_stem, self.ignore) if stem]
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        if self._stored.method in (modelopt.METHOD, quark.METHOD):
            stems = [each.removesuffix(".") for each in hf_to_vllm_mapper.apply_list(stems)]
            added = (from_wildcards(f"{stem}*") for stem in stems)
            self.ignore: list[str] = list(dict.fromkeys([*self.ignore, *added]))
        self._mappers += (hf_to_vllm_mapper,)
        self.__dict__.pop("matcher", None)
        self._watch_models()

        def renamed(targets: dict[str, Any], ignore: Patterns) -> tuple[dict[str, Any], Patterns]:
            scratch = CompressedTensorsConfig(targets, list(ignore.entries), self.quant_format)
            scratch.apply_vllm_mapper(hf_to_vllm_mapper)
            return scratch.target_scheme_map, Patterns(scratch.ignore)

        old = self.renamed
        by_target, ignore = renamed(dict(old.by_target), old.ignore)
        pairs = (
            renamed(dict.fromkeys(names.entries), skipped) for names, skipped in old.transforms
        )
        self.renamed = replace(
            old,
            by_target=by_target,
            targets=Patterns(by_target, in_order=old.targets.in_order),
            ignore=ignore,
            transforms=[(Patterns(names), skipped) for names, skipped in pairs],
        )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm_asym_moe.plugin.dense.build import dense_method
        from vllm_asym_moe.plugin.moe.build import experts_method
        from vllm_asym_moe.plugin.moe.placement import placement_of

        self._watch_models()
        self.source.check_layer(prefix)
        if self._stored.narrow_inputs:
            self.summary.log_once(logging.INFO, _WIDE_INPUTS)
        placement = placement_of(self)
        if isinstance(layer, RoutedExperts):
            method = experts_method(self, layer, prefix)
        elif isinstance(layer, LinearBase | VocabParallelEmbedding):
            method = dense_method(self, layer, prefix)
        else:
            method = self.vllm_method(layer, prefix)
            is_plain = self._stored.plain_kv_scales and isinstance(method, BaseKVCacheMethod)
            return BaseKVCacheMethod(self) if is_plain else method
        if claim := claim_of(layer):
            claim.placement = placement
        return method

    def vllm_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """The method that vLLM has for the layer, in the scheme of its claim."""
        return super().get_quant_method(layer, prefix)

    def get_scheme_dict(self, layer: torch.nn.Module | None, layer_name: str | None = None) -> Any:
        if layer is None:  # Qwen4 asks about its n-gram table, which keeps a form of its own
            return None
        match claim_of(layer):
            case DenseClaim(scheme=scheme, method=method):
                scheme = None if method else scheme
            case ExpertsClaim(schemes=schemes):
                scheme = schemes.distinct[0] if schemes else None
            case _:
                return super().get_scheme_dict(layer, layer_name)
        if scheme and scheme not in self._vllm_schemes:
            self._vllm_schemes[scheme] = _vllm_scheme(compressed_tensors.group_of(scheme), None)
        return scheme and self._vllm_schemes[scheme]

    def configured_scheme(self, layer: torch.nn.Module, prefix: str) -> WeightScheme | None:
        """What the config alone says, by vLLM's own matching of its layers' names and classes."""
        with reported(ValueError, about=f"vLLM cannot serve {prefix}"):
            record = super().get_scheme_dict(layer, prefix) or {}
        targets = (name for name, each in self.target_scheme_map.items() if each is record)
        return self.renamed.by_target.get(next(targets, ""))

    @cached_property
    def source(self) -> Source:
        return open_source(self._origin, self._stored, self.is_asked_for, get_current_vllm_config())

    @cached_property
    def matcher(self) -> Matcher | None:
        checkpoint = self.source.checkpoint
        return Matcher(checkpoint, self._mappers) if checkpoint else None

    def _watch_models(self) -> None:
        from vllm_asym_moe.plugin.model_loader import watch_models

        watch_models(AsymMoEConfig)


class AutoConfig(AsymMoEConfig):
    """Without the flag, we take a layer only from vLLM's generic kernels, or where it has none."""

    is_asked_for = False

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        # Our last chance to speak: another method would ignore the settings.
        if (arguments := compat.engine_arguments()) and arguments.quantization != NAME:
            settings = read_settings(arguments.additional_config)
            settings.refuse_without_the_flag(arguments.quantization)
        # A draft model's config is given its target's method.
        is_open = user_quant in (None, BY_DEFAULT) and current_platform.is_rocm()
        return BY_DEFAULT if is_open and compressed_tensors.has_zero_points(hf_quant_cfg) else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        is_presharded = get_current_vllm_config().load_config.load_format in PRESHARDED
        if is_presharded and not any(each.reordered for each in self._stored.schemes):
            return self.vllm_method(layer, prefix)  # the files hold its kernels' layouts
        return super().get_quant_method(layer, prefix)


def _vllm_scheme(group: dict[str, Any], storage: Any) -> dict[str, Any]:
    alone = {
        "format": storage or group["format"],
        "config_groups": {"only": {**group, "targets": ["Linear"]}},
    }
    record = CompressedTensorsConfig.from_config(alone).target_scheme_map["Linear"]
    return {**record, "format": record.get("format") or storage}
