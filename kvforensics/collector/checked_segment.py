"""An open segment together with the checker that has been fed exactly its events."""

from kvforensics.check.checker import Checker
from kvforensics.check.senders import SenderLog
from kvforensics.collector.sources.labels import LateLabeler
from kvforensics.collector.storage.open_segment import OpenSegment
from kvforensics.events.model import Event, Kind

_LABEL_KINDS = frozenset((Kind.REQUEST, Kind.LABEL))


class CheckedSegment:
    def __init__(self, segment: OpenSegment, keep: int | None) -> None:
        self.segment = segment
        self.checker = Checker(compiled=False)
        self.checker.state.senders = SenderLog(keep)
        self._late_labeler = LateLabeler()

    def feed(self, event: Event) -> None:
        """Checks first, because a stored event that the checker rejects would make the whole capture unreadable."""
        event.seq = self.segment.events + 1
        self.checker.feed(event)
        self.segment.append(event)
        if event.kind in _LABEL_KINDS:
            self._late_labeler.feed(event)
