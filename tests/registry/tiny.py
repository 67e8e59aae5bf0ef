"""A tiny random model of any architecture, as (config, tensors) under a checkpoint's names."""

import copy
import inspect
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from tests.plugin.families import HIDDEN, from_transformers
from tests.registry.loading import load


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# A config gets those of these sizes that it has, under whichever of their names it knows.
TEXT = {
    **_all(HIDDEN, "hidden_size d_model out_hidden_size text_hidden_size embedding_dim"),
    **_all(2, "num_hidden_layers n_layers num_key_value_heads swa_num_key_value_heads"),
    **_all(4, "num_attention_heads n_heads swa_num_attention_heads linear_num_heads"),
    **_all(64, "head_dim swa_head_dim global_head_dim kv_lora_rank q_lora_rank"),
    **_all(32, "qk_rope_head_dim qk_nope_head_dim v_head_dim sliding_window sliding_window_size"),
    **_all(32, "linear_key_head_dim linear_value_head_dim linear_head_dim router_hidden_size"),
    **_all(8, "linear_num_key_heads linear_num_value_heads index_n_heads"),
    **_all(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk moe_top_k"),
    **_all(1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    **_all(192, "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size"),
    **_all(96, "moe_intermediate_size expert_ffn_hidden_size"),
    **_all(128, "shared_expert_intermediate_size shared_experts_intermediate_size"),
    **_all(128, "shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim"),
    **_all(128, "max_position_embeddings max_seq_len projector_hidden_size"),
    **_all(256, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **dict(pad_token_id=0, bos_token_id=1, eos_token_id=2),
}
TOWER = {
    **_all(64, "hidden_size d_model embed_dim downsample_hidden_size"),
    **_all(96, "intermediate_size encoder_ffn_dim projection_intermediate_size"),
    **_all(1, "depth num_hidden_layers encoder_layers n_layers"),
    **_all(2, "num_heads num_attention_heads num_key_value_heads encoder_attention_heads"),
    **_all(HIDDEN, "out_hidden_size text_hidden_size output_dim projection_hidden_dim"),
    **_all(16, "num_position_embeddings position_embedding_size"),
    "head_dim": 32,
}
OWN_CODE = {"AutoConfig": "configuration.Config"}  # the auto_map of a checkpoint that ships some
# What vLLM merges, where a model does not say so itself.
MERGED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvgfab": ["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}


@dataclass
class Tiny:
    """How to make one architecture."""

    make: Callable  # gives (config, tensors) for the architecture's name
    published: dict = field(default_factory=dict)  # where published configs differ from that one
    names: dict = field(default_factory=dict)  # patterns in its tensors' names, and the published
    dtype: str = "float32"
    edit: Callable = dict  # gives its tensors in the form that quantizers save
    twin: Callable = dict  # gives the unquantized tensors in a form that vLLM can load
    dropped: dict = field(
        default_factory=dict
    )  # parameters that vLLM alone skips, and their tensors

    def build(self, architecture):
        config, tensors = self.make(architecture, self.dtype)
        if "architectures" in config:
            config["architectures"] = [architecture]
        return merged(config, self.published), self.edit(renamed(tensors, self.names))


@dataclass
class Draft:
    """A target's MTP draft. transformers has none, so vLLM's parameters name its tensors."""

    target: str
    names: dict
    published: dict = field(default_factory=lambda: {"num_nextn_predict_layers": 1})

    def build(self, target):
        config, tensors = target.build(self.target)
        config = merged(config, self.published)
        own = parameters_in_vllm(config, target.dtype, draft=True)
        return config, renamed(own, self.names) | tensors


def saved(class_name=None, /, **settings):
    """As transformers saves it. `settings` join the sizes above, and stay in the config."""

    def make(architecture, _):
        name = class_name or architecture
        small = shrunk(getattr(transformers, name).config_class, settings)
        _refuse_a_large_model(name, small)
        config, tensors = from_transformers(name, **copy.deepcopy(small))
        return merged(config, settings), tensors

    return make


def built(model_type, /, **settings):
    """For what transformers lacks: vLLM's own parameters name the tensors."""

    def make(architecture, dtype):
        config = merged(settings, {"model_type": model_type, "architectures": [architecture]})
        if model_type not in _CONFIG_REGISTRY and model_type not in transformers.CONFIG_MAPPING:
            config["auto_map"] = OWN_CODE
        return config, parameters_in_vllm(config, dtype)

    return make


def family(function, **settings):
    """One of those that the plugin's other tests have."""
    return lambda *_: function(**settings)


def text_only(function):
    """The language model of such a family."""

    def make(*_):
        config, tensors = function()
        return config["text_config"], renamed(
            tensors, {r"^(?!language_model)": None, r"^\w+\.": ""}
        )

    return make


def added(shapes):
    """An edit that adds tensors."""
    return lambda tensors: tensors | {name: torch.empty(shape) for name, shape in shapes.items()}


def merged(config, changes):
    """A None among `changes` is kept, and an Ellipsis takes its key out."""
    result = dict(config)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        result[key] = merged(config[key], value) if nested else value
    return {key: value for key, value in result.items() if value is not ...}


def renamed(tensors, names):
    """A replacement of None drops the tensors that match."""
    for old, new in names.items():
        kept = {n: t for n, t in tensors.items() if new is not None or not re.search(old, n)}
        tensors = {re.sub(old, new or "", name): tensor for name, tensor in kept.items()}
    return tensors


def shrunk(config_class, settings, sizes=TEXT):
    """The arguments of a small config of this class."""
    known = inspect.signature(config_class).parameters
    small = {name: size for name, size in sizes.items() if name in known}
    for name, own_class in config_class.sub_configs.items():
        own = settings.get(name, {})
        if own is None or (not own and getattr(config_class(), name) is None):
            continue
        if "model_type" in own:
            own_class = transformers.CONFIG_MAPPING[own["model_type"]]
        elif own_class is transformers.AutoConfig:
            own_class = type(getattr(config_class(), name))
        small[name] = shrunk(own_class, own, TOWER if re.match("vision|audio", name) else TEXT)
    return merged(small, settings)


def _refuse_a_large_model(class_name, settings):
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        tensors = model_class(model_class.config_class(**copy.deepcopy(settings))).state_dict()
    name, largest = max(tensors.items(), key=lambda each: each[1].numel())
    assert sum(map(torch.numel, tensors.values())) < 2e7, f"{name} is {list(largest.shape)}"


def parameters_in_vllm(config, dtype, draft=False):
    """With merged layers and stacked experts taken apart."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = load(Path(folder), dtype=dtype, draft=draft, weights=False).module
    parts_of = dict(MERGED)
    for layer in model.modules():
        parts_of |= getattr(layer, "packed_modules_mapping", None) or {}
    # A parameter that several modules hold is stored under its shortest name.
    named = sorted(model.named_parameters(remove_duplicate=False), key=lambda each: -len(each[0]))
    tensors = {}
    for parameter, name in {parameter: name for name, parameter in named}.items():
        module, _, own = name.rpartition(".")
        layer, (parent, _, leaf) = model.get_submodule(module), module.rpartition(".")
        parts = [] if "vision" in module else parts_of.get(leaf, [])
        sizes = getattr(layer, "output_sizes", ())
        if isinstance(layer, RoutedExperts) and own.startswith(("w13_", "w2_")):
            tensors |= _each_expert(layer, parent, own, parameter.data)
        elif isinstance(layer, LinearBase) and 1 < len(parts) <= len(sizes):
            sizes = [sum(sizes[:3]), sizes[3]] if parts[0] == "in_proj_qkv" else sizes
            pieces = zip(parts, parameter.data.split(sizes), strict=False)  # the rest is padding
            tensors |= {f"{parent}.{part}.{own}": piece for part, piece in pieces}
        elif leaf == "conv1d" and hasattr(model.get_submodule(parent), "f_b_proj"):  # Kimi's KDA
            pieces = zip("qkv", parameter.data.chunk(3), strict=True)
            tensors |= {f"{parent}.{part}_conv1d.{own}": piece for part, piece in pieces}
        else:
            tensors[name] = parameter.data
    return tensors


def _each_expert(layer, prefix, name, stack):
    kind, suffix = name.split("_", 1)
    inputs = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name))
    leaves = list(inputs) if kind == "w13" else [layer.ckpt_down_proj_name]
    return {
        f"{prefix}.{expert}.{leaf}.{suffix}": part
        for expert, whole in enumerate(stack)
        for leaf, part in zip(leaves, whole.chunk(len(leaves)), strict=True)
    }
