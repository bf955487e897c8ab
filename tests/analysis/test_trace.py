"""What the pictures rest on agrees with the checker's slow twin, after every event of random histories."""

import numpy as np
import pytest

import kvforensics
from kvforensics.analysis.slots import census, occupancy
from kvforensics.analysis.slots.clock import Clock
from kvforensics.analysis.slots.health import pool_health
from tests.check.histories import PAGE, PAGES, POOLS, History, spelled_out
from tests.check.twin import BLANK, Twin, listed
from tests.scenes import A_HAS_LEFT, A, B, arrive, end, incident, on, pool, prefill, read, write
from tests.support import KEPT, imported, kept

START = 1_700_000_000


def watched(seed):
    """A history's events, a second apart, and after each the writer of every slot and whether it is held."""
    history = History(seed, mischief=seed % 3 / 10, length=60)
    events, states = [each for each in spelled_out(history.events) if each["event"] != "gap"], []

    def state(slot):
        return None if slot.context == BLANK else slot.writer, bool(slot.holders)

    def one_by_one(twin):
        for event in events:
            yield event
            states.append({name: list(map(state, slots)) for name, slots in twin._pools.items()})

    twin = Twin([])
    twin.__init__(one_by_one(twin))
    return [each | {"t": START + index} for index, each in enumerate(events)], states


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("compiled_from", [0, 10**9], ids=["compiled", "plain"])
def test_writers_claims_and_counts_are_the_twins(tmp_path, monkeypatch, seed, compiled_from):
    monkeypatch.setattr(census, "_COMPILED_FROM", compiled_from)
    events, states = watched(seed)
    capture = imported(tmp_path, events)
    [stream] = capture.analysis.streams
    clock = Clock.spanning([stream])
    first = round(clock.start - START)
    for number, name in enumerate(POOLS, 1):
        moments = np.arange(len(events) - first) + 0.5
        grid = occupancy.sample(stream.change_log(number), True, range(PAGE * PAGES), moments, clock)
        for slot, column in np.argwhere(grid.states != occupancy.NOT_KNOWN).tolist():
            drawn = stream.name(grid.writers[slot, column]), grid.holders[slot, column] > 0
            assert drawn == states[first + column][name][slot]
        assert (grid.states != occupancy.NOT_KNOWN).mean() > 0.8
        for row in pool_health(capture.analysis)[name].over_time().itertuples():
            state = states[round(row.time.timestamp() - START)][name]
            assert row.held == sum(held for _, held in state)
            assert 0 <= sum(bool(writer) and not held for writer, held in state) - row.unscrubbed <= row.unobserved


@pytest.mark.slow
@pytest.mark.parametrize("name", KEPT)
def test_tracing_changes_no_result_and_may_be_put_off(name):
    traced = kept(name)
    later = kvforensics.open(*traced.paths, trace=False)
    assert later.to_dict() == traced.to_dict()
    assert later.health.equals(traced.health)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 9))
def test_a_context_is_wrong_exactly_where_the_twin_says(tmp_path, seed):
    events = list(spelled_out(History(seed, mischief=0.25, length=70).events))
    capture, wrong = imported(tmp_path, events), {}
    for (_, _, name, reader, _), positions in Twin(events).findings.items():
        wrong.setdefault(reader, set()).update((name, each) for each in positions)
    assert wrong
    for request in capture.requests.request:
        runs = capture.context(request).query("status == 'wrong'")
        marked = {(run.pool, each) for run in runs.itertuples() for each in listed([(run.start, run.stop)])}
        assert marked == wrong.get(request, set())


def test_a_context_tells_a_hit_from_its_own_kv_and_from_what_was_not_observed(tmp_path):
    hit = [arrive("b", A + B, "beta"), on("share", "b", 0, 4), on("alloc", "b", 4, 8), write("b", 4, 8, at=4)]
    lost = {"event": "gap", "why": "lost", "pool": "kv", "slots": [[7, 8]]}
    runs = imported(tmp_path, [*A_HAS_LEFT, *hit, lost, read("b", 0, 8)]).context("b")
    assert runs[["start", "stop", "status", "writer", "own"]].fillna("").to_numpy().tolist() == [
        [0, 4, "right", "a", False],
        [4, 7, "right", "b", True],
        [7, 8, "unverified", "", False],
    ]


def test_health_of_a_known_history(tmp_path):
    hit = [arrive("b", A + B), on("share", "b", 0, 4), on("alloc", "b", 4, 8), write("b", 4, 8, at=4)]
    reuse = [on("release", "b", 0, 8), end("b"), on("scrub", None, 6, 8), *prefill("c", [7, 8], 0)]
    events = [each | {"t": START + index} for index, each in enumerate([*A_HAS_LEFT, *hit, *reuse])]
    assert imported(tmp_path, events).health.loc["kv"].to_dict() == {
        "slots": 64,
        "peak_held": 8,
        "peak_occupancy": 8 / 64,
        "peak_unobserved": 0,
        "prompt_tokens": 14,
        "hit_tokens": 4,
        "hit_ratio": 4 / 14,
        "reused_slots": 2,
        **dict.fromkeys((f"{which}_seconds_to_reuse" for which in ("min", "median", "max")), 4),
        "peak_unscrubbed": 8,
        "final_unscrubbed": 4,
    }


def test_what_was_not_observed_is_missing_rather_than_zero(tmp_path):
    unclaimed = imported(tmp_path / "a", [pool(), arrive("a", A), write("a", 0, 4), read("a", 0, 4)])
    assert unclaimed.health.loc["kv"].drop("slots").isna().all()
    untimed = imported(tmp_path / "b", [{**each, "t": None} for each in incident()]).health.loc["decode"]
    assert untimed.reused_slots == 39
    assert untimed.isna().median_seconds_to_reuse
