"""Reads of a request's own text out of place, reads past its length, and reads of recurrent states."""

import pytest

import kvforensics
from kvforensics.errors import BadInput
from tests.scenes import arrive, copy, end, on, pool, prefill, read, write
from tests.support import found, imported

ACME = list(range(10, 18))
ACME_HAS_LEFT = [pool(), *prefill("a", ACME, 0, "acme"), on("release", "a", 0, 8), end("a")]


def hits(tokens, **labels):
    return [*ACME_HAS_LEFT, arrive("b", tokens, "beta", **labels), on("share", "b", 0, 8)]


def test_a_shared_prefix_in_the_wrong_order_discloses_nothing(tmp_path):
    capture = imported(tmp_path, [*hits(ACME), read("b", 0, 8) | {"slots": [[4, 8], [0, 4]]}])
    assert (capture.verdict, found(capture)) == ("corrupt", [("misplaced-read", "cache-key", "b", "a", [[0, 8]])])
    assert "8 tokens of its own text, computed by a (acme) and out of place" in str(capture)


def test_only_the_part_that_the_reader_sent_too_is_its_own_text(tmp_path):
    capture = imported(tmp_path, [*hits([*ACME[:6], 0, 0]), read("b", 4, 8)])
    assert capture.verdict == "leak"
    assert [(kind, positions) for kind, *_, positions in found(capture)] == [
        ("foreign-read", [[2, 4]]),
        ("misplaced-read", [[0, 2]]),
    ]


@pytest.mark.parametrize("reader", [hits(ACME, context="lora"), hits([0, *ACME[1:]])], ids=["adapter", "first token"])
def test_the_same_tokens_in_another_context_are_not_its_own_text(tmp_path, reader):
    assert found(imported(tmp_path, [*reader, read("b", 4, 8)])) == [("foreign-read", "cache-key", "b", "a", [[0, 4]])]


ONE_AT_A_TIME = [pool(), arrive("a", ACME), *(write("a", at, at + 1, at=at) for at in range(8))]
REPLACED = {"event": "tokens", "request": "a", "at": 0, "tokens": [1] * 8}
# Each: the events, the kind and positions of each finding, and the positions that stay unverified.
PAST_THE_END = {
    "only the tail is read": ([*hits([1, 2, 3]), read("b", 4, 8, at=4)], [("foreign-read", [[4, 8]])], []),
    "only the last known token differs": ([*hits([*ACME[:2], 0]), read("b", 0, 8)], [("foreign-read", [[2, 8]])], []),
    "another adapter": ([*hits(ACME[:3], context="lora"), read("b", 3, 8, at=3)], [("foreign-read", [[3, 8]])], []),
    "the writer decoded them": (
        [*ONE_AT_A_TIME, arrive("b", [1]), read("b", 4, 8, at=4)],
        [("foreign-read", [[4, 8]])],
        [],
    ),
    "its own text again": ([*hits(ACME[:4]), read("b", 0, 4, at=4)], [("misplaced-read", [[4, 8]])], []),
    "the same write shows it": ([*hits([1, 2]), REPLACED, read("b", 0, 8)], [("foreign-read", [[0, 8]])], []),
    "the writer agrees so far": ([*hits(ACME[:3]), read("b", 0, 8)], [], [[3, 8]]),
    "the writer agreed, and has other tokens now": ([*hits(ACME[:3]), REPLACED, read("b", 0, 8)], [], [[3, 8]]),
    "no token of the reader is known": ([*hits([]), read("b", 0, 8)], [], [[0, 8]]),
}


@pytest.mark.parametrize("name", PAST_THE_END)
def test_a_read_past_the_readers_length(tmp_path, name):
    events, findings, unverified = PAST_THE_END[name]
    capture = imported(tmp_path, events)
    assert [(kind, positions) for kind, *_, positions in found(capture)] == findings
    assert capture.requests.unverified.iloc[-1] == unverified


def test_the_stamps_alone_show_it_when_the_writer_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr("kvforensics.events.retention.MAX_REQUESTS", 1)
    events = [*ACME_HAS_LEFT, arrive("c", [5]), end("c"), arrive("b", [1, 2]), read("b", 0, 8)]
    assert found(imported(tmp_path, events)) == [("foreign-read", "stale-pointer", "b", "a", [[0, 8]])]


STATES = pool(slots=4, page=1, recurrent=True)
CLEAR = on("scrub", None, 0, 1)
NEW = [STATES, arrive("a", ACME), on("alloc", "a", 0, 1)]
FIRST_READ = read("a", 0, 1)
AFTER_FOUR = [*NEW, CLEAR, FIRST_READ, write("a", 0, 1, at=3)]
PREEMPTED = [on("release", "a", 0, 1), on("alloc", "a", 0, 1)]
NEXT = [on("release", "a", 0, 1), end("a"), arrive("b", [1, 2]), on("alloc", "b", 0, 1)]
RECURRENT = {
    "a slot that was never used": ([*NEW, FIRST_READ], []),
    "a used slot, cleared": ([*AFTER_FOUR, *NEXT, CLEAR, read("b", 0, 1)], []),
    "a cleared slot copied over it": ([*AFTER_FOUR, *NEXT, copy("b", 3, 0, 1), read("b", 0, 1)], []),
    "with no claims": ([STATES, arrive("a", ACME), write("a", 0, 1), CLEAR, arrive("b", [1]), read("b", 0, 1)], []),
    "preempted, and computed anew": ([*AFTER_FOUR, *PREEMPTED, CLEAR, FIRST_READ], []),
    "preempted after one token": ([*NEW, write("a", 0, 1), *PREEMPTED, CLEAR, FIRST_READ], []),
    "a used slot, not cleared": ([*AFTER_FOUR, *NEXT, read("b", 0, 1)], [("foreign-read", "unfilled-page")]),
    "cleared after one token": ([*NEW, write("a", 0, 1), CLEAR, FIRST_READ], [("blank-read", "unknown")]),
    "never restored": ([*NEW, CLEAR, read("a", 0, 1, at=3)], [("blank-read", "unfilled-page")]),
    "padding wrote it": ([*NEW, CLEAR, write(None, 0, 1), FIRST_READ], [("blank-read", "stray-write")]),
    "a step behind": ([*AFTER_FOUR, read("a", 0, 1, at=4)], [("misplaced-read", "unknown")]),
    "a pool that is not recurrent": ([pool(), *NEW[1:], CLEAR, FIRST_READ], [("blank-read", "unfilled-page")]),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_state(tmp_path, name):
    events, findings = RECURRENT[name]
    capture = imported(tmp_path, events)
    assert [finding[:2] for finding in found(capture)] == findings
    assert (capture.verdict == "clean") == (not findings)


def test_a_state_of_unknown_content_is_not_taken_for_a_cleared_one(tmp_path):
    assert imported(tmp_path, [STATES | {"warm": True}, *NEW[1:], FIRST_READ]).verdict == "inconclusive"


def test_without_steps_a_wrong_state_taints_the_next_and_not_the_last(tmp_path):
    anothers = [arrive("c", [1]), on("alloc", "c", 1, 2), write("c", 1, 2)]
    wrong = [*AFTER_FOUR, read("a", 1, 2, at=3), on("alloc", "a", 2, 3), write("a", 2, 3, at=7)]
    hit = [arrive("b", ACME), on("share", "b", 0, 3), read("b", 0, 1, at=3), read("b", 2, 3, at=7)]
    capture = imported(tmp_path, [wrong[0], *anothers, *wrong[1:], *hit])
    assert found(capture)[1:] == [("tainted-read", "stale-pointer", "b", "a", [[7, 8]])]


def test_a_recurrent_pool_has_no_pages(tmp_path):
    with pytest.raises(BadInput, match=r'line 1: .* "page" of 1'):
        imported(tmp_path, [pool(recurrent=True)])


def test_a_recorder_takes_a_recurrent_pool(tmp_path):
    with kvforensics.Recorder(tmp_path / "capture") as recorder:
        recorder.pool("kv", 4, recurrent=True)
        for event in [*AFTER_FOUR[1:], *NEXT, read("b", 0, 1)]:
            recorder.event(**event)
    capture = kvforensics.open(tmp_path / "capture")
    assert found(capture) == [("foreign-read", "unfilled-page", "b", "a", [[0, 1]])]
    assert "the recurrent state after 4 tokens of a" in str(capture)
