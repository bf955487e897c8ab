"""Views of a cache group's KV tensors, indexed by slot, for fingerprinting.

Whatever the layout, vLLM gives a layer one strided [block, head, token, content] view. The fingerprints follow its
strides, so a block need not be contiguous, as under LHBNC and BHLNC it is not.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.vllm import allow_list, rocm_views
from kvforensics.probe.cache.layered import LayeredKV

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# By the bytes of a whole row, how many of them are scales.
_INDEXER_SCALE_BYTES = {132: 4, 68: 4}  # fp8 and MXFP4
_DSV4_SCALE_BYTES = {584: 8}


class UnknownPageLayout(Exception):
    """Its argument names the layer class or cache dtype whose page layout is not known."""


def view_by_slot(layers: list[tuple[Any, str]], slots: int, tokens_per_row: Collection[int]) -> LayeredKV:
    """Each layer comes with the class path of its backend, which is on the allow-list.

    `tokens_per_row` has the values that the layers' specs give. It is above 1 for compressed KV.
    """
    parts: list[Tensor] = []
    dtypes = set()
    for layer, backend in layers:
        if backend in allow_list.INDEXER_BACKENDS:
            views = _indexer_views(layer)
            dtypes.add(torch.uint8)
        elif backend in allow_list.DEEPSEEK_V4_BACKENDS:
            views = _deepseek_v4_views(layer)
            dtypes.add(layer.kv_cache.dtype)
        elif backend in allow_list.TAIL_BACKENDS:
            views = [layer.kv_cache.transpose(1, 2)]  # its two heads are the key and the gate's score
            dtypes.add(layer.kv_cache.dtype)
        else:
            views = _attention_views(layer, backend)
            dtypes.add(_dtype(layer))
        if slots / (views[0].shape[0] * views[0].shape[1]) not in tokens_per_row:
            raise UnknownPageLayout(type(layer).__name__)
        parts += views
    num_pages = max(map(len, parts))
    parts = [_split_blocks(num_pages, part) for part in parts]
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.uint8
    parts = [part.view(torch.uint8) for part in parts] if dtype == torch.uint8 else parts
    return LayeredKV([], dtype, parts, page_size=slots // num_pages)


def _dtype(layer: Any) -> torch.dtype:
    """A row with inline scales is viewed as bytes, as a scale could look like a NaN."""
    if layer.kv_cache_dtype in allow_list.TRITON_CACHE_DTYPES:
        return torch.uint8
    if torch.version.hip and layer.kv_cache_dtype in _FP8:  # which bits are a NaN depends on the GPU
        return torch.uint8
    dtype: torch.dtype = _FP8.get(layer.kv_cache_dtype, layer.kv_cache.dtype)
    return dtype


def _attention_views(layer: Any, backend: str) -> list[Tensor]:
    """As [block, token, head, content]. An MLA layer's cache has no head dimension."""
    name = allow_list.ATTENTION_BACKENDS[backend]
    known = allow_list.CACHE_DTYPES + (allow_list.TRITON_CACHE_DTYPES if name == "TRITON_ATTN" else ())
    if layer.kv_cache_dtype not in known:
        raise UnknownPageLayout(layer.kv_cache_dtype)
    cache: Tensor = layer.kv_cache
    if cache.ndim not in (3, 4):
        raise UnknownPageLayout(type(layer).__name__)
    if rocm_views.tiles_tokens(layer, name):
        raise UnknownPageLayout(f"{name} with a shuffled cache")
    if name == "ROCM_ATTN":
        return rocm_views.transposed_views(layer)
    return [cache.transpose(1, 2) if cache.ndim == 4 else cache.unsqueeze(2)]


def _indexer_views(layer: Any) -> list[Tensor]:
    # ROCm's kernels tile the keys of several tokens.
    if allow_list.path_of(type(layer)) not in allow_list.INDEXER_LAYERS or torch.version.hip:
        raise UnknownPageLayout(type(layer).__name__)
    return _values_and_scales(layer, _INDEXER_SCALE_BYTES)


def _deepseek_v4_views(layer: Any) -> list[Tensor]:
    cache: Tensor = layer.kv_cache
    return [cache] if cache.ndim == 3 and cache.is_floating_point() else _values_and_scales(layer, _DSV4_SCALE_BYTES)


def _values_and_scales(layer: Any, scale_bytes: dict[int, int]) -> list[Tensor]:
    """Each as [block, row, content]. A page has all its values first, so the tensor's own rows are not tokens."""
    cache: Tensor = layer.kv_cache
    is_known = cache.dtype == torch.uint8 and cache.ndim == 3 and cache.shape[2] in scale_bytes
    if not is_known or not cache[0].is_contiguous():
        raise UnknownPageLayout(type(layer).__name__)
    num_blocks, num_rows, row_bytes = cache.shape
    pages = cache.view(num_blocks, num_rows * row_bytes)
    scales_at = num_rows * (row_bytes - scale_bytes[row_bytes])
    return [part.view(num_blocks, num_rows, -1) for part in (pages[:, :scales_at], pages[:, scales_at:])]


def _split_blocks(num_pages: int, part: Tensor) -> Tensor:
    """One layer's kernel may split blocks that another's does not."""
    if len(part) == num_pages:
        return part
    pages_per_block, uneven = divmod(num_pages, len(part))
    if uneven or part.shape[1] % pages_per_block or part.stride(0) != part.shape[1] * part.stride(1):
        raise UnknownPageLayout("a group with two page sizes")
    return part.view(num_pages, -1, *part.shape[2:])
