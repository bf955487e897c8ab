"""One segment, or several that are joined by transfers, checked."""

from collections.abc import Iterator

import numpy as np

from kvforensics.check.checker import Checker
from kvforensics.check.results import Results
from kvforensics.errors import Fault
from kvforensics.events.model import Event, Kind, decode_columns, split_decode, split_grow
from kvforensics.store.joined import Stream

NOT_CLOSED = "the capture was not closed: its collector was killed, ran out of disk, or is still recording"


class Part:
    """Requests are numbered across all parts of a capture; `offset` is added to this one's."""

    def __init__(self, segment: Stream, offset: int) -> None:
        self.segment, self.offset = segment, offset
        self.results = self._check()
        self.pool_names = {number: str(pool.info["name"]) for number, pool in self.results.pools.items()}

    def _check(self) -> Results:
        checker = Checker()
        for event in self.segment.events():
            try:
                checker.feed(event)
            except (LookupError, ValueError, TypeError) as error:
                raise Fault(
                    f"event {event.seq} of {self.segment.path} cannot be checked ({type(error).__name__}); "
                    "unless the file was edited, this is a bug in kvforensics"
                ) from error
        if not self.segment.closed:
            checker.cut_off(NOT_CLOSED, self.segment.length)
        results = checker.results()
        results.gaps += results.unanswered.values()
        return results

    def name(self, request: int) -> str | None:
        """The id that the client saw, where there is one."""
        info = self.results.requests[request].info if request else {}
        return info.get("client_id", info.get("name"))

    def tenant(self, request: int) -> str | None:
        return self.results.requests[request].info.get("tenant") if request else None

    def plain_events(self, request: int | None = None) -> Iterator[Event]:
        """All events, with decode steps spelled out: for every request, or only for the one given."""
        for event in self.segment.events():
            if event.kind != Kind.DECODE:
                yield from split_grow(event) if event.kind == Kind.GROW else (event,)
                continue
            chosen = None if request is None else decode_columns(event)[0] == request
            if chosen is None or np.count_nonzero(chosen):
                yield from split_decode(event, self.is_ring(event.pool), chosen)

    def is_ring(self, pool: int) -> bool:
        return bool(self.results.pools[pool].info.get("ring"))
