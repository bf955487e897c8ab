"""Transfers whose sides hold different heads, the first token, and how a transfer's two sides are counted."""

import pytest

import kvforensics
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import ABANDONED, LAST_PIECE, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.store.writer import SegmentWriter
from tests.check.test_transfers import A_BYTES, B_BYTES, opened, receives, record, reserves, sends, transfer
from tests.scenes import A, B, arrive, fingerprint, on, pool, prefill, read
from tests.support import cli, found


def heads(values, part):
    """The fingerprints of one part of the heads."""
    return [value + 1000 * (1 + part) for value in values]


def receipt(number, name, values, size=4, **info):
    event = transfer(Kind.RECEIVE, number, name, stop=size, values=values)
    event.stop = size
    event.info |= info
    return event


def split(folder, arrived):
    """Prefill has two heads of a and of b. `arrived` has the bytes that each decode rank got for b."""
    sender = []
    for number, (name, tokens, values) in enumerate([("a", A, A_BYTES), ("b", B, B_BYTES)], 1):
        sender += [*prefill(name, tokens, 0), fingerprint(0, values)]
        sender += [transfer(Kind.SEND, number, f"{name} {n}", values=heads(values, n), ref=LAST_PIECE) for n in (0, 1)]
        sender += [on("release", name, 0, 4)]
    paths = [record(folder / "p.h5", sender)]
    for rank, values in enumerate(arrived):
        events = [arrive("b", B), on("alloc", "b", 0, 4), transfer(Kind.TRANSFER_START, 1, f"b {rank}")]
        events += [receipt(1, f"b {rank}", values), read("b", 0, 4)]
        paths.append(record(folder / f"d{rank}.h5", events, server="decode", rank=rank, ranks=2))
    return kvforensics.open(*paths)


def gathered(folder, second_part, senders=2, sent=4):
    """Two prefill ranks have a head each. `second_part` has the bytes that arrived for b from the second."""
    paths = []
    for rank in range(senders):
        size = sent if rank else 4
        events = [*prefill("a", A, 4), fingerprint(4, heads(A_BYTES, rank))]
        events += [*prefill("b", B, 0), fingerprint(0, heads(B_BYTES, rank))]
        events += [transfer(Kind.SEND, 2, f"b {rank}", stop=size, ref=LAST_PIECE)]
        paths.append(record(folder / f"p{rank}.h5", events, server="prefill", rank=rank, ranks=2))
    events = [arrive("b", B), on("alloc", "b", 0, 4), *(transfer(Kind.TRANSFER_START, 1, f"b {n}") for n in (0, 1))]
    events += [receipt(1, "b 0", heads(B_BYTES, 0), part=True), receipt(1, "b 1", second_part, part=True)]
    events += [receipt(1, "b 0 whole", B_BYTES, parts=2), read("b", 0, 4)]
    return kvforensics.open(*paths, record(folder / "d.h5", events))


SECOND_HEAD = [
    (heads(B_BYTES, 1), []),
    (heads([*B_BYTES[:2], *A_BYTES[2:]], 1), [("foreign-read", "bad-transfer", "b", "a", [[2, 4]])]),
    (heads(B_BYTES, 0), [("corrupt-read", "bad-transfer", "b", None, [[0, 4]])]),
]


@pytest.mark.parametrize(("arrived", "findings"), SECOND_HEAD, ids=["right", "another's", "the first head again"])
@pytest.mark.parametrize("direction", ["split", "gathered"])
def test_each_head_is_compared(tmp_path, direction, arrived, findings):
    capture = split(tmp_path, [heads(B_BYTES, 0), arrived]) if direction == "split" else gathered(tmp_path, arrived)
    assert found(capture) == findings
    assert (capture.verdict == "clean") == (not findings)


def test_a_redacted_copy_keeps_the_heads_apart(tmp_path):
    for direction in ("split", "gathered"):
        folder = tmp_path / direction
        folder.mkdir()
        right = heads(B_BYTES, 1)
        capture = split(folder, [heads(B_BYTES, 0), right]) if direction == "split" else gathered(folder, right)
        assert cli("export", "--redact", *capture.paths, "-o", folder / "copy").returncode == 0
        assert kvforensics.open(*sorted((folder / "copy").rglob("*.h5"))).verdict == "clean"


def test_a_slot_that_only_some_of_its_senders_filled_is_unfilled(tmp_path):
    capture = gathered(tmp_path, heads(B_BYTES, 1), sent=1)
    assert found(capture) == [("blank-read", "unfilled-page", "b", None, [[1, 4]])]


def test_with_one_of_its_senders_unrecorded_a_slot_is_unverified(tmp_path):
    capture = gathered(tmp_path, heads(B_BYTES, 1), senders=1)
    assert (capture.verdict, found(capture)) == ("inconclusive", [])
    assert [[0, 4]] in capture.requests.unverified.tolist()


def first_token(number, name, tokens, value, unchanged):
    events = [arrive(name, tokens), on("alloc", name, 0, 1), transfer(Kind.TRANSFER_START, number, name, stop=1)]
    return [
        *events,
        receipt(number, name, [value], 1, unchanged=unchanged),
        read(name, 0, 1),
        on("release", name, 0, 1),
    ]


@pytest.mark.parametrize(
    ("value", "unchanged", "findings"),
    [
        (201, True, []),
        (999, True, [("foreign-read", "unfilled-page", "b", "a", [[0, 1]])]),
        (999, False, [("corrupt-read", "bad-transfer", "b", None, [[0, 1]])]),
    ],
    ids=["the same token by chance", "the row's last token", "some other token"],
)
def test_a_first_token(tmp_path, value, unchanged, findings):
    sender = [*sends("a", 1, A[:1], [101], 1), *sends("b", 2, B[:1], [201], 1)]
    receiver = [*first_token(1, "a", A[:1], 101, False), *first_token(2, "b", B[:1], value, unchanged)]
    assert found(opened(tmp_path, sender, receiver)) == findings


def test_decode_alone_does_not_accuse_a_first_token_that_repeats(tmp_path):
    events = [*first_token(1, "a", A[:1], 101, False), *first_token(2, "b", B[:1], 101, True)]
    capture = kvforensics.open(record(tmp_path / "d.h5", events))
    assert (capture.verdict, found(capture)) == ("inconclusive", [])


def renamed(events):
    """As prefill would know them if its worker made up ids of its own."""
    return [
        each | {"request": f"own-{each['request']}"} if isinstance(each, dict) and "request" in each else each
        for each in events
    ]


def test_sides_with_different_ids_count_once(tmp_path):
    sender = renamed([*sends("a", 1, A, A_BYTES), *sends("b", 2, B, B_BYTES)])
    receiver = [*receives("a", 1, A, A_BYTES), on("release", "a", 0, 4), *receives("b", 2, B, A_BYTES)]
    capture = opened(tmp_path, sender, receiver)
    assert capture.to_dict()["coverage"]["requests"] == capture.requests.response.nunique() == 2
    assert capture.exposures.requests.tolist() == [["a"]]


def test_the_sides_of_an_abandoned_transfer_are_one_response(tmp_path):
    gives_up = [*reserves("a", 1, A), transfer(Kind.TRANSFER_END, 0, "a", ref=ABANDONED), on("release", "a", 0, 4)]
    capture = opened(tmp_path, renamed(sends("a", 1, A, A_BYTES)), gives_up)
    assert sorted(capture.requests.request) == ["a", "own-a"]
    assert capture.requests.response.nunique() == 1


def test_a_writer_is_named_by_its_receiver_even_if_traced_to_a_rank_that_sent_nothing(tmp_path):
    """Both prefill ranks have the same latents, and only the first sends them. The second computes them later."""
    sent = renamed([*sends("a", 1, A, A_BYTES), *sends("b", 2, B, B_BYTES)])
    writer = SegmentWriter(tmp_path / "p.h5")
    ingest = Ingest(Settings(), writer.append, Digests(b"shared"))
    ingest.start({})
    ranks = [SourceIngest(ingest, {"server": "prefill", "rank": rank, "ranks": 2}) for rank in (0, 1)]
    parsers = [PublicEventParser() for _ in ranks]
    for event in [pool(), *sent]:
        for source, parser in zip(ranks, parsers, strict=True):
            own = parser.translate(event) if isinstance(event, dict) else [event] * (source is ranks[0])
            for each in own:
                source.feed(each)
    for source in ranks:
        source.close()
    writer.close()
    receiver = [*receives("a", 1, A, A_BYTES), on("release", "a", 0, 4), *receives("b", 2, B, A_BYTES)]
    capture = kvforensics.open(tmp_path / "p.h5", record(tmp_path / "d.h5", receiver))
    assert found(capture) == [("foreign-read", "bad-transfer", "b", "a", [[0, 4]])]
    assert capture.requests.request[capture.findings.writer_number.item()] == "own-a"
    assert capture.exposures.requests.tolist() == [["a"]]
