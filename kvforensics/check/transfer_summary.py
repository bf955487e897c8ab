"""What the sender's checker tells the receiver's about a transfer.

Writers, positions and times are the same for long stretches, so they are run-length encoded. Context ids and
fingerprints are not, but the receiver has them already unless the transfer went wrong. So where it is known what the
receiver expects, they are omitted and one hash stands for them, which leaves about a kilobyte.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.results import TaintOrigin
from kvforensics.check.state import CheckerState
from kvforensics.events.model import NO_DIGESTS, NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import Array, stretch_starts

MIN_SLOTS_TO_OMIT = 64


class ExpectedTransfer(NamedTuple):
    """How many context ids and fingerprints the receiver has, from its slot for `position` on."""

    position: int = 0
    contexts: int = 0
    fingerprints: int = 0


class RemoteRequest(NamedTuple):
    labels: dict[str, str]  # `name`, and where known `client_id`, `tenant` and the keyed `salt`
    prompt_length: int
    status: str
    rejected: bool


class RunLengths(bytes):
    """Values, and then how often each repeats, as int64s. An array would take several times the memory."""

    __slots__ = ()

    @classmethod
    def encode(cls, column: Array) -> "RunLengths":
        starts = stretch_starts(column)
        return cls(np.concatenate([column[starts], np.diff(starts, append=len(column))], dtype="<i8").data)

    @property
    def values(self) -> Array:
        return np.frombuffer(self, "<i8")[: len(self) // 16]

    @property
    def lengths(self) -> Array:
        return np.frombuffer(self, "<i8")[len(self) // 16 :]

    def decode_as(self, dtype: type) -> Array:
        column: Array = self.values.astype(dtype).repeat(self.lengths)
        return column

    def renumbered(self, numbers: Mapping[int, int]) -> Array:
        """The column, with each value but 0 looked up in `numbers`."""
        values = [numbers[value] if value else 0 for value in self.values.tolist()]
        return np.array(values, np.int32).repeat(self.lengths)


_NO_RUN_LENGTHS = RunLengths()


@dataclass(frozen=True, slots=True)
class TransferSummary:
    """Requests, taints and events have the sender's numbers."""

    pending: PendingTransfer | None  # without its pieces; None if nothing that was sent is on record
    writers: RunLengths = _NO_RUN_LENGTHS
    position_offsets: RunLengths = _NO_RUN_LENGTHS  # each slot's position, less its index
    computed: RunLengths = _NO_RUN_LENGTHS
    taints: RunLengths = _NO_RUN_LENGTHS
    origins: Mapping[int, TaintOrigin] = field(default_factory=dict)  # by taint
    # Those after the skipped and omitted ones. `fingerprints` is empty if none was taken.
    contexts: Array = field(default_factory=lambda: NO_DIGESTS)
    fingerprints: Array = field(default_factory=lambda: NO_DIGESTS)
    labels: Mapping[int, RemoteRequest] = field(default_factory=dict)  # of `requests`, if the receiver lacks them

    skipped: int = 0  # slots at the start that the receiver does not take
    omitted_contexts: int = 0
    omitted_fingerprints: RunLengths = _NO_RUN_LENGTHS  # whether each was taken
    omitted_hash: bytes = b""

    @property
    def requests(self) -> set[int]:
        """The sender, the writers and the requests of the taint origins."""
        if self.pending is None:
            return set()
        of_origins = (request for origin in self.origins.values() for request in (origin.reader, origin.writer))
        return {self.pending.request, *self.writers.values.tolist(), *of_origins} - {0}

    def provenance(self, taint_numbers: Mapping[int, int]) -> SlotProvenance:
        """With zeros for what was skipped or omitted. `taint_numbers` has our number for each of `origins`."""
        writers = self.writers.decode_as(np.int32)
        size = len(writers)
        contexts, fingerprints = np.zeros((2, size), np.uint64)
        contexts[size - len(self.contexts) :] = self.contexts
        fingerprints[size - len(self.fingerprints) :] = self.fingerprints
        positions = (self.position_offsets.decode_as(np.int64) + np.arange(size)).astype(np.int32)
        taints = self.taints.renumbered(taint_numbers)
        return SlotProvenance(contexts, writers, positions, self.computed.decode_as(np.int64), taints, fingerprints)


def _hash(contexts: Array, fingerprints: Array) -> bytes:
    digest = hashlib.sha256(np.ascontiguousarray(contexts).data)
    digest.update(np.ascontiguousarray(fingerprints).data)
    return digest.digest()


def summarize_transfer(state: CheckerState, transfer: str, expected: ExpectedTransfer | None = None) -> TransferSummary:
    """What has been sent so far. With nothing `expected`, nothing is omitted."""
    pending = state.pending_transfers.waiting.get(transfer)
    if pending is None:
        return TransferSummary(None)
    header = replace(pending, pieces=[], receipts=0)
    if expected and 0 <= expected.position - pending.position <= pending.size - MIN_SLOTS_TO_OMIT:
        return _summarize(state, header, pending.provenance(), expected)
    return _summarize(state, header, pending.provenance(), ExpectedTransfer(pending.position))


def summarize_slots(state: CheckerState, provenance: SlotProvenance) -> TransferSummary:
    """Summarize slots that were not sent, in the form of a transfer."""
    return _summarize(state, PendingTransfer(0, size=len(provenance.context)), provenance, ExpectedTransfer())


def _summarize(
    state: CheckerState, header: PendingTransfer, provenance: SlotProvenance, expected: ExpectedTransfer
) -> TransferSummary:
    skipped = expected.position - header.position
    omitted_contexts, contexts = np.split(provenance.context[skipped:], [expected.contexts])
    omitted_fingerprints, fingerprints = np.split(provenance.fingerprint[skipped:], [expected.fingerprints])
    taints = RunLengths.encode(provenance.taint)
    return TransferSummary(
        header,
        writers=RunLengths.encode(provenance.writer),
        position_offsets=RunLengths.encode(provenance.position - np.arange(header.size)),
        computed=RunLengths.encode(provenance.computed),
        taints=taints,
        origins={taint: state.origins[taint - 1] for taint in taints.values.tolist() if taint},
        contexts=contexts.copy() if len(contexts) else NO_DIGESTS,
        fingerprints=fingerprints.copy() if fingerprints.any() else NO_DIGESTS,
        skipped=skipped,
        omitted_contexts=len(omitted_contexts),
        omitted_fingerprints=RunLengths.encode(omitted_fingerprints != NO_FINGERPRINT),
        omitted_hash=_hash(omitted_contexts, omitted_fingerprints),
    )


def expand_summary(
    state: CheckerState, summary: TransferSummary, receipt: Event | None = None
) -> tuple[SlotProvenance, bool]:
    """Fill in what was omitted from what the receiver has, and say whether that matches the sender's hash.

    If not, the receiver has to ask for a summary with nothing omitted.
    """
    provenance = summary.provenance({taint: state.origin_number(origin) for taint, origin in summary.origins.items()})
    was_taken = summary.omitted_fingerprints.decode_as(np.bool_)
    contexts = provenance.context[summary.skipped :][: summary.omitted_contexts]
    fingerprints = provenance.fingerprint[summary.skipped :][: len(was_taken)]
    if receipt:
        contexts[:] = state.sequence(receipt.request).contexts(receipt.at, receipt.at + summary.omitted_contexts)
        seen = receipt.digests[: len(was_taken)]
        np.copyto(fingerprints[: len(seen)], seen, where=was_taken[: len(seen)])
    matches = _hash(contexts, fingerprints) == summary.omitted_hash
    if not matches:
        # A wrong guess could make provenance that no checker ever has, such as right KV with no writer.
        contexts[:] = UNKNOWN
        fingerprints[:] = NO_FINGERPRINT
    return provenance, matches
