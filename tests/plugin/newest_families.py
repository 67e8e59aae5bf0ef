"""Laguna, DeepSeek-V4 and Qwen4 as families.py has the others, and the FP8 that they come with."""

import re
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from tests.plugin import families
from tests.plugin.families import HIDDEN, SIZES, TEXT, from_transformers, renamed
from tests.plugin.twins import Twins
from tests.plugin.writers import WRITERS

# What DeepSeek publishes in FP8, and then what vLLM builds unquantized whatever the config says.
DEEPSEEK_V4_FP8 = (
    r"attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b"
    r"|(indexer\.)?compressor\.(wkv|wgate)|indexer\.weights_proj)"
)
QWEN_FP8 = r"language_model.*(self_attn\.\w_proj|shared_expert\.\w+|in_proj_qkv|in_proj_z|out_proj)"


def _with_routing_bias(tensors, pattern):
    return tensors | {name: torch.rand(4) for name in tensors if re.search(pattern, name)}


def laguna():
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    sizes = dict(num_hidden_layers=3, intermediate_size=256, shared_expert_intermediate_size=128)
    attention = dict(layer_types=kinds, num_attention_heads_per_layer=[4, 8, 8], sliding_window=32)
    settings = TEXT | families.QWEN_EXPERTS | sizes | attention
    config, tensors = from_transformers("LagunaForCausalLM", **settings)
    config |= dict(mlp_only_layers=[0], decoder_sparse_step=1, norm_topk_prob=True)
    return config, _with_routing_bias(tensors, "e_score")


def deepseek_v4():
    """In DeepSeek's own tensor names, as its checkpoints are published."""
    settings = SIZES | dict(
        num_key_value_heads=1,
        q_lora_rank=128,
        o_groups=2,
        o_lora_rank=128,
        index_n_heads=8,
        moe_intermediate_size=128,
        n_routed_experts=4,
        num_experts_per_tok=2,
        layer_types=["sliding_attention", "compressed_sparse_attention"],
        mlp_layer_types=["hash_moe", "moe"],
        num_nextn_predict_layers=0,
    )
    config, tensors = from_transformers("DeepseekV4ForCausalLM", **settings)
    own = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_"}
    for old, new in (own | {"attn.norm": "attn.kv_norm"}).items():
        tensors = renamed(tensors, old, new)
    tensors["layers.0.ffn.gate.tid2eid"] = torch.rand(256, 4).topk(2).indices
    config = {k: v for k, v in config.items() if not k.endswith(("layer_types", "rope_parameters"))}
    config |= dict(compress_ratios=[0, 4], num_hash_layers=1, topk_method="noaux_tc")
    return config, _with_routing_bias(tensors, r"gate\.bias")


def qwen4(class_name="Qwen4ExpForConditionalGeneration", **changes):
    """Qwen3.8-Flash-Next, with an n-gram table in its first layer."""
    indexer = dict(n_heads=4, kv_heads=1, head_dim=128, budget=2048, compress_ratio=4)
    text = TEXT | families.DELTA_NET | {f"indexer_{name}": size for name, size in indexer.items()}
    text |= dict(
        head_dim=128,
        rope_parameters=families.mrope(6, 5, 5, mrope_interleaved=True, partial_rotary_factor=0.25),
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        output_gate_type="sigmoid",
        hc_lowrank=320,  # as published: with the four streams, vLLM pads it
        ple_layer_ids=[1],
        ple_embed_dim=128,
        heads_per_ngram=2,
        split_ngram_parts=2,
        ngram_vocab_size_base=100,
    )
    vision = families.QWEN_VISION
    config, tensors = from_transformers(
        class_name, text_config=text | changes, vision_config=vision
    )
    config["vision_config"]["deepstack_visual_indexes"] = []
    return config, tensors


def with_qwen4_draft(model):
    config, tensors = model
    config["text_config"]["mtp_num_hidden_layers"] = 1
    own = families.copy_of_layer(tensors, "model.language_model.layers.1.", "mtp.layers.0.")
    own |= families.copy_of_layer(tensors, "model.language_model.hyper_", "mtp.hyper_")
    for name, streams in dict(embedding=1, hidden=config["text_config"]["hc_count"]).items():
        own[f"mtp.fc_{name}.weight"] = families.matrix(HIDDEN, HIDDEN)
        own[f"mtp.pre_fc_norm_{name}.weight"] = torch.rand(streams * HIDDEN) / 4
    return config, tensors | own


def autoround(twins, kept=()):
    """Symmetric int4 in groups of 128, as AutoRound stores it, with the parts `kept` named."""
    writer, packed = WRITERS["AutoRound as GPTQ"], dict(twins.packed)
    for module in [name.removesuffix(".weight_packed") for name in packed if "_packed" in name]:
        suffixes = ("packed", "scale", "shape")
        words, scale, shape = (packed.pop(f"{module}.weight_{each}") for each in suffixes)
        codes = unpack_from_int32(words, 4, torch.Size(shape))
        zero = torch.zeros(scale.shape, dtype=torch.int8)
        weight = SimpleNamespace(
            codes=codes, zero=zero, scale=scale, bits=4, group_index=torch.arange(shape[1]) // 128
        )
        packed |= {f"{module}.{suffix}": each for suffix, each in writer.tensors(weight).items()}
    extra = {f".*{part}.*": dict(bits=16, data_type="float") for part in kept}
    settings = dict(bits=4, group_size=128, sym=True, data_type="int", extra_config=extra)
    return Twins(twins.config, writer.settings | settings, packed, twins.plain)


def with_fp8(twins, pattern, block=(128, 128), scale_name="weight_scale"):
    """The unquantized modules that match become FP8 in blocks, or by rows if `block` is None."""
    packed, plain = dict(twins.packed), dict(twins.plain)
    for name, weight in twins.packed.items():
        if weight.ndim == 2 and re.search(rf"({pattern})\.weight$", name):
            rows, columns = block or (1, weight.shape[1])
            scale = F.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
            whole = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            whole = whole[: len(weight), : weight.shape[1]]
            packed[name] = (weight / whole).to(torch.float8_e4m3fn)
            packed[name.removesuffix("weight") + scale_name] = scale
            plain[name] = packed[name].float() * whole
    return Twins(twins.config, dict(twins.quantization), packed, plain)


def with_fp8_group(twins, pattern, block=(128, 128)):
    """And the config declares them: as compressed-tensors' FP8_BLOCK, or as weights alone."""
    twins, fp8 = with_fp8(twins, pattern, block), dict(num_bits=8, type="float", symmetric=True)
    own = dict(targets=[f"re:.*{pattern}$"], format="float-quantized")
    if block:
        own["weights"] = fp8 | dict(strategy="block", block_structure=list(block))
        own["input_activations"] = fp8 | dict(strategy="group", group_size=block[1], dynamic=True)
    else:
        own["weights"] = fp8 | dict(strategy="channel")
    groups = twins.quantization["config_groups"]
    groups = {name: each | dict(format="pack-quantized") for name, each in groups.items()}
    twins.quantization |= dict(format="mixed-precision", config_groups=groups | {"fp8": own})
    return twins
