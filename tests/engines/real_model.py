"""Download the rigs' one real model into a folder. Its files are named, as not every mirror of the hub lists them."""

import sys

from huggingface_hub import hf_hub_download

TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt")

for name in ("config.json", "generation_config.json", "model.safetensors", *TOKENIZER):
    hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=sys.argv[1])
