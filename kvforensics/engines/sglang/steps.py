"""Records one forward pass of the target model as a step."""

import functools
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.engines.sglang import backends, runners, speculative
from kvforensics.engines.sglang.backends import KernelTables, UnreadableTable
from kvforensics.engines.sglang.layout import DevicePools
from kvforensics.engines.sglang.requests import NumberedBatch, token_ids
from kvforensics.engines.sglang.swa import SWATracker
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import BlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.device.kernel_args import PackRowsJob
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.recorder import StepInputs
from kvforensics.probe.step.recurrent_state import StateIndices


class ForwardStream:
    """The stream that passes run on. The probe must read their KV on it too."""

    def __init__(self, device: torch.device) -> None:
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream = None

    def note_current(self) -> None:
        """Call within a pass. Without overlap, older releases use the scheduler's stream and not `forward_stream`."""
        if self._stream is None and self._module:
            self._stream = self._module.current_stream()

    def context(self) -> AbstractContextManager[Any]:
        return self._module.stream(self._stream) if self._module else nullcontext()


class ScheduledBatch:
    """The batch's rows of `req_to_token`, copied before the pass: with overlap, the scheduler goes on during it."""

    def __init__(self, runner: Any, batch: Any, reqs: list[Any], swa: SWATracker | None, buffer: Tensor) -> None:
        mode = batch.forward_mode
        self.forward_mode = mode
        self.metadata_before = backends.current_metadata(runner.attn_backend, mode)
        self.num_drafts = batch.spec_info.draft_token_num if mode.is_target_verify() else 0
        self.is_decode = bool(self.num_drafts or mode.is_decode())
        table = runner.req_to_token_pool.req_to_token
        if self.is_decode:
            self.query_start_loc = _uniform_start_loc(len(reqs), self.num_drafts or 1, table.device)
        else:
            self.query_start_loc = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
        if batch.seq_lens_cpu is None or self.num_drafts:
            slack = 2 * self.num_drafts + 1
            self.max_seq_lens = np.array([max(req.kv.kv_allocated_len or 0, req.seqlen + slack) for req in reqs])
        else:
            self.max_seq_lens = batch.seq_lens_cpu.numpy()
        ops = device_buffers(table.device).ops

        def copy_rows(kv_indices: Tensor, mapping: Tensor | None) -> RaggedBlockTable:
            kv_indptr = torch.empty(len(reqs) + 1, dtype=torch.int64, device=table.device)
            rows = batch.req_pool_indices, batch.seq_lens, self.num_drafts
            ops.pack_rows(PackRowsJob(table, *rows, mapping, self.max_seq_lens, kv_indptr, kv_indices))
            return RaggedBlockTable(kv_indptr, kv_indices)

        if swa:
            buffer, swa_buffer = buffer.chunk(2)
            self.swa_rows = copy_rows(swa_buffer, swa.full_to_swa)
            self.swa_out_cache_loc = swa.translate(batch.out_cache_loc)
        self.rows = copy_rows(buffer, None)

    def seq_lens_before_and_after(self) -> tuple[Tensor, Tensor]:
        after = self.rows.kv_indptr.diff()
        return after - self.query_start_loc.diff(), after

    def attention_metadata(
        self, pool: KVPool, out_cache_loc: Tensor, rows: RaggedBlockTable, tables: list[BlockTable], window_left: int
    ) -> AttentionMetadata:
        # Accepted draft tokens are recorded later, when the engine may have reused its buffer.
        slot_mapping = out_cache_loc.clone() if self.num_drafts else out_cache_loc
        return AttentionMetadata(
            pool,
            slot_mapping,
            rows,
            rows.kv_indptr,
            self.query_start_loc,
            seq_lens_cumulative=True,
            backend_tables=tables,
            window_left=window_left,
        )


@functools.lru_cache(maxsize=1024)
def _uniform_start_loc(num_reqs: int, tokens_per_req: int, device: torch.device) -> Tensor:
    return torch.arange(0, (num_reqs + 1) * tokens_per_req, tokens_per_req, device=device)


class ForwardRecorder:
    def __init__(self, probe: Probe, runner: Any, pools: DevicePools) -> None:
        self._probe = probe
        self._runner = runner
        self._pools = pools
        self._reported_gaps: set[str] = set()
        self.inputs: runners.ModelInputs | None = None  # set during a pass, by the hook on the runner that runs it

    def _report_once(self, why: str) -> None:
        """`req_to_token` stands in for the kernel's table, so leaks are found but never ruled out."""
        if why not in self._reported_gaps:
            self._reported_gaps.add(why)
            self._probe.gap(why)

    def _kernel_tables(self, scheduled: ScheduledBatch, inputs: runners.ModelInputs) -> KernelTables:
        if inputs.gap:
            raise UnreadableTable(inputs.gap)
        backend = self._runner.attn_backend
        if inputs.graph_runner is not None and not backends.reads_req_to_token(backend, inputs.forward_mode):
            return backends.replayed_metadata(inputs.graph_runner).tables()
        metadata = backends.BackendMetadata(backend, inputs.forward_mode)
        tables = metadata.tables()
        if metadata.is_stale(scheduled.metadata_before):
            raise UnreadableTable(GapReason.METADATA_STALE.message())
        return tables

    def record(
        self, batch: Any, scheduled: ScheduledBatch, running: NumberedBatch, warm_ups: Collection[int]
    ) -> tuple[int, StepInputs]:
        """Call once the pass is enqueued. Returns the step's number and its inputs."""
        inputs = self.inputs or runners.from_forward_batch(batch)
        try:
            tables = self._kernel_tables(scheduled, inputs)
        except UnreadableTable as unreadable:
            self._report_once(unreadable.args[0])
            tables = KernelTables([], [])
        input_ids = inputs.input_ids
        positions = inputs.positions
        if scheduled.num_drafts:
            seq_lens, _ = scheduled.seq_lens_before_and_after()
            input_ids, positions = speculative.flatten_trees(input_ids, positions, seq_lens, scheduled.num_drafts)

        out_cache_loc = inputs.out_cache_loc
        attn_metadata = [scheduled.attention_metadata(self._pools.full, out_cache_loc, scheduled.rows, tables.full, -1)]
        if swa := self._pools.swa:
            if tables.swa is None:
                self._report_once(GapReason.WINDOW_TABLE_UNREAD.message())
            swa_loc = scheduled.swa_out_cache_loc
            if tables.swa_out_cache_loc is not None:
                swa_loc = tables.swa_out_cache_loc[: len(out_cache_loc)]
            attn_metadata.append(
                scheduled.attention_metadata(swa.pool, swa_loc, scheduled.swa_rows, tables.swa or [], swa.window_size)
            )

        step_inputs = StepInputs(
            running.numbers,
            input_ids,
            positions,
            scheduled.query_start_loc,
            attn_metadata,
            max_seq_lens=lambda: scheduled.max_seq_lens,
            token_ids_of=lambda row, start, stop: token_ids(running.reqs[row])[start:stop],
            table_rows=running.req_pool_indices,
            discarded=running.ended,
            warm_ups=warm_ups,
        )
        step = self._probe.step(step_inputs, lane=0 if scheduled.is_decode else 1)
        if mamba := self._pools.mamba:
            mamba.record(step, step_inputs, self._state_indices(batch, scheduled, tables, len(running.reqs)))
        return step, step_inputs

    def record_idle(self) -> None:
        """With DP attention, a rank that has no request replays its graph on padding alone."""
        if self.inputs is None or self.inputs.graph_runner is None:
            return
        self._probe.record_padding_writes(self._pools.full, self.inputs.out_cache_loc)
        if swa := self._pools.swa:
            self._probe.record_padding_writes(swa.pool, swa.translate(self.inputs.out_cache_loc))

    def _state_indices(self, batch: Any, scheduled: ScheduledBatch, tables: KernelTables, size: int) -> StateIndices:
        starts, stops = scheduled.seq_lens_before_and_after()
        slots = tables.mamba_cache_indices
        if slots is None:
            slots = self._runner.req_to_token_pool.get_mamba_indices(batch.req_pool_indices)
        checkpoint_slots = torch.zeros_like(stops)
        checkpoint_stops = stops
        if batch.mamba_track_mask is not None:
            checkpoint_slots = batch.mamba_track_indices[:size].long() * batch.mamba_track_mask[:size]
            if not scheduled.forward_mode.is_decode():
                # The kernel has states only at the ends of its chunks, and saves the last one up to this length.
                chunk = self._runner.attn_backend.linear_attn_backend.mamba_chunk_size
                checkpoint_stops = starts + (batch.mamba_track_seqlens[:size] - starts) // chunk * chunk
        slots = slots[:size].to(torch.int64, copy=True)
        unchecked_rows = size if tables.needs_clearing else 0
        return StateIndices(slots, slots, starts, stops, checkpoint_slots, checkpoint_stops, unchecked_rows)
