"""Prepares the next segment and its checker, while the present ones go on storing and checking.

1. A forked process takes a checkpoint of the present checker.
2. The next checker restores it, a little at a time.
3. It then catches up with the overlap: the events that were stored since the fork.

The overlap is in both segments. In the next one it counts as a part of the checkpoint, so a reader of both skips it.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvforensics.check import checkpoint
from kvforensics.collector.checked_segment import CheckedSegment
from kvforensics.collector.forked import ForkedGenerator
from kvforensics.events import carried
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, grown
from kvforensics.store.buffer import raw_bytes

_CHECKPOINT_DIVISOR = 8  # a checkpoint may take 1/8 of --keep
# What the forked process hands over at once.
_BATCH_EVENTS = 256
_BATCH_BYTES = 1 << 20
_CHILD_WAIT_SECONDS = 30.0


class RotationFailed(Exception):
    """The forked process died, or the overlap needs something that the checkpoint left out."""


class _Outline(NamedTuple):
    events: int
    old_numbers: Array
    keep_needed: int  # 0, or the least --keep with which the checkpoint could have had the slots' state


def _checkpoint_parts(present: CheckedSegment, keep: int | None, now: float) -> Iterator[_Outline | list[Event]]:
    """The outline, and then the events in batches. The present checker cannot be used afterwards."""
    state = present.checker.state
    rows = present.segment.event_rows()
    events, old_numbers = checkpoint.take(state, rows, now)
    needed = sum(map(raw_bytes, events)) * _CHECKPOINT_DIVISOR
    is_too_large = keep is not None and needed > keep
    if is_too_large:
        events, old_numbers = checkpoint.take(state, rows, now, with_slot_state=False)
    yield _Outline(len(events), old_numbers, needed if is_too_large else 0)
    batch: list[Event] = []
    size = 0
    for event in events:
        batch.append(event)
        size += event.runs.nbytes + event.numbers.nbytes + event.digests.nbytes
        if len(batch) == _BATCH_EVENTS or size > _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


class Rotation:
    def __init__(self, present: CheckedSegment, following: CheckedSegment, keep: int | None, fork: bool) -> None:
        """All present events must be committed. Without `fork`, the present checker cannot be used afterwards."""
        self.following = following
        self.time = time.time()  # of the checkpoint
        self.overlap: deque[Event] = deque()  # the owner appends each event that it stores from now on
        self.old_numbers: list[int] = []  # for each request of the next segment, its number in the present one
        self.keep_needed = 0
        self._new_numbers: Array = np.zeros(len(present.checker.state.results.requests) + 1, np.int64)
        self._received: deque[Event] = deque()
        self._awaited: int | None = None  # how many of the checkpoint's events are yet to be received
        self._is_settled = False
        self._parts = _checkpoint_parts(present, keep, self.time)
        self._child = ForkedGenerator(lambda: self._parts) if fork else None
        following.feed(Event(Kind.CHECKPOINT, time=self.time))

    @property
    def _has_caught_up(self) -> bool:
        return self._awaited == 0 and not self._received and not self.overlap

    @property
    def awaits_child(self) -> bool:
        return self._awaited != 0 and not self._received and self._child is not None and not self._child.is_ready(0)

    def advance(self, seconds: float) -> bool:
        """Work for about this much CPU time, unless the checkpoint is not ready. Returns whether to switch now."""
        deadline = time.thread_time() + seconds
        while not self.awaits_child and time.thread_time() < deadline:
            if not self._has_caught_up:
                self._step()
            elif self._is_settled:
                return True
            else:  # the switch would have to do this, and it is the longest pause already
                self.following.checker.results()
                self.following.segment.set_aside()
                self._is_settled = True
                break
        return False

    def finish(self) -> None:
        while not self._has_caught_up:
            self._step()

    def end_checkpoint(self) -> None:
        """Call once it has caught up. Marks the overlap's findings, so that no analysis counts their steps twice."""
        findings = self.following.checker.results().findings.values()
        for reader, pool in sorted({(finding.reader, finding.pool) for finding in findings}):
            if pool in self.following.checker.state.pools:
                self.following.feed(Event(Kind.HOLDING, reader, pool, ref=carried.ROLES.index("repeated")))

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _step(self) -> None:
        if self._received:
            self.following.feed(self._received.popleft())
        elif self._awaited != 0:
            self._receive()
        else:
            self._repeat(self.overlap.popleft())
        if self.following.segment.is_full:
            self.following.segment.set_aside()

    def _receive(self) -> None:
        part = self._from_child(self._child) if self._child else next(self._parts)
        if isinstance(part, _Outline):
            self._awaited = part.events
            self.keep_needed = part.keep_needed
            self.old_numbers = part.old_numbers.tolist()
            self._new_numbers[part.old_numbers] = np.arange(len(part.old_numbers)) + 1
        else:
            assert self._awaited is not None
            self._awaited -= len(part)
            self._received.extend(part)

    @staticmethod
    def _from_child(child: ForkedGenerator[_Outline | list[Event]]) -> _Outline | list[Event]:
        with contextlib.suppress(EOFError, OSError):
            if child.is_ready(_CHILD_WAIT_SECONDS):
                return child.receive()
        raise RotationFailed

    def _repeat(self, event: Event) -> None:
        if event.kind == Kind.REQUEST:
            self.old_numbers.append(event.request)
            self._new_numbers = grown(self._new_numbers, event.request + 1)
            self._new_numbers[event.request] = len(self.old_numbers)
        renumbered = replace(event)
        carried.renumber(renumbered, self._new_numbers)
        if _count_requests(renumbered) < _count_requests(event):  # a late event of a request that ended long ago
            raise RotationFailed
        try:
            self.following.feed(renumbered)
        except (LookupError, ValueError) as error:  # such as a hazard in the pool of an engine that has exited
            raise RotationFailed from error


def _count_requests(event: Event) -> int:
    named = carried.requests_in(event) if len(event.numbers) else None
    return bool(event.request) + (0 if named is None else int(np.count_nonzero(named)))
