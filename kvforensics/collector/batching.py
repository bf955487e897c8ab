"""Context ids for a whole decode step at once. While a request decodes, the end of its chain lies in a row here."""

from collections.abc import Callable

import numpy as np

from kvforensics.collector.digests import Chain, Digests
from kvforensics.events.model import NO_NUMBERS, UNKNOWN
from kvforensics.events.runs import Array, grown

_STEPS = 128  # that a row holds before its chain is brought up to date


class Batch:
    def __init__(self, digests: Digests, chain_of: Callable[[int], Chain]) -> None:
        self._digests, self._chain_of = digests, chain_of
        self._rows: dict[int, int] = {}  # by request
        self._chains: dict[int, Chain] = {}  # by row
        self._free: list[int] = []
        self._last = b"", NO_NUMBERS  # batch, and its rows
        self._sums: Array = np.zeros((0, _STEPS + 1, 2), np.uint64)  # the first is the last that the chain has
        self._added: Array = np.zeros(0, np.int64)
        self._lengths: Array = np.zeros(0, np.int64)

    def _join(self, request: int) -> None:
        chain, row = self._chain_of(request), self._free.pop() if self._free else len(self._rows)
        self._sums, self._added, self._lengths = (
            grown(each, row + 1) for each in (self._sums, self._added, self._lengths)
        )
        self._rows[request], self._chains[row] = row, chain
        self._sums[row, 0], self._added[row], self._lengths[row] = chain.sums[max(chain.length, 0)], 0, chain.length
        if max(chain.contents, default=-1) >= chain.length >= 0:
            self._lengths[row] = np.iinfo(np.int64).max  # an image is yet to come, so each token goes the long way

    def leave(self, request: int) -> None:
        """Call before the request's chain is used."""
        if (row := self._rows.pop(request, None)) is not None:
            chain, added = self._chains.pop(row), int(self._added[row])
            chain.sums = grown(chain.sums, chain.length + added + 1)
            chain.sums[chain.length + 1 : chain.length + added + 1] = self._sums[row, 1 : added + 1]
            chain.length += added
            self._free.append(row)
            self._last = b"", NO_NUMBERS

    def keep_only(self, requests: set[int]) -> None:
        for request in self._rows.keys() - requests:
            self.leave(request)

    def _rows_of(self, requests: Array) -> Array:
        if (batch := requests.tobytes()) != self._last[0]:
            listed = requests.tolist()
            for request in set(listed).difference(self._rows):
                self._join(request)
            self._last = batch, np.fromiter(map(self._rows.__getitem__, listed), np.int64, len(listed))
        return self._last[1]

    def extend(self, requests: Array, positions: Array, tokens: Array, repeated: bool) -> Array:
        """Each request has this token at this position. If they are `repeated`, it was told so in this step."""
        rows = self._rows_of(requests)
        lengths, added = self._lengths[rows], self._added[rows]
        next_one, same = positions == lengths, (positions == lengths - 1) & repeated
        sums = self._sums[rows, added]
        if next_one.any():
            sums += self._digests.terms(positions, tokens) * next_one[:, None]
            added += next_one
            self._sums[rows, added], self._added[rows], self._lengths[rows] = sums, added, lengths + next_one
        ids = np.where(next_one | same, self._digests.of_sums(sums), np.uint64(UNKNOWN))
        earlier = (positions < lengths) & ~same
        for index in np.flatnonzero(earlier | (added == _STEPS)).tolist():
            self.leave(request := requests.item(index))
            if earlier[index]:
                chain, at = self._chain_of(request), int(positions[index])
                [ids[index]] = self._digests.extend(chain, at, tokens[index : index + 1])
        return ids
