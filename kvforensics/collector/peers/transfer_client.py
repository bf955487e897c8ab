"""--peer, on the receiving node: asks the senders what each transfer carried, and gives the reply to the checker."""

import time
from dataclasses import dataclass, field

import numpy as np
from cachetools import FIFOCache, TTLCache

from kvforensics.check.peer_transfers import events_from_peer, may_match_receipt
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live_options import HostPort
from kvforensics.collector.peers import messages
from kvforensics.collector.peers.messages import TransferQuery, TransferReply
from kvforensics.collector.peers.senders import SenderConnections
from kvforensics.collector.peers.wait_budget import WaitBudget
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.events.model import ABANDONED, NO_FINGERPRINT, UNKNOWN, Event, Kind
from kvforensics.events.runs import Array, covers, expand, union

_MAX_AWAITED = 8192
_POLL_SECONDS = 0.002
_START = int(Kind.TRANSFER_START)
_END = int(Kind.TRANSFER_END)
_RECEIVE = int(Kind.RECEIVE)
_FINGERPRINT = int(Kind.FINGERPRINT)


@dataclass
class _AwaitedTransfer:
    id_reused: bool  # an earlier transfer had the same id
    sources: set[int] = field(default_factory=set)  # the ranks that have it open
    abandoned: bool = False
    wait_limit: float | None = None  # from WaitBudget.limit
    waiting_since: float | None = None


class TransferClient(PipelineObserver):
    def __init__(self, pipeline: EventPipeline, alerts: AlertWriter, names: tuple[HostPort, ...], key: bytes) -> None:
        self.receipt_counts = {"known": 0, "unknown": 0}  # RECEIVE events, by whether the SEND was known
        self.senders = SenderConnections(names, key, alerts, self._open_queries, self._on_reply)
        self._pipeline = pipeline
        self.budget = WaitBudget()
        self._awaited: FIFOCache[str, _AwaitedTransfer] = FIFOCache(_MAX_AWAITED)
        self._used_ids: FIFOCache[str, None] = FIFOCache(2 * _MAX_AWAITED)
        self._replies: TTLCache[str, TransferReply] = messages.reply_cache(lambda reply: reply.size)

    def _open_queries(self) -> list[TransferQuery]:
        return [
            TransferQuery(messages.ABANDON if awaited.abandoned else messages.WANT, transfer)
            for transfer, awaited in self._awaited.items()
        ]

    def _on_reply(self, reply: TransferReply) -> None:
        if reply.transfer in self._awaited:
            self._replies[reply.transfer] = reply

    def _ask_for(self, transfer: str) -> None:
        if transfer not in self._awaited and len(transfer) <= messages.MAX_TRANSFER_ID_LENGTH:
            self._awaited[transfer] = _AwaitedTransfer(id_reused=transfer in self._used_ids)
            self._used_ids[transfer] = None
            self._replies.pop(transfer, None)
            self.senders.broadcast(TransferQuery(messages.WANT, transfer))

    def _forget(self, transfer: str) -> None:
        del self._awaited[transfer]
        self._replies.pop(transfer, None)
        self.senders.broadcast(TransferQuery(messages.FORGET, transfer))

    def _should_wait(self, transfer: str, event: Event, need_complete: bool) -> bool:
        """Whether to delay this event further for the reply about a transfer."""
        awaited = self._awaited.get(transfer)
        if not awaited:
            return False
        if awaited.waiting_since:
            self.budget.charge(awaited.waiting_since)
            awaited.waiting_since = None
        reply = self._replies.get(transfer)
        has_reply = reply and (reply.complete or not need_complete)
        if has_reply or transfer in self._pipeline.state.pending_transfers.waiting or not self.senders.may_reply:
            return False
        awaited.wait_limit = awaited.wait_limit or self.budget.limit(event.time)
        if self.budget.total_seconds >= awaited.wait_limit:
            return False
        awaited.waiting_since = time.monotonic()
        return True

    def should_defer(self, frame: list[Event]) -> bool:
        defer = False
        for event in frame:
            if event.kind == _START and not event.info.get("external"):
                self._ask_for(event.info["transfer"])
            elif event.kind == _RECEIVE:
                defer |= self._should_wait(event.info["transfer"], event, need_complete=True)
        return defer

    def before_check(self, event: Event) -> bool:
        # No peer has a store's load, and each part of gathered heads has had a RECEIVE of its own.
        if event.kind == _RECEIVE and not event.info.get("external") and "parts" not in event.info:
            self._before_receive(event)
        elif event.kind == _FINGERPRINT and self._pipeline.state.pending_transfers.abandoned:
            pool = self._pipeline.state.pools[event.pool]
            slots = expand(event.runs)
            recorded = pool.fingerprint[slots]
            changed = (recorded != event.digests) & (recorded != NO_FINGERPRINT)
            if np.count_nonzero(changed):
                self._load_abandoned_transfers(event, slots[changed & (pool.context[slots] != UNKNOWN)])
        return True

    def after_check(self, event: Event) -> None:
        if event.kind not in (_START, _END, _RECEIVE) or event.info.get("external"):
            return
        transfer = event.info["transfer"]
        if event.kind == _START:
            if transfer in self._awaited and self._awaited[transfer].abandoned:
                self._forget(transfer)
            self._ask_for(transfer)
        awaited = self._awaited.get(transfer)
        if not awaited:
            return
        if event.kind == _START:
            awaited.sources.add(event.source)
            return
        awaited.sources.discard(event.source)
        if event.kind == _RECEIVE and not event.info.get("stored"):
            self.senders.broadcast(TransferQuery(messages.TAKE, transfer, int(event.info.get("receivers", 1))))
        if event.kind == _END and event.ref == ABANDONED:
            awaited.abandoned = True
            awaited.wait_limit = None
            self.senders.broadcast(TransferQuery(messages.ABANDON, transfer))
        elif not awaited.sources and not awaited.abandoned:
            self._forget(transfer)

    def _store_reply(self, reply: TransferReply, receipt: Event | None) -> None:
        declare = self._pipeline.ingest.declare_remote_request
        for event in events_from_peer(self._pipeline.state, reply.transfer, reply.summary, receipt, declare):
            self._pipeline.store(event)

    def _before_receive(self, receipt: Event) -> None:
        transfer = receipt.info["transfer"]
        reply = self._replies.get(transfer)
        awaited = self._awaited.get(transfer)
        state = self._pipeline.state
        if reply and reply.complete and awaited and may_match_receipt(state, reply.summary, receipt, awaited.id_reused):
            self._store_reply(reply, receipt)
        is_recorded = transfer in state.pending_transfers.waiting
        self.receipt_counts["known" if is_recorded or "vouched" in receipt.info else "unknown"] += 1
        if is_recorded and awaited:
            self._load_abandoned_transfers(receipt, expand(receipt.runs))

    def _load_abandoned_transfers(self, event: Event, slots: Array) -> None:
        """Fetch the summaries of abandoned transfers that may have written to these slots late.

        This rare wait blocks, within the budget: the frame is half checked by now, so it can no longer be deferred.
        """
        for transfer, start in list(self._pipeline.state.pending_transfers.abandoned.items()):
            if start.pool == event.pool and transfer in self._awaited and covers(union(start.runs), slots).any():
                while self._should_wait(transfer, event, need_complete=False):
                    time.sleep(_POLL_SECONDS)
                    self.senders.poll()
                if reply := self._replies.get(transfer):
                    self._store_reply(reply, None)

    def poll(self) -> None:
        self.senders.poll()

    def close(self) -> None:
        self.senders.poll()
        self.senders.close()
