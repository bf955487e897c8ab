"""The guard against a collector whose every turn the test decides."""

import math
import os
import random
import threading

import pytest

from kvforensics.collector.guard.rank import GuardedRank
from kvforensics.probe.guard import output_guard
from kvforensics.probe.guard.output_guard import Output
from kvforensics.probe.transport import client, link, refusal
from tests.guard.rig import alerts_in, eventually, stepped, stored_outputs, unchecked_tokens

both_policies = pytest.mark.parametrize("policy", ["on", "strict"])


def start(engine, *names):
    for name in names:
        engine.add(name)
    engine.step(*names)
    engine.settle()


def containment(folder):
    return [(output.name, output.contained) for output in stored_outputs(folder) if output.contained is not None]


@pytest.mark.parametrize("moment", ["before the read", "before the fence", "before the answer"])
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_rotation_loses_neither_the_order_nor_its_answer(tmp_path, moment, has_ended):
    with stepped(tmp_path) as engine:
        collector = engine.collector
        start(engine, "a", "b")
        if moment == "before the read":
            collector.pipeline.rotate()
        engine.step("a", "b", borrows={"b": "a"}, slow=[0] if moment == "before the fence" else [])
        if has_ended:
            engine.end("b")
        collector.read_events()
        if moment != "before the read":
            collector.pipeline.rotate()
        engine.step("a")
    assert (engine.tokens, engine.errors) == ({"a": 3, "b": 1}, ["b"])
    assert engine.evicted_slots() >= {0, 1, 2, 3}
    assert containment(tmp_path) == [("b", True)]


def test_a_wrong_read_whose_token_left_unchecked_is_delivered(tmp_path, capfd):
    with stepped(tmp_path) as engine:
        start(engine, "a", "b", "c")
        engine.step("a", "b", "c", borrows={"b": "a"})
        engine.time_out()
        engine.step("a", "b", "c", borrows={"c": "a"})
        engine.settle()
        status = engine.collector.status()
    assert (engine.tokens, engine.errors) == ({"a": 3, "b": 2, "c": 2}, ["b", "c"])
    assert unchecked_tokens(tmp_path) == {"a": {1}, "b": {1}, "c": {1}}
    assert containment(tmp_path) == [("b", False), ("c", True)]
    lines = alerts_in(capfd.readouterr().err, "guard")
    said = [(line["kind"], line["request"], line["contained"], line["tokens_sent"]) for line in lines]
    b, c = ({"request": name, "tenant": name} for name in "bc")
    assert said == [("stopped", b, False, 2), ("delivered", b, False, 2), ("stopped", c, True, 2)]
    assert status["findings"] == {"contained": 1, "delivered": 1}
    assert (status["stopped_requests"]["wrong-read"], status["unchecked_tokens"]["collector-late"]) == (2, 3)
    assert (status["guards"], status["delivered_requests"]) == ({"on": 1, "strict": 0}, 1)


def test_all_ranks_give_one_alert(tmp_path, capfd):
    with stepped(tmp_path, ranks=2) as engine:
        start(engine, "a", "b")
        engine.step("b", borrows={"b": "a"}, on_rank=0)
        engine.step("b", borrows={"b": "a"}, on_rank=1)
    log = capfd.readouterr().err
    assert [(line["kind"], line["contained"]) for line in alerts_in(log, "guard")] == [("stopped", True)]
    assert [line["contained"] for line in alerts_in(log, "finding")] == [True]


def test_nothing_is_contained_while_a_rank_has_not_checked_what_left(tmp_path):
    with stepped(tmp_path, ranks=2) as engine:
        start(engine, "a", "b")
        with engine.ranks[1].source.d2h_queue.paused():
            engine.step("b", borrows={"b": "a"}, on_rank=1)
            engine.time_out()
            engine.step("b", borrows={"b": "a"}, on_rank=0)
            eventually(lambda: engine.collector.turn() or engine.errors)
            eventually(lambda: engine.collector.turn() or not engine.guard._link._unconfirmed)
        engine.step("a")
    assert containment(tmp_path) == [("b", False), ("b", False)]


def test_later_news_takes_contained_back_with_no_further_fence(tmp_path, capfd):
    with stepped(tmp_path) as engine:
        start(engine, "a", "b")
        engine.step("b", borrows={"b": "a"})
        engine.settle()
        engine.collector.pipeline.state.read_listener.on_changed_kv(2, 0, 1)
    assert containment(tmp_path) == [("b", True), ("b", False)]
    assert [line["contained"] for line in alerts_in(capfd.readouterr().err, "finding")] == [True, False]


def test_an_answer_that_lies_unread_is_obeyed_before_output_is_given_up(tmp_path):
    """As when the engine's own process was held up."""
    with stepped(tmp_path) as engine:
        start(engine, "a", "b")
        with engine.guard._lock:
            engine.step("a", "b", borrows={"b": "a"})
            engine.collector.turn()
            engine.guard._held[0].deadline = 0.0
            engine.step("a")
    assert engine.tokens == {"a": 3, "b": 1}
    assert not unchecked_tokens(tmp_path)


def test_a_fence_that_comes_late_does_not_let_the_next_step_through(tmp_path):
    """A last output waits for the fence behind the next step, which may take long. The collector is not at fault."""
    with stepped(tmp_path) as engine:
        start(engine, "a", "b")
        engine.guard.hold(Output(engine.fence + 1, [engine.requests["a"]], [1], (), lambda stopped: None))
        engine.guard._passed_at = -math.inf
        engine.time_out()
        assert engine.guard._is_stalled
        engine.settle()
        engine.step("b", borrows={"b": "a"})
    assert (engine.tokens["b"], unchecked_tokens(tmp_path)) == (1, {"a": {1}})


@both_policies
def test_ring_overflow(tmp_path, monkeypatch, policy):
    monkeypatch.setattr(link, "_RING_BYTES", 1 << 14)
    with stepped(tmp_path, policy) as engine:
        start(engine, "a", "b")
        while not engine.ranks[0].source.losses:
            engine.step("a", "b")
        recorded = engine.lengths["b"] - 9
        engine.step("a", "b", borrows={"b": "a"})
        engine.collector.turn()
        eventually(lambda: engine.tokens["b"] == recorded)
        engine.step("a", "b")
        engine.settle()
        start(engine, "c")
    assert engine.tokens["c"] == 1
    if policy == "on":
        lost = set(range(recorded, recorded + 3))
        assert (unchecked_tokens(tmp_path), engine.errors) == ({"a": lost, "b": lost}, [])
    else:
        assert (engine.tokens["b"], sorted(engine.errors)) == (recorded, ["a", "b"])


@both_policies
def test_held_output_has_a_bound(tmp_path, monkeypatch, policy):
    monkeypatch.setattr(output_guard, "MAX_HELD_TOKENS", 30)  # ten outputs of one token
    with stepped(tmp_path, policy) as engine:
        engine.add("a")
        for _ in range(25):
            engine.step("a")
            assert len(engine.guard._held) <= 10
    assert unchecked_tokens(tmp_path) == ({"a": set(range(15))} if policy == "on" else {})
    assert (engine.tokens["a"], engine.errors) == ((25, []) if policy == "on" else (0, ["a"]))


@both_policies
@pytest.mark.parametrize("method", ["suspect", "end_steps", "evictions_for", "take_tainted"])
def test_a_bug_in_the_collectors_guard_passes_nothing_as_checked(tmp_path, monkeypatch, capfd, policy, method):
    with stepped(tmp_path, policy) as engine:
        start(engine, "a", "b")
        with monkeypatch.context() as patch:
            patch.setattr(GuardedRank, method, lambda *_: 1 / 0)
            engine.step("b", borrows={"b": "a"})
            engine.collector.turn()
        engine.step("b")
        engine.settle()
        start(engine, "c")
    assert engine.tokens["c"] == 1
    unchecked = unchecked_tokens(tmp_path)
    assert set(range(1, engine.tokens["b"])) == unchecked.pop("b", set())
    assert not unchecked
    assert policy == "on" or engine.tokens["b"] == 1
    log = capfd.readouterr().err
    assert "fault" in [line["kind"] for line in alerts_in(log, "warning")]
    assert alerts_in(log, "finding")


def test_strict_stops_every_request_once_a_hook_has_failed(tmp_path, monkeypatch):
    with stepped(tmp_path, "strict") as engine:
        start(engine, "a")
        monkeypatch.setenv("KVFORENSICS_CAPTURE", engine.ranks[0].source.settings.dumps())
        monkeypatch.setattr(client, "_emit_in_every_recording", lambda *_: None)  # its thread would never end
        monkeypatch.setattr(output_guard, "lasting_doubts", [])  # as if the rank were another process
        try:
            client.report_gap("", "the hook on schedule failed")
            engine.step("a")
            start(engine, "b")
        finally:
            refusal.lasting_doubts.clear()
    assert (engine.tokens, engine.errors) == ({"a": 1}, ["a", "b"])


@both_policies
def test_callbacks_may_call_the_guard(tmp_path, policy):
    """As an adapter does that sends its error the ordinary way."""
    with stepped(tmp_path, policy) as engine:
        guard = engine.guard
        sent = []

        def hold(fence, request, label):
            guard.hold(Output(fence, [request], [0], (), lambda stopped: sent.append(label)))

        guard._send_error = lambda request: hold(0, request, "error")
        start(engine, "a", "b")
        engine.step("a", "b", borrows={"b": "a"})
        engine.step("a")
        hold(engine.fence, engine.requests["a"], "last")
        engine.time_out()
    assert sent == (["last", "error"] if policy == "on" else ["error", "error", "last"])
    assert guard._held_tokens == 0


def test_an_id_of_any_length(tmp_path):
    name = "\N{COLLISION SYMBOL}" * 100_000
    with stepped(tmp_path) as engine:
        start(engine, "a", name)
        engine.step("a", name, borrows={name: "a"})
    assert (engine.tokens["a"], engine.tokens[name], len(engine.errors)) == (2, 1, 1)


def test_an_id_that_is_in_use_twice(tmp_path):
    with stepped(tmp_path) as engine:
        start(engine, "a", "b")
        engine.guard.add_request("b", engine.fence, "twin")
        engine.step("a", "b", borrows={"b": "a"})
    assert engine.tokens == {"a": 2, "b": 1}
    assert "b" in engine.errors


def test_output_from_before_any_step_is_not_in_a_gap(tmp_path):
    with stepped(tmp_path, "strict") as engine:
        sent = []
        engine.guard.hold(Output(0, [engine.guard.add_request("refused", 0)], [0], (), sent.append))
    assert (sent, engine.errors) == ([set()], [])


def test_a_forked_child_leaves_its_parents_output_alone(tmp_path):
    with stepped(tmp_path) as engine:
        engine.add("a")
        engine.step("a")
        is_locked = threading.Event()
        may_unlock = threading.Event()

        def keep_lock():
            with engine.guard._lock:
                is_locked.set()
                may_unlock.wait()

        threading.Thread(target=keep_lock).start()
        is_locked.wait()
        if not (child := os.fork()):
            engine.guard.wait()
            engine.guard.close()
            os._exit(engine.tokens["a"])
        may_unlock.set()
        assert os.waitpid(child, 0)[1] == 0
    assert engine.tokens == {"a": 1}
    assert not unchecked_tokens(tmp_path)


@both_policies
def test_shutdown_with_output_held(tmp_path, policy):
    with stepped(tmp_path, policy) as engine:
        start(engine, "a")
        engine.guard._wait_seconds = 0.2
        engine.step("a")
        engine.guard.close()
        engine.settle = lambda: None
    assert (engine.tokens["a"], engine.errors) == ((2, []) if policy == "on" else (1, ["a"]))
    [output] = stored_outputs(tmp_path)
    assert output[:4] == ("a", "unchecked" if policy == "on" else "stopped", "collector-late", range(1, 2))


def test_a_rank_without_fences_keeps_nothing(tmp_path):
    with stepped(tmp_path) as engine:
        engine.ranks[0].fences.record = lambda fence: engine.ranks[0].source.flush()
        engine.guard.hold = lambda output: None
        engine.add("a")
        engine.add("b")
        for _ in range(5):
            engine.step("a", "b", borrows={"b": "a"})
        engine.collector.turn()
        [rank] = engine.collector.guards.ranks.values()
        assert rank.changed
        engine.collector.pipeline.rotate()
        assert not rank.writes
        assert not rank.changed


def play_at_random(engine, seed):
    """Returns the index of each victim's first token from a wrong read, and whether the collector ever failed."""
    draw = random.Random(seed)
    is_troubled = seed % 4 > 0
    first_wrong = {}
    running = []
    engine.add("lender")
    for step in range(60):
        while len(running) < 4:
            running.append(f"r{len(engine.requests)}")
            engine.add(running[-1])
        batch = draw.sample(running, draw.randint(1, 4))
        victims = [name for name in batch if draw.random() < 0.06]
        for name in victims:
            first_wrong.setdefault(name, engine.lengths[name] - 8)
        rank = draw.randrange(len(engine.ranks))
        slow = [draw.randrange(len(engine.ranks))] if draw.random() < 0.2 and step < 59 else []
        with pytest.MonkeyPatch.context() as patch:
            if is_troubled and draw.random() < 0.04 and step < 59:
                patch.setattr(type(engine.ranks[rank].source.link.ring), "write", lambda *_: False)
            engine.step(*batch, borrows=dict.fromkeys(victims, "lender"), on_rank=rank, slow=slow)
        if draw.random() < 0.25:
            engine.end(running.pop(draw.randrange(4)))
        if is_troubled and draw.random() < 0.1:
            engine.time_out()
        if draw.random() < 0.5:
            engine.collector.read_events()
        if draw.random() < 0.05:
            engine.collector.pipeline.rotate()
        if draw.random() < 0.4:
            engine.collector.turn()
        if draw.random() < 0.7:
            with engine.guard._lock:
                engine.guard._obey_collector()
                engine.guard._release()
    return first_wrong, is_troubled


@both_policies
@pytest.mark.parametrize("seed", range(8))
def test_no_wrong_token_leaves_unless_it_is_on_record(tmp_path, policy, seed):
    with stepped(tmp_path, policy, ranks=1 + seed % 3) as engine:
        first_wrong, is_troubled = play_at_random(engine, seed)
    unchecked = unchecked_tokens(tmp_path)
    leaked = {name: set(range(first, engine.tokens[name])) for name, first in first_wrong.items()}
    assert leaked
    for name, tokens in leaked.items():
        assert tokens <= unchecked.get(name, set())
        assert not (tokens and (name, True) in containment(tmp_path))
    assert len(set(engine.errors)) == len(engine.errors)
    if policy == "strict" or not is_troubled:
        assert not unchecked
    if policy == "on" or not is_troubled:
        assert set(engine.errors) <= set(first_wrong)
    if not is_troubled:
        assert set(containment(tmp_path)) == {(name, True) for name in first_wrong}
    for name in engine.requests.keys() - set(engine.errors):
        assert engine.tokens[name] == engine.lengths[name] - 8
