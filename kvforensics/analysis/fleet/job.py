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
from kvforensics.analysis.fleet.allowance import Allowance
from kvforensics.analysis.fleet.post import Order
from kvforensics.analysis.tracer import Trace, Tracer
from kvforensics.check import fingerprints, letters
from kvforensics.check.checker import COMPILED_FROM, Checker
from kvforensics.check.letters import Letter
from kvforensics.check.pool import Stamps
from kvforensics.check.results import Gap, RequestResult, Results
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import NO_RUNS, Array
from kvforensics.store.damage import Senseless
from kvforensics.store.joined import Joined, Stream
from kvforensics.store.reader import Segment
from kvforensics.store.runs import Run
from kvforensics.store.window import STILL_RECORDING

_LOOK_EVERY = 0.02  # seconds
_COMPILED_FROM_BYTES = 32 << 20


class Delivery(NamedTuple):
    order: Order
    letter: Letter
    guests: dict[int, RequestResult]  # the other nodes' requests that it names
    receivers: dict[int, int]  # and those that had taken them over


class Question(NamedTuple):
    """Who wrote these bytes? For a sender to answer after its event `after`, as the asker needs to know at `seq`."""

    seq: int
    after: int
    fingerprints: Array


@dataclass
class Job:
    stream: Stream
    deliveries: list[Delivery] = field(default_factory=list)
    answers: dict[int, list[Delivery]] = field(default_factory=dict)  # by the event that asked
    orders: list[Order] = field(default_factory=list)
    kept: set[str] = field(default_factory=set)  # parcels that it also receives itself
    questions: list[Question] = field(default_factory=list)


@dataclass
class Outcome:
    results: Results
    letters: dict[int, Letter] = field(default_factory=dict)  # by when each is due
    answers: dict[int, Letter] = field(default_factory=dict)  # by the event that asked
    # What it needs in order to be sure: whole parcels, by when they are due, and the writers of unknown bytes.
    doubted: set[int] = field(default_factory=set)
    asked: dict[int, Array] = field(default_factory=dict)
    trace: Trace | None = None


def run(job: Job, traced: bool = False, shown: bool = False) -> Outcome:
    return _Sitting(job, traced).check(shown)


class _Sitting:
    def __init__(self, job: Job, traced: bool) -> None:
        self._job, self._checker = job, Tracer() if traced else Checker()
        self._state = state = self._checker.state
        self._outcome, self._guests = Outcome(state.results), set[int]()
        state.numbered_with_others, state.written_elsewhere = isinstance(job.stream, Joined), self._ask
        self._before = {each.order.due: each for each in job.deliveries}
        self._after: dict[int, list[Callable[[], None]]] = defaultdict(list)
        for order in job.orders:
            self._after[order.after].append(partial(self._write, order))
        for question in job.questions:
            self._after[question.after].append(partial(self._answer, question))
        for after, transfer in {(each.after, each.transfer) for each in job.orders if each.transfer not in job.kept}:
            self._after[after].append(partial(self._let_go, transfer))
        for member in job.stream.members if isinstance(job.stream, Joined) else ():
            last = int(member.ours(np.array(member.stream.length)))
            self._after[last].append(partial(self._end, member.stream, last, set(member.sources.values())))

    def _end(self, stream: Segment | Run, last: int, sources: set[int] | None = None) -> None:
        if stream.until:
            self._checker.end_window(stream.until, last, sources)
        if stream.unfinished == STILL_RECORDING:
            self._state.results.gaps.append(Gap(STILL_RECORDING, last, 0, NO_RUNS))
        elif stream.unfinished:
            self._checker.cut_off(stream.unfinished, last, sources)

    def check(self, shown: bool) -> Outcome:
        stream, checker = self._job.stream, self._checker
        if stream.length >= COMPILED_FROM or sum(each.size for each in stream.segments) >= _COMPILED_FROM_BYTES:
            checker.load_kernels()
        self._feed(shown)
        if not isinstance(stream, Joined):
            self._end(stream, stream.length)
        results = checker.results()
        for guest in self._guests:
            del results.requests[guest]
        self._outcome.trace = checker.trace() if isinstance(checker, Tracer) else None
        return self._outcome

    def _feed(self, shown: bool) -> None:
        stream, feed, before, after = self._job.stream, self._checker.feed, self._before, self._after
        allowance, now, next_look = Allowance(stream, self._state), time.monotonic, 0.0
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
                    raise Senseless(segment.path, type(error).__name__, seq - 1) from error
                except MemoryError:
                    raise allowance.refusal(event.seq, "needs more memory than there is") from None
                if now() > next_look:
                    allowance.check(event.seq)
                    bar.update(done - bar.n)
                    next_look = now() + _LOOK_EVERY

    def _write(self, order: Order) -> None:
        self._outcome.letters[order.due] = letters.write(self._state, order.transfer, order.expected)

    def _let_go(self, transfer: str) -> None:
        if (parcel := self._state.parcels.waiting.get(transfer)) and parcel.complete:
            self._state.parcels.take(transfer)

    def _answer(self, question: Question) -> None:
        stamps = fingerprints.writes_with(self._state, question.fingerprints)
        self._outcome.answers[question.seq] = letters.stamped(self._state, stamps)

    def _unfold(self, delivery: Delivery, receipt: Event | None = None) -> Stamps:
        state = self._state
        for number, guest in delivery.guests.items():
            if number not in state.results.requests:
                self._guests.add(number)
                state.declare(number, guest)
            elif number in self._guests:
                state.results.requests[number] = guest
        state.receivers[list(delivery.receivers)] = list(delivery.receivers.values())
        stamps, proven = letters.unfolded(state, delivery.letter, receipt)
        if not proven:
            self._outcome.doubted.add(delivery.order.due)
        return stamps

    def _deliver(self, delivery: Delivery, event: Event) -> None:
        order, parcels = delivery.order, self._state.parcels
        parcels.take(order.transfer)
        if cover := delivery.letter.parcel:
            stamps = self._unfold(delivery, event if event.kind == Kind.RECEIVE else None)
            parcels.keep(order.transfer, replace(cover, pieces=[stamps], receipts=order.receipts))
        if isinstance(self._checker, Tracer):
            self._checker.sent[order.transfer] = order.origin

    def _ask(self, seq: int, seen: Array) -> list[Stamps]:
        self._outcome.asked[seq] = seen.copy()
        return [self._unfold(each) for each in self._job.answers.get(seq, ())]
