"""Download the rigs' one real model into a folder. Its files are named, as not every mirror of the hub lists them."""

import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt")

if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "generation_config.json", "model.safetensors", *TOKENIZER):
        hf_hub_download(MODEL, name, local_dir=sys.argv[1])
