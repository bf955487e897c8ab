"""Copies slots' bytes to the host: of every write with `--tensors all`, for a finding, or for a snapshot."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.model import SKIPPED_TENSORS, Event, Kind
from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.step.pool_state import PoolState
from kvforensics.probe.transport.source import EventSource

_TENSOR_EVENT_BYTES = 1 << 24


class RawKVCopier:
    def __init__(
        self, source: EventSource, stream: Callable[[], AbstractContextManager[Any]], pools: Mapping[KVPool, PoolState]
    ) -> None:
        self.keeps_all = source.settings.tensors == "all"
        self._source = source
        self._stream = stream
        self._pools = pools

    def send_written(self, pool: KVPool, step: int, slots: Array, digests: Array, raw_kv: list[Array]) -> None:
        """`raw_kv` is empty if the slots are too large to copy."""
        kept = slots != pool.trash
        if raw_kv:
            self._send(pool, step, slots[kept], digests[kept], raw_kv[0][kept])
        else:
            self._emit_skipped(pool, int(np.count_nonzero(kept)))

    def _gather(self, pool: KVPool, hasher: SlotHasher, slots: Array) -> tuple[Tensor, Tensor]:
        rows = hasher.gather(upload(pool.indices_of(slots), hasher.device))
        digests, _ = hasher.digest(rows)
        return digests, rows.view(torch.uint8)

    def read(self, pool: KVPool, slots: Array) -> tuple[Array, Array]:
        """The slots' digests and bytes. This synchronizes with the device, so it is only for snapshots."""
        state = self._pools[pool]
        if pool.kv is None or not pool.can_copy_raw or state.asleep:
            raise LookupError("the pool's bytes cannot be read")
        with self._stream():
            hasher = state.hasher or SlotHasher(pool.kv, self._source.settings.seed)
            digests, raw_kv = self._gather(pool, hasher, slots)
            return digests.cpu().numpy(), raw_kv.cpu().numpy()

    def fetch(self, pool: KVPool, step: int, slots: Array) -> None:
        """Send the raw KV that the collector has asked for. The collector counts what does not arrive as skipped."""
        state = self._pools[pool]
        if state.hasher is None or not pool.can_copy_raw or state.asleep:
            return
        slots = pool.shape.stored_here(slots)
        slots_per_event = max(1, _TENSOR_EVENT_BYTES // state.hasher.slot_bytes)
        for start in range(0, len(slots), slots_per_event):
            chunk = slots[start : start + slots_per_event]
            with self._stream():
                tensors = self._gather(pool, state.hasher, chunk)
                self._source.d2h_queue.submit(tensors, partial(self._send, pool, step, chunk))

    def _send(self, pool: KVPool, step: int, slots: Array, digests: Array, raw_kv: Array) -> None:
        slots_per_event = max(1, _TENSOR_EVENT_BYTES // raw_kv.shape[1])
        for start in range(0, len(slots), slots_per_event):
            chunk = slice(start, start + slots_per_event)
            event = Event(Kind.TENSOR, pool=pool.number, step=step, time=time.time(), runs=to_runs(slots[chunk]))
            event.digests = digests[chunk]
            event.blob = raw_kv[chunk].tobytes()
            if not self._source.try_send(event) and self.keeps_all:
                self._emit_skipped(pool, len(slots[chunk]))

    def _emit_skipped(self, pool: KVPool, count: int) -> None:
        if count:
            self._source.emit(Event(Kind.SKIPPED, pool=pool.number, stop=count, ref=SKIPPED_TENSORS))
