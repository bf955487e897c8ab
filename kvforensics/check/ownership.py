"""Who holds each slot of a pool, replayed from its allocations, cache hits and releases.

It needs no checker and may start at any event, so it works on a window of a capture. It trusts the events: finding a
double allocation or a double release is the job of claims.py.
"""

from typing import NamedTuple

import numpy as np

from kvforensics.events import carried
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array, expand

PREFIX_CACHE = -1  # in `last_holder`: the engine allocated the slot for no request


class HolderChange(NamedTuple):
    """One event's effect. Each array has an entry for each slot."""

    kind: int  # ALLOC, SHARE or RELEASE
    slots: Array
    requests: Array
    previous_owners: Array
    previous_ref_counts: Array


def change_kind(event: Event) -> int | None:
    """ALLOC, SHARE or RELEASE, if the event is one, is a batch of them, or is a claim that a checkpoint restates."""
    if event.kind in (Kind.ALLOC, Kind.SHARE, Kind.RELEASE):
        return event.kind
    if event.kind == Kind.GROW:
        return Kind.ALLOC
    if event.kind == Kind.HOLDING and carried.ROLES[event.ref] in carried.CLAIM_ROLES:
        return Kind.SHARE if carried.ROLES[event.ref] == "shares" else Kind.ALLOC
    return None


class SlotOwnership:
    """Each array has an entry for each slot of one pool. Request 0 is nobody."""

    def __init__(self, size: int) -> None:
        self.owner = np.zeros(size, np.int32)  # whom it was last allocated to, also after the release
        self.last_holder = np.zeros(size, np.int32)  # who last allocated, shared or released it
        self.ref_count = np.zeros(size, np.int32)

    def feed(self, event: Event) -> HolderChange | None:
        """Apply an event of this pool. Returns None if it is not one that changes holders."""
        kind = change_kind(event)
        if kind is None:
            return None
        slots = self.set_last_holder(event)
        requests = np.broadcast_to(_requests(event), len(slots))
        change = HolderChange(kind, slots, requests, self.owner[slots], self.ref_count[slots])
        if kind == Kind.ALLOC:
            self.owner[slots] = requests
        if kind == Kind.RELEASE:
            self.ref_count[slots] = np.maximum(change.previous_ref_counts - 1, 0)
        elif not _is_for_prefix_cache(event):  # no release ever follows that, so it is no reference
            self.ref_count[slots] = change.previous_ref_counts + 1
        return change

    def set_last_holder(self, event: Event) -> Array:
        """The part of `feed` that is enough for `last_holder`, at half the cost. Returns the event's slots."""
        slots = expand(event.runs)
        self.last_holder[slots] = PREFIX_CACHE if _is_for_prefix_cache(event) else _requests(event)
        return slots


def _is_for_prefix_cache(event: Event) -> bool:
    return event.kind == Kind.ALLOC and not event.request


def _requests(event: Event) -> Array | int:
    """The request of each slot, or the one of all."""
    if event.kind == Kind.GROW:
        return event.numbers.repeat(event.runs[:, 1] - event.runs[:, 0])
    return event.request
