"""An engine that is stopped on purpose leaves no gap, unless a step that can have reached a client is missing."""

import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from kvforensics.collector.probes import shutdown
from kvforensics.collector.probes.server import ProbeServer
from kvforensics.collector.sources.ingest import Ingest
from kvforensics.events import stopping
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import Settings
from kvforensics.probe.transport.source import EventSource

CUT_SHORT = "the engine stopped with 1 request in flight, cut short"


class Node:
    def __init__(self, folder):
        self.settings = Settings(f"{folder}/socket")
        self.events = []
        self.settings.publish()
        self.service = ProbeServer(self.settings.socket, Ingest(self.settings, self.events.append))
        self.service.start()

    def engine(self, steps, **info):
        source = EventSource(self.settings, {"engine": "vllm", **info})
        source.declare(Event(Kind.REQUEST, 1, info={"name": "acme-1", "context": ""}))
        for position in range(steps):
            step(source, position)
        self.service.poll()
        return source

    def ranks(self, *steps, of=2):
        return [self.engine(count, server="s", rank=rank, ranks=of) for rank, count in enumerate(steps)]

    def kill(self, *sources, meant=True):
        """One by one, and returns the gaps."""
        if meant:
            for peer in self.service.probes:
                peer.connected_at -= 1  # a file's time is coarse
            stopping.announce(self.settings)
        for source in sources:
            source.link.close()
            self.service.poll()
        self.service.stop()
        return [each.info["why"] for each in self.events if "why" in each.info]


def step(source, position):
    source.emit(Event(Kind.TOKENS, 1, at=position, numbers=np.array([7])))
    source.flush()


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(shutdown, "_WAIT_SECONDS", 600)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield Node(folder)


def test_a_stop_that_is_meant_ends_the_requests(node):
    assert node.kill(node.engine(3)) == []
    assert [each.info for each in node.events[-2:]] == [{"status": "unknown"}, {}]


def test_a_crash_is_a_gap(node):
    assert node.kill(node.engine(3), meant=False) == [CUT_SHORT]


def test_an_earlier_engines_stop_does_not_excuse_a_crash(node):
    stopping.announce(node.settings)
    assert node.kill(node.engine(3), meant=False) == [CUT_SHORT]


def test_word_of_the_stop_may_come_after_the_engine_has_gone(node):
    node.engine(3).link.close()
    node.service.poll()
    assert node.kill() == []


def test_a_step_that_is_still_on_the_device_is_a_gap(node):
    source = node.engine(3)
    source.d2h_queue.waiting.append((SimpleNamespace(query=lambda: False), (), lambda: None))
    source.flush()
    assert node.kill(source) == [CUT_SHORT]


def test_a_step_that_did_not_fit_the_ring_is_a_gap(node):
    source = node.engine(3)
    source.emit(Event(Kind.TENSOR, blob=bytes(source.link.ring.capacity)))
    source.flush()
    assert node.kill(source) == ["the engine's last events were dropped, as the collector had fallen behind"]


def test_a_runtime_may_answer_before_it_records(node):
    assert node.kill(node.engine(3, engine="Recorder")) == [CUT_SHORT]


@pytest.mark.parametrize(("steps", "gaps"), [((3, 3), 0), ((3, 2), 1), ((2, 3), 1), ((3,), 1)])
def test_a_rank_must_be_behind_no_other(node, steps, gaps):
    assert node.kill(*node.ranks(*steps)) == [CUT_SHORT] * gaps


def test_a_rank_that_a_signal_kept_from_recording_a_step_is_behind(node):
    ranks = node.ranks(3, 2)
    ranks[1].interrupt("a signal")
    ranks[1].emit(Event(Kind.IDLE))
    ranks[1].flush()
    assert node.kill(*ranks) == [CUT_SHORT]


def test_ctrl_c_is_no_gap_if_the_engine_exits(node):
    source = node.engine(3)
    source.interrupt("a signal")
    assert node.kill(source, meant=False) == []


def test_ctrl_c_is_a_gap_if_the_engine_goes_on(node):
    source = node.engine(3)
    source.interrupt("a signal")
    step(source, 0)
    assert node.kill(source) == ["a signal"]


def test_ctrl_c_while_an_earlier_step_is_handed_over_is_a_gap(node):
    def interrupted():
        raise KeyboardInterrupt

    source = node.engine(3)
    marker = SimpleNamespace(query=lambda: False)
    source.d2h_queue.waiting.append((marker, interrupted, ()))
    source.flush()
    marker.query = lambda: True
    with pytest.raises(KeyboardInterrupt):
        source.flush()
    source.interrupt("a signal")
    [gap] = node.kill(source)
    assert gap.startswith("the engine raised KeyboardInterrupt")


def test_an_engine_that_outlives_the_recording_is_said_to(node):
    source = node.engine(3)
    assert node.kill() == ["recording was stopped with 1 request in flight, cut short"]
    assert node.events[-1].info["left_running"]
    source.link.close()
