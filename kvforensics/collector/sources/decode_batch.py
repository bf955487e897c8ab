"""Context ids for a whole decode step at once. While a request decodes, the end of its chain lies in a row here."""

from collections.abc import Callable

import numpy as np

from kvforensics.collector.lookup import Lookup
from kvforensics.collector.sources.digests import Chain, Digests
from kvforensics.events.model import UNKNOWN
from kvforensics.events.runs import Array, grown

_STEPS = 512  # that a row holds before its chain is brought up to date
_SUM = np.dtype("V16")  # as one item, since numpy is several times slower at indexing pairs


class DecodeBatch:
    def __init__(self, digests: Digests, chain_of: Callable[[int], Chain]) -> None:
        self._digests, self._chain_of = digests, chain_of
        self._rows: dict[int, int] = {}  # by request
        self._chains: dict[int, Chain] = {}  # by row
        self._free: list[int] = []
        self._rows_of = Lookup(lambda request: self._rows[request] if request in self._rows else self._join(request))
        self._sums: Array = np.zeros((0, _STEPS, 2), np.uint64)  # those that the chain does not have yet
        self._latest: Array = np.zeros((0, 2), np.uint64)
        self._added: Array = np.zeros(0, np.int64)
        self._lengths: Array = np.zeros(0, np.int64)

    def _join(self, request: int) -> int:
        chain, row = self._chain_of(request), self._free.pop() if self._free else len(self._rows)
        if row == len(self._added):
            self._sums, self._latest, self._added, self._lengths = (
                grown(each, row + 1) for each in (self._sums, self._latest, self._added, self._lengths)
            )
        self._rows[request], self._chains[row] = row, chain
        self._latest[row], self._added[row], self._lengths[row] = chain.sums[max(chain.length, 0)], 0, chain.length
        if max(chain.contents, default=-1) >= chain.length >= 0:
            self._lengths[row] = np.iinfo(np.int64).max  # an image is yet to come, so each token goes the long way
        return row

    def leave(self, request: int) -> None:
        """Call before the request's chain is used."""
        if (row := self._rows.pop(request, None)) is not None:
            chain, added = self._chains.pop(row), int(self._added[row])
            chain.sums = grown(chain.sums, chain.length + added + 1)
            chain.sums[chain.length + 1 : chain.length + added + 1] = self._sums[row, :added]
            chain.length += added
            self._free.append(row)
            self._rows_of.forget(request)

    def keep_only(self, requests: set[int]) -> None:
        for request in self._rows.keys() - requests:
            self.leave(request)

    def extend(self, requests: Array, positions: Array, tokens: Array, repeated: bool) -> Array:
        """Each request has this token at this position. If they are `repeated`, it was told so in this step."""
        rows = self._rows_of(requests)
        lengths = self._lengths[rows]
        if positions.tobytes() == lengths.tobytes():
            return self._append(requests, rows, positions, tokens)
        next_one, same = positions == lengths, (positions == lengths - 1) & repeated
        ids = np.where(same, self._digests.of_sums(self._latest.take(rows, 0)), np.uint64(UNKNOWN))
        if np.count_nonzero(next_one):
            ids[next_one] = self._append(requests[next_one], rows[next_one], positions[next_one], tokens[next_one])
        for index in ((positions < lengths) & ~same).nonzero()[0].tolist():
            self.leave(request := requests.item(index))
            chain, at = self._chain_of(request), int(positions[index])
            [ids[index]] = self._digests.extend(chain, at, tokens[index : index + 1])
        return ids

    def _append(self, requests: Array, rows: Array, positions: Array, tokens: Array) -> Array:
        sums, added = self._latest.take(rows, 0) + self._digests.terms(positions, tokens), self._added[rows]
        _items(self._latest)[rows] = _items(self._sums)[rows * _STEPS + added] = _items(sums)
        self._added[rows], self._lengths[rows] = added + 1, positions + 1
        for request in requests[added == _STEPS - 1].tolist():
            self.leave(request)
        return self._digests.of_sums(sums)


def _items(sums: Array) -> Array:
    return sums.view(_SUM).ravel()
