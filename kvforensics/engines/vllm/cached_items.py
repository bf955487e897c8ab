"""Which images, sounds and videos the KV in the prefix cache was really computed from.

KV is stamped with what its request sent. If that request was given another item, the stamp is wrong, and a later
request that did send that item would seem to read foreign KV. This recognises such a hit.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

_REMEMBERED = 1 << 16  # block hashes


class Contents(NamedTuple):
    """A digest for each of a request's items, or None where it is not known."""

    sent: list[int | None]
    used: list[int | None]


class CachedItems:
    """Of a request's blocks, only the first that it computes from each item is listed."""

    def __init__(self, hash_block_size: int) -> None:
        self._block_size = hash_block_size
        self._by_hash: OrderedDict[bytes, Contents] = OrderedDict()
        self._unhashed: dict[Any, tuple[int, Contents]] = {}  # by request: a block that its answer has yet to fill

    def note(self, request: Any, position: int, contents: Contents) -> None:
        """The request computes the KV at this position."""
        block = position // self._block_size
        if block < len(request.block_hashes):
            self._by_hash[request.block_hashes[block]] = contents
            self._by_hash.move_to_end(request.block_hashes[block])
            if len(self._by_hash) > _REMEMBERED:
                self._by_hash.popitem(last=False)
        elif contents.sent != contents.used:
            self._unhashed[request] = position, contents

    def note_filled_blocks(self) -> None:
        waiting = self._unhashed
        self._unhashed = {}
        for request, (position, contents) in waiting.items():
            self.note(request, position, contents)
            if request.is_finished():
                self._unhashed.pop(request, None)

    def follow_hit(self, request: Any, length: int, contents: Contents) -> int | None:
        """Set `contents.used` from a prefix hit of this length.

        If some of that KV was computed from the request's items but is stamped with others, returns the position
        of the first item that differs. The checker cannot compare the two contexts from there on.
        """
        starts = range(0, length, self._block_size)
        for start, block_hash in zip(starts, request.block_hashes, strict=False):
            writer = self._by_hash.get(block_hash)
            if writer is None:
                continue
            self._by_hash.move_to_end(block_hash)
            stop = min(start + self._block_size, length)
            offsets = [each.mm_position.offset for each in request.mm_features if each.mm_position.offset < stop]
            count = len(offsets)
            contents.used[:count] = writer.used[:count]
            for offset, sent, stamped in zip(offsets, contents.sent, writer.sent, strict=False):
                if sent != stamped:
                    is_right = contents.sent[:count] == writer.used[:count]
                    return offset if is_right else None
        return None
