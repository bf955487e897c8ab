"""What a pool held when its recording ended, and the events by which a later recording of that pool regains it.

A slot is regained only if a new fingerprint of it equals the one on record. The others stay unknown.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvforensics.check.causes import CAUSES
from kvforensics.check.pool import PRESUMED, ShadowPool, SlotProvenance
from kvforensics.check.results import FOREIGN, CheckResults, TaintOrigin
from kvforensics.check.state import CheckerState
from kvforensics.events.model import FIRST_DIGEST, UNKNOWN, Event, Kind, Record
from kvforensics.events.runs import Array, to_runs

# If more of a pool's slots have the fingerprint of other KV, its fingerprints cover too little of a slot to be trusted.
_MAX_AMBIGUOUS_SHARE = 0.01


class EarlierRequest(NamedTuple):
    info: Record  # its `run` is the one that recorded it
    arrived: float
    ended: float
    status: str
    prompt_length: int
    length: int
    was_read: bool

    def events(self, number: int, source: int) -> Iterator[Event]:
        """Declare it again, as a checkpoint does."""
        source = 0 if self.info.get("remote") else source
        info = dict(self.info)
        yield Event(Kind.REQUEST, number, stop=self.prompt_length, time=self.arrived, source=source, info=info)
        outcome = Event(Kind.CARRIED, number, stop=self.length, time=self.ended, numbers=np.zeros(2, np.int64))
        outcome.info = {"status": self.status, "was_read": self.was_read}
        yield outcome


@dataclass(frozen=True, eq=False)
class EarlierKv:
    """The slots whose KV and fingerprint were known. Requests and taint origins have the earlier checker's numbers."""

    pool_id: str
    slots: Array  # ascending
    provenance: SlotProvenance
    times: Array  # when each slot's KV was computed
    requests: dict[int, EarlierRequest]
    origins: list[TaintOrigin]

    def events(
        self, pool: ShadowPool, slots: Array, seen: Array, declare: Callable[[EarlierRequest], int]
    ) -> Iterator[Event]:
        """Regain those of the `slots` whose fingerprints are unchanged. `declare` gives a request's new number."""
        rows = self.slots.searchsorted(slots).clip(max=len(self.slots) - 1)
        rows = rows[(self.slots[rows] == slots) & (self.provenance.fingerprint[rows] == seen)]
        if not len(rows):
            return
        writer_and_position = self.provenance.writer[rows].astype(np.int64) << 32 | self.provenance.position[rows]
        rows = rows[np.argsort(writer_and_position, kind="stable")]
        rows = rows[np.diff(rows, prepend=-1) != 0]  # several requests may have read one slot
        kv = self.provenance.select(rows)
        breaks = (np.diff(kv.writer) != 0) | (np.diff(kv.position) != 1) | (np.diff(kv.taint) != 0)
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows)]):
            writer = declare(self.requests[kv.writer.item(start)])
            event = Event(Kind.REGAINED, writer, pool.number, kv.position.item(start), source=pool.source)
            event.time = self.times.item(rows[start])
            event.runs = to_runs(self.slots[rows[start:stop]])
            event.digests = kv.context[start:stop]
            if taint := kv.taint.item(start):
                cause, *parties = self.origins[taint - 1]
                numbers = np.array([declare(self.requests[party]) if party else 0 for party in parties], np.int64)
                event.ref = 1
                yield Event(Kind.ORIGIN, stop=event.ref, ref=CAUSES[cause].code, numbers=numbers)
            yield event


def pool_id(results: CheckResults, number: int) -> str:
    """Equal for one pool of one engine process in all its recordings, which give it different names."""

    def layout(info: Record) -> Record:
        return {key: value for key, value in info.items() if key not in ("name", "warm")}

    pool = results.pools[number]
    # Cache groups of one layout may overlay the same memory, and only their order tells them apart.
    alike = [
        other_number
        for other_number, other in results.pools.items()
        if other.source == pool.source and layout(other.info) == layout(pool.info)
    ]
    return json.dumps([results.sources.get(pool.source), layout(pool.info), alike.index(number)], sort_keys=True)


def take(state: CheckerState, pool: ShadowPool, event_times: Array) -> EarlierKv | None:
    """None if nothing could be regained. `event_times` has the time of each event that the checker was fed."""
    state.flush_decodes()
    contexts = np.where(pool.context == UNKNOWN, pool.context_before_gap, pool.context)
    slots = np.flatnonzero((contexts >= FIRST_DIGEST) & (pool.fingerprint >= FIRST_DIGEST))
    provenance = pool.provenance(slots)._replace(context=contexts[slots])
    ambiguous = _is_ambiguous(provenance)
    if np.count_nonzero(ambiguous) > _MAX_AMBIGUOUS_SHARE * len(slots):
        return None
    usable = ~ambiguous & (provenance.writer > 0) & (pool.write_kind[slots] != PRESUMED)
    usable &= ~_awaits_its_read(state, pool, provenance)
    if not usable.any():
        return None
    provenance = provenance.select(usable)
    numbers = set(np.unique(provenance.writer).tolist())
    for taint in filter(None, np.unique(provenance.taint).tolist()):
        numbers |= {state.origins[taint - 1].reader, state.origins[taint - 1].writer}
    return EarlierKv(
        pool_id=pool_id(state.results, pool.number),
        slots=slots[usable],
        provenance=provenance,
        times=np.append(0.0, event_times)[provenance.computed],
        requests=earlier_requests(state.results, numbers - {0}),
        origins=list(state.origins),
    )


def _is_ambiguous(provenance: SlotProvenance) -> Array:
    """Which slots have a fingerprint that KV of another context has too. All zeros are never known by theirs."""
    order = np.argsort(provenance.fingerprint)
    fingerprints = provenance.fingerprint[order]
    contexts = provenance.context[order]
    collides = (fingerprints[1:] == fingerprints[:-1]) & (contexts[1:] != contexts[:-1])
    return np.isin(provenance.fingerprint, fingerprints[1:][collides])


def _awaits_its_read(state: CheckerState, pool: ShadowPool, provenance: SlotProvenance) -> Array:
    """KV whose step has no read on record. That read may have been wrong, and tainted it."""
    last_reads = np.full(state.highest_request + 1, np.iinfo(np.int64).max)
    for number, sequence in state.sequences.items():
        if sequence.result.status == "open" and (holding := sequence.holdings.get(pool.number)):
            last_reads[number] = holding.last_read.seq
    awaits: Array = provenance.computed > last_reads[provenance.writer]
    return awaits


def earlier_requests(results: CheckResults, numbers: set[int]) -> dict[int, EarlierRequest]:
    exposed = {finding.writer for finding in results.findings.values() if finding.kind == FOREIGN}
    requests = {}
    for number in numbers:
        result = results.requests[number]
        requests[number] = EarlierRequest(
            info={"run": results.capture["run"], **result.info},
            arrived=result.arrived,
            ended=result.ended,
            status="unknown" if result.status == "open" else result.status,
            prompt_length=result.prompt_length,
            length=result.length,
            was_read=result.was_read or number in exposed,
        )
    return requests
