"""Views of some of a pool's KV heads. A view has the bytes that a rank with only those heads would have."""

import math

from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool


def num_heads(pool: KVPool) -> int:
    """On this rank. A cache that is not laid out as [..., head, content] in all its layers counts as one head."""
    if pool.recurrent or not isinstance(pool.kv, LayeredKV):
        return 1
    shapes = [part.shape[1:] for part in pool.kv.parts] + [part.shape[2:] for part in pool.kv.paged]
    return math.gcd(*(shape[0] if len(shape) == 2 else 1 for shape in shapes))


def split_heads(kv: LayeredKV, count: int) -> list[LayeredKV]:
    """`count` must divide the number of heads."""
    return [
        LayeredKV(
            [[part.chunk(count, 1)[index]] for part in kv.parts],
            kv.dtype,
            [part.chunk(count, 2)[index] for part in kv.paged],
            kv.page_size,
        )
        for index in range(count)
    ]
