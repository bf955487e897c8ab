"""Requests with which nothing is wrong so far, kept in flat arrays so that one compiled loop can check many events.

Such a *packed* request has a record, and another for its holding in each pool. Its contexts and block tables lie in a
ring. It becomes a `Sequence` for good when the general code first asks for it, or when the ring comes round to it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvforensics.check.pool import BlockTableRow, ShadowPool
from kvforensics.check.sequences import NO_SLOT, Holding, LastRead, Sequence
from kvforensics.check.slots import Slots
from kvforensics.check.state import CheckerState
from kvforensics.events.runs import Array, grown

RING_ENTRIES = 5 << 22  # enough for the ended requests that are remembered, with a table in each of two pools
_MAX_ROWS = 1 << 14  # of the engine's block table; a request in a later one is not packed

RECORD = np.dtype(
    [
        *((flag, np.bool_) for flag in ("can_be_packed", "is_packed", "is_changed", "has_ended")),
        ("holding_count", np.int32),
        ("labels", np.int32),  # equal for requests of one tenant and salt
        ("contexts", np.int32),  # their place in the ring, where they have `room` entries
        ("ring_start", np.int64),  # how much of the ring had been used at its arrival
        *((count, np.int64) for count in ("prompt_length", "room", "length", "last_event")),
        *((field, np.int64) for field in ("reads", "read_start", "read_stop")),
    ],
    align=True,
)

HOLDING = np.dtype(
    [
        ("first_event", np.int64),  # 0 if the request has no holding in the pool
        # Places in the ring. The table has `room` entries, and runs follow their count.
        *((place, np.int32) for place in ("table", "shared", "share_runs", "release_runs", "write_runs", "copy_runs")),
        *((count, np.int64) for count in ("room", "table_length", "shared_count")),
        *((event, np.int64) for event in ("share_event", "release_event", "write_event", "copy_event")),
        *((f"last_read_{field}", np.int64) for field in ("event", "step", "first", "stop")),
        ("last_read_discarded", np.bool_),
        ("table_is_own", np.bool_),  # at its release, it had read its whole table, and so held all those slots
        ("row_ref", np.int32),  # its row of the engine's block table, from 1
    ],
    align=True,
)

_NO_HOLDINGS = np.zeros(0, HOLDING)

# What one call of the compiled loop takes and gives back of each pool.
POOL_PROGRESS = np.dtype(
    [
        ("low", np.int64),  # as in `PoolResult`
        ("high", np.int64),
        ("recent_writes", np.int64),  # where the next one goes
        ("fingerprints", np.int64),
    ]
)

# What the compiled loop takes and gives back, other than arrays.
PROGRESS = np.dtype(
    [
        ("ring_used", np.int64),  # it only grows: an entry's place is the remainder by the ring's size
        ("ring_limit", np.int64),
        ("freed_runs", np.int64),  # in this block
        # The rest are of one call.
        ("changed", np.int64),  # requests
        ("last_ended", np.int64),
        ("work", np.int64),  # slots
        ("last_time", np.float64),
        ("source_time", np.float64),
    ],
    align=True,
)


class _Sequences(dict[int, Sequence]):
    """Has the packed requests too, and unpacks those that are asked for."""

    def __init__(self, packed: set[int], unpack: Callable[[int], Sequence]) -> None:
        self._packed = packed
        self._unpack = unpack

    def __missing__(self, number: int) -> Sequence:
        if number not in self._packed:
            raise KeyError(number)
        return self._unpack(number)

    def __contains__(self, number: object) -> bool:
        return dict.__contains__(self, number) or number in self._packed

    def __len__(self) -> int:
        return super().__len__() + len(self._packed)

    def __delitem__(self, number: int) -> None:
        self.get(number)
        super().__delitem__(number)

    def get(self, number: int, default: Any = None) -> Any:
        return self._unpack(number) if number in self._packed else super().get(number, default)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted([*super().__iter__(), *self._packed]))

    def keys(self) -> Any:
        return list(self)

    def values(self) -> Any:
        return [self[number] for number in self]

    def items(self) -> Any:
        return [(number, self[number]) for number in self]


class PackedState(CheckerState):
    def __init__(self) -> None:
        super().__init__()
        self.packed: set[int] = set()
        self.sequences = _Sequences(self.packed, self._unpack)
        self.records: Array = np.zeros(1, RECORD)  # by request
        self._holdings: dict[int, Array] = {}  # by pool and request
        self.row_occupants: dict[int, Array] = {}  # by pool; to be cleared when the general code changes a row
        self.ring: Array = np.empty(RING_ENTRIES, np.int64)  # takes no memory until it is used
        self._oldest = 1  # no request before it is packed

    def make_room_for(self, request: int) -> None:
        """For requests up to this one, before they are declared."""
        self.records = grown(self.records, request + 1)
        self.lengths = grown(self.lengths, request + 1)
        self.has_deferred = grown(self.has_deferred, request + 1)
        self.last_bad_step = grown(self.last_bad_step, request + 1, -1)
        self.receivers = grown(self.receivers, request + 1)
        for pool in self.pools.values():
            pool.make_room(request)

    def holdings_in(self, pool: int) -> Array:
        """The record of each request's holding in this pool."""
        self._holdings[pool] = grown(self._holdings.get(pool, _NO_HOLDINGS), len(self.records))
        return self._holdings[pool]

    def occupants_in(self, pool: ShadowPool) -> Array:
        """The occupant of each row of the engine's block table."""
        if pool.number not in self.row_occupants:
            occupants = np.zeros(_MAX_ROWS, np.int64)
            numbers = [number for number in pool.rows if 0 <= number < _MAX_ROWS]
            occupants[numbers] = [pool.rows[number].occupant for number in numbers]
            self.row_occupants[pool.number] = occupants
        return self.row_occupants[pool.number]

    def occupy_row(self, pool: ShadowPool, number: int, request: int) -> None:
        """As the general code does, but the last occupant stays packed where it can."""
        row = pool.rows.get(number) or pool.rows.setdefault(number, BlockTableRow())
        occupant = row.occupant
        if occupant in self.sequences and not self._leave_row(pool, row):
            self.sequence(occupant).holding(pool).leave_row(row)
        row.occupant = request

    def _leave_row(self, pool: ShadowPool, row: BlockTableRow) -> bool:
        """`Holding.leave_row`, if the occupant is packed and put all its entries there itself."""
        if row.occupant not in self.packed or self.has_deferred[row.occupant]:
            return False
        record = self.holdings_in(pool.number)[row.occupant]
        if not record["table_is_own"]:
            return False
        length = int(record["table_length"])
        row.slots = grown(row.slots, length, NO_SLOT)
        row.left_by = grown(row.left_by, length)
        row.slots[:length] = self.ring[record["table"] :][:length]
        row.left_by[:length] = row.occupant
        return True

    def _holdings_of(self, request: int) -> list[tuple[ShadowPool, Any]]:
        """In the order in which they began."""
        held = [
            (self.pools[pool], holdings[request])
            for pool, holdings in self._holdings.items()
            if pool in self.pools and request < len(holdings) and holdings[request]["first_event"]
        ]
        return held if len(held) < 2 else sorted(held, key=lambda pair: pair[1]["first_event"])

    def unpack_before(self, ring_position: int) -> None:
        """Unpack the requests that may have entries before this position, so that those can be used again."""
        starts = self.records["ring_start"]
        while self._oldest <= self.highest_request:
            if self._oldest in self.packed:
                if starts[self._oldest] >= ring_position:
                    return
                self._unpack(self._oldest)
            self._oldest += 1

    def update_results(self, numbers: Array) -> None:
        """Copy these requests' changed records to their results, which all other code reads."""
        records = self.records[numbers]
        self.records["is_changed"][numbers] = False
        spans = np.column_stack([records["read_start"], records["read_stop"]]).reshape(-1, 1, 2)
        fields = (records[field].tolist() for field in ("length", "reads", "last_event"))
        for number, span, length, reads, last_event in zip(numbers.tolist(), spans, *fields, strict=True):
            result = self.results.requests[number]
            result.length = length
            result.reads = reads
            result.last_event = last_event
            if reads:
                result.read = span

    def forget(self, request: int) -> None:
        if request not in self.packed or self.has_deferred[request]:
            super().forget(request)
            return
        held = self._holdings_of(request)
        for pool, record in held:
            row = pool.rows.get(record["row_ref"] - 1) if pool.rows else None
            if record["shared_count"] or (row and row.occupant == request and not self._leave_row(pool, row)):
                super().forget(request)
                return
        self.packed.remove(request)
        self.records["is_packed"][request] = False
        for pool, _ in held:
            pool.checked_to[request] = 0
            pool.claim_counts[request] = 0

    def _unpack(self, number: int) -> Sequence:
        self.packed.remove(number)
        self.records["is_packed"][number] = False
        record = self.records[number]
        result = self.results.requests[number]
        sequence = Sequence(number, result, known_since=result.first_event)
        sequence.set_contexts(0, self.ring[record["contexts"] :][: record["length"]].view(np.uint64))
        self.sequences[number] = sequence
        for pool, packed in self._holdings_of(number):
            self._unpack_holding(dict(zip(HOLDING.names or (), packed.item(), strict=True)), sequence.holding(pool))
        return sequence

    def _unpack_holding(self, record: dict[str, Any], holding: Holding) -> None:
        ring = self.ring

        def runs(place: str) -> Array:
            start = record[place] + 1
            return ring[start : start + 2 * ring[start - 1]].reshape(-1, 2).copy()

        holding.set_table(0, ring[record["table"] :][: record["table_length"]])
        holding.shared = ring[record["shared"] :][: record["shared_count"]].copy()
        fields = ("event", "step", "first", "stop", "discarded")
        holding.last_read = LastRead(*(record[f"last_read_{field}"] for field in fields))
        if record["row_ref"]:
            holding.row = record["row_ref"] - 1
        if record["share_event"]:
            holding.history.append(("shared", record["share_event"], runs("share_runs")))
        if record["release_event"]:
            holding.history.append(("released", record["release_event"], runs("release_runs")))
        if record["write_event"]:
            holding.last_write = record["write_event"], Slots(runs("write_runs"))
        if record["copy_event"]:
            holding.last_copy = record["copy_event"], runs("copy_runs")
