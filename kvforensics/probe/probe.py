"""The API that an engine's adapter calls. There is one `Probe` for each engine process and recording."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.model import ABANDONED, LAST_PIECE, Event, Kind
from kvforensics.events.runs import Array, count, expand, single, to_runs
from kvforensics.events.wire import Integers, arrays_record
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.snapshot import PendingSnapshot
from kvforensics.probe.step.copies import CopyRecorder
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.head_transfers import HeadTransferRecorder
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.step.recorder import LaneShared, StepRecorder
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder
from kvforensics.probe.transport.source import EventSource

if TYPE_CHECKING:
    from kvforensics.probe.step.guard_fingerprinter import GuardFingerprinter

_DRAIN_SECONDS = 5.0
_GROW = int(Kind.GROW)  # looking up an enum's member is slow


class Probe:
    def __init__(self, source: EventSource, stream: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """`stream` enters the stream on which the engine runs its forward pass."""
        self.source = source
        self.stream = stream
        self.engine_step = 0  # with several ranks, the adapter sets this to a step count that they all agree on
        # Set it before the first pool if the engine has a store outside it. It names this rank's layers and heads, in
        # digits: ranks with the same name may load each other's KV.
        self.store_shard: str | None = None
        self._load_ids = itertools.count(1)
        self._guard: GuardFingerprinter | None = None
        if source.settings.guard:
            from kvforensics.probe.step import guard_fingerprinter

            self._guard = guard_fingerprinter.GuardFingerprinter(source, stream)
        self._fingerprinter = self._guard or Fingerprinter(source, stream)
        self.copies = CopyRecorder(source, self._fingerprinter)
        self.head_transfers = HeadTransferRecorder(source, self._fingerprinter)
        self._pools: list[KVPool] = []
        self._last_request = 0
        self._lanes: dict[int, StepRecorder] = {}
        self._lane_shared = LaneShared(source)
        self._skipped_graph_capture = False
        self._snapshot: PendingSnapshot | None = None

    def _emit(self, kind: Kind, request: int = 0, pool: KVPool | None = None, **fields: Any) -> None:
        self.source.emit(Event(kind, request, pool.number if pool else 0, step=self._fingerprinter.step, **fields))

    # Pools

    def add_pool(self, pool: KVPool, warm: bool = False) -> KVPool:
        """`warm`: the pool may already hold KV that we did not see being written."""
        self._pools.append(pool)
        pool.number = len(self._pools)
        self._fingerprinter.add_pool(pool)
        info = {**pool.info(), "warm": warm or self.source.warm}
        if self.store_shard is not None and pool.kv is not None:
            info["store"] = f"{self.store_shard} {sum(each.kv is not None for each in self._pools)}"
        self.source.declare(Event(Kind.POOL, pool=pool.number, info=info))
        return pool

    def recurrent_state_recorder(self, pool: KVPool, holds_checkpoints: bool = False) -> RecurrentStateRecorder:
        recorder = RecurrentStateRecorder(self.source, self._fingerprinter, pool, holds_checkpoints)
        if self.source.warm:
            recorder.mark_overwritten(np.arange(pool.slots))
        return recorder

    def sleep(self, pool: KVPool) -> None:
        """The pool's memory is about to be unmapped. It is not read again until the engine has written to it."""
        all_slots = single(0, pool.slots)
        self._fingerprinter.sleep(pool)
        for recorder in self._lanes.values():
            recorder.stop_repeating()
        self._fingerprinter.forget(pool, all_slots)
        self._emit(Kind.OVERLAY, pool=pool, runs=all_slots)

    # Requests

    def add_request(
        self, name: str, prompt_length: int, context: str | None, parent: int = 0, number: int = 0, **labels: Any
    ) -> int:
        """Returns the number by which the other methods know the request. `parent` is the one it was forked from.

        `context` stands for all that its KV depends on besides its tokens, such as a LoRA adapter. While that is None,
        its KV is unverified. Of the `labels`, `contents` pairs positions with a digest of the image or embedding there,
        `placeholders` lists the [start, stop) of positions whose token ids mean nothing, as within an image,
        `opaque` says that its KV depends on input that we cannot read, and `after_gap` that its start went unrecorded.
        """
        self._last_request = number or self._last_request + 1
        if self._guard:
            self._guard.add_request(self._last_request)
        info = {"name": name, "context": context, **labels}
        self.source.declare(Event(Kind.REQUEST, self._last_request, stop=prompt_length, ref=parent, info=info))
        self.source.flush()  # so that if the engine is killed now, the request is known to have been in flight
        return self._last_request

    def add_tokens(self, request: int, tokens: Integers) -> None:
        """Record the request's tokens from position 0."""
        step = self._fingerprinter.step
        self.source.emit_record(arrays_record(Kind.TOKENS, request, 0, 0, step, time.time(), 1, (), tokens))

    def set_context(self, request: int, context: str | None, tokens: Integers) -> None:
        """The request starts, or starts again, with this context and these tokens."""
        self._emit(Kind.TOKENS, request, numbers=np.array(tokens, np.int64), info={"context": context})

    def accept_draft_tokens(self, request: int, step: int, at: int, tokens: Array, slots: dict[KVPool, Array]) -> None:
        """These drafts of `step` become the tokens from position `at`. Call from a callback of `d2h_queue`."""
        self.source.emit(Event(Kind.TOKENS, request, at=at, step=step, numbers=tokens.astype(np.int64)))
        for pool, written in slots.items():
            self.source.emit(Event(Kind.WRITE, request, pool.number, at, step=step, runs=to_runs(written)))
            self._fingerprinter.emit_again(pool, step, written)

    def reject(self, request: int) -> None:
        """The engine has refused the request."""
        self._emit(Kind.REJECT, request)

    def end_request(self, request: int, status: str) -> None:
        self.source.d2h_queue.enqueue(None, self._lane_shared.cached_tokens.forget, request)
        if self._guard:
            self.source.d2h_queue.enqueue(None, self._guard.forget_request, request)
        self.source.end(Event(Kind.END, request, step=self._fingerprinter.step, info={"status": status}))
        self.source.flush()

    # Pages

    def record_pages(self, kind: Kind, pool: KVPool, request: int, pages: Integers) -> None:
        """Record an ALLOC, SHARE, RELEASE, FREE, SCRUB (zeroing) or OVERLAY (use by another pool)."""
        if not len(pages):
            return
        if kind == Kind.RELEASE:
            pages = np.asarray(pages, np.int64)
            self._fingerprinter.on_release(pool, pages)
        elif kind in (Kind.SCRUB, Kind.OVERLAY):
            self._fingerprinter.forget(pool, pool.page_runs(pages))
        step = self._fingerprinter.step
        self.source.emit_record(arrays_record(kind, request, pool.number, 0, step, time.time(), pool.page, pages, ()))
        if self._guard:
            self._guard.on_claim(kind, pool, request, np.array(pages, np.int64))

    def append_pages(self, pool: KVPool, requests: Integers, pages: Integers) -> None:
        """Record the allocation of one page to each of the requests, as before a decode step."""
        if len(pages):
            step = self._fingerprinter.step
            record = arrays_record(_GROW, 0, pool.number, 0, step, time.time(), pool.page, pages, requests)
            self.source.emit_record(record)

    def copy_pages(
        self, request: int, src_pool: KVPool, src_pages: list[int], dst_pool: KVPool, dst_pages: list[int], **info: Any
    ) -> None:
        if dst_pages:
            src = src_pool.page_runs(src_pages)
            dst = dst_pool.page_runs(dst_pages)
            self._emit(Kind.COPY, request, dst_pool, ref=src_pool.number, runs=dst, numbers=src.ravel(), info=info)
            self._fingerprinter.on_copy(src_pool, src, dst_pool, dst)
            if self._guard:
                self._guard.expect_reads(request, dst_pool, expand(dst))

    def reassign_pages(self, old_pool: KVPool, old_pages: list[int], new_pool: KVPool, new_pages: list[int]) -> None:
        """Memory passes from one pool to another, with the KV that it holds. Slots are paired in proportion."""
        old_slots = expand(old_pool.page_runs(old_pages))
        new_runs = new_pool.page_runs(new_pages)
        num_new = count(new_runs)
        paired = old_slots[np.arange(num_new) * len(old_slots) // num_new]
        self._fingerprinter.forget(new_pool, new_runs)
        self._emit(Kind.OVERLAY, pool=new_pool, ref=old_pool.number, runs=new_runs, numbers=to_runs(paired).ravel())
        self.record_pages(Kind.OVERLAY, old_pool, 0, old_pages)

    # KV transfers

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
        """The slots go to the receiver's reserved slots, from index `at`. `reserved` counts those; 0 if unknown."""
        info = {"transfer": transfer, **info}
        self._emit(Kind.SEND, request, pool, runs=runs, at=at, stop=reserved, ref=LAST_PIECE if last else 0, info=info)
        self.source.flush()

    def reserve_receive_slots(self, request: int, transfer: str, pool: KVPool, runs: Array, **info: Any) -> None:
        """A transfer may write these slots from now on, so they are not fingerprinted until they are released."""
        self._fingerprinter.open_transfer(pool, expand(runs))
        if self._guard:
            self._guard.on_reserve(request, transfer, pool, runs)
        self._emit(Kind.TRANSFER_START, request, pool, runs=runs, info={"transfer": transfer, **info})

    def release_receive_slots(self, pool: KVPool, runs: Array) -> None:
        """Call once the transfer has been received, or after `abandon_transfer`."""
        if self._guard:
            self._guard.on_unreserve(pool, runs)
        self.source.d2h_queue.submit((), lambda: self._fingerprinter.close_transfer(pool, expand(runs)))

    def receive(self, request: int, pool: KVPool, slots: Tensor, positions: range, **info: Any) -> None:
        """`info` has the `transfer`, and whatever else docs/format.md lists for a RECEIVE."""
        step = self._fingerprinter.step
        event = Event(Kind.RECEIVE, request, pool.number, positions.start, positions.stop, step, info=info)
        self._fingerprinter.emit_receive(pool, slots, event)

    def start_load(self, request: int, pool: KVPool, runs: Array) -> str:
        """A store outside the engine may write these slots until they are released. Returns the load's name."""
        name = f"load {next(self._load_ids)}"
        self.reserve_receive_slots(request, name, pool, runs, external=True)
        return name

    def expect_load(self, pool: KVPool, slots: Array) -> None:
        """Like `start_load`, where no request and no end is known. Call from a callback of `d2h_queue`."""
        self._fingerprinter.forget_now(pool, slots)

    def load(self, request: int, pool: KVPool, slots: Tensor, positions: range, name: str | None = None) -> None:
        """A store outside the engine has filled these slots. Their fingerprints will say whose KV it was.

        They may include a prefix hit. Record the request's tokens first.
        """
        self.receive(request, pool, slots, positions, transfer=name or f"load {next(self._load_ids)}", external=True)

    def complete_transfer(self, transfer: str, pool: KVPool, runs: Array, fingerprint: bool = True) -> None:
        """A copy that was recorded when it began has finished."""
        self._emit(Kind.TRANSFER_END, info={"transfer": transfer})
        self.release_receive_slots(pool, runs)
        if fingerprint:
            self.source.d2h_queue.submit((), lambda: self._fingerprinter.check(pool, expand(runs)))

    def abandon_transfer(self, transfer: str) -> None:
        """Its sender may still write the slots."""
        if self._guard:
            self._guard.on_abandon(transfer)
        self._emit(Kind.TRANSFER_END, ref=ABANDONED, info={"transfer": transfer})

    # Hazards and gaps

    def hazard(self, kind: str, request: int = 0) -> None:
        """Record something that could lead to a leak, but is not one itself."""
        self._emit(Kind.HAZARD, request, info={"kind": kind})

    def gap(self, why: str) -> None:
        """Record that something will go unobserved for as long as the engine runs."""
        self._emit(Kind.GAP, info=gap_info(why, lasting=True))

    # Steps

    def step(self, inputs: StepInputs, lane: int = 0) -> int:
        """Record a forward pass, once it is enqueued, and return the step's number.

        A step is recorded as its difference from the last one in the same `lane`. So batches that take turns, such as
        prefill and decode batches or pipeline microbatches, should each have their own.
        """
        # While a CUDA graph is being captured, even querying an event would invalidate it.
        if inputs.input_ids.is_cuda and torch.cuda.is_current_stream_capturing():
            self._skipped_graph_capture = True
            return self._fingerprinter.step
        if self._skipped_graph_capture:
            self._skipped_graph_capture = False
            self.source.skip(GapReason.STEP_IN_GRAPH_CAPTURE.message())
        if self._snapshot and self._snapshot.try_take(self.engine_step or self._fingerprinter.step + 1, inputs):
            self._snapshot = None
        if lane not in self._lanes:
            self._lanes[lane] = StepRecorder(lane, self.source, self._fingerprinter, self._lane_shared)
        for other_lane, recorder in self._lanes.items():
            if other_lane != lane:
                recorder.forget(inputs.requests)
        self._lanes[lane].record(inputs)
        self.source.flush()
        return self._fingerprinter.step

    def record_padding_writes(self, pool: KVPool, slot_mapping: Tensor) -> None:
        """Record the writes of a forward pass that ran on padding alone, for no request."""

        def on_host(indices: Array) -> None:
            slots = np.setdiff1d(pool.slots_at(indices), [pool.trash])
            if len(slots):
                self._fingerprinter.forget_now(pool, slots)
                self._emit(Kind.WRITE, pool=pool, runs=to_runs(slots))

        self.source.d2h_queue.submit([slot_mapping], on_host)

    def poll(self) -> None:
        """Send the steps whose results have arrived, and obey the collector. Call between steps, and while idle."""
        link = self.source.link
        if self.source.settings.tensors == "findings":  # the collector asks for a finding's KV, before it is reused
            link.listen()
        while link.commands:
            command = link.commands.pop(0)
            if "snapshot" in command:
                self._snapshot = PendingSnapshot(command, self.source, self._fingerprinter)
            else:
                slots = expand(np.array(command["runs"], np.int64))
                self._fingerprinter.raw_kv.fetch(self._pools[command["pool"] - 1], self._fingerprinter.step, slots)
        self.source.flush()

    def drain(self, cancelled: threading.Event | None = None) -> None:
        """Once the engine has stopped serving, wait briefly for its last steps, and for requests for their raw KV."""
        cancelled = cancelled or threading.Event()
        deadline = time.monotonic() + _DRAIN_SECONDS
        link = self.source.link
        while link.open and time.monotonic() < deadline:
            collector_may_ask = self.source.settings.tensors == "findings" and link.ring.backlog
            self.poll()
            if not collector_may_ask and not self.source.d2h_queue.waiting:
                return
            if cancelled.wait(0.005):
                return
