"""The rigs' tiny random models behind a real tokenizer. Each is made once, and kept with its rig."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.engines.sglang import servers as sglang
from tests.engines.vllm import engine as vllm

_RIG_VOCABULARY = 2000
_VOCABULARY = 49152
# The tokenizer's own format, for messages that have parts. Each item stays where the client put it.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if 'text' in part['type'] %}{{ part['text'] }}{% else %}MARK{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _widen(folder):
    import torch
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["vocab_size"] = _VOCABULARY
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)  # so that a draft model gets the same rows as its target
    for name, value in sorted(weights.items()):
        if len(value) == _RIG_VOCABULARY:
            weights[name] = torch.randn(_VOCABULARY, value.shape[1], generator=generator) * 0.3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _add_tokenizer(folder, real, special, mark):
    """`special` renames, by id, special tokens that the chat format does not use."""
    names = json.loads((real / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (real / name).read_text()
        for number, word in special.items():
            text = text.replace(f'"{names[str(number)]["content"]}"', f'"{word}"')
        (folder / name).write_text(text)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if mark:
        (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("MARK", mark))


def _worded(rig, name, save=None, special=None, mark=None):
    """`save` writes a model that the rig does not have. `mark` stands for an image or a sound in a prompt."""
    kept = rig / "models/audit" / name / "worded"  # SGLang's rig loads the tokenizer of a folder with this name
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            folder = Path(scratch, "model")
            if save:
                save(folder)
            else:
                shutil.copytree(rig / "models" / name, folder)
            _widen(folder)
            _add_tokenizer(folder, rig / "models/real", special or {}, mark)
            folder.rename(kept)
    return kept


def vllm_text(name="tiny"):
    return _worded(vllm.RIG, name)


def vllm_images():
    """LLaVA. An image of any size is 16 tokens."""
    return _worded(vllm.RIG, "images", special={9: "<image>"}, mark="<image>")


def vllm_audio():
    """Qwen2-Audio. A second of sound is 25 tokens."""

    def save(folder):
        program = vllm.SOURCES / "audio_model.py"
        subprocess.run([vllm.RIG / "bin/python", program, vllm.MODELS / "tiny", folder], check=True)

    special = {8: "<|audio_bos|>", 9: "<|AUDIO|>", 7: "<|audio_eos|>"}
    return _worded(vllm.RIG, "audio", save, special, "".join(special.values()))


def sglang_text(name="tiny"):
    return _worded(sglang.RIG, name)


def sglang_images():
    """Qwen3-VL. An image is a token for each 32 by 32 pixels."""
    from tests.engines.sglang.image_models import QWEN_TOKENS, save_qwen3_vl

    start, end, image, _ = QWEN_TOKENS
    return _worded(sglang.RIG, "images", save_qwen3_vl, dict(enumerate(QWEN_TOKENS, 3)), start + image + end)
