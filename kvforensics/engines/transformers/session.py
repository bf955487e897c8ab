"""One batch processor, watched. Each generator below runs around the engine's method of the same name."""

import weakref
from functools import partial
from typing import Any

import numpy as np

from kvforensics.engines.transformers import layout
from kvforensics.engines.transformers.requests import Requests
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.hooks import HookGenerator
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.recorder import StepInputs
from kvforensics.probe.transport.source import EventSource


class Session:
    """Holds nothing of the engine's strongly but views of its cache, and goes when the processor goes."""

    def __init__(self, source: EventSource, processor: Any) -> None:
        # Not at the top: other engines import other releases of Transformers, which lack this.
        from transformers.generation.continuous_batching.utils import stream_context

        self.source = source
        self._processor = weakref.proxy(processor)
        self._probe = Probe(source, partial(stream_context, processor.inputs_and_outputs.compute_stream))
        self._requests = Requests(self._probe, context=str(processor.config.name_or_path))
        self._pools: list[KVPool] = []
        self._host_pools: list[KVPool] = []
        self._sector_users: dict[int, int] = {}
        self._fork_copies: dict[tuple[int, int], int] = {}
        self._forking: dict[str, int] = {}
        self._model: Any = lambda: None
        self._weights_version = 0
        self._stepping = self._preempting = False
        context_length = getattr(processor.config, "max_position_embeddings", None) or 0
        for allocator in processor.cache.cache_allocators.values():
            self._pools.append(self._probe.add_pool(layout.device_pool(allocator, context_length)))
        for pool, view in zip(self._pools, processor.offloading_manager._cpu_views.values(), strict=False):
            self._host_pools.append(self._probe.add_pool(layout.host_pool(pool, len(view))))
        if processor.distributed_helper.tp_size > 1:
            self._probe.gap("tensor parallelism in Transformers is not modelled: each rank is checked by itself")
        scheduler = processor.scheduler
        for state in (*scheduler.active_requests.values(), *scheduler.waiting_requests.values()):
            number = self._requests.arrive(state.request_id, len(state.initial_tokens), after_gap=True)
            self._requests.bind(number, state)

    def _number(self, name: str) -> int:
        return self._requests.of_name(name, self._processor.scheduler)

    def _on_pages(self, kind: Kind, allocator: Any, name: str, pages: list[int]) -> None:
        request = self._number(name)
        if request or kind == Kind.ALLOC:
            self._probe.record_pages(kind, self._pools[allocator.index], request, pages)

    # Requests

    def prepare_next_batch(self, processor: Any) -> HookGenerator:
        self._probe.poll()
        yield

    def add_waiting_request(self, scheduler: Any, state: Any) -> HookGenerator:
        if self._preempting:
            self._requests.bind(self._number(state.request_id), state)
        else:
            parent = self._forking.pop(state.request_id, 0)
            self._requests.bind(self._requests.arrive(state.request_id, len(state.initial_tokens), parent), state)
        yield

    def finish_request(self, scheduler: Any, request_id: str) -> HookGenerator:
        state = scheduler.active_requests.get(request_id)
        number = 0 if state is None or self._preempting else self._requests.of_state(state)
        yield
        if number:
            self._requests.end(number, "finished" if state.status.name == "FINISHED" else "aborted")

    def clear_cancelled_requests(self, scheduler: Any) -> HookGenerator:
        for state in (yield):
            number = self._requests.of_state(state)
            self._release_host_pages(number, state)
            self._requests.end(number, "aborted")

    def handle_request_error(self, processor: Any, error: Exception, state: Any) -> HookGenerator:
        if not self._requests.knows(state) and state.request_id not in processor.scheduler.active_requests:
            self._requests.end(self._requests.arrive(state.request_id, len(state.initial_tokens)), "rejected")
        yield

    def fail_all_requests(self, processor: Any, error: Exception) -> HookGenerator:
        """Every generation loop ends with this call, also one that failed nothing."""
        yield
        self._requests.end_all()
        self._probe.drain()

    # Claims

    def allocated(self, allocator: Any, request_id: str, blocks: list[int]) -> None:
        self._on_pages(Kind.ALLOC, allocator, request_id, blocks)

    def acquire_prefix_blocks(
        self, allocator: Any, request_id: str, prefix_len: int, block_ids: list[int]
    ) -> HookGenerator:
        yield
        self._on_pages(Kind.SHARE, allocator, request_id, allocator.block_table[request_id])

    def free_blocks(self, allocator: Any, request_id: str, no_cache: bool) -> HookGenerator:
        self._on_pages(Kind.RELEASE, allocator, request_id, allocator.block_table.get(request_id, []))
        yield

    def mark_complete_blocks(
        self, allocator: Any, request_id: str, token_ids: list[int], new_new_blocks: int
    ) -> HookGenerator:
        before = list(allocator.block_table.get(request_id, ()))
        yield
        if (after := allocator.block_table[request_id]) != before:
            pairs = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
            self._on_pages(Kind.SHARE, allocator, request_id, [new for _, new in pairs])
            self._on_pages(Kind.RELEASE, allocator, request_id, [old for old, _ in pairs])

    def return_to_pool(self, cache_pool: Any, index: int, block_ids: list[int]) -> HookGenerator:
        self._probe.record_pages(Kind.FREE, self._pools[index], 0, block_ids)
        yield

    def allocate_sector(self, cache_pool: Any, index: int) -> HookGenerator:
        sector = cache_pool.free_sectors[-1]
        yield
        previous, self._sector_users[sector] = self._sector_users.get(sector), index
        # Who had it before this session began is not known.
        formers = [previous] if previous is not None else range(len(self._pools) * self.source.warm)
        others = [user for user in formers if user != index]
        for user in (*others, index) if others else ():
            blocks = cache_pool.blocks_per_sector[user]
            self._probe.record_pages(
                Kind.OVERLAY, self._pools[user], 0, [*range(sector * blocks, (sector + 1) * blocks)]
            )

    # Forks

    def prepare_fork_request(
        self, cache: Any, src_state: Any, dst_req_ids: list[str], copy_src_and_dst: Any
    ) -> HookGenerator:
        self._forking = dict.fromkeys(dst_req_ids, self._number(src_state.request_id))
        yield

    def fork_blocks(
        self, allocator: Any, source_request_id: str, dest_request_id: str, past_length: int
    ) -> HookGenerator:
        _, fresh = yield
        if parent := self._forking.pop(dest_request_id, 0):
            prompt = self._requests.state(parent).initial_tokens
            self._probe.tokens(self._requests.arrive(dest_request_id, len(prompt), parent), prompt[:past_length])
        table = allocator.block_table[dest_request_id]
        self._on_pages(Kind.SHARE, allocator, dest_request_id, table[: len(table) - len(fresh)])
        self._on_pages(Kind.ALLOC, allocator, dest_request_id, fresh)
        self._fork_copies |= {(allocator.index, block): self._number(dest_request_id) for block in fresh}

    def copy_blocks(self, allocator: Any, source_block_ids: list[int], dest_block_ids: list[int]) -> HookGenerator:
        yield
        pool = self._pools[allocator.index]
        for source, block in zip(source_block_ids, dest_block_ids, strict=True):
            # A copy that no fork asked for is nobody's write; the fingerprints will tell what it brought.
            if request := self._fork_copies.pop((allocator.index, block), 0):
                self._probe.copy(request, pool, [source], pool, [block])

    # Preemption and offloading

    def offload_requests(self, manager: Any) -> HookGenerator:
        self._preempting = True
        try:
            yield
        finally:
            self._preempting = False

    def _host_pages(self, name: str) -> list[tuple[Any, list[int]]]:
        allocators = self._processor.cache.cache_allocators
        held = self._processor.offloading_manager._request_id_to_cpu_blocks.get(name, {})
        return [(allocators[kind], list(blocks)) for kind, blocks in held.items()]

    def offload_to_cpu(self, manager: Any, victims: list[Any], victim_block_tables: Any) -> HookGenerator:
        offloaded = yield
        for name in (state.request_id for state in victims if state.request_id in offloaded):
            for allocator, blocks in self._host_pages(name):
                host, request = self._host_pools[allocator.index], self._number(name)
                self._probe.record_pages(Kind.ALLOC, host, request, blocks)
                origins = victim_block_tables[name][allocator.layer_type]
                self._probe.copy(request, self._pools[allocator.index], origins, host, blocks)

    def restore_scheduled_requests(self, manager: Any, requests_in_batch: list[Any]) -> HookGenerator:
        if not manager._request_id_to_cpu_blocks:
            return
        states = [future.state for future in requests_in_batch if future.state.is_cpu_offloaded]
        restoring = [(state, self._host_pages(state.request_id)) for state in states]
        yield
        for state, pages in restoring:
            for allocator, blocks in pages:
                host, request = self._host_pools[allocator.index], self._requests.of_state(state)
                table = allocator.block_table.get(state.request_id, [])[: len(blocks)]
                self._probe.copy(request, host, blocks[: len(table)], self._pools[allocator.index], table)
                self._probe.record_pages(Kind.RELEASE, host, request, blocks)

    def _release_host_pages(self, request: int, state: Any) -> None:
        for allocator, blocks in self._host_pages(state.request_id):
            self._probe.record_pages(Kind.RELEASE, self._host_pools[allocator.index], request, blocks)

    def free_all_waiting_cpu_caches(self, manager: Any) -> HookGenerator:
        for state in manager.scheduler.waiting_requests.values():
            self._release_host_pages(self._requests.of_state(state), state)
        yield

    # Steps

    def generation_step(self, processor: Any, model: Any) -> HookGenerator:
        if self._model() is not model:
            self._model = weakref.ref(model)
            self._weights_version = _weights_version(model)
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False

    def compute_batch(self, runner: Any, model: Any, batch_data: dict[str, Any]) -> HookGenerator:
        # Afterwards: with async batching, the forward pass itself fills in the tokens that the last step sampled.
        yield
        io = runner.inputs_and_outputs
        scheduled = (io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io).requests_in_batch
        with self._probe.stream():
            tables = [
                layout.tables(pool, allocator, batch_data, len(scheduled))
                for pool, allocator in zip(self._pools, runner.cache.cache_allocators.values(), strict=True)
            ]
            if not self._stepping:
                for each in tables:
                    self._probe.pad(each.pool, each.written(len(scheduled)))
                return
            inputs = batch_data["input_ids"][0], batch_data["position_ids"][0], batch_data["cu_seq_lens_q"]
            asked = partial(_lengths, scheduled), partial(_tokens, scheduled)
            self._probe.step(StepInputs(self._requests.of_batch(scheduled), *inputs, tables, *asked))

    def weights_may_change(self, owner: Any) -> HookGenerator:
        yield
        model = self._model()
        if model is not None and (version := _weights_version(model)) != self._weights_version:
            self._weights_version = version
            self._probe.hazard("kv-kept-across-weight-update")


def _lengths(scheduled: list[Any]) -> Array:
    return np.array([future.state.position_offset for future in scheduled])


def _tokens(scheduled: list[Any], row: int) -> list[int]:
    state = scheduled[row].state
    return [*state.initial_tokens, *state.generated_tokens]


def _weights_version(model: Any) -> int:
    """Changes when a parameter is updated in place or replaced."""
    return hash(tuple((id(p), 0 if p.is_inference() else p._version) for p in model.parameters()))
