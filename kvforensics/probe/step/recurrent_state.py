"""A recurrent state: one slot that stands for a whole context, and whose stamp advances.

A step reads it at the position before the step's first token, and then writes it at that of its last.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.model import DISCARDED, TOKENS_REPEATED, Event, Kind
from kvforensics.events.runs import Array, single, to_runs
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.recorder import StepInputs
from kvforensics.probe.transport.source import EventSource


class StateIndices(NamedTuple):
    """One value a request, on the device. Its step takes the state from `starts` tokens to `stops`."""

    origins: Tensor  # where it finds the state
    slots: Tensor  # and where it leaves it
    starts: Tensor
    stops: Tensor
    checkpoints: Tensor  # where the step also saves a state for the prefix cache; the trash slot for nowhere
    checkpoint_stops: Tensor
    unchecked_rows: int  # in so many first rows, the kernel starts a new request from whatever its slot holds


def state_pool(name: str, slots: int, parts: list[Tensor]) -> KVPool:
    """Each part is indexed by slot. They are taken as bytes, as they differ in type. Slot 0 is padding."""
    in_memory_order = [part.permute(0, *sorted(range(1, part.ndim), key=part.stride)[::-1]) for part in parts]
    kv = LayeredKV([[part.view(torch.uint8) for part in in_memory_order]], torch.uint8)
    return KVPool(name, slots, 1, 1, kv, trash=0, window=1, usable_slots=slots - 1, recurrent=True)


class RecurrentStateRecorder:
    def __init__(self, source: EventSource, witness: Fingerprinter, pool: KVPool, holds_checkpoints: bool) -> None:
        """`holds_checkpoints`: whether the adapter reports a request's claim on the slot of its checkpoint."""
        self._source, self._witness, self.pool, self._holds_checkpoints = source, witness, pool, holds_checkpoints
        self._cleared = np.ones(pool.slots, np.bool_)
        # By slot, the request and length of the last step. A step that only goes on from there needs no table.
        self._requests, self._lengths = np.zeros(pool.slots, np.int64), np.zeros(pool.slots, np.int64)
        self._losses = 0

    def filled(self, slots: Array) -> None:
        """From a landed callback, when something other than a step has written the slots."""
        self._cleared[slots], self._requests[slots] = False, 0

    def clear(self, indices: Tensor) -> None:
        def landed(slots: Array) -> None:
            slots = self.pool.slots_at(slots)
            self._cleared[slots], self._requests[slots] = True, 0
            self._witness.drop(self.pool, slots)
            self._source.emit(Event(Kind.SCRUB, pool=self.pool.number, runs=to_runs(slots)))

        self._source.d2h_queue.submit([indices], landed)

    def record(self, step: int, batch: StepInputs, states: StateIndices) -> None:
        """Call after the step's other pools, which give its tokens."""
        written = torch.cat([states.slots, states.checkpoints])
        tokens = batch.tokens.take(
            (batch.bounds[1 : len(batch.requests) + 1].long() - 1).clamp_(0, len(batch.tokens) - 1)
        )
        tensors = [written, states.origins, states.starts, states.stops, states.checkpoint_stops, tokens]
        tensors += self._witness.start_writes(self.pool, written)
        self._source.d2h_queue.submit(tensors, partial(self._landed, step, batch, states.unchecked_rows))

    def _landed(self, step: int, batch: StepInputs, unchecked_rows: int, indices: Array, *columns: Array) -> None:
        origins, starts, stops, checkpoint_stops, tokens, *fingerprints = columns
        written, requests = self.pool.slots_at(indices), np.array(batch.requests)
        origins, (slots, checkpoints) = self.pool.slots_at(origins), np.split(written, 2)
        if self._losses != self._source.losses:
            self._losses, self._requests[:] = self._source.losses, 0

        def emit(kind: Kind, row: int = -1, slot: int | None = None, **fields: Any) -> None:
            fields |= {} if slot is None else {"runs": single(slot, slot + 1)}
            self._source.emit(
                Event(kind, batch.requests[row] if row >= 0 else 0, self.pool.number, step=step, **fields)
            )

        plain = (self._requests[slots] == requests) & (self._lengths[slots] == starts) & (stops == starts + 1)
        plain &= (origins == slots) & ~np.isin(requests, [*batch.discarded, *batch.warm_ups])
        for row in np.flatnonzero(~plain).tolist():
            slot, at, last = int(slots[row]), max(0, int(starts[row]) - 1), int(stops[row]) - 1
            reads = starts[row] or (row < unchecked_rows and not self._cleared[slot])
            if reads and batch.requests[row] not in batch.warm_ups:
                emit(Kind.TABLE, row, int(origins[row]), at=at)
                emit(Kind.READ, row, at=at, stop=at + 1, ref=DISCARDED if batch.requests[row] in batch.discarded else 0)
            emit(Kind.WRITE, row, slot, at=last)
            emit(Kind.TABLE, row, slot, at=last)
        if plain.any():
            numbers = np.stack([requests, starts, starts - 1, slots, tokens], dtype=np.int64)[:, plain]
            emit(Kind.DECODE, stop=numbers.shape[1], ref=TOKENS_REPEATED, numbers=numbers.ravel())
        for row in np.flatnonzero(checkpoints != self.pool.trash).tolist():
            if not self._holds_checkpoints:  # it has the slot only to fill it, and then it is the cache's
                emit(Kind.ALLOC, row, checkpoints[row])
            emit(Kind.WRITE, row, checkpoints[row], at=int(checkpoint_stops[row]) - 1)
            if not self._holds_checkpoints:
                emit(Kind.RELEASE, row, checkpoints[row])
        self.filled(written)
        self._requests[slots], self._lengths[slots] = requests, stops
        self._witness.finish_writes(self.pool, step, written, fingerprints)
