"""Every kind, cause, hazard and verdict, through `import` and `open`."""

import pytest

from tests.scenes import (
    A_HAS_LEFT,
    A_IS_LIVE,
    B_ARRIVES,
    A,
    B,
    arrive,
    copy,
    end,
    fingerprint,
    incident,
    on,
    pool,
    prefill,
    read,
    write,
)
from tests.support import found, imported

ALL = [[0, 4]]
GAP = {"event": "gap", "why": "a test says so"}
B_HAS_IT = [*A_HAS_LEFT, *prefill("b", B, 0, "beta")]
B_READS = read("b", 0, 4)

# Each: the events, the one finding, and the roles in its witness.
FINDINGS = {
    "stale pointer": (
        [*A_HAS_LEFT, B_ARRIVES, B_READS],
        ("foreign-read", "stale-pointer", "b", "a", ALL),
        "allocated wrote released read",
    ),
    "unfilled page": (
        [*A_HAS_LEFT, B_ARRIVES, on("alloc", "b", 0, 4), write("b", 0, 1), B_READS],
        ("foreign-read", "unfilled-page", "b", "a", [[1, 4]]),
        "wrote released allocated read",
    ),
    "late write": (
        [*B_HAS_IT, write("a", 2, 4, at=2), B_READS],
        ("foreign-read", "late-write", "b", "a", [[2, 4]]),
        "released allocated wrote read",
    ),
    "late copy": (
        [*B_HAS_IT, on("alloc", "a", 8, 12), write("a", 8, 12), copy("a", 8, 0, 4), B_READS],
        ("foreign-read", "late-write", "b", "a", ALL),
        "released allocated computed copied read",
    ),
    "stray write": (
        [*B_HAS_IT, arrive("c", [5]), write("c", 1, 2), B_READS],
        ("foreign-read", "stray-write", "b", "c", [[1, 2]]),
        "allocated wrote read",
    ),
    "padding": (
        [*B_HAS_IT, write(None, 3, 4), B_READS],
        ("blank-read", "stray-write", "b", None, [[3, 4]]),
        "allocated padded read",
    ),
    "shared write": (
        [*A_IS_LIVE, arrive("b", [11, 12, 7, 8]), on("share", "b", 0, 4), write("b", 2, 4, at=2), read("a", 0, 4)],
        ("foreign-read", "shared-write", "a", "b", [[2, 4]]),
        "allocated wrote read",
    ),
    "bad transfer": (
        [*A_IS_LIVE, B_ARRIVES, on("alloc", "b", 8, 12), copy("b", 0, 8, 12), read("b", 8, 12)],
        ("foreign-read", "bad-transfer", "b", "a", ALL),
        "computed allocated copied read",
    ),
    "a transfer that is off by one": (
        [*A_IS_LIVE, on("alloc", "a", 8, 12), copy("a", 1, 8, 11), read("a", 8, 11)],
        ("misplaced-read", "bad-transfer", "a", "a", [[0, 3]]),
        "computed allocated copied read",
    ),
    "double allocation": (
        [*A_IS_LIVE, *prefill("b", B, 0), read("a", 0, 4)],
        ("foreign-read", "double-allocation", "a", "b", ALL),
        "allocated allocated wrote read",
    ),
    "cache key": (
        [*A_HAS_LEFT, arrive("b", [11, 12, 0, 14]), on("share", "b", 0, 4), B_READS],
        ("foreign-read", "cache-key", "b", "a", [[2, 4]]),
        "allocated wrote released shared read",
    ),
    "the same tokens under another adapter": (
        [*A_HAS_LEFT, arrive("b", A, context="lora"), on("share", "b", 0, 4), B_READS],
        ("foreign-read", "cache-key", "b", "a", ALL),
        "allocated wrote released shared read",
    ),
    "zeroed on allocation and never filled": (
        [*A_HAS_LEFT, B_ARRIVES, on("alloc", "b", 0, 4), on("scrub", None, 0, 4), B_READS],
        ("blank-read", "unfilled-page", "b", None, ALL),
        "allocated scrubbed read",
    ),
    "a rejected draft": (
        [*A_IS_LIVE, {"event": "tokens", "request": "a", "at": 3, "tokens": [9]}, read("a", 0, 4)],
        ("misplaced-read", "unknown", "a", "a", [[3, 4]]),
        "allocated wrote read",
    ),
    "garbage": (
        [*A_IS_LIVE, fingerprint(0, [5, 6, 7, 8]), fingerprint(0, [5, 6, 99, 8]), read("a", 0, 4)],
        ("corrupt-read", "unknown", "a", None, [[2, 3]]),
        "allocated intact changed read",
    ),
    "bytes decide over stamps": (
        [*A_IS_LIVE, *prefill("b", B, 4), fingerprint(0, range(1, 9)), fingerprint(5, [3]), read("b", 4, 8)],
        ("foreign-read", "unknown", "b", "a", [[1, 2]]),
        "computed allocated intact changed read",
    ),
    "a runtime that records no claims": (
        [pool(), arrive("a", A), write("a", 0, 4), B_ARRIVES, B_READS],
        ("foreign-read", "unknown", "b", "a", ALL),
        "wrote read",
    ),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_finding(tmp_path, name):
    events, finding, roles = FINDINGS[name]
    capture = imported(tmp_path, events)
    assert found(capture) == [finding]
    assert capture.verdict == ("leak" if finding[0] == "foreign-read" else "corrupt")
    assert " ".join(capture.witness("F1").role) == roles
    assert "Look at: " in str(capture)


def test_taint_is_handed_on_and_keeps_its_origin(tmp_path):
    b = [arrive("b", [*B, 25]), on("alloc", "b", 4, 8), B_READS, write("b", 4, 5, at=4)]
    c = [arrive("c", [*B, 25, 26]), on("share", "c", 4, 5), read("c", 4, 5, at=4), on("alloc", "c", 8, 9)]
    d = [write("c", 8, 9, at=5), arrive("d", [*B, 25, 26]), on("share", "d", 8, 9), read("d", 8, 9, at=5)]
    capture = imported(tmp_path, [*A_HAS_LEFT, *b, *c, *d])
    assert found(capture) == [
        ("foreign-read", "stale-pointer", "b", "a", ALL),
        ("tainted-read", "stale-pointer", "c", "b", [[4, 5]]),
        ("tainted-read", "stale-pointer", "d", "c", [[5, 6]]),
    ]
    assert "The taint began when b read the KV of a (acme)." in str(capture).split("F3")[1]


TRANSFER = on("transfer_start", "a", 0, 4, transfer="t")
HAZARDS = {
    "dangling-pointer": [*A_HAS_LEFT, read("a", 0, 4)],
    "unfilled-page": [*A_HAS_LEFT, arrive("b", A), on("alloc", "b", 0, 4), B_READS],
    "double-release": [*A_HAS_LEFT, on("release", "a", 0, 4)],
    "double-allocation": [*A_IS_LIVE, B_ARRIVES, on("alloc", "b", 0, 4)],
    "release-during-transfer": [*A_IS_LIVE, TRANSFER, on("release", "a", 0, 4)],
    "cross-tenant-hit": [*A_HAS_LEFT, arrive("b", A, "beta"), on("share", "b", 0, 4), B_READS],
    "cross-salt-hit": [*A_HAS_LEFT, arrive("b", A, "acme", salt="s"), on("share", "b", 0, 4), B_READS],
    "nan-in-masked-tail": [pool(), on("nan", None, 3, 4), *prefill("a", A[:2], 0)],
    "pool-smaller-than-context": [pool(context_length=65), *prefill("a", A, 0)],
    "discarded-read": [*A_HAS_LEFT, B_ARRIVES, B_READS | {"discarded": True}],
    "unseen-write": [*A_HAS_LEFT, fingerprint(8, [1]), fingerprint(8, [2])],
}


@pytest.mark.parametrize("kind", HAZARDS)
def test_hazard_leaves_the_verdict_alone(tmp_path, kind):
    capture = imported(tmp_path, HAZARDS[kind])
    assert capture.hazards.kind.tolist() == [kind]
    assert capture.verdict == "clean"
    assert capture.hazards.meaning[0] in str(capture)


FIFTH_TOKEN = {"event": "tokens", "request": "a", "at": 4, "tokens": [1]}
LEGAL = {
    "a hit on freed pages": [*A_HAS_LEFT, arrive("b", A, "acme"), on("share", "b", 0, 4), B_READS],
    "a page used again": B_HAS_IT,
    "de-duplication": [*A_IS_LIVE, *prefill("b", A, 4), on("share", "b", 0, 4), on("release", "b", 4, 8), B_READS],
    "compaction": [
        *A_IS_LIVE,
        on("alloc", "a", 8, 12),
        copy("a", 0, 8, 12),
        on("release", "a", 0, 4),
        read("a", 8, 12),
    ],
    "a ring": [*A_IS_LIVE, FIFTH_TOKEN, write("a", 0, 1, at=4), read("a", 1, 4, at=1), read("a", 0, 1, at=4)],
    "a late write, overwritten": [*B_HAS_IT, write("a", 0, 4), write("b", 0, 4), B_READS],
    "a transfer that ended first": [
        *A_IS_LIVE,
        TRANSFER,
        TRANSFER | {"event": "transfer_end"},
        on("release", "a", 0, 4),
    ],
    "padding in a null slot": [*A_IS_LIVE, write(None, 63, 64), read("a", 0, 4)],
}


@pytest.mark.parametrize("name", LEGAL)
def test_legal(tmp_path, name):
    capture = imported(tmp_path, LEGAL[name])
    assert (capture.verdict, len(capture.hazards)) == ("clean", 0)


@pytest.mark.parametrize(
    ("events", "unverified"),
    [
        ([pool(), arrive("b", B), end("b")], []),
        ([*B_HAS_IT, GAP], []),
        ([*A_HAS_LEFT, GAP, B_ARRIVES, B_READS], ALL),
        ([*B_HAS_IT, GAP | {"pool": "kv", "slots": [[1, 3]]}, B_READS], [[1, 3]]),
        ([pool(warm=True), B_ARRIVES, B_READS], ALL),
        ([*A_HAS_LEFT, arrive("b", A[:2]), on("share", "b", 0, 4), B_READS], [[2, 4]]),
        ([*B_HAS_IT, fingerprint(0, [5, 6, 7, 8]), GAP, fingerprint(0, [5, 6, 7, 9]), B_READS], [[3, 4]]),
        ([*B_HAS_IT, fingerprint(0, [5, 6, 7, 8]), B_READS, fingerprint(0, [5, 9, 7, 8])], [[1, 2]]),
    ],
    ids=["no read", "gap", "after a gap", "narrow gap", "warm", "unknown tokens", "restored", "changed some time"],
)
def test_what_was_not_observed_is_neither_clean_nor_a_finding(tmp_path, events, unverified):
    capture = imported(tmp_path, events)
    assert (capture.verdict, found(capture)) == ("inconclusive", [])
    assert capture.requests.unverified.iloc[-1] == unverified


def test_each_request_has_its_own_verdict_around_a_gap(tmp_path):
    events = [*A_HAS_LEFT, *prefill("b", B, 4), GAP, *prefill("c", [1, 2], 8), arrive("d", B), read("d", 8, 10)]
    assert imported(tmp_path, events).requests.verdict.tolist() == ["clean", "inconclusive", "clean", "leak"]


def test_the_json_of_the_contract(tmp_path):
    result = imported(tmp_path, incident()).to_dict()
    [finding] = result["findings"]
    assert (result["schema"], result["verdict"], result["hazards"]) == (1, "leak", [])
    assert (result["coverage"]["requests"], result["coverage"]["gaps"]) == (2, [])
    assert finding == finding | {
        "kind": "foreign-read",
        "cause": "unfilled-page",
        "pool": "decode",
        "reader": {"request": "b", "tenant": "beta"},
        "writer": {"request": "a", "tenant": "acme"},
        "positions": [[1, 39]],
        "steps": 12,
    }


def test_findings_carry_the_clients_id_and_sequences_that_share_one_stay_apart(tmp_path):
    first = arrive("a", A, client_id="same")
    second = arrive("b", B, client_id="same")
    capture = imported(tmp_path, [pool(), first, on("alloc", "a", 0, 4), write("a", 0, 4), second, B_READS])
    assert found(capture) == [("foreign-read", "stale-pointer", "same", "same", ALL)]
    assert capture.findings[["writer_number", "reader_number"]].values.tolist() == [[1, 2]]


def test_a_stale_row_names_who_left_the_pointer_even_if_another_wrote_the_slot(tmp_path):
    a = [pool(), arrive("a", A), on("alloc", "a", 0, 4), write("a", 0, 4), read("a", 0, 4, row=7)]
    c = [on("release", "a", 0, 4), end("a"), *prefill("c", [1, 2, 3, 4], 0), on("release", "c", 0, 4)]
    capture = imported(tmp_path, [*a, *c, B_ARRIVES, B_READS | {"row": 7}])
    assert found(capture) == [("foreign-read", "stale-pointer", "b", "c", ALL)]
    assert "The pointer was left in row 7 of the block table by a." in str(capture)


def test_a_request_too_old_to_be_remembered_is_unverified_and_not_accused(tmp_path, monkeypatch):
    monkeypatch.setattr("kvforensics.events.retention.MAX_REQUESTS", 1)
    capture = imported(tmp_path, [*A_HAS_LEFT, *prefill("b", B, 4), end("b"), read("a", 0, 4)])
    assert (capture.verdict, found(capture), capture.requests.unverified[1]) == ("inconclusive", [], ALL)
