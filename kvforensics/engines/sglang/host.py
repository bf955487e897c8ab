"""The host tier. Its bytes are not looked at: a wrong one shows when it is loaded back to the device."""

from collections import deque
from functools import partial
from typing import Any

from torch import Tensor

from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe


class HostTier:
    def __init__(self, probe: Probe, controller: Any, devices: dict[int, KVPool]) -> None:
        """`devices` has our pools by the `id` of the engine's."""
        self._probe, self._controller, self._devices = probe, controller, devices
        group = controller.mem_pool_host
        pairs = [(group, controller.mem_pool_device)]
        if hasattr(group, "entry_map"):
            pairs = [(entry.host_pool, entry.device_pool) for entry in (group.anchor_entry, *group.entry_map.values())]
        # An indexer's and a draft's host pools follow the first one's slots.
        firsts = {id(device): host for host, device in reversed(pairs) if id(device) in devices}
        if len(firsts) != len(devices):
            raise LookupError("a device pool has no host pool")
        self._hosts: dict[int, KVPool] = {}
        for key, host in firsts.items():
            name, page = f"{devices[key].name}-host", devices[key].page
            self._hosts[id(host)] = probe.add_pool(KVPool(name, int(host.size), page, page))
        self._allocated: deque[tuple[KVPool, Tensor]] = deque()

    def allocated(self, host: Any, slots: Tensor | None) -> None:
        """May run on any thread. Storage fills host slots out of our sight, so their old stamps cannot be trusted."""
        if slots is not None and id(host) in self._hosts and self._controller.enable_storage:
            self._allocated.append((self._hosts[id(host)], slots.clone()))

    def _forget(self, pool: KVPool, slots: Array) -> None:
        self._probe.record_pages(Kind.OVERLAY, pool, 0, (slots[:: pool.page] // pool.page).tolist())

    def poll(self) -> None:
        while self._allocated:
            pool, slots = self._allocated.popleft()
            self._probe.source.d2h_queue.submit([slots], partial(self._forget, pool))
        self._probe.copies.poll()

    def copy(self, transfers: list[Any], done: Any, to_host: bool) -> None:
        self.poll()
        for each in transfers:
            host, device = self._hosts.get(id(each.host_pool)), self._devices.get(id(each.device_pool))
            if host and device and len(each.host_indices):
                ends = (device, each.device_indices), (host, each.host_indices)
                self._probe.copies.started(*ends[not to_host], *ends[to_host], done)
