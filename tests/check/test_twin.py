"""The checker agrees with its slow twin on random histories, and stops agreeing when it is broken."""

import functools
import itertools

import numpy as np
import pytest

from kvforensics.check import (
    causes,
    claims,
    copy_route,
    decode,
    divergence,
    findings,
    fingerprints,
    reads,
    taint,
    transfers,
    writes,
)
from kvforensics.check.causes import CAUSES
from kvforensics.check.checker import Checker
from kvforensics.check.pool import ShadowPool
from kvforensics.check.results import KINDS
from kvforensics.check.state import CheckerState
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import ABANDONED, LAST_PIECE, TOKENS_REPEATED, Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from tests.check.histories import POOLS, History, HistoryWithBytes, scramble, spelled_out
from tests.check.mutants import any_small_change, leaving_out, mutants, mutated, name_of
from tests.check.twin import Twin, listed
from tests.scenes import arrive, fingerprint, on, pool, prefill, read, write

SEEDS = 600
TWINS_HAZARDS = {"double-allocation", "double-release", "dangling-pointer", "cross-tenant-hit"}
TWINS_HAZARDS |= {"unseen-write", "short-transfer"}
TRANSFER_KINDS = {"reserve": Kind.TRANSFER_START, "send": Kind.SEND, "receive": Kind.RECEIVE}


def batched(event):
    rows = [(int(name[1:]) + 1, len(table) - 1, first, table[-1], token) for name, token, first, table in event["rows"]]
    pool = POOLS.index(event["pool"]) + 1
    built = Event(Kind.DECODE, pool=pool, stop=len(rows), step=event["step"], numbers=np.array(rows).T.ravel())
    built.ref = TOKENS_REPEATED if event.get("repeated") else 0
    return [built]


def translated(event, parser):
    """The public events have no batched decode step and no transfer, so those are built here."""
    if event["event"] == "decode":
        return batched(event)
    if "transfer" not in event:
        return parser.translate(event)
    info = {"transfer": event["transfer"], "stored": event.get("stored", False)}
    if event["event"] == "abandon":
        return [Event(Kind.TRANSFER_END, ref=ABANDONED, info=info)]
    built = Event(TRANSFER_KINDS[event["event"]], int(event["request"][1:]) + 1, POOLS.index(event["pool"]) + 1)
    built.info = info
    built.runs = np.array(event["slots"])
    built.stop = event.get("reserved", len(listed(event["slots"])))
    built.digests = np.array(event.get("values", ()), np.uint64)
    built.ref = LAST_PIECE if built.kind == Kind.SEND else 0
    return [built]


def check(events):
    checker = Checker()
    parser = PublicEventParser()
    numbers = itertools.count(1)

    def store(event):
        event.seq = next(numbers)
        checker.feed(event)

    source = SourceIngest(Ingest(Settings(), store), {})
    for event in events:
        for each in translated(event, parser):
            source.feed(each)
    return checker


def checked(events):
    results = check(events).results()
    names = {0: None} | {number: request.info["name"] for number, request in results.requests.items()}
    return (
        {
            (kind, cause, POOLS[pool - 1], names[reader], names[writer]): set(listed(finding.positions))
            for (kind, cause, pool, reader, writer), finding in results.findings.items()
        },
        {names[n]: set(listed(each.unverified)) for n, each in results.requests.items() if len(each.unverified)},
        {(kind, POOLS[pool - 1], names[who]) for kind, pool, who, _ in results.hazards if kind in TWINS_HAZARDS},
    )


def judged(events):
    """The events, and what the twin makes of them."""
    twin = Twin(spelled_out(events))
    return events, (twin.findings, twin.unverified, twin.hazards)


@functools.cache
def history(seed):
    return judged(History(seed, mischief=(0.02, 0.1, 0.3, 0.6)[seed % 4]).events)


@functools.cache
def history_with_bytes(seed):
    return judged(HistoryWithBytes(seed, mischief=(0.05, 0.15, 0.3, 0.5)[seed % 4]).events)


@pytest.fixture(params=["general", "compiled"])
def both_ways(request, monkeypatch):
    monkeypatch.setattr("kvforensics.check.checker.COMPILED_FROM", int(request.param == "compiled"))


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(50, SEEDS, 50))])
def test_they_agree(first, both_ways):
    for seed in range(first, first + 50):
        events, expected = history(seed)
        assert checked(events) == expected, f"seed {seed}"


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, 30))
def test_they_agree_on_fingerprints_and_transfers(first, both_ways):
    for seed in range(first, first + 30):
        events, expected = history_with_bytes(seed)
        assert checked(events) == expected, f"seed {seed}"


@functools.cache
def scrambled(seed):
    return judged(scramble(seed))


# Sequences that random histories seldom reach.
R0 = [pool("a"), *prefill("r0", [1], 0, pool="a")]
RARE = [
    [*R0, on("release", "r0", 0, 1, "a"), read("r0", 0, 1, pool="a")],
    # A decode step writes over tainted KV, and a later request hits it.
    [
        *R0,
        arrive("r1", [2, 3]),
        write("r1", 1, 2, at=1, pool="a", step=1),
        read("r1", 0, 2, pool="a", step=1),
        on("alloc", "r0", 1, 2, "a"),
        read("r0", 0, 1, pool="a", step=1),
        {"event": "decode", "pool": "a", "step": 2, "rows": [("r0", 7, 0, [0, 1])]},
        arrive("r2", [1, 7]),
        on("share", "r2", 0, 2, "a"),
        read("r2", 0, 2, pool="a"),
    ],
    # An abandoned transfer writes to a slot that has passed to another request.
    [
        *R0,
        fingerprint(0, [5], pool="a"),
        arrive("r1", [1]),
        on("alloc", "r1", 1, 2, "a"),
        on("reserve", "r1", 1, 2, "a", transfer="t"),
        on("send", "r0", 0, 1, "a", transfer="t", reserved=1),
        {"event": "abandon", "transfer": "t"},
        on("release", "r1", 1, 2, "a"),
        *prefill("r2", [2], 1, pool="a"),
        fingerprint(1, [6], pool="a"),
        fingerprint(1, [5], pool="a"),
        read("r2", 1, 2, pool="a"),
    ],
    # A transfer with no sender on record fills both slots, or leaves the last owner's bytes in the first.
    *(
        [
            *R0,
            fingerprint(0, [5], pool="a"),
            on("release", "r0", 0, 1, "a"),
            arrive("r1", [2, 3]),
            on("alloc", "r1", 0, 2, "a"),
            on("receive", "r1", 0, 2, "a", transfer="t", values=values, stored=False),
            read("r1", 0, 2, pool="a"),
            arrive("r2", [4, 4]),
            read("r2", 0, 2, pool="a"),
        ]
        for values in ([6, 7], [5, 7])
    ),
]


def test_they_agree_on_rare_sequences(both_ways):
    for events, expected in map(judged, RARE):
        assert checked(events) == expected


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, 50))
def test_they_agree_on_copies_of_copies_and_on_recurrent_states(first, both_ways):
    for seed in range(first, first + 50):
        events, expected = scrambled(seed)
        assert checked(events) == expected, f"seed {seed}"


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "seeds"), [(History, 40), (HistoryWithBytes, 20)])
def test_a_runtime_that_behaves_is_never_accused(both_ways, runtime, seeds):
    for seed in range(seeds):
        found, unverified, hazards = checked(runtime(seed, mischief=0).events)
        assert (found, unverified) == ({}, {}), f"seed {seed}"
        assert {kind for kind, *_ in hazards} <= {"cross-tenant-hit"}, f"seed {seed}"


@pytest.mark.parametrize("known", ["nothing", "tokens"])
def test_what_is_unknown_is_counted_without_a_close_look_at_each_step(known, monkeypatch):
    looks = []
    judge = reads._check_last_read
    monkeypatch.setattr(reads, "_check_last_read", lambda *arguments: looks.append(judge(*arguments)))
    events = [pool("a"), arrive("r0", [1, 2]), on("alloc", "r0", 2, 64, "a"), read("r0", 0, 2, pool="a")]
    events[0]["warm"] = True
    first = 2 if known == "tokens" else 3
    for at in range(first, 40):
        table = np.append(np.zeros(at, int), at).tolist()
        events.append({"event": "decode", "pool": "a", "step": at, "rows": [("r0", 7, 0, table)]})
    stale = [arrive("r1", [5]), on("alloc", "r1", 0, 1, "a"), write("r1", 0, 1, pool="a"), read("r0", 0, 2, pool="a")]
    found, unverified, _ = checked([*events, *stale])
    assert unverified == {"r0": {0, 1} if known == "tokens" else set(range(40))}
    assert found == {("foreign-read", "stale-pointer", "a", "r0", "r1"): {0}}
    assert len(looks) <= 3


def test_the_histories_reach_every_cause_and_kind():
    answers = [kind(seed)[1] for kind in (history, history_with_bytes) for seed in range(30)]
    keys = [key for findings, _, _ in answers for key in findings]
    assert {kind for _, _, hazards in answers for kind, *_ in hazards} == TWINS_HAZARDS
    assert {kind for kind, *_ in keys} == set(KINDS)
    assert {cause for _, cause, *_ in keys} == set(CAUSES)


def cases():
    yield from map(judged, RARE)
    for seed in range(SEEDS):
        yield from (scrambled(seed), history_with_bytes(seed), history(seed))


def assert_caught(function, change, share):
    """Of the mutants that do not just raise an exception, at least this share must disagree with the twin."""
    surviving = mutants(function, change)
    caught = 0
    for events, expected in cases():
        for description, code in list(surviving.items()):
            try:
                with mutated(function, code):
                    differs = checked(events) != expected
            except Exception:
                del surviving[description]
                continue
            if differs:
                caught += 1
                del surviving[description]
        if caught >= share * (caught + len(surviving)):
            break
    assert caught >= max(share * (caught + len(surviving)), 1), list(surviving)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        *(reads._check_from, reads._is_unverifiable, divergence._writer_differs, taint._taint),
        *(findings._kinds, causes.WrongReads.__init__, copy_route._is_sound_entry),
        *(writes._begin_write, writes.copy_in, writes.make_unknown),
        *(claims._set_owner, claims.share, claims._release_general, decode.decode, CheckerState.flush_decodes),
        *(fingerprints.fingerprint, fingerprints._identify, fingerprints._apply_change, fingerprints._revisit_reads),
        *(fingerprints._apply_abandoned_transfers, transfers._receive_recorded, transfers._receive_unrecorded),
    ],
    ids=lambda function: function.__qualname__,
)
def test_small_changes_to_the_checker_are_caught(function):
    # The share is low to keep this short. Many changes only cost speed, or show only in a rare history.
    assert_caught(function, any_small_change, share=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "target"),
    [
        (reads._watch, ShadowPool.watch),
        (writes._begin_write, ShadowPool.invalidate),
        (writes._copy_in_for_cache, ShadowPool.invalidate),
        (writes._blank, ShadowPool.invalidate),
        (claims.release, ShadowPool.invalidate),
        (fingerprints._apply_change, ShadowPool.invalidate),
        (reads.table, "checked_to"),
        (writes.tokens, "checked_to"),
        (decode.decode, "taint"),
        (claims._release_general, claims._end_claims),
        (fingerprints._apply_abandoned_transfers, writes.copy_in),
        (transfers.end, writes.make_unknown),
        (transfers.receive, copy_route.blame_the_key),
    ],
    ids=name_of,
)
def test_a_missing_statement_is_caught(function, target):
    assert_caught(function, leaving_out(target), share=1)
