"""Holds the saves of the external caches, which copy straight from the device.

SGLang is told that a held save is in flight, so it keeps the radix node locked. One that is dropped counts as failed.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from kvforensics.engines.common import wrap
from kvforensics.engines.sglang.guard.held_saves import HeldSaves
from kvforensics.engines.sglang.guard.prefix_cache import TaintedPages
from kvforensics.errors import describe_error, warn


def attach(saves: HeldSaves, cache: Any, tainted: TaintedPages | None) -> None:
    def unlock(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if tainted:  # a tainted node is still locked for its save when its eviction is ordered
            tainted.note_unlock()
        return original(*args, **kwargs)

    wrap(cache, "dec_lock_ref", unlock)
    if hasattr(cache, "lmcache_connector"):
        LMCacheSaves(saves, cache)
    elif hasattr(cache, "flexkv_connector"):
        FlexKVSaves(saves, cache)
    elif hasattr(cache, "init_cache_linker"):

        def attach_at_run_time(original: Callable[[Any], None], /, linker: Any) -> None:
            original(linker)
            LinkerSaves(saves, linker)

        wrap(cache, "init_cache_linker", attach_at_run_time)
        if cache.linker is not None:
            LinkerSaves(saves, cache.linker.cache_linker)


@dataclass
class _HeldStore:
    """In the place of an `LMCacheStoreOperation`."""

    request_id: str
    submit: Callable[[], Any]
    operation: Any = None  # LMCache's own, if it was submitted
    is_held: bool = True

    @property
    def future(self) -> Any:
        """At shutdown SGLang waits for it, and ignores errors."""
        return self.operation and self.operation.future

    def query(self) -> bool:
        return not self.is_held and (self.operation is None or bool(self.operation.query()))


class LMCacheSaves:
    def __init__(self, saves: HeldSaves, cache: Any) -> None:
        self._saves = saves
        self._concluded: deque[tuple[_HeldStore, bool]] = deque()
        wrap(cache.lmcache_connector, "submit_store", self._submit_store)
        wrap(cache.lmcache_connector, "complete_store", self._complete_store)
        wrap(cache, "check_hicache_events", self._check_hicache_events)

    def _submit_store(
        self, original: Callable[..., Any], /, request_id: str, token_ids: Any, slots: list[Tensor], **options: Any
    ) -> _HeldStore:
        store = _HeldStore(request_id, partial(original, request_id, token_ids, slots, **options))
        self._saves.hold(slots, lambda may_save: self._concluded.append((store, may_save)))
        return store

    def _check_hicache_events(self, original: Callable[[], None], /) -> None:
        """A submission is a collective of all pipeline stages, so it must wait until the order has been passed on."""
        while self._concluded:
            store, may_save = self._concluded.popleft()
            store.is_held = False
            try:
                store.operation = store.submit() if may_save else None
            except Exception as error:
                warn(f"LMCache refused a save that the guard had held ({describe_error(error)})")
        original()

    def _complete_store(self, original: Callable[..., bool], /, store: _HeldStore, **options: Any) -> bool:
        return store.operation is not None and original(store.operation, **options)


class FlexKVSaves:
    def __init__(self, saves: HeldSaves, cache: Any) -> None:
        self._saves = saves
        self._cache = cache
        wrap(cache.flexkv_connector, "store_kv", self._store_kv)
        wrap(cache, "reset", self._reset)

    def _reset(self, original: Callable[[], None], /) -> None:
        self._saves.drop_all()
        original()

    def _store_kv(self, original: Callable[..., int], /, handle: Any, token_ids: list[int], kv_indices: Tensor) -> int:
        if handle in self._cache._inflight_store_nodes:  # its id is in use again, and SGLang would lose the first lock
            return -1
        slots = kv_indices.to("cpu", copy=True)  # it is a view of the request's row, which is about to be reused
        store = partial(original, handle=handle, token_ids=token_ids, kv_indices=slots)
        self._saves.hold([slots], partial(self._conclude, handle, store))
        return 0  # a task's id, of which SGLang reads only the sign

    def _conclude(self, handle: Any, store: Callable[[], int], may_save: bool) -> None:
        locked = self._cache._inflight_store_nodes
        if handle not in locked:  # an abort has unlocked its node
            return
        if not may_save or store() < 0:
            self._cache.dec_lock_ref(locked.pop(handle))


class LinkerSaves:
    """Its offloads to a store, and the KV that it publishes for its peers to read."""

    def __init__(self, saves: HeldSaves, linker: Any) -> None:
        self._saves = saves
        self._was_queued: deque[bool] = deque()  # for each concluded offload whose result SGLang has not taken
        wrap(linker, "offload", self._offload)
        wrap(linker, "num_completed_offloads", self._num_completed_offloads)
        wrap(linker, "pop_completed_offload", self._pop_completed_offload)
        wrap(linker, "publish_inserted_kv", self._publish_inserted_kv)
        wrap(linker, "reset", self._reset)
        wrap(linker, "close", self._reset)

    def _hold(self, transfers: list[Any], conclude: Callable[[bool], None]) -> None:
        self._saves.hold([transfer.device_indices for transfer in transfers], conclude)

    def _reset(self, original: Callable[[], None], /) -> None:
        """SGLang unlocks the nodes of all saves, and forgets them."""
        self._saves.drop_all()
        self._was_queued.clear()
        original()

    def _offload(self, original: Callable[..., bool], /, transfers: list[Any], **options: Any) -> bool:
        self._hold(transfers, lambda may_save: self._was_queued.append(may_save and original(transfers, **options)))
        return True

    def _num_completed_offloads(self, original: Callable[[], int], /) -> int:
        """Results are taken in order, so a dropped offload waits for those before it."""
        completed = original()
        for count, was_queued in enumerate(self._was_queued):
            if was_queued and not completed:
                return count
            completed -= was_queued
        return len(self._was_queued)

    def _pop_completed_offload(self, original: Callable[[], bool], /) -> bool:
        return self._was_queued.popleft() and original()

    def _publish_inserted_kv(self, original: Callable[..., Any], /, transfers: list[Any]) -> Future[None]:
        published: Future[None] = Future()

        def conclude(may_save: bool) -> None:
            if may_save and (future := original(transfers)) is not None:
                future.add_done_callback(lambda _: published.set_result(None))
            else:
                published.set_result(None)

        self._hold(transfers, conclude)
        return published
