"""How to make a tiny checkpoint of each architecture. unbuilt.py has the others."""


from tests.plugin import families
from tests.plugin.families import HIDDEN, mrope
from tests.registry import stacks
from tests.registry.tiny import (
    OWN_CODE,
    TEXT,
    TOWER,
    Draft,
    Tiny,
    added,
    built,
    family,
    saved,
    text_only,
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

BUILT = {
    "AXK1ForCausalLM": Tiny(saved(**DEEPSEEK, first_k_dense_replace=0)),
    "AfmoeForCausalLM": Tiny(
        saved(**SLIDING, score_func="sigmoid", route_norm=True, n_group=1, topk_group=1)
    ),
    "AliceAIForCausalLM": Tiny(
        built(
            "alice_ai",
            **PLAIN | HYBRID,
            linear_conv_kernel_dim=4,
            block_attn_res_block_size=2,
            kda_allow_negative_eigenvalues=False,
            router_score_function="sigmoid",
            router_bias_correction=True,
        )
    ),
    "BailingMoeForCausalLM": Tiny(built("bailing_moe", **BAILING)),
    "BailingMoeV2ForCausalLM": Tiny(built("bailing_moe", **BAILING)),
    "BailingMoeV2_5ForCausalLM": Tiny(built("bailing_hybrid", **BAILING3)),
    "BailingMoeV3ForCausalLM": Tiny(built("bailing_hybrid", **BAILING3)),
    "BailingMoeV3VLForConditionalGeneration": Tiny(
        built(
            "bailing_moe_v3_vl",
            text_config=BAILING3,
            vision_config=TOWER | NO_DEEPSTACK,
            mrope_section=[8, 4, 4],
        )
    ),
    "BeamForCausalLM": Tiny(saved(**ONE_DENSE | SLIDING)),
    "Cohere2MoeForCausalLM": Tiny(saved()),
    "DeepseekForCausalLM": Tiny(built("deepseek", **GQA_PANGU, moe_layer_freq=1)),
    "DeepseekV2ForCausalLM": Tiny(saved(**LATENT)),
    "DeepseekV3ForCausalLM": Tiny(saved(**DEEPSEEK)),
    "DeepseekV32ForCausalLM": Tiny(saved(**DEEPSEEK | ONE_DENSE)),
    "DeepseekV4ForCausalLM": Tiny(
        saved(**DEEPSEEK_V4),
        dict(
            layer_types=...,
            mlp_layer_types=...,
            rope_parameters=...,
            compress_ratios=[0, 4],
            num_hash_layers=1,
            topk_method="noaux_tc",
        ),
        DEEPSEEKS_OWN,
        "bfloat16",
    ),
    "DiffusionGemmaForBlockDiffusion": Tiny(saved()),
    "Ernie4_5_MoeForCausalLM": Tiny(saved()),
    "Ernie4_5_VLMoeForConditionalGeneration": Tiny(
        saved(
            text_config=dict(
                moe_intermediate_size=[96, 32],
                num_attention_heads=1,
                num_key_value_heads=1,
                moe_num_shared_experts=1,
            ),
            vision_config=dict(intermediate_size=128),
        ),
        PLAIN | ERNIE_VL,
    ),
    "ExaoneMoeForCausalLM": Tiny(saved(sliding_windows=[32, 32], is_moe_layer=[False, True])),
    "ExaoneMoEForCausalLM": Tiny(saved("ExaoneMoeForCausalLM")),
    "FlexOlmoForCausalLM": Tiny(saved()),
    "Gemma4ForCausalLM": Tiny(saved(**GEMMA4)),
    "Gemma4ForConditionalGeneration": Tiny(family(families.gemma4)),
    "Glm4MoeForCausalLM": Tiny(saved(head_dim=64)),
    "Glm4MoeLiteForCausalLM": Tiny(family(families.glm4_flash)),
    "Glm4vMoeForConditionalGeneration": Tiny(family(families.glm4v)),
    "Glm5NextForConditionalGeneration": Tiny(saved(text_config=GLM5)),
    "GlmMoeDsaForCausalLM": Tiny(saved(**DEEPSEEK | ONE_DENSE)),
    "GptOssForCausalLM": Tiny(saved(), **GPT_OSS),
    "GraniteMoeForCausalLM": Tiny(saved(), **GRANITE),
    "GraniteMoeHybridForCausalLM": Tiny(
        saved(layer_types=["mamba", "attention"], mamba_n_heads=8, mamba_d_state=16), **GRANITE
    ),
    "GraniteMoeSharedForCausalLM": Tiny(saved(), **GRANITE),
    "GraniteMoeSWAForCausalLM": Tiny(saved()),
    "HYV3ForCausalLM": Tiny(
        saved(
            **ONE_DENSE,
            first_k_dense_replace=1,
            expert_hidden_dim=96,
            route_norm=True,
            qk_norm=True,
        )
    ),
    "HYV4ForCausalLM": Tiny(saved(**HY4), names=HY4_NAMES),
    "HYV4VLForConditionalGeneration": Tiny(
        built("hy_v4_vl", text_config=PLAIN | HY4 | MROPE, vision_config=TOWER), names=HY4_NAMES
    ),
    "HunYuanMoEV1ForCausalLM": Tiny(
        saved(
            moe_intermediate_size=192,
            head_dim=32,
            use_qk_norm=True,
            use_mixed_mlp_moe=1,
            num_shared_expert=1,
        )
    ),
    "InternVLForConditionalGeneration": Tiny(
        saved(
            text_config=dict(model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"]),
            tie_word_embeddings=False,
        )
    ),
    "InternS2PreviewForConditionalGeneration": Tiny(
        saved("Qwen3_5MoeForConditionalGeneration", text_config=QWEN3_5, vision_config=NO_DEEPSTACK)
    ),
    "JambaForCausalLM": Tiny(saved(attn_layer_period=2, attn_layer_offset=1, mamba_dt_rank=32)),
    "K2HorizonForCausalLM": Tiny(
        built(
            "k2_horizon",
            **PLAIN,
            moe_gate_bias=True,
            router_score_func="sigmoid",
            router_scaling_factor=1.0,
            mlp_only_layers=[0],
            decoder_sparse_step=1,
            mova_num_experts=0,
            mova_num_experts_per_tok=0,
            rope_head_dim=64,
            query_key_norm=True,
            attention_gate_func=None,
            layernorm_num_groups=1,
        )
    ),
    "KimiK25ForConditionalGeneration": Tiny(family(families.kimi_k2_5)),
    "KimiK3ForConditionalGeneration": Tiny(
        built("kimi_k3", text_config=KIMI_LINEAR, vision_config=KIMI_VISION), names=KIMIS_OWN
    ),
    "KimiLinearForCausalLM": Tiny(
        saved(**LATENT | HYBRID),
        KIMI_LINEAR | dict(q_lora_rank=64),
        {r"0\.block_sparse_moe": "0.mlp"},
    ),
    "KimiVLForConditionalGeneration": Tiny(
        built("kimi_vl", text_config=families.DEEPSEEK | NOAUX, vision_config=TOWER)
    ),
    "Kolibri1ForCausalLM": Tiny(saved()),
    "LagunaForCausalLM": Tiny(
        saved(
            **SLIDING,
            num_attention_heads_per_layer=[4, 8],
            mlp_only_layers=[0],
            decoder_sparse_step=1,
            norm_topk_prob=True,
        ),
        dropped={r"\.(router|routed_experts)\.e_score": ".e_score"},
    ),
    "Lfm2MoeForCausalLM": Tiny(saved(layer_types=["conv", "full_attention"])),
    "Llama4ForCausalLM": Tiny(saved(num_experts_per_tok=1)),
    "Llama4ForConditionalGeneration": Tiny(family(families.llama4)),
    "LongcatFlashForCausalLM": Tiny(saved(**LONGCAT)),
    "MellumForCausalLM": Tiny(saved()),
    "MiMoV2FlashForCausalLM": Tiny(built("mimo_v2_flash", **PLAIN | MIMO)),
    "MiMoV2ForCausalLM": Tiny(built("mimo_v2", **PLAIN | MIMO)),
    "MiniCPM5MoEForCausalLM": Tiny(built("minicpm5_moe", **PLAIN | LATENT)),
    "MiniCPMV4_7ForConditionalGeneration": Tiny(
        saved(text_config=QWEN3_5 | dict(model_type="qwen3_5_moe_text"))
    ),
    "MiniMaxM2ForCausalLM": Tiny(family(families.minimax_m2)),
    "MiniMaxM3SparseForConditionalGeneration": Tiny(family(families.minimax_m3)),
    "MistralLarge3ForCausalLM": Tiny(family(families.mistral_large)),
    "MixtralForCausalLM": Tiny(saved()),
    "MuseSparkForConditionalGeneration": Tiny(
        saved(
            text_config=dict(moe_hidden_size=128, num_shared_experts=0),
            audio_config=dict(num_hidden_layers=4, hidden_sizes=[32] * 4, depths=[1] * 4),
            out_hidden_size=256,
        ),
        dtype="bfloat16",
    ),
    "NemotronHForCausalLM": Tiny(family(families.nemotron)),
    "NemotronHPuzzleForCausalLM": Tiny(family(families.nemotron, moe_latent_size=64)),
    "OlmoeForCausalLM": Tiny(saved()),
    "OpenAIPrivacyFilterForTokenClassification": Tiny(saved(), **GPT_OSS),
    "PanguProMoEV2ForCausalLM": Tiny(
        built("PanguProMoE", **GQA_PANGU, router_enable_expert_bias=True),
        names={r"gate\.e_score": "e_score"},
    ),
    "PanguUltraMoEForCausalLM": Tiny(built("pangu_ultra_moe", **PANGU)),
    "Param2MoEForCausalLM": Tiny(built("param2moe", **BAILING)),
    "PhiMoEForCausalLM": Tiny(saved("PhimoeForCausalLM", attention_bias=True, lm_head_bias=True)),
    "Qwen2MoeForCausalLM": Tiny(saved()),
    "Qwen3MoeForCausalLM": Tiny(saved()),
    "Qwen3NextForCausalLM": Tiny(saved(**HYBRID)),
    "Qwen3OmniMoeThinkerForConditionalGeneration": Tiny(
        saved(
            text_config=MROPE | dict(head_dim=64),
            vision_config=dict(
                image_size=64, deepstack_visual_indexes=[0], apply_vit_abs_pos_embed=True
            ),
        )
    ),
    "Qwen3VLMoeForConditionalGeneration": Tiny(family(families.qwen3_vl)),
    "Qwen3_5MoeForCausalLM": Tiny(saved(**HYBRID)),
    "Qwen3_5MoeForConditionalGeneration": Tiny(
        saved(text_config=QWEN3_5, vision_config=NO_DEEPSTACK)
    ),
    "Qwen4ExpForCausalLM": Tiny(saved(**QWEN4), dtype="bfloat16"),
    "Qwen4ExpForConditionalGeneration": Tiny(
        saved(text_config=QWEN4 | NGRAMS, vision_config=NO_DEEPSTACK), dtype="bfloat16"
    ),
    "Qwen4MoeForConditionalGeneration": Tiny(
        saved(text_config=QWEN4, vision_config=NO_DEEPSTACK), dtype="bfloat16"
    ),
    "SarvamMLAForCausalLM": Tiny(built("sarvam_mla", **BAILING | LATENT)),
    "SarvamMoEForCausalLM": Tiny(built("sarvam_moe", **BAILING)),
    "Step3TextForCausalLM": Tiny(built("step3_text", **STEP), **STEP_STACKS),
    "Step3VLForConditionalGeneration": Tiny(
        built(
            "step3_vl",
            text_config=STEP | dict(architectures=["Step3TextForCausalLM"]),
            vision_config=TOWER | dict(output_hidden_size=64, image_size=56),
        ),
        **STEP_STACKS,
    ),
    "Step3p5ForCausalLM": Tiny(family(families.step3_5)),
    "Step3p7ForConditionalGeneration": Tiny(
        saved(text_config=ONE_DENSE, vision_config=dict(image_size=56, mlp_ratio=2.0)),
        dict(
            auto_map=OWN_CODE,
            vision_config=PERCEPTION
            | dict(
                output_dim=None,
                ls_init_value=0.1,
                use_abs_posemb=True,
                use_cls_token=False,
                use_ln_post=False,
                use_ln_pre=True,
                use_rope2d=True,
            ),
        ),
    ),
    "Step5ForCausalLM": Tiny(built("step5", **STEP3_5), **STEP5),
    "Step5ForConditionalGeneration": Tiny(
        built("step5_vl", text_config=STEP3_5 | dict(model_type="step5"), vision_config=PERCEPTION),
        **STEP5,
    ),
    "ZayaForCausalLM": Tiny(saved(num_experts_per_tok=1), edit=stacks.together(stacks.FUSED)),
    "DeepseekV41ForCausalLM": Tiny(
        built("deepseek_v41", **PLAIN | DEEPSEEK_V4 | V41),
        names={r"^language_model\.": "", "lm_head": "head"} | DEEPSEEKS_OWN | W123,
        dtype="bfloat16",
    ),
    "LongcatFlashNgramForCausalLM": Tiny(
        saved("LongcatFlashForCausalLM", **LONGCAT),
        dict(ngram_vocab_size_ratio=2, emb_split_num=2, emb_neighbor_num=2),
        edit=added(LONGCAT_NGRAMS),
    ),
    "InternS1ProForConditionalGeneration": Tiny(
        saved(
            "Qwen3VLMoeForConditionalGeneration",
            text_config=dict(
                head_dim=64, norm_topk_prob=True, router_n_groups=2, rope_parameters=FOPE
            ),
            vision_config=NO_DEEPSTACK,
        ),
        edit=added(FOPE_COEFFICIENTS),
    ),
    "InternS2MobiusForConditionalGeneration": Tiny(
        built(
            "qwen3_5_moe",
            text_config=PLAIN | QWEN3_5 | dict(num_blocks=1),
            vision_config=TOWER | NO_DEEPSTACK,
        )
    ),
    "Glm5NextForCausalLM": Tiny(built("glm5_next_text", **PLAIN | GLM5)),
    "MiniMaxM3SparseForCausalLM": Tiny(text_only(families.minimax_m3)),
    "DeepseekV3BidirectionalModel": Tiny(saved("DeepseekV3ForCausalLM", **DEEPSEEK)),
    "KimiK31ForConditionalGeneration": Tiny(
        built("kimi_k31", text_config=KIMI_LINEAR, vision_config=KIMI_VISION), names=KIMIS_OWN
    ),
    # Drafts
    "KimiK3MTPModel": Draft(
        "KimiK3ForConditionalGeneration",
        NEXT_LAYER | W123 | {r"\.mlp\.": ".block_sparse_moe.", "^model": "language_model.model"},
        dict(text_config=dict(num_nextn_predict_layers=1)),
    ),
    "BailingMoeV25MTPModel": Draft("BailingMoeV2_5ForCausalLM", NEXT_LAYER),
    "BailingMoeV3MTPModel": Draft("BailingMoeV3ForCausalLM", NEXT_LAYER),
    "DeepSeekMTPModel": Draft("DeepseekV3ForCausalLM", NEXT_LAYER),
    "DeepseekV32MTPModel": Draft("DeepseekV32ForCausalLM", NEXT_LAYER),
    "DeepSeekV4MTPModel": Draft(
        "DeepseekV4ForCausalLM",
        {
            r"^model\.embed_tokens": "mtp.0.emb.tok_emb",
            r"^model\.layers\.2(\.mtp_block)?": "mtp.0",
            r"shared_head\.": "",
            **W123,
            r"gate\.e_score_correction_": "gate.",
        },
        dict(num_nextn_predict_layers=1, compress_ratios=[0, 4, 0]),
    ),
    "Glm4MoeLiteMTPModel": Draft("Glm4MoeLiteForCausalLM", NEXT_LAYER),
    "Glm4MoeMTPModel": Draft("Glm4MoeForCausalLM", NEXT_LAYER),
    "Glm5NextMTPModel": Draft(
        "Glm5NextForConditionalGeneration",
        NEXT_LAYER | {r"^model\.": "model.language_model."},
        dict(text_config=dict(num_nextn_predict_layers=1)),
    ),
    "HYV3MTPModel": Draft("HYV3ForCausalLM", NEXT_LAYER),
    "HYV4MTPModel": Draft("HYV4ForCausalLM", NEXT_LAYER),
    "NemotronHMTPModel": Draft(
        "NemotronHForCausalLM",
        MTP,
        dict(num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E"),
    ),
    "OpenPanguMTPModel": Draft("PanguUltraMoEForCausalLM", NEXT_LAYER),
    "Qwen3NextMTP": Draft("Qwen3NextForCausalLM", MTP),
    "Qwen3_5MoeMTP": Draft("Qwen3_5MoeForConditionalGeneration", MTP, QWEN_DRAFT),
    "Qwen4ExpMTP": Draft(
        "Qwen4ExpForConditionalGeneration", MTP | {"_input_mix_padding": None}, QWEN_DRAFT
    ),
}

# For an architecture, the cases that vLLM alone cannot load either, and what the refusal says.
REFUSED = {}
