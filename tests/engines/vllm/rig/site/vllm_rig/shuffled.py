"""A backend that goes by a known one's name, but keeps each page transposed, so that a token has no row of its own."""

from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl


def _pages(cache):
    """Copies of a [block, head, token, content] cache: as the plain kernels want it, and back."""
    blocks, heads, tokens, content = cache.shape
    plain = cache.reshape(blocks, heads, content, tokens).transpose(2, 3).contiguous()
    return plain, lambda: cache.copy_(plain.transpose(2, 3).reshape(cache.shape))


class ShuffledImpl(TritonAttentionImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, *args, **kwargs):
        plain, write_back = _pages(kv_cache)
        super().do_kv_cache_update(layer, key, value, plain, *args, **kwargs)
        write_back()

    def forward(self, layer, query, key, value, kv_cache, *args, **kwargs):
        plain = _pages(kv_cache)[0] if kv_cache.ndim == 4 else kv_cache
        return super().forward(layer, query, key, value, plain, *args, **kwargs)


class ShuffledBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return ShuffledImpl
