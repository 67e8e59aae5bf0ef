"""Checkpoints of published sizes, as sparse files that hold only their headers."""

import json
import math
import re
import struct
from pathlib import Path

import torch
import transformers

from tests.checkpoint.builder import group

FIXTURES = Path(__file__).parents[1] / "fixtures"
ITEM_BYTES = {"BF16": 2, "I32": 4, "F32": 4, "U8": 1, "F8_E4M3": 1}
QWEN3_30B = dict(
    hidden_size=2048,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    moe_intermediate_size=768,
    vocab_size=151936,
    max_position_embeddings=40960,
)
QWEN3_5_122B = dict(
    hidden_size=3072,
    num_hidden_layers=48,
    num_attention_heads=32,
    linear_num_value_heads=64,
    moe_intermediate_size=1024,
    shared_expert_intermediate_size=1024,
    max_position_embeddings=262144,
    mamba_ssm_dtype="float32",
)
GEMMA4 = dict(
    hidden_size=2816,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_global_key_value_heads=2,
    attention_k_eq_v=True,
    enable_moe_block=True,
    num_experts=128,
    top_k_experts=8,
    moe_intermediate_size=704,
    intermediate_size=2112,
    hidden_size_per_layer_input=0,
    sliding_window=1024,
)
FLASH_NEXT = dict(
    hidden_size=2560,
    num_hidden_layers=48,
    num_experts=512,
    moe_intermediate_size=640,
    max_position_embeddings=262144,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
    output_gate_type="sigmoid",
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
)
# transformers' class, and where the sizes differ from its defaults, which are a published model's.
MODELS = {
    "Qwen3-30B": ("Qwen3MoeForCausalLM", QWEN3_30B),
    "Qwen3-Coder-30B": ("Qwen3MoeForCausalLM", QWEN3_30B | {"max_position_embeddings": 262144}),
    "Qwen3.5-35B": ("Qwen3_5MoeForCausalLM", {"mamba_ssm_dtype": "float32"}),
    "Qwen3.5-122B": ("Qwen3_5MoeForCausalLM", QWEN3_5_122B),
    "Qwen3-Next": ("Qwen3NextForCausalLM", {}),
    "Flash-Next": ("Qwen4ExpForCausalLM", FLASH_NEXT),
    "Gemma-4": ("Gemma4ForCausalLM", GEMMA4),
    "GLM-4.7-Flash": ("Glm4MoeLiteForCausalLM", {"first_k_dense_replace": 1}),
    "DeepSeek-V3.2": ("DeepseekV32ForCausalLM", {"num_hidden_layers": 6}),
    "gpt-oss": ("GptOssForCausalLM", {}),
    "Llama-4": ("Llama4ForCausalLM", {}),
    "Mixtral": ("MixtralForCausalLM", {}),
}


def save_headers(folder, config, tensors, **scheme):
    """`tensors` gives each name's dtype and shape."""
    folder.mkdir(parents=True, exist_ok=True)
    section = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": group(r"re:.*\.experts\..*", **scheme)},
    }
    section |= config.get("quantization_config", {})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for each in (each for each in header.values() if each["dtype"] == "F32"):
            file.seek(8 + len(text) + each["data_offsets"][0])
            file.write(struct.pack("f", 1) * math.prod(each["shape"]))  # `check` reads these
        file.truncate(8 + len(text) + end)
    return folder


def save_published(folder, name, bits=4, extra=(), format=None, **changes):
    """With stacked experts in asymmetric groups of 32 or "nvfp4", and all else in 16 bits."""
    class_name, sizes = MODELS[name]
    model_class = getattr(transformers, class_name)
    section = changes.pop("quantization_config", {})
    if format:
        saved = json.loads((FIXTURES / f"tiny-{format}/config.json").read_text())
        section = saved["quantization_config"] | section
    settings = model_class.config_class(**sizes | changes)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in model_class(settings).state_dict().items()}
    if settings.tie_word_embeddings:
        del shapes["lm_head.weight"]
    tensors = {}
    for tensor, shape in (shapes | dict(extra)).items():
        if not re.search(r"experts\.(gate_up|down)_proj$", tensor):
            tensors[tensor] = "BF16", shape
            continue
        experts, rows, columns = shape
        if format == "nvfp4":
            tensors[f"{tensor}.weight_packed"] = "U8", (experts, rows, columns // 2)
            tensors[f"{tensor}.weight_scale"] = "F8_E4M3", (experts, rows, columns // 16)
            tensors[f"{tensor}.weight_global_scale"] = "F32", (experts, 1)
            continue
        tensors[f"{tensor}.weight_packed"] = "I32", (experts, rows, columns * bits // 32)
        tensors[f"{tensor}.weight_scale"] = "BF16", (experts, rows, columns // 32)
        tensors[f"{tensor}.weight_zero_point"] = "I32", (experts, rows * bits // 32, columns // 32)
    config = json.loads(settings.to_json_string()) | {"architectures": [class_name]}
    return save_headers(folder, config | {"quantization_config": section}, tensors, bits=bits)
