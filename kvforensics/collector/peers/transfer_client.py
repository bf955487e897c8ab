"""The receiver's side of --peer: it asks what each transfer carried, and gives the answer to the checker."""

import time
from dataclasses import dataclass, field

import numpy as np

from kvforensics.check import remote
from kvforensics.check.pool import SlotProvenance
from kvforensics.check.state import CheckerState
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live.part import Part
from kvforensics.collector.live.recent import Recent, Shelf
from kvforensics.collector.live_options import HostPort
from kvforensics.collector.peers import messages
from kvforensics.collector.peers.messages import TransferQuery, TransferReply
from kvforensics.collector.peers.senders import SenderConnections
from kvforensics.collector.peers.wait_budget import WaitBudget
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.events.model import ABANDONED, FIRST_DIGEST, NO_FINGERPRINT, UNKNOWN, Event, Kind
from kvforensics.events.runs import Array, count, covers, expand, union

_MAX_AWAITED = 8192
_PAUSE_SECONDS = 0.002
_START, _END, _RECEIVE, _FINGERPRINT = map(
    int, (Kind.TRANSFER_START, Kind.TRANSFER_END, Kind.RECEIVE, Kind.FINGERPRINT)
)


@dataclass
class _Awaited:
    reused: bool  # an earlier transfer had the same id
    sources: set[int] = field(default_factory=set)  # the ranks that have it open
    abandoned: bool = False
    limit: float | None = None
    held_since: float | None = None


class TransferClient(Part):
    def __init__(self, pipeline: EventPipeline, lines: AlertWriter, names: tuple[HostPort, ...], key: bytes) -> None:
        self.receipts = {"known": 0, "unknown": 0}  # by whether the sender's record was there
        self.peers = SenderConnections(names, key, lines, self._standing, self._deliver)
        self._pipeline, self._patience = pipeline, WaitBudget()
        self._awaited: Recent[str, _Awaited] = Recent(_MAX_AWAITED)
        self._used: Recent[str, None] = Recent(2 * _MAX_AWAITED)
        self._answers: Shelf[TransferReply] = Shelf()

    @property
    def _state(self) -> CheckerState:
        return self._pipeline.checker.state

    def _standing(self) -> list[TransferQuery]:
        return [
            TransferQuery(messages.ABANDON if it.abandoned else messages.WANT, id) for id, it in self._awaited.items()
        ]

    def _deliver(self, answer: TransferReply, size: int) -> None:
        if answer.remote.transfer in self._awaited:
            self._answers.put(answer.remote.transfer, answer, size)

    def _await(self, transfer: str) -> None:
        if transfer not in self._awaited and len(transfer) <= messages.MAX_TRANSFER_LENGTH:
            self._awaited.put(transfer, _Awaited(reused=transfer in self._used))
            self._used.put(transfer, None)
            self._answers.drop(transfer)
            self.peers.tell(TransferQuery(messages.WANT, transfer))

    def _forget(self, transfer: str) -> None:
        del self._awaited[transfer]
        self._answers.drop(transfer)
        self.peers.tell(TransferQuery(messages.FORGET, transfer))

    def _waits(self, transfer: str, event: Event, whole: bool) -> bool:
        """Whether to wait longer for what the transfer carried, on account of this event."""
        if not (awaited := self._awaited.get(transfer)):
            return False
        if awaited.held_since:
            self._patience.waited(awaited.held_since)
        awaited.held_since, answer = None, self._answers.get(transfer)
        if (
            (answer and answer.whole >= whole)
            or transfer in self._state.pending_transfers.waiting
            or not self.peers.may_answer
        ):
            return False
        awaited.limit = awaited.limit or self._patience.limit(event.time)
        awaited.held_since = time.monotonic() if self._patience.allows(awaited.limit) else None
        return awaited.held_since is not None

    def holds(self, events: list[Event]) -> bool:
        held = False
        for event in events:
            if event.kind == _START:
                self._await(event.info["transfer"])
            elif event.kind == _RECEIVE:
                held |= self._waits(event.info["transfer"], event, whole=True)
        return held

    def before_check(self, event: Event) -> bool:
        if event.kind == _RECEIVE:
            self._receive(event)
        elif event.kind == _FINGERPRINT and self._state.pending_transfers.abandoned:
            pool, slots = self._state.pools[event.pool], expand(event.runs)
            known = pool.fingerprint[slots]
            if np.count_nonzero(changed := (known != event.digests) & (known != NO_FINGERPRINT)):
                self._explain(event, slots[changed & (pool.context[slots] != UNKNOWN)])
        return True

    def after_check(self, event: Event) -> None:
        if event.kind not in (_START, _END, _RECEIVE):
            return
        transfer = event.info["transfer"]
        if event.kind == _START:
            if transfer in self._awaited and self._awaited[transfer].abandoned:
                self._forget(transfer)
            self._await(transfer)
        if not (awaited := self._awaited.get(transfer)):
            return
        if event.kind == _START:
            awaited.sources.add(event.source)
            return
        awaited.sources.discard(event.source)
        if event.kind == _RECEIVE and not event.info.get("stored"):
            self.peers.tell(TransferQuery(messages.TAKE, transfer, int(event.info.get("receivers", 1))))
        if event.kind == _END and event.ref == ABANDONED:
            awaited.abandoned, awaited.limit = True, None
            self.peers.tell(TransferQuery(messages.ABANDON, transfer))
        elif not awaited.sources and not awaited.abandoned:
            self._forget(transfer)

    def _learn(self, answer: TransferReply, receipt: Event | None) -> None:
        for event in remote.learn(self._state, answer.remote, receipt, self._pipeline.ingest.declare_remote_request):
            self._pipeline.store(event)

    def _receive(self, receipt: Event) -> None:
        transfer = receipt.info["transfer"]
        answer, awaited = self._answers.get(transfer), self._awaited.get(transfer)
        if answer and answer.whole and awaited and self._is_its_own(answer.remote, receipt, awaited.reused):
            self._learn(answer, receipt)
        on_record = transfer in self._state.pending_transfers.waiting
        self.receipts["known" if on_record or "vouched" in receipt.info else "unknown"] += 1
        if on_record and awaited:
            self._explain(receipt, expand(receipt.runs))

    def _is_its_own(self, told: remote.Remote, receipt: Event, reused: bool) -> bool:
        """An answer may be of an earlier transfer with this id. Where it accuses, the bytes must not contradict it."""
        skipped = max(receipt.info.get("position", 0) - told.position, 0)
        asked = max(min(count(receipt.runs), receipt.stop - receipt.at), 0)
        sent = SlotProvenance(*(column[skipped : skipped + asked] for column in told.stamps))
        expected = self._state.sequence(receipt.request).contexts(receipt.at, receipt.at + len(sent.context))
        [wrong] = ((sent.context != expected) & (sent.context != UNKNOWN) & (expected >= FIRST_DIGEST)).nonzero()
        seen = wrong[(wrong < len(receipt.digests)) & (sent.fingerprint[wrong] != NO_FINGERPRINT)]
        if len(seen) and not receipt.info.get("sliced"):
            return bool((sent.fingerprint[seen] == receipt.digests[seen]).any())
        return not (len(wrong) and reused and not receipt.info.get("stored"))

    def _explain(self, event: Event, slots: Array) -> None:
        """These slots' bytes are not as recorded: a transfer that was given up on may have landed in them.

        Only the checker's state shows this, in the middle of a frame, so the rare wait is made here.
        """
        for transfer, start in list(self._state.pending_transfers.abandoned.items()):
            if start.pool == event.pool and transfer in self._awaited and covers(union(start.runs), slots).any():
                while self._waits(transfer, event, whole=False):
                    time.sleep(_PAUSE_SECONDS)
                    self.peers.poll()
                if answer := self._answers.get(transfer):
                    self._learn(answer, None)

    def poll(self) -> None:
        self.peers.poll()

    def close(self) -> None:
        self.peers.poll()
        self.peers.close()
