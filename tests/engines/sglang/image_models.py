"""Tiny random models that take images, with their processors' settings."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

TEXT = {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048, "initializer_range": 0.3}
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]  # from id 3 on
QWEN_IDS = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}
_GEMMA_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}  # from id 3 on
_GEMMA_TOKENS |= {"video_token": "<|video|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_GEMMA_TOKENS |= {"audio_token": "<|audio|>"}


def save_tokenizer(folder, special, **named):
    """Token 17 is the word `w17`."""
    words = ["<unk>", "<s>", "</s>", *special]
    words += [f"w{index}" for index in range(len(words), TEXT["vocab_size"])]
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[: 3 + len(special)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def save_qwen_processor(folder):
    """An image becomes a token for each 32 by 32 pixels."""
    save_tokenizer(folder, QWEN_TOKENS)
    shared = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    shared |= {"size": {"shortest_edge": 1024, "longest_edge": 1 << 20}}
    for name, kind in (
        ("preprocessor_config", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor_config", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / f"{name}.json").write_text(json.dumps(shared | kind))


def save_qwen3_vl(folder):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 10000, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = TEXT | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1, 2], "initializer_range": 0.3}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision, **QWEN_IDS)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    model.save_pretrained(folder)
    # The published checkpoints, and so SGLang, have the experts' weights transposed.
    weights = {name: value.mT if ".experts." in name else value for name, value in model.state_dict().items()}
    save_file({name: value.contiguous() for name, value in weights.items()}, folder / "model.safetensors")
    save_qwen_processor(folder)


def save_gemma4(folder):
    """Only a config, for dummy weights. An image attends to itself in both directions, and has up to 70 tokens."""
    folder.mkdir()
    text = TEXT | {"model_type": "gemma4_text", "num_hidden_layers": 2, "use_bidirectional_attention": "vision"}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 96, "global_head_dim": 64}
    text |= {"num_global_key_value_heads": 2, "attention_k_eq_v": True}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 64}
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    config |= {"text_config": text, "vision_config": vision}
    config |= {f"{name}_id": index for index, name in enumerate(_GEMMA_TOKENS, 3)}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, list(_GEMMA_TOKENS.values()), extra_special_tokens=_GEMMA_TOKENS)
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    (folder / "processor_config.json").write_text(json.dumps(processor))
