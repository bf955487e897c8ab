import random
import shutil
import signal
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import kvforensics
from kvforensics.cli.main import main
from kvforensics.events.gap_reasons import GapReason, read_gap
from kvforensics.events.model import Event, Kind
from kvforensics.store.reader import Segment
from kvforensics.store.writer import SegmentWriter
from tests.scenes import A_HAS_LEFT, incident
from tests.support import found, imported, started

FORMATS = Path(__file__).parent / "formats"
ENDLESS_WRITER = """
import itertools, pathlib, sys, numpy as np
from kvforensics.events.gap_reasons import GapReason, read_gap
from kvforensics.events.model import Event, Kind
from kvforensics.store.writer import SegmentWriter
writer = SegmentWriter(pathlib.Path(sys.argv[1]))
for number in itertools.count(1):
    writer.append(Event(Kind.TOKENS, at=number, digests=np.full(number % 3000, number, np.uint64), info={"n": number}))
    if number % 7 == 0:
        writer.commit()
        print(number, flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_a_kill_at_any_moment_leaves_all_that_was_committed(tmp_path, seed):
    with started(sys.executable, "-c", ENDLESS_WRITER, tmp_path / "segment.h5") as writer:
        first = writer.stdout.readline()
        time.sleep(random.Random(seed).random() / 4)
        writer.send_signal(signal.SIGKILL)
        committed = int((first + writer.stdout.read()).split()[-1])
    segment = Segment(tmp_path / "segment.h5")
    assert not segment.closed
    assert segment.length in (committed, committed + 7)
    for number, event in enumerate(segment.events(), 1):
        assert (event.at, event.info, event.digests.tolist()) == (number, {"n": number}, [number] * (number % 3000))


def test_what_repeats_is_left_out_of_the_file_and_comes_back(tmp_path):
    def fingerprint(start, digests):
        return Event(
            Kind.FINGERPRINT, pool=1, runs=np.array([[start, start + 2]]), digests=np.array(digests, np.uint64)
        )

    def step(*slots):
        return Event(Kind.DECODE, pool=1, stop=2, numbers=np.array([1, 2, 7, 7, 0, 0, *slots, 55, 66]))

    grow = Event(Kind.GROW, pool=1, numbers=np.array([1, 2]), runs=np.array([[9, 10], [4, 5]]))
    events = [
        fingerprint(0, [5, 6]),
        fingerprint(0, [5, 6]),
        fingerprint(1, [6, 7]),
        fingerprint(0, [5, 8]),
        fingerprint(1, [8, 7]),
    ]
    events += [step(9, 4), grow, step(9, 4), step(9, 5)]
    writer = SegmentWriter(tmp_path / "segment.h5")
    for event in events:
        writer.append(event)
    writer.close()
    assert [
        (each.at, each.runs.tolist(), each.numbers.tolist(), each.digests.tolist())
        for each in Segment(writer.path).events()
    ] == [(each.at, each.runs.tolist(), each.numbers.tolist(), each.digests.tolist()) for each in events]
    with h5py.File(writer.path) as file:
        assert (len(file["digests"]), len(file["numbers"])) == (6, 30)


def test_a_window_of_an_earlier_format_is_exported_whole(tmp_path):
    original = kvforensics.open(FORMATS / "version-2.h5")
    until = str(original.requests.ended.max().timestamp() - 1e-4)
    assert main(["export", str(FORMATS / "version-2.h5"), "-o", str(tmp_path / "copy"), "--until", until]) == 0
    assert kvforensics.open(tmp_path / "copy").findings.slots.equals(original.findings.slots)


def test_a_capture_is_private_and_never_overwritten(tmp_path):
    imported(tmp_path, incident())
    with pytest.raises(kvforensics.BadInput, match="already holds a capture"):
        imported(tmp_path, A_HAS_LEFT)
    [segment] = (tmp_path / "capture").glob("*.h5")
    assert kvforensics.open(segment).verdict == "leak"
    assert (segment.stat().st_mode & 0o777, segment.parent.stat().st_mode & 0o777) == (0o600, 0o700)


@pytest.mark.slow
def test_a_cut_file_that_was_never_sealed_is_refused(tmp_path):
    with started(sys.executable, "-c", ENDLESS_WRITER, tmp_path / "segment.h5") as writer:
        while int(writer.stdout.readline()) < 700:
            pass
    data = (tmp_path / "segment.h5").read_bytes()
    for share in (0.001, 0.1, 0.5):
        (tmp_path / "cut.h5").write_bytes(data[: int(len(data) * share)])
        with pytest.raises(kvforensics.BadInput, match="damaged"):
            list(Segment(tmp_path / "cut.h5").events())


def test_format_1_with_transfers_opens_whole():
    capture = kvforensics.open(FORMATS / "version-1-prefill.h5", FORMATS / "version-1-decode.h5")
    assert found(capture)[0] == ("foreign-read", "unfilled-page", "beta-1", "acme-1", [[1, 253]])
    assert capture.requests.status.tolist() == ["finished", "finished", "finished", "rejected"]
    assert capture.gaps.empty


def test_format_3_with_transfers_and_overlaid_pools_opens_whole():
    capture = kvforensics.open(FORMATS / "version-3-prefill.h5", FORMATS / "version-3-decode.h5")
    assert capture.verdict == "clean"
    assert capture.requests.request.tolist() == [f"cmpl-{name}" for name in ("a-1", "b-1", "a-2") for _ in range(2)]
    assert any(each.kind == Kind.OVERLAY and each.ref for each in capture.analysis.streams[0].stored.events())


def test_format_3_with_labels_for_another_captures_rank_opens_whole():
    capture = kvforensics.open(FORMATS / "version-3-scheduler.h5", FORMATS / "version-3-rank.h5")
    assert capture.gaps.why.item().startswith("only 1 of a server's 2 ranks")
    assert (set(capture.requests.tenant), capture.requests.request.nunique()) == (set("abcde"), 6)


def test_format_4_opens_whole_as_a_run_and_from_its_checkpoint():
    first, second = sorted(FORMATS.glob("version-4-segment-*.h5"))
    later = [("foreign-read", "late-write", "b", "a", [[0, 4]]), ("tainted-read", "stale-pointer", "d", "c", [[0, 4]])]
    run = kvforensics.open(first, second)
    window = kvforensics.open(second)
    assert found(run) == [("foreign-read", "stale-pointer", "c", "w", [[0, 4]]), *later]
    assert found(window) == later
    assert (len(run.gaps), len(window.gaps), window.devices.name.tolist()) == (0, 0, ["made up"])
    assert window.block_table("b", step=1).slot.tolist() == [0, 1, 2, 3, 30]
    kinds = {event.kind for path in (first, second) for event in Segment(path).events()}
    assert kinds >= {kind for kind in Kind if Kind.REJECT < kind <= Kind.BOUNDARY}


@pytest.mark.slow
def test_format_5_opens_whole_and_with_a_findings_file_for_its_first_segment():
    first, second = sorted(FORMATS.glob("version-5-segment-*.h5"))
    findings = FORMATS / "version-5.findings"
    for paths in ((first, second), (first, second, findings), (second, findings)):
        capture = kvforensics.open(*paths)
        assert found(capture) == [("foreign-read", "stale-pointer", "b", "a", [[0, 4]])]
        assert capture.witness("F1").role.tolist() == ["allocated", "wrote", "released", "read"]
        assert capture.tenants.query("status == 'exposed'").tenant.tolist() == ["acme", "cedar"]
    kinds = {event.kind for path in (second, findings) for event in Segment(path).events()}
    assert kinds >= {kind for kind in Kind if Kind.BOUNDARY < kind < Kind.REGAINED}


def test_format_6_opens_whole_with_the_code_of_its_gap():
    capture = kvforensics.open(FORMATS / "version-6.h5")
    assert found(capture) == [("foreign-read", "unfilled-page", "b", "a", [[1, 39]])]
    assert capture.gaps.why.item() == "the file ends in the middle of line 28"
    assert read_gap(Segment(FORMATS / "version-6.h5").last_event().info).reason is GapReason.IMPORT_CUT_OFF


def test_format_7_opens_whole_with_its_regained_kv():
    capture = kvforensics.open(FORMATS / "version-7.h5")
    assert found(capture) == [("foreign-read", "stale-pointer", "b", "a", [[0, 4]])]
    assert capture.requests.set_index("request").verdict["same-prompt"] == "clean"
    assert Kind.REGAINED in {event.kind for event in Segment(FORMATS / "version-7.h5").events()}


def test_format_8_opens_whole_with_its_loads_from_a_store():
    capture = kvforensics.open(FORMATS / "version-8.h5")
    assert found(capture) == [("foreign-read", "cache-key", "beta-1", "acme-1", [[0, 8]])]
    assert capture.requests.set_index("request").verdict["acme-2"] == "clean"
    assert Kind.SAVED in {event.kind for event in Segment(FORMATS / "version-8.h5").events()}


def test_format_9_opens_whole_with_what_the_guard_did():
    capture = kvforensics.open(FORMATS / "version-9.h5")
    assert found(capture) == [("foreign-read", "stale-pointer", "b", "a", [[0, 4]])]
    assert capture.outputs[["request", "outcome", "reason", "tokens"]].values.tolist() == [
        ["b", "stopped", "wrong-read", [0, 1]],
        ["a", "unchecked", "collector-late", [0, 3]],
    ]
    for path in ("version-9.h5", "version-9.findings"):
        assert kvforensics.open(FORMATS / path).findings.contained.tolist() == [True]


def test_format_2_opens_whole():
    capture = kvforensics.open(FORMATS / "version-2.h5")
    assert found(capture) == [("foreign-read", "bad-transfer", "b-fault", "a-fault", [[0, 69]])]
    assert capture.witness("F1").role.tolist() == ["computed", "relayed", "allocated", "copied", "shared", "read"]
    assert capture.requests.verdict.tolist() == ["clean"] * 4 + ["leak"]
    assert capture.coverage.index.tolist() == ["kv", "kv-host"]


def test_format_1_opens_whole(tmp_path):
    capture = kvforensics.open(shutil.copy(FORMATS / "version-1.h5", tmp_path))
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, 16]])]
    assert capture.requests[["request", "verdict", "length"]].values.tolist() == [
        ["writer", "clean", 22],
        ["bystander", "clean", 40],
        ["reader", "leak", 26],
    ]
    assert capture.kv(capture.block_table("reader").slot[:16]).shape == (16, 4, 2, 2, 16)
    assert {Kind.DECODE, Kind.FINGERPRINT, Kind.TENSOR} <= {
        each.kind for each in capture.analysis.streams[0].stored.events()
    }


def test_half_a_surrogate_pair_in_a_clients_id_does_not_break_the_tables(tmp_path):
    imported(tmp_path, incident())
    writer = SegmentWriter(tmp_path / "odd.h5")
    for event in Segment(tmp_path / "capture/segment-000001.h5").events():
        if event.kind == Kind.REQUEST:
            event.info["client_id"] = f"{event.info['name']}\ud800\N{ZEBRA FACE}"
        writer.append(event)
    writer.close()
    assert kvforensics.open(tmp_path / "odd.h5").findings.reader.tolist() == ["b?\N{ZEBRA FACE}"]
