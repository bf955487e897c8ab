"""Gives one stream's findings and hazards the names, times and steps of their events."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from kvforensics.analysis.findings.shared_prefixes import Occurrence
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.index import RequestIndex
from kvforensics.analysis.request_index.records import union_of
from kvforensics.analysis.results import NOTICED_ROLES, Finding, Hazard, Moment, Party, WitnessEvent
from kvforensics.check.described import describe_finding, optional_party
from kvforensics.check.results import FOREIGN, RawFinding, RawHazard, RawWitness
from kvforensics.events.gpus import SHARED_GPU, UNCORRECTED_ECC
from kvforensics.events.model import Kind

_SENDER_ROLES = ("rejected", "computed", "sent")
_EARLIER_COPY_ROLES = ("miscopied", "underfilled", "relayed")
_ROLES_IN_A_RECEIPT = {"copied": "received", "filled": "short", "wrote": "received"}


class Describer:
    def __init__(self, stream: CheckedStream, index: RequestIndex) -> None:
        self._stream = stream
        self._results = stream.results
        self._index = index
        seqs = {hazard.first_seq for hazard in self._results.hazards.values()}
        for finding in self._results.findings.values():
            seqs.update((finding.first_seq, finding.last_seq))
            seqs.update(entry.seq for entry in finding.witness)
        ordered = np.array(sorted(seqs - {0}), np.int64)
        self._rows = dict(zip(ordered.tolist(), stream.stored.rows(ordered), strict=True))

    def findings(self) -> list[Finding]:
        """Earliest first; within one read, leaks first."""
        ordered = sorted(
            self._results.findings.values(),
            key=lambda raw: (raw.first_seq, raw.kind != FOREIGN, not raw.writer, raw.positions[0, 0]),
        )
        return [self._finding(raw) for raw in ordered]

    def hazards(self) -> Iterator[tuple[Hashable, Occurrence]]:
        """Each with a key that is the same on all ranks."""
        for raw in self._results.hazards.values():
            hazard = Hazard(
                kind=raw.kind,
                pool=self._stream.pool_names.get(raw.pool),
                request=optional_party(self._results, raw.request),
                other=optional_party(self._results, raw.other),
                slots=raw.slots.tolist(),
                when=self._moment(raw.first_seq),
            )
            if raw.prefix and (receiver := self._index.requests[self._number(raw.request)].sent_to):
                # Both sides of a transfer meet the KV of a hit, and it counts once.
                named = self._index.requests[receiver]
                hazard = replace(hazard, request=Party(named.request, named.tenant))
            yield self._hazard_key(raw), Occurrence(hazard, raw.prefix)

    def _hazard_key(self, raw: RawHazard) -> Hashable:
        pool_name = self._stream.pool_names.get(raw.pool)
        if raw.kind in (SHARED_GPU, UNCORRECTED_ECC):  # each rank has a GPU of its own
            return raw.kind, pool_name
        place = self._index.pool_key(pool_name) if raw.pool else self._stream.offset
        return raw.kind, place, self._number(raw.request), self._number(raw.other)

    def _number(self, local: int) -> int:
        return self._index.canonical_of(self._stream, local)

    def _moment(self, seq: int) -> Moment:
        if seq not in self._rows:
            return Moment(seq)
        row = self._rows[seq]
        return Moment(event=seq, time=float(row["time"]) or None, step=int(row["step"]) or None)

    def _finding(self, raw: RawFinding) -> Finding:
        finding = describe_finding(self._results, raw)
        finding.pool = self._stream.pool_names[raw.pool]
        finding.first_read = self._moment(raw.first_seq)
        finding.last_read = self._moment(raw.last_seq)
        finding.reader_number = self._number(raw.reader)
        finding.writer_number = self._number(raw.writer) or None
        finding.witness = self._witness(raw.witness)
        finding.segment_gone = self._stream.has_only_findings
        return finding

    def _witness(self, entries: list[RawWitness]) -> list[WitnessEvent]:
        """Neighbouring events that say the same of one request, page after page, become one."""
        events: list[WitnessEvent] = []
        for entry in sorted(entries, key=lambda entry: (not self._is_recalled(entry), entry.seq, entry.role == "read")):
            event = self._witness_event(entry)
            if events and _continues(events[-1], event):
                events[-1] = replace(events[-1], slots=union_of([events[-1].slots, event.slots]).tolist())
            else:
                events.append(event)
        return _senders_in_clock_order(_changes_before_read(events))

    def _is_recalled(self, entry: RawWitness) -> bool:
        """Such a write was made long before its event, which only recalls it."""
        row = self._rows[entry.seq]
        return bool((row["at"] if row["kind"] == Kind.PAST else row["kind"]) in (Kind.REGAINED, Kind.SAVED))

    def _witness_event(self, entry: RawWitness) -> WitnessEvent:
        row = self._rows[entry.seq]
        kind = row["at"] if row["kind"] == Kind.PAST else row["kind"]
        role = entry.role
        is_copy = False
        if kind == Kind.RECEIVE and role in _ROLES_IN_A_RECEIPT:
            role = _ROLES_IN_A_RECEIPT[role]
        elif kind == Kind.FINGERPRINT and role in _ROLES_IN_A_RECEIPT:
            role = "landed"
        else:
            is_copy = role in ("copied", "filled") or (kind == Kind.COPY and role in _EARLIER_COPY_ROLES)
        return WitnessEvent(
            role=role,
            by=optional_party(self._results, self._actor(entry)),
            is_copy=is_copy,
            from_pool=self._stream.pool_names.get(int(row["ref"])) if is_copy else None,
            when=self._moment(entry.seq),
            slots=entry.slots.tolist(),
        )

    def _actor(self, entry: RawWitness) -> int:
        row = self._rows[entry.seq]
        if entry.request or row["kind"] != Kind.GROW:
            return entry.request or int(row["request"])
        # One GROW event allocates for many requests, so its row cannot say for which.
        event = self._stream.stored.event(entry.seq)
        slot = entry.slots[0, 0]
        has_slot = (event.runs[:, 0] <= slot) & (slot < event.runs[:, 1])
        return int(event.numbers[has_slot][-1])


def _continues(previous: WitnessEvent, event: WitnessEvent) -> bool:
    same_source = not event.is_copy or event.from_pool == previous.from_pool
    return event.role == previous.role and event.by == previous.by and same_source


def _changes_before_read(events: list[WitnessEvent]) -> list[WitnessEvent]:
    """A fingerprint follows its step, so it shows a change only after the read that met that change."""
    first_read = next((index for index, event in enumerate(events) if event.role == "read"), len(events))
    return events[:first_read] + sorted(events[first_read:], key=lambda event: event.role not in NOTICED_ROLES)


def _senders_in_clock_order(events: list[WitnessEvent]) -> list[WitnessEvent]:
    """Only the clocks order what a sender did against what its receiver did meanwhile."""
    ordered: list[WitnessEvent] = []
    for event in events:
        position = len(ordered)
        if event.role in _SENDER_ROLES:
            while position and (event.when.time or 0) < (ordered[position - 1].when.time or 0):
                position -= 1
        ordered.insert(position, event)
    return ordered
