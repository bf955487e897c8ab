"""Transfers between engines, each recorded by itself. The real thing is in tests/engines/sglang."""

import gc
import threading

import numpy as np
import pytest

import kvforensics
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import ABANDONED, LAST_PIECE, Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.runs import single
from kvforensics.events.settings import Settings
from kvforensics.store.writer import SegmentWriter
from tests.scenes import A, B, arrive, fingerprint, on, pool, prefill, read
from tests.support import found

A_BYTES = [101, 102, 103, 104]
B_BYTES = [201, 202, 203, 204]


def transfer(kind, request, room, start=0, stop=4, values=(), **fields):
    event = Event(kind, request, 1, runs=single(start, stop), info={"transfer": room}, **fields)
    event.digests = np.array(values, np.uint64)
    return event


def sends(name, number, tokens, values, reserved=4):
    send = transfer(Kind.SEND, number, name, stop=len(tokens), ref=LAST_PIECE)
    send.stop = reserved
    return [*prefill(name, tokens, 0), fingerprint(0, values), send, on("release", name, 0, len(tokens))]


def reserves(name, number, tokens):
    return [arrive(name, tokens), on("alloc", name, 0, 4), transfer(Kind.TRANSFER_START, number, name)]


def receives(name, number, tokens, values):
    receipt = transfer(Kind.RECEIVE, number, name, values=values)
    receipt.stop = 4
    return [*reserves(name, number, tokens), receipt, read(name, 0, 4)]


def record(path, events, key=b"shared", clock=1.7e9, **source_info):
    writer = SegmentWriter(path)
    vocabulary = PublicEventParser()
    ingest = Ingest(Settings(), writer.append, Digests(key))
    ingest.start({})
    source = SourceIngest(ingest, source_info)
    for index, event in enumerate([pool(), *events]):
        for each in vocabulary.translate(event) if isinstance(event, dict) else [event]:
            each.time = clock + index
            source.feed(each)
    source.close()
    writer.close()
    return path


def short_transfer():
    sender = [*sends("a", 1, A, A_BYTES), *sends("b", 2, B[:1], B_BYTES[:1])]
    return sender, [*receives("a", 1, A, A_BYTES), on("release", "a", 0, 4), *receives("b", 2, B, [201, *A_BYTES[1:]])]


def opened(folder, sender, receiver, **senders):
    return kvforensics.open(record(folder / "p.h5", sender, **senders), record(folder / "d.h5", receiver))


UNFILLED = [("foreign-read", "unfilled-page", "b", "a", [[1, 4]])]


@pytest.mark.parametrize("skew", [-86_400, 0, 86_400])
def test_sides_are_joined_by_transfer_whatever_their_clocks_and_order(tmp_path, skew):
    capture = opened(tmp_path, *short_transfer(), clock=1.7e9 + skew)
    assert (found(capture), len(capture.gaps)) == (UNFILLED, 0)
    assert found(kvforensics.open(*capture.paths[::-1])) == UNFILLED
    assert capture.requests.query("request == 'a'").verdict.tolist() == ["clean", "clean"]
    assert capture.witness("F1").time.is_monotonic_increasing
    assert capture.lineage("b").query("pool == 'kv'")[["start", "stop", "wrote"]].values.tolist() == [
        [0, 1, True],
        [1, 4, False],
    ]
    assert capture.slot_history(2, "kv").query("what == 'received'").request.tolist() == ["a"]


@pytest.mark.parametrize("values", [A_BYTES, B_BYTES])
def test_each_of_two_requests_that_wait_for_one_transfer_is_checked_against_it(tmp_path, values):
    def step(kind, number, start, **fields):
        event = transfer(kind, number, "a", start, start + 4, **fields)
        event.stop = 4 * (kind == Kind.RECEIVE)
        return event

    receiver = [arrive("first", A), on("alloc", "first", 0, 4), step(Kind.TRANSFER_START, 1, 0)]
    receiver += [arrive("second", A), on("alloc", "second", 4, 8), step(Kind.TRANSFER_START, 2, 4)]
    receiver += [step(Kind.RECEIVE, 1, 0, values=A_BYTES), read("first", 0, 4)]
    receiver += [step(Kind.RECEIVE, 2, 4, values=values), read("second", 4, 8)]
    capture = opened(tmp_path, [*sends("b", 1, B, B_BYTES), *sends("a", 2, A, A_BYTES)], receiver)
    assert found(capture) == ([] if values == A_BYTES else [("foreign-read", "bad-transfer", "second", "b", [[0, 4]])])
    assert capture.verdict == ("clean" if values == A_BYTES else "leak")


def test_joining_leaves_no_reading_thread_to_the_garbage_collector(tmp_path):
    gc.collect()
    gc.disable()
    try:
        before = threading.active_count()
        opened(tmp_path, *short_transfer())
        assert threading.active_count() == before
    finally:
        gc.enable()


def test_each_side_alone_says_what_it_can(tmp_path):
    sender, receiver = map(kvforensics.open, opened(tmp_path, *short_transfer()).paths)
    assert (sender.verdict, sender.hazards.kind.tolist()) == ("inconclusive", ["short-transfer"])
    assert found(receiver) == UNFILLED
    assert receiver.requests.unverified.tolist() == [[[0, 4]], [[0, 1]]]


def test_sides_with_different_keys_are_never_compared(tmp_path):
    capture = opened(tmp_path, sends("a", 1, A, A_BYTES), receives("a", 1, A, A_BYTES), key=b"other")
    assert (capture.verdict, found(capture)) == ("inconclusive", [])


def test_a_repeat_that_lands_on_its_own_old_bytes_is_not_accused(tmp_path):
    events = [*receives("a", 1, A, A_BYTES), on("release", "a", 0, 4), *receives("again", 2, A, A_BYTES)]
    capture = kvforensics.open(record(tmp_path / "d.h5", events))
    assert (capture.verdict, found(capture)) == ("inconclusive", [])


def test_a_transfer_that_was_reported_but_did_not_land(tmp_path):
    sender = [*sends("a", 1, A, A_BYTES), *sends("b", 2, B, B_BYTES)]
    assert found(opened(tmp_path, sender, short_transfer()[1])) == [
        ("foreign-read", "bad-transfer", "b", "a", [[1, 4]])
    ]


def test_a_piece_missing_from_the_senders_record_is_not_an_unfilled_page(tmp_path):
    sender = [*prefill("a", A, 0), transfer(Kind.SEND, 1, "a", start=2, at=2, ref=LAST_PIECE)]
    capture = opened(tmp_path, sender, receives("a", 1, A, A_BYTES))
    assert (capture.verdict, found(capture)) == ("inconclusive", [])


def test_a_transfer_that_lands_after_it_was_given_up_on(tmp_path):
    gives_up = [*reserves("a", 1, A), on("release", "a", 0, 4), transfer(Kind.TRANSFER_END, 0, "a", ref=ABANDONED)]
    receiver = [*gives_up, *receives("b", 2, B, B_BYTES), fingerprint(2, A_BYTES[2:]), read("b", 0, 4)]
    capture = opened(tmp_path, [*sends("a", 1, A, A_BYTES), *sends("b", 2, B, B_BYTES)], receiver)
    assert found(capture) == [("foreign-read", "late-write", "b", "a", [[2, 4]])]
    assert capture.hazards.kind.tolist() == ["release-during-transfer"]


def test_no_request_is_clean_on_an_engine_with_a_gap_that_lasts(tmp_path):
    lasting = Event(Kind.GAP, info={"why": "the kernel's tables are not read", "lasting": True})
    events = [lasting, *prefill("a", A, 0), arrive("b", B), read("b", 0, 4)]
    capture = kvforensics.open(record(tmp_path / "d.h5", events))
    assert capture.requests.verdict.tolist() == ["inconclusive", "leak"]
    assert capture.findings.cause.tolist() == ["stale-pointer"]


@pytest.mark.parametrize(("sliced", "verdict"), [(True, "clean"), (False, "corrupt")])
def test_one_sender_vouches_for_several_ranks_that_each_take_some_heads(tmp_path, sliced, verdict):
    paths = [record(tmp_path / "p.h5", sends("a", 1, A, A_BYTES))]
    for rank in range(2):
        events = receives("a", 1, A, [each + 1000 * (1 + rank) for each in A_BYTES])
        events[-2].info |= {"receivers": 2, "sliced": sliced}
        paths.append(record(tmp_path / f"d{rank}.h5", events))
    assert kvforensics.open(*paths).requests.sort_index().verdict.tolist().count(verdict) == (3 if sliced else 2)


def tail(sent_from, received_from):
    """a's KV from one position on is sent, and received from another on."""
    send = transfer(Kind.SEND, 1, "a", start=sent_from, ref=LAST_PIECE)
    receipt = transfer(Kind.RECEIVE, 1, "a", start=received_from, values=A_BYTES[received_from:], at=received_from)
    send.info["position"] = sent_from
    receipt.info["position"] = received_from
    receipt.stop = 4
    sender = [*prefill("a", A, 0), fingerprint(0, A_BYTES), send]
    return sender, [*reserves("a", 1, A), receipt, read("a", received_from, 4, at=received_from)]


@pytest.mark.parametrize(("sent", "received", "verdict"), [(0, 2, "clean"), (1, 3, "clean"), (2, 1, "inconclusive")])
def test_a_receiver_may_take_only_the_end_of_what_was_offered(tmp_path, sent, received, verdict):
    assert opened(tmp_path, *tail(sent, received)).verdict == verdict


def test_what_a_store_gives_out_stays_its_writers_and_can_be_given_again(tmp_path):
    def loads(name, number, tokens):
        start = transfer(Kind.TRANSFER_START, number, "a")
        receipt = transfer(Kind.RECEIVE, number, "a", values=A_BYTES)
        receipt.info["stored"] = True
        receipt.stop = 4
        return [
            arrive(name, tokens),
            on("alloc", name, 0, 4),
            start,
            receipt,
            read(name, 0, 4),
            on("release", name, 0, 4),
        ]

    capture = opened(tmp_path, sends("a", 1, A, A_BYTES), [*loads("same", 1, A), *loads("other", 2, B)])
    assert found(capture) == [("foreign-read", "cache-key", "other", "a", [[0, 4]])]
    assert capture.requests.query("request == 'same'").verdict.item() == "clean"


def test_a_store_that_was_sent_the_wrong_pages_has_no_fault_in_its_key(tmp_path):
    save = transfer(Kind.SEND, 2, "key", ref=LAST_PIECE)
    start = transfer(Kind.TRANSFER_START, 1, "key")
    receipt = transfer(Kind.RECEIVE, 1, "key")
    receipt.info["stored"] = True
    receipt.stop = 4
    saver = [*prefill("a", A, 0), *prefill("b", B, 4), save]
    loader = [arrive("again", B), on("alloc", "again", 0, 4), start, receipt, read("again", 0, 4)]
    assert found(opened(tmp_path, saver, loader)) == [("foreign-read", "bad-transfer", "again", "a", [[0, 4]])]


@pytest.mark.parametrize(("tokens", "filled"), [(A, False), (B, False), (B, True)])
def test_memory_taken_over_from_another_pool_is_right_for_nobody_until_it_is_filled(tmp_path, tokens, filled):
    taken_over = Event(Kind.OVERLAY, pool=2, ref=1, runs=single(0, 4), numbers=np.array([0, 4]))
    events = [pool("window"), *prefill("a", A, 0), on("release", "a", 0, 4), arrive("b", tokens), taken_over]
    events.append(on("alloc", "b", 0, 4, "window"))
    if filled:
        events.append(on("write", "b", 0, 4, "window", at=0))
    capture = kvforensics.open(record(tmp_path / "one.h5", [*events, read("b", 0, 4, pool="window")]))
    assert found(capture) == ([] if filled else [("foreign-read", "unfilled-page", "b", "a", [[0, 4]])])


@pytest.mark.parametrize(("replicated", "verdict"), [(True, "clean"), (False, "corrupt")])
def test_bytes_that_another_rank_saved_may_differ(tmp_path, replicated, verdict):
    load = Event(Kind.COPY, 2, 1, ref=1, runs=single(4, 8), numbers=np.array([0, 4]), info={"replicated": replicated})
    events = [*prefill("a", A, 0), fingerprint(0, A_BYTES), arrive("b", A), on("alloc", "b", 4, 8), load]
    capture = kvforensics.open(record(tmp_path / "one.h5", [*events, fingerprint(4, B_BYTES), read("b", 4, 8)]))
    assert capture.verdict == verdict
