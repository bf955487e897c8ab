"""What one node's checker tells another's of a transfer, after the fact and in about a kilobyte.

Writers, positions and times are the same for long stretches. Context ids and fingerprints are not, but the receiver
has them already unless the transfer went wrong, so they are left out and one hash stands for them.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.results import TaintOrigin
from kvforensics.check.state import CheckerState
from kvforensics.events.model import NO_DIGESTS, NO_FINGERPRINT, UNKNOWN, Event
from kvforensics.events.runs import Array, stretch_starts

MIN_SLOTS_TO_OMIT = 64  # slots; a shorter parcel is sent whole


class ExpectedTransfer(NamedTuple):
    """What the receiver has of a parcel, from its slot for `position` on."""

    position: int = 0
    contexts: int = 0
    fingerprints: int = 0


class TransferSummary(NamedTuple):
    pending: PendingTransfer | None  # without its stamps
    # Of writer, position, computed, taint, and which of the fingerprints left out exist. Not arrays, which would
    # take several times the memory of the one process that keeps every letter.
    stretches: tuple[bytes, ...]
    origins: dict[int, TaintOrigin]  # by taint
    contexts: Array  # those after the ones left out
    fingerprints: Array
    skipped: int = 0  # slots at its start that the receiver does not take
    elided: int = 0  # contexts left out
    proof: bytes = b""

    @property
    def requests(self) -> set[int]:
        if self.pending is None:
            return set()
        parties = (number for each in self.origins.values() for number in (each.reader, each.writer))
        return {self.pending.request, *_unpacked(self.stretches[0])[0].tolist(), *parties} - {0}


def _stretches(values: Array) -> bytes:
    """Values, and then how often each repeats. In 64 bits, as a fleet's event numbers are."""
    starts = stretch_starts(values)
    return np.concatenate([values[starts], np.diff(starts, append=len(values))], dtype="<i8").tobytes()


def _unpacked(stretches: bytes) -> Array:
    return np.frombuffer(stretches, "<i8").reshape(2, -1)


def _spread(stretches: bytes, dtype: type) -> Array:
    values, times = _unpacked(stretches)
    spread: Array = values.astype(dtype).repeat(times)
    return spread


def _proof(contexts: Array, fingerprints: Array) -> bytes:
    digest = hashlib.sha256(np.ascontiguousarray(contexts).data)
    digest.update(np.ascontiguousarray(fingerprints).data)
    return digest.digest()


def summarize_slots(
    state: CheckerState,
    stamps: SlotProvenance,
    expected: ExpectedTransfer | None = None,
    pending: PendingTransfer | None = None,
) -> TransferSummary:
    """Any stamps as a letter. With nothing `expected`, nothing is left out."""
    size = len(stamps.context)
    skipped = expected.position - pending.position if expected and pending else -1
    if not expected or not 0 <= skipped <= size - MIN_SLOTS_TO_OMIT:
        skipped, expected = 0, ExpectedTransfer()
    contexts, rest_of_contexts = np.split(stamps.context[skipped:], [expected.contexts])
    prints, rest_of_prints = np.split(stamps.fingerprint[skipped:], [expected.fingerprints])
    columns = stamps.writer, stamps.position - np.arange(size), stamps.computed, stamps.taint, prints != NO_FINGERPRINT
    stretches = tuple(map(_stretches, columns))
    return TransferSummary(
        pending or PendingTransfer(0, size=size),
        stretches,
        {taint: state.origins[taint - 1] for taint in _unpacked(stretches[3])[0].tolist() if taint},
        rest_of_contexts.copy() if len(rest_of_contexts) else NO_DIGESTS,
        rest_of_prints.copy() if rest_of_prints.any() else NO_DIGESTS,
        skipped,
        len(contexts),
        _proof(contexts, prints),
    )


def summarize_transfer(state: CheckerState, transfer: str, expected: ExpectedTransfer | None) -> TransferSummary:
    """What has been sent so far, which may be nothing that is on record."""
    if (pending := state.pending_transfers.waiting.get(transfer)) is None:
        return TransferSummary(None, (), {}, NO_DIGESTS, NO_DIGESTS)
    cover = PendingTransfer(pending.request, pending.position, [], pending.size, pending.sent, pending.complete)
    return summarize_slots(state, pending.stamps(), expected, cover)


def expand_summary(
    state: CheckerState, letter: TransferSummary, receipt: Event | None = None
) -> tuple[SlotProvenance, bool]:
    """Its stamps, and whether they are the sender's. If not, the receiver has to ask for the whole of them."""
    writers, positions, times, taints, fingerprinted = letter.stretches
    writer, position, computed = _spread(writers, np.int32), _spread(positions, np.int64), _spread(times, np.int64)
    theirs, lengths = _unpacked(taints)
    ours = [each and state.origin_number(letter.origins[each]) for each in theirs.tolist()]
    taint, printed = np.array(ours, np.int32).repeat(lengths), _spread(fingerprinted, np.bool_)
    size, start = len(writer), letter.skipped
    contexts, prints = np.zeros((2, size), np.uint64)
    own_contexts, own_prints = contexts[start : start + letter.elided], prints[start : start + len(printed)]
    if receipt:
        own_contexts[:] = state.sequence(receipt.request).contexts(receipt.at, receipt.at + letter.elided)
        seen = receipt.digests[: len(printed)]
        own_prints[: len(seen)] = seen * printed[: len(seen)]
    contexts[start + letter.elided :] = letter.contexts
    prints[start + len(printed) :][: len(letter.fingerprints)] = letter.fingerprints
    if not (proven := _proof(own_contexts, own_prints) == letter.proof):
        # A wrong guess could make stamps that no checker ever has, such as right KV with no writer.
        own_contexts[:], own_prints[:] = UNKNOWN, NO_FINGERPRINT
    return SlotProvenance(
        contexts, writer, (position + np.arange(size)).astype(np.int32), computed, taint, prints
    ), proven
