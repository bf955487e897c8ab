"""Finds a model's config.json, and reads from its fields how the model uses its cache. No model code is run."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvforensics.engines.modes import Trait
from kvforensics.errors import BadInput

_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_MAX_BYTES = 1 << 26
# Where a multimodal model keeps the config of its language model.
_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
_LAYER_LISTS = ("layer_types", "layers_block_type", "attention_layers")
_LAYER_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global", "hybrid", "moe", "mlp")),
    **dict.fromkeys(("sliding_attention", "local"), Trait.WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "conv"), Trait.RECURRENT),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), Trait.POOLED),
    **dict.fromkeys(("deepseek_sparse_attention", "indexed_attention"), Trait.SPARSE),
    "chunked_attention": Trait.CHUNKED_LOCAL,
}
_STATE_FIELD = re.compile(
    r"mamba_(d_state|d_conv|num_heads)|(ssm_)?state_size|conv_L_cache|linear_(attn_config|conv_kernel_dim)|cca_time0"
)
# GLM-5.3-Flash, which has `index_kpool`, runs its KDA layers as gated delta nets.
_DELTA_NET_OR_MAMBA_2 = ("linear_key_head_dim", "index_kpool", "mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
_MEDIA_FIELD = re.compile(r"(vision|visual|audio|video|sound)(_\w*config)?|(image|audio|video)_token_(id|index)")
# Each turns on a kind of attention that no row in the table of modes describes.
_UNCHECKED_FIELDS = (
    "sparse_attention_config",
    "dual_chunk_attention_config",
    "rswa_window",
    "param_sink_number",
    "kv_source_layer_ids",
    "index_source_layer_ids",
)


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    traits: frozenset[Trait]
    unchecked: tuple[str, ...]  # fields and kinds of layer whose use of the cache is not known


def _hub_cache(environment: Mapping[str, str]) -> str:
    home = environment.get("HF_HOME") or os.path.join(environment.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return os.path.expanduser(cache)


def find_config(model: str, revision: str, download_dir: str | None, environment: Mapping[str, str]) -> Path | None:
    """In the model's folder, or in Hugging Face's cache."""
    candidates = [Path(os.path.expanduser(model), "config.json")]
    if _HUB_NAME.fullmatch(model) and not os.path.isdir(model):
        for cache in filter(None, (download_dir, _hub_cache(environment))):
            repository = Path(cache, "models--" + model.replace("/", "--"))
            try:
                commit = (repository / "refs" / revision).read_text(encoding="ascii").strip()
            except (OSError, ValueError):
                commit = revision
            candidates.append(repository / "snapshots" / commit / "config.json")
    return next(filter(os.path.isfile, candidates), None)


def download_config(model: str, revision: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise BadInput("--download needs huggingface_hub; install it, or give --model-config FILE") from None
    try:
        return Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # its HTTP client's errors have no base in common with its own
        raise BadInput(
            f"the hub did not give the config of {model} ({type(error).__name__}); check the name and your access, or "
            "give --model-config FILE"
        ) from None


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = merge(base[name], value) if is_nested else value
    return merged


def _levels(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for name in _LANGUAGE_MODELS:
        if isinstance(config.get(name), dict):
            yield from _levels(config[name])


def hidden_size(path: Path) -> int:
    """The width of the language model's embeddings, or 0 if the file does not say."""
    try:
        sizes = [level.get("hidden_size") for level in _levels(json.loads(path.read_bytes()))]
    except (OSError, ValueError, AttributeError):
        return 0
    return next((size for size in reversed(sizes) if isinstance(size, int)), 0)


def _list(fields: dict[str, Any], name: str) -> list[Any]:
    value = fields.get(name)
    return value if isinstance(value, list) else []


def _layer_kinds(fields: dict[str, Any]) -> set[str]:
    return {str(kind) for name in _LAYER_LISTS for kind in _list(fields, name)}


def _has_state(fields: dict[str, Any]) -> bool:
    if _list(fields, "attn_type_list"):  # 0 is linear attention
        return 0 in fields["attn_type_list"]
    if _layer_kinds(fields) == {"attention"}:
        return False
    has_linear_groups = fields.get("layer_group_size", 1) not in (None, 0, 1)
    return has_linear_groups or any(_STATE_FIELD.fullmatch(name) for name, value in fields.items() if value)


def _is_bidirectional(fields: dict[str, Any]) -> bool:
    return fields.get("is_causal") is False or fields.get("use_bidirectional_attention") in (True, "all")


def _traits(fields: dict[str, Any]) -> frozenset[Trait]:
    kinds = _layer_kinds(fields)
    has_state = _has_state(fields) or Trait.RECURRENT in map(_LAYER_KINDS.get, kinds)
    has_media = any(_MEDIA_FIELD.fullmatch(name) for name, value in fields.items() if value is not None)
    # A multimodal model, such as PaliGemma, still generates from a cache.
    is_encoder = _is_bidirectional(fields) and not has_media
    has_no_heads = not fields.get("num_attention_heads") and not kinds
    traits = {
        Trait.WINDOW: not kinds and fields.get("sliding_window") and fields.get("use_sliding_window", True),
        Trait.LATENT: fields.get("kv_lora_rank"),
        Trait.SPARSE: fields.get("index_topk"),
        Trait.POOLED: any(ratio not in (0, 1) for ratio in _list(fields, "compress_ratios")),
        Trait.POOLED_INDEXER: fields.get("index_kpool") not in (None, 0, 1),
        Trait.RECURRENT: has_state,
        Trait.OTHER_STATE: has_state and not any(map(fields.get, _DELTA_NET_OR_MAMBA_2)),
        Trait.NO_ATTENTION: is_encoder or fields.get("type_vocab_size") or (has_state and has_no_heads),
        Trait.CHUNKED_LOCAL: fields.get("attention_chunk_size"),
        Trait.SHARED_KV: fields.get("num_kv_shared_layers"),
        Trait.MEDIA: has_media,
        Trait.ENCODER_DECODER: fields.get("is_encoder_decoder") or fields.get("cross_attention_layers"),
        Trait.DIFFUSION: fields.get("canvas_length"),
        Trait.PREFIX_LM: fields.get("prefix_lm"),
    }
    of_layers = (_LAYER_KINDS.get(kind) for kind in kinds)
    return frozenset([*(trait for trait, is_present in traits.items() if is_present), *filter(None, of_layers)])


def read_config(path: Path, overrides: Mapping[str, Any]) -> ModelConfig:
    file = path / "config.json" if os.path.isdir(path) else path
    try:
        with file.open("rb") as stream:
            config = json.loads(stream.read(_MAX_BYTES))
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}; give the model's config.json") from None
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise BadInput(f"{file} is not a JSON object; give the model's config.json")
    config = merge(config, overrides)
    fields = {name: value for level in _levels(config) for name, value in level.items()}
    unchecked = [name for name in _UNCHECKED_FIELDS if fields.get(name)]
    unchecked += [f"layers of the kind {kind}" for kind in sorted(_layer_kinds(fields) - _LAYER_KINDS.keys())]
    if any(ratio not in (0, 4, 128) for ratio in _list(fields, "compress_ratios")):
        unchecked.append("compress_ratios other than 4 and 128")
    traits = _traits(fields)
    if _is_bidirectional(fields) and Trait.NO_ATTENTION not in traits:
        unchecked.append("attention in both directions")
    architecture = next(iter(_list(config, "architectures")), "")
    return ModelConfig(str(architecture), traits, tuple(unchecked))
