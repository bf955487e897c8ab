"""One part of a capture written anew, each event built from its allowed fields."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.redaction import allowed
from kvforensics.analysis.redaction.pseudonyms import Pseudonyms
from kvforensics.analysis.redaction.request_filter import RequestFilter
from kvforensics.events.carried import renumber
from kvforensics.events.model import SKIPPED_TENSORS, Event, Kind, decode_columns
from kvforensics.store.reader import NOT_CLOSED
from kvforensics.store.writer import SegmentWriter

_UNREAD = Event(Kind.CLOSE, info={"why": allowed.UNREAD})


class StreamCopy:
    def __init__(self, part: CheckedStream, pseudonyms: Pseudonyms, cut: RequestFilter | None = None) -> None:
        self.part, self._pseudonyms, self._cut = part, pseudonyms, cut
        kept = sorted(cut.need.requests if cut else part.results.requests)
        self.numbers = np.zeros(len(part.results.requests) + 1, np.int64)  # by request, its number in the copy or 0
        self.numbers[kept] = np.arange(len(kept)) + 1
        self._steps: dict[int, dict[int, int]] = defaultdict(lambda: {0: 0})  # by source

    def write(self, path: Path, incomplete: bool) -> None:
        """`incomplete`: some of the original's files could not be read."""
        writer = SegmentWriter(path)
        try:
            for event in itertools.chain(self._events(), [_UNREAD] * incomplete):
                writer.append(self._redacted(event))
                if writer.is_full:
                    writer.commit()
            writer.close()
        except BaseException:
            writer.discard()
            raise

    def _events(self) -> Iterator[Event]:
        running = set()
        for event in self._cut.events() if self._cut else self.part.events():
            if event.kind in allowed.FIELDS and (event.kind, event.ref) != (Kind.SKIPPED, SKIPPED_TENSORS):
                yield event
            if event.kind == Kind.SOURCE:
                running.add(event.source)
                if self._cut:
                    # Coming before the source's pools it hides no stamp, and by lasting it leaves no request clean.
                    yield Event(Kind.GAP, source=event.source, info={"why": allowed.CUT_DOWN, "lasting": True})
            elif event.kind == Kind.CLOSE:
                running.discard(event.source)
        if cut_at := max(each.until for each in self.part.stored.segments):
            yield Event(Kind.BOUNDARY, time=cut_at)
        if not self.part.stored.closed:
            undamaged = not any(each.damage for each in self.part.stored.segments)
            # The copy is closed, so it must say that the original was not.
            for source in sorted(running) or [0]:
                yield Event(Kind.CLOSE, source=source, info={"why": NOT_CLOSED if undamaged else allowed.UNREAD})

    def _redacted(self, real: Event) -> Event:
        steps, kind = self._steps[real.source], real.kind
        # A runtime may number its steps by anything, a clock included.
        step = steps.setdefault(real.step, len(steps))
        event = Event(kind, step=step, time=self._pseudonyms.time(real.time), source=real.source)
        for field in allowed.FIELDS[kind]:
            setattr(event, field, getattr(real, field))
        if len(event.digests):
            event.digests = self._pseudonyms.digests(event.digests)
        if kind == Kind.DECODE:
            event.numbers = decode_columns(real)[:4].ravel()
        renumber(event, self.numbers)
        if kind == Kind.REQUEST:
            # Analysis has added the labels of other ranks, and the tenants in a gateway's log.
            event.info = allowed.info(kind, self.part.results.requests[real.request].info, self._pseudonyms)
        elif real.info:
            event.info = allowed.info(kind, real.info, self._pseudonyms)
        return event
