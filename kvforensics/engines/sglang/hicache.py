"""HiCache: copies of KV between the device and host memory."""

from collections import deque
from functools import partial
from typing import Any

from torch import Tensor

from kvforensics.engines.common import host_pool
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe


class HiCacheRecorder:
    def __init__(self, probe: Probe, controller: Any, device_pools: dict[int, KVPool]) -> None:
        """Our pools are keyed by the `id()` of the engine's."""
        self._probe = probe
        self._controller = controller
        self._device_pools = device_pools
        group = controller.mem_pool_host
        pairs = [(group, controller.mem_pool_device)]
        if hasattr(group, "entry_map"):
            pairs = [(entry.host_pool, entry.device_pool) for entry in (group.anchor_entry, *group.entry_map.values())]
        # Only a device pool's first host pool counts: an indexer's and a draft's use the same slots.
        hosts = {id(device): host for host, device in reversed(pairs) if id(device) in device_pools}
        if len(hosts) != len(device_pools):
            raise LookupError("a device pool has no host pool")
        self._host_pools: dict[int, KVPool] = {}
        for device_id, host in hosts.items():
            self._host_pools[id(host)] = probe.add_pool(host_pool(device_pools[device_id], int(host.size)))
        self._allocated: deque[tuple[KVPool, Tensor]] = deque()

    def note_allocation(self, host: Any, slots: Tensor | None) -> None:
        """May run on any thread. A storage backend fills host slots unseen, so their content becomes unknown."""
        if slots is not None and id(host) in self._host_pools and self._controller.enable_storage:
            self._allocated.append((self._host_pools[id(host)], slots.clone()))

    def _mark_unknown(self, pool: KVPool, slots: Array) -> None:
        self._probe.record_pages(Kind.OVERLAY, pool, 0, (slots[:: pool.page] // pool.page).tolist())

    def poll(self) -> None:
        while self._allocated:
            pool, slots = self._allocated.popleft()
            self._probe.source.d2h_queue.submit([slots], partial(self._mark_unknown, pool))
        self._probe.copies.poll()

    def copy(self, transfers: list[Any], finish_event: Any, to_host: bool) -> None:
        self.poll()
        for transfer in transfers:
            host = self._host_pools.get(id(transfer.host_pool))
            device = self._device_pools.get(id(transfer.device_pool))
            if host and device and len(transfer.host_indices):
                on_device = device, transfer.device_indices
                on_host = host, transfer.host_indices
                source, target = (on_device, on_host) if to_host else (on_host, on_device)
                self._probe.copies.record_async_copy(*source, *target, finish_event)
