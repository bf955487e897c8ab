"""Writing one stream of a capture anew, with each event rebuilt from its allowed fields."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.delivery.names import RequestsByName
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.redaction import allowed
from kvforensics.analysis.redaction.pseudonyms import Pseudonyms
from kvforensics.analysis.redaction.request_filter import RequestFilter
from kvforensics.events.carried import renumber
from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.model import SKIPPED_TENSORS, Event, Kind, Record, decode_columns
from kvforensics.store.writer import SegmentWriter


class StreamCopy:
    def __init__(
        self,
        analysis: Analysis,
        stream: CheckedStream,
        pseudonyms: Pseudonyms,
        request_filter: RequestFilter | None = None,
    ) -> None:
        self.stream = stream
        self._index = analysis.index
        self._delivered = {finding.reader_number for finding in analysis.summary.findings if not finding.contained}
        self._names = RequestsByName([stream])
        self.kept = sorted(request_filter.required.requests if request_filter else stream.results.requests)
        self._pseudonyms = pseudonyms
        self._filter = request_filter
        self._new_numbers = np.zeros(len(stream.results.requests) + 1, np.int64)  # 0 for a request that is left out
        self._new_numbers[self.kept] = np.arange(len(self.kept)) + 1
        self._new_steps: dict[int, dict[int, int]] = defaultdict(lambda: {0: 0})  # by source

    def write(self, path: Path, incomplete: bool, lacks_earlier_run: bool) -> None:
        """`incomplete`: some of the original's files could not be read."""
        writer = SegmentWriter(path)
        try:
            for event in self._events(incomplete):
                redacted = self._redact(event)
                if event.kind == Kind.CAPTURE and lacks_earlier_run:  # or the copy would rule out that run's senders
                    redacted.info["same_key_as"] = "withheld"
                writer.append(redacted)
                if writer.is_full:
                    writer.commit()
            writer.close()
        except BaseException:
            writer.discard()
            raise

    def _events(self, incomplete: bool) -> Iterator[Event]:
        running = set()
        for event in self._filter.events() if self._filter else self.stream.events():
            if event.kind == Kind.OUTPUT and self._filter and not event.request:
                if event.info.get("name") is None or self._named_request(event) in self._filter.required.requests:
                    yield event
            elif event.kind in allowed.FIELDS and (event.kind, event.ref) != (Kind.SKIPPED, SKIPPED_TENSORS):
                yield event
            if event.kind == Kind.SOURCE:
                running.add(event.source)
                if self._filter:
                    # This gap comes before the pools, so it hides no finding. It lasts, so no request is clean.
                    info = gap_info(GapReason.REDACTED_EXTRACT.message(), lasting=True)
                    yield Event(Kind.GAP, source=event.source, info=info)
            elif event.kind == Kind.CLOSE:
                running.discard(event.source)
        segments = self.stream.stored.segments
        if cut_at := max(segment.until for segment in segments):
            yield Event(Kind.BOUNDARY, time=cut_at)
        if not self.stream.stored.closed:
            # The copy is closed, so it must say that the original was not.
            reason = GapReason.ORIGINAL_DAMAGED if any(segment.damage for segment in segments) else GapReason.NOT_CLOSED
            for source in sorted(running) or [0]:
                yield Event(Kind.CLOSE, source=source, info=gap_info(reason.message()))
        if incomplete:
            yield Event(Kind.CLOSE, info=gap_info(GapReason.ORIGINAL_DAMAGED.message()))

    def _redact(self, real: Event) -> Event:
        # Steps are renumbered, as a runtime may number them by anything, including a clock.
        steps = self._new_steps[real.source]
        step = steps.setdefault(real.step, len(steps))
        event = Event(real.kind, step=step, time=self._pseudonyms.time(real.time), source=real.source)
        for field in allowed.FIELDS[real.kind]:
            setattr(event, field, getattr(real, field))
        if len(event.digests):
            event.digests = self._pseudonyms.digests(event.digests)
        if real.kind == Kind.DECODE:
            event.numbers = decode_columns(real)[:4].ravel()  # without the token ids
        renumber(event, self._new_numbers)
        if real.kind == Kind.REQUEST:
            # The analysed request also has the labels from other ranks, and the tenant from a gateway's log.
            event.info = allowed.info(real.kind, self.stream.results.requests[real.request].info, self._pseudonyms)
        elif real.kind == Kind.OUTPUT:
            event.info = self._output_info(real)
        elif real.info:
            event.info = allowed.info(real.kind, real.info, self._pseudonyms)
        return event

    def _named_request(self, output: Event) -> int:
        records = self._names.arrived_before(output.info["name"], output.time)
        return records[-1] - self.stream.offset if records else 0

    def _output_info(self, real: Event) -> Record:
        info = allowed.info(real.kind, real.info, self._pseudonyms)
        # A copy may lack the evidence against the guard's word.
        if info.get("contained") and self._index.canonical_of(self.stream, real.request) in self._delivered:
            del info["contained"]
        if real.info.get("name") is not None:
            request = self._named_request(real)
            labels = self.stream.results.requests[request].info if request else real.info
            info["name"] = allowed.info(Kind.REQUEST, labels, self._pseudonyms)["name"]
        return info
