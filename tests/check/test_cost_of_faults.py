"""The checker's work grows with the events, and not with the faults times the context or the requests."""

import pytest

from kvforensics.check import reads
from kvforensics.check.results import RequestResult
from kvforensics.check.sequences import Holding
from tests.check.test_twin import check, checked, judged
from tests.scenes import arrive, end, fingerprint, on, pool, prefill, read, write

PROMPT = 40
STEPS = 20
BATCH = 3
SPAN = PROMPT + STEPS


def decoding(fault, batched, pools="a"):
    """Each of r1 to r3 has `fault` in its first four positions in pool a, and then decodes."""
    events = [pool(name, slots=(BATCH + 1) * SPAN) for name in pools]
    text = [9] * 4 if fault == "wrong" else range(4)
    events += [arrive("r0", text), on("alloc", "r0", 0, 4, "a"), write("r0", 0, 4, pool="a", step=1)]
    if fault == "unverified":
        events.append({"event": "gap", "why": "a hook failed"})
    if fault == "tainted":
        events.append(read("r0", 4, 5, pool="a", step=1))
    tables = {}
    for number in range(1, BATCH + 1):
        name = f"r{number}"
        start = number * SPAN
        events.append(arrive(name, range(PROMPT)))
        if fault == "tainted":
            events.append(on("share", name, 0, 4, "a"))
        for each in pools:
            table = list(range(start, start + SPAN))
            if each == "a":
                table[:4] = range(4)
            tables[name, each] = table
            events += [
                on("alloc", name, start, start + SPAN, each),
                write(name, start, start + PROMPT, pool=each, step=2),
                reading(name, each, table[:PROMPT], 2),
            ]
    for at in range(PROMPT, SPAN):
        for each in pools:
            rows = [(name, 7, 0, table[: at + 1]) for (name, held), table in tables.items() if held == each]
            if batched:
                events.append({"event": "decode", "pool": each, "step": at, "rows": rows, "repeated": each != "a"})
                continue
            for name, token, _, table in rows:
                events += [
                    {"event": "tokens", "request": name, "at": at, "tokens": [token]},
                    write(name, table[-1], table[-1] + 1, at, pool=each, step=at),
                    reading(name, each, table, at),
                ]
    return events


def reading(request, pool_name, table, step):
    return read(request, 0, 0, pool=pool_name, step=step) | {"slots": [[slot, slot + 1] for slot in table]}


@pytest.fixture
def looked_at(monkeypatch):
    """The number of positions in each close look at a block table."""
    sizes = []
    check_from = reads._check_from

    def counting(state, sequence, holding, start, known):
        sizes.append(holding.last_read.stop - start)
        return check_from(state, sequence, holding, start, known)

    monkeypatch.setattr(reads, "_check_from", counting)
    return sizes


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("fault", ["wrong", "tainted", "unverified", "dangling"])
def test_a_step_after_a_bad_read_does_not_cost_the_context(fault, batched, looked_at):
    events, expected = judged(decoding(fault, batched))
    assert checked(events) == expected and any(expected)
    assert sum(looked_at) <= BATCH * (2 * PROMPT + 2 * STEPS) + 8


@pytest.mark.parametrize("pools", ["a", "ab"])
def test_a_batch_of_leaking_requests_is_checked_at_once_and_each_read_counts(pools, looked_at):
    checker = check(decoding("wrong", True, pools))
    assert [finding.steps for finding in checker.results().findings.values()] == [STEPS + 1] * BATCH
    assert len(looked_at) <= 2 * BATCH * len(pools)
    for shadow in checker.state.pools.values():
        assert shadow.taint[SPAN:].all()


@pytest.mark.parametrize("last", [3, 12])
def test_a_sweep_after_a_gap_has_only_the_readers_of_wrong_kv_checked_again(last, looked_at):
    table = [0, 1, 2, last]
    events = [pool("a"), *prefill("r0", [1, 2, 3, 4], 0, pool="a"), *prefill("r1", [5], 12, pool="a")]
    events += [fingerprint(0, [10, 11, 12, 13], pool="a"), fingerprint(12, [22], pool="a")]
    events += [{"event": "gap", "why": "a hook failed"}, reading("r0", "a", table, 1)]
    for step, slot in enumerate(table, 2):
        events += [fingerprint(slot, [10 + slot], pool="a"), reading("r0", "a", table, step)]
    events, expected = judged(events)
    assert checked(events) == expected and bool(expected[0]) == (last == 12)
    assert looked_at[-4:] == [0, 0, 0, 4 if last == 12 else 0]


def test_later_kv_is_misplaced_once_the_reader_has_sent_its_text():
    rows = [("r1", 3, 0, [2, 9, 10])]
    events = [pool("a"), *prefill("r0", [1, 2, 3], 0, pool="a"), arrive("r1", [1, 2]), on("alloc", "r1", 8, 12, "a")]
    events += [write("r1", 8, 10, pool="a"), *[reading("r1", "a", [2, 9], 1)] * 2]
    events, expected = judged([*events, {"event": "decode", "pool": "a", "step": 2, "rows": rows}])
    assert checked(events) == expected
    assert {kind for kind, *_ in expected[0]} == {"foreign-read", "misplaced-read"}


@pytest.mark.parametrize("gap", [{}, {"pool": "a"}])
def test_a_gap_does_not_look_at_the_requests_that_ended_before_the_last(gap, monkeypatch):
    requests = 40
    looks = []
    status = RequestResult.status
    counted = property(lambda result: looks.append(result) or status.__get__(result), status.__set__)
    monkeypatch.setattr(RequestResult, "status", counted)
    monkeypatch.setattr(Holding, "forget_claims", lambda holding: looks.append(holding))
    events = [pool("a"), *prefill("waiting", [1], 8, pool="a")]
    for number in range(requests):
        events += [*prefill(f"r{number}", [number], 0, pool="a"), on("release", f"r{number}", 0, 1, "a")]
        events += [end(f"r{number}"), {"event": "gap", "why": "a hook failed", **gap}]
    results = check(events).results()
    assert len(looks) <= 4 * requests
    assert [spot.requests for spot in results.blind_spots] == [{1, number + 2} for number in range(requests)]
