"""What HTTP front ends have said of requests, kept until the engines declare those requests."""

from collections import deque
from dataclasses import dataclass

from kvforensics.events.model import Record

_MAX_NAMES = 100_000
_MAX_OF_A_NAME = 1000
_UNCLAIMED_SECONDS = 5.0

# The engine's process and its server's port, each 0 for any, and the request's id there.
_Key = tuple[int, int, str]


@dataclass
class _Label:
    time: float
    info: Record
    claimed: bool = False


class PendingLabels:
    """A client may use an id again, and the collector may be far behind, so labels are told apart by their times."""

    def __init__(self) -> None:
        self._labels: dict[_Key, list[_Label]] = {}
        self._recent: deque[tuple[str, _Label]] = deque()

    def add(self, pid: int, port: int, name: str, time: float, info: Record) -> None:
        label = _Label(time, info)
        labels = self._labels.pop((pid, port, name), [])
        labels.append(label)
        labels.sort(key=lambda each: each.time)
        self._labels[pid, port, name] = labels[-_MAX_OF_A_NAME:]
        if len(self._labels) > _MAX_NAMES:
            del self._labels[next(iter(self._labels))]
        if not pid:
            self._recent.append((name, label))

    def claim(self, pid: int, port: int, name: str, arrived: float) -> Record:
        """The label of a request that reached its engine then. It is kept, as each rank declares the request."""
        keys = (pid, 0, name), (0, port, name), (0, 0, name)
        labels = next((self._labels[key] for key in keys if key in self._labels), [])
        before = [each for each in labels if each.time <= arrived]
        rivals = [each for each in before if not each.claimed]
        if len(rivals) > 1:
            # Sent at once under one id. No tenant is better than another's.
            agreed = {
                field: value
                for field, value in rivals[0].info.items()
                if all(each.info.get(field) == value for each in rivals)
            }
            for each in rivals:
                each.info = agreed
                each.claimed = True
        if not before:
            return {}
        before[-1].claimed = True
        return dict(before[-1].info)

    def unclaimed(self, now: float) -> list[Record]:
        """Each once: labels whose requests went to an engine that another collector records, as on another host."""
        found = []
        while self._recent and self._recent[0][1].time + _UNCLAIMED_SECONDS <= now:
            name, label = self._recent.popleft()
            if not label.claimed:
                found.append({"name": name, **label.info})
        return found
