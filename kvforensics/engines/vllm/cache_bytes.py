"""Where a group's layers keep each token's bytes.

Whatever the layout, vLLM gives a layer one strided [block, head, token, content] view. The fingerprints follow its
strides, so a block need not be contiguous, as under LHBNC and BHLNC it is not.
"""

from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.vllm import allow_list
from kvforensics.probe.cache.layered import LayeredKV

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_INDEXER_KEY_BYTES = 128
_INDEXER_SCALE_BYTES = 4


class UnknownPages(Exception):
    """Its argument names what lays pages out in a way that is not known."""


def of(layers: list[tuple[Any, str]], slots: int) -> LayeredKV:
    """Each layer comes with the class of its backend, which is on the allow-list."""
    parts: list[Tensor] = []
    dtypes = set()
    for layer, backend in layers:
        if backend in allow_list.INDEXER_BACKENDS:
            its = _indexer_parts(layer)
            dtypes.add(torch.uint8)
        else:
            its = [_rows(layer, backend)]
            dtypes.add(_dtype(layer))
        if its[0].shape[0] * its[0].shape[1] != slots:
            raise UnknownPages(type(layer).__name__)
        parts += its
    page = min(part.shape[1] for part in parts)
    parts = [_in_pages_of(page, part) for part in parts]
    if len(dtypes) > 1:
        return LayeredKV([], torch.uint8, [part.view(torch.uint8) for part in parts])
    dtype = dtypes.pop()
    return LayeredKV([], dtype, [part.view(torch.uint8) for part in parts] if dtype == torch.uint8 else parts)


def _dtype(layer: Any) -> torch.dtype:
    """Scales among the values could pass for NaNs, so such rows are bytes."""
    if layer.kv_cache_dtype in allow_list.TRITON_CACHE_DTYPES:
        return torch.uint8
    dtype: torch.dtype = _FP8.get(layer.kv_cache_dtype, layer.kv_cache.dtype)
    return dtype


def _rows(layer: Any, backend: str) -> Tensor:
    """As [block, token, head, content]. A latent layer has dropped its one head."""
    is_triton = allow_list.ATTENTION_BACKENDS[backend] == "TRITON_ATTN"
    known = allow_list.CACHE_DTYPES + (allow_list.TRITON_CACHE_DTYPES if is_triton else ())
    if layer.kv_cache_dtype not in known:
        raise UnknownPages(layer.kv_cache_dtype)
    cache: Tensor = layer.kv_cache
    if cache.ndim not in (3, 4):
        raise UnknownPages(type(layer).__name__)
    return cache.transpose(1, 2) if cache.ndim == 4 else cache.unsqueeze(2)


def _indexer_parts(layer: Any) -> list[Tensor]:
    """The keys and the scales, each as [block, token, content]. The tensor's own rows are not tokens."""
    cache: Tensor = layer.kv_cache
    row = _INDEXER_KEY_BYTES + _INDEXER_SCALE_BYTES
    # ROCm's kernels tile the keys of several tokens.
    is_plain = allow_list.path_of(type(layer)) == allow_list.INDEXER_LAYER and not torch.version.hip
    if not is_plain or cache.dtype != torch.uint8 or cache.shape[2:] != (row,) or not cache[0].is_contiguous():
        raise UnknownPages(type(layer).__name__)
    blocks, tokens = cache.shape[:2]
    pages = cache.view(blocks, tokens * row)
    keys = pages[:, : tokens * _INDEXER_KEY_BYTES]
    scales = pages[:, tokens * _INDEXER_KEY_BYTES :]
    return [keys.view(blocks, tokens, _INDEXER_KEY_BYTES), scales.view(blocks, tokens, _INDEXER_SCALE_BYTES)]


def _in_pages_of(page: int, part: Tensor) -> Tensor:
    """One layer's kernel may split blocks that another's does not."""
    if part.shape[1] == page:
        return part
    if part.shape[1] % page or part.stride(0) != part.shape[1] * part.stride(1):
        raise UnknownPages("a group with two page sizes")
    return part.view(-1, page, *part.shape[2:])
