"""The few events that prove a finding."""

from collections.abc import Iterator

import numpy as np

from kvforensics.check import copy_route
from kvforensics.check.pool import BY_OWNER, GIVEN_TWICE, LATE, STRAY, UNFILLED, ShadowPool
from kvforensics.check.results import TAINTED, RawFinding, RawWitness
from kvforensics.check.sequences import Holding
from kvforensics.check.state import CheckerState
from kvforensics.events.model import BLANK
from kvforensics.events.runs import Array, covers, to_runs, union

_MAX_ENTRIES = 256
_MAX_EVENTS_A_ROLE = 32
_OF_EARLIER_COPIES = ("bad-transfer", "cache-key", "unknown")  # with other causes, how the KV got there is no matter


def add(state: CheckerState, finding: RawFinding, holding: Holding, positions: Array, slots: Array) -> None:
    if len(finding.witness) >= _MAX_ENTRIES:
        return
    pool, entries = holding.pool, finding.witness

    def note(role: str, seq: int, request: int, indices: Array) -> None:
        if seq and len(indices):
            entries.append(RawWitness(role, seq, request, union(to_runs(indices))))

    def note_each(role: str, column: Array, indices: Array, request: int = 0) -> None:
        for seq in np.unique(column[indices])[:_MAX_EVENTS_A_ROLE].tolist():
            note(role, seq, request, indices[column[indices] == seq])

    def note_history(of: Holding, roles: tuple[str, ...], indices: Array) -> None:
        for role, seq, runs in of.history:
            if role in roles:
                note(role, seq, of.request, indices[covers(union(runs), indices)])

    computed, how = pool.computed[slots], pool.how[slots]
    moved = pool.landed[slots] > computed
    unseen = moved & (pool.landed[slots] == pool.changed[slots])
    scrubbed = moved & ~unseen & (pool.copied_for[slots] == 0)
    if finding.writer:
        note("wrote", int(computed[~moved].min(initial=2**62)), finding.writer, slots[~moved])
        note("computed", int(computed[moved].min(initial=2**62)), finding.writer, slots[moved])
    note_each("padded", pool.computed, slots[~moved & (pool.context[slots] == BLANK) & np.isin(how, (STRAY, UNFILLED))])
    note_each("copied", pool.landed, slots[moved & ~unseen & ~scrubbed])
    note_each("scrubbed", pool.landed, slots[scrubbed])
    note_each("intact", pool.last_intact, slots[unseen])
    note_each("changed", pool.landed, slots[unseen])
    note_history(holding, ("shared", "allocated"), slots)

    if finding.kind != TAINTED:
        note_each("released", pool.released, slots[pool.released[slots] > np.maximum(computed, pool.landed[slots])])
        # Of a decode step's allocations, a checkpoint keeps only the time.
        holders = np.where(pool.owner[slots] != 0, pool.owner[slots], pool.writer[slots] * (how == BY_OWNER))
        holders[pool.allocated[slots] > pool.restored] = 0
        twice = pool.marks[slots] & GIVEN_TWICE != 0
        for holder in np.unique(holders).tolist():
            note_each("allocated", pool.allocated, slots[(holders == holder) & ~twice], holder)
            note_each("reallocated", pool.allocated, slots[(holders == holder) & twice], holder)
    if finding.kind != TAINTED and finding.cause in _OF_EARLIER_COPIES and pool.has_provenance:
        for role, events in _earlier_copies(finding, pool, slots):
            for seq in np.unique(events[events != 0])[:_MAX_EVENTS_A_ROLE].tolist():
                note(role, seq, 0, slots[events == seq])
    if finding.cause == "late-write":
        late_for = np.where(moved, pool.copied_for[slots], pool.writer[slots])
        for request in np.unique(late_for[how == LATE]).tolist():
            if request in state.sequences:
                note_history(state.sequences[request].holding(pool), ("released", "sent"), slots[late_for == request])
    if finding.cause == "unfilled-page" and holding.last_copy and holding.last_copy[0] > pool.allocated[slots].min():
        entries.append(RawWitness("filled", holding.last_copy[0], holding.request, holding.last_copy[1]))
    if finding.cause in ("unfilled-page", "bad-transfer") and (
        sender := state.results.requests[holding.request].sender
    ):
        rejected = state.results.requests[sender].rejected
        note("rejected", rejected * (rejected < holding.last_read.seq), holding.request, slots)
    if finding.cause == "stale-pointer" and finding.kind != TAINTED:
        note_history(holding, ("released",), slots)
        if not finding.left_by:
            _name_who_left(finding, holding, int(positions[0]), int(slots[0]))
    note("read", holding.last_read.seq, holding.request, slots)


def _earlier_copies(finding: RawFinding, pool: ShadowPool, slots: Array) -> Iterator[tuple[str, Array]]:
    """Roles, each with its event for each slot or 0: what happened to the KV before the last copy brought it."""
    route = copy_route.of(pool, slots)
    earlier = np.where(route.fault_event == pool.landed[slots], 0, route.fault_event)
    yield "miscopied", np.where(route.fault == copy_route.BAD_COPY, earlier, 0)
    yield "underfilled", np.where(route.fault == copy_route.SHORT_FILL, earlier, 0)
    if finding.cause == "cache-key":
        yield "matched", np.where(route.fault == copy_route.LOOKUP, earlier, 0)
    for hop in route.hops:
        yield "relayed", np.where(hop == route.fault_event, 0, hop)


def _name_who_left(finding: RawFinding, holding: Holding, position: int, slot: int) -> None:
    """The row's history where rows are recorded; else whoever last gave the slot up, or else its holder."""
    pool = holding.pool
    row = pool.rows.get(holding.row) if holding.row is not None else None
    if holding.has_released(np.array([slot]))[0]:
        finding.left_by = holding.request
    elif row and position < len(row.slots) and row.slots[position] == slot:
        finding.left_by, finding.row = int(row.left_by[position]), holding.row
    else:
        finding.left_by = int(pool.released_by[slot] or pool.owner[slot])
