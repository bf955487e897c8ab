"""The engine's side of `kvforensics snapshot`: one step's tables and KV, sent to that command on a link of its own."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kvforensics.events import wire
from kvforensics.events.model import NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.recorder import StepInputs
from kvforensics.probe.transport.link import CollectorLink
from kvforensics.probe.transport.source import EventSource, describe_error

_PIECE_BYTES = 1 << 22
_PATIENCE_SECONDS = 10.0  # with a reader that has stopped
_PICKY_STEPS = 8
_LEAD_STEPS = 3  # more than one rank's host runs ahead of another's, pipeline stages aside


class _TooLarge(Exception):
    pass


class Snapshot:
    """A wish that waits for its step. `collector/snapshots.py` says what is in one."""

    def __init__(self, wish: dict[str, Any], source: EventSource, witness: Fingerprinter) -> None:
        self._wish, self._source, self._witness = wish, source, witness
        self._wanted = set(wish["requests"])
        self._first: int | None = None

    def consider(self, step: int, batch: StepInputs) -> bool:
        """`step` is the engine's own count, the same on all ranks. Returns whether the wish is dealt with."""
        if time.time() < self._wish["not_before"]:
            return False
        try:
            if self._first is None:
                self._first = self._agree(step)
            if step < self._first or not self._suits(step - self._first, batch):
                return not os.path.exists(self._path())
            info = self._source.link.info | {"wish": self._wish["engine"], "step": step}
            link = CollectorLink(replace(self._source.settings, socket=self._path()), info)
        except OSError:  # the command has given up
            return True
        try:
            events = deque(self._copy(step, batch))
        except Exception as error:
            why = {"bytes": error.args[0]} if isinstance(error, _TooLarge) else {"error": describe_error(error)}
            events = deque([Event(Kind.GAP, info=why)])
        # No daemon: a script that exits now waits for it.
        threading.Thread(target=_send, args=(link, events), name="kvforensics", daemon=False).start()
        return True

    def _path(self, suffix: str = "") -> str:
        return self._source.settings.beside_socket(self._wish["snapshot"] + suffix)

    def _agree(self, step: int) -> int:
        """The first rank to ask names a step that none has reached. A link is made at once, with its content."""
        if not self._wish["group"]:
            return step
        with contextlib.suppress(FileExistsError):
            os.symlink(str(step + _LEAD_STEPS + self._wish["ranks"]), self._path(self._wish["group"]))
        return int(os.readlink(self._path(self._wish["group"])))

    def _suits(self, waited: int, batch: StepInputs) -> bool:
        present = len(self._wanted.intersection(batch.requests))
        if self._wish["all"]:  # rather a decode step than a lone prefill between two of them
            return 2 * present >= len(self._wanted) or waited >= _PICKY_STEPS
        return present == len(self._wanted)

    def _copy(self, step: int, batch: StepInputs) -> Iterator[Event]:
        """The one place where the engine waits for its device."""
        now, pools, declared = time.time(), *self._source.declared()
        chosen = {event.request: event for event in declared if self._wish["all"] or event.request in self._wanted}
        yield from (replace(event, time=now) for event in (*pools, *chosen.values()))
        held: dict[KVPool, Array] = {}
        for tables in batch.tables:
            listed = [NO_NUMBERS]
            for row, request in enumerate(batch.requests):
                if request in chosen:
                    first, slots = tables.listed(row)
                    table = Event(Kind.TABLE, request, tables.pool.number, first, step=step, time=now)
                    yield replace(table, runs=to_runs(slots))
                    if tables.read:
                        yield replace(table, kind=Kind.READ, stop=first + len(slots))
                    listed.append(slots)
            if tables.pool.has_raw:
                held[tables.pool] = np.unique(np.concatenate(listed))
        if (size := sum(len(slots) * pool.slot_bytes for pool, slots in held.items())) > self._wish["most"]:
            raise _TooLarge(size)
        for pool, slots in held.items():
            piece = max(1, _PIECE_BYTES // pool.slot_bytes)
            for part in (slots[start : start + piece] for start in range(0, len(slots), piece)):
                sums, raw = self._witness.gather(pool, part)
                event = Event(Kind.TENSOR, pool=pool.number, step=step, time=now, runs=to_runs(part))
                event.digests, event.blob = sums, raw.tobytes()
                yield event
        yield Event(Kind.IDLE, time=now)


def _send(link: CollectorLink, events: deque[Event]) -> None:
    with contextlib.closing(link):
        while events:
            frame, deadline = wire.encode([events.popleft()]), time.monotonic() + _PATIENCE_SECONDS
            while not link.ring.write(frame):
                time.sleep(0.005)
                link.listen()
                if not link.open or time.monotonic() > deadline:
                    return
