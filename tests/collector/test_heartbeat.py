"""A reader can tell a collector that is idle from one that is stopped, behind or unable to write."""

import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from kvforensics.collector import directories, pipeline
from kvforensics.collector.live_options import LiveOptions
from kvforensics.collector.monitor import LiveMonitor
from kvforensics.collector.probes.server import ProbeStatus
from kvforensics.store.heartbeat import observed_until
from kvforensics.store.writer import LiveFile
from tests.collector.flight import Flight
from tests.scenes import A_HAS_LEFT, B_ARRIVES
from tests.support import CLI, cli, started

IDLE = ProbeStatus(recording=True, engines=1, backlog_bytes=0, lag_seconds=0.0)


@pytest.fixture
def flight(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_COMMIT_SECONDS", float("inf"))
    flight = Flight(tmp_path).feed(A_HAS_LEFT)
    lock = directories.lock(tmp_path, "")
    yield flight
    os.close(lock)


def test_it_moves_on_only_over_what_is_committed(flight, monkeypatch):
    flight.pipeline.mark_caught_up(100.0)
    assert observed_until(flight.folder) == 0
    flight.pipeline.commit()
    assert observed_until(flight.folder) == 100.0
    flight.pipeline.mark_caught_up(200.0)
    assert observed_until(flight.folder) == 200.0

    def fail(*_):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(LiveFile, "commit", fail)
    flight.feed([B_ARRIVES]).pipeline.mark_caught_up(300.0)
    flight.pipeline.commit()
    flight.pipeline.mark_caught_up(400.0)
    assert observed_until(flight.folder) == 200.0


@pytest.mark.parametrize("trouble", [{"recording": False}, {"backlog_bytes": 1}, {"dropped": True}], ids=str)
def test_it_stands_still_while_events_may_be_missing(flight, trouble):
    monitor = LiveMonitor(LiveOptions(), flight.pipeline, None, "key")
    flight.pipeline.commit()
    monitor.update(IDLE)
    asked = time.time()
    monitor.update(IDLE._replace(**trouble))
    assert observed_until(flight.folder) == 0
    answered = time.time()
    time.sleep(0.01)
    monitor.update(IDLE)
    # Not the time of this last poll: the process may have been stopped since it looked at the rings.
    assert asked - 1e-6 <= observed_until(flight.folder) <= answered
    monitor.close()


def test_a_dead_collectors_heartbeat_says_nothing(tmp_path):
    flight = Flight(tmp_path).feed(A_HAS_LEFT)
    flight.pipeline.commit()
    flight.pipeline.mark_caught_up(time.time())
    assert (tmp_path / "HEARTBEAT").exists()
    assert observed_until(tmp_path) is None


@pytest.mark.slow
def test_a_real_collector_beats_while_idle_and_not_while_stopped(tmp_path):
    folder = tmp_path / "flight"

    def await_beat():
        asked = time.time()
        deadline = time.monotonic() + 60
        while (observed_until(folder) or 0) < asked:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    command = [*CLI, "capture", "-o", folder, "--keep", "8MB", "--", sys.executable, "-c", "input()"]
    with started(*command, stdin=subprocess.PIPE) as process:
        await_beat()
        collector = json.loads(cli("status", folder, "--json").stdout)["pid"]
        os.kill(collector, signal.SIGSTOP)
        try:
            stopped = time.time() + 0.5  # a signal takes a moment to arrive
            time.sleep(1.5)
            assert observed_until(folder) < stopped
        finally:
            os.kill(collector, signal.SIGCONT)
        await_beat()
        process.communicate("\n")
    assert observed_until(folder) is None
    assert sorted(each.name for each in folder.iterdir()) == ["MANIFEST.sha256", "PINNED", "segment-000001.h5"]
