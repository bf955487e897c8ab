"""Holds the saves of all of an engine's stores."""

import sys
import weakref
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from kvforensics.engines.common import cannot_guard, wrap
from kvforensics.engines.vllm.connectors import parts_of, setup_of
from kvforensics.engines.vllm.guard import worker_saves
from kvforensics.engines.vllm.guard.saves import HeldSaves
from kvforensics.engines.vllm.guard.stores import SAVES
from kvforensics.engines.vllm.held_stores import held_store
from kvforensics.probe.guard.errors import surviving_errors
from kvforensics.probe.guard.output_guard import OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest

_NO_WORKER = "a worker outside `capture` saves KV before it is checked; run all of a replica's ranks under `capture`"


class StoreSaves:
    """Call its methods on the engine's thread."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._saves: dict[int, HeldSaves] = {}  # by the connector's index within a MultiConnector
        self._finished = weakref.WeakValueDictionary[str, GuardedRequest]()  # they may yet save their last blocks
        scheduler = core.scheduler
        connectors = parts_of(scheduler.connector) if scheduler.connector else []
        stores = {index: store for index, each in enumerate(connectors) if (store := held_store(setup_of(each)))}
        if not stores:
            return
        # A lambda is sent by value, so a worker that cannot import this package can run it too.
        if not all(core.collective_rpc(lambda _: "kvforensics" in sys.modules)):
            cannot_guard(_NO_WORKER)
            return
        for index, store in stores.items():
            core.collective_rpc(worker_saves.start_saver, args=(index, store))
            self._saves[index] = SAVES[store](connectors[index], scheduler)
        wrap(scheduler, "reset_prefix_cache", self._reset_prefix_cache)

    def after_schedule(
        self, scheduler_output: Any, guard: OutputGuard, fence: int, live: dict[str, GuardedRequest]
    ) -> None:
        for saves in self._saves.values():
            with surviving_errors("hold a store's saves"):  # a save that has been taken from its step is then lost
                saves.after_schedule(scheduler_output, guard, fence, ChainMap(live, self._finished))

    def free_request(self, guarded: GuardedRequest) -> None:
        if self._saves:
            self._finished[guarded.request_id] = guarded

    def save_now(self) -> None:
        """The saves that are checked, for when no step may follow."""
        for index, saves in self._saves.items():
            with surviving_errors("save checked KV to a store"):
                if (metadata := saves.start_released()) is not None:
                    self._core.collective_rpc(worker_saves.save_now, args=(index, metadata))

    def _reset_prefix_cache(self, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        """It fails while a block is pinned, and the cache's memory may be given up next."""
        self.save_now()
        for saves in self._saves.values():
            saves.drop_held()
        return original(*args, **kwargs)
