"""All that the checker remembers between events."""

import itertools
from collections.abc import Callable
from types import ModuleType

import numpy as np

from kvforensics.check import blind_spots
from kvforensics.check.bad_ranges import BadRanges
from kvforensics.check.pending_transfers import PendingTransfer, PendingTransfers
from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.read_listener import ReadListener
from kvforensics.check.results import CheckResults, RawHazard, RequestResult, TaintOrigin
from kvforensics.check.saves import SaveIndex
from kvforensics.check.senders import SenderLog
from kvforensics.check.sequences import LastRead, Sequence
from kvforensics.events.model import FIRST_DIGEST, TOKENS_REPEATED, UNKNOWN, Event
from kvforensics.events.retention import EndedRequests
from kvforensics.events.runs import NO_RUNS, Array, grown, to_runs, union

_MAX_DEFERRED_STEPS = 2048
_MAX_DEFERRED_STEPS_LIVE = 512  # a flush delays a collector's alerts


class CheckerState:
    def __init__(self) -> None:
        self.results = CheckResults()
        self.pools: dict[int, ShadowPool] = {}
        self.sequences: dict[int, Sequence] = {}
        self._ended = EndedRequests()
        self._running: list[int] = []
        self._arrivals_seen = 0
        self.kernels: ModuleType | None = None  # loaded once the capture proves long
        self.origins: list[TaintOrigin] = []
        self._origin_numbers: dict[TaintOrigin, int] = {}
        # By request and pool, for each table that has had a finding or a hazard. Without one it is checked again.
        self.bad_ranges: dict[int, dict[int, BadRanges]] = {}
        self.transfers: dict[tuple[int, str], Event] = {}  # open TRANSFER_START events, by source and transfer id
        self.pending_transfers = PendingTransfers()
        self.partly_observed: set[int] = set()  # sources with a gap that lasts
        self.standing_gaps: dict[int, dict[str, bool]] = {}  # by source and reason: whether the gap lasts
        self.closed_sources: set[int] = set()
        self.copy_links: set[tuple[int, int]] = set()  # pairs of pools between which KV was copied
        self.senders: SenderLog | None = None  # only a collector's checker has one, for its checkpoints
        self.highest_request = 0
        self.read_listener = ReadListener()

        # For a checker of one node among several.
        self.uses_fleet_numbers = False  # so request numbers may skip
        self.find_remote_writes: Callable[[int, Array], list[SlotProvenance]] = lambda seq, fingerprints: []

        # For loads from a store outside the engine.
        self.saved_stretches: dict[tuple[int, str], list[tuple[Event, SlotProvenance]]] = {}  # by source and load
        self.save_index: SaveIndex | None = None  # only where the collector's SAVED events are not enough
        self.on_store_pool: Callable[[ShadowPool], None] = lambda pool: None

        # For restoring a checkpoint, or what another collector says of a transfer.
        self.past = [0]  # the event number of each PAST event, by its index
        self.carried_origins: dict[int, int] = {}  # our number for each stored taint origin
        self.restoring_transfer: SlotProvenance | None = None  # filled by the COLUMN events that follow

        # By request. They are arrays so that a whole decode step is checked at once.
        self.receivers: Array = np.zeros(1, np.int32)  # itself, or the request that its KV was sent to
        self.lengths: Array = np.zeros(0, np.int64)
        self.has_deferred: Array = np.zeros(0, np.bool_)  # see `defer_decode`
        self.last_bad_step: Array = np.zeros(0, np.int64)  # the last step in which it read wrong or tainted KV
        self._deferred: list[tuple[Event, Array, Array]] = []

    def declare(self, number: int, result: RequestResult) -> None:
        self.results.requests[number] = result
        self.highest_request = max(number, self.highest_request)
        self.lengths = grown(self.lengths, number + 1)
        self.has_deferred = grown(self.has_deferred, number + 1)
        self.last_bad_step = grown(self.last_bad_step, number + 1, -1)
        self.receivers = grown(self.receivers, number + 1)
        self.receivers[number] = number
        for pool in self.pools.values():
            pool.make_room(number)

    def declared_pool(self, event: Event) -> int:
        """The event's pool, or 0 if it has none."""
        if event.pool and event.pool not in self.results.pools:
            raise ValueError("a pool that was never declared")
        return event.pool

    def running(self) -> list[Sequence]:
        """The requests that have not ended. It looks only at those of its last answer, and at later arrivals."""
        requests = self.results.requests
        arrivals = itertools.islice(reversed(requests), len(requests) - self._arrivals_seen)
        self._running = [number for number in (*self._running, *arrivals) if requests[number].status == "open"]
        self._arrivals_seen = len(requests)
        return [self.sequences[number] for number in self._running if number in self.sequences]

    def sequence(self, request: int) -> Sequence:
        """A request with its tokens and tables up to date."""
        if self.has_deferred[request]:
            self.flush_decodes()
        return self.sequence_for_claims(request)

    def sequence_for_claims(self, request: int) -> Sequence:
        """Cheaper than `sequence`, as its tokens and tables may lack the latest decode steps."""
        if request not in self.sequences:
            # It ended too long ago: its tokens and claims are no longer known.
            result = self.results.requests[request]
            self.sequences[request] = Sequence(request, result, known_since=0)
            self.sequences[request].set_contexts(0, np.full(result.length, UNKNOWN, np.uint64))
        return self.sequences[request]

    def retire(self, request: int) -> None:
        """A request has ended. Forget those that ended long enough before it."""
        self.bad_ranges.pop(request, None)
        for old in self._ended.retire(request, int(self.lengths[request])):
            if old in self.sequences:
                self.forget(old)

    def forget(self, request: int) -> None:
        for holding in self.sequence(request).holdings.values():
            if holding.row is not None and holding.pool.rows[holding.row].occupant == request:
                holding.leave_row(holding.pool.rows[holding.row])
            holding.forget_claims()
            holding.claim_count = 0
        if self.senders:
            self.senders.add(self.sequences[request])
        del self.sequences[request]
        self.bad_ranges.pop(request, None)

    def defer_decode(self, event: Event, columns: Array, contexts: Array) -> None:
        """Put off adding a decode step to each request's own arrays, which is only cheap for many steps at once.

        The caller sets `has_deferred` for the requests.
        """
        self._deferred.append((event, columns, contexts))
        if len(self._deferred) >= (_MAX_DEFERRED_STEPS_LIVE if self.senders else _MAX_DEFERRED_STEPS):
            self.flush_decodes()

    def flush_decodes(self) -> None:
        if not self._deferred:
            return
        events, columns_by_step, contexts_by_step = zip(*self._deferred, strict=True)
        self._deferred = []
        # From here on there is one row for each request in each step.
        requests, positions, firsts, slots = np.concatenate(columns_by_step, axis=1)
        contexts = np.concatenate(contexts_by_step)
        event_of_row = np.repeat(np.arange(len(events)), list(map(len, contexts_by_step)))
        brings_token = np.array([event.ref != TOKENS_REPEATED for event in events])[event_of_row]
        any_unknown = contexts.min(initial=FIRST_DIGEST) < FIRST_DIGEST
        self.has_deferred[requests] = False

        pools, pool_of_event = np.unique([event.pool for event in events], return_inverse=True)
        request_and_pool = (requests - requests.min(initial=self.highest_request)) * len(pools)
        request_and_pool += pool_of_event[event_of_row]
        # numpy has a radix sort for 16-bit keys, which is many times faster.
        keys = request_and_pool.astype(np.min_scalar_type(request_and_pool.max(initial=0)))
        order = np.argsort(keys, kind="stable")
        bounds = [0, *(np.flatnonzero(np.diff(request_and_pool[order])) + 1).tolist(), len(order)]
        for start, end in itertools.pairwise(bounds):
            rows = order[start:end]
            first = rows[0]
            last = rows[-1]
            event = events[event_of_row[last]]
            pool = self.pools[event.pool]
            sequence = self.sequence_for_claims(int(requests[first]))
            if len(new_tokens := rows[brings_token[rows]]):
                sequence.set_contexts(int(positions[new_tokens[0]]), contexts[new_tokens])
            # A ring is read before the step's token is written to it.
            stop = int(positions[last]) + (0 if pool.ring else 1)
            holding = sequence.holding(pool)
            holding.set_table(int(positions[first]), slots[rows])
            holding.last_read = LastRead(event.seq, event.step, int(firsts[last]), stop)
            sequence.note_reads(int(firsts[first]), stop, len(rows))
            sequence.result.last_event = max(sequence.result.last_event, event.seq)
            if any_unknown and len(unknown := rows[contexts[rows] < FIRST_DIGEST]):
                self.mark_unverified(sequence.number, positions[unknown], events[event_of_row[unknown[0]]].seq)

    def adopt(self, transfer: PendingTransfer, receiver: int) -> SlotProvenance:
        """What the transfer carries, with the receiver as the writer of what its sender wrote: they are one request."""
        if transfer.request != receiver:
            self.receivers[transfer.request] = receiver
            self.results.requests[receiver].sender = transfer.request
        provenance = transfer.provenance()
        return provenance._replace(writer=self.receivers[provenance.writer])

    def origin_number(self, origin: TaintOrigin) -> int:
        if origin not in self._origin_numbers:
            self.origins.append(origin)
            self._origin_numbers[origin] = len(self.origins)
        return self._origin_numbers[origin]

    def hazard(
        self, kind: str, seq: int, pool: int, request: int, other: int = 0, slots: Array | None = None, prefix: int = 0
    ) -> None:
        key = kind, pool, request, other
        hazard = self.results.hazards.setdefault(key, RawHazard(*key, first_seq=seq, prefix=prefix))
        hazard.slots = union(hazard.slots, NO_RUNS if slots is None else to_runs(slots))

    def hazards_by(self, kind: str, seq: int, pool: int, request: int, others: Array, slots: Array) -> None:
        """`others` has the other request involved for each slot. Each distinct one gets a hazard."""
        if len(others):
            for other in np.unique(others).tolist():
                self.hazard(kind, seq, pool, request, other, slots[others == other])

    def mark_unverified(self, request: int, positions: Array, seq: int) -> None:
        """For the request's reads from event `seq` on."""
        result = self.results.requests[request]
        result.unverified = union(result.unverified, to_runs(positions))
        if len(positions):
            self.read_listener.on_unverified(request, int(positions.min()), seq)
        if len(positions) and request in self.sequences:
            blind_spots.note_unverified(self.results, self.sequences[request], positions)
