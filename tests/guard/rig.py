"""A made-up engine with a real guard and a real collector. Each step gives each of its requests one token."""

import contextlib
import gc
import itertools
import os
import signal
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from kvforensics.collector.config import CollectorConfig
from kvforensics.collector.launch import CollectorProcess
from kvforensics.collector.main_loop import CollectorLoop
from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.guard import Eviction
from kvforensics.events.model import Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.fences import FenceRecorder
from kvforensics.probe.guard.output_guard import Output, OutputGuard
from kvforensics.probe.transport.source import EventSource
from kvforensics.store.reader import Segment
from tests.live import scraping

REGION = 64  # slots for each request


class Rank:
    def __init__(self, settings, info):
        self.source = EventSource(settings, {"engine": "made-up", **info})
        self.fences = FenceRecorder(self.source, "engine")
        self._uses = Counter()
        self._parser = PublicEventParser()
        self.event("pool", pool="kv", slots=1 << 16, page=4)

    def rejoin(self, last_fence):
        """Join a new collector, as an adapter does that has served without one."""
        former = self.source
        former.link.close()
        self.source = EventSource(former.settings, former.link.info)
        self.source.emit(Event(Kind.GAP, info=gap_info(GapReason.COLLECTOR_GONE.message())))
        for declaration in itertools.chain(*former.declarations()):
            self.source.declare(declaration)
        self.fences = FenceRecorder(self.source, "engine")
        self.fences.record(last_fence)

    def event(self, event, **fields):
        name = fields.get("request")
        if name:  # the parser takes each name once
            self._uses[name] += event == "request"
            fields["request"] = f"{name[:100]} {self._uses[name]}"
        for parsed in self._parser.translate({"event": event, **fields}):
            if parsed.kind == Kind.REQUEST:
                parsed.info["name"] = name
            senders = {Kind.POOL: self.source.declare, Kind.REQUEST: self.source.declare, Kind.END: self.source.end}
            senders.get(parsed.kind, self.source.emit)(parsed)


class Engine:
    def __init__(self, settings, ranks=1):
        infos = [{"server": "s", "rank": rank, "ranks": ranks} if ranks > 1 else {} for rank in range(ranks)]
        self.ranks = [Rank(settings, info) for info in infos]
        self.guard = OutputGuard(settings, "engine", ranks, lambda request: self.errors.append(request.address))
        self.fence = 0
        self.tokens = Counter()  # that each client has received
        self.errors = []
        self.requests = {}
        self.starts = {}
        self.lengths = {}
        self._regions = itertools.count(0, REGION)

    def event(self, event, **fields):
        for rank in self.ranks:
            rank.event(event, **fields)

    def add(self, name, client=None):
        start = self.starts[name] = next(self._regions)
        self.lengths[name] = 8
        self.requests[name] = self.guard.add_request(name, self.fence, client or name)
        self.event("request", request=name, tokens=list(range(start, start + 8)), tenant=name[:100])
        self.event("alloc", pool="kv", request=name, slots=[[start, start + REGION]])
        self.event("write", pool="kv", request=name, at=0, slots=[[start, start + 8]])

    def end(self, name):
        start = self.starts[name]
        self.event("release", pool="kv", request=name, slots=[[start, start + REGION]])
        self.event("end", request=name, status="finished")

    def step(self, *names, borrows=None, on_rank=0, slow=()):
        """`borrows` maps a request to the one whose first page it reads, on one rank.

        The fence of a `slow` rank reaches the collector only with its next step.
        """
        self.fence += 1
        for name in names:
            start = self.starts[name]
            at = self.lengths[name]
            self.lengths[name] += 1
            self.event("tokens", request=name, at=at, tokens=[at], step=self.fence)
            self.event("write", pool="kv", request=name, at=at, slots=[[start + at, start + at + 1]], step=self.fence)
            for index, rank in enumerate(self.ranks):
                first = self.starts[(borrows or {}).get(name, name) if index == on_rank else name]
                table = [[first, first + 4], [start + 4, start + at + 1]]
                rank.event("read", pool="kv", request=name, at=0, slots=table, step=self.fence)
        for index, rank in enumerate(self.ranks):
            with rank.source.d2h_queue.paused() if index in slow else contextlib.nullcontext():
                rank.fences.record(self.fence)
        requests = [self.requests[name] for name in names]

        def send(stopped):
            self.tokens.update(request.address for request in requests if request not in stopped)

        self.guard.hold(Output(self.fence, requests, [1] * len(requests), (), send))

    def rejoin(self):
        for rank in self.ranks:
            rank.rejoin(self.fence)

    def evicted_slots(self):
        evictions = [order for order in self.guard.orders if isinstance(order, Eviction)]
        return {slot for eviction in evictions for run in eviction.runs for slot in range(*run)}

    def close(self):
        self.guard.close()
        for rank in self.ranks:
            rank.source.flush()
            rank.source.link.close()


@contextlib.contextmanager
def guarded(folder, policy="on", wait=30.0, ranks=1, **options):
    collector = CollectorProcess(folder, Settings(tensors="none"), {}, **options)
    engine = Engine(replace(collector.settings, guard=policy, guard_wait=wait), ranks)
    engine.collector = collector
    try:
        yield engine
    finally:
        engine.close()
        collector.finish()


class SteppedCollector:
    """A real collector in this process. It does nothing between the calls of `turn`, so a test decides what is late."""

    def __init__(self, folder, stack, **options):
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        settings = Settings(f"{sockets}/socket", tensors="none")
        self.loop = CollectorLoop(CollectorConfig(str(folder), settings, **options), stack)
        self.settings = self.loop.settings
        self.pipeline = self.loop._pipeline
        self.guards = self.loop._guards

    def read_events(self):
        while self.loop._server.poll():
            pass

    def turn(self):
        self.read_events()
        self.guards.poll()
        self.pipeline.upkeep()
        self.loop._monitor.update(self.loop._server.status())

    def status(self):
        return self.loop._handle_command(0, {"command": "status"})["guard"]

    def close(self):
        read_end, write_end = os.pipe()
        os.close(write_end)
        handler = signal.getsignal(signal.SIGCONT)
        self.loop.serve(read_end, 0.0, "")
        signal.signal(signal.SIGCONT, handler)
        os.close(read_end)
        gc.unfreeze()


class SteppedEngine(Engine):
    def settle(self):
        """Until nothing is held, and the collector has every answer."""

        def is_settled():
            self.collector.turn()
            with self.guard._lock:
                self.guard._obey_collector()
                self.guard._link.flush(everything=True)
                is_reporting = self.guard._link.has_reports or self.guard._link._unconfirmed
                return not (self.guard.is_holding or is_reporting)

        eventually(is_settled)
        self.collector.turn()

    def time_out(self):
        """What is held now has waited for all of --guard-wait."""
        with self.guard._lock:
            for output in self.guard._held:
                output.deadline = time.monotonic() - 1
        self.guard.wait()


@contextlib.contextmanager
def stepped(folder, policy="on", ranks=1, **options):
    with contextlib.ExitStack() as stack:
        collector = SteppedCollector(folder, stack, **options)
        stack.callback(collector.close)
        engine = SteppedEngine(replace(collector.settings, guard=policy, guard_wait=120.0), ranks)
        stack.callback(engine.close)
        stack.callback(engine.time_out)
        engine.collector = collector
        collector.turn()
        yield engine
        engine.settle()


class StoredOutput(NamedTuple):
    name: str
    outcome: str
    reason: str
    tokens: range
    contained: bool | None


def stored_outputs(folder):
    outputs = {}  # a rotation's overlap is in two segments
    for path in sorted(folder.glob("segment-*.h5")):
        names = {}
        for event in Segment(path).events():
            info = event.info
            if event.kind == Kind.REQUEST:
                names[event.request] = info["name"]
            elif event.kind == Kind.OUTPUT:
                name = names[event.request] if event.request else info.get("name")
                tokens = range(event.at, event.stop)
                output = StoredOutput(name, info["outcome"], info["reason"], tokens, info.get("contained"))
                outputs[event.time, output] = output
    return list(outputs.values())


def unchecked_tokens(folder):
    """By request."""
    tokens = defaultdict(set)
    for output in stored_outputs(folder):
        if output.outcome == "unchecked":
            tokens[output.name].update(output.tokens)
    return dict(tokens)


def alerts_in(log, alert):
    return [record for record in scraping.alerts_in(log) if record["alert"] == alert]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
