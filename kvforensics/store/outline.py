"""A stream's declarations and transfers, which is all that is needed to join it to other streams."""

from typing import Any, NamedTuple

import numpy as np

from kvforensics.events.model import ABANDONED, Event, Kind
from kvforensics.store.errors import DamagedFile
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun

_DECLARATIONS = (Kind.REQUEST, Kind.POOL, Kind.SOURCE)
_TRANSFERS = (Kind.SEND, Kind.RECEIVE, Kind.TRANSFER_START, Kind.TRANSFER_END, Kind.PARCEL)


class OutlineEvent(NamedTuple):
    """An event without its arrays."""

    kind: int
    seq: int
    request: int
    pool: int
    source: int
    at: int
    stop: int
    ref: int
    time: float
    info: dict[str, Any]
    first_run: tuple[int, ...]
    digests: int = 0  # how many a RECEIVE has

    @property
    def transfer(self) -> str:
        return str(self.info["transfer"])

    @property
    def is_unmatched_load(self) -> bool:
        """Whether it loaded KV from a store, and its own collector had not seen all of that being computed."""
        return self.kind == Kind.RECEIVE and bool(self.info.get("unmatched"))

    @property
    def has_store(self) -> bool:
        return self.kind == Kind.POOL and "store" in self.info

    @property
    def awaits_its_sender(self) -> bool:
        if self.kind == Kind.TRANSFER_START:
            return bool(self.info.get("abandoned"))
        return self.kind == Kind.RECEIVE or (self.kind == Kind.TRANSFER_END and self.ref == ABANDONED)


def outline(stream: Segment | SegmentRun) -> list[OutlineEvent]:
    events = list(map(_without_arrays, stream.skim((*_DECLARATIONS, *_TRANSFERS), 1, stream.length, ["runs", "info"])))
    requests = 0
    for event in events:
        if event.kind == Kind.REQUEST:
            requests += 1
        if event.request > requests or (event.kind == Kind.REQUEST and event.request != requests):
            segment, seq = stream.locate(event.seq)
            raise DamagedFile(segment.path, "an event names a request that it does not have", seq - 1)
    receives = [index for index, event in enumerate(events) if event.kind == Kind.RECEIVE and event.seq > 1]
    seqs = np.array([events[index].seq for index in receives], np.int64)
    digest_counts = stream.rows(seqs)["digests_end"] - stream.rows(seqs - 1)["digests_end"]
    for index, count in zip(receives, digest_counts.tolist(), strict=True):
        events[index] = events[index]._replace(digests=max(count, 0))
    return events


def _without_arrays(event: Event) -> OutlineEvent:
    scalars = event.kind, event.seq, event.request, event.pool, event.source, event.at, event.stop, event.ref
    return OutlineEvent(*scalars, event.time, event.info, tuple(event.runs[:1].ravel().tolist()))
