"""A made-up engine with a real probe, guard and collector. Its results reach the host a step late, as on a GPU."""

import contextlib
import itertools
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from kvforensics.collector.launch import CollectorProcess
from kvforensics.events.model import INCOMPLETE, Kind
from kvforensics.events.settings import Settings
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import DeviceBuffers
from kvforensics.probe.guard.fences import FenceRecorder
from kvforensics.probe.guard.output_guard import Output, OutputGuard
from kvforensics.probe.probe import Probe
from kvforensics.probe.transport.source import EventSource
from kvforensics.store.reader import Segment
from tests.probe.fake_engine import PAGE, SLOTS, Engine


class Stream:
    """Kernels run at once, in the order of their launches. Their events pass only when the test says so."""

    def __init__(self):
        self.launched = 0
        self.finished = 0

    def record_event(self, *allocations):
        self.launched += 1
        serial = self.launched
        return SimpleNamespace(query=lambda: serial <= self.finished)


class LateEngine(Engine):
    """A token is its position, so any request may share another's pages. Each step gives each request one token."""

    def __init__(self, settings, stream, claims_on_device):
        """With `claims_on_device`, as in SGLang, the host learns of a claim only once the device has copied it."""
        self.device = "cpu"
        self.shape = "packed"
        self.rng = random.Random(0)
        self.pages = {}
        self.lengths = {}
        self.stream = stream
        self.probe = Probe(EventSource(settings, {"engine": "made-up"}))
        self.kv = torch.zeros(SLOTS, 8)
        self.pool = self.probe.add_pool(KVPool("kv", SLOTS, PAGE, PAGE, self.kv))
        self.errors = []
        self.tokens = Counter()  # that each client has received
        self.guard = OutputGuard(settings, "engine", 1, lambda request: self.errors.append(request.address))
        self.fence = 0
        self.sent_fence = 0
        self.delays = []  # after each step: for how many of the finished steps the collector has no fence yet
        self.free_pages = itertools.count(1)
        self._requests = {}
        self._claims_on_device = claims_on_device
        self._fences = FenceRecorder(self.probe.source, "engine")
        self._fences._emit = partial(self._note_fence, self._fences._emit)

    def _note_fence(self, emit, number, flag=0):
        if flag != INCOMPLETE:
            self.sent_fence = number
        emit(number, flag)

    def claim(self, kind, request, pages):
        done = self.stream.record_event() if self._claims_on_device else None
        record = partial(self.probe.record_pages, kind, self.pool, request, list(pages))
        if done:
            self.probe.source.d2h_queue.enqueue(done, record)
        else:
            record()

    def add(self, hit=(), claims_hit=True):
        """`hit` has the pages of its cached prefix."""
        request = self.probe.add_request(f"r{len(self.pages) + 1}", 8, "")
        self._requests[request] = self.guard.add_request(f"r{request}", self.fence, request)
        self.pages[request] = list(hit)
        self.lengths[request] = PAGE * len(hit)
        if hit:
            self.probe.add_tokens(request, list(range(self.lengths[request])))
            if claims_hit:
                self.claim(Kind.SHARE, request, hit)
        return request

    def run(self, counts, lane=0):
        """The host launches a step, and then waits for the one before it."""
        for request, count in counts.items():
            needed = -(-(self.lengths[request] + count) // PAGE) - len(self.pages[request])
            if pages := list(itertools.islice(self.free_pages, needed)):
                self.pages[request] += pages
                self.claim(Kind.ALLOC, request, pages)
        earlier = self.stream.launched
        inputs = self.batch(counts)
        self.kv[inputs.attn_metadata[0].slot_mapping.long()] = inputs.positions[:, None] + 1.0
        self.probe.step(inputs, lane)
        self.hold(list(counts))
        self.stream.finished = earlier
        self.probe.source.flush()
        self.delays.append(self.fence - 1 - self.sent_fence)

    def hold(self, names, finished=False):
        self.fence += 1
        self._fences.record(self.fence)
        requests = [self._requests[name] for name in names]

        def send(stopped):
            self.tokens.update(request.address for request in requests if request not in stopped)

        self.guard.hold(Output(self.fence, requests, [1] * len(requests), requests if finished else (), send))

    def release(self, request):
        self.claim(Kind.RELEASE, request, self.pages[request])
        self.probe.end_request(request, "finished")

    def settle(self):
        """The engine is idle until all output has left."""
        while self.probe.source.d2h_queue.waiting:
            self.stream.finished = self.stream.launched
            self.probe.source.flush()
        self.guard.wait()


@contextlib.contextmanager
def late_engine(folder, policy="on", claims_on_device=False):
    """Afterwards, its `stops` has the reason and "contained" that were stored for each stopped request."""
    stream = Stream()
    collector = CollectorProcess(folder, Settings(), {})
    try:
        with mock.patch.object(DeviceBuffers, "record_event", stream.record_event):
            engine = LateEngine(replace(collector.settings, guard=policy, guard_wait=120), stream, claims_on_device)
            try:
                yield engine
                engine.settle()
            finally:
                engine.probe.source.link.close()
                engine.guard.close()
    finally:
        collector.finish()
    engine.events = [event for path in sorted(folder.glob("segment-*.h5")) for event in Segment(path).events()]
    engine.stops = {
        event.request: (event.info["reason"], event.info.get("contained"))
        for event in engine.events
        if event.kind == Kind.OUTPUT
    }
