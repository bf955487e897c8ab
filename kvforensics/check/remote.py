"""What one checker tells another of a transfer, so that the receiver's can judge it at once."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvforensics.check import checkpoint
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.results import TaintOrigin
from kvforensics.check.state import CheckerState
from kvforensics.events import carried
from kvforensics.events.model import FIRST_DIGEST, NO_FINGERPRINT, Event, Kind
from kvforensics.events.runs import count

_LABELS = ("name", "client_id", "tenant", "salt")


class RemoteRequest(NamedTuple):
    labels: dict[str, str]  # `name`, and where known `client_id`, `tenant` and the keyed `salt`
    prompt_length: int
    status: str
    rejected: bool


class Remote(NamedTuple):
    """Requests are indices into `parties` and taints into `origins`, from 1. The first party is the sender."""

    transfer: str
    position: int
    stamps: SlotProvenance  # `computed` means nothing
    parties: list[RemoteRequest]
    origins: list[TaintOrigin]


def describe(state: CheckerState, transfer: str) -> Remote | None:
    """What has been sent so far, if anything."""
    if (parcel := state.pending_transfers.waiting.get(transfer)) is None:
        return None
    stamps = parcel.provenance()
    taints = np.union1d([0], carried.run_length_values(carried.run_length_encode(stamps.taint)))
    origins = [state.origins[number - 1] for number in taints[1:].tolist()]
    named = {
        *carried.run_length_values(carried.run_length_encode(stamps.writer)).tolist(),
        *(n for each in origins for n in each[1:]),
    }
    requests = [parcel.request, *sorted(named - {0, parcel.request})]
    numbers = np.zeros(max(requests) + 1, np.int32)
    numbers[requests] = np.arange(len(requests)) + 1
    results = [state.results.requests[number] for number in requests]
    parties = [
        RemoteRequest(
            {key: it.info[key] for key in _LABELS if key in it.info}, it.prompt_length, it.status, it.rejected > 0
        )
        for it in results
    ]
    stamps = stamps._replace(writer=numbers[stamps.writer], taint=taints.searchsorted(stamps.taint).astype(np.int32))
    origins = [TaintOrigin(cause, numbers.item(reader), numbers.item(writer)) for cause, reader, writer in origins]
    return Remote(transfer, parcel.position, stamps, parties, origins)


def learn(
    state: CheckerState, remote: Remote, receipt: Event | None, declare: Callable[[dict[str, Any], int], int]
) -> Iterator[Event]:
    """Events to check before the receipt. One that brings just what was asked for needs none, and is marked instead.

    `declare` adds a request with those labels and that prompt length, and returns its number.
    """
    if remote.transfer in state.pending_transfers.waiting:
        return
    if receipt and (vouched := _vouched(state, remote, receipt)):
        receipt.info["vouched"] = vouched
        return
    numbers = np.array([0, *(declare(each.labels | {"remote": True}, each.prompt_length) for each in remote.parties)])
    yield Event(Kind.PAST, at=Kind.SEND, stop=1)  # for all that happened there, as its clock is not ours
    for number, party in zip(numbers[1:].tolist(), remote.parties, strict=True):
        info = {"status": "unknown" if party.status == "open" else party.status}
        yield Event(Kind.CARRIED, number, ref=int(party.rejected), numbers=np.zeros(2, np.int64), info=info)
    stamps = remote.stamps._replace(computed=np.ones(len(remote.stamps.context), np.int64))
    parcel = PendingTransfer(1, remote.position, [stamps], len(stamps.context), sent=1, complete=True)
    events = [*checkpoint.transfer_events(remote.transfer, parcel)]
    for event in [*checkpoint.origin_events(remote.origins, events), *events]:
        carried.renumber(event, numbers)
        yield event


def _vouched(state: CheckerState, remote: Remote, receipt: Event) -> int:
    """How many slots were sent, if they have all the positions asked for and the bytes that arrived; else 0."""
    reserved, skipped = count(receipt.runs), receipt.info.get("position", 0) - remote.position
    sent = SlotProvenance(*(column[skipped : skipped + reserved] for column in remote.stamps))
    asked = min(reserved, receipt.stop - receipt.at)
    if skipped < 0 or not 0 < asked <= len(sent.context) or sent.taint[:asked].any():
        return 0
    expected = state.sequence(receipt.request).contexts(receipt.at, receipt.at + asked)
    if (sent.context[:asked] != expected).any() or expected.min() < FIRST_DIGEST:
        return 0
    seen = receipt.digests[: 0 if receipt.info.get("sliced") else asked]
    theirs = sent.fingerprint[: len(seen)]
    return 0 if ((theirs != seen) & (theirs != NO_FINGERPRINT)).any() else len(sent.context)
