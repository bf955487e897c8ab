"""HiCache's writes to its storage backend are held on the thread that makes them.

They copy from the host tier, so they are told from tainted ones by their tokens, not by their slots.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvforensics.engines.common import wrap
from kvforensics.engines.sglang.guard.held_saves import HeldSaves
from kvforensics.engines.sglang.guard.orders import AbortOrder
from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.engines.sglang.guard.stopped_prefixes import MAX_PREFIXES
from kvforensics.engines.sglang.guard.stores import TaintOrder

# Each write is compared with every stop that is kept. One fault may stop a whole batch, so all recent ones are.
_OLD_STOPS = 64
_RECENT_SECONDS = 300.0
_TOKEN_BYTES = 8


class _Stop(NamedTuple):
    token_ids: bytes
    position: int  # the first wrong one
    time: float


class HeldStorageWrites:
    """A write that is left out counts as a failed one, which SGLang expects of any backend."""

    def __init__(self, guard: SchedulerGuard, saves: HeldSaves, controllers: list[Any], wait_seconds: float) -> None:
        self._saves = saves
        self._wait_seconds = wait_seconds
        self._concluded_id = -1  # an operation's id rises
        self._refused_id = -1
        self._concluded = threading.Condition()
        self._stops: deque[_Stop] = deque(maxlen=MAX_PREFIXES)
        guard.handlers[TaintOrder].append(self._taint)
        for controller in controllers:
            wrap(controller, "write_storage", self._write_storage)
            wrap(controller, "_page_backup", self._page_backup)

    def _write_storage(self, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        operation_id = original(*args, **kwargs)
        self._saves.hold((), partial(self._conclude, operation_id))
        return operation_id

    def _taint(self, order: TaintOrder) -> None:
        with self._concluded:
            self._stops.append(_Stop(_as_bytes(order.token_ids), order.position, time.monotonic()))

    def _conclude(self, operation_id: int, may_save: bool) -> None:
        with self._concluded:
            self._concluded_id = operation_id
            if not may_save:
                self._refused_id = operation_id
            self._concluded.notify_all()

    def _page_backup(self, original: Callable[[Any], None], /, operation: Any) -> None:
        with self._concluded:
            # The guard itself gives up after one wait. The second is for the scheduler to pass that on.
            self._concluded.wait_for(lambda: operation.id <= self._concluded_id, 2 * self._wait_seconds)
            if not self._refused_id < operation.id <= self._concluded_id:
                return
            while len(self._stops) > _OLD_STOPS and self._stops[0].time < time.monotonic() - _RECENT_SECONDS:
                self._stops.popleft()
            stops = list(self._stops)
        if not stops or not _is_tainted(_as_bytes(operation.token_ids), stops):
            original(operation)


def end_offloads_at_abort(guard: SchedulerGuard, manager: Any) -> None:
    """On a decode server. The steps in flight give a stopped request more tokens than its `TaintOrder` has."""
    aborted: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_abort(order: AbortOrder) -> None:
        if (req := guard.reqs.get(order.rid)) is not None:
            aborted.add(req)

    guard.handlers[AbortOrder].append(note_abort)
    wrap(manager, "offload_kv_cache", lambda original, req: req not in aborted and original(req))


def _as_bytes(token_ids: Any) -> bytes:
    return np.asarray(token_ids, np.int64).tobytes()


def _is_tainted(written: bytes, stops: list[_Stop]) -> bool:
    """A write has one tree node's tokens, but not their positions. So any place that reaches a wrong one counts."""
    return any(
        stop.token_ids.find(written, max(0, (stop.position + 1) * _TOKEN_BYTES - len(written))) >= 0 for stop in stops
    )
