"""The guard's part in one scheduler process. Every rank records fences and obeys orders; one also holds the output."""

import secrets
import time
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from kvforensics.engines.common import lru_put
from kvforensics.engines.sglang.guard.orders import (
    AbortOrder,
    FenceOrder,
    Orders,
    abort_exactly,
    pool_part,
)
from kvforensics.engines.sglang.guard.outputs import HeldOutputs
from kvforensics.engines.sglang.guard.prefix_cache import TaintedPages
from kvforensics.engines.sglang.guard.radix_trees import radix_tree
from kvforensics.events.guard import Eviction
from kvforensics.events.runs import expand
from kvforensics.probe.guard.errors import surviving_errors
from kvforensics.probe.guard.fences import FenceRecorder
from kvforensics.probe.guard.output_guard import Abort
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.source import EventSource

# While one rank sleeps, the others wait for it in a collective, and cannot pass their last step's results on.
_AWAKE_SECONDS = 0.25
_LAST_RESULTS_SECONDS = 5.0


class SchedulerGuard:
    """The fence rises when a step is launched, and again when its result has been processed."""

    def __init__(self, scheduler: Any, rank: Rank, guard_id: str, outputs: HeldOutputs | None) -> None:
        self.scheduler = scheduler
        self.outputs = outputs
        self.fence = 1
        self.reqs: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # the latest with each id
        self.tainted = TaintedPages(scheduler, tree) if (tree := radix_tree(scheduler.tree_cache)) else None
        # By the order's class. They run on every rank, the last to be added first.
        self.handlers: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)
        self.handlers[AbortOrder].append(self._abort)
        self.handlers[Eviction].append(self._evict)
        self.handlers[FenceOrder].append(lambda _: self.raise_fence())
        # On the rank that holds the output, each may add an order for an abort, also of a request that has ended.
        self.abort_translators: list[Callable[[Abort], object | None]] = []
        self.on_arrival: list[Callable[[Any], None]] = []  # called with each `Req` that is queued
        self._id = guard_id
        self._is_pipelined = rank.stages > 1
        self._fences: FenceRecorder | None = None
        self._step_fences: OrderedDict[int, int] = OrderedDict()  # by `forward_iter`, until the result is processed
        self.result_fence = 0  # that of the step whose result is being processed
        self._least_fence = 0  # a request's later output must not wait for an earlier fence
        self._awaited_fence = 0
        self._fence_at_last_turn = 0
        self._awake_until = 0.0
        self._broadcasts: deque[object] = deque()
        self._cache_key = secrets.token_hex(8)

    # Fences

    def start_recording(self, source: EventSource) -> None:
        self._fences = FenceRecorder(source, self._id)
        self._record_fence()

    def end_recording(self) -> None:
        self._fences = None

    def raise_fence(self) -> None:
        """All ranks must call this at the same points."""
        self.fence += 1
        self._awake_until = time.monotonic() + _AWAKE_SECONDS
        self._record_fence()

    def _record_fence(self) -> None:
        if self._fences:
            self._fences.record(self.fence)

    def after_step(self) -> None:
        self.raise_fence()
        if self.outputs and not self._is_pipelined:
            lru_put(self._step_fences, self.scheduler.forward_ct, self.fence)

    def before_result(self, batch: Any) -> None:
        """With overlap, the next step has been launched by now. This one's tokens need not wait for it."""
        self.result_fence = self._step_fences.pop(batch.forward_iter, self.fence)

    def after_result(self) -> None:
        self.result_fence = 0
        self.raise_fence()

    def next_fence(self) -> int:
        """For output to wait for. It follows all that has been recorded so far, and comes even if no step does."""
        self._awaited_fence = self.fence + 1
        return self._awaited_fence

    @property
    def must_stay_awake(self) -> bool:
        guard = self.outputs and self.outputs.guard
        has_work = guard and (guard.is_holding or guard.orders or self._broadcasts)
        return bool(has_work) or time.monotonic() < self._awake_until

    def close(self) -> None:
        """The loop has ended. A spawned process runs no `atexit` handler, so the held output would be lost."""
        self.raise_fence()
        if self._fences:
            self._fences.flush(_LAST_RESULTS_SECONDS)
        if self.outputs:
            self.outputs.guard.close()

    # Requests and their output

    def add_request(self, req: Any) -> None:
        self.reqs[req.rid] = req
        if self.outputs:
            self.outputs.request_of(req, self.fence)
        for listener in self.on_arrival:
            listener(req)

    def hold_batch(self, output: Any, reqs: list[Any]) -> None:
        assert self.outputs is not None
        requests = self.outputs.requests_of(reqs, self.fence)
        next_fence = self.next_fence()
        self._least_fence = max(self._least_fence, self.result_fence or next_fence)
        self.outputs.hold_batch(output, requests, self._least_fence, next_fence)

    def hold_abort(self, abort: Any, req: Any) -> None:
        assert self.outputs is not None
        self.outputs.hold_abort(abort, self.outputs.request_of(req, self.fence), self.next_fence())

    def miss_prefix_cache(self, req: Any) -> None:
        """Call before it is matched. It then shares KV only with others that had its key and were moved too."""
        req.extra_key = f"{self._cache_key} {req.extra_key!r}"

    def was_moved(self, extra_key: str | None) -> bool:
        """Whether `miss_prefix_cache` gave this key."""
        return (extra_key or "").startswith(self._cache_key)

    # Orders

    def broadcast(self, order: object) -> None:
        """From any thread of the rank that holds output. Each rank's `handlers` get it, after the guard's orders."""
        self._broadcasts.append(order)

    def take_orders(self) -> Orders | None:
        """Call after receiving requests. A retry among them then comes after the orders for its first attempt."""
        assert self.outputs is not None
        pending = self.outputs.guard.orders
        broadcasts = [self._broadcasts.popleft() for _ in range(len(self._broadcasts))]
        orders: list[object] = []
        while pending:
            order = pending.popleft()
            orders += self._orders_for(order, self.outputs) if isinstance(order, Abort) else [order]
        orders += broadcasts
        if self._awaited_fence > self.fence:
            self._awaited_fence = 0
            orders.append(FenceOrder())
        return Orders(orders, self._cache_key) if orders else None

    def _orders_for(self, abort: Abort, outputs: HeldOutputs) -> Iterator[object]:
        yield from filter(None, (translate(abort) for translate in self.abort_translators))
        request = abort.request
        client = request.address
        req = self.reqs.get(request.request_id)
        if req is not None and outputs.requests.get(req) is request and not client.has_ended:
            client.has_ended = True
            yield AbortOrder(request.request_id, abort.position)

    def obey(self, received: list[Orders]) -> None:
        """Call at each turn of the loop, before new requests are queued."""
        is_idle = self.fence == self._fence_at_last_turn
        for message in received:
            self._cache_key = message.cache_key
            for order in message.orders:
                for handler in reversed(self.handlers[type(order)]):
                    with surviving_errors("abort a request or evict its KV"):
                        handler(order)
        if self.tainted and not self.tainted.is_empty:
            with surviving_errors("evict KV"):
                self.tainted.evict_if_due(self.fence, is_idle, self.reqs.values())
        self._fence_at_last_turn = self.fence

    def _abort(self, order: AbortOrder) -> None:
        if (req := self.reqs.get(order.rid)) is not None:
            abort_exactly(self.scheduler, req)

    def _evict(self, eviction: Eviction) -> None:
        """Ranks number their slots alike, so one rank's finding evicts on all."""
        if self.tainted is None:
            return
        adders = {"": self.tainted.add, "window": self.tainted.add_window_slots, "state": self.tainted.add_states}
        if add := adders.get(pool_part(eviction)):
            add(torch.from_numpy(expand(np.array(eviction.runs, np.int64))).long())
