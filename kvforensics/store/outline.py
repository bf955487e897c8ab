"""What a stream declares, sends and receives: all that is needed to join it to others."""

from typing import Any, NamedTuple

import numpy as np

from kvforensics.events.model import ABANDONED, Event, Kind
from kvforensics.store.errors import DamagedFile
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun

DECLARATIONS = (Kind.REQUEST, Kind.POOL, Kind.SOURCE)
TRANSFERS = (Kind.SEND, Kind.RECEIVE, Kind.TRANSFER_START, Kind.TRANSFER_END, Kind.PARCEL)


class OutlineEvent(NamedTuple):
    """An event, with its first run and the number of its digests in place of its arrays."""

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
    digests: int

    @property
    def transfer(self) -> str:
        return str(self.info["transfer"])

    @property
    def awaits_its_sender(self) -> bool:
        if self.kind == Kind.TRANSFER_START:
            return bool(self.info.get("abandoned"))
        return self.kind == Kind.RECEIVE or (self.kind == Kind.TRANSFER_END and self.ref == ABANDONED)


def outline(stream: Segment | SegmentRun) -> list[OutlineEvent]:
    events = [_light(each) for each in stream.skim((*DECLARATIONS, *TRANSFERS), 1, stream.length, ["runs", "info"])]
    receipts = np.array([each.seq for each in events if each.kind == Kind.RECEIVE and each.seq > 1], np.int64)
    sizes = stream.rows(receipts)["digests_end"] - stream.rows(receipts - 1)["digests_end"]
    digests, requests = dict(zip(receipts.tolist(), sizes.tolist(), strict=True)), 0
    for event in events:
        requests += event.kind == Kind.REQUEST
        if event.request > requests or (event.kind == Kind.REQUEST and event.request != requests):
            segment, seq = stream.locate(event.seq)
            raise DamagedFile(segment.path, "an event names a request that it does not have", seq - 1)
    return [
        OutlineEvent(
            *(each.kind, each.seq, each.request, each.pool, each.source, each.at, each.stop, each.ref, each.time),
            each.info,
            tuple(each.runs.ravel().tolist()),
            max(digests.get(each.seq, 0), 0),
        )
        for each in events
    ]


def _light(event: Event) -> Event:
    event.runs = event.runs[:1].copy()
    return event
