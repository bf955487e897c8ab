"""Finds the request that a guard's own report means. Such a report has only the engine's id for it, and a time."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.guard import short_id


class RequestsByName:
    def __init__(self, streams: Sequence[CheckedStream]) -> None:
        names = {output.name for stream in streams for output in stream.results.outputs} - {None}
        self._arrivals: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for stream in streams if names else ():
            for local, request in stream.results.requests.items():
                name = short_id(request.info["name"])
                if name in names and not request.info.get("remote"):
                    self._arrivals[name].append((request.arrived, local + stream.offset))
        for arrivals in self._arrivals.values():
            arrivals.sort()

    def arrived_before(self, name: str, time: float) -> list[int]:
        """The records with this id, the latest last. A client may use an id again."""
        arrivals = self._arrivals.get(name, [])
        count = bisect.bisect_right(arrivals, time, key=lambda arrival: arrival[0])
        return [record for _, record in arrivals[:count]]
