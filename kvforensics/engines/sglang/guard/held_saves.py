"""A save to a store waits for the checker, as output does.

Other servers read that store, and their collectors would not know tainted KV when they met it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from kvforensics.engines.sglang.guard.scheduler import SchedulerGuard
from kvforensics.errors import describe_error, warn
from kvforensics.probe.guard.output_guard import Output


@dataclass(frozen=True)
class SaveOrder:
    """For the saves that were held up to this fence. It comes after the evictions for their steps."""

    held_at: int
    may_save: bool


class _Save(NamedTuple):
    held_at: int  # the current fence, which is the same on all ranks
    slots: Sequence[Tensor]
    conclude: Callable[[bool], None]


class HeldSaves:
    """Each rank holds the same saves, and concludes them at the same turn of the scheduler's loop."""

    def __init__(self, guard: SchedulerGuard) -> None:
        self._guard = guard
        self._saves: deque[_Save] = deque()
        guard.handlers[SaveOrder].append(self._conclude)

    def hold(self, slots: Sequence[Tensor], conclude: Callable[[bool], None]) -> None:
        """`conclude` is told whether to save, in the order of the calls. Until then, `slots` must stay locked."""
        guard = self._guard
        if guard.outputs and not (self._saves and self._saves[-1].held_at == guard.fence):
            fence = guard.next_fence()
            guard.outputs.guard.hold(Output(fence, (), (), (), partial(self._release, guard.fence, fence)))
        self._saves.append(_Save(guard.fence, slots, conclude))

    def drop_all(self) -> None:
        """Before a flush, which frees locked slots too."""
        self._conclude(SaveOrder(self._guard.fence, may_save=False))

    def _release(self, held_at: int, awaited_fence: int, _: object) -> None:
        assert self._guard.outputs is not None
        self._guard.broadcast(SaveOrder(held_at, self._guard.outputs.guard.may_save(awaited_fence)))

    def _conclude(self, order: SaveOrder) -> None:
        while self._saves and self._saves[0].held_at <= order.held_at:
            save = self._saves.popleft()
            try:
                save.conclude(order.may_save and not self._is_tainted(save.slots))
            except Exception as error:
                warn(f"a save that the guard had held failed ({describe_error(error)})")
                save.conclude(False)  # or its slots would stay locked

    def _is_tainted(self, slots: Sequence[Tensor]) -> bool:
        tainted = self._guard.tainted
        if tainted is None:  # without a radix tree, evictions are not kept, and nothing locks the slots
            return bool(slots)
        return not tainted.is_empty and any(map(tainted.holds_any, slots))
