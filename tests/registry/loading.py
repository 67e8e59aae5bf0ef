"""Any architecture through vLLM's own loader, on a pretended ROCm card."""

import json
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from vllm.config import LoadConfig, SpeculativeConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry, utils
from vllm.platforms import current_platform
from vllm.transformers_utils import config as config_files
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.plugin.models import model_config
from tests.plugin.platforms import ATTENTION, LATENT_ATTENTION, pretend
from tests.plugin.ranks import job, peers

# Layers look these up as they are built, and no test here runs them.
OPERATORS = (
    *("gelu_and_mul", "gelu_tanh_and_mul", "swigluoai_and_mul", "silu_and_mul_with_clamp"),
    *("situ_and_mul", "relu_squared", "gelu_quick", "gelu_new", "gelu_fast"),
)
SPARSE_ATTENTION = "vllm.v1.attention.backends.mla.rocm_aiter_mla_sparse.ROCMAiterMLASparseBackend"


@staticmethod
def _attention_backend(*_, attn_selector_config, **__):
    if attn_selector_config.use_sparse:
        return SPARSE_ATTENTION
    return LATENT_ATTENTION if attn_selector_config.use_mla else ATTENTION


def is_fp8(layer):
    return getattr(getattr(layer, "weight", None), "itemsize", 0) == 1


def from_fp8(layer):
    """Only a GPU multiplies it. vLLM transposes a weight that has a scale for each row."""
    weight, scale = layer.weight.double(), layer.weight_scale.double()
    if block := getattr(layer, "weight_block_size", None):
        return weight * torch.kron(scale, torch.ones(block))[: len(weight), : weight.shape[1]]
    return weight.T * scale.view(-1, 1)


def _dequantized(layer, out_dtype, **options):
    if is_fp8(layer):
        return from_fp8(layer).to(out_dtype)
    return quant_utils.get_and_maybe_dequant_weights(layer, out_dtype, **options)


@contextmanager
def card():
    """With stand-ins for what models ask of a GPU as they are built."""
    with pretend("rocm"), ExitStack() as stack:
        from vllm.model_executor.layers.attention import mla_attention

        stand_ins = [
            *((torch.ops._C, name, None) for name in OPERATORS),
            (mla_attention, "get_mla_prefill_backend", mock.MagicMock()),
            (mla_attention, "get_and_maybe_dequant_weights", _dequantized),
            (torch.cuda, "Stream", mock.MagicMock),
            (torch.cuda, "Event", mock.MagicMock),
            (type(current_platform), "get_attn_backend_cls", _attention_backend),
            (parallel_state, "_ETP", peers()),  # the ranks that share an n-gram table
            (registry, "_run_in_subprocess", lambda function: function()),
        ]
        for owner, name, value in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        passes = "vllm.compilation.passes.pass_manager"
        if passes not in sys.modules:
            sys.modules[passes] = mock.MagicMock()
            stack.callback(sys.modules.pop, passes)
        stack.callback(torch.set_default_dtype, torch.float32)  # a failed load leaves the model's
        yield


class _PlainConfig(transformers.PreTrainedConfig):
    def __post_init__(self, **settings):
        if "vision_config" in settings:
            settings["vision_config"] = transformers.PreTrainedConfig(**settings["vision_config"])
        if "text_config" in settings:
            settings["text_config"] = transformers.AutoConfig.for_model(**settings["text_config"])
        super().__post_init__(**settings)


@contextmanager
def own_config_class(folder):
    """In place of the code that a checkpoint with `auto_map` ships: a class of plain attributes."""
    file = folder / "config.json"
    config = json.loads(file.read_text()) if file.exists() else {}
    kind, known = config.get("model_type"), config_files._CONFIG_REGISTRY
    if "auto_map" not in config or kind in known:
        yield
        return
    own = type("OwnConfig", (_PlainConfig,), {"model_type": kind})
    with (
        mock.patch.dict(known, {kind: own}),
        mock.patch.dict(transformers.CONFIG_MAPPING._extra_content),
    ):
        yield


def load(
    folder, quantization=None, dtype="float32", draft=False, weights=True, tracked=None, **options
):
    """With `draft`, it is the checkpoint's MTP model. Without `weights` it is only built."""
    utils._model_to_pp_missing_layer_names.clear()  # keyed by id()
    extra = {} if tracked is None else {"enable_weights_track": tracked}
    loading = LoadConfig(use_tqdm_on_load=False, model_loader_extra_config=extra)
    with own_config_class(folder):
        config = model_config(folder, quantization, dtype)
        parts = dict(model_config=config, load_config=loading)
        # Without its config, an n-gram table stays out of pinned memory.
        options |= {"engram_config": None} if hasattr(VllmConfig, "engram_config") else {}
        if config.hf_config.model_type == "deepseek_v4":  # 0.27 insists
            options["cache_config__cache_dtype"] = "fp8"
        with job(parts=parts, **options) as vllm_config, mock.patch("gc.collect"):
            configs = [config]
            if draft:
                vllm_config.speculative_config = SpeculativeConfig(
                    method="mtp",
                    num_speculative_tokens=1,
                    target_model_config=config,
                    target_parallel_config=vllm_config.parallel_config,
                )
                configs.append(vllm_config.speculative_config.draft_model_config)
            for each in configs:
                if weights:
                    module = get_model_loader(loading).load_model(vllm_config, each)
                else:
                    with set_default_torch_dtype(config.dtype):
                        module = initialize_model(vllm_config, model_config=each)
    return SimpleNamespace(module=module, vllm_config=vllm_config, config=config)
