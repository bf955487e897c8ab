"""Checking a transfer as it arrives, from a summary that the sender's collector gives to the receiver's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kvforensics.check import checkpoint
from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.results import TaintOrigin
from kvforensics.check.state import CheckerState
from kvforensics.check.transfer_summary import RemoteRequest, TransferSummary, summarize_transfer
from kvforensics.events.model import FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event, Kind
from kvforensics.events.runs import Array, count

LABELS = ("name", "client_id", "tenant", "salt")


def summarize_for_peer(state: CheckerState, transfer: str) -> TransferSummary:
    """With nothing omitted, and with the labels of the requests that it names."""
    summary = summarize_transfer(state, transfer)
    labels = {}
    for number in summary.requests:
        result = state.results.requests[number]
        known = {key: result.info[key] for key in LABELS if key in result.info}
        labels[number] = RemoteRequest(known, result.prompt_length, result.status, result.rejected > 0)
    return replace(summary, labels=labels)


def events_from_peer(
    state: CheckerState,
    transfer: str,
    summary: TransferSummary,
    receipt: Event | None,
    declare: Callable[[dict[str, Any], int], int],
) -> Iterator[Event]:
    """Events that restate the sender's record, to be checked before the `receipt`, which is the RECEIVE event.

    If exactly the requested KV was sent, there are none, and the receipt is marked as `vouched` instead.

    `declare` adds a request with those labels and that prompt length, and returns its number.
    """
    if summary.pending is None or transfer in state.pending_transfers.waiting:
        return
    if receipt and (vouched := _vouched_slots(state, summary, receipt)):
        receipt.info["vouched"] = vouched
        return
    sender = summary.pending.request
    requests = {number: summary.labels[number] for number in (sender, *sorted(summary.labels))}
    ours = {0: 0}
    for number, request in requests.items():
        ours[number] = declare(request.labels | {"remote": True}, request.prompt_length)
    # One event stands for all that happened on the sender, as its clock is not ours.
    yield Event(Kind.PAST, at=Kind.SEND, stop=1)
    for number, request in requests.items():
        info = {"status": "unknown" if request.status == "open" else request.status}
        yield Event(Kind.CARRIED, ours[number], ref=int(request.rejected), numbers=np.zeros(2, np.int64), info=info)

    by_taint = dict(sorted(summary.origins.items()))
    origins = [TaintOrigin(cause, ours[reader], ours[writer]) for cause, reader, writer in by_taint.values()]
    provenance = summary.provenance({taint: number for number, taint in enumerate(by_taint, 1)})
    size = len(provenance.context)
    provenance = provenance._replace(writer=summary.writers.renumbered(ours), computed=np.ones(size, np.int64))
    pending = PendingTransfer(ours[sender], summary.pending.position, [provenance], size, sent=1, complete=True)
    events = [*checkpoint.transfer_events(transfer, pending)]
    yield from checkpoint.origin_events(origins, events)
    yield from events


def may_match_receipt(state: CheckerState, summary: TransferSummary, receipt: Event, id_was_reused: bool) -> bool:
    """False if the summary is probably that of an earlier transfer with the same id.

    One that says that the wrong KV was sent is believed if the received bytes agree. With no bytes to compare, it is
    believed unless the id was reused.
    """
    contexts, fingerprints = _requested_part(summary, receipt, max(_skipped(summary, receipt), 0))
    expected = state.sequence(receipt.request).contexts(receipt.at, receipt.at + len(contexts))
    [wrong] = ((contexts != expected) & (contexts != UNKNOWN) & (expected >= FIRST_DIGEST)).nonzero()
    comparable = wrong[wrong < min(len(receipt.digests), len(fingerprints))]
    comparable = comparable[fingerprints[comparable] != NO_FINGERPRINT]
    if len(comparable) and not receipt.info.get("sliced"):
        return bool((fingerprints[comparable] == receipt.digests[comparable]).any())
    return not (len(wrong) and id_was_reused and not receipt.info.get("stored"))


def _skipped(summary: TransferSummary, receipt: Event) -> int:
    """How many slots at the start of the transfer the receiver had already."""
    assert summary.pending
    return int(receipt.info.get("position", 0)) - summary.pending.position


def _requested_size(receipt: Event) -> int:
    return max(min(count(receipt.runs), receipt.stop - receipt.at), 0)


def _requested_part(summary: TransferSummary, receipt: Event, skipped: int) -> tuple[Array, Array]:
    """The contexts and fingerprints that were sent for the positions requested."""
    part = slice(skipped, skipped + _requested_size(receipt))
    return summary.contexts[part], summary.fingerprints[part]


def _vouched_slots(state: CheckerState, summary: TransferSummary, receipt: Event) -> int:
    """How many slots were sent, if they have all the positions requested and the bytes that arrived; else 0."""
    skipped = _skipped(summary, receipt)
    contexts, fingerprints = _requested_part(summary, receipt, skipped)
    size = len(contexts)
    if skipped < 0 or not 0 < size == _requested_size(receipt):
        return 0
    if summary.origins and summary.taints.decode_as(np.bool_)[skipped : skipped + size].any():
        return 0
    expected = state.sequence(receipt.request).contexts(receipt.at, receipt.at + size)
    if (contexts != expected).any() or expected.min() < FIRST_DIGEST:
        return 0
    if not receipt.info.get("sliced"):
        seen = receipt.digests[: len(fingerprints)]
        sent = fingerprints[: len(seen)]
        if ((sent != seen) & (sent != NO_FINGERPRINT)).any():
            return 0
    return min(len(summary.contexts) - skipped, count(receipt.runs))
