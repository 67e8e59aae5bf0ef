"""Every difference between the vLLM releases that we serve on.

`check` reads this where vLLM may be absent, so each function imports what it needs.
"""

import re
from importlib.util import find_spec
from typing import Any

Release = tuple[int, ...]

# Before these, a layer of experts neither knows its tensors' names nor calls our weight loaders.
OLDEST_VLLM, NEWEST_VLLM = (0, 25), (0, 36)
# The first release in which:
EXPERT_ZERO_POINTS_ON_ROCM = (0, 29)  # the Triton MoE kernel is given zero points
SQUARE_ZERO_POINTS = (0, 29)  # the dense Triton kernel no longer guesses their orientation
NO_REORDERING = (0, 30)  # a config with `actorder: group` does not parse
DENSE_ODD_ZERO_POINTS = (0, 31)  # dense layers of other widths than 4 and 8 may have them
DATA_PARALLEL_LORA = (0, 36)  # ranks that exchange tokens are known to hold the same adapters


def parse_release(version: str) -> Release:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def release() -> Release:
    import vllm

    return parse_release(vllm.__version__)


def untested(version: str) -> str | None:
    if OLDEST_VLLM <= parse_release(version) <= NEWEST_VLLM:
        return None
    oldest, newest = (".".join(map(str, each)) for each in (OLDEST_VLLM, NEWEST_VLLM))
    return f"asym_moe is tested on vLLM {oldest} to {newest}, and this is {version}"


def too_old(version: str) -> str | None:
    """A build from a checkout without tags calls itself 0.1, and may be of any age."""
    if not (0, 1) < parse_release(version) < OLDEST_VLLM:
        return None
    return f"asym_moe needs vLLM {'.'.join(map(str, OLDEST_VLLM))} or later, and this is {version}"


def download(model: str, revision: str | None, load_config: Any) -> str:
    """The folder that vLLM will load from. Releases differ in what else they return."""
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    settings = ("load_format", "download_dir", "ignore_patterns")
    loader = DefaultModelLoader(LoadConfig(**{key: getattr(load_config, key) for key in settings}))
    return loader._prepare_weights(model, None, revision, True, None)[0]


def reads_config_with_transformers(model_type: str) -> bool:
    """Each release has config classes of its own for some families."""
    if find_spec("vllm") is None:
        return False
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    return model_type not in _CONFIG_REGISTRY


def projection_names(layer: Any) -> tuple[str, ...]:
    """(gate, up, down), or (up, down). Ungated experts name `up` first, then "" or None."""
    names = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    return names if layer.moe_config.is_act_and_mul else (names[0], names[2])


def expert_map(layer: Any) -> Any:
    """On 0.27 with AITER on, `layer.expert_map` is a 0/1 mask instead."""
    return layer._expert_map


def takes_adapters(layer: Any, vllm_config: Any) -> bool:
    """Older releases set `is_lora_enabled` whatever --lora-target-modules says."""
    if not layer.moe_config.is_lora_enabled:
        return False
    from vllm.lora.utils import is_in_target_modules

    targets = vllm_config.lora_config.target_modules
    # They also take one expert's weight, such as experts.0.up_proj, for the whole layer.
    names_one = any(target.startswith("experts.") for target in targets or ())
    return names_one or is_in_target_modules(layer.layer_name, targets)


def asks_for_quantized_activations(vllm_config: Any) -> bool:
    """Whether --quantization-config does so for the MoE layer that is being built."""
    from vllm.config import quantization

    if hasattr(quantization, "user_activation_override"):  # it also knows the layer's own entry
        return quantization.user_activation_override("moe", vllm_config)[0] is not None
    moe = getattr(getattr(vllm_config.model_config, "quantization_config", None), "moe", None)
    return getattr(moe, "activation", None) is not None


def linear_backend(vllm_config: Any) -> str:
    """--linear-backend, or the override for weight-only integer layers that newer releases take."""
    kernels = vllm_config.kernel_config
    overrides = getattr(kernels, "linear_backend_per_quant", None) or {}
    return overrides.get("mixed_precision") or kernels.linear_backend


def misreads_zero_points(kernel: Any) -> bool:
    if release() >= SQUARE_ZERO_POINTS or type(kernel).__name__ != "TritonW4A16LinearKernel":
        return False
    columns, rows = kernel.config.partition_weight_shape
    groups = columns // kernel.config.group_size if kernel.config.group_size > 0 else 1
    return kernel.config.zero_points and groups == rows // 8


def tensor_renames(model_type: str, wants_w1: bool) -> dict[re.Pattern[str], str]:
    """Rewrites of published tensor names into those that this release's loaders know."""
    renames, pairs = {}, [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")]
    if model_type == "granitemoe":
        from vllm.model_executor.models.granitemoe import GraniteMoeModel

        # Granite's first loader has names of its own, whatever its MoE layer says.
        if hasattr(GraniteMoeModel, "hf_to_vllm_mapper"):
            pairs = [(new, old) for old, new in pairs]
        else:
            renames[re.compile(r"\.router\.weight$")] = ".router.layer.weight"
    elif not wants_w1:
        pairs = []
    return renames | {
        re.compile(rf"(\bexperts\.\d+)\.{old}\."): rf"\1.{new}." for old, new in pairs
    }


def backend_names(option: str) -> tuple[str, ...]:
    """The values of "moe_backend" or "linear_backend". Newer releases let platforms add more."""
    from typing import get_args

    from vllm.config import kernel

    if option == "linear_backend":
        return get_args(kernel.LinearBackend)
    return get_args(getattr(kernel, "InTreeMoEBackend", kernel.MoEBackend))


def experts_kernel(method: Any) -> type:
    """What a MoE method runs. Older releases give their HIP kernels a method of their own."""
    inherited = "RDNA" in type(method).__name__  # an `experts_cls` that it never runs
    return (None if inherited else getattr(method, "experts_cls", None)) or type(method)


def dense_kernel(layer: Any) -> type:
    """What a quantized linear layer runs. Each format's method keeps it somewhere else."""
    holder = layer.quant_method
    for name in ("scheme", "linear_method", "inner_method", "kernel"):
        holder = getattr(layer, name, None) or getattr(holder, name, None) or holder
    return type(holder)


def own_quant_config(quant_method: str) -> Any:
    """The class that vLLM takes for a checkpoint without us."""
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform

    names = {"awq": "auto_awq", "gptq": "auto_gptq", "auto-round": "inc"}
    name = names.get(quant_method, quant_method)
    current_platform.verify_quantization(name)  # which on ROCm also turns on AWQ's Triton kernel
    return get_quantization_config(name)


def situ_caps(moe: Any) -> tuple[float | None, float | None]:
    """Of gate and up. Releases before 0.27 have no such activation."""
    return getattr(moe, "activation_situ_beta", None), getattr(
        moe, "activation_situ_linear_beta", None
    )


def offload_again(parameter: Any) -> None:
    """For a parameter that got new memory. If UVA had offloaded it, vLLM does so again after
    `process_weights_after_loading`, but only if its mark has gone by then."""
    vars(parameter).pop("_vllm_is_uva_offloaded", None)


def moe_factory() -> Any:
    from vllm.model_executor.layers import fused_moe

    return getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
