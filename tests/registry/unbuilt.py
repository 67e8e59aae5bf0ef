"""The architectures that can have experts and have no tiny model, by the reason."""

# These hold no experts that a row of architectures.py does not cover.
NOTHING_NEW = {
    "It is dense, and only shares code with a model that has experts.": """
        Alpamayo2Edge ClefFlashForJointSchema ColQwen3_5 Cosmos3EdgeForConditionalGeneration
        DFlash2BeamDraftModel DFlashLagunaForCausalLM DSparkMiniMaxDraftModel
        Eagle3DeepseekV2ForCausalLM Eagle3DeepseekV3ForCausalLM EmbeddingGemma2Model ErnieMTPModel
        Exaone4_5_MTP ExaoneMoeMTP Gemma4UnifiedForConditionalGeneration
        Glm4vForConditionalGeneration GlmOcrForConditionalGeneration GlmOcrMTPModel
        HunYuanDenseV1ForCausalLM HunYuanVLForConditionalGeneration K3DSparkModel
        LongCatFlashMTPModel MiniCPMOcrForConditionalGeneration MiniCPMV4_6ForConditionalGeneration
        OpenPanguVLForConditionalGeneration PanguEmbeddedForCausalLM Qwen3_5ForCausalLM
        Qwen3_5ForConditionalGeneration Qwen3_5MTP Step3p5MTP Step5MTP
    """,
    "It puts encoders or a head around another architecture's language model.": """
        BeeForConditionalGeneration Blip2ForConditionalGeneration ClefOmniForJointSchema
        Cohere2VisionForConditionalGeneration ColPaliForRetrieval DeepseekOCR2ForCausalLM
        DeepseekOCRForCausalLM DeepseekV4ForConditionalGeneration DeepseekVLV2ForCausalLM
        Eagle2_5_VLForConditionalGeneration Gemma4ForSlotDecision
        GraniteSpeechForConditionalGeneration GraniteSpeechPlusForConditionalGeneration
        H2OVLChatModel HCXVisionForCausalLM HCXVisionV2ForCausalLM
        InternS1ForConditionalGeneration InternVLChatModel
        JambaForSequenceClassification Lfm2VlForConditionalGeneration
        LightOnOCRForConditionalGeneration LlamaNemotronVLForSequenceClassification
        LlamaNemotronVLModel Llama_Nemotron_Nano_VL LlavaForConditionalGeneration
        LlavaNextForConditionalGeneration LlavaNextVideoForConditionalGeneration
        LlavaOnevisionForConditionalGeneration MiMoV2OmniForCausalLM
        MingV3ASRForConditionalGeneration Mistral3ForConditionalGeneration NVLM_D
        Nemotron3_5TranscribeForConditionalGeneration NemotronH_Nano_Omni_Reasoning_V3
        NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3
        OmniEVIEBackbone OpenVLAForActionPrediction Ovis Ovis2_5 Ovis2_6ForCausalLM
        Ovis2_6_MoeForCausalLM PaliGemmaForConditionalGeneration PixtralForConditionalGeneration
        QianfanOCRForConditionalGeneration Qwen3OmniMoeForConditionalGeneration
        Qwen3_5ForSlotDecision RForConditionalGeneration SkyworkR1VChatModel
        StepVLForConditionalGeneration UltravoxModel UnlimitedOCRForCausalLM
        VoxtralForConditionalGeneration VoxtralRealtimeGeneration
    """,
    "It is a class of the Transformers back end, which no checkpoint names.": """
        TransformersMoEEmbeddingModel TransformersMoEForCausalLM TransformersMoEForMTP
        TransformersMoEForSequenceClassification TransformersMultiModalMoEForCausalLM
    """,
}
UNTESTED = {
    "vLLM builds it only with NVIDIA's libraries.": """
        Dots3NoteForCausalLM Dots3NoteMTPModel FlintForCausalLM
    """,
    "vLLM builds it only on gfx950.": """
        HYV4FlashForCausalLM HYV4FlashVLForConditionalGeneration
    """,
    "vLLM reads its experts only as its makers stack them, which no integer format does.": """
        DbrxForCausalLM ErgoForCausalLM Inkling2ForConditionalGeneration
        Inkling2LoopForConditionalGeneration InklingForCausalLM InklingForConditionalGeneration
    """,
    "It needs an image processor's files to be built.": """
        AriaForConditionalGeneration
    """,
    "transformers has no class for it, and no tiny config has been written.": """
        MistralLarge4ForCausalLM Nemotron4ForConditionalGeneration UnlimitedOCR2TextForCausalLM
    """,
    "It is a draft for which no tiny checkpoint has been written.": """
        DSparkDraftModel DSparkV41DraftModel EagleDeepSeekMTPModel EagleLlama4ForCausalLM
        EagleMistralLarge3ForCausalLM HYV4DFlyModel Inkling2DSparkModel InklingMTPModel
        InternS2MobiusMTP MiniMaxM3MTP MistralLarge4DSparkModel MuseSparkDSparkModel
        Nemotron3_5TranscribeMTPModel NemotronShortcutMTPModel
    """,
}
# These have a tiny model, which the oldest release cannot load even unquantized.
ON_THE_OLDEST = {
    "vLLM 0.27 cannot load its tiny model even unquantized. It is tested on 0.36.": """
        DiffusionGemmaForBlockDiffusion MiniMaxM3SparseForCausalLM Param2MoEForCausalLM
        LongcatFlashNgramForCausalLM Step3p7ForConditionalGeneration
    """,
}


def names(*tables):
    return [name for table in tables for listed in table.values() for name in listed.split()]
