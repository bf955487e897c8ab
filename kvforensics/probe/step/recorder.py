"""The device's part of recording a step: compare, fingerprint, and send the inputs on their way to the host.

All that goes either way lies in one sheet of words, with a section for each pool; `orders` has its layout.
"""

import functools
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.buffers import SHADOW_MIB, DeviceBuffers, device_buffers
from kvforensics.probe.device.ring_allocator import Lease
from kvforensics.probe.step import steady_decode
from kvforensics.probe.step.encoder import Step, StepEncoder
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.section import Section
from kvforensics.probe.step.shadow_table import Full, Shadow, Space
from kvforensics.probe.transport.source import EventSource

_FULL = f"a batch's block tables did not fit the probe's copy of them; raise {SHADOW_MIB}"
_OVERRUN = "a step's block tables were longer, or changed in more places, than there was room to report"

_spaces: "weakref.WeakKeyDictionary[Fingerprinter, Space]" = weakref.WeakKeyDictionary()  # a probe's lanes share one


class StepInputs(NamedTuple):
    """Request i computes `tokens[bounds[i] : bounds[i + 1]]`. Tokens after the last request's are padding."""

    requests: list[int]  # never changed once given
    tokens: Tensor
    positions: Tensor
    bounds: Tensor
    tables: list[AttentionMetadata]
    longest: Callable[[], Array]  # the host's bound on each request's length; asked for only now and then
    # The scheduler's tokens of the request in a row, for those that never reach a kernel: a prefix hit's. It gives none
    # if the adapter reports them itself.
    prompt: Callable[[int], Sequence[int]]
    table_rows: Sequence[int] = ()  # each request's row in the engine's block table, where it has one
    discarded: Collection[int] = ()  # requests that have ended, so that their output reaches nobody
    warm_ups: Collection[int] = ()  # the engine's own requests, whose reads are left out


class StepRecorder:
    def __init__(self, source: EventSource, witness: Fingerprinter, tokens_sent: dict[int, int]) -> None:
        self._source, self._witness, self._tokens_sent = source, witness, tokens_sent
        self._shadows: list[Shadow] = []
        self._requests: list[int] = []
        self._forgotten: list[int] | None = None  # another lane's last batch, which mostly runs again
        self._request_array: Array = np.empty(0, np.int64)
        self._previous: Step | None = None
        self._losses = self._losses_landed = source.losses
        self._in_step = True  # whether the host's shadows are the device's

    def record(self, batch: StepInputs) -> None:
        """Call on the engine's stream, once the forward pass is enqueued."""
        self._witness.start_step()
        self._forgotten = None
        if self._source.congested or not batch.requests:
            return
        memory = device_buffers(batch.tokens.device)
        if anew := self._losses != self._source.losses or not self._shadows:
            self._start_anew(memory, batch)
        rows = None
        if batch.requests is not self._requests and batch.requests != self._requests:
            places = dict(zip(self._requests, range(len(self._requests)), strict=True))
            rows = np.array([places.pop(request, -1) for request in batch.requests])
            self._requests, self._request_array = batch.requests, np.array(batch.requests, np.int64)
        step = Step(self._witness.step, time.time(), self._request_array, rows, batch.prompt, batch.table_rows)
        step.discarded, step.warm_ups = batch.discarded, batch.warm_ups
        try:
            sections = self._sections(batch, rows)
        except Full:
            self._source.skip(_FULL)
            self._losses = -1
            return
        self._launch(memory, sections, functools.partial(self._landed, step, anew, sections))
        for tables in batch.tables:
            self._witness.sweep(tables.pool)

    def _start_anew(self, memory: DeviceBuffers, batch: StepInputs) -> None:
        """After a loss, steps may never land. So this one reports every entry."""
        if self._witness not in _spaces:
            _spaces[self._witness] = Space(memory.table(self._source.link))
        for shadow in self._shadows:
            shadow.clear()
        self._shadows = [Shadow(_spaces[self._witness], tables.unit) for tables in batch.tables]
        self._losses, self._requests = self._source.losses, []

    def _sections(self, batch: StepInputs, rows: Array | None) -> list[Section]:
        sections, at, tokens = [], 0, batch.tokens.numel()
        for tables, shadow in zip(batch.tables, self._shadows, strict=True):
            plan = shadow.plan(
                rows, tokens - len(batch.requests) + 1 if tokens > len(batch.requests) else 1, batch.longest
            )
            inputs: tuple[Tensor | None, Tensor | None] = (None, None) if at else (batch.tokens, batch.positions)
            sections.append(Section(at, tables, *inputs, shadow, plan, self._witness))
            at = sections[-1].stop
        return sections

    def _launch(self, memory: DeviceBuffers, sections: list[Section], landed: Callable[..., None]) -> None:
        sheet, work = memory.sheets.lend(sections[-1].stop), memory.work
        logs: list[Lease] = []
        try:
            sheet.array.fill(0)
            jobs: list[kernel_args.DiffTablesJob] = []
            for section in sections:
                logs.append(memory.results.lend(section.log_room + 1))
                jobs.append(section.job(sheet, logs[-1]))
            work.copy(sheet.twin, sheet.host)
            for section, job in zip(sections, jobs, strict=True):
                work.compare(job)
                section.look_at_writes(sheet, self._source.d2h_queue)
            work.copy(sheet.host, sheet.twin)
        finally:
            done = memory.fence(sheet, *logs)
        self._source.d2h_queue.expect(sheet, done, functools.partial(landed, logs))

    def forget(self, requests: list[int]) -> None:
        """They have run a step that was recorded elsewhere, so this one's last is no longer theirs."""
        if requests is not self._forgotten and not (gone := set(requests)).isdisjoint(self._requests):
            self._requests = [0 if request in gone else request for request in self._requests]
        self._forgotten = requests

    def _landed(self, step: Step, anew: bool, sections: list[Section], logs: list[Lease], words: Array) -> None:
        previous, self._previous = self._previous, None
        following, self._in_step = self._in_step or anew, False
        pools = [section.landed(words, log.array) for section, log in zip(sections, logs, strict=True) if following]
        step.pools = [landed for landed in pools if landed]
        if len(step.pools) < len(sections):
            self._source.lose(_OVERRUN)
            return
        self._in_step = True
        if self._losses_landed != self._source.losses:
            self._losses_landed, previous = self._source.losses, None
            self._tokens_sent.clear()
        inputs = sections[0].inputs(words)
        if previous and steady_decode.is_steady(step, previous, *inputs[1:]):
            steady_decode.emit(self._source, self._witness, step, *inputs[:2])
        else:
            StepEncoder(self._source, step, previous, *inputs).emit(self._witness, self._tokens_sent)
        self._previous = step
