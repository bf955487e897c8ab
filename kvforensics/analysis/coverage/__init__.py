"""What was observed. Every verdict, status, letter and comparison takes its span and its doubts from here.

Less evidence never clears more, and a doubt has bounds: a gap casts doubt on the requests in flight in it, and on the
text whose KV lay in its pools. Whoever is cleared is cleared for named spans of time that hold no gap.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvforensics.analysis.coverage import cached, gaps
from kvforensics.analysis.coverage.nodes import EARLIEST, Interval, Moment, Node, Nodes, clipped, observes, united
from kvforensics.analysis.part import Part
from kvforensics.analysis.ranks import Ranks
from kvforensics.analysis.responses import Responses
from kvforensics.analysis.wording import counted
from kvforensics.check.results import CORRUPT_READ, FOREIGN, BlindSpot, Extent
from kvforensics.events.model import Record
from kvforensics.events.runs import Array
from kvforensics.store.holes import Hole
from kvforensics.store.spans import Span, utc
from kvforensics.store.window import ALL_TIME, STILL_RECORDING

UNCOMPARED = "what was read in another run, or on a server with another key, could not be compared with its text"
NOTHING_READ = "no read was observed"
_Doubt = tuple[str, ...]  # in words that name nobody


@dataclass(frozen=True)
class Clearance:
    """With no doubt, every read that could have met these requests' KV in `spans` was checked."""

    doubts: list[str]
    spans: list[Span]  # none, if events have no times
    earlier: int = 0  # how many of the requests began before the spans
    uncompared: bool = False  # text was read under another key, so whether these requests had it too is not known
    elsewhere: bool = False  # a server that had none of these requests was not observed all that time


def _key(part: Part) -> object:
    """Context ids can be compared only under one key. A redacted copy has its own."""
    return part.results.capture.get("key") or part.segment.path.parent


class Coverage:
    def __init__(
        self, parts: Sequence[Part], ranks: Ranks, responses: Responses, unread: list[str], holes: list[Hole]
    ) -> None:
        self._parts = parts
        self._ranks = ranks
        self._responses = responses
        self._nodes = Nodes(parts)
        self._gaps_of_part = {part: list(gaps.of_part(part, self._nodes)) for part in parts}
        self.gaps = [gap for its in self._gaps_of_part.values() for gap in its]
        self.gaps += [gaps.of_hole(hole, self._nodes) for hole in holes]
        # Each request of a server that lacks a rank is inconclusive by itself.
        self.gaps += [gaps.BoundedGap(why) for why in ranks.missing()]
        self._lacks_ranks = any(ranks.missing())
        self.gaps += [gaps.BoundedGap(why, interrupts=self._nodes.all) for why in unread]
        self.unread = unread  # why each file that is not as it should be is not
        self.lacks_files = bool(unread or holes)
        for gap in self.gaps:
            for node in gap.interrupts:
                node.interruptions.append(gap.bounds)
        self._add_reads_of_unknown_kv()
        for node in self._nodes.all:
            node.merge_interruptions()

    def _add_reads_of_unknown_kv(self) -> None:
        """That KV may be of any request before the read, recorded or not."""
        for part in self._parts:
            results = part.results
            readers = [number for number, each in results.unverified_reads.items() if each.of_unknown_origin]
            readers += [each.reader for each in results.findings.values() if each.kind == CORRUPT_READ]
            requests = [results.requests[number] for number in readers]
            if moments := [Moment(each.ended or results.last_time, each.last_event) for each in requests]:
                for node in self._nodes.of_part(part):
                    node.interruptions.append(Interval(EARLIEST, max(moments)))

    @property
    def recorded(self) -> list[Span]:
        """When any node was being recorded, gaps included."""
        return united([span for node in self._nodes.all for span in node.recorded])

    @property
    def window(self) -> Span:
        """Outside it, some node's recording is not here."""
        windows = [node.window for node in self._nodes.all]
        return Span(
            max((each.start for each in windows), default=-math.inf),
            min((each.stop for each in windows), default=math.inf),
        )

    def observed(self, part: Part, source: int) -> list[Span]:
        """The spans in which the pools of this source's node were recorded, and every request."""
        recording = self._nodes.of_source(part, source)
        return self._observed[recording.node] if recording else []

    def unobserved(self, part: Part, pool: int) -> list[Span]:
        """When the pool was in use, or may have been, and this part does not have what it held."""
        source = part.results.pools[pool].source
        recording = self._nodes.of_source(part, source)
        if recording is None:
            return [ALL_TIME]
        spans = [Span(-math.inf, recording.start)] if recording.starts_at_checkpoint else []
        gaps_by_event = {gap.event: gap for gap in self._gaps_of_part[part]}
        for spot in part.results.blind_spots:
            if source in spot.sources and spot.extent in (Extent.REST, Extent.EDGE):
                spans.append(Span(recording.stop if recording.is_cut else spot.since, math.inf))
            elif source in spot.sources and spot.extent == Extent.EVENTS:
                spans.append(Span(*(each.time for each in gaps_by_event[spot.seq].bounds)))
        return united(spans)

    @cached_property
    def _observed(self) -> dict[Node, list[Span]]:
        return {node: node.observed for node in self._nodes.all}

    @cached_property
    def doubts(self) -> list[str]:
        """Why someone's KV may have been read although no finding says so."""
        return [*self._of_gaps, *self._of_unverified, *self._of_corrupt, *self._of_nothing]

    @cached_property
    def _of_gaps(self) -> _Doubt:
        return (f"the capture has {counted(len(self.gaps), 'gap')}",) if self.gaps else ()

    @cached_property
    def _of_unverified(self) -> _Doubt:
        readers = sum(bool(each["unverified"]) for each in self._responses.requests.values())
        return (f"{counted(readers, 'request')} read KV that is not on record",) if readers else ()

    @cached_property
    def _of_corrupt(self) -> _Doubt:
        reads = sum(each.kind == CORRUPT_READ for part in self._parts for each in part.results.findings.values())
        return (f"{counted(reads, 'read')} met bytes that match no known write",) if reads else ()

    @cached_property
    def _of_nothing(self) -> _Doubt:
        return () if any(each["reads"] for each in self._responses.requests.values()) else (NOTHING_READ,)

    # Clearing

    def clear_requests(self, requests: list[Record]) -> Clearance:
        """For all of these requests' lives, up to the end of the spans."""
        doubts = [each for request in requests for each in self.doubts_about(request)]
        spans = []
        for request in requests:
            for node, interval in self._places(request):
                if limits := node.uninterrupted_around(interval):
                    spans += self._spans({node: limits})
                else:
                    doubts += self.doubts
            if start := self._resumed_at(request):
                doubts.append(f"what became of it before {utc(start)} UTC is not in this capture")
            if request["number"] in self._open_at_the_end:
                doubts.append("it was still in flight where this capture ends")
            if not self._numbers[request["number"]] and not self._responses.is_sender(request["number"]):
                doubts.append("only a summary of it is in this capture")
        return Clearance(
            list(dict.fromkeys([*doubts, *self._of_nothing])), united(spans), uncompared=self._uncompared(requests)
        )

    def clear_tenant(self, requests: list[Record]) -> Clearance:
        """For whatever a tenant with these requests sent in the spans, to the nodes that recorded them."""
        doubts = [each for request in requests for each in self.doubts_about(request)]
        intervals: dict[Node, list[Interval]] = defaultdict(list)
        for request in requests:
            for node, interval in self._places(request):
                intervals[node].append(interval)
        limits = {}
        for node, its in intervals.items():
            around = node.uninterrupted_around(Interval(min(its).first, max(each.last for each in its)))
            if around is None:
                doubts = doubts or [*self.doubts, "it was sending requests around a time that is not fully on record"]
            elif nameless := self._nameless_in_doubt(node, around):
                doubts = doubts or [*nameless[:1], "a request of no known tenant is in doubt"]
            else:
                limits[node] = around
        spans = self._spans(limits)
        if not doubts and not intervals:
            doubts.append("only a summary of its requests is in this capture")
        if not doubts and not spans and self.recorded:
            doubts.append("in no stretch of time were all the servers that it used observed")
        doubts = list(dict.fromkeys([*doubts, *self._of_nothing]))
        elsewhere = not doubts and any(
            self._lacks_some_of(node, spans) for node in self._nodes.all if node not in intervals
        )
        earlier = {each["response"] for each in requests if spans and 0 < (each["arrived"] or 0) < spans[0].start}
        return Clearance(doubts, [] if doubts else spans, len(earlier), self._uncompared(requests), elsewhere)

    def verified(self, response: list[Record]) -> bool:
        """Whether all of a response is here, and each of its own reads was right."""
        verdicts = {each["verdict"] for each in response}
        is_whole = not any(self._responses.lacks_a_side(each) or self._resumed_at(each) for each in response)
        return is_whole and "clean" in verdicts and verdicts <= {"clean", "no reads"}

    def doubts_about(self, request: Record) -> _Doubt:
        """Why this request's own text may have been read unseen, or its reads not be right."""
        if doubt := self._unseen.get(request["number"]):
            return doubt
        if request["number"] in self._read_earlier:
            return ("its KV was read by another request at a time that is not in this capture",)
        if request["number"] in self._open_at_the_end:
            return ()
        if self._is_partly_observed(request):
            return (*self._of_gaps, *self._of_unverified, "not all of its own reads were verified")
        if self._responses.lacks_a_side(request):
            return ("its KV passed to or from a server or store that is not in this capture",)
        return ()

    def _is_partly_observed(self, request: Record) -> bool:
        if request["verdict"] in ("clean", "no reads"):
            return False
        if request["verdict"] == "inconclusive":
            # Without reads or a gap, a checkpoint remembers it as such from before the window.
            return bool(request["reads"]) or any(gap.why != STILL_RECORDING for gap in self.gaps)
        return bool(request["unverified"]) or request["number"] in self._in_gap or self._lacks_ranks

    @cached_property
    def _read_earlier(self) -> set[int]:
        """A checkpoint remembers the victims of findings before it."""
        found = set()
        for part in filter(observes, self._parts):
            found |= {number + part.offset for number, each in part.results.requests.items() if each.was_read}
        in_findings = {each.writer + part.offset for part in self._parts for each in part.results.findings.values()}
        return set(map(self._ranks.lead, found)) - set(map(self._ranks.lead, in_findings))

    @cached_property
    def _in_gap(self) -> set[int]:
        return {
            self._ranks.lead(number + part.offset)
            for part in filter(observes, self._parts)
            for number, result in part.results.requests.items()
            if result.in_gap and result.reads
        }

    def _uncompared(self, requests: list[Record]) -> bool:
        numbers = (number for each in requests for number in self._numbers[each["number"]])
        return any(self._keys_of_leaks - {_key(self._nodes.places[number][0].part)} for number in numbers)

    @cached_property
    def _keys_of_leaks(self) -> set[object]:
        leaky = (part for part in self._parts if any(each.kind == FOREIGN for each in part.results.findings.values()))
        return set(map(_key, leaky))

    def _places(self, request: Record) -> Iterable[tuple[Node, Interval]]:
        for number in self._numbers[request["number"]]:
            recording, interval = self._nodes.places[number]
            yield recording.node, interval

    @cached_property
    def _numbers(self) -> dict[int, list[int]]:
        """By request, its numbers on all ranks where it was observed."""
        numbers = defaultdict(list)
        for number in self._nodes.places:
            numbers[self._ranks.lead(number)].append(number)
        return numbers

    def _resumed_at(self, request: Record) -> float:
        """The start of the recording that only remembers its earlier life, if one does."""
        places = (self._nodes.places[number] for number in self._numbers[request["number"]])
        return max((recording.start for recording, interval in places if interval.last > interval.first), default=0.0)

    def _spans(self, limits: dict[Node, Interval]) -> list[Span]:
        """The time in which all of these nodes were observed or not running."""
        if not limits:
            return []
        start = max(max(each.first.time, node.window.start) for node, each in limits.items())
        stop = min(min(each.last.time, node.window.stop) for node, each in limits.items())
        return clipped(united([span for node in limits for span in node.recorded]), Span(start, stop))

    def _lacks_some_of(self, node: Node, spans: list[Span]) -> bool:
        if not spans:
            return bool(node.interruptions)
        whole = Interval(Moment(spans[0].start, math.inf), Moment(spans[-1].stop, 0))
        inside = node.window.start <= spans[0].start and spans[-1].stop <= node.window.stop
        return not inside or node.uninterrupted_around(whole) is None

    def _nameless_in_doubt(self, node: Node, limits: Interval) -> _Doubt:
        """A request of no known tenant may be anyone's."""
        found = self._nameless.get(node, [])
        index = bisect.bisect_left(found, limits.first, key=lambda each: each[0])
        return found[index][1] if index < len(found) and found[index][0] <= limits.last else ()

    @cached_property
    def _nameless(self) -> dict[Node, list[tuple[Moment, _Doubt]]]:
        found = defaultdict(list)
        for request in self._responses.requests.values():
            if request["tenant"] is None and (doubt := self.doubts_about(request)):
                for node, interval in self._places(request):
                    found[node].append((interval.last, doubt))
        return {node: sorted(its) for node, its in found.items()}

    # Whose KV could have been read unseen

    @cached_property
    def _open_at_the_end(self) -> set[int]:
        """In flight where the window ends, and verified until then."""
        at_edge = {
            self._ranks.lead(number + part.offset)
            for part in self._parts
            for spot in part.results.blind_spots
            if spot.extent == Extent.EDGE
            for number in spot.verified_so_far
        }
        requests = self._responses.requests
        return {each for each in at_edge if not requests[each]["unverified"] and not self._lacks_ranks}

    @cached_property
    def _unseen(self) -> dict[int, _Doubt]:
        found: dict[int, _Doubt] = {}
        contexts: list[Array] = []
        doubts: list[_Doubt] = []
        for part, writers, ids, doubt in self._kv_in_doubt():
            for number in writers:
                found.setdefault(self._ranks.lead(number + part.offset), doubt)
            contexts += ids
            doubts += [doubt] * len(ids)
        tenants = {number: each["tenant"] for number, each in self._responses.requests.items()}
        if len(found) < len(tenants):
            for number, index in cached.senders_of(contexts, self._parts, self._ranks, tenants).items():
                found.setdefault(number, doubts[index])
        return found

    def kv_in_doubt(self) -> tuple[set[int], Array]:
        """The writers and the context ids of all KV that could have been read unseen."""
        found = list(self._kv_in_doubt())
        writers = {number + part.offset for part, numbers, _, _ in found for number in numbers if number}
        return writers, np.concatenate([np.empty(0, np.uint64), *(each for _, _, ids, _ in found for each in ids)])

    def _kv_in_doubt(self) -> Iterable[tuple[Part, set[int], list[Array], _Doubt]]:
        for part in filter(observes, self._parts):
            for spot in part.results.blind_spots:
                if spot.extent != Extent.EDGE or self._is_followed_by_a_gap(part, spot):
                    when = f"from {utc(spot.since)} UTC" if spot.since else "at times"
                    where = f"its KV was in a pool that went unobserved {when}"
                    yield part, spot.requests, spot.contexts, (*self._of_gaps, where)
            for reads in part.results.unverified_reads.values():
                ids = np.fromiter(reads.contexts, np.uint64)
                yield part, reads.writers, [ids], (*self._of_unverified, "such a read met its KV")

    def _is_followed_by_a_gap(self, part: Part, spot: BlindSpot) -> bool:
        recording = self._nodes.at(part, spot.seq)
        interruptions = recording.node.interruptions
        return bool(interruptions) and interruptions[-1].last.time >= min(spot.since, recording.stop)
