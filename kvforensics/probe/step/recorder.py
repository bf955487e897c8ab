"""Recording one forward pass, without waiting for the device.

1. The kernels are launched, and their results are copied to the host.
2. When those arrive, usually a step later, they are passed on as they are. The collector turns them into events.

The forward pass leaves the CPU's caches cold, so each numpy or torch call here costs about 10 microseconds. A repeat
of the previous step makes none but its launches.
"""

import itertools
import struct
import time
from dataclasses import dataclass

import numpy as np

from kvforensics.events import wire
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.raw_step import Section, StepLayout, pack_log
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.allocator import Allocation
from kvforensics.probe.device.buffers import SHADOW_MIB_VARIABLE, DeviceBuffers, device_buffers
from kvforensics.probe.step.cached_tokens import CachedTokens, seq_lens
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.inputs import StepInputs, TokenIdsOf
from kvforensics.probe.step.plan import StepPlan
from kvforensics.probe.step.shadow_table import ShadowFull, ShadowMemory, ShadowTable
from kvforensics.probe.transport.source import EventSource

_PACKED_LOG_RECORDS = 1 << 18  # a longer log could crowd the ring, and so is worth the time that packing takes


class LaneShared:
    """What the `StepRecorder`s of one probe have in common."""

    def __init__(self, source: EventSource) -> None:
        self.shadow_memory: ShadowMemory | None = None  # claimed at the first step, on the engine's stream
        self.cached_tokens = CachedTokens(source)


@dataclass(slots=True)
class _Batch:
    """A step and its repeats."""

    plan: StepPlan
    layout: StepLayout
    requests: list[int]
    pools: list[KVPool]
    token_ids_of: TokenIdsOf | None
    growth: int  # the most positions that a request gains in one step
    headroom: int  # how many it may gain in all
    is_sent: bool = False  # the collector has the layout


class StepRecorder:
    """Records the steps of one lane (see `Probe.step`)."""

    def __init__(self, lane: int, source: EventSource, fingerprinter: Fingerprinter, shared: LaneShared) -> None:
        self._lane = lane
        self._source = source
        self._fingerprinter = fingerprinter
        self._shared = shared
        # As of the last step that was launched:
        self._serial = 0
        self._shadows: list[ShadowTable] = []
        self._requests: list[int] = []
        self._request_array: Array = np.empty(0, np.int64)
        self._losses_at_launch = -1
        self._last_forgotten: list[int] | None = None
        self._repeatable: _Batch | None = None
        self._attn_metadata: object = None  # of `_repeatable`
        self._grown = 0  # positions, since the shadow's regions were assigned
        # As of the last step whose results have arrived:
        self._previous: tuple[Section, bytes] | None = None  # the first pool's section, and the results record
        self._losses_at_arrival = source.losses

    def record(self, inputs: StepInputs) -> None:
        """Call on the engine's stream, once the forward pass is enqueued."""
        source = self._source
        fingerprinter = self._fingerprinter
        fingerprinter.start_step()
        self._last_forgotten = None
        if source.congested or not inputs.requests:
            return
        batch = self._repeat_of(inputs)
        is_repeat = batch is not None
        if batch is None:
            try:
                batch = self._prepare(inputs)
            except ShadowFull:
                source.skip(GapReason.TABLE_COPY_FULL.message(variable=SHADOW_MIB_VARIABLE))
                self._losses_at_launch = -1  # so that the next step resets the shadows
                return
        plan = batch.plan
        self._serial += 1
        launched = self._serial, fingerprinter.step, time.time()
        results, done = plan.launch(is_repeat)
        raw_kv = plan.copy_written_kv(source.d2h_queue) if fingerprinter.raw_kv.keeps_all else None
        if batch is not self._repeatable:
            plan.drop_engine_tensors()
        source.d2h_queue.submit_download(results.host, done, self._on_results, batch, results, raw_kv, *launched)
        fingerprinter.after_step(batch.requests, batch.pools)

    def forget(self, requests: list[int]) -> None:
        """These requests have run in another lane, so their next step here must be recorded whole."""
        if requests is self._last_forgotten:  # the other lane mostly runs the same batch again
            return
        self._last_forgotten = requests
        elsewhere = set(requests)
        if not elsewhere.isdisjoint(self._requests):
            self._requests = [0 if request in elsewhere else request for request in self._requests]

    def stop_repeating(self) -> None:
        self._repeatable = None
        self._attn_metadata = None

    # Before the launch

    def _repeat_of(self, inputs: StepInputs) -> _Batch | None:
        """The previous step's batch, if its launches can serve for this step too."""
        batch = self._repeatable
        if batch is None or inputs.attn_metadata is not self._attn_metadata or inputs.requests is not self._requests:
            return None
        if self._losses_at_launch != self._source.losses or self._grown + batch.growth > batch.headroom:
            return None
        if not batch.plan.prepare_repeat(inputs):
            return None
        self._grown += batch.growth
        return batch

    def _prepare(self, inputs: StepInputs) -> _Batch:
        self.stop_repeating()
        buffers = device_buffers(inputs.input_ids.device)
        is_reset = self._losses_at_launch != self._source.losses
        if is_reset:
            self._reset_shadows(buffers, inputs)
        shadow_memory = self._shadows[0].memory

        previous_rows = None
        if inputs.requests != self._requests:
            row_of = dict(zip(self._requests, itertools.count()))
            previous_rows = np.fromiter(map(row_of.pop, inputs.requests, itertools.repeat(-1)), np.int64)
            self._request_array = np.fromiter(inputs.requests, np.int64)
        self._requests = inputs.requests

        growth = 1 + max(0, inputs.input_ids.numel() - len(inputs.requests))
        grown = self._grown + growth
        self._grown = 0
        regions = [shadow.assign_regions(previous_rows, grown, inputs.max_seq_lens) for shadow in self._shadows]
        hashers = [self._fingerprinter.before_writes(metadata.pool) for metadata in inputs.attn_metadata]
        plan = StepPlan(buffers, inputs, shadow_memory, regions, hashers)
        layout = StepLayout(
            self._lane,
            is_reset,
            shadow_memory.size,
            self._request_array,
            previous_rows,
            list(inputs.table_rows),
            list(inputs.discarded),
            list(inputs.warm_ups),
            [pool_plan.pool.shape for pool_plan in plan.pools],
            [pool_plan.section for pool_plan in plan.pools],
            [list(pool_plan.moves) for pool_plan in plan.pools],
        )
        headroom = min(shadow.headroom for shadow in self._shadows)
        pools = [pool_plan.pool for pool_plan in plan.pools]
        batch = _Batch(plan, layout, inputs.requests, pools, inputs.token_ids_of, growth, headroom)
        if inputs.reusable:
            self._repeatable = batch
            self._attn_metadata = inputs.attn_metadata
        return batch

    def _reset_shadows(self, buffers: DeviceBuffers, inputs: StepInputs) -> None:
        """After a loss, the logs of earlier steps may never reach the collector. So this step logs every entry."""
        if self._shared.shadow_memory is None:
            self._shared.shadow_memory = ShadowMemory(buffers.claim_table_buffer(self._source.link))
        for shadow in self._shadows:
            shadow.clear()
        memory = self._shared.shadow_memory
        self._shadows = [ShadowTable(memory, metadata.tokens_per_entry) for metadata in inputs.attn_metadata]
        self._requests = []
        self._losses_at_launch = self._source.losses

    # When the results have arrived

    def _on_results(
        self,
        batch: _Batch,
        results: Allocation,
        raw_kv: list[list[Array]] | None,
        serial: int,
        step: int,
        launched_at: float,
    ) -> None:
        source = self._source
        plan = batch.plan
        words = results.words
        self._fingerprinter.arrived_step = step
        is_plain = batch.is_sent and self._losses_at_arrival == source.losses
        for pool_plan in plan.pools:
            if words[pool_plan.log_count_at] != pool_plan.num_logged or words[pool_plan.outgrown_at]:
                is_plain = False
        logs = b"" if is_plain else self._send_changes(batch, results.array, step)
        if logs is None:
            return

        record = wire.results_record(self._lane, serial, step, launched_at, words, logs)
        source.emit_record(record)
        self._previous = plan.pools[0].section, record
        for pool_plan in plan.pools:
            if pool_plan.hasher:
                self._fingerprinter.note_step_writes(pool_plan.pool, pool_plan.section, record)
        if raw_kv:
            self._send_raw_kv(plan, results.array, raw_kv, step)
        plan.spare_results.append(results)

    def _send_changes(self, batch: _Batch, results: Array, step: int) -> bytes | None:
        """Send what the collector needs before a step that is no plain repeat. Returns its logs; None if it is lost."""
        source = self._source
        logs = []
        for pool_plan in batch.plan.pools:
            count = int(results[pool_plan.log_count_at])
            if count > pool_plan.log_capacity or results[pool_plan.outgrown_at]:
                source.lose(GapReason.STEP_OVERRUN.message())
                return None
            logs.append(pool_plan.log.array[pool_plan.num_logged : count])
            pool_plan.num_logged = count

        is_repeat = batch.is_sent
        if not is_repeat:
            source.emit_record(wire.layout_record(batch.layout))
            batch.is_sent = True
        # The collector forgets all tokens at a loss, and at each step after it that it cannot read.
        if self._losses_at_arrival != source.losses or (source.losses and batch.layout.is_reset and not is_repeat):
            self._losses_at_arrival = source.losses
            self._shared.cached_tokens.forget_all()
            self._previous = None
        if batch.token_ids_of:
            previous_lens = self._previous_lens(len(batch.requests), None if is_repeat else batch.layout.previous_rows)
            section = batch.plan.pools[0].section
            self._shared.cached_tokens.send(step, batch.requests, batch.token_ids_of, section, results, previous_lens)
        if not any(map(len, logs)):
            return b""

        if is_repeat and batch is self._repeatable:
            self.stop_repeating()
        parts: list[bytes | memoryview] = []
        for pool_plan, log in zip(batch.plan.pools, logs, strict=True):
            # Before the step itself, so that the checker judges its reads by the bytes that the slots held.
            if pool_plan.hasher and len(log):
                self._fingerprinter.on_log(step, batch.requests, pool_plan, results, log)
            packed = pack_log(log) if len(log) > _PACKED_LOG_RECORDS else log
            parts += struct.pack("q", len(packed)), packed.data
        return b"".join(parts)

    def _previous_lens(self, num_reqs: int, previous_rows: Array | None) -> Array:
        """Each request's length after the lane's previous step, or 0 if it did not run in that."""
        if self._previous is None:
            return np.zeros(num_reqs, np.int64)
        lengths = seq_lens(*self._previous)
        return lengths if previous_rows is None else np.where(previous_rows >= 0, lengths[previous_rows], 0)

    def _send_raw_kv(self, plan: StepPlan, results: Array, raw_kv: list[list[Array]], step: int) -> None:
        for pool_plan, arrived in zip(plan.pools, raw_kv, strict=True):
            if pool_plan.hasher:
                slots = pool_plan.pool.slots_at(pool_plan.section.slot_mapping(results))
                digests = pool_plan.section.digests(results)
                self._fingerprinter.raw_kv.send_written(pool_plan.pool, step, slots, digests, arrived)
