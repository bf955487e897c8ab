"""One pool's part of a step's sheet, on its way to the device and back."""

import struct

import numpy as np
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata, HostTables
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.d2h_queue import DeviceToHostQueue
from kvforensics.probe.device.ring_allocator import Lease
from kvforensics.probe.step.encoder import Landed
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.shadow_table import Plan, Shadow

_UNFORESEEN = 1 << 20  # entries that a step may change, beyond those of new requests and tokens


class Section:
    """After what `orders` lays out come the fingerprints of the writes, and their flags for NaN."""

    def __init__(
        self,
        at: int,
        tables: AttentionMetadata,
        tokens: Tensor | None,
        positions: Tensor | None,
        shadow: Shadow,
        plan: Plan,
        witness: Fingerprinter,
    ) -> None:
        self._given: tuple[AttentionMetadata, Tensor | None, Tensor | None] | None = tables, tokens, positions
        self._at, self._shadow, self._plan, self._witness = at, shadow, plan, witness
        self._pool, self._unit, self._read = tables.pool, tables.unit, tables.read
        rows = self._rows = plan.columns.shape[1]
        writes = rows if tables.writes is None else tables.writes.numel()
        self._bounds = at + kernel_args.WORDS + kernel_args.COLUMNS * rows
        self._writes = self._bounds + rows + 1
        self._tokens = self._writes + writes
        self._positions = self._tokens + (0 if tokens is None else tokens.numel())
        self._sums = self._positions + (0 if positions is None else positions.numel())
        self._hasher = witness.before_writes(tables.pool)
        self._seen = writes if self._hasher else 0
        self._raw: list[Array] = []
        self.stop = self._sums + 2 * self._seen
        self.log_room = min(plan.total, plan.fresh + writes + _UNFORESEEN)

    def job(self, sheet: Lease, log: Lease) -> kernel_args.DiffTablesJob:
        """Write the order. From here on the engine's tensors are not held."""
        assert self._given is not None
        plan, given, self._given = self._plan, self._given, None
        job = kernel_args.DiffTablesJob(
            *given, plan.columns[1], plan.widest, sheet.twin, self._at, self._shadow.space.device, log.host
        )
        order, columns = kernel_args.order(job, self.log_room), self._at + kernel_args.WORDS
        struct.pack_into(f"{len(order)}q", sheet.array.data, 8 * self._at, *order)
        sheet.array[columns : columns + plan.columns.size] = plan.columns.ravel()
        return job

    def look_at_writes(self, sheet: Lease, d2h_queue: DeviceToHostQueue) -> None:
        if (hasher := self._hasher) and self._seen:
            hasher.work.fingerprint(hasher, sheet.twin, self._writes, self._seen, self._sums)
            if self._witness.keeps_tensors and self._pool.has_raw:
                d2h_queue.submit([hasher.raw(sheet.twin[self._writes : self._tokens])], self._raw.append)

    def inputs(self, words: Array) -> tuple[Array, Array, Array]:
        """The step's tokens, positions and bounds, which the first section has."""
        return (
            words[self._tokens : self._positions],
            words[self._positions : self._sums],
            words[self._bounds : self._writes],
        )

    def landed(self, words: Array, log: Array) -> Landed | None:
        """None if the device had more to report than it had room for."""
        places, rooms, _, firsts, stops, newest, newest_places = words[
            self._at + kernel_args.WORDS : self._bounds
        ].reshape(kernel_args.COLUMNS, -1)
        logged = int(words[self._at + kernel_args.LOGGED])
        if logged > self.log_room or np.count_nonzero(stops > (rooms if self._unit == 1 else rooms * self._unit)):
            return None
        edits = self._shadow.landed(self._plan, log[:logged], newest_places, newest)
        tables = HostTables(self._pool, self._shadow.space.host, places, firsts, stops, self._unit, newest, edits)
        writes, nans = words[self._writes : self._tokens], self._sums + self._seen
        fingerprints = [words[self._sums : nans], words[nans : self.stop], *self._raw] if self._hasher else []
        return Landed(tables, writes, self._pool.slots_at(writes), self._read, fingerprints)
