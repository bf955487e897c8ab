"""What an engine's guard and the collector say to each other, over a Unix socket of their own.

A fence is a number that the adapter raises after each step, and records on every rank. Output waits for a fence, and
the collector has passed a fence once it has checked all that each rank recorded before it.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import get_args

SOCKET_NAME = "guard"
MAX_MESSAGE_BYTES = 1 << 17
_MAX_ID_LENGTH = 4096  # JSON may take 12 bytes for a character

# Why output was stopped. The last four also say why it went unchecked. They are stored in captures.
WRONG_READ = "wrong-read"
CHANGED_KV = "changed-kv"  # its bytes were replaced while the request used it, perhaps after the last read
UNVERIFIED = "unverified"
GAP = "gap"
COLLECTOR_LATE = "collector-late"
COLLECTOR_GONE = "collector-gone"
REASONS = (WRONG_READ, CHANGED_KV, UNVERIFIED, GAP, COLLECTOR_LATE, COLLECTOR_GONE)

STOPPED = "stopped"
UNCHECKED = "unchecked"
UNGUARDED = "unguarded"  # why all of an engine's output goes unchecked. It names no request


def guard_number(guard_id: str) -> int:
    """The id as a fence carries it."""
    return int.from_bytes(hashlib.blake2b(guard_id.encode(), digest_size=7).digest(), "little")


def short_id(request_id: str) -> str:
    """The id as messages carry it. A client may choose one that fits in no message."""
    if len(request_id) <= _MAX_ID_LENGTH:
        return request_id
    return hashlib.blake2b(request_id.encode(errors="surrogatepass")).hexdigest()


@dataclass(frozen=True)
class Hello:
    """From the guard, once."""

    guard: int
    ranks: int  # how many of them report to this collector
    strict: bool
    wait_seconds: float


@dataclass(frozen=True)
class Report:
    """From the guard: what became of a request's output tokens from `start` to `stop`."""

    request_id: str
    outcome: str  # STOPPED or UNCHECKED
    reason: str
    start: int
    stop: int
    time: float
    order: int = 0  # the serial of the `StopOrder` that it answers
    released_fence: int = 0  # the last for which any of the request's output has left, or ever will
    is_repeat: bool = False  # the request was stopped before, or its last output had left
    arrived_after: int = 0  # a fence, which tells requests with the same id apart


@dataclass(frozen=True)
class Stored:
    """From the collector: the oldest reports need not be sent again if it dies."""

    reports: int
    has_all_ranks: bool  # so it is worth waiting for the next fence


@dataclass(frozen=True)
class Passed:
    """From the collector, after the orders that follow from these fences."""

    fence: int
    gap_fence: int  # steps before this fence may have gone unrecorded


@dataclass(frozen=True)
class StopOrder:
    serial: int
    request_id: str
    fence: int  # one that the request arrived before, since a client may use its id again
    reason: str
    position: int  # the first at which its KV cannot be trusted


@dataclass(frozen=True)
class Doubt:
    """From the collector, where `--guard strict` would get a `StopOrder`: the request's output leaves unchecked."""

    request_id: str
    fence: int  # as in a `StopOrder`
    reason: str
    first_fence: int  # the first whose output it concerns


@dataclass(frozen=True)
class Eviction:
    """From the collector: no later request may be given these slots' KV."""

    pool: int  # its `KVPool.number`
    pool_name: str
    page: int
    runs: list[list[int]]

    @property
    def pages(self) -> set[int]:
        return {page for start, stop in self.runs for page in range(start // self.page, (stop - 1) // self.page + 1)}


Message = Hello | Report | Stored | Passed | StopOrder | Doubt | Eviction
_TYPES: dict[str, type[Message]] = {each.__name__: each for each in get_args(Message)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, vars(message)]).encode()


def decode(data: bytes) -> Message:
    name, fields = json.loads(data)
    return _TYPES[name](**fields)
