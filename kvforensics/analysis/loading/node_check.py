"""Checks one node, given its senders' summaries of their transfers. This is what a worker runs."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from kvforensics import progress
from kvforensics.analysis.loading.check_plan import SummaryRequest
from kvforensics.analysis.loading.garbage import rare_collections
from kvforensics.analysis.loading.limits import CheckLimits
from kvforensics.analysis.loading.store_loads import index_saves
from kvforensics.analysis.loading.tracer import Trace, TracingChecker
from kvforensics.check.checker import COMPILED_FROM, Checker
from kvforensics.check.fingerprints import writes_with_fingerprints
from kvforensics.check.packed_requests import PackedState
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.results import CheckResults, RawGap, RequestResult
from kvforensics.check.transfer_summary import TransferSummary, expand_summary, summarize_slots, summarize_transfer
from kvforensics.events.gap_reasons import GapReason, reason_of
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import NO_RUNS, Array
from kvforensics.store.errors import InvalidEvent
from kvforensics.store.joined import JoinedStream, Stream, node_shares
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun

_SECONDS_BETWEEN_LIMIT_CHECKS = 0.02
_COMPILED_FROM_BYTES = 32 << 20
_BLOCKS_FROM = 200_000  # events; fewer would not win back the time to compile the loop over blocks


class IncomingSummary(NamedTuple):
    wanted: SummaryRequest
    summary: TransferSummary
    requests: dict[int, RequestResult]  # the other nodes' requests that it names
    receivers: dict[int, int]  # for each of those, the request that had taken over its KV


class WriterQuery(NamedTuple):
    """Who wrote these bytes? A receiver asks at its event `seq`, and a sender answers after its event `after`."""

    seq: int
    after: int
    fingerprints: Array


@dataclass
class NodeJob:
    stream: Stream
    incoming: list[IncomingSummary] = field(default_factory=list)
    answers: dict[int, list[IncomingSummary]] = field(default_factory=dict)  # to its own queries, by event
    outgoing: list[SummaryRequest] = field(default_factory=list)
    local_transfers: set[str] = field(default_factory=set)  # outgoing ones that it also receives itself
    queries: list[WriterQuery] = field(default_factory=list)  # from other nodes
    indexes_saves: bool = False  # to match its loads from a store with all its writes


@dataclass
class NodeResult:
    results: CheckResults
    summaries: dict[int, TransferSummary] = field(default_factory=dict)  # by when each is due
    answers: dict[int, TransferSummary] = field(default_factory=dict)  # by the event that asked
    unproven: set[int] = field(default_factory=set)  # incoming summaries that it needs in full, by when they are due
    unknown_bytes: dict[int, Array] = field(default_factory=dict)  # by event, fingerprints whose writer it lacks
    trace: Trace | None = None


def run(job: NodeJob, traced: bool = False, show_progress: bool = False) -> NodeResult:
    return _NodeCheck(job, traced).run(show_progress)


def _is_long(stream: Stream) -> bool:
    return stream.length >= COMPILED_FROM or sum(segment.size for segment in stream.segments) >= _COMPILED_FROM_BYTES


class _NodeCheck:
    def __init__(self, job: NodeJob, traced: bool) -> None:
        self._job = job
        self._checker = TracingChecker() if traced else Checker()
        if _is_long(job.stream):
            self._checker.load_kernels()
        # The compiled loop cannot stop for the summaries that nodes exchange.
        is_alone = not (isinstance(job.stream, JoinedStream) or job.incoming or job.outgoing or job.queries)
        in_blocks = is_alone and not job.indexes_saves and job.stream.length >= _BLOCKS_FROM
        if in_blocks and (kernels := self._checker.state.kernels):
            self._checker.state = PackedState()
            self._checker.state.kernels = kernels
        self._state = self._checker.state
        self._state.uses_fleet_numbers = isinstance(job.stream, JoinedStream)
        self._state.find_remote_writes = self._find_remote_writes
        if job.indexes_saves:
            index_saves(self._state, job.stream)
        self._result = NodeResult(self._state.results)
        self._remote_requests: set[int] = set()

        # By event: what must be done just before it, and just after.
        self._before = {incoming.wanted.due: incoming for incoming in job.incoming}
        self._after: dict[int, list[Callable[[], None]]] = defaultdict(list)
        for wanted in job.outgoing:
            self._after[wanted.after].append(partial(self._summarize, wanted))
        for query in job.queries:
            self._after[query.after].append(partial(self._answer, query))
        for after, transfer in {(wanted.after, wanted.transfer) for wanted in job.outgoing}:
            if transfer not in job.local_transfers:
                self._after[after].append(partial(self._forget, transfer))
        if isinstance(job.stream, JoinedStream):
            for share in node_shares(job.stream):
                end = partial(self._end, share.stream, share.last_event, {0, *share.sources})
                self._after[share.last_event].append(end)

    def run(self, show_progress: bool) -> NodeResult:
        stream = self._job.stream
        with rare_collections(), progress.bar("Checking", stream.length, " events", show_progress) as bar:
            self._feed(lambda done: bar.update(max(done - bar.n, 0)))
        if not isinstance(stream, JoinedStream):
            self._end(stream, stream.length)
        results = self._checker.results()
        for number in self._remote_requests:
            del results.requests[number]
        if isinstance(self._checker, TracingChecker):
            self._result.trace = self._checker.trace()
        vars(self._state).clear()  # it is part of cycles, and its arrays are too large to wait for a collection
        return self._result

    def _events(self, on_pause: Callable[[int], None]) -> Generator[Event, None, None]:
        """Those that need feeding."""
        stream = self._job.stream
        if isinstance(stream, JoinedStream) or not isinstance(self._state, PackedState):
            return stream.events()
        from kvforensics.analysis.loading.block_check import BlockCheck  # imports Numba

        on_applied = self._checker.log_applied if isinstance(self._checker, TracingChecker) else None
        return BlockCheck(self._state, on_pause, on_applied).events_left(stream)

    def _feed(self, show_done: Callable[[int], object]) -> None:
        stream = self._job.stream
        limits = CheckLimits(stream, self._state)
        next_limit_check = 0.0
        reached = 0  # the event being checked
        # The loop runs once an event, so it looks up locals and not attributes.
        feed = self._checker.feed
        before = self._before
        after = self._after
        now = time.monotonic

        def check_limits(seq: int, done: int) -> None:
            nonlocal next_limit_check, reached
            reached = seq
            if now() > next_limit_check:
                limits.check_usage(seq)
                show_done(done)
                next_limit_check = now() + _SECONDS_BETWEEN_LIMIT_CHECKS

        # Taking the next event can fail too, as whole blocks are checked on the way to it.
        try:
            with closing(self._events(lambda seq: check_limits(seq, seq))) as events:
                for done, event in enumerate(events):
                    reached = event.seq
                    if event.kind in limits.watched:
                        limits.check_event(event)
                    if reached in before:
                        self._add_pending_transfer(before[reached], event)
                    feed(event)
                    if reached in after:
                        for action in after[reached]:
                            action()
                    if now() > next_limit_check:
                        check_limits(reached, done)
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            if not reached:
                raise
            segment, seq = stream.locate(reached)
            raise InvalidEvent(segment.path, type(error).__name__, seq - 1) from error
        except MemoryError:
            if not reached:
                raise
            raise limits.exceeded(reached, "needs more memory than there is") from None

    def _end(self, stream: Segment | SegmentRun, last_event: int, sources: set[int] | None = None) -> None:
        if stream.until:
            self._checker.end_window(stream.until, last_event, sources)
        if reason_of(stream.unfinished) is GapReason.STILL_RECORDING:
            self._state.results.gaps.append(RawGap(GapReason.STILL_RECORDING.message(), last_event, 0, NO_RUNS))
        elif stream.unfinished:
            self._checker.cut_off(stream.unfinished, last_event, sources)

    # As a sender

    def _summarize(self, wanted: SummaryRequest) -> None:
        self._result.summaries[wanted.due] = summarize_transfer(self._state, wanted.transfer, wanted.expected)

    def _forget(self, transfer: str) -> None:
        pending = self._state.pending_transfers.waiting.get(transfer)
        if pending and pending.complete:
            self._state.pending_transfers.take(transfer)

    def _answer(self, query: WriterQuery) -> None:
        writes = writes_with_fingerprints(self._state, query.fingerprints)
        self._result.answers[query.seq] = summarize_slots(self._state, writes)

    # As a receiver

    def _add_pending_transfer(self, incoming: IncomingSummary, event: Event) -> None:
        wanted = incoming.wanted
        pending_transfers = self._state.pending_transfers
        pending_transfers.take(wanted.transfer)
        if pending := incoming.summary.pending:
            slots = self._expand(incoming, receipt=event if event.kind == Kind.RECEIVE else None)
            pending_transfers.keep(wanted.transfer, replace(pending, pieces=[slots], receipts=wanted.receipts))
        if isinstance(self._checker, TracingChecker):
            self._checker.sent[wanted.transfer] = wanted.origin

    def _find_remote_writes(self, seq: int, fingerprints: Array) -> list[SlotProvenance]:
        self._result.unknown_bytes[seq] = fingerprints.copy()
        return [self._expand(answer) for answer in self._job.answers.get(seq, ())]

    def _expand(self, incoming: IncomingSummary, receipt: Event | None = None) -> SlotProvenance:
        state = self._state
        for number, request in incoming.requests.items():
            if number not in state.results.requests:
                self._remote_requests.add(number)
                state.declare(number, request)
            elif number in self._remote_requests:
                state.results.requests[number] = request
        state.receivers[list(incoming.receivers)] = list(incoming.receivers.values())
        slots, is_proven = expand_summary(state, incoming.summary, receipt)
        if not is_proven:
            self._result.unproven.add(incoming.wanted.due)
        return slots
