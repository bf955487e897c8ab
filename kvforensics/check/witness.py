"""A finding's witness: the few events that prove it."""

import numpy as np

from kvforensics.check import copy_route
from kvforensics.check.pool import BY_OWNER, GIVEN_TWICE, LATE, STRAY, UNFILLED
from kvforensics.check.results import TAINTED, RawFinding, RawWitness
from kvforensics.check.sequences import Holding
from kvforensics.check.state import CheckerState
from kvforensics.events.model import BLANK
from kvforensics.events.runs import Array, covers, to_runs, union

MAX_ENTRIES = 256
_MAX_EVENTS_PER_ROLE = 32


class WitnessBuilder:
    """Adds to a finding's witness, for the positions that a read has just added to the finding."""

    def __init__(
        self, state: CheckerState, finding: RawFinding, holding: Holding, positions: Array, slots: Array
    ) -> None:
        self.state = state
        self.finding = finding
        self.holding = holding  # the reader's
        self.pool = holding.pool
        self.positions = positions
        self.slots = slots
        self.was_replaced = self.pool.replaced[slots] > self.pool.computed[slots]

    def add(self, role: str, seq: int, request: int, slots: Array) -> None:
        if seq and len(slots):
            self.finding.witness.append(RawWitness(role, seq, request, union(to_runs(slots))))

    def add_from_column(self, role: str, column: Array, slots: Array, request: int = 0) -> None:
        """An entry for each event that the pool's `column` has for these slots."""
        for seq in np.unique(column[slots])[:_MAX_EVENTS_PER_ROLE].tolist():
            self.add(role, seq, request, slots[column[slots] == seq])

    def add_from_history(self, holding: Holding, roles: tuple[str, ...], slots: Array) -> None:
        for role, seq, runs in holding.history:
            if role in roles:
                self.add(role, seq, holding.request, slots[covers(union(runs), slots)])

    def add_writes(self) -> None:
        """Who computed the KV, and what has changed the slots since."""
        pool = self.pool
        slots = self.slots
        in_place = ~self.was_replaced
        unrecorded = self.was_replaced & (pool.replaced[slots] == pool.changed[slots])
        scrubbed = self.was_replaced & ~unrecorded & (pool.copied_for[slots] == 0)
        padded = in_place & (pool.context[slots] == BLANK) & np.isin(pool.write_kind[slots], (STRAY, UNFILLED))
        for role, written in (("wrote", slots[in_place]), ("computed", slots[self.was_replaced])):
            if self.finding.writer and len(written):
                self.add(role, int(pool.computed[written].min()), self.finding.writer, written)
        self.add_from_column("padded", pool.computed, slots[padded])
        self.add_from_column("copied", pool.replaced, slots[self.was_replaced & ~unrecorded & ~scrubbed])
        self.add_from_column("scrubbed", pool.replaced, slots[scrubbed])
        self.add_from_column("intact", pool.last_intact, slots[unrecorded])
        self.add_from_column("changed", pool.replaced, slots[unrecorded])

    def add_claims(self) -> None:
        """How the reader got the slots, and who else had them."""
        pool = self.pool
        slots = self.slots
        self.add_from_history(self.holding, ("shared", "allocated"), slots)
        if self.finding.kind == TAINTED:
            return
        last_change = np.maximum(pool.computed[slots], pool.replaced[slots])
        self.add_from_column("released", pool.released, slots[pool.released[slots] > last_change])
        # Of a decode step's allocations, a checkpoint keeps only the time, so the entry has to name the holder.
        former_owners = np.where(pool.write_kind[slots] == BY_OWNER, pool.writer[slots], 0)
        holders = np.where(pool.owner[slots] != 0, pool.owner[slots], former_owners)
        holders[pool.allocated[slots] > pool.restored] = 0
        twice = pool.marks[slots] & GIVEN_TWICE != 0
        for holder in np.unique(holders).tolist():
            self.add_from_column("allocated", pool.allocated, slots[(holders == holder) & ~twice], holder)
            self.add_from_column("reallocated", pool.allocated, slots[(holders == holder) & twice], holder)

    def add_earlier_copies(self, with_lookup: bool = False) -> None:
        """What happened to the KV before the last copy brought it here."""
        if self.finding.kind == TAINTED or not self.pool.has_routes:
            return
        route = copy_route.of(self.pool, self.slots)
        earlier_fault = np.where(route.fault_event == self.pool.replaced[self.slots], 0, route.fault_event)
        faults = {"miscopied": copy_route.BAD_COPY, "underfilled": copy_route.SHORT_FILL}
        if with_lookup:
            faults["matched"] = copy_route.LOOKUP
        steps = [(role, np.where(route.fault == fault, earlier_fault, 0)) for role, fault in faults.items()]
        steps += [("relayed", np.where(hop == route.fault_event, 0, hop)) for hop in route.hops]
        for role, seqs in steps:
            for seq in np.unique(seqs[seqs != 0])[:_MAX_EVENTS_PER_ROLE].tolist():
                self.add(role, seq, 0, self.slots[seqs == seq])

    def add_late_writers(self) -> None:
        """The releases by the requests that wrote to these slots afterwards."""
        pool = self.pool
        written_for = np.where(self.was_replaced, pool.copied_for[self.slots], pool.writer[self.slots])
        for request in np.unique(written_for[pool.write_kind[self.slots] == LATE]).tolist():
            if request in self.state.sequences:
                holding = self.state.sequences[request].holding(pool)
                self.add_from_history(holding, ("released", "sent"), self.slots[written_for == request])

    def add_last_fill(self) -> None:
        """The last copy for the reader, if it came after these slots were allocated."""
        if self.holding.last_copy:
            seq, runs = self.holding.last_copy
            if seq > self.pool.allocated[self.slots].min():
                self.finding.witness.append(RawWitness("filled", seq, self.holding.request, runs))

    def add_rejection(self) -> None:
        """The REJECT event, if the engine that sent the reader's KV had rejected the request."""
        requests = self.state.results.requests
        sender = requests[self.holding.request].sender
        if sender and requests[sender].rejected < self.holding.last_read.seq:
            self.add("rejected", requests[sender].rejected, self.holding.request, self.slots)

    def add_stale_pointer(self) -> None:
        """The reader's own releases, and who left the first wrong entry in its block table."""
        finding = self.finding
        holding = self.holding
        if finding.kind == TAINTED:
            return
        self.add_from_history(holding, ("released",), self.slots)
        if finding.left_by:
            return
        position = self.positions.item(0)
        slot = self.slots.item(0)
        row = None if holding.row is None else self.pool.rows.get(holding.row)
        if holding.has_released(self.slots[:1])[0]:
            finding.left_by = holding.request
        elif row and position < len(row.slots) and row.slots[position] == slot:
            finding.left_by = int(row.left_by[position])
            finding.row = holding.row
        else:
            finding.left_by = int(self.pool.released_by[slot] or self.pool.owner[slot])

    def add_read(self) -> None:
        self.add("read", self.holding.last_read.seq, self.holding.request, self.slots)
