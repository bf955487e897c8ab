"""Put a tiny random model for each kind of cache in a folder."""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SIZES = {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048, "initializer_range": 0.3}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
LATENT |= EXPERTS | {
    "n_routed_experts": 2,
    "first_k_dense_replace": 3,
    "n_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
}
RECURRENT = {f"linear_{part}_head_dim": 16 for part in ("key", "value")} | {"full_attention_interval": 2}
RECURRENT |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")} | {"head_dim": 32, "num_experts": 2}
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
WINDOW |= {"head_dim": 32, "num_experts": 2, "mlp_layer_types": ["dense"] * 3, "use_sliding_window": True}
COMPRESSED = {"compress_ratios": [0, 4, 128], "head_dim": 512, "num_key_value_heads": 1, "q_lora_rank": 32}
COMPRESSED |= {"o_lora_rank": 32, "o_groups": 2, "index_n_heads": 2, "index_topk": 512, "sliding_window": 128}
COMPRESSED |= EXPERTS | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1}
COMPRESSED |= {"index_head_dim": 128, "qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "v_head_dim": 512}
COMPRESSED |= {"hc_mult": 4, "hc_sinkhorn_iters": 2, "hc_eps": 1e-6, "compress_rope_theta": 40000, "window_size": 128}
COMPRESSED |= {"topk_method": "noaux_tc", "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0, "num_hash_layers": 0}
YARN = {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 2048, "beta_fast": 32, "beta_slow": 1}
POOLED = LATENT | {"qk_rope_head_dim": 0, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
POOLED |= {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 2048, "linear_head_dim": 16, "linear_num_heads": 2}
POOLED |= {"index_kpool": 4, "index_kpool_compress": True, "index_kpool_always_select_tail": True}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}


def save(name, architecture, noise=0.0, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(**SIZES | settings)
    config.update({name: value for name, value in settings.items() if not hasattr(config, name)})  # SGLang's own
    model = getattr(transformers, f"{architecture}ForCausalLM")(config)
    for weights in model.parameters():
        weights.data += torch.randn_like(weights) * noise
    model.save_pretrained(folder / name)


def save_config(name, architecture, model_type, **settings):
    """Of a model that is served with dummy weights."""
    (folder / name).mkdir(exist_ok=True)
    config = {"architectures": [architecture], "model_type": model_type, **settings}
    (folder / name / "config.json").write_text(json.dumps(config))


def save_adapter(name):
    stems = [f"base_model.model.model.layers.{layer}.self_attn.{part}_proj" for layer in range(3) for part in "qkv"]
    shapes = {"A": (8, 64), "B": (64, 8)}
    (folder / name).mkdir(exist_ok=True)
    weights = {f"{stem}.lora_{half}.weight": torch.randn(shapes[half]) * 0.2 for stem in stems for half in shapes}
    save_file(weights, folder / name / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    (folder / name / "adapter_config.json").write_text(json.dumps(config))


transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
folder = Path(sys.argv[1])
save("tiny", "Llama")
save("similar", "Llama", noise=0.004)  # as a draft model, it is right about half the time
save("latent", "DeepseekV3", **LATENT)
save("sparse", "GlmMoeDsa", **LATENT, index_n_heads=2, index_head_dim=128, index_topk=2048)
save("window", "Mellum", **WINDOW, **EXPERTS)
save("recurrent", "Qwen3Next", **RECURRENT, **EXPERTS, shared_expert_intermediate_size=16)
eagle = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}, architectures=["LlamaForCausalLMEagle"])
eagle.save_pretrained(folder / "eagle")  # served with dummy weights
save_config("compressed", "DeepseekV4ForCausalLM", "deepseek_v4", **SIZES | COMPRESSED, rope_scaling=YARN)
save_config(
    "pooled",
    "Glm5NextForConditionalGeneration",
    "glm5_next",
    text_config=SIZES | POOLED,
    language_model_only=True,
    vision_config=VISION | {"swiglu_limit": 10.0},
)
save_adapter("red")
save_adapter("blue")
