"""What it takes for a finding to be contained, and that the evidence survives each path that results take."""

import time

import pytest

import kvforensics
from kvforensics.analysis.core import analyze
from kvforensics.analysis.loading import node_check, results_cache
from kvforensics.analysis.loading.options import LoadOptions
from kvforensics.cli.main import main
from kvforensics.events.model import Event, Kind
from kvforensics.store.reader import Segment
from kvforensics.store.writer import SegmentWriter
from tests.analysis.delivery.rig import (
    B_LEAVES,
    B_READS_A,
    C_READS_THE_TAINT,
    STOP_B,
    GuardedFlight,
    delivery,
    output,
    recorded,
)
from tests.check.test_transfers import transfer
from tests.collector.flight import FINISH_ROTATION, ROTATE, START_ROTATION
from tests.guard.rig import guarded
from tests.privacy import unlisted
from tests.scenes import A_HAS_LEFT, B, arrive, end, on, pool, prefill, read

GAP = {"event": "gap", "why": "a test"}
TOO_LATE = output("b", contained=False)
KEEP = 10**7


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([STOP_B, *B_LEAVES], {"b": None}),
        ([*B_LEAVES, STOP_B], {"b": None}),
        (B_LEAVES, {"b": "no-answer"}),
        ([output("b"), *B_LEAVES], {"b": "no-answer"}),
        ([output("b", reason="unverified", contained=True), *B_LEAVES], {"b": "no-answer"}),
        ([output("a", contained=True), *B_LEAVES], {"b": "no-answer"}),
        ([STOP_B, *B_LEAVES, TOO_LATE], {"b": "too-late"}),
        ([TOO_LATE, *B_LEAVES, STOP_B], {"b": "too-late"}),
        ([STOP_B, *B_LEAVES, GAP], {"b": "unobserved"}),
        ([STOP_B, *C_READS_THE_TAINT, *B_LEAVES], {"b": "spread", "c": "no-answer"}),
        ([STOP_B, *C_READS_THE_TAINT, output("c", contained=True), *B_LEAVES], {"b": None, "c": None}),
    ],
)
def test_containment_needs_positive_evidence(tmp_path, events, expected):
    """The same with only the findings file, and in a redacted copy."""
    folder = recorded(tmp_path / "capture", [*B_READS_A, *events], keep=KEEP)
    capture = kvforensics.open(folder)
    assert (capture.verdict, delivery(capture)) == ("leak", expected)
    assert unlisted(folder) == set()
    contained = capture.findings.contained.tolist()
    assert kvforensics.open(*folder.glob("*.findings")).findings.contained.tolist() == contained
    for minimal in (True, False):
        copy = kvforensics.open(
            kvforensics.export_redacted(capture, tmp_path / f"copy-{minimal}", ["F1"] if minimal else None, minimal)
        )
        assert copy.findings.contained["F1"] == contained[0]


def test_an_answer_without_a_guard_contains_nothing(tmp_path):
    capture = kvforensics.open(recorded(tmp_path, [*B_READS_A, STOP_B, *B_LEAVES], guard=None))
    assert delivery(capture) == {"b": "no-guard"}


def test_a_real_guard_contains_a_wrong_read_on_one_of_two_ranks(tmp_path):
    with guarded(tmp_path / "capture", wait=120, ranks=2) as engine:
        engine.add("a")
        engine.add("b")
        engine.step("a", "b")
        engine.guard.wait()
        engine.step("a", "b", borrows={"b": "a"}, on_rank=1)
        engine.guard.wait()
        engine.end("a")
        engine.end("b")
    capture = kvforensics.open(tmp_path / "capture")
    assert delivery(capture) == {"b": None}
    assert capture.outputs[["request", "outcome", "reason"]].values.tolist() == [["b", "stopped", "wrong-read"]]
    assert capture.outputs.tokens[0][0] == engine.tokens["b"] == 1


@pytest.mark.parametrize(("second", "expected"), [([STOP_B], None), ([], "no-answer"), ([TOO_LATE], "too-late")])
def test_every_rank_with_the_finding_needs_its_answer(tmp_path, second, expected):
    folders = [
        recorded(tmp_path / str(rank), [*B_READS_A, *answers, *B_LEAVES], keep=KEEP, server="s", rank=rank, ranks=2)
        for rank, answers in enumerate([[STOP_B], second])
    ]
    assert delivery(kvforensics.open(*folders)) == {"b": expected}
    assert delivery(kvforensics.open(folders[0])) == {"b": "cut-off"}
    assert delivery(kvforensics.open(*folders[0].glob("*.findings"))) == {"b": "cut-off"}


@pytest.mark.parametrize(
    "events",
    [
        [STOP_B, *B_LEAVES, ROTATE],
        [ROTATE, STOP_B, ROTATE, *B_LEAVES],
        [*B_LEAVES, ROTATE, ROTATE, STOP_B],
        [START_ROTATION, STOP_B, *B_LEAVES, FINISH_ROTATION],
    ],
)
def test_an_answer_follows_its_request_through_rotations_and_outlives_the_segment(tmp_path, events):
    # No checkpoint keeps this request, so the others get new numbers.
    overwritten = [
        pool(),
        arrive("gone", [1]),
        end("gone"),
        *(each for n in range(20) for each in (arrive(f"q{n}", [1]), end(f"q{n}"))),
    ]
    folder = recorded(tmp_path, [*overwritten, *B_READS_A[1:], *events], keep=KEEP)
    first, *later = sorted(folder.glob("*.h5"))
    findings = list(folder.glob("*.findings"))
    for paths in ([folder], [*later, *findings], findings):
        capture = kvforensics.open(*paths)
        assert delivery(capture) == {"b": None}
        assert capture.outputs.request.tolist() == ["b"]
    assert delivery(kvforensics.open(first))["b"] is not None


def test_an_answer_about_a_request_that_a_rotation_dropped_still_overturns(tmp_path):
    flight = GuardedFlight(tmp_path, keep=KEEP).feed([*B_READS_A, STOP_B, *B_LEAVES])
    flight.pipeline.store(Event(Kind.OUTPUT, time=time.time(), info={**TOO_LATE["info"], "name": "b"}))
    flight.close()
    for paths in ([tmp_path], tmp_path.glob("*.findings")):
        assert delivery(kvforensics.open(*paths)) == {"b": "too-late"}


def test_a_window_contains_only_once_the_guard_has_had_its_last_word(tmp_path):
    flight = GuardedFlight(tmp_path / "capture")
    edges = []
    for events in (B_READS_A, [STOP_B], B_LEAVES):
        flight.feed(events)
        edges.append(time.time())
    time.sleep(1.1)
    settled = time.time()
    flight.feed(prefill("later", [7], 40)).close()
    reasons = [delivery(kvforensics.open(flight.folder, until=until))["b"] for until in (*edges, settled)]
    assert reasons == ["no-answer", "cut-off", "cut-off", None]
    assert main(["export", str(flight.folder), "-o", str(tmp_path / "window"), f"--until={settled}"]) == 0
    assert delivery(kvforensics.open(tmp_path / "window")) == {"b": None}


@pytest.mark.parametrize("same_response", [True, False])
def test_an_unverified_read_of_the_same_response_counts_as_delivery(tmp_path, same_response):
    sibling = [pool("other", warm=True), arrive("b2", [*B, 25], "beta"), read("b2", 0, 4, pool="other"), end("b2")]
    flight = GuardedFlight(tmp_path).feed([*B_READS_A, STOP_B, *sibling, *B_LEAVES])
    for name in ("b", "b2"):
        flight.pipeline.store(Event(Kind.LABEL, info={"name": name, "response": "b" if same_response else name}))
    flight.close()
    assert delivery(kvforensics.open(tmp_path)) == {"b": "unobserved" if same_response else None}


def _prefill_and_decode(folder, on_decode):
    send = transfer(Kind.SEND, 2, "b", 8, 13, ref=1)
    send.stop = 5
    paths = [folder / "prefill", folder / "decode"]
    flights = [GuardedFlight(path, keep=KEEP, key=b"k" * 32) for path in paths]
    start = transfer(Kind.TRANSFER_START, 1, "b", 0, 5)
    flights[1].feed([pool("decode"), arrive("b", [*B, 25], "beta"), on("alloc", "b", 0, 5, "decode"), start])
    flights[0].feed([*B_READS_A, send, STOP_B, *B_LEAVES]).close()
    receipt = transfer(Kind.RECEIVE, 1, "b", 0, 5)
    receipt.stop = 5
    flights[1].feed([receipt, *on_decode, end("b")]).close()
    return paths


@pytest.mark.parametrize(
    ("on_decode", "expected"),
    [([], None), ([read("b", 0, 5, pool="decode")], "sent-on"), ([read("b", 0, 5, pool="decode"), STOP_B], None)],
)
def test_tainted_kv_that_was_sent_on_needs_the_other_sides_stop(tmp_path, on_decode, expected):
    prefill_node, decode_node = _prefill_and_decode(tmp_path, on_decode)
    assert delivery(kvforensics.open(prefill_node, decode_node)) == {"b": expected}
    assert delivery(kvforensics.open(prefill_node)) == {"b": "sent-on"}
    assert delivery(kvforensics.open(*prefill_node.glob("*.findings"))) == {"b": "sent-on"}


def test_kv_that_was_only_offered_stays_with_its_stopped_request(tmp_path):
    offer = transfer(Kind.SEND, 2, "b", 8, 13, ref=1)
    offer.info["offered"] = True
    assert delivery(kvforensics.open(recorded(tmp_path, [*B_READS_A, offer, STOP_B, *B_LEAVES]))) == {"b": None}


def test_cached_results_keep_the_answers(tmp_path, monkeypatch):
    folder = recorded(tmp_path / "capture", [*B_READS_A, STOP_B, *B_LEAVES])
    monkeypatch.setattr(results_cache, "LEAST_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(results_cache.SWITCH, raising=False)
    kept = analyze([folder], LoadOptions(cache="keep")).summary
    monkeypatch.delattr(node_check, "run")
    assert analyze([folder], LoadOptions(cache="recall")).summary == kept
    assert kept.findings[0].contained


@pytest.mark.slow
def test_the_compiled_loop_over_blocks_keeps_the_answers(tmp_path, monkeypatch):
    quiet = [
        each for n in range(40) for each in (*prefill(f"q{n}", [n], 40), on("release", f"q{n}", 40, 41), end(f"q{n}"))
    ]
    folder = recorded(tmp_path, [*B_READS_A, *B_LEAVES, *quiet, STOP_B, output("q3", "unchecked", "collector-late")])
    plain = kvforensics.open(folder).to_dict()
    monkeypatch.setattr(node_check, "_BLOCKS_FROM", 0)
    monkeypatch.setattr(node_check, "COMPILED_FROM", 0)
    assert kvforensics.open(folder).to_dict() == plain
    assert plain["findings"][0]["contained"] and plain["guard"]["unchecked"]


def test_the_guards_own_reports_find_their_requests_and_are_redacted(tmp_path):
    def unchecked(name, *tokens):
        return output(name, "unchecked", "collector-gone", tokens)

    flight = GuardedFlight(tmp_path / "capture").feed([*A_HAS_LEFT, unchecked("a", 0, 3), unchecked("a", 3, 5)])
    flight.feed([unchecked("a", 7, 8), unchecked("SECRET-unrecorded", 0, 2), *prefill("SECRET-s", B, 8, "beta")])
    flight.feed([output("SECRET-s", reason="gap")])
    info = {"outcome": "unchecked", "reason": "unguarded", "why": "SECRET-mode"}
    flight.pipeline.store(Event(Kind.OUTPUT, time=time.time(), info=info))
    flight.close()
    capture = kvforensics.open(flight.folder)
    copy = kvforensics.open(kvforensics.export_redacted(capture, tmp_path / "copy", minimal=False))
    assert capture.outputs.request.tolist() == ["SECRET-s", "a", "a", "SECRET-unrecorded"]
    assert capture.to_dict()["guard"]["unguarded"] == ["SECRET-mode"]
    for each in (capture, copy):
        assert each.outputs.tokens.tolist() == [[0, 1], [0, 5], [7, 8], [0, 2]]
        assert each.outputs.number.fillna(0).tolist() == [2, 1, 1, 0]
    assert "SECRET" not in str([event.info for event in copy.analysis.streams[0].events()])


@pytest.mark.parametrize(
    "fields",
    [
        {"info": {**STOP_B["info"], "contained": "false"}},
        {"info": {"outcome": ["stopped"], "reason": "gap"}},
        {"info": {"outcome": "stopped"}},
        {"request": 99},
        {"at": 5, "stop": 2},
    ],
)
def test_an_invalid_answer_is_damage_and_contains_nothing(tmp_path, fields):
    [path] = recorded(tmp_path / "capture", [*B_READS_A, *B_LEAVES]).glob("*.h5")
    writer = SegmentWriter(tmp_path / "forged.h5")
    for event in Segment(path).events():
        if event.kind == Kind.CLOSE:
            writer.append(Event(Kind.OUTPUT, **{"request": 2, "info": STOP_B["info"], **fields}))
        writer.append(event)
    writer.close()
    capture = kvforensics.open(tmp_path / "forged.h5")
    assert len(capture.gaps) == 1
    assert capture.findings.contained.tolist() == [False]
