"""A tiny random model that hears a second of sound as 25 tokens. Arguments: a text model's folder, and its own."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

SOUND = "<|AUDIO|>"
BEGIN = "<|audio_bos|>"
END = "<|audio_eos|>"
text_model, folder = map(Path, sys.argv[1:])
special = {9: SOUND, 8: BEGIN, 7: END}
vocabulary = {special.get(number, f"w{number}"): number for number in range(2000)}
words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
words.add_special_tokens(list(special.values()))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")

llama = json.loads((text_model / "config.json").read_text())
sizes = {name: value for name, value in llama.items() if name.endswith(("_size", "_layers", "_heads", "_range"))}
encoder = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
config = transformers.Qwen2AudioConfig(
    audio_config=transformers.Qwen2AudioEncoderConfig(**encoder, num_mel_bins=16),
    text_config=transformers.Qwen2Config(**sizes, architectures=["Qwen2ForCausalLM"]),
    audio_token_index=9,
)
torch.manual_seed(0)
transformers.Qwen2AudioForConditionalGeneration(config).save_pretrained(folder)
features = transformers.WhisperFeatureExtractor(feature_size=16)
transformers.Qwen2AudioProcessor(features, tokenizer).save_pretrained(folder)
