"""A step's launches, prepared once and repeated for as long as the batch and the engine's buffers stay the same."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from kvforensics.events import raw_step
from kvforensics.events.raw_step import Move, Section
from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.allocator import Allocation
from kvforensics.probe.device.buffers import DeviceBuffers
from kvforensics.probe.device.d2h_queue import DeviceEvent, DeviceToHostQueue
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.kernel_args import DiffTablesJob, vector_descriptor
from kvforensics.probe.device.torch_ops import Launch
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.step.shadow_table import Regions, ShadowMemory

_MAX_EDITS = 1 << 20  # the log has room for this many changed entries, besides those of new requests and tokens
# Repeats append to one log. They end once one of them adds to it, but this many may be in flight by then.
_STEPS_IN_ONE_LOG = 8
_ARGS = struct.Struct(f"{kernel_args.ARG_WORDS}q")


@dataclass(slots=True)
class PoolPlan:
    pool: KVPool
    hasher: SlotHasher | None
    section: Section
    moves: Sequence[Move]
    log: Allocation
    log_capacity: int
    log_count_at: int
    outgrown_at: int
    num_logged: int = 0  # by the steps whose results have arrived


def _section(start: int, inputs: StepInputs, metadata: AttentionMetadata, is_hashed: bool) -> Section:
    num_reqs = len(inputs.requests)
    num_writes = num_reqs if metadata.slot_mapping is None else metadata.slot_mapping.numel()
    num_digests = num_writes if is_hashed else 0
    sizes = [kernel_args.ARG_WORDS, raw_step.NUM_COLUMNS * num_reqs, num_reqs + 1, num_writes]
    for tensor in (inputs.input_ids, inputs.positions, inputs.allocated):
        sizes.append(0 if start or tensor is None else tensor.numel())
    bounds = []
    for size in (*sizes, num_digests, num_digests):
        start += size
        bounds.append(start)
    return Section(int(metadata.tokens_per_entry), bool(metadata.reads_cache), *bounds)


class StepPlan:
    """For each pool, one kernel compares the block tables with the shadow table, and one fingerprints the new KV.

    Their arguments are uploaded once. After each launch, their results are copied to the host.
    """

    def __init__(
        self,
        buffers: DeviceBuffers,
        inputs: StepInputs,
        shadow: ShadowMemory,
        regions: list[Regions],
        hashers: list[SlotHasher | None],
    ) -> None:
        self._buffers = buffers
        self._device = shadow.device.get_device()
        self.pools: list[PoolPlan] = []
        start = 0
        for metadata, pool_regions, hasher in zip(inputs.attn_metadata, regions, hashers, strict=True):
            section = _section(start, inputs, metadata, hasher is not None)
            steps = _STEPS_IN_ONE_LOG if inputs.reusable else 1
            num_writes = section.input_ids_at - section.slot_mapping_at
            capacity = pool_regions.new_capacity + steps * num_writes + _MAX_EDITS
            capacity = min(capacity, steps * pool_regions.total_capacity)
            log = buffers.pinned.allocate(capacity + 1)
            header = start + kernel_args.LOG_COUNT, start + kernel_args.OUTGROWN
            self.pools.append(PoolPlan(metadata.pool, hasher, section, pool_regions.moves, log, capacity, *header))
            start = section.stop
        self._size = start
        self._buffer = buffers.mirrored.allocate(start)
        self._in_use = self._buffer, *(plan.log for plan in self.pools)
        self.spare_results: list[Allocation] = []  # give each back here once it has been read
        self._jobs = [
            self._write_args(plan, inputs, metadata, shadow, pool_regions)
            for plan, metadata, pool_regions in zip(self.pools, inputs.attn_metadata, regions, strict=True)
        ]
        self._vector_shapes = self._shapes_of(inputs) if inputs.reusable else ()
        self._launches: list[Launch] = []
        self._prepare_launches()

    def _prepare_launches(self) -> None:
        ops = self._buffers.ops
        self._launches = []
        for plan, job in zip(self.pools, self._jobs, strict=True):
            self._launches.append(ops.prepare_diff_tables(job))
            section = plan.section
            count = section.nans_at - section.digests_at
            if plan.hasher and count:
                where = section.slot_mapping_at, count, section.digests_at
                self._launches.append(ops.prepare_fingerprint(plan.hasher, self._buffer.device, *where))

    def _write_args(
        self, plan: PoolPlan, inputs: StepInputs, metadata: AttentionMetadata, shadow: ShadowMemory, regions: Regions
    ) -> DiffTablesJob:
        section = plan.section
        start = section.columns_at - kernel_args.ARG_WORDS
        job = DiffTablesJob(
            metadata,
            None if start else inputs.input_ids,
            None if start else inputs.positions,
            regions.columns[raw_step.CAPACITIES],
            regions.max_capacity,
            self._buffer.device,
            start,
            shadow.device,
            plan.log.host,
            None if start else inputs.allocated,
            section.stop - section.digests_at,
        )
        args = kernel_args.pack_args(job, plan.log_capacity)
        _ARGS.pack_into(self._buffer.words, 8 * start, *args, *[0] * (kernel_args.ARG_WORDS - len(args)))
        self._buffer.array[section.columns_at : section.columns_at + regions.columns.size] = regions.columns.ravel()
        return job

    def _shapes_of(self, inputs: StepInputs) -> tuple[int, ...]:
        """All but the addresses of the two vectors that may be other tensors in a repeat."""
        positions = vector_descriptor(inputs.positions, self._device)
        allocated = vector_descriptor(inputs.allocated, self._device)
        return positions[1:] + allocated[1:]

    def prepare_repeat(self, inputs: StepInputs) -> bool:
        """Take a repeat's `positions` and `allocated`. Returns whether they fit the uploaded arguments."""
        if not self._jobs[0].is_repeat:
            self._jobs = [job._replace(is_repeat=True) for job in self._jobs]
            self._prepare_launches()
        job = self._jobs[0]
        if inputs.positions is job.positions and inputs.allocated is job.allocated:
            return True
        if self._shapes_of(inputs) != self._vector_shapes:
            return False
        self._jobs[0] = job._replace(positions=inputs.positions, allocated=inputs.allocated)
        self._launches[0] = self._buffers.ops.prepare_diff_tables(self._jobs[0])
        return True

    def launch(self, is_repeat: bool) -> tuple[Allocation, DeviceEvent | None]:
        """Returns where the results will be once the event has passed."""
        buffers = self._buffers
        ops = buffers.ops
        on_device = self._buffer.device
        results = self._buffer
        if is_repeat:
            results = self.spare_results.pop() if self.spare_results else buffers.pinned.allocate(self._size)
        try:
            if not is_repeat:
                ops.copy(on_device, self._buffer.host)
            for launch in self._launches:
                launch()
            ops.copy(results.host, on_device)
        finally:
            done = buffers.record_event(results, *self._in_use)
        return results, done

    def copy_written_kv(self, d2h_queue: DeviceToHostQueue) -> list[list[Array]]:
        """Call after `launch`. Returns a list for each pool, to which its raw KV is added on arrival."""
        arrivals: list[list[Array]] = [[] for _ in self.pools]
        for plan, arrived in zip(self.pools, arrivals, strict=True):
            if plan.hasher and plan.pool.can_copy_raw and plan.section.nans_at > plan.section.digests_at:
                slot_mapping = self._buffer.device[plan.section.slot_mapping_at : plan.section.input_ids_at]
                d2h_queue.submit([plan.hasher.gather_bytes(slot_mapping)], arrived.append)
        return arrivals

    def drop_engine_tensors(self) -> None:
        """The plan lives until its results arrive, and must not keep them from being freed."""
        self._jobs = []
        self._launches = []
