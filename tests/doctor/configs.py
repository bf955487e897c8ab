"""Models' configs, cut down to the fields of their config classes that bear on the cache."""


def config(architecture, **fields):
    return {"architectures": [architecture], "num_hidden_layers": 4, "num_attention_heads": 8, **fields}


def with_images(architecture, **fields):
    text = {"num_hidden_layers": 4, "num_attention_heads": 8, **fields}
    return {"architectures": [architecture], "text_config": text, "vision_config": {"num_attention_heads": 4}}


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_nextn_predict_layers": 1}
INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32}
WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 2}
STATES = {"linear_conv_kernel_dim": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}

CONFIGS = {
    "llama": config("LlamaForCausalLM"),
    "mistral": config("MistralForCausalLM", sliding_window=None),
    "qwen3": config("Qwen3ForCausalLM", sliding_window=None, use_sliding_window=False),
    "minimax-m2": config("MiniMaxM2ForCausalLM", attn_type_list=[1] * 4),
    "gpt-oss": config("GptOssForCausalLM", **WINDOWS),
    "deepseek-v3": config("DeepseekV3ForCausalLM", **LATENT),
    "glm-5": config("GlmMoeDsaForCausalLM", **LATENT, **INDEXER),
    "deepseek-v4": config("DeepseekV4ForCausalLM", compress_ratios=[0, 4, 128, 4], sliding_window=128, **INDEXER),
    "glm-5-flash": with_images("Glm5NextForConditionalGeneration", **LATENT, **INDEXER, **STATES, index_kpool=4),
    "qwen3-vl": with_images("Qwen3VLMoeForConditionalGeneration"),
    "qwen3.5": with_images(
        "Qwen3_5MoeForConditionalGeneration", **STATES, linear_key_head_dim=128, full_attention_interval=4
    ),
    "gemma-4": with_images("Gemma4ForConditionalGeneration", **WINDOWS, use_bidirectional_attention="vision"),
    "gemma-4-assistant": config("Gemma4AssistantForCausalLM"),
    "llama-4": with_images(
        "Llama4ForConditionalGeneration",
        attention_chunk_size=8192,
        layer_types=["chunked_attention"] * 3 + ["full_attention"],
    ),
    "gemma-3n": with_images("Gemma3nForConditionalGeneration", **WINDOWS, num_kv_shared_layers=2),
    "nemotron-h": config("NemotronHForCausalLM", hybrid_override_pattern="M-M*", ssm_state_size=128, mamba_num_heads=8),
    "lfm2": config("Lfm2ForCausalLM", conv_L_cache=3, layer_types=["conv", "full_attention"] * 2),
    "mimo-v2": config("MiMoV2FlashForCausalLM", sliding_window=128),
    "mamba2": {"architectures": ["Mamba2ForCausalLM"], "state_size": 128, "num_heads": 8},
    "bert": config("BertModel", type_vocab_size=2),
    "whisper": {"architectures": ["WhisperForConditionalGeneration"], "is_encoder_decoder": True},
    "mllama": with_images("MllamaForConditionalGeneration", cross_attention_layers=[3]),
    "diffusion-gemma": config("DiffusionGemmaForBlockDiffusion", canvas_length=256),
    "minimax-m3": config("MiniMaxM3SparseForCausalLM", sparse_attention_config={"use_sparse_attention": True}),
    "unknown": config("NextYearsForCausalLM"),
}
