"""KV that has been sent to another engine or a store, and that its receivers have not all taken yet."""

from collections import Counter
from dataclasses import dataclass, field

from kvforensics.check.gathered import Part
from kvforensics.check.pool import SlotProvenance
from kvforensics.events.model import Event

_MAX_SLOTS = 1 << 22
_MAX_ENTRIES = 4096


@dataclass
class PendingTransfer:
    """Its pieces fill the receiver's reserved slots from the first on."""

    request: int
    position: int = 0  # of its first slot, where the sender says
    pieces: list[SlotProvenance] = field(default_factory=list)
    size: int = 0
    sent: int = 0  # the event of its last piece
    complete: bool = False
    receipts: int = 0

    def provenance(self) -> SlotProvenance:
        return SlotProvenance.concatenate(self.pieces)


class PendingTransfers:
    """By transfer id. The oldest are forgotten, as they may never be received."""

    def __init__(self) -> None:
        self.waiting: dict[str, PendingTransfer] = {}
        self.abandoned: dict[str, Event] = {}  # the starts of transfers that their receivers gave up on
        # By request and pool: the parts of the heads that have arrived, until the RECEIVE of the whole follows.
        self.parts: dict[tuple[int, int], list[Part]] = {}
        self._further_requests: Counter[str] = Counter()  # that wait for the same transfer, as a prompt's samples do
        self._slots = 0

    def add_piece(self, send: Event, piece: SlotProvenance) -> None:
        transfer = send.info["transfer"]
        pending = self.take(transfer)
        if not send.at:
            pending = PendingTransfer(send.request, send.info.get("position", 0))
        # With a piece missing from the record, its place would look unfilled.
        if pending is None or (pending.request, pending.size) != (send.request, send.at):
            return
        pending.pieces.append(piece)
        pending.size += len(piece.context)
        pending.sent = send.seq
        pending.complete = bool(send.ref)
        self.keep(transfer, pending)

    def keep(self, transfer: str, pending: PendingTransfer) -> None:
        while self.waiting and (self._slots + pending.size > _MAX_SLOTS or len(self.waiting) >= _MAX_ENTRIES):
            self.take(next(iter(self.waiting)))
        self.waiting[transfer] = pending
        self._slots += pending.size

    def take(self, transfer: str) -> PendingTransfer | None:
        pending = self.waiting.pop(transfer, None)
        if pending:
            self._slots -= pending.size
        return pending

    def expect_another_receiver(self, transfer: str) -> None:
        self._further_requests[transfer] += 1
        if len(self._further_requests) > _MAX_ENTRIES:
            del self._further_requests[next(iter(self._further_requests))]

    def receive(self, receipt: Event) -> PendingTransfer | None:
        """One rank may send to several, and what is in a store can be loaded any number of times."""
        transfer = receipt.info["transfer"]
        pending = self.waiting.get(transfer)
        if further := self._further_requests.pop(transfer, 0):
            if further > 1:
                self._further_requests[transfer] = further - 1
        elif pending and not receipt.info.get("stored"):
            pending.receipts += 1
            if pending.receipts >= receipt.info.get("receivers", 1):
                self.take(transfer)
        return pending

    def abandon(self, transfer: str, start: Event) -> None:
        self.abandoned[transfer] = start
        if len(self.abandoned) > _MAX_ENTRIES:
            del self.abandoned[next(iter(self.abandoned))]
