"""Under the guard, writes that no hook sees are found in time, also when the device's results come late."""

import itertools
from collections import Counter

import pytest

from kvforensics.events.model import Kind
from kvforensics.events.runs import expand
from kvforensics.probe.step import fingerprinter, guard_fingerprinter
from tests.probe.fake_engine import PAGE
from tests.probe.late_engine import late_engine

both_kinds_of_claims = pytest.mark.parametrize("claims_on_device", [False, True])
STOPS = "wrong-read", "changed-kv"


@pytest.fixture
def no_sweep(monkeypatch):
    monkeypatch.setattr(fingerprinter, "SWEEP_EVERY_STEPS", 1 << 30)


def times_fingerprinted(engine):
    events = [event for event in engine.events if event.kind == Kind.FINGERPRINT]
    return Counter(slot for event in events for slot in expand(event.runs).tolist())


def abandon_transfer(engine, pages, says_so=True):
    """Its pages are the next to be allocated."""
    request = engine.add()
    engine.pages[request] = pages
    runs = engine.pool.page_runs(pages)
    engine.claim(Kind.ALLOC, request, pages)
    engine.probe.reserve_receive_slots(request, f"to {request}", engine.pool, runs)
    if says_so:
        engine.probe.abandon_transfer(f"to {request}")
    else:
        engine.release(request)
        engine.settle()
    engine.probe.release_receive_slots(engine.pool, runs)
    if says_so:
        engine.release(request)
    engine.free_pages = itertools.count(pages[0])


def test_no_token_from_a_late_write_leaves(tmp_path, no_sweep):
    with late_engine(tmp_path / "capture", claims_on_device=True) as engine:
        victims = []
        for first_page, says_so in ((100, True), (200, False)):
            abandon_transfer(engine, [first_page, first_page + 1], says_so)
            victim, other = engine.add(), engine.add()
            engine.run({victim: 8, other: 8})
            for step in range(6):
                if step == 2:
                    engine.settle()
                if step >= 2:  # the write goes on for several steps, as a large one does
                    engine.kv[first_page * PAGE, step] = -1
                engine.run({victim: 1, other: 1})
            engine.settle()
            victims.append(victim)
            assert (engine.tokens[victim], engine.tokens[other]) == (3, 7)
    assert engine.errors == victims
    assert all(engine.stops[victim] == ("wrong-read", True) for victim in victims)


def test_a_late_write_in_the_last_step_is_found_though_the_next_step_reuses_the_slots(tmp_path, no_sweep):
    with late_engine(tmp_path / "capture") as engine:
        abandon_transfer(engine, [100, 101])
        victim = engine.add()
        engine.run({victim: 6})
        engine.settle()
        engine.kv[100 * PAGE] = -1
        engine.run({victim: 1})
        engine.release(victim)
        engine.free_pages = itertools.count(100)
        heir = engine.add()
        engine.run({heir: 8})
    assert (engine.tokens, engine.errors) == ({victim: 1, heir: 1}, [victim])
    assert engine.stops == {victim: ("wrong-read", True)}


def test_the_watch_has_a_budget_and_an_end(tmp_path, no_sweep, monkeypatch):
    monkeypatch.setattr(guard_fingerprinter, "WATCH_MAX_SLOTS", 10)
    clock = [0.0]
    monkeypatch.setattr(guard_fingerprinter, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with late_engine(tmp_path / "capture") as engine:
        abandon_transfer(engine, list(range(100, 110)))
        request = engine.add()
        engine.run({request: 40})
        for step in range(10):
            clock[0] = guard_fingerprinter.WATCH_SECONDS + 1 if step >= 3 else 0.0
            engine.run({request: 1})
    looks = times_fingerprinted(engine)
    assert [looks[slot] for slot in range(400, 440)] == [2] * 40  # its write, and one look in four steps
    assert not engine.errors


@both_kinds_of_claims
def test_healthy_traffic_delays_no_fence_and_hashes_no_hit_twice(tmp_path, no_sweep, claims_on_device):
    with late_engine(tmp_path / "capture", "strict", claims_on_device) as engine:
        first = engine.add()
        engine.run({first: 16})
        prefix = engine.pages[first][:3]
        running = [first]
        for _ in range(5):
            running.append(engine.add(prefix))
            engine.run({**dict.fromkeys(running, 1), running[-1]: 5})
            engine.probe.record_pages(Kind.SCRUB, engine.pool, 0, [900])
        engine.settle()
        prefix_looks = 1 + 5
        for _ in range(5):  # another lane logs their tables whole
            engine.run(dict.fromkeys(running, 1), lane=1)
            engine.release(running.pop())
            prefix_looks += 1
    assert not engine.errors
    assert engine.tokens[first] == 11
    assert max(engine.delays) == 0
    assert times_fingerprinted(engine)[prefix[0] * PAGE] <= prefix_looks + 1


@pytest.mark.parametrize("how", ["claimed", "claimed on the device", "unclaimed", "copied"])
def test_a_cached_prefix_that_has_changed_gives_no_token(tmp_path, no_sweep, how):
    with late_engine(tmp_path / "capture", claims_on_device=how == "claimed on the device") as engine:
        writer, other = engine.add(), engine.add()
        engine.run({writer: 8, other: 8})
        engine.release(writer)
        engine.run({other: 1})
        engine.run({other: 1})
        hit = [300, 301] if how == "copied" else engine.pages[writer]
        victim = engine.add(hit, claims_hit=how.startswith("claimed"))
        if how == "copied":
            engine.claim(Kind.ALLOC, victim, hit)
            engine.kv[1200:1208] = engine.kv[engine.slots(writer)]
            engine.probe.copy_pages(victim, engine.pool, engine.pages[writer], engine.pool, hit)
        engine.kv[hit[0] * PAGE] = -1
        for _ in range(3):
            engine.run({victim: 1, other: 1})
    assert (engine.tokens, engine.errors) == ({writer: 1, other: 6}, [victim])
    assert engine.stops == {victim: ("wrong-read", True)}


def test_the_sweep_finds_a_change_in_held_slots_within_its_bound_and_does_not_call_it_contained(tmp_path):
    with late_engine(tmp_path / "capture") as engine:
        idle, victim = engine.add(), engine.add()
        engine.run({idle: 3000, victim: 400})
        engine.release(idle)
        for _ in range(fingerprinter.SWEEP_EVERY_STEPS):
            engine.run({victim: 1})
        engine.settle()
        healthy_tokens = engine.tokens[victim]
        engine.kv[engine.slots(victim)[0]] = -1  # just after the sweep has passed it
        bound = 2 * fingerprinter.SWEEP_EVERY_STEPS
        for _ in range(bound):
            engine.run({victim: 1})
            engine.settle()
    assert engine.errors == [victim]
    assert healthy_tokens < engine.tokens[victim] < healthy_tokens + bound
    assert engine.stops == {victim: ("wrong-read", False)}


@both_kinds_of_claims
def test_a_change_that_only_the_release_shows_stops_the_last_output(tmp_path, no_sweep, claims_on_device):
    with late_engine(tmp_path / "capture", claims_on_device=claims_on_device) as engine:
        victim = engine.add()
        engine.run({victim: 8})
        engine.kv[engine.slots(victim)[0]] = -1
        engine.run({victim: 1})
        engine.settle()
        engine.release(victim)
        engine.hold([victim], finished=True)
    assert (engine.tokens, engine.errors) == ({victim: 2}, [victim])
    [(reason, is_contained)] = engine.stops.values()
    assert reason in STOPS
    assert is_contained is False


@pytest.mark.parametrize(("policy", "errors"), [("on", 0), ("strict", 1)])
def test_strict_skips_no_check_for_lack_of_room(tmp_path, no_sweep, monkeypatch, policy, errors):
    with late_engine(tmp_path / "capture", policy) as engine:
        writer = engine.add()
        engine.run({writer: 8})
        engine.settle()
        monkeypatch.setattr(fingerprinter, "_WIRE_BYTES_PER_SLOT", 1 << 40)
        engine.kv[engine.slots(writer)[0]] = -1
        victim = engine.add(engine.pages[writer])
        engine.run({victim: 1})
    assert engine.errors.count(victim) == errors
    assert any(event.kind == Kind.SKIPPED for event in engine.events) == (policy == "on")
