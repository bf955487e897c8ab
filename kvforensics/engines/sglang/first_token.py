"""The first output token, which prefill samples and hands to decode in a row of the metadata buffers.

Rows are recycled, so a request can be given another's token while all of its KV is right. Each side's rows are
recorded as a pool. A row is sent and read at the prompt's last position, whose output it holds.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, single
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe


class _Awaited(NamedTuple):
    row: int
    info: dict[str, Any]


class _RowPool(KVPool):
    def info(self) -> dict[str, Any]:
        return super().info() | {"first_token": True}


class FirstTokenRecorder:
    def __init__(self, probe: Probe, pool_name: str, num_rows: int) -> None:
        self._probe = probe
        self.pool = probe.add_pool(_RowPool(pool_name, num_rows, page=1, stride=1))
        self._awaited: dict[int, _Awaited] = {}  # by request
        self._last_tokens: dict[int, int] = {}  # by row, what its last request took from it

    def _emit(self, kind: Kind, number: int, row: int, **fields: Any) -> None:
        self._probe.source.emit(Event(kind, number, self.pool.number, runs=single(row, row + 1), **fields))

    def send(self, number: int, req: Any, transfer: str) -> None:
        row = req.metadata_buffer_index
        self._probe.record_pages(Kind.ALLOC, self.pool, number, [row])
        self._emit(Kind.WRITE, number, row, at=len(req.origin_input_ids) - 1)
        self._emit(Kind.FINGERPRINT, 0, row, digests=_fingerprint(req))
        self._probe.send(number, transfer, self.pool, single(row, row + 1))
        self._probe.record_pages(Kind.RELEASE, self.pool, number, [row])

    def reserve(self, number: int, row: int, info: dict[str, Any]) -> None:
        self._awaited[number] = _Awaited(row, info)
        self._probe.record_pages(Kind.ALLOC, self.pool, number, [row])
        self._emit(Kind.TRANSFER_START, number, row, info={"transfer": info["transfer"]})

    def receive(self, number: int, req: Any) -> None:
        """The engine has appended the row's token to the request's output, unless it has refused the row."""
        if not req.output_ids or number not in self._awaited:
            self.abandon(number)
            return
        row, info = self._awaited.pop(number)
        stop = len(req.origin_input_ids)
        info = info | {"unchanged": self._last_tokens.get(row) == req.output_ids[0]}
        self._last_tokens[row] = req.output_ids[0]
        self._emit(Kind.RECEIVE, number, row, at=stop - 1, stop=stop, digests=_fingerprint(req), info=info)
        self._emit(Kind.TABLE, number, row, at=stop - 1)
        self._probe.source.emit(Event(Kind.READ, number, self.pool.number, stop - 1, stop))
        # What stays in the row, for its next request to find, is a token of this one's answer.
        self._probe.source.emit(Event(Kind.TOKENS, number, at=stop, numbers=np.array(req.output_ids[:1], np.int64)))
        self._emit(Kind.WRITE, number, row, at=stop)
        self._probe.record_pages(Kind.RELEASE, self.pool, number, [row])

    def abandon(self, number: int) -> None:
        if awaited := self._awaited.pop(number, None):
            self._last_tokens.pop(awaited.row, None)
            self._probe.abandon_transfer(awaited.info["transfer"])
            self._probe.record_pages(Kind.RELEASE, self.pool, number, [awaited.row])


def _fingerprint(req: Any) -> Array:
    """With the room, so that a capture does not show which responses begin alike. The collector adds the key."""
    digest = hashlib.blake2b(f"{req.bootstrap_room} {req.output_ids[0]}".encode(), digest_size=8).digest()
    return np.frombuffer(digest, np.int64)
