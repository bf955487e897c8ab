"""A simulated engine that mostly decodes: a full batch in pages of 1, on a pool that long use has shuffled."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, to_runs

SLOTS = 1 << 20
_PROMPT = 32
_SHORTEST = 64
_LONGEST = 1024
_VOCABULARY = 150_000


def _name(request: int) -> str:
    """Like an engine's own ids, which do not compress."""
    return hashlib.blake2b(str(request).encode(), digest_size=16).hexdigest()


class DecodingEngine:
    """At each step in `faulty`, one table entry comes to point at a slot that the last request to end has left."""

    def __init__(self, sink: Callable[[Event], None], faulty: set[int], batch: int) -> None:
        self._sink = sink
        self._faulty = faulty
        self._rng = np.random.default_rng(0)
        self.steps = 0
        self.planted: set[tuple[str, str]] = set()  # reader, writer
        self._free = self._rng.permutation(SLOTS)
        self._taken = 0
        self._returned = 0
        self._requests, self._lengths, self._ends = np.zeros((3, batch), np.int64)
        self._tables = np.zeros((batch, _LONGEST), np.int64)
        self._last_ended = (0, 0)  # the request, and its first slot

    def run(self, steps: int) -> Iterator[None]:
        """Yields after each step."""
        self._sink(Event(Kind.POOL, pool=1, info={"name": "kv", "slots": SLOTS, "page": 1}))
        for self.steps in range(1, steps + 1):
            done = self._lengths == self._ends
            for row in np.flatnonzero(done).tolist():
                self._finish(row)
                self._prefill(row)
            if len(rows := np.flatnonzero(~done)):
                self._decode(rows)
            yield
        for row in range(len(self._requests)):
            self._finish(row)
        yield

    def _emit(self, kind: Kind, request: int = 0, **fields: Any) -> None:
        pool = 0 if kind in (Kind.REQUEST, Kind.TOKENS, Kind.END) else 1
        self._sink(Event(kind, request, pool, step=self.steps, **fields))

    def _allocate(self, count: int) -> Array:
        self._taken += count
        return self._free[np.arange(self._taken - count, self._taken) % SLOTS]

    def _prefill(self, row: int) -> None:
        request = int(self._requests.max()) + 1
        slots = self._allocate(_PROMPT)
        self._requests[row] = request
        self._lengths[row] = _PROMPT
        self._tables[row, :_PROMPT] = slots
        self._ends[row] = self._rng.integers(_SHORTEST, _LONGEST)
        self._emit(Kind.REQUEST, request, stop=_PROMPT, info={"name": _name(request), "tenant": "one", "context": ""})
        self._emit(Kind.ALLOC, request, runs=to_runs(slots))
        self._emit(Kind.TOKENS, request, numbers=self._rng.integers(_VOCABULARY, size=_PROMPT))
        self._emit(Kind.TABLE, request, runs=to_runs(slots))
        self._emit(Kind.WRITE, request, runs=to_runs(slots))
        self._emit(Kind.READ, request, stop=_PROMPT)

    def _decode(self, rows: Array) -> None:
        requests = self._requests[rows]
        positions = self._lengths[rows]
        slots = self._allocate(len(rows))
        self._tables[rows, positions] = slots
        self._lengths[rows] += 1
        self._emit(Kind.GROW, numbers=requests, runs=np.add.outer(slots, (0, 1)))
        if self.steps in self._faulty:
            # The youngest request, so that the slot is not reused before the read.
            reader = int(requests.max())
            (writer, slot) = self._last_ended
            self._emit(Kind.TABLE, reader, runs=np.array([[slot, slot + 1]]))
            self.planted.add((_name(reader), _name(writer)))
        tokens = self._rng.integers(_VOCABULARY, size=len(rows))
        self._emit(Kind.DECODE, stop=len(rows), numbers=np.concatenate([requests, positions, 0 * rows, slots, tokens]))

    def _finish(self, row: int) -> None:
        if request := int(self._requests[row]):
            slots = self._tables[row, : self._lengths[row]]
            self._emit(Kind.RELEASE, request, runs=to_runs(slots))
            self._emit(Kind.END, request, info={"status": "finished"})
            self._free[np.arange(self._returned, self._returned + len(slots)) % SLOTS] = slots
            self._returned += len(slots)
            self._last_ended = request, int(slots[0])
