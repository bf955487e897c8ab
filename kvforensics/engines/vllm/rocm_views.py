"""Views by slot of the pages of ROCm's attention backends, some of which do not keep a token's KV in one row."""

import sys
from typing import Any

from torch import Tensor

_KEY_PACK_BYTES = 16


def tiles_tokens(layer: Any, backend_name: str) -> bool:
    """Whether a page's values are in tiles of several tokens. No view with one stride between tokens fits those."""
    if backend_name == "ROCM_ATTN":  # turned on by the compiler's pass that fuses RoPE with the write
        return bool(getattr(layer.impl, "_use_interleaved_v_cache", False))
    if backend_name in ("ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"):
        return bool(sys.modules["vllm._aiter_ops"].rocm_aiter_ops.is_shuffle_kv_cache_enabled())
    return False


def transposed_views(layer: Any) -> list[Tensor]:
    """ROCM_ATTN's keys and values, each as [block, token, ...].

    Its cache is [block, 2, token, content] only in name. A page of keys is [content / pack, token, pack], and one of
    values is [content, token].
    """
    cache: Tensor = layer.kv_cache
    num_blocks, _, block_size, _ = cache.shape
    keys = cache[:, 0].view(num_blocks, -1, block_size, _KEY_PACK_BYTES // cache.element_size())
    values = cache[:, 1].view(num_blocks, -1, block_size, 1)
    return [keys.transpose(1, 2), values.transpose(1, 2)]
