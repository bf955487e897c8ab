"""The event: one shape for the probe, the wire, the store and the checker. docs/format.md describes each kind."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from kvforensics.events.runs import NO_RUNS, Array, single

MAX_SLOTS = 1 << 28
MAX_POSITION = 1 << 26

# Context ids and fingerprints below FIRST_DIGEST are not digests.
BLANK = 0
UNKNOWN = 1
CORRUPT = 2
FIRST_DIGEST = 3
NO_FINGERPRINT = 0
ALL_ZERO = 1
NO_BYTES = 2  # in a SEND or RECEIVE, for a slot of a pooled row but its last. A stored digest is never 0

Record = dict[str, Any]  # plain data, as JSON has it

NO_NUMBERS: Array = np.empty(0, np.int64)
NO_DIGESTS: Array = np.empty(0, np.uint64)


class Kind(IntEnum):
    """Stored in captures, so numbers never change. None is 0: rows lost to a failed write read back as zeros."""

    CAPTURE = 1
    SOURCE = 2  # an engine process has connected
    POOL = 3
    REQUEST = 4
    TOKENS = 5
    ALLOC = 6
    SHARE = 7  # a request takes a reference on slots that hold KV, as in a prefix hit
    RELEASE = 8  # it drops its reference
    FREE = 9  # slots return to the free list
    WRITE = 10
    TABLE = 11  # a request's block table has new or changed entries
    READ = 12
    DECODE = 13  # TOKENS, WRITE, TABLE and READ for a whole batch's decode step
    COPY = 14
    SCRUB = 15  # slots are zeroed
    OVERLAY = 16  # slots' contents become unknown, as when another pool uses their memory
    FINGERPRINT = 17
    NAN = 18
    SKIPPED = 19
    TENSOR = 20
    TRANSFER_START = 21
    TRANSFER_END = 22
    HAZARD = 23
    END = 24
    GAP = 25
    IDLE = 26  # no request is in flight
    CLOSE = 27
    LABEL = 28  # a request's client ids and tenant
    GROW = 29  # an ALLOC for each of several requests
    SEND = 30
    RECEIVE = 31
    REJECT = 32
    DEVICE = 33  # a GPU sample
    # The rest are written by the collector, mostly to carry the checker's state into the next segment.
    PARCEL = 34
    PAST = 35
    CHECKPOINT = 36
    CARRIED = 37
    COLUMN = 38
    HOLDING = 39
    ROW = 40
    ORIGIN = 41
    BOUNDARY = 42
    FINDING = 43
    SENDERS = 44
    EXPOSED = 45
    REGAINED = 46  # slots still hold KV that an earlier recording saw being written
    SAVED = 47  # who computed a part of what the next RECEIVE loads from a store
    OUTPUT = 48  # the guard stopped a request's output, or let it through unchecked
    FENCE = 49  # never stored; see `guard`


_RECEIVE = int(Kind.RECEIVE)  # an enum's member is slow to look up
WITH_SOURCE_POOL = (Kind.COPY, Kind.OVERLAY)  # `ref` is a pool, or 0

# What `ref` means, where it is a flag.
DISCARDED = 1  # READ: the step's output reached nobody
TOKENS_REPEATED = 1  # DECODE: another pool's event gave these tokens in this step
SKIPPED_FINGERPRINTS = 0  # SKIPPED
SKIPPED_TENSORS = 1  # SKIPPED
LAST_PIECE = 1  # SEND: the transfer has no more
ABANDONED = 1  # TRANSFER_END: the receiver gave up on it
INCOMPLETE = 1  # FENCE, in `at`: its steps end here, but it is sent again once their fingerprints have followed
GOES_ON = 1  # BOUNDARY: the recording continues in the next segment; otherwise an export ends here


@dataclass(slots=True)
class Event:
    """Requests, pools, sources and steps count from 1; 0 means none."""

    kind: int
    request: int = 0
    pool: int = 0
    at: int = 0  # usually the first token position
    stop: int = 0  # the position after the last, or a count
    step: int = 0
    ref: int = 0  # a flag, or another request or pool
    time: float = 0.0
    runs: Array = field(default_factory=lambda: NO_RUNS)  # slots
    numbers: Array = field(default_factory=lambda: NO_NUMBERS)
    digests: Array = field(default_factory=lambda: NO_DIGESTS)
    blob: bytes = b""
    info: dict[str, Any] = field(default_factory=dict)
    source: int = 0
    seq: int = 0


def received_fingerprints(receipt: Event) -> Array:
    return np.where(receipt.digests == NO_BYTES, np.uint64(NO_FINGERPRINT), receipt.digests)


def is_store_load(event: Event) -> bool:
    """Whether it is a RECEIVE from a store outside the engine, whose saves are not recorded as SENDs."""
    return event.kind == _RECEIVE and bool(event.info.get("external"))


def decode_columns(event: Event) -> Array:
    """A DECODE event's rows: request, position, first position read, slot and, where kept, token."""
    return event.numbers.reshape(-1, event.stop)


def split_grow(event: Event) -> Iterator[Event]:
    """The allocations that a GROW stands for: one run for each of its requests."""
    for index, request in enumerate(event.numbers.tolist()):
        yield replace(event, kind=Kind.ALLOC, request=request, runs=event.runs[index : index + 1], numbers=NO_NUMBERS)


def split_decode(event: Event, ring: bool, chosen: Array | None = None) -> Iterator[Event]:
    """The plain events that a DECODE stands for, for all its requests or the chosen ones.

    A step's writes come before its reads. In a ring buffer the reads come first, and leave out the newest token.
    """
    columns = decode_columns(event)[:4]
    contexts = event.digests
    if chosen is not None:
        columns = columns[:, chosen]
        contexts = contexts[chosen]
    entries = columns.T.tolist()

    def plain(kind: Kind, request: int, at: int, **fields: Any) -> Event:
        return Event(
            kind,
            request,
            event.pool,
            at,
            step=event.step,
            time=event.time,
            source=event.source,
            seq=event.seq,
            **fields,
        )

    if event.ref != TOKENS_REPEATED:
        for index, (request, at, _, _) in enumerate(entries):
            yield plain(Kind.TOKENS, request, at, digests=contexts[index : index + 1])
    reads = [plain(Kind.READ, request, first, stop=at if ring else at + 1) for request, at, first, _ in entries]
    if ring:
        yield from reads
    for request, at, _, slot in entries:
        yield plain(Kind.WRITE, request, at, runs=single(slot, slot + 1))
        yield plain(Kind.TABLE, request, at, runs=single(slot, slot + 1))
    if not ring:
        yield from reads
