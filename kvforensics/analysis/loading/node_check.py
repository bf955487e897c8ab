"""Checking one node, given what its senders have told of their transfers. This is what a worker runs."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kvforensics import progress
from kvforensics.analysis.loading.check_plan import SummaryRequest
from kvforensics.analysis.loading.limits import CheckLimits
from kvforensics.analysis.loading.tracer import Trace, TracingChecker
from kvforensics.check import fingerprints
from kvforensics.check import transfer_summary as letters
from kvforensics.check.checker import COMPILED_FROM, Checker
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.results import CheckResults, RawGap, RequestResult
from kvforensics.check.transfer_summary import TransferSummary
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import NO_RUNS, Array
from kvforensics.store.errors import InvalidEvent
from kvforensics.store.joined import JoinedStream, Stream
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun
from kvforensics.store.window import STILL_RECORDING

_LOOK_EVERY = 0.02  # seconds
_COMPILED_FROM_BYTES = 32 << 20


class IncomingSummary(NamedTuple):
    order: SummaryRequest
    letter: TransferSummary
    guests: dict[int, RequestResult]  # the other nodes' requests that it names
    receivers: dict[int, int]  # and those that had taken them over


class WriterQuery(NamedTuple):
    """Who wrote these bytes? For a sender to answer after its event `after`, as the asker needs to know at `seq`."""

    seq: int
    after: int
    fingerprints: Array


@dataclass
class NodeJob:
    stream: Stream
    deliveries: list[IncomingSummary] = field(default_factory=list)
    answers: dict[int, list[IncomingSummary]] = field(default_factory=dict)  # by the event that asked
    orders: list[SummaryRequest] = field(default_factory=list)
    kept: set[str] = field(default_factory=set)  # parcels that it also receives itself
    questions: list[WriterQuery] = field(default_factory=list)


@dataclass
class NodeResult:
    results: CheckResults
    letters: dict[int, TransferSummary] = field(default_factory=dict)  # by when each is due
    answers: dict[int, TransferSummary] = field(default_factory=dict)  # by the event that asked
    # What it needs in order to be sure: whole parcels, by when they are due, and the writers of unknown bytes.
    doubted: set[int] = field(default_factory=set)
    asked: dict[int, Array] = field(default_factory=dict)
    trace: Trace | None = None


def run(job: NodeJob, traced: bool = False, shown: bool = False) -> NodeResult:
    return _NodeCheck(job, traced).check(shown)


class _NodeCheck:
    def __init__(self, job: NodeJob, traced: bool) -> None:
        self._job, self._checker = job, TracingChecker() if traced else Checker()
        self._state = state = self._checker.state
        self._outcome, self._guests = NodeResult(state.results), set[int]()
        state.uses_fleet_numbers, state.find_remote_writes = isinstance(job.stream, JoinedStream), self._ask
        self._before = {each.order.due: each for each in job.deliveries}
        self._after: dict[int, list[Callable[[], None]]] = defaultdict(list)
        for order in job.orders:
            self._after[order.after].append(partial(self._write, order))
        for question in job.questions:
            self._after[question.after].append(partial(self._answer, question))
        for after, transfer in {(each.after, each.transfer) for each in job.orders if each.transfer not in job.kept}:
            self._after[after].append(partial(self._let_go, transfer))
        for member in job.stream.members if isinstance(job.stream, JoinedStream) else ():
            last = int(member.ours(np.array(member.stream.length)))
            self._after[last].append(partial(self._end, member.stream, last, set(member.sources.values())))

    def _end(self, stream: Segment | SegmentRun, last: int, sources: set[int] | None = None) -> None:
        if stream.until:
            self._checker.end_window(stream.until, last, sources)
        if stream.unfinished == STILL_RECORDING:
            self._state.results.gaps.append(RawGap(STILL_RECORDING, last, 0, NO_RUNS))
        elif stream.unfinished:
            self._checker.cut_off(stream.unfinished, last, sources)

    def check(self, shown: bool) -> NodeResult:
        stream, checker = self._job.stream, self._checker
        if stream.length >= COMPILED_FROM or sum(each.size for each in stream.segments) >= _COMPILED_FROM_BYTES:
            checker.load_kernels()
        self._feed(shown)
        if not isinstance(stream, JoinedStream):
            self._end(stream, stream.length)
        results = checker.results()
        for guest in self._guests:
            del results.requests[guest]
        self._outcome.trace = checker.trace() if isinstance(checker, TracingChecker) else None
        return self._outcome

    def _feed(self, shown: bool) -> None:
        stream, feed, before, after = self._job.stream, self._checker.feed, self._before, self._after
        allowance, now, next_look = CheckLimits(stream, self._state), time.monotonic, 0.0
        with closing(stream.events()) as events, progress.bar("Checking", stream.length, " events", shown) as bar:
            for done, event in enumerate(events):
                try:
                    if event.kind in allowance.watched:
                        allowance.admit(event)
                    if event.seq in before:
                        self._deliver(before[event.seq], event)
                    feed(event)
                    if event.seq in after:
                        for action in after[event.seq]:
                            action()
                except (LookupError, ValueError, TypeError, ArithmeticError) as error:
                    segment, seq = stream.locate(event.seq)
                    raise InvalidEvent(segment.path, type(error).__name__, seq - 1) from error
                except MemoryError:
                    raise allowance.refusal(event.seq, "needs more memory than there is") from None
                if now() > next_look:
                    allowance.check(event.seq)
                    bar.update(done - bar.n)
                    next_look = now() + _LOOK_EVERY

    def _write(self, order: SummaryRequest) -> None:
        self._outcome.letters[order.due] = letters.summarize_transfer(self._state, order.transfer, order.expected)

    def _let_go(self, transfer: str) -> None:
        if (pending := self._state.pending_transfers.waiting.get(transfer)) and pending.complete:
            self._state.pending_transfers.take(transfer)

    def _answer(self, question: WriterQuery) -> None:
        stamps = fingerprints.writes_with_fingerprints(self._state, question.fingerprints)
        self._outcome.answers[question.seq] = letters.summarize_slots(self._state, stamps)

    def _unfold(self, delivery: IncomingSummary, receipt: Event | None = None) -> SlotProvenance:
        state = self._state
        for number, guest in delivery.guests.items():
            if number not in state.results.requests:
                self._guests.add(number)
                state.declare(number, guest)
            elif number in self._guests:
                state.results.requests[number] = guest
        state.receivers[list(delivery.receivers)] = list(delivery.receivers.values())
        stamps, proven = letters.expand_summary(state, delivery.letter, receipt)
        if not proven:
            self._outcome.doubted.add(delivery.order.due)
        return stamps

    def _deliver(self, delivery: IncomingSummary, event: Event) -> None:
        order, pending_transfers = delivery.order, self._state.pending_transfers
        pending_transfers.take(order.transfer)
        if cover := delivery.letter.pending:
            stamps = self._unfold(delivery, event if event.kind == Kind.RECEIVE else None)
            pending_transfers.keep(order.transfer, replace(cover, pieces=[stamps], receipts=order.receipts))
        if isinstance(self._checker, TracingChecker):
            self._checker.sent[order.transfer] = order.origin

    def _ask(self, seq: int, seen: Array) -> list[SlotProvenance]:
        self._outcome.asked[seq] = seen.copy()
        return [self._unfold(each) for each in self._job.answers.get(seq, ())]
