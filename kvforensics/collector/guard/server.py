"""Turns what the live checker sees into orders for each engine's guard, and stores what the guards report."""

import contextlib
import functools
import socket
from collections import defaultdict
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from kvforensics.check.read_listener import ReadListener
from kvforensics.collector import directories
from kvforensics.collector.guard.engine import GuardedEngine
from kvforensics.collector.guard.rank import ANY_FENCE, GuardedRank, Suspect
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver, Warn
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.errors import describe_error
from kvforensics.events import guard
from kvforensics.events.guard import Doubt, Hello, Report, Stored
from kvforensics.events.guard_channel import GuardChannel
from kvforensics.events.model import FIRST_DIGEST, INCOMPLETE, Event, Kind, decode_columns
from kvforensics.events.settings import STRICT

# Looking up an enum's member is slow, and every event is tested against these.
_DECODE = int(Kind.DECODE)
_READ = int(Kind.READ)
_CLOSE = int(Kind.CLOSE)
_SOURCE = int(Kind.SOURCE)
_WRITES = frozenset(map(int, (Kind.WRITE, Kind.COPY, Kind.RECEIVE)))
_LIFE_CYCLE = frozenset(map(int, (Kind.POOL, Kind.REQUEST, Kind.GAP, Kind.CLOSE)))
_P = ParamSpec("_P")


def _survives_faults(
    method: Callable[Concatenate["GuardServer", _P], None],
) -> Callable[Concatenate["GuardServer", _P], None]:
    """A bug in the guard must not end the recording, and what it may have missed must not pass as checked."""

    @functools.wraps(method)
    def wrapper(server: "GuardServer", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            method(server, *args, **kwargs)
        except Exception as error:
            server.fail(error)

    return wrapper


class GuardServer(PipelineObserver, ReadListener):
    def __init__(self, pipeline: EventPipeline, path: str, warn: Warn) -> None:
        self.engines: defaultdict[int, GuardedEngine] = defaultdict(GuardedEngine)  # by guard number
        self.ranks: dict[int, GuardedRank] = {}  # by source
        # Also gets the guard's number, the suspect that the report answers for, and the event that was stored.
        self.on_report: Callable[[int, Report, Suspect | None, Event], None] = lambda *_: None
        self._pipeline = pipeline
        self._path = path
        self._warn = warn
        self._channels: dict[GuardChannel, int] = {}  # each with its guard's number, or 0 before its `Hello`
        self._listener: socket.socket | None = None
        pipeline.state.read_listener = self
        pipeline.ingest.on_fence = self._on_fence

    @property
    def connected(self) -> list[Hello]:
        return [engine.hello for engine in self.engines.values() if engine.channel and engine.hello]

    @property
    def is_active(self) -> bool:
        """Whether output may be waiting for the checker."""
        return bool(self._channels)

    def descriptors(self) -> list[int]:
        return [each.fileno() for each in (self._listener, *self._channels) if each]

    def fail(self, error: Exception) -> None:
        for rank in self.ranks.values():
            rank.begin_gap()
        consequence = "the requests that were running count as unchecked"
        self._warn("fault", f"the guard failed ({describe_error(error)}), so {consequence}; please report this")

    # What the checker sees

    def before_check(self, event: Event) -> bool:
        if event.kind == _CLOSE and event.source in self.ranks:  # the checker is about to forget its tables
            self._give_last_orders(self.ranks[event.source])
        return True

    def after_check(self, event: Event) -> None:
        if event.kind == _SOURCE and event.info.get("guard"):
            self.ranks[event.source] = GuardedRank(self._pipeline.ingest.open_sources[-1])
        elif rank := self.ranks.get(event.source):
            try:  # cheaper than the decorator
                self._after_event(rank, event)
            except Exception as error:
                self.fail(error)

    def _after_event(self, rank: GuardedRank, event: Event) -> None:
        kind = event.kind
        if kind == _DECODE:
            self._after_decode(rank, event)
        elif kind == _READ:
            rank.last_read = event.seq
        elif kind in _WRITES:
            rank.writes.append(event)
        elif kind in _LIFE_CYCLE:
            self._after_life_cycle(rank, event)

    def _after_decode(self, rank: GuardedRank, event: Event) -> None:
        rank.last_read = event.seq
        rank.writes.append(event)
        contexts = event.digests
        if contexts[contexts.argmin()] < FIRST_DIGEST:  # the checker notes these only many steps later
            for request, position in decode_columns(event)[:2, contexts < FIRST_DIGEST].T.tolist():
                self.on_unverified(request, position, event.seq)

    def _after_life_cycle(self, rank: GuardedRank, event: Event) -> None:
        if event.kind == Kind.POOL:
            if event.info.get("warm"):
                rank.begin_gap()
        elif event.kind == Kind.REQUEST:
            self._suspect_if_in_gap(rank, event.request)
        elif event.kind == Kind.GAP:
            if not (event.pool or event.info.get("lasting")):
                rank.begin_gap()
            for request in rank.source.in_flight.values():
                self._suspect_if_in_gap(rank, request.number)
        else:
            del self.ranks[event.source]
            if rank.guard:
                self.engines[rank.guard].ranks.remove(rank)

    def _suspect_if_in_gap(self, rank: GuardedRank, request: int) -> None:
        if self._pipeline.state.results.requests[request].in_gap:
            rank.suspect(self._pipeline.state, request, guard.GAP, 0, 0)

    @_survives_faults
    def _suspect(self, request: int, reason: str, position: int, seq: int) -> None:
        state = self._pipeline.state
        if rank := self.ranks.get(state.results.requests[request].source):
            rank.suspect(state, request, reason, position, seq)

    def on_bad_read(self, request: int, position: int, seq: int) -> None:
        self._suspect(request, guard.WRONG_READ, position, seq)

    def on_changed_kv(self, request: int, position: int, seq: int) -> None:
        self._suspect(request, guard.CHANGED_KV, position, seq)

    def on_unverified(self, request: int, position: int, seq: int) -> None:
        self._suspect(request, guard.UNVERIFIED, position, seq)

    @_survives_faults
    def _on_fence(self, source: SourceIngest, event: Event) -> None:
        rank = self.ranks.get(source.number)
        if rank is None:
            return
        if not rank.guard:
            rank.guard = int(event.numbers[0])
            self.engines[rank.guard].ranks.append(rank)
        rank.end_steps(event.step)
        if event.at == INCOMPLETE:
            return
        self._give_orders(rank, list(rank.changed))
        rank.fence = event.step
        self.engines[rank.guard].publish()

    def _give_orders(self, rank: GuardedRank, requests: list[int]) -> None:
        suspects = [rank.changed.pop(request) for request in requests]
        engine = self.engines[rank.guard]
        state = self._pipeline.state
        for eviction in rank.take_tainted(state):
            engine.order(eviction)
        is_strict = state.results.sources[rank.source.number]["guard"] == STRICT
        for suspect in suspects:
            fence = rank.fence_after_arrival(state, suspect.number)
            if suspect.is_proved or is_strict:
                for eviction in rank.evictions_for(state, suspect):
                    engine.order(eviction)
                engine.stop(suspect, fence)
            else:
                engine.order(Doubt(suspect.request_id, fence, suspect.reason, suspect.first_fence or ANY_FENCE))

    @_survives_faults
    def _give_last_orders(self, rank: GuardedRank) -> None:
        """Without waiting for the next fence, as the checker will have forgotten the requests by then."""
        for suspect in rank.changed.values():
            suspect.first_fence = suspect.first_fence or rank.last_fence + 1
        if rank.guard:
            self._give_orders(rank, list(rank.changed))
        elif rank.changed:
            rank.begin_gap()  # which guard to tell is not known yet

    def before_rotation(self) -> None:
        for rank in self.ranks.values():
            self._give_last_orders(rank)

    @_survives_faults
    def after_rotation(self) -> None:
        pipeline = self._pipeline
        pipeline.state.read_listener = self
        new_numbers = {old: new for new, old in enumerate(pipeline.old_numbers.tolist(), 1)}
        suspects = {id(suspect) for rank in self.ranks.values() for suspect in rank.suspects.values()}
        for engine in self.engines.values():
            for suspect in engine.unanswered.values():
                suspect.number = suspect.number if id(suspect) in suspects else 0
        for rank in self.ranks.values():
            rank.renumber(new_numbers, pipeline.last_seq)
            for request in rank.source.in_flight.values():
                if request.number not in rank.suspects:  # the checkpoint may have ended in a gap
                    self._suspect_if_in_gap(rank, request.number)

    # The guards

    def listen(self, is_recording: bool) -> None:
        """A guard that finds nobody listening does not wait for the checker."""
        if is_recording and not self._listener:
            self._listener = directories.listen(self._path)
        elif self._listener and not is_recording:
            self.close()

    @_survives_faults
    def poll(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._listener:
                self._channels[GuardChannel(self._listener.accept()[0])] = 0
        if sum(map(self._read, list(self._channels))):
            self._pipeline.commit()  # before they are confirmed, and before an alert says "contained"
        for rank in self.ranks.values():
            # These are about earlier steps, and an idle engine records no further fence.
            if rank.guard and (late := [number for number, suspect in rank.changed.items() if suspect.first_fence]):
                self._give_orders(rank, late)
        for number, engine in list(self.engines.items()):
            if engine.unconfirmed and engine.channel:
                engine.channel.unsent.append(Stored(engine.unconfirmed, engine.has_all_ranks))
                engine.unconfirmed = 0
            engine.publish()
            if not engine.ranks and not engine.channel:
                del self.engines[number]

    def _read(self, channel: GuardChannel) -> int:
        """Returns how many reports it has stored."""
        reports = 0
        for message in channel.receive():
            if isinstance(message, Hello):
                self.engines[message.guard].connect(message, channel)
                self._channels[channel] = message.guard
            elif isinstance(message, Report):
                self._store(self._channels[channel], message)
                reports += 1
        if not channel.open and (number := self._channels.pop(channel)):
            self.engines[number].channel = None
        return reports

    @_survives_faults
    def _store(self, number: int, report: Report) -> None:
        engine = self.engines[number]
        engine.unconfirmed += 1
        event = Event(Kind.OUTPUT, at=report.start, stop=report.stop, time=report.time)
        event.info = {"outcome": report.outcome, "reason": report.reason}
        if suspect := engine.unanswered.pop(report.order, None):
            event.request = suspect.number
            suspect.is_contained = engine.is_contained(suspect, report)
            event.info["contained"] = suspect.is_contained
            suspect.answer = report if report.order == suspect.order else suspect.answer
        if event.request:
            source = self._pipeline.state.results.requests[event.request].source
            event.source = source if source in self.ranks else 0
        else:
            event.info["name"] = report.request_id
        self._pipeline.store(event)
        self.on_report(number, report, suspect, event)

    def close(self) -> None:
        """Call before the pipeline is closed."""
        self.poll()
        for channel in self._channels:
            channel.close()
        self._channels.clear()
        self.engines.clear()
        if self._listener:
            self._listener.close()
            self._listener = None
