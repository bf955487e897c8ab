"""A store gets a step's KV only once that step is checked.

Each save is taken out of its step's connector metadata and held like output, with its blocks pinned. A later step takes
it to the workers, or it is dropped if its request was stopped. The connector interface does not say what in the
metadata is a save, so each store has a subclass in `stores.py`.
"""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.guard.fences import FENCES_PER_STEP
from kvforensics.engines.vllm.guard.worker_saves import SAVES_ATTRIBUTE
from kvforensics.probe.guard.output_guard import Output, OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest

_USUAL_STEPS_HELD = 3


@dataclass(eq=False)
class Save:
    entry: Any  # the connector's own description of it
    request_ids: list[str]  # whose KV it has
    block_ids: Collection[int] = ()  # to pin, unless the connector does
    requests: list[GuardedRequest] = field(default_factory=list)
    late_from: int | None = None  # the fence from which its release counts as late. None once it has been


class HeldSaves(ABC):
    """For one of the scheduler's connectors. Call its methods on the engine's thread."""

    def __init__(self, connector: Any, scheduler: Any) -> None:
        self._connector = connector
        self._block_pool = scheduler.kv_cache_manager.block_pool
        self._metadata: Any = None  # of the last step
        self._held: set[Save] = set()
        self._released: deque[Save] = deque()  # the guard's thread appends to it
        wrap(connector, "build_connector_meta", self._build_connector_meta)
        wrap(connector, "has_pending_push_work", self._has_pending_push_work)

    @abstractmethod
    def _take(self, metadata: Any, scheduler_output: Any) -> Iterable[Save]:
        """The step's saves. The step must no longer make them."""

    def _start(self, saves: list[Save]) -> Any:
        """Returns the metadata with which the workers make these saves, if they have a part in it."""
        for save in saves:  # the workers copy these blocks before they begin a step that could reuse them
            self._unpin(save)
        return self._metadata_for(saves)

    def _drop(self, save: Save) -> None:
        self._unpin(save)

    def _metadata_for(self, saves: list[Save], *arguments: Any) -> Any:
        metadata = type(self._metadata)(*arguments)
        metadata.requests = [save.entry for save in saves]
        return metadata

    def _unpin(self, save: Save) -> None:
        self._block_pool.free_blocks(self._blocks(save.block_ids)[::-1])

    def _blocks(self, block_ids: Iterable[int]) -> list[Any]:
        return [block for block in map(self._block_pool.blocks.__getitem__, block_ids) if not block.is_null]

    def _build_connector_meta(self, original: Callable[[Any], Any], scheduler_output: Any, /) -> Any:
        self._metadata = original(scheduler_output)
        return self._metadata

    def _has_pending_push_work(self, original: Callable[[], bool], /) -> bool:
        """Keeps the engine stepping."""
        return bool(self._held) or original()

    def after_schedule(
        self, scheduler_output: Any, guard: OutputGuard, fence: int, requests: Mapping[str, GuardedRequest]
    ) -> None:
        """`fence` follows the step's forward pass."""
        for save in self._take(self._metadata, scheduler_output):
            self._block_pool.touch(self._blocks(save.block_ids))
            self._held.add(save)
            save.requests = [request for name in save.request_ids if (request := requests.get(name))]
            save.late_from = fence + _USUAL_STEPS_HELD * FENCES_PER_STEP
            self._hold(save, guard, fence)
        checked = []
        for save in self._take_released():
            # A store copies the blocks as they are now. A collector that is catching up may yet find them changed.
            if save.late_from is not None and fence > save.late_from:
                save.late_from = None
                self._hold(save, guard, fence - FENCES_PER_STEP)
            else:
                checked.append(save)
        if (saves := self._start_or_drop(checked)) is not None:
            setattr(self._metadata, SAVES_ATTRIBUTE, saves)

    def _hold(self, save: Save, guard: OutputGuard, fence: int) -> None:
        if unchecked := _unchecked(save):
            release = functools.partial(_release, self._released, save)
            guard.hold(Output(fence, unchecked, [0] * len(unchecked), (), release))
        else:
            self._released.append(save)

    def _take_released(self) -> list[Save]:
        released = [self._released.popleft() for _ in range(len(self._released))]
        return [save for save in released if save in self._held]  # the others have been dropped

    def start_released(self) -> Any:
        """Between steps. Only of the requests whose last output has left, as their release has been checked too."""
        ready = []
        for save in self._take_released():
            if _unchecked(save):
                self._released.append(save)
            else:
                ready.append(save)
        return self._start_or_drop(ready)

    def _start_or_drop(self, released: list[Save]) -> Any:
        """Returns metadata that the workers must get before any later step, or None."""
        checked = []
        for save in released:
            self._held.remove(save)
            if save.requests and not any(request.stop_reason for request in save.requests):
                checked.append(save)
            else:
                self._drop(save)
        return self._start(checked) if checked else None

    def drop_held(self) -> None:
        while self._held:
            self._drop(self._held.pop())


def _unchecked(save: Save) -> list[GuardedRequest]:
    return [request for request in save.requests if not (request.is_done or request.stop_reason)]


def _release(released: deque[Save], save: Save, stopped: Collection[GuardedRequest]) -> None:
    released.append(save)
