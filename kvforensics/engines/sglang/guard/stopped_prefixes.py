"""The prefixes under which a cache may hold the KV that a stopped request read or computed."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from kvforensics.engines.common import cdiv

MAX_PREFIXES = 4096


class StoppedPrefixes:
    """Each ends with the page of the first wrong position. All later pages' keys depend on that one's tokens."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._prefixes: OrderedDict[tuple[Hashable, int, bytes], None] = OrderedDict()  # least recently met first

    def add(self, namespace: Hashable, token_ids: Sequence[int], position: int) -> None:
        length = cdiv(position + 1, self._page_size) * self._page_size
        if length <= len(token_ids):  # only whole pages are cached
            digest = hashlib.blake2b(np.array(token_ids[:length], np.int64).data).digest()
            self._prefixes[namespace, length, digest] = None
            if len(self._prefixes) > MAX_PREFIXES:
                self._prefixes.popitem(last=False)

    def is_met_by(self, namespace: Hashable, token_ids: Sequence[int]) -> bool:
        """The prompt is hashed at most once."""
        lengths = {length for space, length, _ in self._prefixes if space == namespace and length <= len(token_ids)}
        running = hashlib.blake2b()
        hashed = 0
        for length in sorted(lengths):
            running.update(np.array(token_ids[hashed:length], np.int64).data)
            hashed = length
            if (prefix := (namespace, length, running.digest())) in self._prefixes:
                self._prefixes.move_to_end(prefix)
                return True
        return False
