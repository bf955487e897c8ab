"""A made-up engine with a real guard and a real collector. Each step gives each of its requests one token."""

import contextlib
import itertools
import time
from collections import Counter
from dataclasses import replace

from kvforensics.collector.launch import CollectorProcess
from kvforensics.events.guard import Eviction
from kvforensics.events.model import Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.probe.guard.fences import FenceRecorder
from kvforensics.probe.guard.output_guard import Output, OutputGuard
from kvforensics.probe.transport.source import EventSource

REGION = 64  # slots for each request


class Rank:
    def __init__(self, settings, info):
        self.source = EventSource(settings, {"engine": "made-up", **info})
        self.fences = FenceRecorder(self.source, "engine")
        self._uses = Counter()
        self._parser = PublicEventParser()
        self.event("pool", pool="kv", slots=1 << 16, page=4)

    def event(self, event, **fields):
        name = fields.get("request")
        if name:  # the parser takes each name once
            self._uses[name] += event == "request"
            fields["request"] = f"{name} {self._uses[name]}"
        for parsed in self._parser.translate({"event": event, **fields}):
            if parsed.kind == Kind.REQUEST:
                parsed.info["name"] = name
            (self.source.declare if parsed.kind in (Kind.POOL, Kind.REQUEST) else self.source.emit)(parsed)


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
        self.event("request", request=name, tokens=list(range(start, start + 8)), tenant=name)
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


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
