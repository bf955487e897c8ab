"""One batch processor's recording. Its public methods are hooks on the engine's methods (see `hooks`)."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from kvforensics.engines.common import host_pool
from kvforensics.engines.transformers import layout
from kvforensics.engines.transformers.requests import RequestTracker
from kvforensics.engines.transformers.steps import StepReader
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import Kind
from kvforensics.probe.hooks import HookGenerator, after
from kvforensics.probe.probe import Probe
from kvforensics.probe.transport.source import EventSource


class Session:
    """Keeps nothing of the engine's alive but views of its cache and inputs, and ends with the processor."""

    def __init__(self, source: EventSource, processor: Any, hook_allocations: Callable[[Any], None]) -> None:
        """`hook_allocations` must be given the `CachePool` whenever that gains free blocks."""
        # Not at the top: other engines import other releases of Transformers, which lack this.
        from transformers.generation.continuous_batching.utils import stream_context

        self.source = source
        self._hook_allocations = hook_allocations
        self._processor = weakref.proxy(processor)
        self._probe = Probe(source, partial(stream_context, processor.inputs_and_outputs.compute_stream))
        self._requests = RequestTracker(self._probe, context=str(processor.config.name_or_path))
        self._sector_owners: dict[int, int] = {}  # the index of the allocator that last had each
        self._fork_copies: dict[tuple[int, int], int] = {}  # the request, by allocator index and destination block
        self._fork_parents: dict[str, int] = {}  # by the child's request id
        self._model_ref: Any = lambda: None
        self._weights_version = 0
        self._warming_up = False
        self._preempting = False
        context_length = getattr(processor.config, "max_position_embeddings", None) or 0
        allocators = processor.cache.cache_allocators.values()
        self._pools = [self._probe.add_pool(layout.device_pool(allocator, context_length)) for allocator in allocators]
        self._steps = StepReader(self._pools, self._requests, [allocator.layer_type for allocator in allocators])
        self._cpu_pools = [
            self._probe.add_pool(host_pool(pool, len(cpu_view) * pool.page))
            for pool, cpu_view in zip(self._pools, processor.offloading_manager._cpu_views.values(), strict=False)
        ]
        if processor.distributed_helper.tp_size > 1:
            self._probe.gap(GapReason.TENSOR_PARALLELISM.message())
        scheduler = processor.scheduler
        for state in (*scheduler.active_requests.values(), *scheduler.waiting_requests.values()):
            self._requests.add_state(state, after_gap=True)
        hook_allocations(processor.cache.pool)

    def _number(self, request_id: str) -> int:
        return self._requests.number_of_id(request_id, self._processor.scheduler)

    def record_blocks(self, kind: Kind, allocator: Any, request_id: str, block_ids: list[int]) -> None:
        number = self._number(request_id)
        if number or kind == Kind.ALLOC:
            self._probe.record_pages(kind, self._pools[allocator.index], number, block_ids)

    # Requests

    def add_waiting_request(self, scheduler: Any, state: Any) -> None:
        if self._preempting:
            self._requests.bind(self._number(state.request_id), state)
        else:
            self._requests.add_state(state, parent=self._fork_parents.pop(state.request_id, 0))

    def finish_request(self, scheduler: Any, request_id: str) -> HookGenerator:
        state = scheduler.active_requests.get(request_id)
        number = 0 if state is None or self._preempting else self._requests.number_of_state(state)
        yield
        if number:
            self._requests.end(number, "finished" if state.status.name == "FINISHED" else "aborted")

    def free_request_cpu_cache(self, manager: Any, state: Any) -> None:
        """Called for each cancelled request, offloaded or not, and for each waiting one when the loop ends."""
        number = self._requests.number_of_state(state)
        for allocator, cpu_blocks in self._cpu_blocks(state.request_id):
            self._probe.record_pages(Kind.RELEASE, self._cpu_pools[allocator.index], number, cpu_blocks)
        if manager.scheduler.waiting_requests.get(state.request_id) is not state:
            self._requests.end(number, "aborted")

    def handle_request_error(self, processor: Any, error: Exception, state: Any) -> None:
        if not self._requests.knows(state) and state.request_id not in processor.scheduler.active_requests:
            self._requests.end(self._requests.add(state.request_id, len(state.initial_tokens)), "rejected")

    @after
    def fail_all_requests(self, processor: Any, error: Exception, result: None) -> None:
        """Every generation loop ends with this call, even one in which nothing failed."""
        self._requests.abort_all()
        self._probe.drain()

    # Blocks

    @after
    def acquire_prefix(self, allocator: Any, request_id: str, prefix_len: int, block_ids: Any, result: None) -> None:
        self.record_blocks(Kind.SHARE, allocator, request_id, allocator.block_table[request_id])

    def free_blocks(self, allocator: Any, request_id: str, no_cache: bool) -> None:
        self.record_blocks(Kind.RELEASE, allocator, request_id, allocator.block_table.get(request_id, []))

    def mark_complete(self, allocator: Any, request_id: str, token_ids: Any, new_new_blocks: int) -> HookGenerator:
        """A completed block is swapped for an identical one, if the cache has one."""
        before = list(allocator.block_table.get(request_id, ()))
        yield
        block_table = allocator.block_table[request_id]
        if block_table != before:
            swaps = [(old, new) for old, new in zip(before, block_table, strict=True) if old != new]
            self.record_blocks(Kind.SHARE, allocator, request_id, [new for _, new in swaps])
            self.record_blocks(Kind.RELEASE, allocator, request_id, [old for old, _ in swaps])

    def return_to_pool(self, cache_pool: Any, index: int, block_ids: list[int]) -> None:
        if block_ids:
            self._hook_allocations(cache_pool)
            self._probe.record_pages(Kind.FREE, self._pools[index], 0, block_ids)

    def allocate_sector(self, cache_pool: Any, index: int) -> None:
        """When a sector goes from one allocator to another, its content becomes unknown in both their pools."""
        self._hook_allocations(cache_pool)
        if len(self._pools) == 1:
            return
        sector = cache_pool.free_sectors[-1]
        former_owners = []
        if sector in self._sector_owners:
            former_owners = [self._sector_owners[sector]]
        elif self.source.warm:  # any allocator may have had it before this session began
            former_owners = list(range(len(self._pools)))
        self._sector_owners[sector] = index
        if others := [owner for owner in former_owners if owner != index]:
            for owner in (*others, index):
                num_blocks = cache_pool.blocks_per_sector[owner]
                block_ids = list(range(sector * num_blocks, (sector + 1) * num_blocks))
                self._probe.record_pages(Kind.OVERLAY, self._pools[owner], 0, block_ids)

    # Forks

    def prepare_fork(self, cache: Any, src_state: Any, dst_req_ids: list[str], copy_src_and_dst: Any) -> None:
        self._fork_parents = dict.fromkeys(dst_req_ids, self._number(src_state.request_id))

    @after
    def fork_blocks(self, allocator: Any, source_id: str, dest_id: str, past_length: int, result: Any) -> None:
        _, new_blocks = result
        if parent := self._fork_parents.pop(dest_id, 0):
            prompt = self._requests.states[parent].initial_tokens
            self._probe.add_tokens(self._requests.add(dest_id, len(prompt), parent), prompt[:past_length])
        block_table = allocator.block_table[dest_id]
        self.record_blocks(Kind.SHARE, allocator, dest_id, block_table[: len(block_table) - len(new_blocks)])
        self.record_blocks(Kind.ALLOC, allocator, dest_id, new_blocks)
        self._fork_copies |= {(allocator.index, block): self._number(dest_id) for block in new_blocks}

    @after
    def copy_blocks(self, allocator: Any, source_block_ids: list[int], dest_block_ids: list[int], result: None) -> None:
        pool = self._pools[allocator.index]
        for source, dest in zip(source_block_ids, dest_block_ids, strict=True):
            # A copy that no fork asked for is not recorded. The fingerprints will show what it wrote.
            if number := self._fork_copies.pop((allocator.index, dest), 0):
                self._probe.copy_pages(number, pool, [source], pool, [dest])

    # Preemption and offloading

    def offload_requests(self, manager: Any) -> HookGenerator:
        self._preempting = True
        try:
            yield
        finally:
            self._preempting = False

    def _cpu_blocks(self, request_id: str) -> list[tuple[Any, list[int]]]:
        """Each allocator, with the request's CPU blocks for it."""
        allocators = self._processor.cache.cache_allocators
        by_layer_type = self._processor.offloading_manager._request_id_to_cpu_blocks.get(request_id, {})
        return [(allocators[layer_type], list(blocks)) for layer_type, blocks in by_layer_type.items()]

    @after
    def offload_to_cpu(self, manager: Any, victims: list[Any], victim_block_tables: Any, offloaded: Any) -> None:
        for request_id in (state.request_id for state in victims if state.request_id in offloaded):
            for allocator, cpu_blocks in self._cpu_blocks(request_id):
                cpu_pool = self._cpu_pools[allocator.index]
                number = self._number(request_id)
                self._probe.record_pages(Kind.ALLOC, cpu_pool, number, cpu_blocks)
                gpu_blocks = victim_block_tables[request_id][allocator.layer_type]
                self._probe.copy_pages(number, self._pools[allocator.index], gpu_blocks, cpu_pool, cpu_blocks)

    def restore_scheduled_requests(self, manager: Any, requests_in_batch: list[Any]) -> HookGenerator:
        if not manager._request_id_to_cpu_blocks:
            return
        states = [future.state for future in requests_in_batch if future.state.is_cpu_offloaded]
        restoring = [(state, *blocks) for state in states for blocks in self._cpu_blocks(state.request_id)]
        yield
        for state, allocator, cpu_blocks in restoring:
            cpu_pool = self._cpu_pools[allocator.index]
            gpu_pool = self._pools[allocator.index]
            number = self._requests.number_of_state(state)
            gpu_blocks = allocator.block_table.get(state.request_id, [])[: len(cpu_blocks)]
            self._probe.copy_pages(number, cpu_pool, cpu_blocks[: len(gpu_blocks)], gpu_pool, gpu_blocks)
            self._probe.record_pages(Kind.RELEASE, cpu_pool, number, cpu_blocks)

    # Steps

    @after
    def prepare_next_batch(self, processor: Any, has_batch: bool) -> None:
        if has_batch:
            self._steps.read_batch(processor.model_runner)
        # A step sends the results of those before it. So only the collector's commands need a poll before one.
        if not has_batch or self.source.link.commands or self.source.settings.tensors == "findings":
            self._probe.poll()

    def run_one_warmup(self, runner: Any, model: Any, num_q_tokens: int, max_kv_read: int | None) -> HookGenerator:
        self._warming_up = True
        try:
            yield
        finally:
            self._warming_up = False

    @after  # with async batching, the pass itself fills in the tokens that the last step sampled
    def compute_batch(self, runner: Any, model: Any, batch_data: dict[str, Any], result: None) -> None:
        if self._model_ref() is not model and not self._warming_up:
            self._model_ref = weakref.ref(model)
            self._weights_version = _weights_version(model)
        if runner.inputs_and_outputs.compute_stream is None:
            self._record_pass(runner, batch_data)
        else:
            with self._probe.stream():
                self._record_pass(runner, batch_data)

    def _record_pass(self, runner: Any, batch_data: dict[str, Any]) -> None:
        if self._warming_up:
            for pool, written in self._steps.written_indices(runner, batch_data):
                self._probe.record_padding_writes(pool, written)
        else:
            self._probe.step(self._steps.inputs(runner, batch_data))

    def pause_and_wait(self, status: Any) -> HookGenerator:
        self._probe.poll()
        self.check_weights(status, (yield))

    @after
    def check_weights(self, owner: Any, result: None) -> None:
        """The caller may have changed the weights during a pause, or between two batches of generation."""
        model = self._model_ref()
        if model is not None and (version := _weights_version(model)) != self._weights_version:
            self._weights_version = version
            self._probe.hazard("kv-kept-across-weight-update")


def _weights_version(model: Any) -> int:
    """Changes when a parameter is updated in place or replaced."""
    return hash(tuple((id(param), 0 if param.is_inference() else param._version) for param in model.parameters()))
