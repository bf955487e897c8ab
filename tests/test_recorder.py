import os
import signal
import sys

import pytest

import kvforensics
from tests.scenes import A, B, incident
from tests.support import cli, found, imported, run, wait_for


def serve(recorder, request, tokens, start):
    slots = [[start, start + len(tokens)]]
    recorder.request(request, tokens)
    recorder.alloc("kv", request, slots)
    recorder.write("kv", request, 0, slots)
    recorder.read("kv", request, 0, slots)
    recorder.release("kv", request, slots)
    recorder.end(request)


@pytest.mark.slow
def test_it_gives_what_import_gives(tmp_path):
    with kvforensics.Recorder(tmp_path / "recorded") as recorder:
        for event in incident():
            fields = dict(event)
            getattr(recorder, fields.pop("event"))(**fields)
    assert kvforensics.open(tmp_path / "recorded").findings.equals(imported(tmp_path, incident()).findings)


@pytest.mark.slow
def test_a_bad_event_is_a_gap_and_a_warning_and_never_an_exception(tmp_path, capsys):
    with kvforensics.Recorder(tmp_path / "capture") as recorder:
        recorder.pool("kv", 8)
        serve(recorder, "a", A, 0)
        recorder.request("b", B)
        recorder.write("kv", "b", 0, [[0, 400]])
        recorder.read("kv", "b", 0, [[0, 4]])
    capture = kvforensics.open(tmp_path / "capture")
    assert (capture.verdict, found(capture)) == ("inconclusive", [])
    assert "a write event was refused" in capture.gaps.why[0]
    assert "a write event was refused" in capsys.readouterr().err


@pytest.mark.slow
def test_a_collector_that_stalls_blocks_nothing_and_what_is_dropped_is_a_gap(tmp_path, monkeypatch):
    monkeypatch.setattr("kvforensics.probe.transport.link._RING_BYTES", 1 << 14)
    with kvforensics.Recorder(tmp_path / "capture") as recorder:
        recorder.pool("kv", 8)
        os.kill(recorder._collector._process.pid, signal.SIGSTOP)
        for number in range(200):
            serve(recorder, number, [number] * 4, 0)
        os.kill(recorder._collector._process.pid, signal.SIGCONT)
        wait_for(lambda: not recorder._source.link.ring.backlog)
        recorder.scrub("kv", [])
        serve(recorder, "later", B, 0)
    capture = kvforensics.open(tmp_path / "capture")
    assert (capture.verdict, found(capture)) == ("inconclusive", [])
    assert capture.gaps.why.tolist() == ["the collector fell behind, and events were dropped"]
    assert capture.requests.verdict.iloc[[0, -1]].tolist() == ["clean", "clean"]


SCRIPT = """
import os, signal, sys, kvforensics
recorder = kvforensics.Recorder(*sys.argv[2:])
recorder.pool("kv", 8)
recorder.request("a", [1])
recorder.write("kv", "a", 0, [[0, 1]])
recorder.read("kv", "a", 0, [[0, 1]])
if not os.fork():
    recorder.read("kv", "a", 0, [[5, 6]])
    sys.exit()
os.wait()
if sys.argv[1] == "idle":
    recorder.end("a")
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_kill_while_idle_is_a_proper_end_and_a_forked_child_records_nothing(tmp_path):
    cli("capture", "-o", tmp_path / "capture", "--", sys.executable, "-c", SCRIPT, "idle")
    assert kvforensics.open(tmp_path / "capture").verdict == "clean"


@pytest.mark.slow
def test_a_kill_with_a_request_in_flight_cuts_it_short(tmp_path):
    run(sys.executable, "-c", SCRIPT, "busy", tmp_path / "capture")
    capture = kvforensics.open(tmp_path / "capture")
    assert capture.verdict == "inconclusive"
    assert capture.requests[["status", "verified"]].values.tolist() == [["cut short", [[0, 1]]]]


def test_a_python_without_memfd_create_records(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with kvforensics.Recorder(tmp_path / "capture") as recorder:
        recorder.pool("kv", 8)
        serve(recorder, "a", A, 0)
    assert kvforensics.open(tmp_path / "capture").verdict == "clean"


def test_with_no_path_and_no_capture_it_does_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with kvforensics.Recorder() as recorder:
        serve(recorder, "a", A, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_full_disk_stops_neither_the_collector_nor_the_runtime(tmp_path):
    script = """
import resource, sys, time, kvforensics.probe.transport.link
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
kvforensics.probe.transport.link._RING_BYTES = 1 << 19
recorder = kvforensics.Recorder(sys.argv[1])
recorder.pool("kv", 8)
for number in range(60):
    recorder.request(number, [1] * 4000)
    recorder.end(number)
    time.sleep(0.02)
recorder.close()
print("served")
"""
    process = run(sys.executable, "-c", script, tmp_path / "capture")
    capture = kvforensics.open(tmp_path / "capture")
    assert process.stdout == "served\n"
    assert "checking goes on" in process.stderr
    assert 0 < len(capture.requests) < 60
    assert "the capture was not closed" in capture.gaps.why.iloc[-1]
