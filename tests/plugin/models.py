"""Whole vLLM models, built and loaded from a folder by vLLM's own loader, without an engine."""

import copy
import json
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from vllm.config import LoadConfig, ModelConfig, SpeculativeConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry, utils

from tests.plugin.checkpoints import section
from tests.plugin.ranks import assert_close, job, run_layer
from vllm_asym_moe.plugin import register

FAMILIES = {
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
}


def config_of(family="qwen3_moe", **config):
    """A model of Experts' default sizes. By default only the experts are quantized."""
    defaults = {
        "architectures": [FAMILIES[family]],
        "model_type": family,
        "quantization_config": section(ignore=["lm_head", "re:.*(attn|gate$|router)"]),
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_experts_per_tok": 2,
        "vocab_size": 64,
        "max_position_embeddings": 64,
        **dict.fromkeys(("num_experts", "num_local_experts"), 3),
        **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128),
    }
    return {key: value for key, value in (defaults | config).items() if value is not None}


def save(folder, tensors=None, family="qwen3_moe", **config):
    written = config_of(family, **config)
    (folder / "config.json").write_text(json.dumps(written))
    if tensors:
        save_file(completed(written, tensors), folder / "model.safetensors")
    return folder


def completed(config, tensors):
    """With unquantized weights for the modules, other than experts, that `tensors` leave out."""
    model_class = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    block = {"mixtral": ".block_sparse_moe."}.get(config["model_type"], ".mlp.")
    shapes = {name.replace(".mlp.", block): t.shape for name, t in model.state_dict().items()}
    given = {name.rpartition(".")[0].removesuffix(".layer") for name in tensors}
    wanted = (n for n in shapes if ".experts." not in n and n.rpartition(".")[0] not in given)
    return {name: torch.randn(shapes[name]).bfloat16() for name in wanted} | tensors


def under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def model_config(folder, quantization=None, dtype="float32", **arguments):
    register()
    # A model's class is otherwise inspected in a new process, which takes many seconds.
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        settings = dict(dtype=dtype, skip_tokenizer_init=True, enforce_eager=True, max_model_len=64)
        return ModelConfig(str(folder), quantization=quantization, **settings | arguments)


class Model:
    """`arguments` are ModelConfig's, and `options` job's. With `draft`, it is the MTP model."""

    def __init__(
        self,
        folder,
        quantization=None,
        load_format="auto",
        dtype="float32",
        draft=False,
        arguments=(),
        **options,
    ):
        # Keyed by id(), so a new model could get a deleted one's pipeline stage.
        utils._model_to_pp_missing_layer_names.clear()
        self.config = model_config(folder, quantization, dtype, **dict(arguments))
        loading = LoadConfig(load_format=load_format, use_tqdm_on_load=False)
        parts = dict(model_config=self.config, load_config=loading)
        # The loader collects garbage, which takes longer than the rest with all that is imported.
        with job(parts=parts, **options) as self.vllm_config, mock.patch("gc.collect"):
            if draft:
                self._add_draft()
            self.module = get_model_loader(loading).load_model(self.vllm_config, self.config)
            if draft:
                draft_config = self.vllm_config.speculative_config.draft_model_config
                self.module = get_model_loader(loading).load_model(self.vllm_config, draft_config)

    def _add_draft(self):
        with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
            self.vllm_config.speculative_config = SpeculativeConfig(
                method="mtp",
                num_speculative_tokens=1,
                target_model_config=self.config,
                target_parallel_config=self.vllm_config.parallel_config,
            )

    @property
    def layers(self):
        """The experts of each MoE layer."""
        return [each for each in self.module.modules() if isinstance(each, RoutedExperts)]

    def assert_serves(self, *layers, formula=()):
        for layer, experts in zip(self.layers, layers, strict=True):
            if experts is None:
                continue
            inputs = experts.inputs(dtype=self.config.dtype)
            expected = experts.answer(*inputs, *[formula] if formula else [])
            assert_close(run_layer(layer, self.vllm_config, *inputs), expected)

    def reload(self, tensors, load=None):
        """As vLLM's workers do, in the way that this release chose when the model was loaded."""
        with self.updating():
            (load or self.module.load_weights)(tensors.items())

    def reload_from(self, folder):
        """As `reload_weights(weights_path=...)` does."""
        self.config.model = str(folder)
        loader = get_model_loader(self.vllm_config.load_config)
        with self.updating():
            self.module.load_weights(loader.get_all_weights(self.config, self.module))

    @contextmanager
    def updating(self):
        """As in vLLM, an update that raises is never finished."""
        from vllm.model_executor.model_loader import reload

        with set_current_vllm_config(self.vllm_config):
            if hasattr(reload, "start_reload"):
                reload.start_reload(self.module)
                yield
                reload.finish_reload(self.module, self.config, torch.device("cpu"))
            else:
                reload.initialize_layerwise_reload(self.module)
                yield
                reload.finalize_layerwise_reload(self.module, self.config)
