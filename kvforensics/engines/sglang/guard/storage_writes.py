"""HiCache's writes to its storage backend wait for the checker, on the thread that makes them.

Other servers read that storage, and their collectors would not know tainted KV when they met it.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvforensics.engines.common import wrap
from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.engines.sglang.guard.stores import TaintOrder
from kvforensics.probe.guard.output_guard import Output

_MAX_STOPPED = 64
_TOKEN_BYTES = 8


@dataclass(frozen=True)
class WriteOrder:
    """For the writes that were queued up to this fence."""

    queued_at: int


class HeldStorageWrites:
    """A write that is left out counts as a failed one, which SGLang expects of any backend."""

    def __init__(self, guard: SchedulerGuard, controllers: list[Any], wait_seconds: float) -> None:
        self._guard = guard
        self._wait_seconds = wait_seconds
        self._queued: deque[tuple[int, int]] = deque()  # the fence at the time, and the operation's id, which rises
        self._checked_id = -1
        self._checked = threading.Condition()
        self._stopped: deque[tuple[bytes, int]] = deque(maxlen=_MAX_STOPPED)  # token ids, and the first wrong position
        guard.handlers[TaintOrder].append(self._taint)
        guard.handlers[WriteOrder].append(self._release)
        for controller in controllers:
            wrap(controller, "write_storage", self._write_storage)
            wrap(controller, "_page_backup", self._page_backup)

    def _write_storage(self, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        operation_id = original(*args, **kwargs)
        guard = self._guard
        order = WriteOrder(guard.fence)
        if guard.outputs and not (self._queued and self._queued[-1][0] == guard.fence):
            guard.outputs.guard.hold(Output(guard.next_fence(), (), (), (), lambda _: guard.broadcast(order)))
        self._queued.append((guard.fence, operation_id))
        return operation_id

    def _taint(self, order: TaintOrder) -> None:
        with self._checked:
            self._stopped.append((_as_bytes(order.token_ids), order.position))

    def _release(self, order: WriteOrder) -> None:
        with self._checked:
            while self._queued and self._queued[0][0] <= order.queued_at:
                self._checked_id = self._queued.popleft()[1]
            self._checked.notify_all()

    def _page_backup(self, original: Callable[[Any], None], /, operation: Any) -> None:
        with self._checked:
            # The guard itself gives up after one wait. The second is for the scheduler to pass that on.
            if not self._checked.wait_for(lambda: operation.id <= self._checked_id, 2 * self._wait_seconds):
                return
            stopped = list(self._stopped)
        if not stopped or not _is_tainted(_as_bytes(operation.token_ids), stopped):
            original(operation)


def _as_bytes(token_ids: Any) -> bytes:
    return np.asarray(token_ids, np.int64).tobytes()


def _is_tainted(written: bytes, stopped: list[tuple[bytes, int]]) -> bool:
    """A write has one tree node's tokens, but not their positions. So any place that reaches a wrong one counts."""
    return any(
        token_ids.find(written, max(0, (position + 1) * _TOKEN_BYTES - len(written))) >= 0
        for token_ids, position in stopped
    )
