"""The collector's end of one engine's guard."""

from collections import deque

from cachetools import FIFOCache

from kvforensics.collector.guard.rank import ANY_FENCE, GuardedRank, Suspect
from kvforensics.events.guard import Doubt, Eviction, Hello, Passed, Report, StopOrder
from kvforensics.events.guard_channel import GuardChannel

_MAX_ORDERS = 1 << 16  # that a guard has not taken, or not answered


class GuardedEngine:
    """Its ranks may record fences before its guard has connected."""

    def __init__(self) -> None:
        self.ranks: list[GuardedRank] = []
        self.hello: Hello | None = None
        self.channel: GuardChannel | None = None
        self.unanswered: FIFOCache[int, Suspect] = FIFOCache(_MAX_ORDERS)  # by the order's serial
        self.unconfirmed = 0  # reports that were stored since the guard was last told
        self._orders: deque[StopOrder | Doubt | Eviction] = deque()
        self._serial = 0
        self._passed = Passed(0, 0)

    @property
    def has_all_ranks(self) -> bool:
        return self.hello is not None and len(self.ranks) >= self.hello.ranks

    def connect(self, hello: Hello, channel: GuardChannel) -> None:
        self.hello = hello
        self.channel = channel
        self.unconfirmed = 0
        self._passed = Passed(0, self._passed.gap_fence)

    def stop(self, suspect: Suspect, fence: int) -> None:
        self._serial += 1
        suspect.order = self._serial
        self.unanswered[self._serial] = suspect
        self.order(StopOrder(self._serial, suspect.request_id, fence, suspect.reason, suspect.position))

    def order(self, order: StopOrder | Doubt | Eviction) -> None:
        if len(self._orders) < _MAX_ORDERS:
            self._orders.append(order)
        else:
            self.begin_gap()

    def begin_gap(self) -> None:
        """An order may have been lost, so no request that is running now counts as checked."""
        for rank in self.ranks:
            rank.begin_gap()

    def is_contained(self, suspect: Suspect, answer: Report) -> bool:
        """Either nothing has left, or all that has is from before the read, and every rank has checked it."""
        if not answer.released_fence:
            return True
        progress = self._progress()
        was_in_gap = answer.arrived_after < progress.gap_fence or any(rank.has_new_gap for rank in self.ranks)
        is_checked = answer.released_fence <= progress.fence and not was_in_gap
        return is_checked and answer.released_fence < (suspect.first_fence or ANY_FENCE)

    def _progress(self) -> Passed:
        gap_fence = max([self._passed.gap_fence, *(rank.gap_fence for rank in self.ranks)])
        if not self.has_all_ranks:
            return Passed(self._passed.fence, gap_fence)
        return Passed(min((rank.fence for rank in self.ranks), default=0), gap_fence)

    def publish(self) -> None:
        if self.channel is None or self.hello is None:
            return
        self.channel.flush()
        if self.channel.unsent:
            return
        self.channel.unsent += self._orders
        self._orders.clear()
        progress = self._progress()
        if progress.fence > self._passed.fence:
            self._passed = progress
            self.channel.unsent.append(progress)
        self.channel.flush()
