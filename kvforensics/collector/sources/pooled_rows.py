"""Fingerprints in a cache that pools several tokens in one row, where only the slot of a row's last token has bytes."""

from kvforensics.events.model import NO_BYTES, Event, Kind
from kvforensics.events.runs import expand, to_runs


def drop_empty_slots(event: Event, tokens_per_row: int) -> bool:
    """Take out the other slots' fingerprints. Returns whether the event still says anything.

    They never change, so they would pass for zeroed KV, or for proof that a slot was not rewritten during a gap.
    """
    if event.kind == Kind.TENSOR:
        return True
    slots = expand(event.runs)[: len(event.digests)]
    has_bytes = (slots + 1) % tokens_per_row == 0
    if event.kind != Kind.FINGERPRINT:
        event.digests[~has_bytes] = NO_BYTES
        return True
    event.runs = to_runs(slots[has_bytes])
    event.digests = event.digests[has_bytes]
    return bool(len(event.digests))
