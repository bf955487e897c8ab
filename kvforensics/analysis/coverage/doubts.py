"""For each request, why its text may have been read unseen, or its own reads may have been wrong."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.coverage.observation import Coverage, Doubt
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.context_ids import context_ids, indices_in, private_contexts
from kvforensics.analysis.results import Request
from kvforensics.check.results import BlindSpot, Extent
from kvforensics.events.gap_reasons import GapReason, reason_of
from kvforensics.events.runs import Array
from kvforensics.text import format_time


class _KvInDoubt(NamedTuple):
    """KV that could have been read unseen."""

    writers: set[int]  # records
    contexts: list[Array]
    doubt: Doubt


class Doubts:
    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage
        self._index = coverage.index

    def about(self, request: Request) -> Doubt:
        """Why this request cannot be cleared. Empty if nothing stands in the way."""
        coverage = self._coverage
        if doubt := self._may_have_been_read.get(request.number):
            return doubt
        if request.number in self._read_before_the_capture:
            return ("its KV was read by another request at a time that is not in this capture",)
        if request.number in self.open_at_the_end:
            return ()
        if self._is_partly_observed(request):
            return (*coverage.gap_doubt, *coverage.unverified_doubt, "not all of its own reads were verified")
        if self._index.lacks_a_side(request):
            return ("its KV passed to or from a server or store that is not in this capture",)
        return ()

    def _is_partly_observed(self, request: Request) -> bool:
        if request.verdict in ("clean", "no reads"):
            return False
        if request.verdict == "inconclusive":
            # With no read and no gap in this capture, the verdict is only carried over from before the window.
            reasons = (reason_of(gap.why) for gap in self._coverage.gaps)
            return request.reads > 0 or any(reason is not GapReason.STILL_RECORDING for reason in reasons)
        return bool(request.unverified or request.number in self._read_in_a_gap or self._index.missing_ranks)

    @cached_property
    def _read_before_the_capture(self) -> set[int]:
        """Requests whose KV a checkpoint marks as read by another, in a finding that is not in this capture."""
        remembered = {
            self._index.canonical_of(stream, local)
            for stream in self._coverage.recorded_streams
            for local, result in stream.results.requests.items()
            if result.was_read
        }
        in_findings = {
            self._index.canonical_of(stream, finding.writer)
            for stream in self._coverage.streams
            for finding in stream.results.findings.values()
        }
        return remembered - in_findings

    @cached_property
    def _read_in_a_gap(self) -> set[int]:
        return {
            self._index.canonical_of(stream, local)
            for stream in self._coverage.recorded_streams
            for local, result in stream.results.requests.items()
            if result.in_gap and result.reads
        }

    @cached_property
    def open_at_the_end(self) -> set[int]:
        """The requests that are in flight where the window ends, and were verified until then."""
        if self._index.missing_ranks:
            return set()
        in_flight = {
            self._index.canonical_of(stream, local)
            for stream in self._coverage.streams
            for spot in stream.results.blind_spots
            if spot.extent == Extent.EDGE
            for local in spot.verified_so_far
        }
        return {number for number in in_flight if not self._index.requests[number].unverified}

    @cached_property
    def _may_have_been_read(self) -> dict[int, Doubt]:
        """The writers of KV in doubt, and whoever else sent the same text."""
        found: dict[int, Doubt] = {}
        contexts: list[Array] = []
        doubts: list[Doubt] = []
        for kv in self._kv_in_doubt():
            for writer in kv.writers:
                found.setdefault(self._index.canonical(writer), kv.doubt)
            contexts += kv.contexts
            doubts += [kv.doubt] * len(kv.contexts)
        if len(found) < len(self._index.requests):
            for number, group in self._senders_of(contexts).items():
                found.setdefault(number, doubts[group])
        return found

    def kv_in_doubt(self) -> tuple[set[int], Array]:
        """The writers and the context ids of all KV that could have been read unseen."""
        found = list(self._kv_in_doubt())
        writers = {writer for kv in found for writer in kv.writers}
        return writers, np.concatenate([np.empty(0, np.uint64), *(ids for kv in found for ids in kv.contexts)])

    def writers_in_doubt(self) -> set[int]:
        """The requests whose own KV could have been read unseen."""
        return {self._index.canonical(writer) for kv in self._kv_in_doubt() for writer in kv.writers}

    def _kv_in_doubt(self) -> Iterator[_KvInDoubt]:
        coverage = self._coverage
        for stream in coverage.recorded_streams:
            for spot in stream.results.blind_spots:
                if spot.extent != Extent.EDGE or self._is_followed_by_a_gap(stream, spot):
                    when = f"from {format_time(spot.since)} UTC" if spot.since else "at times"
                    doubt = (*coverage.gap_doubt, f"its KV was in a pool that went unobserved {when}")
                    yield _KvInDoubt(_record_numbers(stream, spot.requests), spot.contexts, doubt)
            for reads in stream.results.unverified_reads.values():
                doubt = (*coverage.unverified_doubt, "such a read met its KV")
                yield _KvInDoubt(
                    _record_numbers(stream, reads.writers), [np.fromiter(reads.contexts, np.uint64)], doubt
                )

    def _is_followed_by_a_gap(self, stream: CheckedStream, spot: BlindSpot) -> bool:
        recording = self._coverage.nodes.at(stream, spot.seq)
        interruptions = recording.node.interruptions
        return bool(interruptions) and interruptions[-1].last.time >= min(spot.since, recording.stop)

    def _senders_of(self, groups: list[Array]) -> dict[int, int]:
        """For each request that sent one of these context ids, its group. Text that all tenants sent is no secret."""
        if not any(map(len, groups)):
            return {}
        ids, first_places = np.unique(np.concatenate(groups), return_index=True)
        group_of = np.searchsorted(np.cumsum([len(group) for group in groups]), first_places, side="right")
        deepest = self._deepest_matches(ids)
        if not deepest:
            return {}
        # Equal ids mean equal text from the first token on, so if all sent the deepest, all sent those before it.
        private = set(private_contexts(np.unique(ids[list(deepest.values())]), self._coverage.streams).tolist())
        return {request: int(group_of[index]) for request, index in deepest.items() if ids.item(index) in private}

    def _deepest_matches(self, ids: Array) -> dict[int, int]:
        """For each request that has one of the sorted `ids`, the index of the one at its latest position."""
        best: dict[int, tuple[int, int]] = {}  # position and index
        for records, positions, values in context_ids(self._coverage.streams):
            indices = indices_in(ids, values)
            hits = np.flatnonzero(indices >= 0)
            hits = hits[np.argsort(-positions[hits], kind="stable")]
            numbers, firsts = np.unique(records[hits], return_index=True)
            for record, hit in zip(numbers.tolist(), hits[firsts].tolist(), strict=True):
                match = (int(positions[hit]), int(indices[hit]))
                number = self._index.canonical(record)
                best[number] = max(best.get(number, match), match)
        return {number: index for number, (_, index) in best.items()}


def _record_numbers(stream: CheckedStream, requests: set[int]) -> set[int]:
    return {local + stream.offset for local in requests if local}
