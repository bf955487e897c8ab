"""The scheduler's side: a log of new requests, block allocations and frees, and finished requests.

Entries travel to every worker on the SchedulerOutput, so each worker has them in step order, on any host and however
far the scheduler runs ahead. The public methods are hooks (see `hooks`).
"""

import copy
import secrets
from array import array
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import numpy as np

from kvforensics.engines.vllm import request_labels
from kvforensics.engines.vllm.encoder_cache import EncoderCacheTracker
from kvforensics.engines.vllm.table_growth import TableGrowth, only_appends
from kvforensics.events.model import Event, Kind
from kvforensics.events.wire import Integers
from kvforensics.probe.hooks import HookGenerator, after, caller_locals
from kvforensics.probe.transport.client import CollectorClient

JOURNAL_ATTRIBUTE = "_kvforensics_journal"  # None while the scheduler is not being recorded
# A name and its arguments, as `WorkerSession.replay` lists them. None of our own types: a worker that is not being
# captured must be able to unpickle it.
JournalEntry = tuple[Any, ...]

_STATUSES = {"FINISHED_ABORTED": "aborted", "FINISHED_ERROR": "aborted", "FINISHED_IGNORED": "rejected"}


class Journal:
    def __init__(
        self, client: CollectorClient, scheduler: Any, deliver: Callable[[list[JournalEntry]], None] | None
    ) -> None:
        """`deliver` reaches a worker in this same process."""
        assert client.source is not None
        self.source = client.source
        self._client = client
        self._requests = scheduler.requests
        self._deliver = deliver
        parallel = scheduler.parallel_config
        server_id = secrets.token_hex(8)
        num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        num_ranks *= parallel.prefill_context_parallel_size
        self._server_info = {**client.info, "server": server_id, "ranks": num_ranks}
        self._entries: list[JournalEntry] = [("start", server_id)]
        self._num_arrived = 0
        self._num_live = 0
        self._reported_losses = 0
        self._freeing: Any = None  # the request whose blocks are being freed
        self._new_blocks: dict[str, list[Any]] = {}  # by request id: those that are not yet in the journal
        self._in_no_table: set[int] = set()  # blocks allocated in this step, for a checkpoint or the cache's copies
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._tables_by_group = [manager.req_to_blocks for manager in managers]
        # Without it, `get_new_blocks` is hooked.
        self._growth = TableGrowth(managers[0]) if only_appends(managers) else None
        self._loads: dict[str, tuple[int, int]] = {}  # by request id: the positions that a connector will fill
        self._encoder_cache = EncoderCacheTracker(scheduler.hash_block_size)
        for request in scheduler.requests.values():
            number = self._arrive(request, after_gap=True)
            self._encoder_cache.admit(number, request)
            self._entries.append(("admit", number, _first_tokens(request, request.num_computed_tokens), True))
            if request.is_finished():  # it only keeps its blocks, for another instance to fetch
                self._end(request)

    def _take_entries(self) -> list[JournalEntry]:
        entries = self._entries
        self._entries = []
        if self._reported_losses != self.source.losses:
            self._reported_losses = self.source.losses
            entries.append(("lose",))
        return entries

    def _number(self, request_id: str) -> int:
        number: int = self._requests[request_id]._kvforensics_number
        return number

    def _tell_collector(self, request_id: str) -> None:
        """Workers on other hosts report to other collectors. Tell ours how many ranks there are, and of the request."""
        # Not before the first request: an idle replica's ranks record nothing, and would be reported as missing.
        if not self._num_arrived:
            self.source = self._client.reconnect(self._server_info)
        self.source.emit(Event(Kind.LABEL, info={"name": request_id}))
        self.source.flush()

    # Requests

    def _arrive(self, request: Any, **more_labels: Any) -> int:
        if self._server_info["ranks"] > 1:
            self._tell_collector(request.request_id)
        self._num_arrived += 1
        self._num_live += 1
        number = self._num_arrived
        request._kvforensics_number = number
        lora_id = request.lora_request.lora_int_id if request.lora_request else 0
        labels = request_labels.labels_of(request) | more_labels
        self._entries.append(("arrive", number, request.request_id, request.num_prompt_tokens, lora_id, labels))
        return number

    def _end(self, request: Any) -> int:
        self._log_new_blocks()
        self._encoder_cache.end(request)
        number: int = request._kvforensics_number
        self._num_live -= 1
        self._entries.append(("end", number, request.request_id, _STATUSES.get(request.status.name, "finished")))
        return number

    def add_request(self, scheduler: Any, request: Any) -> None:
        if request.request_id not in scheduler.requests:  # else it is more input for a streaming request
            self._arrive(request)

    def free_request(self, scheduler: Any, request: Any) -> HookGenerator:
        number = self._end(request)
        kv_transfer_params, _ = yield
        if kv_transfer_params and kv_transfer_params.get("remote_block_ids"):
            block_tables = [list(table) for table in kv_transfer_params["remote_block_ids"]]
            remote_id = _remote_id(kv_transfer_params)
            self._entries.append(("offer", number, remote_id, block_tables, request.num_computed_tokens))
        self._deliver_if_idle()

    @after
    def schedule(self, scheduler: Any, output: Any) -> None:
        running = output.scheduled_cached_reqs
        admits = output.scheduled_new_reqs or self._loads or getattr(running, "resumed_req_ids", None)
        if admits and self._growth:
            self._growth.search_next_time()
        self._log_new_blocks(likely=compress(running.req_ids, running.new_block_ids))
        if admits:
            self._log_admissions(scheduler, _starting_requests(output))
        if self._encoder_cache.has_seen_media:
            self._entries += self._encoder_cache.step(output)
        releases = self._log_checkpoints(output) if self._in_no_table else ()
        setattr(output, JOURNAL_ATTRIBUTE, self._take_entries())
        self._entries += releases

    def _log_checkpoints(self, output: Any) -> list[JournalEntry]:
        """From 0.36.0 on, a request holds a checkpoint's block for one step only. Returns the releases."""
        self._in_no_table.clear()
        releases: list[JournalEntry] = []
        for group_id, by_request in (getattr(output, "mamba_prefill_checkpoints", None) or {}).items():
            for request_id, (_, block_id) in by_request.items():
                self._entries.append(("allocate", self._number(request_id), group_id, [block_id]))
                releases.append(("claim", self._number(request_id), int(Kind.RELEASE), [block_id]))
        return releases

    def _log_admissions(self, scheduler: Any, starting: dict[str, int]) -> None:
        loads = self._loads
        self._loads = {}
        num_cached_tokens = starting | {request_id: stop for request_id, (_, stop) in loads.items()}
        for request_id, num_tokens in num_cached_tokens.items():
            cached_tokens = _first_tokens(scheduler.requests[request_id], num_tokens)
            self._entries.append(("admit", self._number(request_id), cached_tokens, request_id in starting))
        for request_id, (start, stop) in loads.items():
            block_tables = [list(table) for table in scheduler.kv_cache_manager.get_block_ids(request_id)]
            remote_id = _remote_id(scheduler.requests[request_id].kv_transfer_params or {})
            is_async = request_id not in starting
            connector = getattr(scheduler.connector, "_requests_to_connector", {}).get(request_id, 0)  # MultiConnector
            load = self._number(request_id), start, stop, block_tables, remote_id, is_async, connector
            self._entries.append(("load", *load))
        for request_id in starting:
            self._encoder_cache.admit(self._number(request_id), scheduler.requests[request_id])

    def _deliver_if_idle(self) -> None:
        """An offline engine takes no further step once its last request has ended."""
        if self._deliver and self._entries and not self._num_live:
            self._deliver(self._take_entries())

    def kv_xfer_finished(self, scheduler: Any, kv_connector_output: Any) -> HookGenerator:
        for request_id in kv_connector_output.finished_recving or ():
            failed = request_id in scheduler.failed_recving_kv_req_ids or scheduler.requests[request_id].is_finished()
            self._entries.append(("loaded", self._number(request_id), not failed))
        yield
        self._deliver_if_idle()

    # Blocks

    def _current_request(self) -> Any:
        """The request for which the BlockPool is called. None if blocks are pinned otherwise, as by a connector."""
        if self._freeing is not None:
            return self._freeing
        allocating = caller_locals("allocate_slots")
        return allocating and allocating["request"]

    def _log_new_blocks(self, unfinished: str | None = None, likely: Iterable[str] = ()) -> None:
        """Call before new blocks can be shared or freed. Those of the `unfinished` request may be in no table yet."""
        by_request = {}
        if growth := self._growth:
            if self._reported_losses == self.source.losses:
                by_request = growth.take(likely)
            else:  # a hook has failed, so a prefix hit may look like new blocks
                growth.search_next_time()
                growth.take()
        if self._new_blocks:
            for request_id, blocks in self._new_blocks.items():
                by_request[request_id] = blocks + by_request.get(request_id, [])
            self._new_blocks = {}
        if unfinished in by_request:
            self._new_blocks[unfinished] = by_request.pop(unfinished)
        has_one_group = len(self._tables_by_group) == 1
        numbers = []
        block_ids = []
        for request_id, blocks in by_request.items():
            if has_one_group and len(blocks) == 1 and not blocks[0].is_null:  # as in a decode step
                numbers.append(self._requests[request_id]._kvforensics_number)
                block_ids.append(blocks[0].block_id)
            else:
                self._log_allocation(request_id, _block_ids(blocks))
        if numbers:
            self._entries.append(("grow", numbers, block_ids))

    def _log_allocation(self, request_id: str, new_ids: list[int]) -> None:
        tables = [tables.get(request_id, []) for tables in self._tables_by_group]
        by_group = [new_ids]
        if len(tables) > 1:
            by_group = _split_by_group(new_ids, tables)
            self._in_no_table |= set(new_ids).difference(*by_group)
        for group_id, block_ids in enumerate(by_group):
            if block_ids:
                self._entries.append(("allocate", self._number(request_id), group_id, block_ids))

    def _log_claim(self, kind: Kind, request: Any, blocks: Iterable[Any]) -> None:
        self._log_new_blocks(unfinished=request.request_id)
        if self._growth and kind == Kind.RELEASE:
            self._growth.note_release(request.request_id)
        block_ids = _block_ids(blocks)
        if self._in_no_table and kind == Kind.RELEASE:  # a preemption calls off a checkpoint that was never logged
            block_ids = [block for block in block_ids if block not in self._in_no_table]
        if block_ids:
            self._entries.append(("claim", request._kvforensics_number, int(kind), block_ids))

    def free(self, manager: Any, request: Any) -> HookGenerator:
        self._log_new_blocks()
        self._freeing = request
        try:
            yield
        finally:
            self._freeing = None
            if self._growth:
                self._growth.recount()

    def remove_skipped_blocks(self, manager: Any, request_id: str) -> HookGenerator:
        return self.free(manager, self._requests[request_id])

    def pop_blocks_for_free(self, manager: Any, request: Any) -> HookGenerator:
        """The BlockPool gets them back once the steps in flight are done. A worker runs those steps first anyway."""
        self._log_new_blocks()
        blocks = yield
        self._log_claim(Kind.RELEASE, request, blocks)

    @after
    def allocate_new_computed_blocks(
        self, coordinator: Any, request_id: str, blocks: Any, num_local_tokens: int, num_external_tokens: int, _: Any
    ) -> None:
        if self._growth and blocks[0]:
            self._growth.note_prefix_hit(request_id, len(blocks[0]))
        if num_external_tokens:
            self._loads[request_id] = num_local_tokens, num_local_tokens + num_external_tokens

    def apply_cow(self, manager: Any, request_id: str, index: int, source_block: Any, cow_block: Any) -> None:
        self._log_new_blocks(unfinished=request_id)
        self._entries.append(("fork", self._number(request_id), source_block.block_id, cow_block.block_id))
        if self._growth:  # the copy takes its source's place, so the table does not grow by it
            self._new_blocks.setdefault(request_id, []).append(cow_block)

    @after
    def get_new_blocks(self, pool: Any, num_blocks: int, blocks: list[Any]) -> None:
        if not self._growth and (request := self._current_request()) is not None:
            self._new_blocks.setdefault(request.request_id, []).extend(blocks)

    def touch(self, pool: Any, blocks: Any) -> None:
        if (request := self._current_request()) is not None:
            self._log_claim(Kind.SHARE, request, blocks)

    def free_blocks(self, pool: Any, ordered_blocks: Iterable[Any]) -> None:
        if (request := self._current_request()) is not None:
            # Copied, as the engine has yet to consume the iterator. It frees a table from the end.
            self._log_claim(Kind.RELEASE, request, reversed(list(copy.copy(ordered_blocks))))
        if self._growth:
            self._growth.search_next_time()

    @after
    def reset_prefix_cache(self, pool: Any, succeeded: bool) -> None:
        if succeeded:
            self._entries.append(("reset",))


def _first_tokens(request: Any, count: int) -> Integers:
    """A copy. 0.35.0 keeps them in an array, whose own slicing would make a Python int of each."""
    token_ids = request._all_token_ids
    if isinstance(token_ids, array):
        return np.asarray(array.__getitem__(token_ids, slice(count)))
    first: list[int] = token_ids[:count]
    return first


def _block_ids(blocks: Iterable[Any]) -> list[int]:
    return [block.block_id for block in blocks if not block.is_null]


def _split_by_group(new_ids: list[int], tables: list[list[Any]]) -> list[list[int]]:
    """The BlockPool does not know for which group it allocates. A block in no table is for the cache's own copies."""
    held_by_group = [set(_block_ids(table[-len(new_ids) :])) for table in tables]
    if not set().union(*held_by_group).issuperset(new_ids):
        held_by_group = [set(_block_ids(table)) for table in tables]
    return [[block for block in new_ids if block in held] for held in held_by_group]


def _starting_requests(scheduler_output: Any) -> dict[str, int]:
    """The `num_computed_tokens` of each request that is new or resumed in this step."""
    starting = {new.req_id: new.num_computed_tokens for new in scheduler_output.scheduled_new_reqs}
    cached = scheduler_output.scheduled_cached_reqs
    if resumed := getattr(cached, "resumed_req_ids", None):
        for req_id, num_computed_tokens in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            if req_id in resumed:
                starting[req_id] = num_computed_tokens
    return starting


def _remote_id(kv_transfer_params: dict[str, Any]) -> str:
    """What a prefill instance's response and the decode instance's request have in common."""
    return f"{kv_transfer_params.get('remote_engine_id')} {kv_transfer_params.get('remote_request_id')}"
