"""Two-layer models of real families, under their real tensor names: (config, tensors).

The names come from transformers' own `save_pretrained` wherever it has the family.
"""

import json
import re
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from testing.oracle import clamped_swiglu

HIDDEN = 128
SIZES = dict(
    vocab_size=256,
    hidden_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    tie_word_embeddings=False,
)
TEXT = SIZES | dict(head_dim=64)
QWEN_EXPERTS = dict(moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2)
QWEN_VISION = dict(
    depth=1,
    hidden_size=64,
    intermediate_size=80,
    num_heads=2,
    out_hidden_size=HIDDEN,
    num_position_embeddings=16,
)
DELTA_NET = QWEN_EXPERTS | dict(
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    linear_num_key_heads=8,
    linear_num_value_heads=32,
    shared_expert_intermediate_size=128,
    layer_types=["linear_attention", "full_attention"],
)
SHARED_EXPERT = dict(
    intermediate_size=192,
    moe_intermediate_size=128,
    n_routed_experts=4,
    num_experts_per_tok=2,
    first_k_dense_replace=1,
)
LATENT = dict(
    kv_lora_rank=64, q_lora_rank=64, qk_rope_head_dim=32, qk_nope_head_dim=32, v_head_dim=32
)
DEEPSEEK = SIZES | SHARED_EXPERT | LATENT | dict(num_key_value_heads=4, n_group=1, topk_group=1)


def matrix(rows, columns):
    return torch.randn(rows, columns) / columns**0.5


def mrope(*sections, **others):
    return dict(rope_type="default", rope_theta=1e4, mrope_section=list(sections), **others)


def from_transformers(class_name, **config):
    """With stacked experts taken apart, as llm-compressor saves them."""
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    with tempfile.TemporaryDirectory() as folder:
        model_class(model_class.config_class(**config)).save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
        config = json.loads(Path(folder, "config.json").read_text())
    tensors = {}
    for name, tensor in saved.items():
        if not (stack := re.fullmatch(r"(.*experts)\.(gate_up_proj|down_proj|up_proj)", name)):
            tensors[name] = tensor
            continue
        leaves = ("gate_proj", "up_proj") if stack[2] == "gate_up_proj" else [stack[2]]
        transposed = tensor.shape[1 if stack[2] == "down_proj" else 2] != HIDDEN
        for expert, weight in enumerate(tensor.mT if transposed else tensor):
            for leaf, part in zip(leaves, weight.chunk(len(leaves)), strict=True):
                tensors[f"{stack[1]}.{expert}.{leaf}.weight"] = part
    return config, {name: matrix(*t.shape) if t.ndim == 2 else t for name, t in tensors.items()}


def renamed(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


def copy_of_layer(tensors, old, new):
    return renamed({name: t.flip(0) for name, t in tensors.items() if old in name}, old, new)


def qwen3():
    return from_transformers("Qwen3MoeForCausalLM", **TEXT | QWEN_EXPERTS)


def qwen3_next():
    return from_transformers("Qwen3NextForCausalLM", **TEXT | DELTA_NET)


def qwen3_vl():
    rope = mrope(12, 10, 10, mrope_interleaved=True)
    config, tensors = from_transformers(
        "Qwen3VLMoeForConditionalGeneration",
        text_config=TEXT | QWEN_EXPERTS | dict(moe_intermediate_size=192, rope_parameters=rope),
        vision_config=QWEN_VISION | dict(deepstack_visual_indexes=[0]),
    )
    config["text_config"] |= dict(num_experts=4, norm_topk_prob=True)
    return config, tensors


def qwen3_5():
    rope = mrope(4, 2, 2, mrope_interleaved=True, partial_rotary_factor=0.25)
    config, tensors = from_transformers(
        "Qwen3_5MoeForConditionalGeneration",
        text_config=TEXT | DELTA_NET | dict(rope_parameters=rope, mtp_num_hidden_layers=1),
        vision_config=QWEN_VISION,
    )
    config["vision_config"]["deepstack_visual_indexes"] = []
    tensors |= copy_of_layer(tensors, "model.language_model.layers.1.", "mtp.layers.0.")
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.ones(HIDDEN)
    return config, tensors | {"mtp.fc.weight": matrix(HIDDEN, 2 * HIDDEN)}


def glm4(**others):
    settings = TEXT | SHARED_EXPERT | dict(attention_bias=True) | others
    config, tensors = from_transformers("Glm4MoeForCausalLM", **settings)
    draft = "model.layers.2."
    tensors |= copy_of_layer(tensors, "model.layers.1.", draft)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{draft}{norm}.weight"] = torch.ones(HIDDEN)
    for table in ("embed_tokens", "shared_head.head"):
        tensors[f"{draft}{table}.weight"] = matrix(256, HIDDEN)
    tensors[f"{draft}eh_proj.weight"] = matrix(HIDDEN, 2 * HIDDEN)
    return config | dict(num_nextn_predict_layers=1), tensors


def glm4v():
    text = dict(use_qk_norm=False, rope_parameters=mrope(4, 6, 6, partial_rotary_factor=0.5))
    vision = dict(depth=1, hidden_size=64, num_heads=2, intermediate_size=96, image_size=28)
    return from_transformers(
        "Glm4vMoeForConditionalGeneration",
        text_config=TEXT | SHARED_EXPERT | text,
        vision_config=vision | dict(out_hidden_size=HIDDEN),
    )


def glm4_flash():
    kinds = ["dense", "sparse"]
    config, tensors = from_transformers("Glm4MoeLiteForCausalLM", mlp_layer_types=kinds, **DEEPSEEK)
    return config | dict(topk_method="noaux_tc"), tensors


def gemma4(**others):
    text = dict(
        intermediate_size=128,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=96,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        layer_types=["sliding_attention", "full_attention"],
        global_head_dim=64,
        num_global_key_value_heads=2,
        sliding_window=32,
        tie_word_embeddings=True,
    )
    vision = dict(
        hidden_size=64,
        intermediate_size=80,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        position_embedding_size=16,
    )
    return from_transformers(
        "Gemma4ForConditionalGeneration", text_config=TEXT | text | others, vision_config=vision
    )


def minimax_m2():
    experts = dict(intermediate_size=128, num_local_experts=4, num_experts_per_tok=2)
    config, tensors = from_transformers("MiniMaxM2ForCausalLM", **TEXT | experts)
    return config | dict(rotary_dim=32, use_routing_bias=True, scoring_func="sigmoid"), tensors


def minimax_m3():
    text = dict(
        head_dim=128,
        intermediate_size=128,
        dense_intermediate_size=192,
        shared_intermediate_size=128,
        num_local_experts=4,
        num_experts_per_tok=2,
        mlp_layer_types=["dense", "sparse"],
        layer_types=["full_attention"] * 2,
    )
    vision = dict(hidden_size=64, intermediate_size=80, num_hidden_layers=1, num_attention_heads=2)
    config, tensors = from_transformers(
        "MiniMaxM3SparseForConditionalGeneration",
        text_config=TEXT | text,
        vision_config=vision | dict(image_size=56),
        projector_hidden_size=128,
        merged_hidden_size=512,
    )
    config["text_config"] |= dict(
        moe_layer_freq=[0, 1],  # vLLM 0.27 does not read mlp_layer_types
        hidden_act="swigluoai",
        use_gemma_norm=True,
        use_routing_bias=True,
        scoring_func="sigmoid",
        architectures=["MiniMaxM3SparseForCausalLM"],
    )
    merging = dict(spatial_merge_size=2, temporal_patch_size=2)  # where vLLM 0.27 looks for them
    config["vision_config"]["img_token_compression_config"] = merging
    return config, tensors


def nemotron(**others):
    settings = {key: value for key, value in TEXT.items() if key != "num_hidden_layers"} | dict(
        layers_block_type=["mamba", "moe", "attention"],
        intermediate_size=96,
        ssm_state_size=16,
        mamba_num_heads=16,
        mamba_head_dim=16,
        n_groups=2,
        n_routed_experts=4,
        moe_intermediate_size=192,
        moe_shared_expert_intermediate_size=128,
    )
    config, tensors = from_transformers("NemotronHForCausalLM", **settings | others)
    for key in ("layers_block_type", "mtp_layers_block_type", "time_step_limit"):
        config.pop(key, None)
    config |= dict(hybrid_override_pattern="ME*", num_hidden_layers=3)
    return config, renamed(tensors, "backbone.embedding.", "backbone.embeddings.")


def llama4():
    text = dict(
        intermediate_size=192,
        intermediate_size_mlp=192,
        num_local_experts=4,
        attention_chunk_size=32,
    )
    vision = dict(
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=256,
        vision_output_dim=128,
        image_size=56,
        projector_input_dim=128,
        projector_output_dim=128,
    )
    return from_transformers(
        "Llama4ForConditionalGeneration", text_config=TEXT | text, vision_config=vision
    )


def deepseek():
    config, tensors = from_transformers("DeepseekV3ForCausalLM", **DEEPSEEK)
    routing = dict(topk_method="noaux_tc", scoring_func="sigmoid", num_nextn_predict_layers=0)
    return config | routing, tensors


def kimi_k2_5():
    text, tensors = deepseek()
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    block, patches = "vision_tower.encoder.blocks.0", "vision_tower.patch_embed"
    shapes = {
        f"{block}.wqkv": (192, 64),
        f"{block}.wo": (64, 64),
        f"{block}.mlp.fc0": (80, 64),
        f"{block}.mlp.fc1": (64, 80),
        f"{block}.norm0": (64,),
        f"{block}.norm1": (64,),
        f"{patches}.proj": (64, 3, 14, 14),
        "vision_tower.encoder.final_layernorm": (64,),
        "mm_projector.pre_norm": (64,),
        "mm_projector.proj.0": (256, 256),
        "mm_projector.proj.2": (HIDDEN, 256),
    }
    tensors |= _weights(shapes | {f"{patches}.pos_emb": (4, 4, 64)})
    tensors |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    sizes = dict(num_attention_heads=2, num_hidden_layers=1, hidden_size=64, intermediate_size=80)
    vision = sizes | {f"vt_{key}": value for key, value in sizes.items()}
    vision |= dict(patch_size=14, mm_hidden_size=64, text_hidden_size=HIDDEN)
    config = dict(
        architectures=["KimiK25ForConditionalGeneration"],
        model_type="kimi_k25",
        text_config=text,
        vision_config=vision | dict(init_pos_emb_height=4, init_pos_emb_width=4),
        media_placeholder_token_id=3,
        tie_word_embeddings=False,
    )
    return config, tensors


def step3_5():
    config = dict(
        architectures=["Step3p5ForCausalLM"],
        model_type="step3p5",
        vocab_size=256,
        hidden_size=HIDDEN,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_attention_groups=2,
        head_dim=64,
        max_position_embeddings=128,
        max_seq_len=128,
        use_moe=True,
        norm_expert_weight=True,
        sliding_window=32,
        moe_num_experts=4,
        moe_top_k=2,
        moe_intermediate_size=128,
        share_expert_dim=128,
        moe_layers_enum="1",
        layer_types=["full_attention"] * 2,
        use_head_wise_attn_gate=True,
        use_moe_router_bias=True,
        moe_router_activation="sigmoid",
        need_fp32_gate=True,
        moe_router_scaling_factor=3.0,
        rope_theta=[1e4, 1e4],
        partial_rotary_factors=[0.5, 0.5],
        swiglu_limits=[0, 7],
        swiglu_limits_shared=[0, 0],
        tie_word_embeddings=False,
        yarn_only_types=["full_attention"],
    )
    shapes = {
        "model.embed_tokens": (256, HIDDEN),
        "lm_head": (256, HIDDEN),
        "model.norm": (HIDDEN,),
    }
    shapes["model.layers.1.moe.gate"] = (4, HIDDEN)
    for layer in ("model.layers.0", "model.layers.1"):
        for name, rows in dict(q=256, k=128, v=128, g=4).items():
            shapes[f"{layer}.self_attn.{name}_proj"] = (rows, HIDDEN)
        shapes[f"{layer}.self_attn.o_proj"] = (HIDDEN, 256)
        shapes |= {f"{layer}.self_attn.{name}_norm": (64,) for name in "qk"}
        shapes |= {f"{layer}.{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")}
    widths = {"0.mlp": 192, "1.share_expert": 128} | {f"1.moe.experts.{e}": 128 for e in range(4)}
    for mlp, width in widths.items():
        shapes |= {f"model.layers.{mlp}.{name}_proj": (width, HIDDEN) for name in ("gate", "up")}
        shapes[f"model.layers.{mlp}.down_proj"] = (HIDDEN, width)
    return config, _weights(shapes) | {"model.layers.1.moe.router_bias": torch.zeros(4)}


def _weights(shapes):
    return {f"{n}.weight": matrix(*s) if len(s) == 2 else torch.ones(s) for n, s in shapes.items()}


# Mistral's own format has params.json, and names of its own. The order of these matters.
_MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    **{
        f"self_attn.{name}_proj.": f"attention.w{name}." for name in ("q_a", "q_b", "kv_b", *"qkvo")
    },
    "self_attn.kv_a_proj_with_mqa": "attention.wkv_a_with_mqa",
    **{f"self_attn.{name}_a_layernorm": f"attention.{name}_a_norm" for name in ("q", "kv")},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "layers.0.mlp.": "layers.0.feed_forward.",
    "mlp.": "",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
}
_MISTRAL_SIZES = dict(
    dim=HIDDEN,
    head_dim=64,
    hidden_dim=192,
    n_heads=4,
    rope_theta=1e4,
    norm_eps=1e-6,
    vocab_size=256,
    tied_embeddings=False,
    max_position_embeddings=128,
    max_seq_len=128,
)


def _in_mistrals_names(tensors):
    for old, new in _MISTRAL_NAMES.items():
        tensors = renamed(tensors, old, new)
    return {name: tensor for name, tensor in tensors.items() if "e_score" not in name}


def mistral_large():
    moe = dict(
        num_experts=4,
        num_experts_per_tok=2,
        expert_hidden_dim=128,
        first_k_dense_replace=1,
        num_shared_experts=1,
        route_every_n=1,
        routed_scale=1.0,
        num_expert_groups=1,
        num_expert_groups_per_tok=1,
    )
    context = dict(original_max_position_embeddings=64)
    config = dict(
        n_layers=2,
        n_kv_heads=4,
        moe=moe,
        llama_4_scaling=context | dict(beta=0.1),
        yarn=context | dict(factor=2, apply_scale=False, beta=32, alpha=1),
    )
    return _MISTRAL_SIZES | LATENT | config, _in_mistrals_names(deepseek()[1])


def mistral_dense():
    """No experts, but with zero points the plugin takes it on ROCm all the same."""
    settings = TEXT | dict(num_hidden_layers=1, intermediate_size=192)
    tensors = from_transformers("MistralForCausalLM", **settings)[1]
    return _MISTRAL_SIZES | dict(n_layers=1, n_kv_heads=2), _in_mistrals_names(tensors)


FAMILIES = [
    qwen3,
    qwen3_next,
    qwen3_vl,
    qwen3_5,
    glm4,
    glm4v,
    glm4_flash,
    gemma4,
    minimax_m2,
    minimax_m3,
    nemotron,
    llama4,
    deepseek,
    kimi_k2_5,
    step3_5,
    mistral_large,
]
# Each family's own definition, where it is not SiLU times up.
ACTIVATIONS = {
    gemma4: lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    nemotron: lambda up: up.relu() ** 2,
    step3_5: lambda gate, up: F.silu(gate).clamp(max=7) * up.clamp(-7, 7),
    minimax_m3: clamped_swiglu,
}
