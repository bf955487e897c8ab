"""Views of a cache group's KV tensors, indexed by slot, for fingerprinting.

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


class UnknownPageLayout(Exception):
    """Its argument names the layer class or cache dtype whose page layout is not known."""


def view_by_slot(layers: list[tuple[Any, str]], slots: int) -> LayeredKV:
    """Each layer comes with the class path of its backend, which is on the allow-list."""
    parts: list[Tensor] = []
    dtypes = set()
    for layer, backend in layers:
        if backend in allow_list.INDEXER_BACKENDS:
            views = _indexer_views(layer)
            dtypes.add(torch.uint8)
        else:
            views = [_attention_view(layer, backend)]
            dtypes.add(_dtype(layer))
        if views[0].shape[0] * views[0].shape[1] != slots:
            raise UnknownPageLayout(type(layer).__name__)
        parts += views
    page = min(part.shape[1] for part in parts)
    parts = [_split_blocks(page, part) for part in parts]
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.uint8
    return LayeredKV([], dtype, [part.view(torch.uint8) for part in parts] if dtype == torch.uint8 else parts)


def _dtype(layer: Any) -> torch.dtype:
    """A row with inline scales is viewed as bytes, as a scale could look like a NaN."""
    if layer.kv_cache_dtype in allow_list.TRITON_CACHE_DTYPES:
        return torch.uint8
    dtype: torch.dtype = _FP8.get(layer.kv_cache_dtype, layer.kv_cache.dtype)
    return dtype


def _attention_view(layer: Any, backend: str) -> Tensor:
    """As [block, token, head, content]. An MLA layer's cache has no head dimension."""
    is_triton = allow_list.ATTENTION_BACKENDS[backend] == "TRITON_ATTN"
    known = allow_list.CACHE_DTYPES + (allow_list.TRITON_CACHE_DTYPES if is_triton else ())
    if layer.kv_cache_dtype not in known:
        raise UnknownPageLayout(layer.kv_cache_dtype)
    cache: Tensor = layer.kv_cache
    if cache.ndim not in (3, 4):
        raise UnknownPageLayout(type(layer).__name__)
    return cache.transpose(1, 2) if cache.ndim == 4 else cache.unsqueeze(2)


def _indexer_views(layer: Any) -> list[Tensor]:
    """The keys and the scales, each as [block, token, content]. The tensor's own rows are not tokens."""
    cache: Tensor = layer.kv_cache
    row = _INDEXER_KEY_BYTES + _INDEXER_SCALE_BYTES
    # ROCm's kernels tile the keys of several tokens.
    is_plain = allow_list.path_of(type(layer)) == allow_list.INDEXER_LAYER and not torch.version.hip
    if not is_plain or cache.dtype != torch.uint8 or cache.shape[2:] != (row,) or not cache[0].is_contiguous():
        raise UnknownPageLayout(type(layer).__name__)
    num_blocks, block_size = cache.shape[:2]
    pages = cache.view(num_blocks, block_size * row)
    keys = pages[:, : block_size * _INDEXER_KEY_BYTES]
    scales = pages[:, block_size * _INDEXER_KEY_BYTES :]
    return [keys.view(num_blocks, block_size, -1), scales.view(num_blocks, block_size, -1)]


def _split_blocks(page: int, part: Tensor) -> Tensor:
    """One layer's kernel may split blocks that another's does not."""
    if part.shape[1] == page:
        return part
    if part.shape[1] % page or part.stride(0) != part.shape[1] * part.stride(1):
        raise UnknownPageLayout("a group with two page sizes")
    return part.view(-1, page, *part.shape[2:])
