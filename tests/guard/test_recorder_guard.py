"""A runtime of one's own that asks its `Recorder` whether output may leave."""

import os
import signal
import sys

import pytest

import kvforensics
from kvforensics.events.model import Kind
from kvforensics.recorder import OutputCheck
from kvforensics.store.reader import Segment
from tests.support import cli, wait_for

pytestmark = pytest.mark.slow
OWN = {"a": [[0, 4]], "b": [[4, 8]]}


def start(folder, guard="on", guard_wait=120):
    recorder = kvforensics.Recorder(folder, guard=guard, guard_wait=guard_wait)
    recorder.pool("kv", 16, 4)
    for name, slots in OWN.items():
        recorder.request(name, list(range(*slots[0])), tenant=name)
        recorder.write("kv", name, 0, slots)
        recorder.read("kv", name, 0, slots)
    return recorder


def stops(folder):
    events = [event for path in sorted(folder.glob("segment-*.h5")) for event in Segment(path).events()]
    return [(event.at, event.info.get("contained")) for event in events if event.kind == Kind.OUTPUT]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_token_of_a_wrong_read_is_refused_whoever_asks_first(tmp_path, order):
    with start(tmp_path / "capture") as recorder:
        assert recorder.check_output("b", 1) == OutputCheck(1, stopped=False)
        recorder.read("kv", "b", 0, OWN["a"])
        checks = {name: recorder.check_output(name, 2) for name in order}
        assert checks == {"a": OutputCheck(2, stopped=False), "b": OutputCheck(1, stopped=True)}
        assert recorder.check_output("b", 3) == OutputCheck(1, stopped=True)
        assert [(each.pool, each.slots) for each in recorder.take_evictions()] == [("kv", OWN["a"])]
        assert recorder.take_evictions() == []
    assert stops(tmp_path / "capture") == [(1, True)]


@pytest.mark.parametrize("asked_before", [False, True])
def test_a_runtime_that_does_not_ask_is_never_contained(tmp_path, asked_before):
    with start(tmp_path / "capture") as recorder:
        if asked_before:
            recorder.check_output("b", 1)
        recorder.read("kv", "b", 0, OWN["a"])
        recorder.check_output("a", 1)
        assert recorder.take_evictions()
    assert kvforensics.open(tmp_path / "capture").verdict == "leak"
    assert stops(tmp_path / "capture") == []


def test_without_waiting_nothing_is_released_before_it_is_checked(tmp_path):
    with start(tmp_path / "capture") as recorder:
        os.kill(recorder._collector._process.pid, signal.SIGSTOP)
        early = recorder.check_output("a", 1, wait=False)
        os.kill(recorder._collector._process.pid, signal.SIGCONT)
        assert early == OutputCheck(0, stopped=False)
        wait_for(lambda: recorder.check_output("a", 1, wait=False).released)


@pytest.mark.parametrize(("guard", "answer"), [("on", OutputCheck(1, False)), ("strict", OutputCheck(0, True))])
def test_what_cannot_be_checked_follows_the_policy_and_never_raises(tmp_path, guard, answer):
    with start(tmp_path / "capture", guard, guard_wait=0.2) as recorder:
        os.kill(recorder._collector._process.pid, signal.SIGSTOP)
        answers = [recorder.check_output(name, 1) for name in ("a", "unknown", None)]
        os.kill(recorder._collector._process.pid, signal.SIGCONT)
    assert [*answers, recorder.check_output("b", 1)] == [answer] * 4


def test_a_forked_child_releases_nothing(tmp_path):
    with start(tmp_path / "capture") as recorder:
        recorder.read("kv", "b", 0, OWN["a"])
        child = os.fork()
        if not child:
            os._exit(recorder.check_output("b", 1) != OutputCheck(0, stopped=True))
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("guard", "answer"), [("on", OutputCheck(1, False)), ("strict", OutputCheck(0, True))])
def test_a_request_that_could_not_be_declared_is_not_taken_for_its_namesake(tmp_path, guard, answer):
    with start(tmp_path / "capture", guard) as recorder:
        assert recorder.check_output("b", 1).released == 1
        recorder.end("b")
        recorder.request("b", [9, 9, 9, 9])
        recorder.read("kv", "b", 0, OWN["a"])
        assert recorder.check_output("b", 1) == answer
        assert recorder.check_output("b", [9]) == OutputCheck(0, stopped=True)
    assert not kvforensics.open(tmp_path / "capture").outputs.empty


def test_what_the_first_wrong_read_tainted_is_evicted_though_its_table_lacks_it(tmp_path):
    with start(tmp_path / "capture") as recorder:
        recorder.write("kv", "b", 0, OWN["b"], step=2)
        recorder.read("kv", "b", 0, OWN["a"], step=2)
        assert recorder.check_output("b", 1).stopped
        assert {tuple(run) for each in recorder.take_evictions() for run in each.slots} == {(0, 4), (4, 8)}


SCRIPT = """
import kvforensics
with kvforensics.Recorder() as recorder:
    recorder.pool("kv", 8)
    for name in (1, 2):
        recorder.request(name, [name], tenant=name)
        recorder.write("kv", name, 0, [[name, name + 1]])
        recorder.read("kv", name, 0, [[1, 2]])
        recorder.end(name)
        assert recorder.check_output(name, 1).released == (name == 1)
"""


def test_with_no_path_the_guard_is_that_of_the_capture(tmp_path):
    cli("capture", "-o", tmp_path / "capture", "--guard", "--guard-wait", "120", "--", sys.executable, "-c", SCRIPT)
    assert stops(tmp_path / "capture") == [(0, True)]


def test_a_recorder_with_a_path_takes_the_policy_of_the_capture_too(tmp_path):
    script = SCRIPT.replace("Recorder()", f"Recorder({str(tmp_path / 'own')!r})")
    cli("capture", "-o", tmp_path / "capture", "--guard", "--guard-wait", "120", "--", sys.executable, "-c", script)
    assert stops(tmp_path / "own") == [(0, True)]


def test_with_no_guard_everything_is_released():
    with kvforensics.Recorder() as recorder:
        assert recorder.check_output("a", 3) == OutputCheck(3, stopped=False)
        assert recorder.take_evictions() == []


@pytest.mark.parametrize(
    ("path", "arguments"), [("capture", {"guard": True}), ("capture", {"guard_wait": 0}), (None, {"guard": "on"})]
)
def test_a_guard_that_cannot_work_is_refused(tmp_path, path, arguments):
    with pytest.raises(kvforensics.BadInput, match="guard"):
        kvforensics.Recorder(path and tmp_path / path, **arguments)
    assert not list(tmp_path.iterdir())
