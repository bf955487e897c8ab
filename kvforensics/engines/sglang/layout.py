"""Where SGLang keeps its KV."""

from typing import Any, NamedTuple

import torch

from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool, UnknownLayout
from kvforensics.probe.step import recurrent_state

_SCALE_BYTES = 4


class Caches(NamedTuple):
    """The engine's own objects. `window` and `state` are None where the model has none."""

    full: Any
    window: Any
    state: Any


def caches(scheduler: Any) -> Caches:
    allocator = scheduler.token_to_kv_pool_allocator
    cache = allocator.get_kvcache()
    if type(cache).__name__ == "SWAKVPool":
        return Caches(cache.full_kv_pool, cache.swa_kv_pool, getattr(scheduler.req_to_token_pool, "mamba_pool", None))
    if type(cache).__name__ == "HybridLinearKVPool":
        return Caches(cache.full_kv_pool, None, cache.mamba_pool)
    return Caches(cache, None, None)


def _sparse_parts(cache: Any, page: int) -> LayeredKV:
    """As bytes: fp8 latents carry their scales. An indexer's page holds its tokens' keys, then their scales."""
    keys = page * cache.index_head_dim
    parts = [layer.view(torch.uint8) for layer in cache.kv_buffer if len(layer) == cache.size + page]
    indexers = [layer.view(torch.uint8) for layer in cache.index_k_with_scale_buffer if len(layer)]
    if any(layer.shape[1] != keys + page * _SCALE_BYTES for layer in indexers):
        raise UnknownLayout
    paged = [half.unflatten(1, (page, -1)) for layer in indexers for half in (layer[:, :keys], layer[:, keys:])]
    return LayeredKV([parts], torch.uint8, paged)


def device_pool(name: str, cache: Any, context_length: int) -> KVPool:
    """The first page is padding."""
    page, kind = cache.page_size, type(cache).__name__
    if kind == "DSATokenToKVPool":
        kv = _sparse_parts(cache, page)
    elif kind == "MLATokenToKVPool":
        kv = LayeredKV([[layer] for layer in cache.kv_buffer], cache.dtype)
    else:
        kv = LayeredKV(list(zip(cache.k_buffer, cache.v_buffer, strict=True)), cache.dtype)
    if kv.shape[0] != cache.size + page:
        raise UnknownLayout
    return KVPool(name, kv.shape[0], page, page, kv, trash=0, usable_slots=cache.size, context_length=context_length)


def state_pool(name: str, cache: Any) -> KVPool:
    parts = [part for part in (*cache.mamba_cache.conv, cache.mamba_cache.temporal) if part.numel()]
    return recurrent_state.state_pool(name, parts[0].shape[1], [layer for part in parts for layer in part])
