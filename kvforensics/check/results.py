"""What the checker returns: plain data, with requests, pools and events as numbers."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from kvforensics.events.runs import NO_RUNS, Array, union, without

FOREIGN = "foreign-read"
TAINTED = "tainted-read"
MISPLACED = "misplaced-read"
BLANK_READ = "blank-read"
CORRUPT_READ = "corrupt-read"
KINDS = (FOREIGN, TAINTED, MISPLACED, BLANK_READ, CORRUPT_READ)

FindingKey = tuple[str, str, int, int, int]  # kind, cause, pool, reader, writer


def _no_runs() -> Array:
    return NO_RUNS


class RawWitness(NamedTuple):
    """One event that a finding rests on. `request` is 0 where the event itself says whose it is."""

    role: str
    seq: int
    request: int
    slots: Array


class TaintOrigin(NamedTuple):
    """The bad read from which a taint descends."""

    cause: str
    reader: int
    writer: int


@dataclass
class RawFinding:
    """All wrong reads of one kind and cause, by one reader in one pool, of one writer's KV."""

    kind: str
    cause: str
    pool: int
    reader: int
    writer: int
    first_seq: int
    last_seq: int = 0
    steps: int = 0
    repeated_steps: int = 0  # those of `steps` in the checkpoint, which the previous segment has too
    positions: Array = field(default_factory=_no_runs)
    writer_positions: Array = field(default_factory=_no_runs)
    slots: Array = field(default_factory=_no_runs)
    left_by: int = 0  # of a stale pointer: the request that left the entry in the block table
    row: int | None = None  # and the row that it was in
    origin: TaintOrigin | None = None
    deepest: tuple[int, int] | None = None  # of the KV that was read: the writer's last position, and its context id
    witness: list[RawWitness] = field(default_factory=list)


@dataclass
class RawHazard:
    """Something that is dangerous, but is not a wrong read."""

    kind: str
    pool: int
    request: int
    other: int
    first_seq: int
    slots: Array = field(default_factory=_no_runs)
    prefix: int = 0  # of a prefix hit: the context id at which it starts, which is the same for all hits on that text


class RawGap(NamedTuple):
    why: str
    seq: int
    pool: int
    slots: Array


class Extent(Enum):
    """What went unrecorded at a blind spot."""

    SLOTS = auto()  # what happened to some slots
    POOL = auto()  # what happened to one pool
    EVENTS = auto()  # all of a source's events for a while, perhaps whole requests
    MODE = auto()  # a part of what the source does, from here on
    REST = auto()  # all that followed, in this stream
    EDGE = auto()  # as REST, but on purpose: it counts only if the time after it is asked about


@dataclass
class BlindSpot:
    """The KV that could have been read without a record, from event `seq` on."""

    seq: int
    extent: Extent
    sources: frozenset[int]
    since: float  # the time of these sources' last event before it
    requests: set[int] = field(default_factory=set)  # those in flight, and the writers of what was in the pools
    contexts: list[Array] = field(default_factory=list)  # of what was in the pools
    verified_so_far: set[int] = field(default_factory=set)  # of those in flight, the ones that had met no gap


@dataclass
class UnverifiedReads:
    """What one request's unverified reads may have met."""

    writers: set[int] = field(default_factory=set)
    contexts: set[int] = field(default_factory=set)
    of_unknown_origin: bool = False


class RawOutput(NamedTuple):
    """What the guard did with a request's output tokens from `start` to `stop`."""

    request: int  # 0 if it is known only by `name`: the last request with that id to arrive before `time`
    name: str | None
    outcome: str
    reason: str
    start: int
    stop: int
    time: float
    contained: bool | None  # nothing left the engine from this rank's first wrong or unverified read on
    why: str | None = None  # of an engine that has no guard although one was asked for


@dataclass(slots=True)
class RequestResult:
    info: dict[str, Any]
    source: int
    arrived: float
    prompt_length: int
    ended: float = 0.0
    status: str = "open"
    length: int = 0
    reads: int = 0
    first_event: int = 0
    last_event: int = 0
    in_gap: bool = False  # some of its reads may have gone unrecorded
    rejected: int = 0  # the event at which the engine refused it
    sender: int = 0  # the same request, as the engine that sent its KV knew it
    transferred: bool = False  # it sent KV to another engine or a store, or received some
    sent_taint: bool = False  # it sent KV after a wrong read
    unwatched: bool = False  # says a findings file: its KV could be read unseen, or some of its own reads were
    was_read: bool = False  # by another request, before the checkpoint
    carried: bool = False  # it began before the checkpoint, or on another node
    read: Array = field(default_factory=_no_runs)
    unverified: Array = field(default_factory=_no_runs)


@dataclass
class PoolResult:
    info: dict[str, Any]
    source: int
    low: int  # the slots that any event touched are within [low, high)
    high: int = 0
    has_claims: bool = False
    last_blind_spot: int = -1  # its event number
    fingerprints: int = 0
    fingerprints_skipped: int = 0
    tensors: int = 0
    tensors_skipped: int = 0


@dataclass
class CheckResults:
    capture: dict[str, Any] = field(default_factory=dict)
    sources: dict[int, dict[str, Any]] = field(default_factory=dict)
    labels: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # by source, for requests recorded elsewhere
    pools: dict[int, PoolResult] = field(default_factory=dict)
    requests: dict[int, RequestResult] = field(default_factory=dict)
    findings: dict[FindingKey, RawFinding] = field(default_factory=dict)
    hazards: dict[tuple[str, int, int, int], RawHazard] = field(default_factory=dict)
    gaps: list[RawGap] = field(default_factory=list)
    # Transfers that sent too little. Each is a gap, unless its RECEIVE turns up.
    unreceived_transfers: dict[str, RawGap] = field(default_factory=dict)
    blind_spots: list[BlindSpot] = field(default_factory=list)
    unverified_reads: dict[int, UnverifiedReads] = field(default_factory=dict)  # by reader
    source_times: dict[int, float] = field(default_factory=dict)  # by source, when it was last heard from
    checkpoints: dict[int, float] = field(default_factory=dict)  # by event, the time of each that a stream starts from
    cuts: dict[int, float] = field(default_factory=dict)  # by event, the time at which an export was cut
    short_receipts: dict[int, int] = field(default_factory=dict)  # by event, how many of its slots were filled
    devices: list[tuple[int, float, dict[str, Any]]] = field(default_factory=list)  # event, time, sample
    outputs: list[RawOutput] = field(default_factory=list)
    has_unmatched_loads: bool = False  # some KV from a store matched no known write
    last_time: float = 0.0
    since: float = 0.0  # the time of the checkpoint that it starts from, if any
    until: float = 0.0  # where an export was cut


def verdict(kinds: set[str], observed: bool) -> str:
    """For a capture or one request, given the kinds of its findings and whether all of it was seen and verified."""
    if kinds:
        return "leak" if FOREIGN in kinds else "corrupt"
    return "clean" if observed else "inconclusive"


class RequestVerdict(NamedTuple):
    """A request's verdict, and the positions that it rests on."""

    verdict: str
    verified: Array
    wrong: Array
    unverified: Array


def judge_request(result: RequestResult, findings: list[RawFinding], has_read: bool) -> RequestVerdict:
    wrong = union(*(finding.positions for finding in findings)) if findings else NO_RUNS
    unverified = without(result.unverified, wrong)
    observed = not (len(unverified) or result.in_gap)
    outcome = verdict({finding.kind for finding in findings}, observed) if has_read or not observed else "no reads"
    return RequestVerdict(outcome, without(without(result.read, wrong), unverified), wrong, unverified)
