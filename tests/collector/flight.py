"""A collector's pipeline in this process, fed with public events and rotated where a test says."""

import contextlib
import os
import threading
import time
from unittest import mock

from kvforensics.collector import directories
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events.model import Event
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.store import folder as capture_folder
from tests.check.test_twin import batched
from tests.scenes import end, on, pool, prefill

ROTATE = {"event": "rotate"}
# A rotation during which checking goes on. It makes no progress between these two.
START_ROTATION = {"event": "start rotation"}
FINISH_ROTATION = {"event": "finish rotation"}


class Flight(PipelineObserver):
    def __init__(self, folder, keep=None, key=None, source=None, **settings):
        capture_folder.create(folder, resume=True)
        self.folder = folder
        self.warnings = []
        self.alerts = []
        self.pipeline = EventPipeline(
            folder, Settings(**settings), Digests(key), {}, keep, lambda *w: self.warnings.append(w)
        )
        self.pipeline.observers.append(self)
        self.source = SourceIngest(self.pipeline.ingest, {"engine": "test", **(source or {})})
        self._holds_rotation = False
        self._vocabulary = PublicEventParser()

    def on_finding(self, finding):
        requests = self.pipeline.state.results.requests
        names = (requests[each].info["name"] if each else None for each in (finding.reader, finding.writer))
        self.alerts.append((finding.kind, finding.cause, *names))

    def feed(self, events):
        for event in events:
            if event is ROTATE:
                self.pipeline.rotate()
                continue
            if event is START_ROTATION:
                self._holds_rotation = True
                with mock.patch("kvforensics.collector.pipeline._MAX_SLOTS_WITHOUT_FORK", -1):
                    self.pipeline.start_rotation()
                continue
            if event is FINISH_ROTATION:
                self._holds_rotation = False
                while self.pipeline.is_rotating:
                    self.pipeline.upkeep()
                continue
            for each in [event] if isinstance(event, Event) else self._translated(event):
                each.time = time.time()
                self.source.feed(each)
            if self._holds_rotation:
                self.pipeline.after_frame()
            else:
                self.pipeline.upkeep()
        return self

    def _translated(self, event):
        return batched(event) if event["event"] == "decode" else self._vocabulary.translate(event)

    @contextlib.contextmanager
    def running(self, keeps_up=True):
        """As an idle collector: it holds its folder and, unless it is stuck, says that all is committed."""
        lock = directories.lock(self.folder, "")
        over = threading.Event()

        def idle():
            while keeps_up and not over.wait(0.05):
                self.pipeline.mark_caught_up(time.time())

        self.pipeline.commit()
        self.pipeline.mark_caught_up(time.time())
        thread = threading.Thread(target=idle)
        thread.start()
        try:
            yield self
        finally:
            over.set()
            thread.join()
            os.close(lock)

    def close(self):
        self.source.close()
        self.pipeline.close()
        return sorted(self.folder.glob("*.h5"))


def traffic(first, stop, length=200):
    """Honest requests on the pool of `roomy`, which leave its first 64 slots alone."""
    for number in range(first, stop):
        name = f"q{number}"
        start = 64 + number % 8 * length
        yield from prefill(name, range(number, number + length), start, "quiet")
        yield from (on("release", name, start, start + length), end(name))


def with_rotations(events, chance, probability):
    rotated = []
    for event in events:
        rotated.append(event)
        if chance.random() < probability:
            rotated.append(ROTATE)
    return rotated


def roomy(length=200):
    return pool(slots=64 + 8 * length)
