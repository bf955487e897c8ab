"""All that the checker remembers between events."""

import itertools
from collections.abc import Callable
from types import ModuleType

import numpy as np

from kvforensics.check import blind_spots
from kvforensics.check.pending_transfers import PendingTransfer, PendingTransfers
from kvforensics.check.pool import ShadowPool, SlotProvenance
from kvforensics.check.results import CheckResults, RawHazard, RequestResult, TaintOrigin
from kvforensics.check.senders import SenderLog
from kvforensics.check.sequences import LastRead, Sequence
from kvforensics.events.model import FIRST_DIGEST, TOKENS_REPEATED, UNKNOWN, Event
from kvforensics.events.retention import EndedRequests
from kvforensics.events.runs import NO_RUNS, Array, grown, to_runs, union

_MAX_UNSETTLED = 2048


class CheckerState:
    def __init__(self) -> None:
        self.results = CheckResults()
        self.pools: dict[int, ShadowPool] = {}
        self.sequences: dict[int, Sequence] = {}
        self.retention = EndedRequests()
        self.kernels: ModuleType | None = None  # loaded once the capture proves long
        self.origins: list[TaintOrigin] = []
        self._origin_numbers: dict[TaintOrigin, int] = {}
        self.transfers: dict[tuple[int, str], Event] = {}
        self.pending_transfers = PendingTransfers()
        self.partly_observed: set[int] = set()  # sources with a gap that lasts
        self.standing_gaps: dict[int, dict[str, bool]] = {}  # by source: why, and whether it lasts
        self.closed_sources: set[int] = set()
        self.copy_routes: set[tuple[int, int]] = set()  # pairs of pools between which KV was copied
        self.senders: SenderLog | None = None  # only a collector's checker has one, for its checkpoints
        # Where each node of a fleet has a checker of its own, its requests have the fleet's numbers.
        self.uses_fleet_numbers, self.highest_request = False, 0
        self.find_remote_writes: Callable[[int, Array], list[SlotProvenance]] = lambda seq, fingerprints: []
        # What the events of a checkpoint, or of another collector's parcel, point to.
        self.past = [0]
        self.carried_origins: dict[int, int] = {}
        self.unpacking: SlotProvenance | None = None
        self.receivers: Array = np.zeros(1, np.int32)  # by request: itself, or the one that its KV was sent to
        # By request, so that a whole decode step is checked at once.
        self.lengths: Array = np.zeros(0, np.int64)
        self.unsettled: Array = np.zeros(0, np.bool_)
        self.dirty_step: Array = np.zeros(0, np.int64)  # the last step in which it read wrong or tainted KV
        self._decodes: list[tuple[Event, Array, Array]] = []

    def declare(self, number: int, result: RequestResult) -> None:
        self.results.requests[number], self.highest_request = result, max(number, self.highest_request)
        self.lengths, self.unsettled = grown(self.lengths, number + 1), grown(self.unsettled, number + 1)
        self.dirty_step, self.receivers = grown(self.dirty_step, number + 1, -1), grown(self.receivers, number + 1)
        self.receivers[number] = number
        for pool in self.pools.values():
            pool.make_room(number)

    def sequence(self, request: int) -> Sequence:
        """A request with its tokens and tables up to date."""
        if self.unsettled[request]:
            self.settle()
        return self.claimant(request)

    def claimant(self, request: int) -> Sequence:
        """A request of which only the claims are needed."""
        if request not in self.sequences:
            # It ended too long ago: its tokens and claims are no longer known.
            result = self.results.requests[request]
            sequence = self.sequences[request] = Sequence(request, result, known_since=0)
            sequence.set_contexts(0, np.full(result.length, UNKNOWN, np.uint64))
        return self.sequences[request]

    def retire(self, request: int) -> None:
        for old in self.retention.retire(request, int(self.lengths[request])):
            if old in self.sequences:
                self.forget(old)

    def forget(self, request: int) -> None:
        for holding in self.sequence(request).holdings.values():
            if holding.row is not None and (row := holding.pool.rows[holding.row]).occupant == request:
                holding.leave(row)
            holding.forget_claims()
            holding.held = 0
        if self.senders:
            self.senders.add(self.sequences[request])
        del self.sequences[request]

    def defer(self, event: Event, columns: Array, contexts: Array) -> None:
        """Put off adding a decode step to each request's own arrays, which is only cheap for many steps at once.

        The caller marks the requests as `unsettled`.
        """
        self._decodes.append((event, columns, contexts))
        if len(self._decodes) >= _MAX_UNSETTLED:
            self.settle()

    def settle(self) -> None:
        decodes, self._decodes = self._decodes, []
        if not decodes:
            return
        events = [event for event, _, _ in decodes]
        requests, positions, firsts, slots = np.concatenate([columns for _, columns, _ in decodes], axis=1)
        contexts = np.concatenate([contexts for _, _, contexts in decodes])
        which = np.repeat(np.arange(len(events)), [len(contexts) for _, _, contexts in decodes])
        keys = requests << 32 | np.array([event.pool for event in events])[which]
        brings_token = np.array([event.ref != TOKENS_REPEATED for event in events])[which]
        order, any_unknown = np.argsort(keys, kind="stable"), contexts.min(initial=FIRST_DIGEST) < FIRST_DIGEST
        self.unsettled[requests] = False
        bounds = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist(), len(order)]
        for entries in (order[start:stop] for start, stop in itertools.pairwise(bounds)):
            first, last, event = entries[0], entries[-1], events[which[entries[-1]]]
            pool, sequence = self.pools[event.pool], self.claimant(int(requests[first]))
            if len(fresh := entries[brings_token[entries]]):
                sequence.set_contexts(int(positions[fresh[0]]), contexts[fresh])
            holding, stop = sequence.holding(pool), int(positions[last]) + (not pool.ring)
            holding.point(int(positions[first]), slots[entries])
            holding.last_read = LastRead(event.seq, event.step, int(firsts[last]), stop)
            sequence.note_reads(int(firsts[first]), stop, len(entries))
            sequence.result.last_event = max(sequence.result.last_event, event.seq)
            if any_unknown and len(unknown := entries[contexts[entries] < FIRST_DIGEST]):
                self.unverified(sequence.number, positions[unknown])

    def adopt(self, parcel: PendingTransfer, receiver: int) -> SlotProvenance:
        """The parcel's stamps. A request is one writer on both sides of its transfer."""
        if parcel.request != receiver:
            self.receivers[parcel.request], self.results.requests[receiver].sender = receiver, parcel.request
        stamps = parcel.stamps()
        return stamps._replace(writer=self.receivers[stamps.writer])

    def origin_number(self, origin: TaintOrigin) -> int:
        if origin not in self._origin_numbers:
            self.origins.append(origin)
            self._origin_numbers[origin] = len(self.origins)
        return self._origin_numbers[origin]

    def hazard(self, kind: str, seq: int, pool: int, request: int, other: int = 0, slots: Array | None = None) -> None:
        key = kind, pool, request, other
        hazard = self.results.hazards.setdefault(key, RawHazard(*key, first_seq=seq))
        hazard.slots = union(hazard.slots, NO_RUNS if slots is None else to_runs(slots))

    def hazards_by(self, kind: str, seq: int, pool: int, request: int, others: Array, slots: Array) -> None:
        for other in np.unique(others).tolist() if len(others) else ():
            self.hazard(kind, seq, pool, request, other, slots[others == other])

    def unverified(self, request: int, positions: Array) -> None:
        result = self.results.requests[request]
        result.unverified = union(result.unverified, to_runs(positions))
        if len(positions) and request in self.sequences:
            blind_spots.note_unverified(self.results, self.sequences[request], positions)
