"""The guard and a collector, with a made-up engine between them."""

import time

from kvforensics.events.model import Kind
from kvforensics.store.reader import Segment
from tests.guard.rig import guarded


def outputs(folder):
    events = [event for path in sorted(folder.glob("segment-*.h5")) for event in Segment(path).events()]
    return [event for event in events if event.kind == Kind.OUTPUT]


def test_tokens_from_a_wrong_read_stay_in_the_engine(tmp_path):
    with guarded(tmp_path / "capture") as engine:
        engine.add("a")
        engine.add("b")
        engine.step("a", "b")
        engine.guard.wait()
        engine.step("a", "b", borrows={"b": "a"})
        engine.step("a", "b")
        engine.guard.wait()
    assert engine.tokens == {"a": 3, "b": 1}
    assert engine.errors == ["b"]
    own = engine.starts["b"]
    assert engine.evicted_slots() >= {0, 1, 2, 3, own + 9, own + 10}
    assert not engine.evicted_slots() & set(range(4, own))
    [stop] = outputs(tmp_path / "capture")
    assert (stop.request, stop.at, stop.info) == (
        2,
        1,
        {"outcome": "stopped", "reason": "wrong-read", "contained": True},
    )


def test_output_waits_for_every_rank(tmp_path):
    with guarded(tmp_path / "capture", ranks=2) as engine:
        engine.add("a")
        engine.add("b")
        engine.step("a", "b", borrows={"b": "a"}, on_rank=1, slow=[1])
        time.sleep(0.5)
        assert not engine.tokens
        engine.step("a")
        engine.guard.wait()
    assert (engine.tokens, engine.errors) == ({"a": 2}, ["b"])


def test_a_retry_under_the_same_id_is_not_stopped_for_the_first_attempt(tmp_path):
    with guarded(tmp_path / "capture", ranks=2) as engine:
        engine.add("a")
        engine.add("b")
        engine.step("b", borrows={"b": "a"}, on_rank=1, slow=[1])
        engine.end("b")
        engine.add("b", client="retry")
        engine.step("b")
        engine.guard.wait()
    assert (engine.tokens, engine.errors) == ({"retry": 1}, ["b"])
