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


def save(name, architecture, noise=0.0, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(**SIZES | settings)
    config.update({name: value for name, value in settings.items() if not hasattr(config, name)})  # SGLang's own
    model = getattr(transformers, f"{architecture}ForCausalLM")(config)
    for weights in model.parameters():
        weights.data += torch.randn_like(weights) * noise
    model.save_pretrained(folder / name)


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
save_adapter("red")
save_adapter("blue")
