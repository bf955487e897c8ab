"""The gaps of a capture, and the spans of time in which each node was observed."""

import math
from functools import cached_property

from kvforensics.analysis.coverage import gaps
from kvforensics.analysis.coverage.nodes import EARLIEST, Instant, Interval, Node, Nodes, merge_spans
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.checking import LoadedCapture
from kvforensics.analysis.request_index.index import RequestIndex
from kvforensics.check.results import CORRUPT_READ, Extent
from kvforensics.store.spans import Span
from kvforensics.store.window import ALL_TIME
from kvforensics.text import counted

NOTHING_READ = "no read was observed"
Doubt = tuple[str, ...]  # in words that name nobody


class Coverage:
    def __init__(self, loaded: LoadedCapture, index: RequestIndex) -> None:
        parts = loaded.streams
        holes = loaded.holes
        unread = loaded.unread
        self.streams = parts
        self.recorded_streams = [stream for stream in parts if not stream.has_only_findings]
        self.index = index
        self.nodes = Nodes(parts)
        self._gaps_of_part = {part: list(gaps.of_part(part, self.nodes)) for part in parts}
        self.gaps = [gap for its in self._gaps_of_part.values() for gap in its]
        self.gaps += [gaps.of_hole(hole, self.nodes) for hole in holes]
        # Each request of a server that lacks a rank is inconclusive by itself.
        self.gaps += [gaps.BoundedGap(why) for why in index.missing_ranks]
        self.lacks_ranks = any(index.missing_ranks)
        self.gaps += [gaps.BoundedGap(why, interrupts=self.nodes.all) for why in unread]
        self.unread = unread  # why each file that is not as it should be is not
        self.lacks_files = bool(unread or holes)
        for gap in self.gaps:
            for node in gap.interrupts:
                node.interruptions.append(gap.bounds)
        self._add_reads_of_unknown_kv()
        for node in self.nodes.all:
            node.merge_interruptions()

    def _add_reads_of_unknown_kv(self) -> None:
        """That KV may be of any request before the read, recorded or not."""
        for part in self.streams:
            results = part.results
            readers = [number for number, each in results.unverified_reads.items() if each.of_unknown_origin]
            readers += [each.reader for each in results.findings.values() if each.kind == CORRUPT_READ]
            requests = [results.requests[number] for number in readers]
            if moments := [Instant(each.ended or results.last_time, each.last_event) for each in requests]:
                for node in self.nodes.of_part(part):
                    node.interruptions.append(Interval(EARLIEST, max(moments)))

    @property
    def recorded(self) -> list[Span]:
        """When any node was being recorded, gaps included."""
        return merge_spans([span for node in self.nodes.all for span in node.recorded])

    @property
    def window(self) -> Span:
        """Outside it, some node's recording is not here."""
        windows = [node.window for node in self.nodes.all]
        return Span(
            max((each.start for each in windows), default=-math.inf),
            min((each.stop for each in windows), default=math.inf),
        )

    def observed(self, part: CheckedStream, source: int) -> list[Span]:
        """The spans in which the pools of this source's node were recorded, and every request."""
        recording = self.nodes.of_source(part, source)
        return self._observed[recording.node] if recording else []

    def unobserved(self, part: CheckedStream, pool: int) -> list[Span]:
        """When the pool was in use, or may have been, and this part does not have what it held."""
        source = part.results.pools[pool].source
        recording = self.nodes.of_source(part, source)
        if recording is None:
            return [ALL_TIME]
        spans = [Span(-math.inf, recording.start)] if recording.starts_at_checkpoint else []
        gaps_by_event = {gap.event: gap for gap in self._gaps_of_part[part]}
        for spot in part.results.blind_spots:
            if source in spot.sources and spot.extent in (Extent.REST, Extent.EDGE):
                spans.append(Span(recording.stop if recording.is_cut else spot.since, math.inf))
            elif source in spot.sources and spot.extent == Extent.EVENTS:
                spans.append(Span(*(each.time for each in gaps_by_event[spot.seq].bounds)))
        return merge_spans(spans)

    @cached_property
    def _observed(self) -> dict[Node, list[Span]]:
        return {node: node.observed for node in self.nodes.all}

    @cached_property
    def doubts(self) -> list[str]:
        """Why someone's KV may have been read although no finding says so."""
        return [*self.of_gaps, *self.of_unverified, *self._of_corrupt, *self.of_nothing]

    @cached_property
    def of_gaps(self) -> Doubt:
        return (f"the capture has {counted(len(self.gaps), 'gap')}",) if self.gaps else ()

    @cached_property
    def of_unverified(self) -> Doubt:
        readers = sum(bool(each.unverified) for each in self.index.requests.values())
        return (f"{counted(readers, 'request')} read KV that is not on record",) if readers else ()

    @cached_property
    def _of_corrupt(self) -> Doubt:
        reads = sum(each.kind == CORRUPT_READ for part in self.streams for each in part.results.findings.values())
        return (f"{counted(reads, 'read')} met bytes that match no known write",) if reads else ()

    @cached_property
    def of_nothing(self) -> Doubt:
        return () if any(each.reads for each in self.index.requests.values()) else (NOTHING_READ,)
