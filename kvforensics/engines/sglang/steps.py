"""Records one forward pass of the target model as a step."""

import functools
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.engines.sglang import backends, decode_cp, prefill_cp, runners, speculative
from kvforensics.engines.sglang.backends import KernelTables, UnreadableTable
from kvforensics.engines.sglang.frozen_kv import AssistantTables
from kvforensics.engines.sglang.layout import DevicePools
from kvforensics.engines.sglang.requests import NumberedBatch, token_ids
from kvforensics.engines.sglang.swa import SWATracker
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import BlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import device_buffers
from kvforensics.probe.device.kernel_args import PackRowsJob
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.step.recurrent_state import StateIndices

_MAX_REPEATS = 256  # of one `ScheduledBatch`, whose bound on the lengths allows for this many more tokens
_PREFILL_LANE = 1  # decode steps have the even lanes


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
        self._seq_lens_cpu = None if self.num_drafts else batch.seq_lens_cpu
        if self._seq_lens_cpu is None:
            slack = 2 * self.num_drafts + 1
            self._bounds = np.array([max(req.kv.kv_allocated_len or 0, req.seqlen + slack) for req in reqs])
        else:
            self._bounds = self._seq_lens_cpu.numpy()
        self.can_repeat = self.is_decode and self._seq_lens_cpu is not None and swa is None
        self._num_repeats = 0
        self._ops = device_buffers(table.device).ops

        def copy_rows(kv_indices: Tensor, mapping: Tensor | None) -> RaggedBlockTable:
            kv_indptr = torch.empty(len(reqs) + 1, dtype=torch.int64, device=table.device)
            rows = batch.req_pool_indices, batch.seq_lens, self.num_drafts
            self._ops.pack_rows(PackRowsJob(table, *rows, mapping, self._bounds, kv_indptr, kv_indices))
            return RaggedBlockTable(kv_indptr, kv_indices)

        if swa:
            buffer, swa_buffer = buffer.chunk(2)
            self.swa_rows = copy_rows(swa_buffer, swa.full_to_swa)
            self.swa_out_cache_loc = swa.translate(batch.out_cache_loc)
        self.rows = copy_rows(buffer, None)

    def repeat(self, runner: Any, batch: Any) -> bool:
        """Copy the rows again, for the same requests' next decode step. Returns False if that takes a new object."""
        if batch.forward_mode is not self.forward_mode or batch.seq_lens_cpu is None:
            return False
        if self._num_repeats == _MAX_REPEATS:
            return False
        if not self._num_repeats:
            self._bounds = batch.seq_lens_cpu.numpy() + _MAX_REPEATS
        self._num_repeats += 1
        self._seq_lens_cpu = batch.seq_lens_cpu
        self.metadata_before = backends.current_metadata(runner.attn_backend, self.forward_mode)
        table = runner.req_to_token_pool.req_to_token
        kv_indptr, entries, _ = self.rows
        job = PackRowsJob(table, batch.req_pool_indices, batch.seq_lens, 0, None, self._bounds, kv_indptr, entries)
        self._ops.pack_rows(job)
        return True

    def max_seq_lens(self) -> Array:
        lengths: Array = self._bounds if self._seq_lens_cpu is None else self._seq_lens_cpu.numpy()
        return lengths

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
            pool.shard.local(slot_mapping) if pool.shard else slot_mapping,
            rows,
            rows.kv_indptr,
            self.query_start_loc,
            seq_lens_cumulative=True,
            backend_tables=tables,
            window_left=window_left,
            skips_negative_slots=pool.shard is not None,
        )


@functools.lru_cache(maxsize=1024)
def _uniform_start_loc(num_reqs: int, tokens_per_req: int, device: torch.device) -> Tensor:
    return torch.arange(0, (num_reqs + 1) * tokens_per_req, tokens_per_req, device=device)


class _GraphStep(NamedTuple):
    """A step that a decode graph replayed. The next replay for the same requests gets the same memory."""

    running: NumberedBatch
    scheduled: ScheduledBatch
    captured: backends.BackendMetadata | None
    inputs: StepInputs


class ForwardRecorder:
    def __init__(self, probe: Probe, runner: Any, pools: DevicePools, table_buffer: Tensor) -> None:
        self._table_buffer = table_buffer
        self._last_replay: _GraphStep | None = None
        self.replays_graph = False  # the last decode step did
        self._probe = probe
        self._runner = runner
        self._pools = pools
        self._reported_gaps: set[str] = set()
        self._decode_lane = 0
        self._reads_in_place = not (pools.mamba or pools.pooled or pools.full.shard)  # no tensor is made for each step
        self.inputs: runners.ModelInputs | None = None  # set during a pass, by the hook on the runner that runs it
        self.assistant: AssistantTables | None = None
        self.uncommitted: speculative.VerifiedStates | None = None  # from a verify step until its states are committed

    def forget_batch(self) -> None:
        self._last_replay = None

    def note_microbatch(self, scheduler: Any, batch: Any) -> None:
        """With pipeline parallelism, several batches take turns. A request decodes in the same one throughout."""
        microbatch = next((index for index, other in enumerate(scheduler.mbs) if other is batch), 0)
        self._decode_lane = 2 * microbatch

    def schedule(self, batch: Any, running: NumberedBatch) -> ScheduledBatch:
        """Call before the pass."""
        last = self._last_replay
        if last and last.running is running and last.scheduled.repeat(self._runner, batch):
            return last.scheduled
        self._last_replay = None
        return ScheduledBatch(self._runner, batch, running.reqs, self._pools.swa, self._table_buffer)

    def _report_once(self, why: str) -> None:
        """`req_to_token` stands in for the kernel's table, so leaks are found but never ruled out."""
        if why not in self._reported_gaps:
            self._reported_gaps.add(why)
            self._probe.gap(why)

    def _kernel_tables(
        self, scheduled: ScheduledBatch, inputs: runners.ModelInputs, captured: backends.BackendMetadata | None
    ) -> KernelTables:
        if inputs.gap:
            raise UnreadableTable(inputs.gap)
        backend = self._runner.attn_backend
        if inputs.graph_runner is not None and not backends.reads_req_to_token(backend, inputs.forward_mode):
            if captured is None:
                raise UnreadableTable(GapReason.DECODE_GRAPH_UNREAD.message())
            return captured.tables()
        metadata = backends.BackendMetadata(backend, inputs.forward_mode)
        tables = metadata.tables()
        if metadata.is_stale(scheduled.metadata_before):
            raise UnreadableTable(GapReason.METADATA_STALE.message())
        return tables

    def _by_request_and_position(
        self, tables: KernelTables, batch: Any, scheduled: ScheduledBatch, inputs: runners.ModelInputs
    ) -> KernelTables:
        """Under context parallelism and local attention, a kernel's rows and columns stand for something else."""
        rank = self._pools.rank
        if rank.context_ranks > 1 and not scheduled.is_decode:
            extend_lens = batch.extend_seq_lens_cpu[: len(scheduled.query_start_loc) - 1]
            full = [prefill_cp.with_all_requests(table, extend_lens, rank) for table in tables.full]
            tables = tables._replace(full=full)
        if shard := self._pools.full.shard:
            prefix_lens, _ = scheduled.seq_lens_before_and_after()
            tables = decode_cp.widened_tables(tables, shard, self._runner.attn_backend, inputs, prefix_lens)
        if tables.local:
            prefix_lens, _ = scheduled.seq_lens_before_and_after()
            tables = tables._replace(swa=[tables.local.by_request(scheduled.query_start_loc, prefix_lens)])
        elif self._pools.swa and self._runner.model_config.is_local_attention_model:
            raise UnreadableTable(GapReason.LOCAL_TABLE_UNREAD.message())  # this backend keeps to no chunk or window
        return tables

    def record(
        self,
        batch: Any,
        scheduled: ScheduledBatch,
        running: NumberedBatch,
        warm_ups: Collection[int],
        allocated: Tensor | None,
    ) -> tuple[int, StepInputs]:
        """Call once the pass is enqueued. Returns the step's number and its inputs."""
        inputs = self.inputs or runners.from_forward_batch(batch)
        captured = backends.captured_metadata(inputs.graph_runner) if inputs.graph_runner is not None else None
        last = self._last_replay
        if last and captured and captured is last.captured and inputs.input_ids is last.inputs.input_ids:
            step_inputs = last.inputs._replace(positions=inputs.positions, allocated=allocated)
            return self._probe.step(step_inputs, self._decode_lane), step_inputs
        if scheduled.is_decode:
            self.replays_graph = inputs.graph_runner is not None

        try:
            tables = self._kernel_tables(scheduled, inputs, captured)
            tables = self._by_request_and_position(tables, batch, scheduled, inputs)
            if self.assistant and scheduled.num_drafts:
                tables = self.assistant.add_to(tables)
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
        if pooled := self._pools.pooled:
            attn_metadata = pooled.describe(attn_metadata, tables.metadata, inputs.forward_mode, batch.req_pool_indices)

        step_inputs = StepInputs(
            running.numbers,
            input_ids,
            positions,
            scheduled.query_start_loc,
            attn_metadata,
            max_seq_lens=scheduled.max_seq_lens,
            token_ids_of=functools.partial(token_ids, running.reqs),
            table_rows=running.req_pool_indices,
            discarded=running.ended,
            warm_ups=warm_ups,
            allocated=allocated,
            reusable=captured is not None and scheduled.can_repeat and self._reads_in_place and not warm_ups,
        )
        self._last_replay = _GraphStep(running, scheduled, captured, step_inputs) if step_inputs.reusable else None
        step = self._probe.step(step_inputs, self._decode_lane if scheduled.is_decode else _PREFILL_LANE)
        if mamba := self._pools.mamba:
            states = self._state_indices(batch, scheduled, tables, len(running.reqs))
            if scheduled.num_drafts:
                self.uncommitted = speculative.VerifiedStates(mamba, step, step_inputs, states)
            else:
                mamba.record(step, step_inputs, states)
        return step, step_inputs

    def record_idle(self) -> None:
        """With DP attention, a rank that has no request replays its graph on padding alone."""
        if self.inputs is None or self.inputs.graph_runner is None:
            return
        written = self.inputs.out_cache_loc
        if shard := self._pools.full.shard:
            written = shard.local(written).clamp_(min=0)
        self._probe.record_padding_writes(self._pools.full, written)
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
