"""Giving the live checker's requests the labels that come after them, as analysis does from the stored events.

So checkpoints and findings files have these ids and tenants too, and keep them when the label's segment has gone.
"""

from collections import defaultdict

from kvforensics.events.model import Event, Kind, Record

KINDS = frozenset((Kind.REQUEST, Kind.LABEL))
_FIELDS = ("client_id", "tenant", "response", "aliases")


class LateLabels:
    """For one segment. Give it each event of those KINDS, once the event is stored."""

    def __init__(self) -> None:
        self._requests: dict[str, list[Event]] = defaultdict(list)  # by name; the checker shares their `info`

    def feed(self, event: Event) -> None:
        if event.kind == Kind.REQUEST:
            self._requests[event.info["name"]].append(event)
        elif not event.source and "response" in event.info:
            for info in self._described_by(event.info):
                info.update({field: event.info[field] for field in _FIELDS if field in event.info})

    def _described_by(self, label: Record) -> list[Record]:
        named = self._requests.get(label["name"], [])
        if own := [each.info for each in named if each.info.get("response") == label["response"]]:
            return own
        # Each rank declares the request once. Any more, and a client has used the id again.
        is_unique = len({each.source for each in named}) == len(named)
        return [each.info for each in named if is_unique and "response" not in each.info]
