"""The gaps of a capture, and the spans of time in which each node was observed."""

import math
from functools import cached_property

from kvforensics.analysis.coverage import gaps
from kvforensics.analysis.coverage.nodes import EARLIEST, LATEST, Instant, Interval, Node, Nodes, merge_overlapping
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.checking import LoadedCapture
from kvforensics.analysis.request_index.index import RequestIndex
from kvforensics.check.results import CORRUPT_READ, Extent
from kvforensics.store.spans import Span
from kvforensics.store.window import ALL_TIME
from kvforensics.text import counted

Doubt = tuple[str, ...]  # sentences that name no tenant or request; empty if there is no doubt


class Coverage:
    def __init__(self, loaded: LoadedCapture, index: RequestIndex) -> None:
        self.streams = loaded.streams
        self.recorded_streams = [stream for stream in self.streams if not stream.has_only_findings]
        self.index = index
        self.unread = loaded.unread
        self.lacks_files = bool(loaded.unread or loaded.holes)
        self.nodes = Nodes(self.recorded_streams)

        self._gaps_by_stream = {stream: list(gaps.of_stream(stream, self.nodes)) for stream in self.streams}
        self.gaps = [gap for stream_gaps in self._gaps_by_stream.values() for gap in stream_gaps]
        self.gaps += [gaps.of_hole(hole, self.nodes) for hole in loaded.holes]
        # A missing rank interrupts no node: each request of its server is inconclusive already.
        self.gaps += [gaps.BoundedGap(why) for why in index.missing_ranks]
        self.gaps += [gaps.BoundedGap(why, interrupts=self.nodes.all) for why in loaded.unread]

        for gap in self.gaps:
            for node in gap.interrupts:
                node.interruptions.append(gap.bounds)
        self._interrupt_before_gaps_at_a_store()
        for stream in self.streams:
            self._interrupt_before_reads_of_unknown_kv(stream)
        for node in self.nodes.all:
            node.interruptions = merge_overlapping(node.interruptions)
        self._observed = {node: node.observed for node in self.nodes.all}

    @cached_property
    def store_nodes(self) -> list[Node]:
        """Those with a store outside the engine. They may all share it."""
        recordings = (
            self.nodes.of_source(stream, pool.source)
            for stream in self.recorded_streams
            for pool in stream.results.pools.values()
            if "store" in pool.info
        )
        return list(dict.fromkeys(recording.node for recording in recordings if recording))

    def _interrupt_before_gaps_at_a_store(self) -> None:
        """A store keeps KV that has left the pools. So in a gap, any earlier request's may have been loaded unseen."""
        nodes = self.store_nodes
        if not nodes:
            return
        ends = [interruption.last for node in nodes for interruption in node.interruptions]
        if self.index.missing_ranks:
            ends.append(LATEST)
        for stream in self.recorded_streams:
            sources = {pool.source for pool in stream.results.pools.values() if "store" in pool.info}
            spots = (spot for spot in stream.results.blind_spots if spot.extent in (Extent.POOL, Extent.MODE))
            seqs = {spot.seq for spot in spots if spot.sources & sources}
            ends += [gap.bounds.last for gap in self._gaps_by_stream[stream] if gap.when.event in seqs]
        for node in nodes if ends else ():
            node.interruptions.append(Interval(EARLIEST, max(ends)))

    def _interrupt_before_reads_of_unknown_kv(self, stream: CheckedStream) -> None:
        """A read of KV of unknown origin may have exposed any earlier request, so all time before it is in doubt."""
        results = stream.results
        readers = [number for number, reads in results.unverified_reads.items() if reads.of_unknown_origin]
        readers += [finding.reader for finding in results.findings.values() if finding.kind == CORRUPT_READ]
        requests = [results.requests[number] for number in readers]
        if ends := [Instant(request.ended or results.last_time, request.last_event) for request in requests]:
            nodes = self.nodes.of_stream(stream)
            for node in {*nodes, *self.store_nodes} if set(nodes) & set(self.store_nodes) else nodes:
                node.interruptions.append(Interval(EARLIEST, max(ends)))

    @property
    def recorded(self) -> list[Span]:
        """When any node was being recorded, gaps included."""
        return merge_overlapping(span for node in self.nodes.all for span in node.recorded)

    @property
    def window(self) -> Span:
        """The overlap of the nodes' windows. Outside it, the capture lacks something that was recorded."""
        windows = [ALL_TIME, *(node.window for node in self.nodes.all)]
        return Span(max(window.start for window in windows), min(window.stop for window in windows))

    def observed(self, stream: CheckedStream, source: int) -> list[Span]:
        """The spans in which every request on this source's node was recorded."""
        recording = self.nodes.of_source(stream, source)
        return self._observed[recording.node] if recording else []

    def unobserved(self, stream: CheckedStream, pool: int) -> list[Span]:
        """When the pool was in use, or may have been, and this stream does not have what it held."""
        source = stream.results.pools[pool].source
        recording = self.nodes.of_source(stream, source)
        if recording is None:
            return [ALL_TIME]
        spans = [Span(-math.inf, recording.start)] if recording.starts_at_checkpoint else []
        bounds_by_event = {gap.when.event: gap.bounds for gap in self._gaps_by_stream[stream]}
        for spot in stream.results.blind_spots:
            if source in spot.sources and spot.extent in (Extent.REST, Extent.EDGE):
                spans.append(Span(recording.stop if recording.is_cut else spot.since, math.inf))
            elif source in spot.sources and spot.extent == Extent.EVENTS:
                bounds = bounds_by_event[spot.seq]
                spans.append(Span(bounds.first.time, bounds.last.time))
        return merge_overlapping(spans)

    @cached_property
    def doubts(self) -> list[str]:
        """Why someone's KV may have been read although no finding says so."""
        return [*self.gap_doubt, *self.unverified_doubt, *self._corruption_doubt, *self.no_reads_doubt]

    @cached_property
    def gap_doubt(self) -> Doubt:
        return (f"the capture has {counted(len(self.gaps), 'gap')}",) if self.gaps else ()

    @cached_property
    def unverified_doubt(self) -> Doubt:
        readers = [request for request in self.index.requests.values() if request.unverified]
        return (f"{counted(len(readers), 'request')} read KV that is not on record",) if readers else ()

    @cached_property
    def _corruption_doubt(self) -> Doubt:
        kinds = [finding.kind for stream in self.streams for finding in stream.results.findings.values()]
        reads = kinds.count(CORRUPT_READ)
        return (f"{counted(reads, 'read')} met bytes that match no known write",) if reads else ()

    @cached_property
    def no_reads_doubt(self) -> Doubt:
        return () if any(request.reads for request in self.index.requests.values()) else ("no read was observed",)
