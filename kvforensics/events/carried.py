"""The encoding of a checkpoint, which carries the checker's state into the next segment. See docs/format.md."""

import numpy as np

from kvforensics.events.model import FIRST_DIGEST, Event, Kind
from kvforensics.events.runs import Array, stretch_starts

# A COLUMN's `ref` is an index into COLUMNS, and a HOLDING's into ROLES. Both are stored, so they only grow at the end.
COLUMNS = (
    *("context", "writer", "position", "computed", "taint", "fingerprint"),
    *("how", "landed", "copied_for", "fingerprinted", "changed", "last_intact", "shelved", "nan"),
    *("marks", "allocated", "released", "released_by"),
    *("fault", "fault_event", "hop_1", "hop_2", "hop_3"),
)
DIGEST_COLUMNS = ("context", "fingerprint", "shelved")
REQUEST_COLUMNS = ("writer", "copied_for", "released_by")
PAST_COLUMNS = (
    *("computed", "landed", "fingerprinted", "changed", "last_intact", "allocated", "released"),
    *("fault_event", "hop_1", "hop_2", "hop_3"),
)
CLAIM_ROLES = ("owns", "shares", "displaced")
ROLES = ("read", "wrote", "copied", *CLAIM_ROLES, "allocated", "shared", "released", "sent", "state", "repeated")


def run_length_encode(values: Array) -> Array:
    """One int64 for each run of equal values: its length in the low half, and the value in the high half."""
    starts = stretch_starts(values)
    pairs = np.empty((len(starts), 2), "<i4")
    pairs[:, 1] = values if len(starts) == len(values) else values[starts]
    np.subtract(starts[1:], starts[:-1], out=pairs[:-1, 0], casting="same_kind")
    pairs[-1:, 0] = len(values) - starts[-1:]
    return pairs.view("<i8").ravel()


def run_length_values(numbers: Array) -> Array:
    """A view of each run's value."""
    return numbers.view("<i4")[1::2]


def run_length_decode(numbers: Array, values: Array, size: int) -> Array:
    """Repeat each of `values` by the length of its run in `numbers`."""
    lengths = numbers.view("<i4")[::2]
    if lengths.sum(dtype=np.int64) != size:
        raise ValueError("a column of the wrong length")
    return values.repeat(lengths)


def column_event(name: str, values: Array, pool: int = 0) -> Event:
    event = Event(Kind.COLUMN, pool=pool, ref=COLUMNS.index(name), stop=len(values))
    if name in DIGEST_COLUMNS:
        event.digests = values[values >= FIRST_DIGEST]
        values = np.minimum(values, np.uint64(FIRST_DIGEST))
    elif name == "position":  # it mostly rises with the slot, so the difference makes long runs
        values = values - np.arange(len(values), dtype=np.int32)
    event.numbers = run_length_encode(values)
    return event


def column_values(event: Event) -> Array:
    name = COLUMNS[event.ref]
    values = run_length_decode(event.numbers, run_length_values(event.numbers), event.stop)
    if name in DIGEST_COLUMNS:
        values = values.astype(np.uint64)
        values[values >= FIRST_DIGEST] = event.digests
    elif name == "position":
        values += np.arange(len(values), dtype=np.int32)
    return values


def requests_in(event: Event) -> Array | None:
    """A view of the requests among an event's `numbers`, if it has any."""
    if event.kind in (Kind.DECODE, Kind.FINDING, Kind.EXPOSED):
        return event.numbers[: event.stop]
    if event.kind in (Kind.GROW, Kind.CARRIED, Kind.ORIGIN):
        return event.numbers
    if event.kind == Kind.ROW or (event.kind == Kind.COLUMN and COLUMNS[event.ref] in REQUEST_COLUMNS):
        return run_length_values(event.numbers)
    if event.kind == Kind.SENDERS:
        return event.numbers.view("<i4")[: event.stop]
    return None


def renumber(event: Event, numbers: Array) -> None:
    """Replace each request number `n` in the event with `numbers[n]`."""
    event.request = numbers.item(event.request)
    if event.kind == Kind.REQUEST:
        event.ref = numbers.item(event.ref)
    elif len(event.numbers) and requests_in(event) is not None:
        event.numbers = event.numbers.copy()
        if (requests := requests_in(event)) is not None:
            np.copyto(requests, numbers[requests], where=requests > 0)  # the others mean the prefix cache, or nobody
