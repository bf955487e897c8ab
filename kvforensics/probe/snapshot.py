"""The engine's side of `kvforensics snapshot`: one step's block tables and KV, sent to that command on its own link."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kvforensics.errors import describe_error
from kvforensics.events import wire
from kvforensics.events.model import NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.fingerprinter import Fingerprinter
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.transport.link import CollectorLink
from kvforensics.probe.transport.source import EventSource

_TENSOR_EVENT_BYTES = 1 << 22
_SEND_TIMEOUT_SECONDS = 10.0
_MAX_STEPS_FOR_A_FULL_BATCH = 8
_RANK_LEAD_STEPS = 3  # no rank's host is this far ahead of another's, pipeline stages aside


class _TooLarge(Exception):
    """Its argument is the size in bytes."""


class PendingSnapshot:
    """A snapshot that waits for a suitable step. The collector's snapshot module describes the keys of `command`."""

    def __init__(self, command: dict[str, Any], source: EventSource, fingerprinter: Fingerprinter) -> None:
        self._command = command
        self._source = source
        self._fingerprinter = fingerprinter
        self._wanted_requests = set(command["requests"])
        self._socket = source.settings.beside_socket(command["snapshot"])
        self._first_step: int | None = None

    def try_take(self, step: int, inputs: StepInputs) -> bool:
        """Returns whether the snapshot is now taken or called off. `step` is a count that all ranks agree on."""
        if time.time() < self._command["not_before"]:
            return False
        try:
            if self._first_step is None:
                self._first_step = self._agree_on_first_step(step)
            if step < self._first_step or not self._is_suitable(inputs, steps_waited=step - self._first_step):
                return not os.path.exists(self._socket)
            info = self._source.link.info | {"wish": self._command["engine"], "step": step}
            link = CollectorLink(replace(self._source.settings, socket=self._socket), info)
        except OSError:  # the command has given up
            return True
        try:
            events = deque(self._read_step(step, inputs))
        except _TooLarge as error:
            events = deque([Event(Kind.GAP, info={"bytes": error.args[0]})])
        except Exception as error:
            events = deque([Event(Kind.GAP, info={"error": describe_error(error)})])
        # Not a daemon, so that a script that exits now waits for it.
        threading.Thread(target=_send, args=(link, events), name="kvforensics", daemon=False).start()
        return True

    def _agree_on_first_step(self, step: int) -> int:
        """The first rank to get here names a step that no rank has reached, in a symlink, as creating one is atomic."""
        if not self._command["group"]:
            return step
        path = self._socket + self._command["group"]
        with contextlib.suppress(FileExistsError):
            os.symlink(str(step + _RANK_LEAD_STEPS + self._command["ranks"]), path)
        return int(os.readlink(path))

    def _is_suitable(self, inputs: StepInputs, steps_waited: int) -> bool:
        present = len(self._wanted_requests.intersection(inputs.requests))
        if self._command["all"]:  # prefer a decode step to a lone prefill between two of them
            return 2 * present >= len(self._wanted_requests) or steps_waited >= _MAX_STEPS_FOR_A_FULL_BATCH
        return present == len(self._wanted_requests)

    def _read_step(self, step: int, inputs: StepInputs) -> Iterator[Event]:
        """This is the only place where the probe makes a serving engine wait for its device."""
        now = time.time()
        pools, requests = self._source.declarations()
        if not self._command["all"]:
            requests = [event for event in requests if event.request in self._wanted_requests]
        included = {event.request for event in requests}
        yield from (replace(event, time=now) for event in (*pools, *requests))

        slots_by_pool: dict[KVPool, Array] = {}
        for metadata in inputs.attn_metadata:
            all_slots = [NO_NUMBERS]
            for row, request in enumerate(inputs.requests):
                if request in included:
                    first, slots = metadata.request_slots(row)
                    table = Event(Kind.TABLE, request, metadata.pool.number, first, step=step, time=now)
                    yield replace(table, runs=to_runs(slots))
                    if metadata.reads_cache:
                        yield replace(table, kind=Kind.READ, stop=first + len(slots))
                    all_slots.append(slots)
            if metadata.pool.can_copy_raw:
                slots_by_pool[metadata.pool] = metadata.pool.shape.stored_here(np.unique(np.concatenate(all_slots)))

        size = sum(len(slots) * pool.slot_bytes for pool, slots in slots_by_pool.items())
        if size > self._command["most"]:
            raise _TooLarge(size)
        for pool, slots in slots_by_pool.items():
            slots_per_event = max(1, _TENSOR_EVENT_BYTES // pool.slot_bytes)
            for start in range(0, len(slots), slots_per_event):
                chunk = slots[start : start + slots_per_event]
                event = Event(Kind.TENSOR, pool=pool.number, step=step, time=now, runs=to_runs(chunk))
                event.digests, raw_kv = self._fingerprinter.raw_kv.read(pool, chunk)
                event.blob = raw_kv.tobytes()
                yield event
        yield Event(Kind.IDLE, time=now)


def _send(link: CollectorLink, events: deque[Event]) -> None:
    with contextlib.closing(link):
        while events:
            frame = wire.encode([events.popleft()])
            deadline = time.monotonic() + _SEND_TIMEOUT_SECONDS
            while not link.ring.write(frame):
                time.sleep(0.005)
                link.listen()
                if not link.open or time.monotonic() > deadline:
                    return
