"""Tiny random models, one for each kind of cache."""

import torch
import transformers

VOCABULARY = 50_000
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
    "eos_token_id": None,
    "bos_token_id": None,
    "pad_token_id": None,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_CONFIGS = {
    "full": lambda: transformers.LlamaConfig(**_COMMON),
    "sliding": lambda: transformers.MistralConfig(**_COMMON, sliding_window=12),
    "hybrid": lambda: transformers.Gemma3TextConfig(
        **_COMMON, head_dim=16, sliding_window=12, layer_types=["sliding_attention"] * 3 + ["full_attention"]
    ),
    "latent": lambda: transformers.DeepseekV3Config(**_COMMON, **_LATENT, first_k_dense_replace=4),
}


def build(kind="full", dtype="float32", device="cpu"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        _CONFIGS[kind](), attn_implementation="sdpa", dtype=getattr(torch, dtype)
    )
    return model.to(device).eval()
