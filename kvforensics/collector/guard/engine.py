"""The collector's end of one engine's guard."""

from collections import deque

from cachetools import FIFOCache

from kvforensics.collector.guard.rank import GuardedRank, Suspect
from kvforensics.events.guard import Eviction, Hello, Passed, StopOrder
from kvforensics.events.guard_channel import GuardChannel

_MAX_ORDERS = 1 << 16  # that a guard has not taken, or not answered


class GuardedEngine:
    """Its ranks may record fences before its guard has connected."""

    def __init__(self) -> None:
        self.ranks: list[GuardedRank] = []
        self.hello: Hello | None = None
        self.channel: GuardChannel | None = None
        self.unanswered: FIFOCache[int, Suspect] = FIFOCache(_MAX_ORDERS)  # by the order's serial
        self._orders: deque[StopOrder | Eviction] = deque()
        self._has_lost_orders = False
        self._serial = 0
        self._passed = Passed(0, 0)

    def stop(self, suspect: Suspect, fence: int) -> None:
        self._serial += 1
        self.unanswered[self._serial] = suspect
        self.order(StopOrder(self._serial, suspect.request_id, fence, suspect.reason, suspect.position))

    def order(self, order: StopOrder | Eviction) -> None:
        if len(self._orders) < _MAX_ORDERS:
            self._orders.append(order)
        else:
            self._has_lost_orders = True

    def publish(self) -> None:
        if self.channel is None or self.hello is None:
            return
        self.channel.flush()
        if self.channel.unsent:
            return
        self.channel.unsent += self._orders
        self._orders.clear()
        if self._has_lost_orders:
            self._has_lost_orders = False
            for rank in self.ranks:
                rank.gap_fence = rank.fence
        if len(self.ranks) >= self.hello.ranks:
            passed = Passed(min(rank.fence for rank in self.ranks), max(rank.gap_fence for rank in self.ranks))
            if passed.fence > self._passed.fence:
                self._passed = passed
                self.channel.unsent.append(passed)
        self.channel.flush()
