"""Matches requests with their labels: the client's id and the tenant, which only the HTTP front end sees."""

from collections import defaultdict, deque
from dataclasses import dataclass

from cachetools import FIFOCache

from kvforensics.events.model import Event, Kind, Record

_FIELDS = ("client_id", "tenant", "response", "aliases")
_MAX_IDS = 100_000
_MAX_LABELS_PER_ID = 1000
_UNCLAIMED_SECONDS = 5.0


def label_fields(info: Record) -> Record:
    return {field: info[field] for field in _FIELDS if field in info}


@dataclass
class _PendingLabel:
    time: float
    info: Record
    claimed: bool = False


class PendingLabels:
    """Labels that wait for an engine to declare their requests.

    A client may reuse an id, and the collector may be far behind, so labels with one id are told apart by time.
    """

    def __init__(self) -> None:
        # By the engine's PID, its server's port (either is 0 for any) and the engine's id for the request.
        self._labels: FIFOCache[tuple[int, int, str], list[_PendingLabel]] = FIFOCache(_MAX_IDS)
        self._for_any_engine: deque[tuple[str, _PendingLabel]] = deque()

    def add(self, pid: int, port: int, name: str, time: float, info: Record) -> None:
        label = _PendingLabel(time, info)
        labels = sorted([*self._labels.get((pid, port, name), ()), label], key=lambda label: label.time)
        self._labels[pid, port, name] = labels[-_MAX_LABELS_PER_ID:]
        if not pid:
            self._for_any_engine.append((name, label))

    def claim(self, pid: int, port: int, name: str, arrived: float) -> Record:
        """The label of a request that reached its engine at `arrived`. It stays here, as every rank claims it."""
        keys = (pid, 0, name), (0, port, name), (0, 0, name)
        labels = next((self._labels[key] for key in keys if key in self._labels), [])
        earlier = [label for label in labels if label.time <= arrived]
        if not earlier:
            return {}
        unclaimed = [label for label in earlier if not label.claimed]
        if len(unclaimed) > 1:
            # Concurrent requests with one id cannot be told apart, so keep only the fields on which they agree.
            agreed = {
                field: value
                for field, value in unclaimed[0].info.items()
                if all(label.info.get(field) == value for label in unclaimed)
            }
            for label in unclaimed:
                label.info = agreed
                label.claimed = True
        earlier[-1].claimed = True
        return dict(earlier[-1].info)

    def pop_unclaimed(self, now: float) -> list[Record]:
        """Labels whose requests went to an engine that another collector records, such as one on another host."""
        unclaimed = []
        while self._for_any_engine and self._for_any_engine[0][1].time + _UNCLAIMED_SECONDS <= now:
            name, label = self._for_any_engine.popleft()
            if not label.claimed:
                unclaimed.append({"name": name, **label.info})
        return unclaimed


class LateLabeler:
    """Applies labels that arrive after their requests to one segment's checker, as analysis does to stored events.

    Checkpoints and findings files then have these ids and tenants too, even after the label's segment is deleted.
    """

    def __init__(self) -> None:
        self._requests: dict[str, list[Event]] = defaultdict(list)  # by name; the checker shares their `info`

    def feed(self, event: Event) -> None:
        """Take each REQUEST and LABEL event, once it is stored."""
        if event.kind == Kind.REQUEST:
            self._requests[event.info["name"]].append(event)
        elif not event.source and "response" in event.info:
            for request in self._requests_for(event.info):
                request.info.update(label_fields(event.info))

    def _requests_for(self, label: Record) -> list[Event]:
        named = self._requests.get(label["name"], [])
        if same_response := [request for request in named if request.info.get("response") == label["response"]]:
            return same_response
        # Each rank declares a request once, so more declarations mean that a client has reused the id.
        if len({request.source for request in named}) < len(named):
            return []
        return [request for request in named if "response" not in request.info]
