"""What vLLM does with floats by itself, and so whether they need the plugin."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from vllm_asym_moe.checkpoint.description import Checkpoint
from vllm_asym_moe.checkpoint.model_config import model_type, text_config
from vllm_asym_moe.core.element import FP8, MXFP4, NVFP4
from vllm_asym_moe.formats.compressed_tensors import config as compressed_tensors
from vllm_asym_moe.formats.compressed_tensors.tensors import METHOD
from vllm_asym_moe.formats.detect import find_section
from vllm_asym_moe.plugin.compat import Release
from vllm_asym_moe.plugin.support import GPT_OSS
from vllm_asym_moe.tools.check.kv_cache import OLDEST_READ
from vllm_asym_moe.tools.check.report import Report, VllmAlone, VllmKernel
from vllm_asym_moe.tools.check.vllm_kernels import add_vllm_kernels, sites_of
from vllm_asym_moe.tools.layer_shape import Site

Outcome = Literal["kernel", "emulation", "refusal"]
_BEST_FIRST: tuple[Outcome, ...] = ("kernel", "emulation", "refusal")
# How the names of the architectures that multiply each FP4 begin.
_NATIVE = {NVFP4: ("sm_1",), MXFP4: ("sm_1", "gfx95", "gfx125")}


def own_fp4_files(model_config: Mapping[str, Any]) -> str | None:
    """The family, if these are its makers' files, which vLLM has a method of their own for."""
    section, family = find_section(model_config), model_type(model_config)
    if not isinstance(section, Mapping) or compressed_tensors.matches(section):
        return None
    method = str(section.get("quant_method")).lower()
    if family in GPT_OSS and method in ("mxfp4", "gpt_oss_mxfp4"):
        return "gpt-oss"
    has_fp4 = text_config(model_config).get("expert_dtype", "fp4") == "fp4"
    is_deepseek = family.startswith("deepseek_v4") and method in ("fp8", "deepseek_v4_fp8")
    return "DeepSeek-V4" if is_deepseek and has_fp4 else None


def add_vllm_alone(checkpoint: Checkpoint, report: Report, card: str | None) -> None:
    """`card` is the architecture of the one that will serve, if it is in this machine."""
    sites = sites_of(checkpoint, report)
    if not sites or not all(site.shape.scheme.is_float for site in sites):
        add_vllm_kernels(sites, report, with_aiter=False)
        return
    fp4 = [site for site in sites if site.shape.element != FP8]
    is_native = bool(fp4) and all((card or "").startswith(_NATIVE[s.shape.element]) for s in fp4)
    asked = add_vllm_kernels(sites, report, is_native and report.machine.rocm) if card else []
    outcomes = [*map(_outcome, asked)] or _expected(fp4, card, is_native, report.machine.release)
    if outcomes:
        report.vllm_alone = VllmAlone(max(outcomes, key=_BEST_FIRST.index), card, is_native)


def stays_with_vllm(alone: VllmAlone | None) -> bool:
    if alone is None or alone.outcome == "refusal":
        return False
    return alone.outcome == "kernel" or alone.is_native


def _outcome(kernel: VllmKernel) -> Outcome:
    return "refusal" if kernel.name is None else "emulation" if kernel.is_emulation else "kernel"


def _expected(
    sites: Sequence[Site], card: str | None, is_native: bool, release: Release
) -> list[Outcome]:
    """Where vLLM is not asked. The tests hold this against its own choice."""
    is_nvidia, is_old = (card or "").startswith("sm_"), release <= OLDEST_READ

    def outcome(site: Site) -> Outcome:
        shape, is_narrow = site.shape, site.shape.input_bits < 16
        if site.splits_a_group:
            return "refusal"
        if shape.element == NVFP4:
            return "kernel" if is_nvidia else "emulation" if is_narrow else "refusal"
        has_kernel = is_nvidia or is_native
        if shape.method == METHOD:
            if is_old and site.of_experts and not is_nvidia:  # it takes Marlin
                return "refusal"
        elif site.of_experts and is_narrow:  # Quark's activations are rounded, come what may
            has_kernel = is_native and not (is_nvidia and is_old)
        elif not (site.of_experts or is_narrow):
            has_kernel = is_nvidia
        return "kernel" if has_kernel else "emulation"

    # Some of vLLM's MXFP4 kernels take gpt-oss's activation alone.
    is_open = any(s.shape.element == MXFP4 and s.shape.activation == "swigluoai" for s in sites)
    return [] if is_open and not is_native else [*map(outcome, sites)]
