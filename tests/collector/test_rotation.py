"""The flight recorder: what stays within the cap, and what can be told from it."""

import errno
import random
import time
from types import SimpleNamespace

import pandas as pd
import pytest

import kvforensics
from kvforensics.cli.main import main
from kvforensics.collector import pipeline
from kvforensics.collector.storage import retention
from kvforensics.events.model import Event, Kind
from kvforensics.store.reader import Segment
from kvforensics.store.writer import LiveFile
from tests.check.test_twin import history
from tests.collector.flight import ROTATE, Flight, roomy, traffic, with_rotations
from tests.scenes import A_HAS_LEFT, A_IS_LIVE, B_ARRIVES, A, B, arrive, end, fingerprint, on, prefill, read, write
from tests.support import Page, found

LEAK = ("foreign-read", "stale-pointer", "b", "a", [[0, 4]])
KEEP = 1_000_000


def leak(reader="b"):
    return [arrive(reader, B, "beta"), read(reader, 0, 4), end(reader)]


def size(folder):
    return sum(each.stat().st_size for each in folder.iterdir())


def timeless(capture):
    """All that does not depend on clocks or on the numbers of events."""
    times = "time", "arrived", "ended", "since", "until", "observed"

    def stripped(value):
        if isinstance(value, dict):
            return {key: stripped(each) for key, each in value.items() if key not in times}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return stripped([capture.to_dict(), [request.to_dict() for request in capture.analysis.requests]])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_consecutive_segments_read_as_if_there_were_one(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("kvforensics.check.checkpoint._RECENT", 1000)
    events = history(seed)[0]
    chance = random.Random(seed)
    rotated = with_rotations(events, chance, 0.01)
    assert len(Flight(tmp_path / "many").feed(rotated).close()) > 1
    Flight(tmp_path / "one").feed(events).close()
    assert timeless(kvforensics.open(tmp_path / "many")) == timeless(kvforensics.open(tmp_path / "one"))


@pytest.fixture
def window(tmp_path):
    """The whole recording, and its last segment alone."""
    before = [roomy(), *A_HAS_LEFT[1:], fingerprint(0, "wxyz"), ROTATE, *traffic(0, 300), ROTATE]
    files = Flight(tmp_path / "capture").feed([*before, *leak()]).close()
    return kvforensics.open(tmp_path / "capture"), kvforensics.open(files[-1])


@pytest.mark.slow
def test_a_writer_from_before_the_window_is_named_with_the_same_witness(window):
    whole, late = window
    assert found(late) == found(whole) == [LEAK]
    pd.testing.assert_frame_equal(*(each.witness("F1").drop(columns="event") for each in window))
    assert late.gaps.empty
    assert len(late.requests) < 30
    assert "does not cover what was recorded before" in repr(late)
    assert "does not cover" not in repr(whole)


@pytest.mark.slow
def test_every_answer_knows_of_that_writer(window):
    _, late = window
    assert late.tenants.set_index("tenant").status.to_dict()["acme"] == "exposed"
    assert late.exposures[["tenant", "private_tokens"]].values.tolist() == [["acme", 4]]
    assert late.lineage("b")[["start", "stop", "claim", "before"]].values.tolist() == [[0, 4, "none", "a"]]
    assert late.lineage("a")[["start", "stop", "position", "wrote"]].values.tolist() == [[0, 4, 0, True]]
    assert late.slot_history(2)[["what", "request", "position"]].values.tolist() == [
        ["write", "a", 2],
        ["read", "b", 2],
    ]
    assert late.context("b")[["status", "writer"]].values.tolist() == [["wrong", "a"]]
    assert late.health.final_unscrubbed.item() == 4 + 8 * 200


@pytest.mark.slow
@pytest.mark.parametrize("minimal", [True, False])
def test_a_window_can_be_redacted_and_reported(window, tmp_path, minimal):
    copy = kvforensics.open(kvforensics.export_redacted(window[1], tmp_path / "copy", minimal=minimal))
    assert [(each[:2], each[4]) for each in found(copy)] == [(LEAK[:2], LEAK[4])]
    assert len(copy.requests) == (2 if minimal else len(window[1].requests))
    kvforensics.postmortem(window[1], tmp_path / "report.html", redact=minimal)
    assert "does not cover what was recorded before" in Page((tmp_path / "report.html").read_text()).text


def test_others_who_sent_the_exposed_text_are_still_found(tmp_path):
    twin = [arrive("c", A, "cedar"), on("share", "c", 0, 4), read("c", 0, 4), on("release", "c", 0, 4), end("c")]
    events = [roomy(), *A_HAS_LEFT[1:], *traffic(0, 40), ROTATE, *twin, *leak()]
    late = kvforensics.open(Flight(tmp_path).feed(events).close()[-1])
    assert late.exposures[["tenant", "shared_tokens"]].values.tolist() == [["acme", 4], ["cedar", 4]]


def test_bytes_from_before_the_window_are_known_when_they_turn_up_elsewhere(tmp_path):
    before = [roomy(), *A_HAS_LEFT[1:], fingerprint(0, "wxyz"), *traffic(0, 40), ROTATE]
    reused = [*prefill("c", [5, 6, 7, 8], 0), fingerprint(0, "cccc")]
    after = [*prefill("b", B, 8), fingerprint(8, "mnop"), fingerprint(8, "wxyz"), read("b", 8, 12)]
    late = kvforensics.open(Flight(tmp_path).feed([*before, *reused, *after]).close()[-1])
    assert found(late) == [("foreign-read", "unknown", "b", "a", [[0, 4]])]


def test_a_request_in_flight_is_verified_across_a_checkpoint_unless_it_had_read_wrongly(tmp_path):
    more = [{"event": "tokens", "request": "a", "at": 4, "tokens": [9]}, on("alloc", "a", 4, 5), write("a", 4, 5, at=4)]
    events = [*A_IS_LIVE, B_ARRIVES, read("b", 0, 4), ROTATE, *more, read("a", 0, 5), end("a"), end("b")]
    late = kvforensics.open(Flight(tmp_path).feed(events).close()[-1])
    assert late.requests.verdict.tolist() == ["clean", "inconclusive"]
    assert late.health.prompt_tokens.isna().all()


def test_a_finding_that_goes_on_past_a_checkpoint_is_told_once(tmp_path):
    flight = Flight(tmp_path).feed([*A_HAS_LEFT, B_ARRIVES, read("b", 0, 4), ROTATE, read("b", 0, 4), *leak("c")])
    assert flight.alerts == [LEAK[:4], (*LEAK[:2], "c", "a")]


@pytest.mark.slow
def test_a_missing_segment_is_a_gap_unless_it_is_the_oldest(tmp_path):
    files = Flight(tmp_path).feed([roomy(), *traffic(0, 2), ROTATE, *traffic(2, 4), ROTATE, *traffic(4, 6)]).close()
    verdicts = [kvforensics.open(*files[:index], *files[index + 1 :]).verdict for index in range(3)]
    assert verdicts == ["clean", "inconclusive", "inconclusive"]


@pytest.mark.slow
def test_a_gap_that_lasts_is_carried_and_one_that_has_passed_is_not(tmp_path):
    for lasting, verdict in ((True, "inconclusive"), (False, "clean")):
        flight = Flight(tmp_path / verdict).feed([roomy()])
        flight.source.feed(Event(Kind.GAP, info={"why": "a mode", "lasting": lasting}))
        assert kvforensics.open(flight.feed([ROTATE, ROTATE, *traffic(0, 2)]).close()[-1]).verdict == verdict


@pytest.mark.slow
def test_the_cap_holds_and_of_equal_findings_the_first_keep_their_segments(tmp_path):
    flight = Flight(tmp_path, KEEP).feed([roomy(), *A_HAS_LEFT[1:]])
    peak = 0
    for number in range(1500):
        flight.feed(traffic(number, number + 1))
        if number % 50 == 25 and number < 1000:
            flight.feed(leak(f"b{number}"))
        peak = max(peak, size(tmp_path))
    files = flight.close()
    readers = kvforensics.open(*files, trace=False).findings.reader.tolist()
    assert KEEP * 0.7 < peak <= KEEP
    assert 2 <= len(readers) < len(flight.alerts) == 20
    assert readers[:2] == ["b25", "b75"]
    capture = kvforensics.open(tmp_path, trace=False)
    assert capture.findings.reader.tolist() == [each[2] for each in flight.alerts]
    assert set(capture.findings.writer) == {"a"}
    assert {"q25", "q75", "q1499"} <= set(capture.requests.query("reads > 0").request)
    assert all("rotated away" in why for why in capture.gaps.why)
    assert (flight.warnings, kvforensics.verify(tmp_path)["state"]) == ([], "intact")


@pytest.mark.slow
def test_a_new_run_shares_the_cap_and_keeps_the_pins_until_they_are_removed(tmp_path):
    first, second, *_ = Flight(tmp_path, KEEP).feed([roomy(), *A_HAS_LEFT[1:], *leak(), *traffic(0, 100)]).close()
    flight = Flight(tmp_path, KEEP).feed([roomy(), *traffic(100, 700)])
    assert found(kvforensics.open(first, second)) == [LEAK]
    assert kvforensics.verify(tmp_path)["state"] == "unsealed"
    (tmp_path / "PINNED").write_text("")
    files = flight.feed(traffic(700, 1100)).close()
    assert (kvforensics.open(*files).verdict, size(tmp_path) <= KEEP) == ("clean", True)
    assert found(kvforensics.open(tmp_path)) == [LEAK]


def test_segments_say_their_number_in_the_folder_and_the_run_before(tmp_path):
    for key in (b"k" * 32, b"k" * 32, None):
        files = Flight(tmp_path, KEEP, key).feed([*A_HAS_LEFT, ROTATE]).close()
    infos = [Segment(each).info for each in files]
    first = infos[0]["run"]
    second = infos[2]["run"]
    assert [(each["number"], each["segment"]) for each in infos] == [(1, 1), (2, 2), (3, 1), (4, 2), (5, 1), (6, 2)]
    assert [each.get("previous_run") for each in infos] == [None, None, first, None, second, None]
    assert [each.get("same_key_as") for each in infos] == [None, None, first, first, None, None]


def test_a_change_between_two_runs_shows_in_the_second_ones_manifest(tmp_path):
    [first] = Flight(tmp_path, KEEP).feed(A_HAS_LEFT).close()
    first.write_bytes(first.read_bytes() + b"!")
    Flight(tmp_path, KEEP).feed(A_HAS_LEFT).close()
    assert kvforensics.verify(tmp_path)["changed"] == [first.name]


@pytest.mark.slow
def test_what_the_collector_remembers_does_not_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_REQUESTS", 50)
    flight = Flight(tmp_path).feed([roomy(8), *traffic(0, 400, 8)])
    assert len(flight.pipeline.state.results.requests) < 90
    assert len(flight.source._numbers) < 90
    flight.feed([read("q0", 64, 72)]).close()
    capture = kvforensics.open(tmp_path)
    assert (found(capture), capture.requests.status.iloc[-1]) == ([], "unknown")


def test_a_cap_too_small_for_the_stamps_says_what_it_takes_and_accuses_nobody(tmp_path):
    flight = Flight(tmp_path, KEEP).feed([roomy(4000), *A_HAS_LEFT[1:], *traffic(0, 8, 4000), ROTATE, *leak()])
    late = kvforensics.open(flight.close()[-1])
    assert (late.verdict, found(late)) == ("inconclusive", [])
    assert flight.warnings[-1][0] == "keep-too-small"
    assert "MB or more" in flight.warnings[-1][1]


def test_checking_goes_on_while_the_disk_is_full_and_writing_resumes(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(pipeline, "_COMMIT_SECONDS", 0)
    flight = Flight(tmp_path).feed(A_HAS_LEFT)
    with monkeypatch.context() as full:
        full.setattr(LiveFile, "commit", fail)
        flight.feed([*leak("unwritten"), ROTATE])
        assert not flight.pipeline.storage().writing
    flight.pipeline._retry_at = 0
    files = flight.feed(leak()).close()
    assert [each[2] for each in flight.alerts] == ["unwritten", "b"]
    assert {(kind, "No space left" in text) for kind, text in flight.warnings} == {("disk", True)}
    assert [each[2] for each in found(kvforensics.open(tmp_path))] == ["unwritten", "b"]
    assert "could not be written" in kvforensics.open(files[-1]).gaps.why.item()


@pytest.mark.slow
def test_a_large_segment_is_sealed_by_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_MAX_INLINE_SEAL_BYTES", 0)
    flight = Flight(tmp_path).feed([roomy(), *traffic(0, 50), ROTATE])
    unsealed = (tmp_path / "segment-000001.h5").stat().st_size
    while flight.pipeline._retention.seal_next():
        time.sleep(0.01)
    assert (tmp_path / "segment-000001.h5").stat().st_size < unsealed / 2
    assert len(flight.close()) == 2
    assert (kvforensics.open(tmp_path).verdict, kvforensics.verify(tmp_path)["state"]) == ("clean", "intact")


def test_an_open_capture_outlasts_the_rotation_of_its_segments(tmp_path):
    _running = Flight(tmp_path, KEEP).feed([*A_HAS_LEFT, *leak(), ROTATE])
    capture = kvforensics.open(tmp_path)
    for file in tmp_path.glob("*.h5"):
        file.unlink()
    assert capture.lineage("b").before.tolist() == ["a"]


def test_a_segment_that_has_gone_is_named(tmp_path):
    [file] = Flight(tmp_path).feed(A_HAS_LEFT).close()
    capture = kvforensics.open(tmp_path)
    file.unlink()
    with pytest.raises(kvforensics.BadInput, match=r"000001\.h5 is gone"):
        capture.lineage("a")


@pytest.mark.slow
def test_export_copies_a_window_out_of_a_running_recorder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pipeline, "_COMMIT_SECONDS", 0)
    flight = Flight(tmp_path / "running", KEEP)
    marks = []
    for events in ([roomy(), *A_HAS_LEFT[1:], ROTATE], traffic(0, 2), [*leak(), ROTATE], traffic(2, 4)):
        flight.feed(events)
        time.sleep(0.002)
        marks.append(str(time.time()))
        time.sleep(0.002)

    def exported(name, *options):
        assert main(["export", str(flight.folder), "-o", str(tmp_path / name), *options]) == 0
        assert kvforensics.verify(tmp_path / name)["state"] == "intact"
        capture = kvforensics.open(tmp_path / name)
        return capture.verdict, capture.requests.query("reads > 0").request.tolist()

    with flight.running():
        assert kvforensics.open(flight.folder).gaps.why.str.contains("still recording").all()
        assert exported("before", "--since", marks[0], "--until", marks[1]) == ("clean", ["q0", "q1"])
        assert exported("during", "--since", marks[1], "--until", marks[2]) == ("leak", ["q0", "q1", "b"])
        assert exported("after", "--since", marks[2]) == ("clean", ["q2", "q3"])
        assert exported("all", "--since", "5m")[1] == ["a", "q0", "q1", "b", "q2", "q3"]
        assert exported("shared", "--since", marks[1], "--redact") == ("leak", ["request-2"])
    first = "segment-000001.h5"
    assert (tmp_path / "all" / first).read_bytes() == (flight.folder / first).read_bytes()
    for options, message in {"": "add --redact", "--until 2d": "it covers", "--since 1m --until 1h": "swap"}.items():
        assert main(["export", str(flight.folder), "-o", str(tmp_path / "no"), *options.split()]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "no").exists()


def test_the_end_of_a_dead_recorders_capture_stays_a_gap_in_an_export(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_COMMIT_SECONDS", 0)
    flight = Flight(tmp_path / "dead", KEEP).feed(A_HAS_LEFT)
    assert main(["export", str(flight.folder), "-o", str(tmp_path / "copy"), "--since", "1h"]) == 0
    assert kvforensics.open(tmp_path / "copy").verdict == "inconclusive"


def test_a_finding_is_on_disk_by_the_time_it_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_COMMIT_SECONDS", float("inf"))
    flight = Flight(tmp_path)
    seen = []
    flight.on_finding = lambda finding: seen.append(found(kvforensics.open(tmp_path)))
    flight.feed([*A_HAS_LEFT, *leak()]).close()
    assert seen == [[LEAK]]


def test_commits_are_rarer_while_a_request_is_in_flight(tmp_path, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(pipeline, "time", SimpleNamespace(monotonic=lambda: clock[0], time=time.time))
    flight = Flight(tmp_path).feed([roomy()])

    def requests_on_disk(seconds_later):
        clock[0] += seconds_later
        flight.pipeline.upkeep()
        return kvforensics.open(tmp_path).requests.status.tolist()

    flight.feed([arrive("a", A)])
    assert requests_on_disk(0.5) == []
    assert requests_on_disk(0.6) == ["cut short"]
    flight.feed([end("a")])
    assert requests_on_disk(0.2) == ["finished"]
    flight.close()
