"""What a model's first layer caches for each token. Values and latents depend on neither position nor context."""

from typing import Any, NamedTuple

import numpy as np

from kvforensics.analysis.reveal.model import ModelFiles
from kvforensics.analysis.reveal.weights import ModelWeights
from kvforensics.errors import BadInput
from kvforensics.events.runs import Array

_EMBEDDINGS = "embed_tokens.weight"
_NORMS_ADD_ONE = ("gemma", "gemma2", "gemma3", "gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_PROJECTIONS = ("kv_a_proj_with_mqa", "v_proj", "qkv_proj")
_BATCH_TOKENS = 4096
_INSTEAD = "capture with `--tokens` instead"


class FirstLayer(NamedTuple):
    directions: Array  # [token, head, dimension], each of length 1; a latent is one head
    latent: bool
    key_width: int
    layers: int  # the model's


def unit(vectors: Array) -> Array:
    """The vectors along the last axis, scaled to length 1. One that is zero or not finite becomes zero."""
    with np.errstate(all="ignore"):
        scaled: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.where(np.isfinite(scaled), scaled, 0)


def first_layer(model: ModelFiles) -> FirstLayer:
    try:
        return _compute(model, ModelWeights(model))
    except (LookupError, ValueError, TypeError, AttributeError, ZeroDivisionError):
        raise BadInput(
            f"the weights of {model.name} do not agree with its config.json; give the model as it was served"
        ) from None


def _compute(model: ModelFiles, weights: ModelWeights) -> FirstLayer:
    config = model.config
    embeddings = [name for name in weights.files if name.endswith(_EMBEDDINGS) and ".layers." not in name]
    if not embeddings:
        raise BadInput(f"{model.name} is not laid out like Llama or DeepSeek, so its KV cannot be read; {_INSTEAD}")
    name = min(embeddings, key=lambda name: ("language" not in name, len(name)))
    layer = name.removesuffix(_EMBEDDINGS) + "layers.0."
    heads = config.get("num_key_value_heads") or config["num_attention_heads"]
    key_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    attention = f"{layer}self_attn."
    projection = next((name for name in _PROJECTIONS if f"{attention}{name}.weight" in weights.files), None)
    matrix = weights.matrix(attention + projection) if projection else None
    if matrix is None:
        raise BadInput(
            f"the first layer of {model.name} is not attention, or its weights are packed, and only a first layer's KV "
            f"gives tokens back; give unquantised weights, or {_INSTEAD}"
        )
    latent = projection == "kv_a_proj_with_mqa"
    rows = slice(None)
    gain = None
    if latent:
        heads = 1
        rows = slice(config["kv_lora_rank"])
        gain = weights.get(f"{attention}kv_a_layernorm.weight")
    elif projection == "qkv_proj":
        rows = slice(-heads * key_width, None)
    matrix = matrix[rows]
    bias = weights.get(f"{attention}{projection}.bias")

    table = weights.mapped(name)
    norm = _InputNorm(config, weights, f"{layer}input_layernorm")
    directions = np.empty((len(table), heads, len(matrix) // heads), np.float32)
    for start in range(0, len(table), _BATCH_TOKENS):
        values = norm(table[start : start + _BATCH_TOKENS].astype(np.float32)) @ matrix.T
        if bias is not None:
            values += bias[rows]
        if gain is not None:  # of the latent's own norm, only the gain changes a direction
            values *= gain
        directions[start : start + _BATCH_TOKENS] = unit(values.reshape(len(values), heads, -1))
    return FirstLayer(directions, latent, int(key_width), int(config["num_hidden_layers"]))


class _InputNorm:
    """From embeddings to the input of the first layer's attention."""

    def __init__(self, config: dict[str, Any], weights: ModelWeights, stem: str) -> None:
        family = config.get("model_type") or ""
        self._gain = weights.get(f"{stem}.weight")
        self._bias = weights.get(f"{stem}.bias")
        if self._gain is not None and family in _NORMS_ADD_ONE:
            self._gain += 1
        self._scale = config["hidden_size"] ** 0.5 if family.startswith("gemma") else 1
        self._scale *= config.get("embedding_multiplier") or config.get("scale_emb") or 1
        self._centred = "rms_norm_eps" not in config and (self._bias is not None or "layer_norm_eps" in config)
        self._epsilon = next((config[key] for key in ("rms_norm_eps", "layer_norm_eps") if key in config), 1e-5)

    def __call__(self, hidden: Array) -> Array:
        hidden *= self._scale
        if self._gain is None:  # some models normalise only after attention
            return hidden
        if self._centred:
            hidden -= hidden.mean(axis=1, keepdims=True)
        hidden *= self._gain / np.sqrt(np.mean(hidden**2, axis=1, keepdims=True) + self._epsilon)
        return hidden if self._bias is None else hidden + self._bias
