"""Which multimodal items the KV in the prefix cache was really computed from.

KV is recorded as computed from the items that its request sent. If a cache gave that request another item, the record
is wrong, and a later request that did send that item would seem to read foreign KV. This recognises such a hit.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

from kvforensics.engines.common import lru_put


class ItemDigests(NamedTuple):
    """A digest for each of a request's items, or None where it is not known."""

    sent: list[int | None]
    used: list[int | None]


class MMPrefixCache:
    """Of a request's blocks, only the first that it computes from each item is listed."""

    def __init__(self, hash_block_size: int) -> None:
        self._block_size = hash_block_size
        self._by_block_hash: OrderedDict[bytes, ItemDigests] = OrderedDict()
        self._unhashed: dict[Any, tuple[int, ItemDigests]] = {}  # by request: a position in a block that is not full

    def add(self, request: Any, position: int, digests: ItemDigests) -> None:
        """The request computes the KV at this position."""
        block_index = position // self._block_size
        if block_index < len(request.block_hashes):
            lru_put(self._by_block_hash, request.block_hashes[block_index], digests)
        elif digests.sent != digests.used:
            self._unhashed[request] = position, digests

    def add_filled_blocks(self) -> None:
        unhashed = self._unhashed
        self._unhashed = {}
        for request, (position, digests) in unhashed.items():
            self.add(request, position, digests)
            if request.is_finished():
                self._unhashed.pop(request, None)

    def apply_hit(self, request: Any, num_computed_tokens: int, digests: ItemDigests) -> int | None:
        """Set `digests.used` from a prefix hit.

        If some of that KV was computed from the request's items but is recorded under others, returns the position
        of the first item that differs. The checker cannot compare the two contexts from there on.
        """
        starts = range(0, num_computed_tokens, self._block_size)
        for start, block_hash in zip(starts, request.block_hashes, strict=False):
            writer = self._by_block_hash.get(block_hash)
            if writer is None:
                continue
            self._by_block_hash.move_to_end(block_hash)
            stop = min(start + self._block_size, num_computed_tokens)
            offsets = [item.mm_position.offset for item in request.mm_features if item.mm_position.offset < stop]
            count = len(offsets)
            digests.used[:count] = writer.used[:count]
            for offset, sent, recorded in zip(offsets, digests.sent, writer.sent, strict=False):
                if sent != recorded:
                    is_right = digests.sent[:count] == writer.used[:count]
                    return offset if is_right else None
        return None
