"""Every difference between the vLLM releases that we serve on, and every private name of vLLM's.

`check` reads this where vLLM may be absent, so each function imports what it needs.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

Release = tuple[int, ...]

# Before these, a layer of experts neither knows its tensors' names nor calls our weight loaders.
OLDEST_VLLM, NEWEST_VLLM = (0, 25), (0, 36)
# The first release in which:
EXPERT_ZERO_POINTS_ON_ROCM = (0, 29)  # the Triton MoE kernel is given zero points
SQUARE_ZERO_POINTS = (0, 29)  # the dense Triton kernel no longer guesses their orientation
NO_REORDERING = (0, 30)  # a config with `actorder: group` does not parse
DATA_PARALLEL_LORA = (0, 36)  # ranks that exchange tokens are known to hold the same adapters

# vLLM's kernels, by the names of their classes.
# Dense ones in Triton alone, for any card. Not the hybrid ones for RDNA, which decode in HIP.
GENERIC_DENSE_KERNELS = ("TritonW4A16LinearKernel", "ConchLinearKernel")
GENERIC_EXPERTS, W8A8_EXPERTS = "TritonWNA16Experts", "TritonExperts"
OLD_GENERIC_METHOD = "CompressedTensorsWNA16MoEMethod"  # before 0.27 it names no kernel
_HIP_KERNEL = re.compile(r"rdna|aiter|flydsl", re.IGNORECASE)
# The methods with which these families' loaders reorder the rows of queries and keys. Each takes a
# tensor's name and the tensor, and returns both.
_ROTARY_HOOKS = {
    "Llama4ForCausalLM": "permute_qk_weight_for_rotary",
    "MistralForCausalLM": "maybe_remap_mistral",
}
_DIRECT = "vllm.model_executor.model_loader.reload.direct"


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

    settings = {key: getattr(load_config, key) for key in ("download_dir", "ignore_patterns")}
    files = load_config.load_format.replace("runai_streamer", "safetensors")
    loader = DefaultModelLoader(LoadConfig(load_format=files, **settings))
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


def routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def ends_in_padding(layer: Any, parent: Any) -> bool:
    """Whether a merged layer's last part is no checkpoint's. Before 0.35 only its parent knows."""
    sizes = ((layer, "padding_size"), (parent, "pad_size"), (parent, "in_proj_padding"))
    padding = next(filter(None, (getattr(holder, name, 0) for holder, name in sizes)), 0)
    return padding > 0 and layer.output_partition_sizes[-1] == padding


def is_requantized() -> bool:
    """Whether --quantization-config will quantize the layer that is being built once more."""
    name = "vllm.model_executor.layers.quantization.online.requantization"
    return find_spec(name) is not None and import_module(name).is_requantization_source()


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


def tensor_renames(model: Any, model_type: str, wants_w1: bool) -> dict[re.Pattern[str], str]:
    """Rewrites of published tensor names into those that this release's loaders know."""
    renames, pairs = {}, [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")]
    if model_type in ("granitemoe", "granitemoeshared", "granitemoehybrid"):
        # Granite's first loaders have names of their own, whatever its MoE layer says.
        has_mapper = any(hasattr(type(each), "hf_to_vllm_mapper") for each in model.children())
        if not has_mapper:
            renames[re.compile(r"\.router\.weight$")] = ".router.layer.weight"
        if has_mapper or model_type == "granitemoehybrid":
            pairs = [(new, old) for old, new in pairs]
    elif not wants_w1:
        pairs = []
    return renames | {
        re.compile(rf"(\bexperts\.\d+)\.{old}\."): rf"\1.{new}." for old, new in pairs
    }


def loader_reads_weight(model_type: str, module: str) -> bool:
    """Whether the model needs this module's layer unquantized, as it finishes loading."""
    if model_type.startswith("longcat"):
        return module.endswith(".kv_b_proj") and release() < (0, 36)
    return model_type == "zaya" and ".qkv_proj." in module


def rejects_modelopts_file(algorithm: str | None, release: Release) -> bool:
    """Before any quantization method is asked."""
    return algorithm == "W4A16_NVFP4" or (algorithm == "MIXED_PRECISION" and release <= (0, 27))


def takes_no_quantized_experts(model_type: str, release: Release) -> bool:
    """On ROCm. FlexOlmo takes them on 0.36, and the releases between have not been tried."""
    return model_type == "muse_spark_text" or (model_type == "flex_olmo" and release <= (0, 27))


def mend_expert_mapping(model: Any) -> None:
    """On 0.27, Granite 4's table of experts' tensors names parameters that have since moved."""
    for module in model.modules():
        if type(module).__name__ == "GraniteMoeHybridModel" and hasattr(
            module, "get_expert_mapping"
        ):
            table = [
                (name.replace(".experts.w", ".experts.routed_experts.w"), *rest)
                for name, *rest in module.get_expert_mapping()
            ]
            module.get_expert_mapping = table.copy


def declare_host_table(hf_config: Any, element: str) -> None:
    """Qwen4 learns the form of its n-gram table from this key, or else from ModelOpt's config."""
    text = hf_config.get_text_config()
    dtype = {"fp8": "float8_e4m3fn"}.get(element, element)
    text.ple_embedding_dtype = getattr(text, "ple_embedding_dtype", None) or dtype


def is_model(module: Any) -> bool:
    kind = type(module)
    has_interface = hasattr(kind, "embed_input_ids") or hasattr(kind, "compute_logits")
    return has_interface and hasattr(kind, "load_weights")


def rotary_hook(model: Any) -> Any:
    """The model's method for that, if it has one. Raises AttributeError if it was renamed."""
    for module in model.modules():
        for kind, name in _ROTARY_HOOKS.items():
            if hasattr(type(module), name) or type(module).__name__ == kind:
                return getattr(module, name)
    return None


def is_hip(kernel: type) -> bool:
    """Compiled for AMD's cards, and not by Triton."""
    return _HIP_KERNEL.search(kernel.__name__) is not None


def cannot_create_weights(kernel: type) -> bool:
    """RDNA3's method inherits the need for an argument that the layer passes by class name."""
    return kernel.__name__ == "CompressedTensorsWNA16RDNA3MoEMethod" and (
        (0, 27) <= release() < NO_REORDERING
    )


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


def compiled_graph_keys(vllm_config: Any) -> dict[str, str]:
    """Inductor's table of extra cache keys, which vLLM's own key for a graph covers too."""
    settings = vllm_config.compilation_config.inductor_compile_config
    return settings.setdefault("unsafe_marked_cacheable_functions", {})


def prefetches_weights() -> bool:
    from vllm.model_executor.offloader import PrefetchOffloader, get_offloader

    return isinstance(get_offloader(), PrefetchOffloader)


def reads_files(weights: Any) -> bool:
    """Whether these tensors come from vLLM's own reader of a checkpoint."""
    return getattr(weights, "__name__", None) == "get_all_weights"


def reloads_directly(model: Any) -> bool:
    """In place, with all layers repacked at the end. Otherwise an update goes layer by layer."""
    return find_spec(_DIRECT) is not None and import_module(_DIRECT).reloads_directly(model)


def update_has_begun(model: Any, at_layerwise_end: Callable[[], None]) -> bool:
    """Whether vLLM has begun an update since we last asked. It tells a model of neither end."""
    from vllm.model_executor.model_loader.reload import layerwise

    if vars(model).get("_direct_reload_begun") is True:
        model._direct_reload_begun = "and the plugin knows"  # vLLM reads only its truth
        return True
    # A layerwise update opens a record for each module. One without tensors has no use for it.
    bare = next(each for each in model.modules() if not (each._parameters or each._buffers))
    if not (record := layerwise.get_layerwise_info(bare)).can_load():
        return False

    class Witness(layerwise.LayerReloadingInfo):
        def reset(self) -> None:  # vLLM calls this before it repacks the layers that still wait
            super().reset()
            at_layerwise_end()

    layerwise.LAYERWISE_INFO[bare] = Witness(record.restore_metadata, record.restore_device)
    for layer in model.modules():
        # vLLM would mix what it has kept of a failed update into this one.
        if (kept := layerwise.get_layerwise_info(layer)).loaded_weights:
            kept.loaded_weights.clear()
            layerwise.restore_layer_on_meta(layer, kept)
            layerwise.initialize_online_processing(layer)
    return True


def missing_private_name() -> str | None:
    """One of those that would otherwise change without an error."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    if not hasattr(DefaultModelLoader, "get_all_weights"):
        return "get_all_weights"
    begun = SimpleNamespace(_direct_reload_begun=True)
    if find_spec(_DIRECT) and not import_module(_DIRECT).direct_reload_active(begun):
        return "_direct_reload_begun"
    return None


def callers() -> Iterator[Any]:
    """The objects whose methods of vLLM's are on the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        # Before Python 3.13, `f_locals` keeps alive what the user's frame goes on to delete.
        if frame.f_globals.get("__name__", "").startswith("vllm"):
            yield frame.f_locals.get("self")


def engine_arguments() -> Any:
    """Those that are making a config. vLLM shows a method no options before it has chosen one."""
    kinds = ("EngineArgs", "AsyncEngineArgs")
    return next((each for each in callers() if type(each).__name__ in kinds), None)


# LoRA.
INTERLEAVES_ADAPTERS = (0, 36)  # vLLM's own experts do, for gpt-oss, from a stack of gate and of up
# Layers that get a LoRA wrapper, and whose weight their model on ROCm reads itself: TYPE.LAYER.
READ_DIRECTLY = re.compile(
    r"(gpt_oss|muse_spark|param2)\w*\.(gate|router)|alice\w*\.res_proj|hy_v4\w*\.hc_fn"
    r"|deepseek_v4\w*\.(fused_wkv_wgate|fused_wqa_wkv|wo_a|wo_b)"
)


def set_adapter_reader(worker: Any, read: Callable[[Any], Any]) -> bool:
    """Whether it had one to replace."""
    worker._load_adapter = read
    return hasattr(type(worker), "_load_adapter")


def adapter_in_request(request: Any) -> tuple[Any, Any] | None:
    """The config and the tensors. From 0.36, a trainer in the worker may hand them over."""
    tensors = getattr(request, "_lora_tensors", None)
    return (request._peft_config, tensors) if tensors else None


def check_classifier(manager: Any, adapter: Any) -> None:
    older = getattr(manager, "_validate_modules_to_save", None)
    (older or manager._validate_classification_head_lora)(adapter)


def add_adapters(wrapper: Any, x: Any, output: Any) -> Any:
    return wrapper._apply_lora_to_output(x, output)


def fuses_router(runner: Any) -> bool:
    return runner._fse_fuse_gate


def adapts_absorbed_weight(kv_b_proj: Any) -> bool:
    return hasattr(kv_b_proj, "apply_mla_absorbed_kv_b_lora")


def calls_a_copy(block: Any, layer: str) -> bool:
    """Sparse attention's indexer has two layers only for LoRA, and calls one that fuses them."""
    return layer in ("wk", "weights_proj") and hasattr(block, "wk_weights_proj")


def rename_mapper(mapper: Any) -> Any:
    return (getattr(mapper, "get_rename_mapper", None) or mapper.get_unstacked_mapper)()


def keeps_unread_answers(vllm_config: Any) -> bool:
    """After one worker's error, the engine takes another's for the answer to its next call."""
    return release() < (0, 36) and vllm_config.parallel_config.distributed_executor_backend == "mp"
