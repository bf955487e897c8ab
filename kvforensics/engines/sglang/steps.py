"""From one forward pass of the target model to a step."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.engines.sglang import drafts, graphs, runners
from kvforensics.engines.sglang.backends import Given, Prepared, Unread, is_direct, leftovers
from kvforensics.engines.sglang.requests import Roster, tokens_of
from kvforensics.engines.sglang.window import Window
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import BlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.device.kernel_args import PackRowsJob
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.recorder import StepInputs
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder, StateIndices


class Scheduled:
    """The scheduler's view of a step. It is copied before the pass, in the middle of which the scheduler may go on."""

    def __init__(self, runner: Any, batch: Any, requests: list[Any], window: Window | None, room: Tensor) -> None:
        self.requests, self.mode = requests, batch.forward_mode
        self.leftovers = leftovers(runner.attn_backend, self.mode)
        self.drafts = batch.spec_info.draft_token_num if self.mode.is_target_verify() else 0
        self.decoding = bool(self.drafts or self.mode.is_decode())
        table = runner.req_to_token_pool.req_to_token
        if self.decoding:
            self.bounds = _evenly(len(requests), self.drafts or 1, table.device)
        else:
            self.bounds = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
        if batch.seq_lens_cpu is None or self.drafts:
            lengths = [max(each.kv.kv_allocated_len or 0, each.seqlen + 2 * self.drafts + 1) for each in requests]
            self.longest = np.array(lengths)
        else:
            self.longest = batch.seq_lens_cpu.numpy()
        memory = device_buffers(table.device)

        def stage(entries: Tensor, mapping: Tensor | None) -> RaggedBlockTable:
            bounds = torch.empty(len(requests) + 1, dtype=torch.int64, device=table.device)
            rows = batch.req_pool_indices, batch.seq_lens, self.drafts
            memory.work.stage(PackRowsJob(table, *rows, mapping, self.longest, bounds, entries))
            return RaggedBlockTable(bounds, entries)

        if window:
            room, other = room.chunk(2)
            self.window_rows, self.window_writes = stage(other, window.mapping), window.slots(batch.out_cache_loc)
        self.rows = stage(room, None)

    def spans(self) -> tuple[Tensor, Tensor]:
        """Each request's length before the step, and after it."""
        stops = self.rows.bounds.diff()
        return stops - self.bounds.diff(), stops

    def tables(
        self, pool: KVPool, writes: Tensor, rows: RaggedBlockTable, listings: list[BlockTable], window_left: int = -1
    ) -> AttentionMetadata:
        # What is accepted of a tree is recorded later, when the engine may have used its buffer again.
        writes = writes.clone() if self.drafts else writes
        return AttentionMetadata(pool, writes, rows, rows.bounds, self.bounds, True, listings, window_left)


@functools.lru_cache(maxsize=1024)
def _evenly(requests: int, tokens: int, device: torch.device) -> Tensor:
    return torch.arange(0, (requests + 1) * tokens, tokens, device=device)


class Steps:
    def __init__(
        self, probe: Probe, runner: Any, pool: KVPool, window: Window | None, state: RecurrentStateRecorder | None
    ) -> None:
        self._probe, self._runner, self._pool, self._window, self._state = probe, runner, pool, window, state
        self.inputs: runners.Inputs | None = None  # set during a pass, by the runner that it goes through
        self._gaps: set[str] = set()

    def _unread(self, why: str) -> None:
        """The scheduler's table stands in, so leaks are found but never ruled out."""
        if why not in self._gaps:
            self._gaps.add(why)
            self._probe.gap(why)

    def _given(self, scheduled: Scheduled, inputs: runners.Inputs) -> Given:
        try:
            if inputs.unread:
                raise Unread(inputs.unread)
            if inputs.graph is not None and not is_direct(self._runner.attn_backend, inputs.mode):
                return graphs.replayed(inputs.graph).given()
            prepared = Prepared(self._runner.attn_backend, inputs.mode)
            given = prepared.given()
            if prepared.is_among(scheduled.leftovers):
                raise Unread("a step kept its block table where it is not read, as a full prefill graph does")
            return given
        except Unread as unread:
            self._unread(str(unread))
            return Given([], [])

    def record(
        self, batch: Any, scheduled: Scheduled, roster: Roster, warm_ups: Collection[int]
    ) -> tuple[int, StepInputs]:
        """Call once the pass is enqueued. Returns the step's number, and what it was given."""
        inputs = self.inputs or runners.unknown(batch)
        given = self._given(scheduled, inputs)
        requests = scheduled.requests
        tokens = inputs.tokens
        positions = inputs.positions
        if scheduled.drafts:
            tokens, positions = drafts.in_line(tokens, positions, scheduled.spans()[0], scheduled.drafts)

        tables = [scheduled.tables(self._pool, inputs.writes, scheduled.rows, given.full)]
        if window := self._window:
            if given.window is None:
                self._unread("this attention backend's table for the sliding window is not read")
            writes = (
                scheduled.window_writes if given.window_writes is None else given.window_writes[: len(inputs.writes)]
            )
            tables.append(scheduled.tables(window.pool, writes, scheduled.window_rows, given.window or [], window.size))

        asked = lambda: scheduled.longest, lambda row: tokens_of(requests[row])
        step = StepInputs(
            roster.numbers,
            tokens,
            positions,
            scheduled.bounds,
            tables,
            *asked,
            roster.table_rows,
            roster.ended,
            warm_ups,
        )
        number = self._probe.step(step, lane=not scheduled.decoding)
        if self._state:
            self._state.record(number, step, self._states(batch, scheduled, given))
        return number, step

    def record_idle(self) -> None:
        """With data-parallel attention, a rank that has no request replays its graph on padding alone."""
        if self.inputs is None or self.inputs.graph is None:
            return
        self._probe.pad(self._pool, self.inputs.writes)
        if self._window:
            self._probe.pad(self._window.pool, self._window.slots(self.inputs.writes))

    def _states(self, batch: Any, scheduled: Scheduled, given: Given) -> StateIndices:
        count, (starts, stops) = len(scheduled.requests), scheduled.spans()
        slots = given.states
        if slots is None:
            slots = self._runner.req_to_token_pool.get_mamba_indices(batch.req_pool_indices)
        checkpoints, checkpoint_stops = torch.zeros_like(stops), stops
        if batch.mamba_track_mask is not None:
            checkpoints = batch.mamba_track_indices[:count].long() * batch.mamba_track_mask[:count]
            if not scheduled.mode.is_decode():
                # The kernel has states only at the ends of its chunks, and saves the last one up to this length.
                chunk = self._runner.attn_backend.linear_attn_backend.mamba_chunk_size
                checkpoint_stops = starts + (batch.mamba_track_seqlens[:count] - starts) // chunk * chunk
        slots = slots[:count].to(torch.int64, copy=True)
        return StateIndices(slots, slots, starts, stops, checkpoints, checkpoint_stops, count * given.needs_clearing)
