"""The scheduler's side: arrivals, claims and ends.

They travel to every worker on the scheduler's own output, so each worker has them in step order, on any host and
however far the scheduler runs ahead. Each generator below runs around the engine's method of a like name.
"""

import copy
import secrets
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from kvforensics.engines.vllm import arrivals
from kvforensics.engines.vllm.encoder_cache import EncoderCache
from kvforensics.events.model import Event, Kind
from kvforensics.probe.hooks import HookGenerator, caller_locals
from kvforensics.probe.transport.client import CollectorClient

ATTRIBUTE = "_kvforensics_journal"  # None while the scheduler is not being recorded
# A name and its arguments. Only built-in types: a worker that is not being captured must be able to unpickle it.
Entry = tuple[Any, ...]

_STATUSES = {"FINISHED_ABORTED": "aborted", "FINISHED_ERROR": "aborted", "FINISHED_IGNORED": "rejected"}


def _ids(blocks: Iterable[Any]) -> list[int]:
    return [block.block_id for block in blocks if not block.is_null]


def _by_group(fresh: list[int], tables: list[list[Any]]) -> list[list[int]]:
    """The pool does not know for which group it allocates. What no table takes is for the cache's own copies."""
    held = [set(_ids(table[-len(fresh) :])) for table in tables]
    if not set().union(*held).issuperset(fresh):
        held = [set(_ids(table)) for table in tables]
    return [[block for block in fresh if block in its] for its in held]


class Journal:
    def __init__(self, line: CollectorClient, scheduler: Any, deliver: Callable[[list[Entry]], None] | None) -> None:
        """`deliver` reaches a worker in this very process."""
        assert line.source is not None
        self.source, self._line, self._scheduler, self._deliver = line.source, line, weakref.proxy(scheduler), deliver
        parallel, server = scheduler.parallel_config, secrets.token_hex(8)
        ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self._announcement = {**line.info, "server": server, "ranks": ranks}
        self._entries: list[Entry] = [("start", server)]
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._arrived = self._live = self._losses = 0
        self._freeing: Any = None  # the request whose blocks are being freed
        self._fresh: tuple[Any, list[Any]] = None, []  # a request, and the blocks that it has just been allocated
        self._loads: dict[str, tuple[int, int]] = {}
        self._encoder_cache = EncoderCache(scheduler.hash_block_size)
        for request in scheduler.requests.values():
            number = self._arrive(request, after_gap=True)
            self._encoder_cache.admit(number, request)
            self._entries.append(("admit", number, list(request.all_token_ids[: request.num_computed_tokens]), True))
            if request.is_finished():  # it only keeps its blocks, for another instance to fetch
                self._end(request)

    def _taken(self) -> list[Entry]:
        entries, self._entries = self._entries, []
        if self._losses != self.source.losses:
            self._losses = self.source.losses
            entries.append(("lose",))
        return entries

    def _number(self, name: str) -> int:
        return self._numbers[self._scheduler.requests[name]]

    def _announce(self, name: str) -> None:
        """The ranks may be under another `capture`. Ours is told how many to expect, and keeps the request's label."""
        # Only at the first request: a replica that is never asked anything has no ranks to miss.
        if not self._arrived:
            self.source = self._line.reconnect(self._announcement)
        self.source.emit(Event(Kind.LABEL, info={"name": name}))
        self.source.flush()

    # Requests

    def _arrive(self, request: Any, **labels: Any) -> int:
        if self._announcement["ranks"] > 1:
            self._announce(request.request_id)
        self._numbers[request] = self._arrived = self._arrived + 1
        self._live += 1
        adapter = request.lora_request.lora_int_id if request.lora_request else 0
        facts = request.request_id, request.num_prompt_tokens, adapter, arrivals.labels(request) | labels
        self._entries.append(("arrive", self._arrived, *facts))
        return self._arrived

    def _end(self, request: Any) -> int:
        self._note_allocation()
        self._encoder_cache.end(request)
        number, self._live = self._numbers[request], self._live - 1
        self._entries.append(("end", number, request.request_id, _STATUSES.get(request.status.name, "finished")))
        return number

    def add_request(self, scheduler: Any, request: Any) -> HookGenerator:
        if request.request_id not in scheduler.requests:  # else it is more input for a streaming request
            self._arrive(request)
        yield

    def free_request(self, scheduler: Any, request: Any) -> HookGenerator:
        number = self._end(request)
        offer, _ = yield
        if offer and offer.get("remote_block_ids"):
            blocks = [list(group) for group in offer["remote_block_ids"]]
            self._entries.append(("offer", number, _ticket(offer), blocks, request.num_computed_tokens))

    def schedule(self, scheduler: Any) -> HookGenerator:
        output = yield
        self._note_allocation()
        cached = output.scheduled_cached_reqs
        starts = {each.req_id: each.num_computed_tokens for each in output.scheduled_new_reqs}
        if resumed := getattr(cached, "resumed_req_ids", None):
            starts |= {
                name: at for name, at in zip(cached.req_ids, cached.num_computed_tokens, strict=True) if name in resumed
            }
        loads, self._loads = self._loads, {}
        for name, known in (starts | {name: stop for name, (_, stop) in loads.items()}).items():
            tokens = list(scheduler.requests[name].all_token_ids[:known])
            self._entries.append(("admit", self._number(name), tokens, name in starts))
        for name, (start, stop) in loads.items():
            tables = [list(group) for group in scheduler.kv_cache_manager.get_block_ids(name)]
            ticket = _ticket(scheduler.requests[name].kv_transfer_params or {})
            self._entries.append(("load", self._number(name), start, stop, tables, ticket, name not in starts))
        for name in starts:
            self._encoder_cache.admit(self._number(name), scheduler.requests[name])
        self._entries += self._encoder_cache.step(output)
        setattr(output, ATTRIBUTE, self._taken())

    def settle(self, scheduler: Any) -> HookGenerator:
        """A script's engine takes no further step once its last request has ended."""
        yield
        if self._deliver and self._entries and not self._live:
            self._deliver(self._taken())

    def transfers_finished(self, scheduler: Any, output: Any) -> HookGenerator:
        for name in output.finished_recving or ():
            failed = name in scheduler.failed_recving_kv_req_ids or scheduler.requests[name].is_finished()
            self._entries.append(("loaded", self._number(name), not failed))
        yield

    # Claims

    def _claimant(self) -> Any:
        """The request for which the block pool is being called. Others' pins are no claims."""
        request = (caller_locals("allocate_slots") or {}).get("request") if self._freeing is None else self._freeing
        if request is not None and request is not self._fresh[0]:
            self._note_allocation()
        return request

    def _note_allocation(self) -> None:
        """Once the request's tables have its fresh blocks, and before anything else can befall those."""
        (request, fresh), self._fresh = self._fresh, (None, [])
        if not fresh:
            return
        number, name = self._numbers[request], request.request_id
        tables = [
            each.req_to_blocks.get(name, [])
            for each in self._scheduler.kv_cache_manager.coordinator.single_type_managers
        ]
        if len(tables) == len(fresh) == 1 and tables[0] and tables[0][-1] is fresh[0]:  # as in a decode step
            if not self._entries or self._entries[-1][0] != "grow":
                self._entries.append(("grow", [], []))
            self._entries[-1][1].append(number)
            self._entries[-1][2].append(fresh[0].block_id)
            return
        for group, taken in enumerate(_by_group(_ids(fresh), tables)):
            if taken:
                self._entries.append(("allocate", number, group, taken))

    def free(self, manager: Any, request: Any) -> HookGenerator:
        self._note_allocation()
        self._freeing = request
        try:
            yield
        finally:
            self._freeing = None

    def remove_skipped_blocks(self, manager: Any, request_id: str) -> HookGenerator:
        yield from self.free(manager, self._scheduler.requests[request_id])

    def pop_blocks_for_free(self, manager: Any, request: Any) -> HookGenerator:
        """The pool gets them back later, once the steps in flight are done. A worker runs those first anyway."""
        self._note_allocation()
        self._claim(Kind.RELEASE, self._numbers[request], (yield))

    def allocate_new_computed_blocks(
        self, coordinator: Any, name: str, hits: Any, local: int, external: int
    ) -> HookGenerator:
        if external:
            self._loads[name] = local, local + external
        yield

    def apply_cow(self, manager: Any, request_id: str, index: int, shared: Any, own: Any) -> HookGenerator:
        self._entries.append(("fork", self._numbers[self._claimant()], shared.block_id, own.block_id))
        yield

    def _claim(self, kind: Kind, number: int, blocks: Iterable[Any]) -> None:
        if ids := _ids(blocks):
            self._entries.append(("claim", number, int(kind), ids))

    def get_new_blocks(self, pool: Any) -> HookGenerator:
        blocks = yield
        if (request := self._claimant()) is not None:
            self._fresh = request, self._fresh[1] + blocks

    def touch(self, pool: Any, blocks: Any) -> HookGenerator:
        if (request := self._claimant()) is not None:
            self._claim(Kind.SHARE, self._numbers[request], blocks)
        yield

    def free_blocks(self, pool: Any, blocks: Iterable[Any]) -> HookGenerator:
        if (request := self._claimant()) is not None:
            # A copy, as the engine has yet to use its iterator. It frees a table from the end.
            self._claim(Kind.RELEASE, self._numbers[request], list(copy.copy(blocks))[::-1])
        yield

    def reset_prefix_cache(self, pool: Any) -> HookGenerator:
        if (yield):
            self._entries.append(("reset",))


def _ticket(parameters: dict[str, Any]) -> str:
    """What a prefill instance's answer and the decode instance's request have in common."""
    return f"{parameters.get('remote_engine_id')} {parameters.get('remote_request_id')}"
