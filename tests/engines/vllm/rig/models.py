"""Put a tiny random model for each kind of cache in a folder."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

SIZES = {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.3}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
DELTA = {f"linear_{part}_head_dim": 16 for part in ("key", "value")} | {"full_attention_interval": 2}
DELTA |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
IMAGE_TOKEN = 9


def tokenizer():
    """Token n is the word "wn"."""
    vocabulary = {"<image>" if number == IMAGE_TOKEN else f"w{number}": number for number in range(2000)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.add_special_tokens(["<image>"])
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def save(name, architecture, noise=0.0, **settings):
    torch.manual_seed(0)
    model = getattr(transformers, f"{architecture}ForCausalLM")(
        getattr(transformers, f"{architecture}Config")(**SIZES | settings)
    )
    for weights in model.parameters():
        weights.data += torch.randn_like(weights) * noise
    model.save_pretrained(folder / name)
    tokenizer().save_pretrained(folder / name)


def save_with_images(name):
    vision = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**vision, image_size=32, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.Qwen2Config(**SIZES, architectures=["Qwen2ForCausalLM"]),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=16,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder / name)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer(), **options).save_pretrained(folder / name)


def save_adapter(name, layers, width, outputs, scale):
    weights = {}
    for stem in (f"base_model.model.model.layers.{layer}.self_attn.v_proj" for layer in range(layers)):
        weights[f"{stem}.lora_A.weight"] = torch.randn(8, width) * scale
        weights[f"{stem}.lora_B.weight"] = torch.randn(outputs, 8) * scale
    (folder / name).mkdir(exist_ok=True)
    save_file(weights, folder / name / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / name / "adapter_config.json").write_text(json.dumps(config))


transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
folder = Path(sys.argv[1])
save("tiny", "Llama")
save("similar", "Llama", noise=0.004)  # as a draft model, it is right about half the time
save("window", "Gemma2", head_dim=32, sliding_window=24, attn_logit_softcapping=None, final_logit_softcapping=None)
save(
    "recurrent",
    "Lfm2",
    layer_types=["conv", "full_attention"] * 2,
    conv_dim=64,
    block_dim=64,
    block_ff_dim=64,
    block_auto_adjust_ff_dim=False,
)
save("latent", "DeepseekV3", **LATENT, **EXPERTS, n_routed_experts=2, first_k_dense_replace=4, n_group=1, topk_group=1)
save("delta", "Qwen3Next", **DELTA, **EXPERTS, num_experts=2, head_dim=32, mlp_only_layers=[0, 1, 2, 3])
save_with_images("images")
for name in ("red", "blue"):
    save_adapter(name, layers=4, width=64, outputs=64, scale=0.2)
    save_adapter(f"real-{name}", layers=30, width=576, outputs=192, scale=0.05)
