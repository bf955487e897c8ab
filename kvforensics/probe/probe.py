"""What an adapter calls: one probe for each running engine."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.model import ABANDONED, Event, Kind
from kvforensics.events.runs import Array, count, expand, single, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.snapshot import Snapshot
from kvforensics.probe.step.copies import Copies
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.recorder import StepInputs, StepRecorder
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder
from kvforensics.probe.transport.source import EventSource

_LINGER_SECONDS = 5.0


class Probe:
    def __init__(self, source: EventSource, stream: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        self.source, self.stream = source, stream
        self._witness = Fingerprinter(source, stream)
        self._tokens_sent: dict[int, int] = {}
        self._lanes: dict[int, StepRecorder] = {}
        self.copies = Copies(source, self._witness)
        self._pools: list[KVPool] = []
        self._requests, self._captured = 0, False
        self._snapshot: Snapshot | None = None
        self.turn = 0  # the engine's own count of steps, where the adapter of an engine with ranks gives it

    def add_pool(self, pool: KVPool, warm: bool = False) -> KVPool:
        self._pools.append(pool)
        pool.number = len(self._pools)
        self._witness.watch(pool)
        self.source.declare(Event(Kind.POOL, pool=pool.number, info={**pool.info(), "warm": warm or self.source.warm}))
        return pool

    def recurrence(self, pool: KVPool, holds_checkpoints: bool = False) -> RecurrentStateRecorder:
        recurrence = RecurrentStateRecorder(self.source, self._witness, pool, holds_checkpoints)
        if self.source.warm:
            recurrence.filled(np.arange(pool.slots))
        return recurrence

    def arrive(
        self, name: str, prompt_length: int, context: str | None, parent: int = 0, number: int = 0, **labels: Any
    ) -> int:
        """`parent` is the request that this one was forked from. Without a `context`, its KV is unverified until
        `identify` gives one. The label `contents` pairs positions with a digest of the image or embedding there."""
        self._requests = number or self._requests + 1
        info = {"name": name, "context": context, **labels}
        self.source.declare(Event(Kind.REQUEST, self._requests, stop=prompt_length, ref=parent, info=info))
        # Handed over now, so that an engine killed next is known to have had it in flight.
        self.source.flush()
        return self._requests

    def tokens(self, request: int, tokens: list[int]) -> None:
        self._emit(Kind.TOKENS, request, numbers=np.array(tokens, np.int64))

    def identify(self, request: int, context: str | None, tokens: list[int]) -> None:
        """The request starts, or starts again, under these weights and from these tokens."""
        self._emit(Kind.TOKENS, request, numbers=np.array(tokens, np.int64), info={"context": context})

    def accept(self, request: int, step: int, at: int, tokens: Array, slots: dict[KVPool, Array]) -> None:
        """From a landed callback: of the drafts that a step wrote, these are the request's tokens from `at` on."""
        self.source.emit(Event(Kind.TOKENS, request, at=at, step=step, numbers=tokens.astype(np.int64)))
        for pool, written in slots.items():
            self.source.emit(Event(Kind.WRITE, request, pool.number, at, step=step, runs=to_runs(written)))
            self._witness.recall(pool, step, written)

    def end(self, request: int, status: str) -> None:
        self.source.d2h_queue.submit((), lambda: self._tokens_sent.pop(request, 0))
        self.source.end(Event(Kind.END, request, step=self._witness.step, info={"status": status}))
        self.source.flush()

    def _emit(self, kind: Kind, request: int = 0, pool: KVPool | None = None, **fields: Any) -> None:
        self.source.emit(Event(kind, request, pool.number if pool else 0, step=self._witness.step, **fields))

    def record_pages(self, kind: Kind, pool: KVPool, request: int, pages: list[int] | Array) -> None:
        """An ALLOC, SHARE, RELEASE, FREE, SCRUB or OVERLAY."""
        if not len(pages):
            return
        runs = pool.page_runs(pages)
        if kind == Kind.RELEASE:
            self._witness.look_again(pool, runs)
        elif kind in (Kind.SCRUB, Kind.OVERLAY):
            self._witness.forget(pool, runs)
        self._emit(kind, request, pool, runs=runs)

    def copy(
        self, request: int, source: KVPool, from_pages: list[int], pool: KVPool, pages: list[int], **info: Any
    ) -> None:
        if pages:
            origins, runs = source.page_runs(from_pages), pool.page_runs(pages)
            self._emit(Kind.COPY, request, pool, ref=source.number, runs=runs, numbers=origins.ravel(), info=info)
            self._witness.copied(source, origins, pool, runs)

    def hand_over(self, former: KVPool, from_pages: list[int], pool: KVPool, pages: list[int]) -> None:
        """Memory goes from one pool to another, with the KV that it holds. Slots are paired in proportion."""
        origins, runs = expand(former.page_runs(from_pages)), pool.page_runs(pages)
        paired = origins[np.arange(count(runs)) * len(origins) // count(runs)]
        self._witness.forget(pool, runs)
        self._emit(Kind.OVERLAY, pool=pool, ref=former.number, runs=runs, numbers=to_runs(paired).ravel())
        self.record_pages(Kind.OVERLAY, former, 0, from_pages)

    def grow(self, pool: KVPool, requests: Array, pages: Array) -> None:
        """One new page for each of the requests."""
        if len(pages):
            runs = np.empty((len(pages), 2), np.int64)
            runs[:, 0] = pages if pool.page == 1 else pages * pool.page
            runs[:, 1] = runs[:, 0] + pool.page
            self._emit(Kind.GROW, pool=pool, numbers=requests, runs=runs)

    def reject(self, request: int) -> None:
        self._emit(Kind.REJECT, request)

    def send(
        self,
        request: int,
        transfer: str,
        pool: KVPool,
        runs: Array,
        at: int = 0,
        reserved: int = 0,
        last: bool = True,
        **info: Any,
    ) -> None:
        """The slots go to the receiver's reserved ones from the `at`th on. `reserved` is 0 if it is not known."""
        self._emit(
            Kind.SEND,
            request,
            pool,
            runs=runs,
            at=at,
            stop=reserved,
            ref=int(last),
            info={"transfer": transfer, **info},
        )
        self.source.flush()

    def reserve(self, request: int, transfer: str, pool: KVPool, runs: Array) -> None:
        """At once, and not when earlier steps have landed: the sender does not wait for those."""
        self._witness.open_transfer(pool, expand(runs))
        self._emit(Kind.TRANSFER_START, request, pool, runs=runs, info={"transfer": transfer})

    def receive(self, request: int, pool: KVPool, slots: Tensor, positions: range, **info: Any) -> None:
        """`info` has the `transfer`, and what else docs/format.md lists for a RECEIVE."""
        event = Event(Kind.RECEIVE, request, pool.number, positions.start, positions.stop, self._witness.step)
        event.info = info
        self._witness.received(pool, slots, event)

    def release_receive_slots(self, pool: KVPool, runs: Array) -> None:
        """After the transfer's receipt, or once it is abandoned."""
        self.source.d2h_queue.submit((), lambda: self._witness.close_transfer(pool, expand(runs)))

    def complete(self, transfer: str, pool: KVPool, runs: Array, look: bool = True) -> None:
        """A copy that was recorded when it began has landed."""
        self._emit(Kind.TRANSFER_END, info={"transfer": transfer})
        self.release_receive_slots(pool, runs)
        if look:
            self.source.d2h_queue.submit((), lambda: self._witness.look(pool, expand(runs)))

    def abandon(self, transfer: str) -> None:
        self._emit(Kind.TRANSFER_END, ref=ABANDONED, info={"transfer": transfer})

    def pad(self, pool: KVPool, indices: Tensor) -> None:
        """A pass that ran for no request has written here."""

        def landed(written: Array) -> None:
            if len(slots := np.setdiff1d(pool.slots_at(written), [pool.trash])):
                self._witness.drop(pool, slots)
                self._emit(Kind.WRITE, pool=pool, runs=to_runs(slots))

        self.source.d2h_queue.submit([indices], landed)

    def sleep(self, pool: KVPool) -> None:
        """The pool's memory is about to be unmapped. No slot is looked at again until it has been written."""
        whole = single(0, pool.slots)
        self._witness.sleep(pool)
        self._witness.forget(pool, whole)
        self._emit(Kind.OVERLAY, pool=pool, runs=whole)

    def hazard(self, kind: str, request: int = 0) -> None:
        self._emit(Kind.HAZARD, request, info={"kind": kind})

    def gap(self, why: str) -> None:
        """Something will go unobserved for as long as the engine runs."""
        self._emit(Kind.GAP, info={"why": why, "lasting": True})

    def step(self, batch: StepInputs, lane: int = 0) -> int:
        """Returns the step's number. Where batches take turns, each is compared with the last in its lane."""
        # Even asking whether an event has passed would spoil a capture.
        if batch.tokens.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured = True
            return self._witness.step
        if self._captured:
            self._captured = False
            self.source.skip("a step was captured in a CUDA graph, where the probe does nothing")
        if self._snapshot and self._snapshot.consider(self.turn or self._witness.step + 1, batch):
            self._snapshot = None
        if lane not in self._lanes:
            self._lanes[lane] = StepRecorder(self.source, self._witness, self._tokens_sent)
        for other, recorder in self._lanes.items():
            if other != lane:
                recorder.forget(batch.requests)
        self._lanes[lane].record(batch)
        self.source.flush()
        return self._witness.step

    def poll(self) -> None:
        """Call between steps and while idle."""
        link = self.source.link
        if self.source.settings.tensors == "findings":
            link.listen()
        while link.wishes:
            if "snapshot" in (wish := link.wishes.pop(0)):
                self._snapshot = Snapshot(wish, self.source, self._witness)
            else:
                self._witness.fetch(self._pools[wish["pool"] - 1], expand(np.array(wish["runs"], np.int64)))
        self.source.flush()

    def drain(self, interrupted: threading.Event | None = None) -> None:
        """Once the engine has stopped serving, give the device, and a collector that wants tensors, a moment."""
        deadline, link = time.monotonic() + _LINGER_SECONDS, self.source.link
        while link.open and time.monotonic() < deadline:
            caught_up = self.source.settings.tensors != "findings" or not link.ring.backlog
            self.poll()
            if caught_up and not self.source.d2h_queue.waiting:
                return
            if (interrupted or threading.Event()).wait(0.005):
                return
