"""A fake engine in this process, with a real probe and a real collector: rejoining, and the edges of snapshots."""

import gc
import json
import os
import threading
import time
import weakref

import pytest
import torch

import kvforensics
from kvforensics.cli.main import main
from kvforensics.collector import control
from kvforensics.collector.launch import CollectorProcess
from kvforensics.events.settings import VARIABLE, Settings
from kvforensics.probe import hooks
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.transport.client import CollectorClient, report_unrecorded
from tests.support import wait_for

pytestmark = pytest.mark.slow

LENGTH = 8


class Engine:
    """Each step computes its running requests' last positions again, and fills those slots with its own number."""

    def __init__(self, running=(), waiting=(), **info):
        self.running = list(running)
        self.waiting = list(waiting)
        self.steps = 0
        self.kv = torch.rand(64, 2, 2, 4)
        self.line = CollectorClient({"engine": "fake", **info}, self.begin, self.end)
        self.line.served = bool(running)
        self.probe = None

    def begin(self, source):
        self.probe = Probe(source)
        self.pool = self.probe.add_pool(KVPool("kv", 64, 1, 1, self.kv))
        self.numbers = [
            self.probe.add_request(name, LENGTH, "", after_gap=True) for name in self.running + self.waiting
        ]

    def end(self):
        self.probe = None

    def step(self):
        self.line.poll()
        self.steps += 1
        count = len(self.running)
        rows = torch.arange(count)
        self.kv[rows * LENGTH + LENGTH - 1] = self.steps
        if self.probe:
            self.probe.poll()
            self.probe.engine_step = self.steps
        if self.probe and count:
            self.probe.step(batch(self.pool, self.numbers[:count]))


def batch(pool, requests):
    count = len(requests)
    rows = torch.arange(count)
    stops = torch.full((count,), LENGTH)
    bounds = torch.arange(count + 1)
    pages = torch.arange(count * LENGTH).view(count, LENGTH)
    tables = AttentionMetadata(pool, pages[:, -1].clone(), PagedBlockTable(pages, 1), stops, bounds)
    return StepInputs(
        requests, rows, stops - 1, bounds, [tables], stops.numpy, lambda row, start, stop: [row] * (stop - start)
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    collector = CollectorProcess(tmp_path / "capture", Settings(), {}, standby=True)
    monkeypatch.setenv(VARIABLE, collector.settings.dumps())
    yield tmp_path / "capture"
    collector.finish()


def command(*arguments, engines=()):
    """Run it while the engines step, and return its status."""
    status = []
    thread = threading.Thread(target=lambda: status.append(main(list(map(str, arguments)))))
    thread.start()
    while thread.is_alive():
        for engine in engines:
            engine.step()
            time.sleep(0.005)
    return status[0]


def test_ranks_take_one_step_and_another_server_is_left_alone(folder, tmp_path, capsys):
    ranks = [Engine(["a", "b"], ["queued"], server="s", rank=rank, ranks=2) for rank in range(2)]
    engines = [*ranks, Engine(["c"])]
    ranks[1].step()  # it runs ahead
    assert command("snapshot", folder, "-o", tmp_path / "b", "--request", "b", engines=engines) == 0
    snapshot = kvforensics.open(tmp_path / "b")
    table = snapshot.block_table("b")
    assert snapshot.requests.request.tolist() == ["b"] and len(snapshot.coverage) == 2
    assert set(table.slot) == set(range(LENGTH, 2 * LENGTH))
    stored = [snapshot.kv(range(LENGTH, 2 * LENGTH), pool) for pool in snapshot.tensors.pool]
    assert {each[:-1].tobytes() for each in stored} == {
        each.kv[LENGTH : 2 * LENGTH - 1].numpy().tobytes() for each in ranks
    }
    assert {value for each in stored for value in each[-1].flat} == set(table.step) and table.step.nunique() == 1
    assert "reveals the text" in capsys.readouterr().out

    assert command("snapshot", folder, "-o", tmp_path / "all", engines=engines) == 0
    assert "Live, but not in that step, so not saved: queued\n" in capsys.readouterr().out
    assert len(kvforensics.open(tmp_path / "all").tensors) == 3
    wait_for(lambda: not any(engine.step() or engine.probe for engine in engines))
    assert kvforensics.open(folder).requests.empty

    assert command("start", folder, engines=engines) == 0
    assert "3 engines or ranks have joined" in capsys.readouterr().out
    command("stop", folder)
    assert not kvforensics.open(folder).gaps.why.str.contains("unrecorded").any()


def test_a_snapshot_waits_for_a_rank_that_joins_late_and_says_if_one_never_does(folder, tmp_path, capsys):
    early, late = (Engine(["a"], server="s", rank=rank, ranks=2) for rank in range(2))
    command("start", folder, engines=[early])
    assert command("snapshot", folder, "-o", tmp_path / "one", engines=[early]) == 0
    assert "Some ranks do not report" in capsys.readouterr().out
    late.steps = early.steps
    late.line._due = time.monotonic() + 0.5
    assert command("snapshot", folder, "-o", tmp_path / "both", engines=[early, late]) == 0
    assert len(kvforensics.open(tmp_path / "both").tensors) == 2
    command("stop", folder)


def test_a_snapshot_that_cannot_be_taken_says_why_and_leaves_nothing(folder, tmp_path, capsys, monkeypatch):
    def refusal(*options, engines, status=2, seconds=3):
        assert (
            command("snapshot", folder, "-o", tmp_path / "out", "--timeout", seconds, *options, engines=engines)
            == status
        )
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "no engine ran a step for any request within 1 s" in refusal(engines=[], seconds=1)
    engine = Engine(["a"], ["queued"])
    assert "no live request had the id 'nobody'" in refusal("--request", "a", "nobody", engines=[engine])
    assert "no engine ran a step with all those requests" in refusal("--request", "a", "queued", engines=[engine])
    monkeypatch.setattr("kvforensics.probe.step.raw_kv.RawKVCopier.read", lambda *_: 1 / 0)
    assert "past its share of --max-size" in refusal("--max-size", 511, engines=[engine], seconds=30)
    assert "could not be read (ZeroDivisionError" in refusal("--max-size", 512, engines=[engine], status=4, seconds=30)
    engine.line.close()


def test_an_ended_session_lets_go_and_a_failed_one_waits_for_the_next_start(folder):
    engine = Engine(["a"])
    command("start", folder, engines=[engine])
    ring = weakref.ref(engine.probe.source.link.ring)
    probe = weakref.ref(engine.probe)
    gc.disable()  # as engines do
    try:
        for _ in range(20):
            engine.probe.source.fail("it broke")
        for _ in range(5):
            time.sleep(0.11)
            engine.step()
        assert engine.probe is ring() is probe() is None
    finally:
        gc.enable()
    command("stop", folder)
    command("start", folder, engines=[engine])
    assert engine.probe is not None
    command("stop", folder)
    assert "the engine went unrecorded after its recording had failed" in set(kvforensics.open(folder).gaps.why)


def test_what_cannot_be_recorded_is_told_to_a_recording_that_starts_later(folder, capsys):
    class Loop:
        def turn(self, value):
            return value

    hooks.attach_always(Loop, "turn", lambda *_: 1 / 0)
    assert [Loop().turn(value) for value in range(3)] == [0, 1, 2]
    report_unrecorded("fake", "this release is unknown")
    assert capsys.readouterr().err.count("the hook on turn failed") == 1
    command("start", folder)
    wait_for(lambda: kvforensics.open(folder).gaps.why.str.contains("release is unknown|hook on turn").sum() == 2)


def test_another_users_collector_gets_neither_commands_nor_events(folder, monkeypatch, capsys):
    command("start", folder)
    engine = Engine(["a"])
    ours = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: ours + 1)
    engine.step()
    assert main(["stop", str(folder)]) == 2 and engine.probe is None
    errors = capsys.readouterr().err
    assert "it is another user's" in errors and "run this as that user" in errors
    monkeypatch.setattr(os, "geteuid", lambda: ours)
    main(["status", str(folder), "--json"])
    assert json.loads(capsys.readouterr().out)["state"] == "recording"


def test_a_collector_hangs_up_on_another_user(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("d")
    heard = []
    desk = control.ControlServer(
        folder, str(folder / "c"), lambda _, message: heard.append(message) or {}, lambda _: None
    )
    desk.poll()
    remote = control.ControlClient(folder)
    ours = os.geteuid()
    remote._socket.sendall(b'{"command": "stop"}\n')
    monkeypatch.setattr(os, "geteuid", lambda: ours + 1)
    desk.poll()
    with pytest.raises(kvforensics.errors.Fault):
        remote.ask("stop")
    assert heard == []
    remote.close()
    desk.close()


def test_a_probe_does_not_join_a_collector_of_another_release_and_says_so(folder, monkeypatch, capsys):
    assert command("start", folder) == 0
    monkeypatch.setattr("kvforensics.events.settings._WIRE_VERSION", 0)
    engine = Engine(["a"])
    engine.step()
    assert engine.probe is None
    assert "another release of kvforensics" in capsys.readouterr().err
