"""Turns what the live checker sees into orders for each engine's guard, and stores what the guards report."""

import contextlib
import socket
from collections import defaultdict
from collections.abc import Callable

from kvforensics.check.read_listener import ReadListener
from kvforensics.collector import directories
from kvforensics.collector.guard.engine import GuardedEngine
from kvforensics.collector.guard.rank import ANY_FENCE, GuardedRank
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events import guard
from kvforensics.events.guard import Hello, Report
from kvforensics.events.guard_channel import GuardChannel
from kvforensics.events.model import FIRST_DIGEST, INCOMPLETE, Event, Kind, decode_columns
from kvforensics.events.runs import expand
from kvforensics.events.settings import STRICT

# Looking up an enum's member is slow, and every event is tested against these.
_DECODE = int(Kind.DECODE)
_READ = int(Kind.READ)
_SOURCE = int(Kind.SOURCE)
_WRITES = frozenset(map(int, (Kind.WRITE, Kind.COPY, Kind.RECEIVE)))
_LIFE_CYCLE = frozenset(map(int, (Kind.POOL, Kind.REQUEST, Kind.GAP, Kind.CLOSE)))


class GuardServer(PipelineObserver, ReadListener):
    def __init__(self, pipeline: EventPipeline, path: str, on_report: Callable[[Report, Event], None]) -> None:
        """`on_report` also gets the event that was stored for it."""
        self.engines: defaultdict[int, GuardedEngine] = defaultdict(GuardedEngine)  # by guard number
        self._pipeline = pipeline
        self._path = path
        self._on_report = on_report
        self._ranks: dict[int, GuardedRank] = {}  # by source
        self._channels: dict[GuardChannel, GuardedEngine | None] = {}
        self._listener: socket.socket | None = None
        pipeline.state.read_listener = self
        pipeline.ingest.on_fence = self._on_fence

    @property
    def is_active(self) -> bool:
        """Whether output may be waiting for the checker."""
        return bool(self._channels)

    def descriptors(self) -> list[int]:
        return [each.fileno() for each in (self._listener, *self._channels) if each]

    # What the checker sees

    def after_check(self, event: Event) -> None:
        kind = event.kind
        if kind == _SOURCE and event.info.get("guard"):
            self._ranks[event.source] = GuardedRank(self._pipeline.ingest.open_sources[-1])
        rank = self._ranks.get(event.source)
        if rank is None:
            return
        if kind == _DECODE:
            self._after_decode(rank, event)
        elif kind == _READ:
            rank.last_read = event.seq
        elif kind in _WRITES and self._pipeline.state.origins:
            rank.written.append((event.pool, expand(event.runs)))
        elif kind in _LIFE_CYCLE:
            self._after_life_cycle(rank, event)

    def _after_decode(self, rank: GuardedRank, event: Event) -> None:
        rank.last_read = event.seq
        if self._pipeline.state.origins:
            rank.written.append((event.pool, decode_columns(event)[3]))
        contexts = event.digests
        if contexts[contexts.argmin()] < FIRST_DIGEST:  # the checker notes these only many steps later
            for request, position in decode_columns(event)[:2, contexts < FIRST_DIGEST].T.tolist():
                self.on_unverified(request, position, event.seq)

    def _after_life_cycle(self, rank: GuardedRank, event: Event) -> None:
        if event.kind == Kind.POOL:
            rank.has_new_gap |= bool(event.info.get("warm"))
        elif event.kind == Kind.REQUEST:
            self._suspect_if_in_gap(rank, event.request)
        elif event.kind == Kind.GAP:
            rank.has_new_gap |= not (event.pool or event.info.get("lasting"))
            for request in rank.source.in_flight.values():
                self._suspect_if_in_gap(rank, request.number)
        else:
            del self._ranks[event.source]
            if rank.guard:
                self.engines[rank.guard].ranks.remove(rank)

    def _suspect_if_in_gap(self, rank: GuardedRank, request: int) -> None:
        if self._pipeline.state.results.requests[request].in_gap:
            rank.suspect(self._pipeline.state, request, guard.GAP, 0, 0)

    def _suspect(self, request: int, reason: str, position: int, seq: int) -> None:
        state = self._pipeline.state
        if rank := self._ranks.get(state.results.requests[request].source):
            rank.suspect(state, request, reason, position, seq)

    def on_bad_read(self, request: int, position: int, seq: int) -> None:
        self._suspect(request, guard.WRONG_READ, position, seq)

    def on_changed_kv(self, request: int, position: int, seq: int) -> None:
        self._suspect(request, guard.CHANGED_KV, position, seq)

    def on_unverified(self, request: int, position: int, seq: int) -> None:
        self._suspect(request, guard.UNVERIFIED, position, seq)

    def _on_fence(self, source: SourceIngest, event: Event) -> None:
        rank = self._ranks.get(source.number)
        if rank is None:
            return
        if not rank.guard:
            rank.guard = int(event.numbers[0])
            self.engines[rank.guard].ranks.append(rank)
        rank.end_steps(event.step)
        if event.at == INCOMPLETE:
            return
        rank.pass_fence(event.step)
        engine = self.engines[rank.guard]
        state = self._pipeline.state
        for eviction in rank.take_tainted(state):
            engine.order(eviction)
        suspects = list(rank.changed.values())
        rank.changed = {}
        is_strict = state.results.sources[source.number]["guard"] == STRICT
        for suspect in suspects:
            if suspect.is_proved or is_strict:
                for eviction in rank.evictions_for(state, suspect) if suspect.number else ():
                    engine.order(eviction)
                engine.stop(suspect, rank.fence_after_arrival(state, suspect.number))
        engine.publish()

    def after_rotation(self) -> None:
        pipeline = self._pipeline
        pipeline.state.read_listener = self
        new_numbers = {old: new for new, old in enumerate(pipeline.old_numbers.tolist(), 1)}
        suspects = {id(suspect) for rank in self._ranks.values() for suspect in rank.suspects.values()}
        for engine in self.engines.values():
            for suspect in engine.unanswered.values():
                suspect.number = suspect.number if id(suspect) in suspects else 0
        for rank in self._ranks.values():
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

    def poll(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._listener:
                self._channels[GuardChannel(self._listener.accept()[0])] = None
        for channel in list(self._channels):
            self._read(channel)
        for number, engine in list(self.engines.items()):
            engine.publish()
            if not engine.ranks and not engine.channel:
                del self.engines[number]

    def _read(self, channel: GuardChannel) -> None:
        for message in channel.receive():
            if isinstance(message, Hello):
                engine = self.engines[message.guard]
                engine.hello = message
                engine.channel = channel
                self._channels[channel] = engine
            elif isinstance(message, Report) and (sender := self._channels[channel]):
                self._store(sender, message)
        if not channel.open and (closed := self._channels.pop(channel)):
            closed.channel = None

    def _store(self, engine: GuardedEngine, report: Report) -> None:
        event = Event(Kind.OUTPUT, at=report.start, stop=report.stop, time=report.time)
        event.info = {"outcome": report.outcome, "reason": report.reason}
        if suspect := engine.unanswered.pop(report.order, None):
            event.request = suspect.number
            event.info["contained"] = report.released_fence < (suspect.first_fence or ANY_FENCE)
        if event.request:
            source = self._pipeline.state.results.requests[event.request].source
            event.source = source if source in self._ranks else 0
        else:
            event.info["name"] = report.request_id
        self._pipeline.store(event)
        self._on_report(report, event)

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
