"""From one forward pass of the target model to a step."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.sglang import drafts, graphs
from kvforensics.engines.sglang.backends import Given, Prepared, Unread, leftovers
from kvforensics.engines.sglang.listings import Listing, overlaid
from kvforensics.engines.sglang.requests import tokens_of
from kvforensics.engines.sglang.window import Window
from kvforensics.probe.pool import Pool
from kvforensics.probe.probe import Probe
from kvforensics.probe.recurrence import Recurrence, States
from kvforensics.probe.steps import Batch
from kvforensics.probe.tables import Tables


class Scheduled:
    """The scheduler's view of a step. It is copied before the pass, in the middle of which the scheduler may go on."""

    def __init__(self, runner: Any, batch: Any, requests: list[Any], window: Window | None) -> None:
        self.requests, self.mode = requests, batch.forward_mode
        self.leftovers = leftovers(runner.attn_backend, self.mode)
        self.drafts = batch.spec_info.draft_token_num if self.mode.is_target_verify() else 0
        self.stops = batch.seq_lens.long() + self.drafts
        if self.drafts or self.mode.is_decode():
            self.counts = torch.full_like(self.stops, self.drafts or 1)
        else:
            self.counts = batch.extend_seq_lens.to(torch.int64, copy=True)
        self.starts = self.stops - self.counts
        longest = max(each.kv.kv_allocated_len or each.seqlen + 2 * self.drafts + 1 for each in requests)
        if batch.seq_lens_cpu is not None:
            longest = max(longest, int(batch.seq_lens_cpu.max()) + self.drafts)
        self.rows = runner.req_to_token_pool.req_to_token[:, :longest].index_select(0, batch.req_pool_indices).long()
        if window:
            self.window_rows, self.window_writes = window.slots(self.rows), window.slots(batch.out_cache_loc)

    def tables(self, pool: Pool, writes: Tensor, rows: Tensor, firsts: Tensor, listings: list[Listing]) -> Tables:
        entries, firsts, stops = overlaid(rows, firsts, self.starts, self.stops, listings)
        starts = torch.arange(len(rows), device=rows.device) * rows.shape[1] + firsts
        return Tables(pool, writes.to(torch.int64, copy=True), entries.flatten(), starts, firsts, stops)


class Steps:
    def __init__(self, probe: Probe, runner: Any, pool: Pool, window: Window | None, state: Recurrence | None) -> None:
        self._probe, self._runner, self._pool, self._window, self._state = probe, runner, pool, window, state
        self.graph: Any = None  # the runner that has replayed this pass, if one has
        self._gaps: set[str] = set()

    def _unread(self, why: str) -> None:
        """The scheduler's table stands in, so leaks are found but never ruled out."""
        if why not in self._gaps:
            self._gaps.add(why)
            self._probe.gap(why)

    def _given(self, scheduled: Scheduled) -> Given:
        try:
            prepared = Prepared(self._runner.attn_backend, scheduled.mode)
            if self.graph is not None and not prepared.direct:
                return graphs.replayed(self.graph).given()
            given = prepared.given()
            if prepared.is_among(scheduled.leftovers):
                raise Unread("a step kept its block table where it is not read, as a full prefill graph does")
            return given
        except Unread as unread:
            self._unread(str(unread))
            return Given([], [])

    def record(
        self, batch: Any, scheduled: Scheduled, numbers: list[int], ended: Collection[int], warm_ups: Collection[int]
    ) -> tuple[int, Batch]:
        """Call once the pass is enqueued. Returns the step's number, and what it was given."""
        given, requests = self._given(scheduled), scheduled.requests
        inputs, size = batch, len(batch.out_cache_loc)
        if self.graph is not None:  # it reads buffers of its own, with rows of padding
            inputs, size = self.graph.buffers, self.graph.bs * (scheduled.drafts or 1)
        tokens, positions = inputs.input_ids[:size], inputs.positions[:size]
        if scheduled.drafts:
            tokens, positions = drafts.in_line(tokens, positions, scheduled.starts, scheduled.drafts)

        everything = torch.zeros_like(scheduled.starts)
        tables = [scheduled.tables(self._pool, inputs.out_cache_loc[:size], scheduled.rows, everything, given.full)]
        if window := self._window:
            if given.window is None:
                self._unread("this attention backend's table for the sliding window is not read")
            writes = scheduled.window_writes if given.window_writes is None else given.window_writes[:size]
            firsts = (scheduled.starts - window.size).clamp_(min=0)
            tables.append(scheduled.tables(window.pool, writes, scheduled.window_rows, firsts, given.window or []))

        bounds = torch.cat([everything[:1], scheduled.counts.cumsum(0)])
        rows = [request.kv.req_pool_idx or 0 for request in requests]
        step = Batch(
            numbers, tokens, positions, bounds, tables, lambda row: tokens_of(requests[row]), rows, ended, warm_ups
        )
        number = self._probe.step(step, lane=not (scheduled.drafts or scheduled.mode.is_decode()))
        if self._state:
            self._state.record(number, step, self._states(batch, scheduled, given))
        return number, step

    def _states(self, batch: Any, scheduled: Scheduled, given: Given) -> States:
        count, starts, stops = len(scheduled.requests), scheduled.starts, scheduled.stops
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
        return States(slots, slots, starts, stops, checkpoints, checkpoint_stops, count * given.needs_clearing)
