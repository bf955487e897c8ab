"""Tiny configs of architectures that are served with vLLM's dummy weights."""

import json

from tests.engines.vllm.engine import MODELS, RIG, environment

_SIZES = {"vocab_size": 2000, "hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 1024}

DEEPSEEK_V4 = _SIZES | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 2,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "index_n_heads": 2,
    "dspark_target_layer_ids": [0, 1],
    "dspark_markov_rank": 8,
    "dspark_noise_token_id": 5,
    "n_mtp_layers": 1,
}

_GLM_5_FLASH_TEXT = _SIZES | {
    "num_nextn_predict_layers": 1,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "dense"],
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 2,
    "index_kpool": 4,
    "linear_head_dim": 16,
    "linear_num_heads": 2,
    "pad_token_id": 0,
    "mhc": False,
    "mla_use_nope": True,
    "indexer_rope_interleave": False,
}
GLM_5_FLASH = {"architectures": ["Glm5NextForCausalLM"], "model_type": "glm5_next", "text_config": _GLM_5_FLASH_TEXT}

NEMOTRON_H = _SIZES | {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*",
    "num_key_value_heads": 2,
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 1,
}

VISION_START = 6
VISION_END = 7
VIDEO = 8
IMAGE = 9
QWEN_3_5 = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": _SIZES
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [],
    },
    "vision_start_token_id": VISION_START,
    "image_token_id": IMAGE,
    "vision_end_token_id": VISION_END,
    "video_token_id": VIDEO,
}

_GEMMA_4_TEXT = _SIZES | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
GEMMA_4 = _GEMMA_4_TEXT | {"architectures": ["Gemma4ForCausalLM"]}
GEMMA_4_ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "text_config": _GEMMA_4_TEXT,
    "backbone_hidden_size": 64,
}


def dummy_model(folder, config, name="model"):
    """Options for `script`."""
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(config))
    return {"model": folder / name, "tokenizer": str(MODELS / "tiny"), "tokenizer_mode": "hf", "load_format": "dummy"}


def qwen_with_images(folder):
    """Options for `script`. An image is 16 tokens."""
    options = dummy_model(folder, QWEN_3_5)
    model = options["model"]
    names = {"vision_start": VISION_START, "image_pad": IMAGE, "vision_end": VISION_END, "video_pad": VIDEO}
    tokenizer = json.loads((MODELS / "tiny/tokenizer.json").read_text())
    vocabulary = {word: number for word, number in tokenizer["model"]["vocab"].items() if number not in names.values()}
    special = {f"<|{name}|>": number for name, number in names.items()}
    tokenizer["model"]["vocab"] = vocabulary | special
    [added] = tokenizer["added_tokens"]
    tokenizer["added_tokens"] = [added | {"content": word, "id": number} for word, number in special.items()]
    processor = {"patch_size": 4, "size": {"shortest_edge": 32 * 32, "longest_edge": 32 * 32}}
    files = {
        "tokenizer": tokenizer,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "preprocessor_config": processor | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config": processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, content in files.items():
        (model / f"{name}.json").write_text(json.dumps(content))
    return options | {"tokenizer": str(model), "limit_mm_per_prompt": {"image": 1, "video": 0}}


def with_torchvision(release):
    """An `env` for `script`. Qwen3.5 and GLM import it; the other tests start faster without."""
    return {"PYTHONPATH": f"{environment(release)['PYTHONPATH']}:{RIG / 'torchvision'}"}


def drafts(method, count, **more):
    """Dummy weights would have every draft rejected. This sampler of vLLM's accepts any number of them, by chance."""
    rates = [0.75**number for number in range(1, count + 1)]
    sampling = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    return {"method": method, "num_speculative_tokens": count, **sampling, **more}
