"""Recording one forward pass, without waiting for the device.

1. The host writes the kernels' arguments into a step buffer, with one section for each pool, and uploads it.
2. For each pool, one kernel compares the block tables with the shadow table, and one fingerprints the new KV.
3. The buffer is copied back. When it arrives, usually a step later, it is turned into events.
"""

import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.device.buffers import SHADOW_MIB_VARIABLE, DeviceBuffers, device_buffers
from kvforensics.probe.device.ring_allocator import Allocation
from kvforensics.probe.step import steady_decode
from kvforensics.probe.step.encoder import StepEncoder
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.host_step import HostStep
from kvforensics.probe.step.section import PoolSection
from kvforensics.probe.step.shadow_table import ShadowFull, ShadowMemory, ShadowTable
from kvforensics.probe.transport.source import EventSource


class StepInputs(NamedTuple):
    """Request i computes `input_ids[query_start_loc[i] : query_start_loc[i + 1]]`. Any further tokens are padding."""

    requests: list[int]  # numbers from `Probe.add_request`; the list must not be changed afterwards
    input_ids: Tensor
    positions: Tensor
    query_start_loc: Tensor
    attn_metadata: list[AttentionMetadata]  # one for each pool
    max_seq_lens: Callable[[], Array]  # the host's upper bound on each seq_len; called only now and then
    # The scheduler's token ids of the request in a batch row, since those of a prefix-cache hit never reach the model.
    # It may give none if the adapter reports them with `Probe.add_tokens`.
    token_ids_of: Callable[[int], Sequence[int]]
    table_rows: Sequence[int] = ()  # each request's row in the engine's persistent block table, if there is one
    discarded: Collection[int] = ()  # requests that have already ended, so that their output reaches no client
    warm_ups: Collection[int] = ()  # the engine's own requests, whose reads are not recorded


class LaneShared:
    """What the `StepRecorder`s of one probe have in common."""

    def __init__(self) -> None:
        self.shadow_memory: ShadowMemory | None = None  # claimed at the first step, on the engine's stream
        self.tokens_sent: dict[int, int] = {}  # by request, how many of its tokens are recorded


class StepRecorder:
    """Records the steps of one lane (see `Probe.step`), each as its difference from the one before."""

    def __init__(self, source: EventSource, fingerprinter: Fingerprinter, shared: LaneShared) -> None:
        self._source = source
        self._fingerprinter = fingerprinter
        self._shared = shared
        # As of the last step that was launched:
        self._shadows: list[ShadowTable] = []
        self._requests: list[int] = []
        self._request_array: Array = np.empty(0, np.int64)
        self._losses_at_launch = source.losses
        self._last_forgotten: list[int] | None = None
        # As of the last step whose results have arrived:
        self._previous: HostStep | None = None
        self._losses_at_arrival = source.losses
        self._shadows_in_sync = True  # the host's copy of the shadow table has had all of the device's logs

    def record(self, inputs: StepInputs) -> None:
        """Call on the engine's stream, once the forward pass is enqueued."""
        self._fingerprinter.start_step()
        self._last_forgotten = None
        if self._source.congested or not inputs.requests:
            return
        buffers = device_buffers(inputs.input_ids.device)
        is_reset = self._losses_at_launch != self._source.losses or not self._shadows
        if is_reset:
            self._reset_shadows(buffers, inputs)

        previous_rows = None
        if inputs.requests is not self._requests and inputs.requests != self._requests:
            row_of = dict(zip(self._requests, range(len(self._requests)), strict=True))
            previous_rows = np.array([row_of.pop(request, -1) for request in inputs.requests])
            self._requests = inputs.requests
            self._request_array = np.array(inputs.requests, np.int64)
        step = HostStep(
            self._fingerprinter.step,
            time.time(),
            self._request_array,
            previous_rows,
            inputs.token_ids_of,
            inputs.table_rows,
            inputs.discarded,
            inputs.warm_ups,
        )
        try:
            sections = self._lay_out_sections(inputs, previous_rows)
        except ShadowFull:
            self._source.skip(GapReason.TABLE_COPY_FULL.message(variable=SHADOW_MIB_VARIABLE))
            self._losses_at_launch = -1  # so that the next step resets the shadows
            return
        self._launch(buffers, sections, functools.partial(self._on_results, step, is_reset, sections))
        for metadata in inputs.attn_metadata:
            self._fingerprinter.sweep(metadata.pool)

    def forget(self, requests: list[int]) -> None:
        """These requests have run in another lane, so their next step here must be recorded whole."""
        if requests is self._last_forgotten:  # the other lane mostly runs the same batch again
            return
        self._last_forgotten = requests
        elsewhere = set(requests)
        if not elsewhere.isdisjoint(self._requests):
            self._requests = [0 if request in elsewhere else request for request in self._requests]

    def _reset_shadows(self, buffers: DeviceBuffers, inputs: StepInputs) -> None:
        """After a loss, the results of earlier steps may never arrive. So this step logs every entry."""
        if self._shared.shadow_memory is None:
            self._shared.shadow_memory = ShadowMemory(buffers.claim_table_buffer(self._source.link))
        for shadow in self._shadows:
            shadow.clear()
        memory = self._shared.shadow_memory
        self._shadows = [ShadowTable(memory, metadata.tokens_per_entry) for metadata in inputs.attn_metadata]
        self._requests = []
        self._losses_at_launch = self._source.losses

    def _lay_out_sections(self, inputs: StepInputs, previous_rows: Array | None) -> list[PoolSection]:
        extra_tokens = inputs.input_ids.numel() - len(inputs.requests)
        max_query_len = 1 + extra_tokens if extra_tokens > 0 else 1
        sections: list[PoolSection] = []
        for metadata, shadow in zip(inputs.attn_metadata, self._shadows, strict=True):
            regions = shadow.assign_regions(previous_rows, max_query_len, inputs.max_seq_lens)
            start = sections[-1].stop if sections else 0
            input_ids = None if sections else inputs.input_ids
            positions = None if sections else inputs.positions
            sections.append(PoolSection(start, metadata, input_ids, positions, shadow, regions, self._fingerprinter))
        return sections

    def _launch(self, buffers: DeviceBuffers, sections: list[PoolSection], on_results: Callable[..., None]) -> None:
        ops = buffers.ops
        step_buffer = buffers.step_ring.allocate(sections[-1].stop)
        logs: list[Allocation] = []
        try:
            step_buffer.array.fill(0)
            jobs = []
            for section in sections:
                logs.append(buffers.pinned_ring.allocate(section.log_capacity + 1))
                jobs.append(section.write_args(step_buffer, logs[-1]))
            ops.copy(step_buffer.device, step_buffer.host)
            for section, job in zip(sections, jobs, strict=True):
                ops.diff_tables(job)
                section.fingerprint_writes(ops, step_buffer, self._source.d2h_queue)
            ops.copy(step_buffer.host, step_buffer.device)
        finally:
            done = buffers.record_event(step_buffer, *logs)
        self._source.d2h_queue.submit_buffer(step_buffer, done, functools.partial(on_results, logs))

    def _on_results(
        self, step: HostStep, is_reset: bool, sections: list[PoolSection], logs: list[Allocation], results: Array
    ) -> None:
        # Both are cleared first, so that they are right if anything below raises.
        previous = self._previous
        in_sync = self._shadows_in_sync or is_reset
        self._previous = None
        self._shadows_in_sync = False

        if in_sync:
            pools = [section.read_results(results, log.array) for section, log in zip(sections, logs, strict=True)]
            step.pools = [attention for attention in pools if attention]
        if len(step.pools) < len(sections):
            self._source.lose(GapReason.STEP_OVERRUN.message())
            return
        self._shadows_in_sync = True
        if self._losses_at_arrival != self._source.losses:
            self._losses_at_arrival = self._source.losses
            self._shared.tokens_sent.clear()
            previous = None

        input_ids, positions, query_start_loc = sections[0].read_inputs(results)
        if previous and steady_decode.is_steady(step, previous, positions, query_start_loc):
            steady_decode.emit(self._source, self._fingerprinter, step, input_ids, positions)
        else:
            encoder = StepEncoder(self._source, step, previous, input_ids, positions, query_start_loc)
            encoder.emit(self._fingerprinter, self._shared.tokens_sent)
        self._previous = step
