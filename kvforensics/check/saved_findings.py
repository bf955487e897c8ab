"""A finding as events that can be read without its segment, and back. docs/format.md describes them."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from kvforensics.check.causes import CAUSES
from kvforensics.check.pool import BY_OWNER
from kvforensics.check.results import (
    CORRUPT_READ,
    FOREIGN,
    KINDS,
    TAINTED,
    CheckResults,
    RawFinding,
    RawWitness,
    TaintOrigin,
)
from kvforensics.check.state import CheckerState
from kvforensics.events.model import MAX_POSITION, MAX_SLOTS, WITH_SOURCE_POOL, Event, Kind
from kvforensics.events.runs import Array, count, union

_FIXED_REQUESTS = 4  # the writer, `left_by`, and the origin's reader and writer; each witness's request follows
_MAX_SIZE = 1 << 24  # positions or slots; a few hostile bytes could ask for any number
WITNESS_ROLES = frozenset(
    (
        *("wrote", "computed", "padded", "scrubbed", "intact", "changed", "read"),
        *("copied", "miscopied", "underfilled", "relayed", "matched", "filled", "rejected", "sent"),
        *("shared", "allocated", "reallocated", "released"),
    )
)


class Severity(IntEnum):
    """The worst first. Stored, so numbers never change."""

    ACROSS_TENANTS = 0
    TENANTS_UNKNOWN = 1
    WITHIN_TENANT = 2
    TAINTED = 3
    CORRUPT = 4
    OTHER = 5


def severity(results: CheckResults, finding: RawFinding) -> Severity:
    if finding.kind != FOREIGN:
        return {TAINTED: Severity.TAINTED, CORRUPT_READ: Severity.CORRUPT}.get(finding.kind, Severity.OTHER)
    reader = results.requests[finding.reader].info.get("tenant")
    writer = results.requests[finding.writer].info.get("tenant") if finding.writer else None
    if reader is None or writer is None:
        return Severity.TENANTS_UNKNOWN
    return Severity.WITHIN_TENANT if reader == writer else Severity.ACROSS_TENANTS


def allocated_for(state: CheckerState, finding: RawFinding, entry: RawWitness) -> int:
    """The request to which a decode step allocated the witness's slots; 0 if they have been allocated again since."""
    pool = state.pools.get(finding.pool)
    slot = entry.slots.item(0)
    if pool is None or pool.allocated[slot] != entry.seq:
        return 0
    if pool.owner[slot]:
        return int(pool.owner[slot])
    return int(pool.writer[slot]) if pool.write_kind[slot] == BY_OWNER else 0


def finding_events(
    results: CheckResults, finding: RawFinding, actors: list[int], event_rows: Callable[[Array], Array]
) -> list[Event]:
    """PAST events for its witness, and then the FINDING. `actors` has each witness's request."""
    seqs = sorted({finding.first_seq, finding.last_seq, *(entry.seq for entry in finding.witness)})
    places = {seq: place for place, seq in enumerate(seqs, 1)}
    events = []
    for place, (kind, request, at, ref, step, time) in enumerate(event_rows(np.array(seqs)).tolist(), 1):
        original = at if kind == Kind.PAST else kind
        source_pool = ref if original in WITH_SOURCE_POOL and ref in results.pools else 0
        events.append(Event(Kind.PAST, request, at=original, stop=place, step=step, ref=source_pool, time=time))

    origin = finding.origin or TaintOrigin(finding.cause, 0, 0)
    requests = [finding.writer, finding.left_by, origin.reader, origin.writer, *actors]
    runs = [finding.positions, finding.writer_positions, finding.slots, *(entry.slots for entry in finding.witness)]
    event = Event(Kind.FINDING, finding.reader, finding.pool, stop=len(requests), ref=finding.steps)
    event.time = events[places[finding.first_seq] - 1].time
    event.numbers = np.concatenate([requests, list(map(len, runs)), *runs], axis=None, dtype=np.int64)
    event.info = {
        "kind": finding.kind,
        "cause": finding.cause,
        "row": finding.row,
        "roles": [entry.role for entry in finding.witness],
        "moments": [
            places[finding.first_seq],
            places[finding.last_seq],
            *(places[entry.seq] for entry in finding.witness),
        ],
    }
    return [*events, event]


def restore(state: CheckerState, event: Event) -> None:
    finding = _finding(state, event)
    key = finding.kind, finding.cause, finding.pool, finding.reader, finding.writer
    earlier = state.results.findings.setdefault(key, finding)
    if earlier is not finding:
        _merge(earlier, finding)


def _finding(state: CheckerState, event: Event) -> RawFinding:
    info = event.info
    requests = event.numbers[: event.stop].tolist()
    if info["kind"] not in KINDS or info["cause"] not in CAUSES or event.pool not in state.results.pools:
        raise ValueError("a finding of no known kind, cause or pool")
    if not WITNESS_ROLES.issuperset(info["roles"]):
        raise ValueError("a witness of no known role")
    if not event.request or not all(request in state.results.requests for request in requests if request):
        raise IndexError("an unknown request")
    if min(info["moments"]) < 1:
        raise IndexError("an unknown moment")
    writer, left_by, origin_reader, origin_writer = requests[:_FIXED_REQUESTS]
    actors = requests[_FIXED_REQUESTS:]
    first_seq, last_seq, *seqs = (state.past[index] for index in info["moments"])
    positions, writer_positions, slots, *witnessed = _lists_of_runs(event.numbers[event.stop :], len(actors) + 3)
    if not len(positions) or bool(writer) != bool(len(writer_positions)) or not all(map(len, [slots, *witnessed])):
        raise ValueError("a finding without positions or slots")
    if max(positions.max(), writer_positions.max(initial=0), *map(count, [slots, *witnessed])) > _MAX_SIZE:
        raise IndexError("a position past the limit")
    return RawFinding(
        info["kind"],
        info["cause"],
        event.pool,
        event.request,
        writer,
        first_seq,
        last_seq,
        steps=event.ref,
        positions=union(positions),
        writer_positions=union(writer_positions),
        slots=union(slots),
        left_by=left_by,
        row=info.get("row"),
        origin=TaintOrigin(info["cause"], origin_reader, origin_writer) if origin_reader else None,
        witness=[RawWitness(*entry) for entry in zip(info["roles"], seqs, actors, witnessed, strict=True)],
    )


def _lists_of_runs(numbers: Array, lists: int) -> list[Array]:
    sizes = numbers[:lists]
    runs = numbers[lists:].reshape(-1, 2).copy()
    if sizes.min() < 0 or sizes.sum() != len(runs):
        raise ValueError("a finding's runs do not add up")
    if runs.min() < 0 or runs.max() > MAX_SLOTS or (runs[:, 0] >= runs[:, 1]).any():
        raise ValueError("an impossible run")
    return np.split(runs, sizes.cumsum()[:-1])


def _merge(finding: RawFinding, later: RawFinding) -> None:
    """`later` is the same finding, from a later segment."""
    positions = union(finding.positions, later.positions)
    slots = union(finding.slots, later.slots)
    if count(positions) > count(finding.positions) or count(slots) > count(finding.slots):
        finding.witness += later.witness
    finding.positions = positions
    finding.slots = slots
    finding.writer_positions = union(finding.writer_positions, later.writer_positions)
    finding.last_seq = later.last_seq
    finding.steps += later.steps


def validate_exposed(state: CheckerState, event: Event) -> None:
    """Only validates the event. It is the analysis that reads who had sent the text."""
    requests, sizes = event.numbers.reshape(2, event.stop)
    if not all(request in state.results.requests for request in requests.tolist()):
        raise IndexError("an unknown request")
    if count(event.runs) != len(event.digests) or sizes.min() < 1 or sizes.max() > len(event.digests):
        raise ValueError("a text of the wrong length")
    if event.runs.min() < 0 or max(event.runs.max(), sizes.sum()) > MAX_POSITION:
        raise IndexError("a position past the limit")
