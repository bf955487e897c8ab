"""Computes the context ids of a whole decode step with no Python loop over its requests."""

from collections.abc import Callable

import numpy as np

from kvforensics.collector.sources.digests import Digests, PrefixSums
from kvforensics.events.model import UNKNOWN
from kvforensics.events.runs import Array, grown

_BUFFERED_STEPS = 516  # with a power of two, all rows would compete for the same lines of the CPU's cache
_SUM = np.dtype("V16")  # a sum as one item, since numpy is several times slower at indexing pairs
_LOOKUP_SIZE = 1 << 14  # requests are numbered in order, so those of one batch seldom collide
_EMPTY = -1


class RequestLookup:
    """A direct-mapped cache of `compute(request)`, which is indexed with an array of request numbers."""

    def __init__(self, compute: Callable[[int], int]) -> None:
        self._compute = compute
        self._requests = np.full(_LOOKUP_SIZE, _EMPTY)
        self._values = np.full(_LOOKUP_SIZE, _EMPTY)
        self._last_key: bytes | None = None
        self._last_values: Array = self._values[:0]

    def __call__(self, requests: Array) -> Array:
        """The result must not be changed. Most steps have the last one's requests, and get the same array."""
        key = requests.tobytes()
        if key == self._last_key:
            return self._last_values
        buckets = requests & (_LOOKUP_SIZE - 1)
        values: Array = self._values[buckets]
        for index in (self._requests[buckets] != requests).nonzero()[0].tolist():
            request = requests.item(index)
            value = self._compute(request)
            values[index] = value
            self._values[request % _LOOKUP_SIZE] = value
            self._requests[request % _LOOKUP_SIZE] = request
        self._last_key = key
        self._last_values = values
        return values

    def forget(self, request: int) -> None:
        self._last_key = None
        self._requests[request % _LOOKUP_SIZE] = _EMPTY

    def clear(self) -> None:
        self._last_key = None
        self._requests[:] = _EMPTY


class DecodeBatch:
    """Each decoding request has a row here, which buffers its newest sums until they are copied to its PrefixSums."""

    def __init__(self, digests: Digests, prefix_of: Callable[[int], PrefixSums]) -> None:
        self._digests = digests
        self._prefix_of = prefix_of
        self._rows: dict[int, int] = {}  # by request
        self._prefixes: dict[int, PrefixSums] = {}  # by row
        self._free_rows: list[int] = []
        self._rows_of = RequestLookup(self._row_of)
        self._buffered: Array = np.zeros((0, _BUFFERED_STEPS, 2), np.uint64)
        self._buffered_counts: Array = np.zeros(0, np.int64)
        self._last_sums: Array = np.zeros((0, 2), np.uint64)
        self._seq_lens: Array = np.zeros(0, np.int64)

    def _row_of(self, request: int) -> int:
        if request in self._rows:
            return self._rows[request]
        prefix = self._prefix_of(request)
        row = self._free_rows.pop() if self._free_rows else len(self._rows)
        if row == len(self._seq_lens):
            self._buffered = grown(self._buffered, row + 1)
            self._buffered_counts = grown(self._buffered_counts, row + 1)
            self._last_sums = grown(self._last_sums, row + 1)
            self._seq_lens = grown(self._seq_lens, row + 1)
        self._rows[request] = row
        self._prefixes[row] = prefix
        self._last_sums[row] = prefix.sums[max(prefix.length, 0)]
        self._buffered_counts[row] = 0
        self._seq_lens[row] = prefix.length
        if max(prefix.contents, default=-1) >= prefix.length >= 0:
            self._seq_lens[row] = np.iinfo(np.int64).max  # an image lies ahead, so force the slow path of `extend`
        return row

    def remove(self, request: int) -> None:
        """Bring the request's PrefixSums up to date, and free its row. Call before using the PrefixSums."""
        row = self._rows.pop(request, None)
        if row is None:
            return
        prefix = self._prefixes.pop(row)
        added = int(self._buffered_counts[row])
        prefix.sums = grown(prefix.sums, prefix.length + added + 1)
        prefix.sums[prefix.length + 1 : prefix.length + added + 1] = self._buffered[row, :added]
        prefix.length += added
        self._free_rows.append(row)
        self._rows_of.forget(request)

    def keep_only(self, requests: set[int]) -> None:
        for request in self._rows.keys() - requests:
            self.remove(request)

    def extend(self, requests: Array, positions: Array, tokens: Array, repeated: bool) -> Array:
        """The context id of one token per request. `repeated` means that this step has already reported the tokens."""
        rows = self._rows_of(requests)
        seq_lens = self._seq_lens[rows]
        if positions.tobytes() == seq_lens.tobytes():
            return self._append(requests, rows, positions, tokens)
        is_next = positions == seq_lens
        is_repeat = (positions == seq_lens - 1) & repeated
        ids = np.where(is_repeat, self._digests.context_ids(self._last_sums.take(rows, 0)), np.uint64(UNKNOWN))
        if np.count_nonzero(is_next):
            ids[is_next] = self._append(requests[is_next], rows[is_next], positions[is_next], tokens[is_next])
        for index in ((positions < seq_lens) & ~is_repeat).nonzero()[0].tolist():
            request = requests.item(index)
            self.remove(request)
            prefix = self._prefix_of(request)
            [ids[index]] = self._digests.extend(prefix, int(positions[index]), tokens[index : index + 1])
        return ids

    def _append(self, requests: Array, rows: Array, positions: Array, tokens: Array) -> Array:
        sums = self._last_sums.take(rows, 0) + self._digests.encrypt_tokens(positions, tokens)
        counts = self._buffered_counts[rows]
        items = _as_items(sums)
        _as_items(self._last_sums)[rows] = items
        _as_items(self._buffered)[rows * _BUFFERED_STEPS + counts] = items
        self._buffered_counts[rows] = counts + 1
        self._seq_lens[rows] = positions + 1
        for request in requests[counts == _BUFFERED_STEPS - 1].tolist():
            self.remove(request)
        return self._digests.context_ids(sums)


def _as_items(sums: Array) -> Array:
    return sums.view(_SUM).ravel()
