"""What the rows of architectures.py share: parts of configs, and tensors' published names."""

import re

from tests.plugin import families
from tests.plugin.families import HIDDEN, mrope
from tests.registry import stacks
from tests.registry.tiny import (
    OWN_CODE,
    TEXT,
    TOWER,
)

# For the families that ship their own config class, and so get no defaults.
PLAIN = TEXT | dict(
    hidden_act="silu",
    rms_norm_eps=1e-6,
    rope_parameters=dict(rope_type="default", rope_theta=1e4),
    tie_word_embeddings=False,
    attention_bias=False,
    norm_topk_prob=True,
    routed_scaling_factor=1.0,
    num_shared_experts=1,
    n_shared_experts=1,
)
SIZES = families.TEXT
LATENT = dict(num_key_value_heads=4)
NOAUX = dict(topk_method="noaux_tc", scoring_func="sigmoid")
DEEPSEEK = LATENT | NOAUX | dict(num_nextn_predict_layers=0)
ONE_DENSE = dict(mlp_layer_types=["dense", "sparse"])
HYBRID = dict(layer_types=["linear_attention", "full_attention"])
SLIDING = dict(layer_types=["sliding_attention", "full_attention"])
NO_DEEPSTACK = dict(deepstack_visual_indexes=[])
MROPE = dict(rope_parameters=mrope(12, 10, 10, mrope_interleaved=True))
QWEN3_5 = HYBRID | dict(
    rope_parameters=mrope(4, 2, 2, mrope_interleaved=True, partial_rotary_factor=0.25)
)
QWEN4 = HYBRID | dict(
    head_dim=128,
    rope_parameters=mrope(6, 5, 5, mrope_interleaved=True, partial_rotary_factor=0.25),
    output_gate_type="sigmoid",
    hc_lowrank=320,  # as published: with the four streams, vLLM pads it
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
)
NGRAMS = dict(
    ple_layer_ids=[1],
    ple_embed_dim=128,
    heads_per_ngram=2,
    split_ngram_parts=2,
    ngram_vocab_size_base=100,
)
GEMMA4 = SLIDING | dict(enable_moe_block=True, hidden_size_per_layer_input=0, global_head_dim=64)
GRANITE = dict(edit=stacks.granite_apart, twin=stacks.together(stacks.GRANITE))
GPT_OSS = dict(edit=stacks.gpt_oss_apart, twin=stacks.gpt_oss_together)
STEP_STACKS = dict(edit=stacks.together(stacks.STEP))
BAILING = PLAIN | dict(
    use_bias=False,
    use_qkv_bias=False,
    use_qk_norm=True,
    embedding_dropout=0.0,
    score_function="sigmoid",
    moe_router_enable_expert_bias=True,
)
BAILING3 = BAILING | LATENT | dict(layer_group_size=2, short_conv_kernel_size=4, no_kda_lora=True)
LONGCAT = LATENT | dict(
    num_layers=1,
    zero_expert_num=2,
    zero_expert_type="identity",
    mla_scale_q_lora=True,
    mla_scale_kv_lora=True,
)
MIMO = ONE_DENSE | dict(
    hybrid_layer_pattern=[0, 1],
    moe_layer_freq=[0, 1],
    layernorm_epsilon=1e-5,
    **NOAUX,
)
PANGU = PLAIN | LATENT | dict(sandwich_norm=True)
GQA_PANGU = {k: v for k, v in PLAIN.items() if k not in families.LATENT}
KIMI_LINEAR = (
    PLAIN
    | LATENT
    | dict(
        mla_use_nope=True,
        q_lora_rank=None,
        linear_attn_config=dict(
            kda_layers=[1], full_attn_layers=[2], head_dim=32, num_heads=4, short_conv_kernel_size=4
        ),
    )
)
KIMI_VISION = dict(
    vt_num_attention_heads=2,
    vt_num_hidden_layers=1,
    vt_hidden_size=64,
    vt_intermediate_size=96,
    mm_hidden_size=64,
    qkv_hidden_size=64,
    text_hidden_size=HIDDEN,
    init_pos_emb_height=4,
    init_pos_emb_width=4,
)
STEP = PLAIN | dict(
    num_attention_groups=1, moe_layers_enum="1", max_position_embedding=128, share_q_dim=64
)
STEP3_5 = families.step3_5()[0] | dict(num_nextn_predict_layers=0)
STEP3_7 = {
    key: value
    for key, value in STEP3_5.items()
    if re.search("architectures|router|fp32|norm_exp", key)
}
PERCEPTION = dict(width=64, layers=1, heads=2, mlp_ratio=2.0, image_size=56)
DEEPSEEK_V4 = dict(
    num_key_value_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=128,
    moe_intermediate_size=128,
    o_groups=2,
    o_lora_rank=128,
    layer_types=["sliding_attention", "compressed_sparse_attention"],
    mlp_layer_types=["hash_moe", "moe"],
    num_nextn_predict_layers=0,
)
DEEPSEEKS_OWN = {
    r"^model\.": "",
    "embed_tokens": "embed",
    r"hc_head\.hc_": "hc_head_",
    r"attn\.norm": "attn.kv_norm",
}
V41 = dict(
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
    index_topk=512,
    index_head_dim=128,
    kv_source_layer_ids=[1],
    index_source_layer_ids=[1],
    compress_ratios=[0, 2],
    swiglu_limit=10.0,
    scoring_func="sqrtsoftplus",
    topk_method="noaux_tc",
    rope_theta=1e4,
    compress_rope_theta=1.6e5,
    layer_types=...,
    mlp_layer_types=...,
)
HY4 = (
    LATENT
    | ONE_DENSE
    | dict(
        qk_rope_head_dim=64, indexer_types=["full", "shared"], layer_types=["indexed_attention"] * 2
    )
)
W123 = {
    rf"(experts\.\d)\.{old}_proj": rf"\1.{new}"
    for old, new in dict(gate="w1", down="w2", up="w3").items()
}
KIMIS_OWN = W123 | {r"(layers\.1)\.mlp": r"\1.block_sparse_moe"}
STEP5 = dict(names={r"moe\.share_expert": "share_expert"}, **STEP_STACKS)
LONGCAT_NGRAMS = {
    f"model.ngram_embeddings.{kind}.{n}.weight": shape
    for n in range(2)
    for kind, shape in dict(embedders=(513 + 2 * n, 64), post_projs=(HIDDEN, 64)).items()
}
FOPE = dict(
    rope_type="default", rope_theta=1e4, fope_init_factor=0.5, fope_sep_head=True, num_inv_freq=16
)
FOPE_COEFFICIENTS = {
    f"model.language_model.rotary_emb.{n}_coef": (2, 16, 16) for n in ("sin", "cos")
}
HY4_VISION = TOWER | dict(projector_type="rmsnorm_mlp_adapter", perceive_pre_norm=False)
HY4_NAMES = {
    r"hc_pre\.hc_head": "hc_head",
    r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
    r"(mlp|experts)\.linear_gate": r"\1.gate_proj",
    r"_fn\.weight": "_fn",
    r"\.expert_bias": ".gate.e_score_correction_bias",
}
GLM5 = (
    LATENT
    | ONE_DENSE
    | dict(
        mhc=True,
        indexer_rope_interleave=True,
        mla_use_nope=True,
        **NOAUX,
        qk_rope_head_dim=0,
        layer_types=["linear_attention", "indexed_attention"],
    )
)
ERNIE_VL = dict(
    model_type="ernie4_5_moe_vl",
    auto_map=OWN_CODE,
    text_config=...,
    head_dim=128,
    num_attention_heads=1,
    num_key_value_heads=1,
    tie_word_embeddings=True,
    moe_num_experts=[4, 4],  # for text, and for images
    moe_intermediate_size=[96, 32],
    moe_layer_start_index=[1, 1],
    moe_layer_end_index=[1, 1],
    moe_num_shared_experts=1,
    use_moe=True,
    im_patch_id=3,
    pixel_hidden_size=64,
    spatial_conv_size=2,
    temporal_conv_size=2,
    use_temporal_conv=True,
    vision_config=TOWER
    | dict(
        patch_size=14, spatial_merge_size=2, in_channels=3, mlp_ratio=2, hidden_act="quick_gelu"
    ),
)
# A draft's layer follows the target's in the files, or has a prefix of its own.
NEXT_LAYER = {r"\.mtp_block\.": ".", r"^model\.embed_tokens": "model.layers.2.embed_tokens"}
MTP = {r"^model\.embed_tokens|^lm_head": None, r"^model\.": "mtp."}
QWEN_DRAFT = {"text_config": {"mtp_num_hidden_layers": 1}}
