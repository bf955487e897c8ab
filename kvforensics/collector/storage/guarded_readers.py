"""What a findings file must keep of a guarded reader, for analysis to tell whether its output was contained."""

from dataclasses import dataclass, field

from kvforensics.check.results import CheckResults, RawOutput, RequestResult
from kvforensics.events.guard import STOPPED, short_id
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import Array


@dataclass
class _Reader:
    unwatched: bool
    sent_taint: bool = False
    has_ended: bool = False
    stops: set[RawOutput] = field(default_factory=set)  # a segment may repeat the last of the one before


class GuardedReaders:
    """Those of one file. The guard answers after the finding is saved, perhaps in a later segment."""

    def __init__(self) -> None:
        self._readers: dict[int, _Reader] = {}  # by the file's number
        self._followed: dict[int, _Reader] = {}  # by the checker's number

    @property
    def is_following(self) -> bool:
        return bool(self._followed)

    def begin_segment(self, old_numbers: Array) -> None:
        """A checkpoint keeps a request for as long as a pool has its KV."""
        numbered = enumerate(old_numbers.tolist(), 1) if self._followed else ()
        self._followed = {new: self._followed[old] for new, old in numbered if old in self._followed}

    def add(self, results: CheckResults, request: int, file_number: int) -> None:
        result = results.requests[request]
        if file_number not in self._readers and results.sources.get(result.source, {}).get("guard"):
            self._readers[file_number] = _Reader(unwatched=result.in_gap)
            self._followed[request] = self._readers[file_number]

    def update(self, results: CheckResults) -> bool:
        """Returns whether there is anything new to save."""
        if not self._followed:
            return False
        before = self._progress()
        unseen = [spot.requests for spot in results.blind_spots]
        unseen += [reads.writers for reads in results.unverified_reads.values()]
        unwatched = set().union(*unseen)
        by_name: dict[str, list[tuple[RequestResult, _Reader]]] = {}
        for request, reader in self._followed.items():
            result = results.requests[request]
            reader.unwatched |= request in unwatched
            reader.sent_taint |= result.sent_taint
            reader.has_ended = result.status != "open"
            by_name.setdefault(short_id(result.info["name"]), []).append((result, reader))
        for output in results.outputs:
            if output.outcome == STOPPED and output.request in self._followed:
                self._followed[output.request].stops.add(output._replace(request=0))
            elif output.contained is False and output.name:
                for result, reader in by_name.get(output.name, ()):
                    if result.arrived <= output.time:
                        reader.stops.add(output)
        return self._progress() != before

    def _progress(self) -> int:
        """Each of these only rises."""
        readers = self._followed.values()
        return sum(reader.unwatched + reader.sent_taint + reader.has_ended + len(reader.stops) for reader in readers)

    def flags(self, file_number: int) -> dict[str, bool]:
        """For the request's CARRIED event."""
        reader = self._readers.get(file_number)
        return {"unwatched": reader.unwatched, "sent_taint": reader.sent_taint} if reader else {}

    def events(self) -> list[Event]:
        events = []
        for number, reader in self._readers.items():
            for stop in sorted(reader.stops, key=lambda stop: stop.time):
                info = {"outcome": stop.outcome, "reason": stop.reason, "contained": bool(stop.contained)}
                events.append(Event(Kind.OUTPUT, number, at=stop.start, stop=stop.stop, time=stop.time, info=info))
        return events
