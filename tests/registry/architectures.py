"""How to make a tiny checkpoint of each architecture. unbuilt.py has the others."""

from functools import partial

from tests.plugin import families
from tests.registry import settings as s
from tests.registry import stacks
from tests.registry.tiny import (
    OWN_CODE,
    TOWER,
    Draft,
    Tiny,
    added,
    built,
    family,
    saved,
    text_only,
)

BUILT = {
    "AXK1ForCausalLM": Tiny(saved(**s.DEEPSEEK, first_k_dense_replace=0)),
    "AfmoeForCausalLM": Tiny(
        saved(**s.SLIDING, score_func="sigmoid", route_norm=True, n_group=1, topk_group=1)
    ),
    "AliceAIForCausalLM": Tiny(
        built(
            "alice_ai",
            **s.PLAIN | s.HYBRID,
            linear_conv_kernel_dim=4,
            block_attn_res_block_size=2,
            kda_allow_negative_eigenvalues=False,
            router_score_function="sigmoid",
            router_bias_correction=True,
        )
    ),
    "BailingMoeForCausalLM": Tiny(built("bailing_moe", **s.BAILING)),
    "BailingMoeV2ForCausalLM": Tiny(built("bailing_moe", **s.BAILING)),
    "BailingMoeV2_5ForCausalLM": Tiny(built("bailing_hybrid", **s.BAILING3)),
    "BailingMoeV3ForCausalLM": Tiny(built("bailing_hybrid", **s.BAILING3)),
    "BailingMoeV3VLForConditionalGeneration": Tiny(
        built(
            "bailing_moe_v3_vl",
            text_config=s.BAILING3,
            vision_config=TOWER | s.NO_DEEPSTACK,
            mrope_section=[8, 4, 4],
        )
    ),
    "BeamForCausalLM": Tiny(saved(**s.ONE_DENSE | s.SLIDING)),
    "Cohere2MoeForCausalLM": Tiny(saved()),
    "DeepseekForCausalLM": Tiny(built("deepseek", **s.GQA_PANGU, moe_layer_freq=1)),
    "DeepseekV2ForCausalLM": Tiny(saved(**s.LATENT)),
    "DeepseekV3ForCausalLM": Tiny(saved(**s.DEEPSEEK)),
    "DeepseekV32ForCausalLM": Tiny(saved(**s.DEEPSEEK | s.ONE_DENSE)),
    "DeepseekV4ForCausalLM": Tiny(
        saved(**s.DEEPSEEK_V4),
        dict(
            layer_types=...,
            mlp_layer_types=...,
            rope_parameters=...,
            compress_ratios=[0, 4],
            num_hash_layers=1,
            topk_method="noaux_tc",
        ),
        s.DEEPSEEKS_OWN,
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
        s.PLAIN | s.ERNIE_VL,
        {r"^model\.vision": "vision"},
    ),
    "ExaoneMoeForCausalLM": Tiny(saved(sliding_windows=[32, 32], is_moe_layer=[False, True])),
    "ExaoneMoEForCausalLM": Tiny(saved("ExaoneMoeForCausalLM")),
    "FlexOlmoForCausalLM": Tiny(saved()),
    "Gemma4ForCausalLM": Tiny(saved(**s.GEMMA4)),
    "Gemma4ForConditionalGeneration": Tiny(family(families.gemma4)),
    "Glm4MoeForCausalLM": Tiny(saved(head_dim=64)),
    "Glm4MoeLiteForCausalLM": Tiny(family(families.glm4_flash)),
    "Glm4vMoeForConditionalGeneration": Tiny(family(families.glm4v)),
    "Glm5NextForConditionalGeneration": Tiny(saved(text_config=s.GLM5)),
    "GlmMoeDsaForCausalLM": Tiny(saved(**s.DEEPSEEK | s.ONE_DENSE)),
    "GptOssForCausalLM": Tiny(saved(), **s.GPT_OSS),
    "GraniteMoeForCausalLM": Tiny(saved(), **s.GRANITE),
    "GraniteMoeHybridForCausalLM": Tiny(
        saved(layer_types=["mamba", "attention"], mamba_n_heads=8, mamba_d_state=16), **s.GRANITE
    ),
    "GraniteMoeSharedForCausalLM": Tiny(saved(), **s.GRANITE),
    "GraniteMoeSWAForCausalLM": Tiny(saved()),
    "HYV3ForCausalLM": Tiny(
        saved(
            **s.ONE_DENSE,
            first_k_dense_replace=1,
            expert_hidden_dim=96,
            route_norm=True,
            qk_norm=True,
        )
    ),
    "HYV4ForCausalLM": Tiny(saved(**s.HY4), names=s.HY4_NAMES),
    "HYV4VLForConditionalGeneration": Tiny(
        built("hy_v4_vl", text_config=s.PLAIN | s.HY4 | s.MROPE, vision_config=s.HY4_VISION),
        names=s.HY4_NAMES,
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
        saved(
            "Qwen3_5MoeForConditionalGeneration",
            text_config=s.QWEN3_5,
            vision_config=s.NO_DEEPSTACK,
        )
    ),
    "JambaForCausalLM": Tiny(saved(attn_layer_period=2, attn_layer_offset=1, mamba_dt_rank=32)),
    "K2HorizonForCausalLM": Tiny(
        built(
            "k2_horizon",
            **s.PLAIN,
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
        built("kimi_k3", text_config=s.KIMI_LINEAR, vision_config=s.KIMI_VISION), names=s.KIMIS_OWN
    ),
    "KimiLinearForCausalLM": Tiny(
        saved(**s.LATENT | s.HYBRID),
        s.KIMI_LINEAR | dict(q_lora_rank=64),
        {r"0\.block_sparse_moe": "0.mlp"},
    ),
    "KimiVLForConditionalGeneration": Tiny(
        built("kimi_vl", text_config=families.DEEPSEEK | s.NOAUX, vision_config=TOWER)
    ),
    "Kolibri1ForCausalLM": Tiny(saved()),
    "LagunaForCausalLM": Tiny(
        saved(
            **s.SLIDING,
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
    "LongcatFlashForCausalLM": Tiny(saved(**s.LONGCAT)),
    "MellumForCausalLM": Tiny(saved()),
    "MiMoV2FlashForCausalLM": Tiny(built("mimo_v2_flash", **s.PLAIN | s.MIMO)),
    "MiMoV2ForCausalLM": Tiny(built("mimo_v2", **s.PLAIN | s.MIMO)),
    "MiniCPM5MoEForCausalLM": Tiny(built("minicpm5_moe", **s.PLAIN | s.LATENT)),
    "MiniCPMV4_7ForConditionalGeneration": Tiny(
        saved(text_config=s.QWEN3_5 | dict(model_type="qwen3_5_moe_text"))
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
    "OpenAIPrivacyFilterForTokenClassification": Tiny(
        saved(), edit=stacks.gpt_oss_apart, twin=partial(stacks.gpt_oss_together, interleaved=False)
    ),
    "PanguProMoEV2ForCausalLM": Tiny(
        built("PanguProMoE", **s.GQA_PANGU, router_enable_expert_bias=True),
        names={r"gate\.e_score": "e_score"},
    ),
    "PanguUltraMoEForCausalLM": Tiny(built("pangu_ultra_moe", **s.PANGU)),
    "Param2MoEForCausalLM": Tiny(built("param2moe", **s.BAILING)),
    "PhiMoEForCausalLM": Tiny(saved("PhimoeForCausalLM", attention_bias=True, lm_head_bias=True)),
    "Qwen2MoeForCausalLM": Tiny(saved()),
    "Qwen3MoeForCausalLM": Tiny(saved()),
    "Qwen3NextForCausalLM": Tiny(saved(**s.HYBRID)),
    "Qwen3OmniMoeThinkerForConditionalGeneration": Tiny(
        saved(
            text_config=s.MROPE | dict(head_dim=64),
            vision_config=dict(
                image_size=64, deepstack_visual_indexes=[0], apply_vit_abs_pos_embed=True
            ),
        )
    ),
    "Qwen3VLMoeForConditionalGeneration": Tiny(family(families.qwen3_vl)),
    "Qwen3_5MoeForCausalLM": Tiny(saved(**s.HYBRID)),
    "Qwen3_5MoeForConditionalGeneration": Tiny(
        saved(text_config=s.QWEN3_5, vision_config=s.NO_DEEPSTACK)
    ),
    "Qwen4ExpForCausalLM": Tiny(saved(**s.QWEN4), dtype="bfloat16"),
    "Qwen4ExpForConditionalGeneration": Tiny(
        saved(text_config=s.QWEN4 | s.NGRAMS, vision_config=s.NO_DEEPSTACK), dtype="bfloat16"
    ),
    "Qwen4MoeForConditionalGeneration": Tiny(
        saved(text_config=s.QWEN4, vision_config=s.NO_DEEPSTACK), dtype="bfloat16"
    ),
    "SarvamMLAForCausalLM": Tiny(built("sarvam_mla", **s.BAILING | s.LATENT)),
    "SarvamMoEForCausalLM": Tiny(built("sarvam_moe", **s.BAILING)),
    "Step3TextForCausalLM": Tiny(built("step3_text", **s.STEP), **s.STEP_STACKS),
    "Step3VLForConditionalGeneration": Tiny(
        built(
            "step3_vl",
            text_config=s.STEP | dict(architectures=["Step3TextForCausalLM"]),
            vision_config=TOWER | dict(output_hidden_size=64, image_size=56),
        ),
        **s.STEP_STACKS,
    ),
    "Step3p5ForCausalLM": Tiny(family(families.step3_5)),
    "Step3p7ForConditionalGeneration": Tiny(
        saved(text_config=s.ONE_DENSE, vision_config=dict(image_size=56, mlp_ratio=2.0)),
        dict(
            auto_map=OWN_CODE,
            text_config=s.STEP3_7,
            vision_config=s.PERCEPTION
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
    "Step5ForCausalLM": Tiny(built("step5", **s.STEP3_5), **s.STEP5),
    "Step5ForConditionalGeneration": Tiny(
        built(
            "step5_vl", text_config=s.STEP3_5 | dict(model_type="step5"), vision_config=s.PERCEPTION
        ),
        **s.STEP5,
    ),
    "ZayaForCausalLM": Tiny(saved(num_experts_per_tok=1), edit=stacks.together(stacks.FUSED)),
    "DeepseekV41ForCausalLM": Tiny(
        built("deepseek_v41", **s.PLAIN | s.DEEPSEEK_V4 | s.V41),
        names={r"^language_model\.": "", "lm_head": "head"} | s.DEEPSEEKS_OWN | s.W123,
        dtype="bfloat16",
    ),
    "LongcatFlashNgramForCausalLM": Tiny(
        saved("LongcatFlashForCausalLM", **s.LONGCAT),
        dict(ngram_vocab_size_ratio=2, emb_split_num=2, emb_neighbor_num=2),
        edit=added(s.LONGCAT_NGRAMS),
    ),
    "InternS1ProForConditionalGeneration": Tiny(
        saved(
            "Qwen3VLMoeForConditionalGeneration",
            text_config=dict(
                head_dim=64, norm_topk_prob=True, router_n_groups=2, rope_parameters=s.FOPE
            ),
            vision_config=s.NO_DEEPSTACK,
        ),
        edit=added(s.FOPE_COEFFICIENTS),
    ),
    "InternS2MobiusForConditionalGeneration": Tiny(
        built(
            "qwen3_5_moe",
            text_config=s.PLAIN | s.QWEN3_5 | dict(num_blocks=1),
            vision_config=TOWER | s.NO_DEEPSTACK,
        )
    ),
    "Glm5NextForCausalLM": Tiny(built("glm5_next_text", **s.PLAIN | s.GLM5)),
    "MiniMaxM3SparseForCausalLM": Tiny(text_only(families.minimax_m3)),
    "DeepseekV3BidirectionalModel": Tiny(saved("DeepseekV3ForCausalLM", **s.DEEPSEEK)),
    "KimiK31ForConditionalGeneration": Tiny(
        built("kimi_k31", text_config=s.KIMI_LINEAR, vision_config=s.KIMI_VISION), names=s.KIMIS_OWN
    ),
    # Drafts
    "KimiK3MTPModel": Draft(
        "KimiK3ForConditionalGeneration",
        s.NEXT_LAYER
        | s.W123
        | {r"\.mlp\.": ".block_sparse_moe.", "^model": "language_model.model"},
        dict(text_config=dict(num_nextn_predict_layers=1)),
    ),
    "BailingMoeV25MTPModel": Draft("BailingMoeV2_5ForCausalLM", s.NEXT_LAYER),
    "BailingMoeV3MTPModel": Draft("BailingMoeV3ForCausalLM", s.NEXT_LAYER),
    "DeepSeekMTPModel": Draft("DeepseekV3ForCausalLM", s.NEXT_LAYER),
    "DeepseekV32MTPModel": Draft("DeepseekV32ForCausalLM", s.NEXT_LAYER),
    "DeepSeekV4MTPModel": Draft(
        "DeepseekV4ForCausalLM",
        {
            r"^model\.embed_tokens": "mtp.0.emb.tok_emb",
            r"^model\.layers\.2(\.mtp_block)?": "mtp.0",
            r"shared_head\.": "",
            **s.W123,
            r"shared_experts\.gate_proj": "shared_experts.w1",
            r"shared_experts\.up_proj": "shared_experts.w3",
            r"gate\.e_score_correction_": "gate.",
        },
        dict(num_nextn_predict_layers=1, compress_ratios=[0, 4, 0]),
    ),
    "Glm4MoeLiteMTPModel": Draft("Glm4MoeLiteForCausalLM", s.NEXT_LAYER),
    "Glm4MoeMTPModel": Draft("Glm4MoeForCausalLM", s.NEXT_LAYER),
    "Glm5NextMTPModel": Draft(
        "Glm5NextForConditionalGeneration",
        s.NEXT_LAYER | {r"^model\.": "model.language_model."},
        dict(text_config=dict(num_nextn_predict_layers=1)),
    ),
    "HYV3MTPModel": Draft("HYV3ForCausalLM", s.NEXT_LAYER),
    "HYV4MTPModel": Draft("HYV4ForCausalLM", s.NEXT_LAYER),
    "NemotronHMTPModel": Draft(
        "NemotronHForCausalLM",
        s.MTP,
        dict(num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E"),
    ),
    "OpenPanguMTPModel": Draft("PanguUltraMoEForCausalLM", s.NEXT_LAYER),
    "Qwen3NextMTP": Draft("Qwen3NextForCausalLM", s.MTP),
    "Qwen3_5MoeMTP": Draft("Qwen3_5MoeForConditionalGeneration", s.MTP, s.QWEN_DRAFT),
    "Qwen4ExpMTP": Draft(
        "Qwen4ExpForConditionalGeneration", s.MTP | {"_input_mix_padding": None}, s.QWEN_DRAFT
    ),
}

# The cases that vLLM alone cannot load either, and what the refusal says.
REFUSED = {
    "MuseSparkForConditionalGeneration": (".*", "on ROCm"),
    "MiMoV2ForCausalLM": ("fp8|hybrid|mixed", "fused and in FP8"),
    "HYV4MTPModel": ("^all|^rest", "shared_head.head"),  # it knows only an unquantized output head
    # Any pattern for the draft in GPTQ's `dynamic` makes vLLM build all of it unquantized.
    "Qwen3_5MoeMTP": ("gptq", "no quantized experts"),
}
REFUSED_ON_THE_OLDEST = {"FlexOlmoForCausalLM": (".*", "no quantized experts")}
