"""What a sender has put on its way to another pool."""

from dataclasses import dataclass, field

from kvforensics.check.pool import SlotProvenance
from kvforensics.events.model import Event

_MAX_SLOTS = 1 << 22
_MAX_ENTRIES = 4096


@dataclass
class PendingTransfer:
    """Its stamps fill the receiver's reserved slots from the first on."""

    request: int
    position: int = 0  # of its first slot, where the sender says
    pieces: list[SlotProvenance] = field(default_factory=list)
    size: int = 0
    sent: int = 0  # the event of its last piece
    complete: bool = False
    receipts: int = 0

    def stamps(self) -> SlotProvenance:
        return SlotProvenance.joined(self.pieces)


class PendingTransfers:
    """By transfer id. The oldest are forgotten, as nobody may ever come for them."""

    def __init__(self) -> None:
        self.waiting: dict[str, PendingTransfer] = {}
        self.abandoned: dict[str, Event] = {}  # the starts of transfers that their receivers gave up on
        self._slots = 0

    def add(self, transfer: str, event: Event, stamps: SlotProvenance) -> None:
        parcel = self.take(transfer)
        if not event.at:
            parcel = PendingTransfer(event.request, event.info.get("position", 0))
        # With a piece missing from the record, its place would look unfilled.
        if parcel is None or (parcel.request, parcel.size) != (event.request, event.at):
            return
        parcel.pieces.append(stamps)
        parcel.size, parcel.sent, parcel.complete = parcel.size + len(stamps.context), event.seq, bool(event.ref)
        self.keep(transfer, parcel)

    def keep(self, transfer: str, parcel: PendingTransfer) -> None:
        while self.waiting and (self._slots + parcel.size > _MAX_SLOTS or len(self.waiting) >= _MAX_ENTRIES):
            self.take(next(iter(self.waiting)))
        self.waiting[transfer] = parcel
        self._slots += parcel.size

    def take(self, transfer: str) -> PendingTransfer | None:
        parcel = self.waiting.pop(transfer, None)
        self._slots -= parcel.size if parcel else 0
        return parcel

    def receive(self, event: Event) -> PendingTransfer | None:
        """One rank's parcel may go to several, and what is in a store to any number."""
        transfer = event.info["transfer"]
        if (parcel := self.waiting.get(transfer)) and not event.info.get("stored"):
            parcel.receipts += 1
            if parcel.receipts >= event.info.get("receivers", 1):
                self.take(transfer)
        return parcel

    def abandon(self, transfer: str, start: Event) -> None:
        self.abandoned[transfer] = start
        if len(self.abandoned) > _MAX_ENTRIES:
            del self.abandoned[next(iter(self.abandoned))]
