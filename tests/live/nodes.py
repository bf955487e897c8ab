"""Collectors in this process, on real loopback sockets, each with a made-up engine and turned by the test."""

import time
from dataclasses import replace

from kvforensics.collector.live_options import HostPort, LiveOptions
from kvforensics.collector.monitor import LiveMonitor
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.collector.probes.server import ProbeStatus
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from tests.check.test_twin import batched
from tests.live.scraping import alerts_in, free_port, named, scrape
from tests.support import wait_for

KEY = b"k" * 32


def local(port=None):
    return HostPort("127.0.0.1", port or free_port())


class Engine:
    def __init__(self, node, **info):
        self._node = node
        self._vocabulary = PublicEventParser()
        self.source = SourceIngest(node.pipeline.ingest, {"engine": "test", **info})

    def frame(self, *events):
        """Takes public events, and our own."""
        frame = []
        for event in events:
            if not isinstance(event, dict):
                frame.append(replace(event, info=dict(event.info)))
            else:
                frame += batched(event) if event["event"] == "decode" else self._vocabulary.translate(event)
        for event in frame:
            event.time = event.time or time.time()
        return frame

    def take(self, frame):
        """As the service does. Returns whether the frame was held."""
        node = self._node
        held = False
        while node.monitor.should_defer(frame):
            held = True
            node.cluster.turn()
            time.sleep(0.002)
        for event in frame:
            self.source.feed(event)
        node.pipeline.upkeep()
        return held

    def run(self, events):
        for event in events:
            self.take(self.frame(event))
        return self


class Node:
    def __init__(self, cluster, name, key=KEY, **options):
        self.cluster = cluster
        self.folder = cluster.folder / name
        self.paused = False
        self.folder.mkdir()
        self.options = LiveOptions(str(self.folder), **{"metrics": local(), **options})
        digests = Digests(key)
        self.pipeline = EventPipeline(
            self.folder, Settings(), digests, {}, None, lambda *warning: self.monitor.warn(*warning)
        )
        self.monitor = LiveMonitor(self.options, self.pipeline, key, digests.key_id)
        self.pipeline.observers.append(self.monitor)

    def engine(self, **info):
        return Engine(self, **info)

    def turn(self):
        self.pipeline.upkeep()
        self.monitor.update(ProbeStatus(True, 1, 0, 0.0))

    def scrape(self):
        self.turn()
        return scrape(self.options.metrics.port)

    def close(self):
        if self in self.cluster.nodes:
            self.cluster.nodes.remove(self)
            for source in list(self.pipeline.ingest.open_sources):
                source.close()
            self.pipeline.close()
            self.monitor.close()
        return self.folder

    def lines(self, alert=None):
        lines = [line for line in self.cluster.lines() if line["capture"] == str(self.folder)]
        return [line for line in lines if alert in (None, line["alert"])]

    def findings(self):
        """All of them, so it closes."""
        self.close()
        return named(self.lines())


class Cluster:
    """Its nodes' standard error is the file `errors`."""

    def __init__(self, folder):
        self.folder = folder
        self.nodes = []
        self.errors = folder / "errors"

    def node(self, name="node", **options):
        self.nodes.append(Node(self, name, **options))
        return self.nodes[-1]

    def turn(self):
        for node in self.nodes:
            if not node.paused:
                node.turn()

    def until(self, condition):
        return wait_for(lambda: self.turn() or condition(), 30)

    def lines(self):
        return alerts_in(self.errors.read_text())

    def close(self):
        for node in list(self.nodes):
            node.close()
