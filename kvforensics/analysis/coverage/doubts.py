"""For each request, why its text may have been read unseen, or its own reads not be right."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from kvforensics.analysis.coverage import cached
from kvforensics.analysis.coverage.nodes import observes
from kvforensics.analysis.coverage.observation import Coverage, Doubt
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Request
from kvforensics.check.results import BlindSpot, Extent
from kvforensics.events.runs import Array
from kvforensics.store.spans import utc
from kvforensics.store.window import STILL_RECORDING


class Doubts:
    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage

    def about(self, request: Request) -> Doubt:
        """Why this request's own text may have been read unseen, or its reads not be right."""
        if doubt := self._unseen.get(request.number):
            return doubt
        if request.number in self._read_earlier:
            return ("its KV was read by another request at a time that is not in this capture",)
        if request.number in self.open_at_the_end:
            return ()
        if self._is_partly_observed(request):
            return (*self._coverage.of_gaps, *self._coverage.of_unverified, "not all of its own reads were verified")
        if self._coverage.index.lacks_a_side(request):
            return ("its KV passed to or from a server or store that is not in this capture",)
        return ()

    def _is_partly_observed(self, request: Request) -> bool:
        if request.verdict in ("clean", "no reads"):
            return False
        if request.verdict == "inconclusive":
            # Without reads or a gap, a checkpoint remembers it as such from before the window.
            return bool(request.reads) or any(gap.why != STILL_RECORDING for gap in self._coverage.gaps)
        return bool(request.unverified) or request.number in self._in_gap or self._coverage.lacks_ranks

    @cached_property
    def _read_earlier(self) -> set[int]:
        """A checkpoint remembers the victims of findings before it."""
        found = set()
        for part in filter(observes, self._coverage.streams):
            found |= {number + part.offset for number, each in part.results.requests.items() if each.was_read}
        in_findings = {
            each.writer + part.offset for part in self._coverage.streams for each in part.results.findings.values()
        }
        return set(map(self._coverage.index.canonical, found)) - set(map(self._coverage.index.canonical, in_findings))

    @cached_property
    def _in_gap(self) -> set[int]:
        return {
            self._coverage.index.canonical(number + part.offset)
            for part in filter(observes, self._coverage.streams)
            for number, result in part.results.requests.items()
            if result.in_gap and result.reads
        }

    @cached_property
    def open_at_the_end(self) -> set[int]:
        """In flight where the window ends, and verified until then."""
        at_edge = {
            self._coverage.index.canonical(number + part.offset)
            for part in self._coverage.streams
            for spot in part.results.blind_spots
            if spot.extent == Extent.EDGE
            for number in spot.verified_so_far
        }
        requests = self._coverage.index.requests
        return {each for each in at_edge if not requests[each].unverified and not self._coverage.lacks_ranks}

    @cached_property
    def _unseen(self) -> dict[int, Doubt]:
        found: dict[int, Doubt] = {}
        contexts: list[Array] = []
        doubts: list[Doubt] = []
        for part, writers, ids, doubt in self._kv_in_doubt():
            for number in writers:
                found.setdefault(self._coverage.index.canonical(number + part.offset), doubt)
            contexts += ids
            doubts += [doubt] * len(ids)
        if len(found) < len(self._coverage.index.requests):
            for number, index in cached.senders_of(contexts, self._coverage.streams, self._coverage.index).items():
                found.setdefault(number, doubts[index])
        return found

    def kv_in_doubt(self) -> tuple[set[int], Array]:
        """The writers and the context ids of all KV that could have been read unseen."""
        found = list(self._kv_in_doubt())
        writers = {number + part.offset for part, numbers, _, _ in found for number in numbers if number}
        return writers, np.concatenate([np.empty(0, np.uint64), *(each for _, _, ids, _ in found for each in ids)])

    def _kv_in_doubt(self) -> Iterable[tuple[CheckedStream, set[int], list[Array], Doubt]]:
        for part in filter(observes, self._coverage.streams):
            for spot in part.results.blind_spots:
                if spot.extent != Extent.EDGE or self._is_followed_by_a_gap(part, spot):
                    when = f"from {utc(spot.since)} UTC" if spot.since else "at times"
                    where = f"its KV was in a pool that went unobserved {when}"
                    yield part, spot.requests, spot.contexts, (*self._coverage.of_gaps, where)
            for reads in part.results.unverified_reads.values():
                ids = np.fromiter(reads.contexts, np.uint64)
                yield part, reads.writers, [ids], (*self._coverage.of_unverified, "such a read met its KV")

    def _is_followed_by_a_gap(self, part: CheckedStream, spot: BlindSpot) -> bool:
        recording = self._coverage.nodes.at(part, spot.seq)
        interruptions = recording.node.interruptions
        return bool(interruptions) and interruptions[-1].last.time >= min(spot.since, recording.stop)
