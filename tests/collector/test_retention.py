"""The worst evidence is kept: segments by the severity of their findings, and every finding's summary."""

import errno
import os
import random
import shutil
import time
from operator import attrgetter

import pytest

import kvforensics
from kvforensics.analysis.tenants.exposure import exposures
from kvforensics.analysis.views import wording
from kvforensics.check import saved_findings
from kvforensics.cli.main import main
from kvforensics.collector import pipeline
from kvforensics.collector.storage import disk_reserve, findings_files, findings_writer
from kvforensics.events.model import Event, Kind
from kvforensics.store import manifest
from kvforensics.store.reader import Segment
from kvforensics.store.writer import LiveFile
from tests.check.test_twin import history
from tests.collector.flight import ROTATE, Flight, roomy, traffic, with_rotations
from tests.scenes import A_HAS_LEFT, A, B, arrive, end, on, prefill, read
from tests.support import ROOT, Page, found

KEEP = 1_000_000
START = [roomy(), *A_HAS_LEFT[1:]]
LEAK = ("foreign-read", "stale-pointer", "b", "a", [[0, 4]])


def leak(reader="b", tenant="beta"):
    """It reads what acme's request `a` left."""
    return [arrive(reader, B, tenant), read(reader, 0, 4), end(reader)]


def blank_read(reader):
    return [arrive(reader, B, "beta"), read(reader, 32, 36), end(reader)]


def segment_of_traffic(number):
    return traffic(number * 30, number * 30 + 30)


def size(folder):
    return sum(each.stat().st_size for each in folder.iterdir())


def pins(folder):
    return (folder / "PINNED").read_text().split()


def without_segments(folder, target, staying=()):
    """As if they had been rotated away."""
    gone = [each.name for each in folder.glob("*.h5") if each not in staying]
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("MANIFEST*", *gone))
    if (folder / manifest.NAME).exists():
        manifest.write(target)
    return target


def readers_in_segments(folder):
    return {each[2] for file in folder.glob("*.h5") for each in found(kvforensics.open(file, trace=False))}


def statuses(capture):
    return capture.tenants.set_index("tenant").status.to_dict()


def told(capture):
    """All of each finding but the numbers of its events and requests."""

    def stripped(value):
        if isinstance(value, dict):
            left_out = ("id", "event", "reader_number", "writer_number", "response", "segment_gone")
            return {key: stripped(each) for key, each in value.items() if key not in left_out}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return sorted(stripped(capture.to_dict()["findings"]), key=repr)


def exposed(capture):
    fields = ("reader", "tenant", "private_tokens", "shared_tokens", "common_tokens")
    rows = [(*attrgetter(*fields)(row), sorted(row.requests())) for row in exposures(capture.analysis)]
    return sorted(rows, key=repr)


def mark():
    time.sleep(0.002)
    now = time.time()
    time.sleep(0.002)
    return now


@pytest.fixture
def full_disk(monkeypatch):
    """Call it to fill the disk, and with False to free it. What the reserve gives up is free."""
    full = [False]
    commit = LiveFile.commit
    replace = disk_reserve._replace

    def commit_unless_full(*arguments):
        if full[0]:
            raise OSError(errno.ENOSPC, "")
        commit(*arguments)

    def replace_if_room(path, data):
        has_room = not full[0] or (full[0] != "for good" and not (path.parent / disk_reserve.NAME).exists())
        return has_room and replace(path, data)

    monkeypatch.setattr(pipeline, "_COMMIT_SECONDS", 0)
    monkeypatch.setattr(LiveFile, "commit", commit_unless_full)
    monkeypatch.setattr(disk_reserve, "_replace", replace_if_room)
    return lambda how=True: full.__setitem__(0, how)


# What a summary holds


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 5, 6, 7, 9))])
def test_the_findings_of_a_random_history_are_the_same_without_its_segment(tmp_path, seed):
    events = history(seed)[0]
    flight = Flight(tmp_path / "whole", 100 * KEEP).feed(events)
    flight.close()
    whole = kvforensics.open(flight.folder)
    alone = kvforensics.open(without_segments(flight.folder, tmp_path / "kept"))
    assert len(whole.findings) > 0
    assert told(alone) == told(whole)
    # The collector knows a request's latest tokens, and analysis also those that were replaced.
    rewritten = {each["request"] for each in events if each["event"] == "tokens"}
    unsure = {row[0] for row in exposed(whole) if rewritten & set(row[-1])}
    assert [row for row in exposed(alone) if row[0] not in unsure] == [
        row for row in exposed(whole) if row[0] not in unsure
    ]
    assert {row[:2] for row in exposed(whole) if row[2] or row[3]} <= {row[:2] for row in exposed(alone)}
    assert flight.warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3))])
def test_each_finding_is_given_once_whichever_segments_are_left(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("kvforensics.check.checkpoint._RECENT", 1000)
    monkeypatch.setattr(findings_writer, "_MAX_FILE_ENTRIES", 7)
    chance = random.Random(seed)
    rotated = with_rotations(history(seed)[0], chance, 0.02)
    flight = Flight(tmp_path / "whole", 100 * KEEP).feed(rotated)
    files = flight.close()

    def brief(folder):
        fields = ("kind", "cause", "reader", "writer", "positions", "slots")
        findings = kvforensics.open(folder, trace=False).to_dict()["findings"]
        return sorted(([*map(each.get, fields), each["first_read"]["time"]] for each in findings), key=repr)

    whole = brief(flight.folder)
    for trial in range(2):
        staying = [each for each in files if chance.random() < trial / 2]
        assert brief(without_segments(flight.folder, tmp_path / str(trial), staying)) == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["demo-leak", "incident-0.5.19/decode", "late-write/decode", "vllm-cache-keys"])
def test_a_real_engines_findings_are_the_same_without_their_segment(tmp_path, name):
    """Their decode steps allocate for many requests at once, and their bytes are a witness too."""
    flight = Flight(tmp_path / "whole", 100 * KEEP)
    for event in Segment(ROOT / "captures" / name / "segment-000001.h5").events():
        if event.kind != Kind.CAPTURE:
            flight.pipeline.store(event)
            flight.pipeline._report_findings()
    flight.pipeline.close()
    whole = kvforensics.open(flight.folder)
    alone = kvforensics.open(without_segments(flight.folder, tmp_path / "kept"))
    assert len(whole.findings) > 0
    assert (told(alone), exposed(alone)) == (told(whole), exposed(whole))


@pytest.mark.slow
def test_a_finding_that_goes_on_past_a_checkpoint_is_one_finding(tmp_path):
    reads = [arrive("b", B, "beta"), read("b", 0, 4), ROTATE, read("b", 0, 4), ROTATE, read("b", 0, 4), end("b")]
    files = Flight(tmp_path / "whole", KEEP).feed([*START, *reads]).close()
    whole = kvforensics.open(tmp_path / "whole")
    for index, staying in enumerate([[], files[1:], files[:1]]):
        capture = kvforensics.open(without_segments(tmp_path / "whole", tmp_path / str(index), staying))
        assert told(capture) == told(whole)
        assert capture.requests[["request", "verdict"]].values.tolist()[-1] == ["b", "leak"]
        assert sorted(capture.requests.request) == ["a", "b"]
    for with_a_hole in (without_segments(tmp_path / "whole", tmp_path / "hole", files[::2]),), files[::2]:
        assert found(kvforensics.open(*with_a_hole)) == [LEAK]


@pytest.mark.slow
def test_ranks_are_told_as_one_from_summaries_too(tmp_path):
    for rank in range(2):
        flight = Flight(tmp_path / f"host{rank}", KEEP, source={"server": "s", "rank": rank, "ranks": 2})
        files = flight.feed([*START, *leak(), ROTATE, *traffic(0, 2)]).close()
    # Only the second host has rotated its first segment away.
    late = without_segments(flight.folder, tmp_path / "late", files[1:])
    capture = kvforensics.open(tmp_path / "host0", late)
    assert found(capture) == [LEAK]
    assert (len(capture.to_dict()["findings"][0]["pools"]), capture.findings.steps.item()) == (2, 1)
    assert not capture.gaps.why.str.contains("ranks").any()
    assert sorted(capture.requests.request) == ["a", "b", "q0", "q1"]
    copy = kvforensics.open(kvforensics.export_redacted(capture, tmp_path / "copy", minimal=False))
    assert copy.findings.steps.item() == 1


def test_a_summary_has_the_labels_that_came_after_their_request(tmp_path):
    flight = Flight(tmp_path / "whole", KEEP).feed([roomy(), *prefill("a", A, 0)])
    label = {"name": "a", "response": "r", "client_id": "cmpl-1", "tenant": "acme"}
    flight.pipeline.store(Event(Kind.LABEL, info=label))
    flight.feed([on("release", "a", 0, 4), end("a"), ROTATE, *leak()]).close()
    [finding] = kvforensics.open(without_segments(flight.folder, tmp_path / "kept")).to_dict()["findings"]
    assert finding["writer"] == {"request": "cmpl-1", "tenant": "acme"}


def test_a_summary_may_have_every_role_that_the_checker_gives_a_witness():
    named_by_analysis = {"received", "short", "landed"}
    assert wording.WITNESS_SENTENCES.keys() - named_by_analysis == saved_findings.WITNESS_ROLES


def test_a_summary_is_not_read_while_its_segment_is_there(tmp_path):
    files = Flight(tmp_path, KEEP).feed([*START, *leak(), ROTATE, *traffic(0, 2)]).close()
    assert (tmp_path / "kept-000001.findings").exists()
    assert kvforensics.open(tmp_path).to_dict() == kvforensics.open(*files).to_dict()


@pytest.mark.slow
def test_it_says_whose_text_it_was(tmp_path):
    own_copy = [*prefill("c", A, 8, "cedar"), on("release", "c", 8, 12), end("c")]
    same_start = [*prefill("d", [*A[:2], 7, 8], 16, "delta"), on("release", "d", 16, 20), end("d")]
    # By the time of the leak, `a` and `c` are known only by what they left in the pool.
    events = [*START, *own_copy, *traffic(0, 40), ROTATE, *same_start, *leak()]
    events += [*prefill("e", [5, 6, 7, 8], 0, "quiet"), end("e"), ROTATE, *traffic(40, 42)]
    files = Flight(tmp_path / "whole", KEEP).feed(events).close()
    capture = kvforensics.open(without_segments(tmp_path / "whole", tmp_path / "late", files[-1:]))
    # One of the quiet tenant's prompts starts as `a`'s does, and only a few of its ids were kept.
    *named, forgotten = exposed(kvforensics.open(tmp_path / "whole"))
    assert (exposed(capture), forgotten[1]) == (named, "quiet")
    assert statuses(capture)["quiet"] == "possibly exposed"
    assert [each[1] for each in exposed(capture)] == ["acme", "cedar", "delta"]
    assert [capture.explain(each).outcomes[0] for each in "abcd"] == ["was-read", "read-another", *["was-read"] * 2]


def test_a_prefix_that_the_reader_had_sent_too_accuses_nobody(tmp_path):
    writer = [*prefill("a", [*B, *A], 0, "acme"), on("release", "a", 0, 8), end("a")]
    bystander = [*prefill("c", [*B, 1, 2, 3, 4], 8, "cedar"), on("release", "c", 8, 16), end("c")]
    reader = [arrive("b", [*B, 5, 6, 7, 8], "beta"), read("b", 0, 8), end("b")]
    Flight(tmp_path / "whole", KEEP).feed([roomy(), *writer, *bystander, *reader]).close()
    capture = kvforensics.open(without_segments(tmp_path / "whole", tmp_path / "kept"))
    assert exposed(capture) == [("b", "acme", 4, 0, 0, ["a"])]


@pytest.mark.slow
def test_every_command_gives_a_finding_whose_segment_has_gone(tmp_path, capsys):
    before = mark()
    flight = Flight(tmp_path / "flight", KEEP).feed([*START, *leak()])
    after = mark()
    (flight.folder / "PINNED").write_text("")
    flight.feed(traffic(0, 500)).close()
    assert not (flight.folder / "segment-000001.h5").exists()
    assert kvforensics.verify(flight.folder)["state"] == "intact"
    for name, window in {"copy": ["--since", before], "only": ["--since", before, "--until", after]}.items():
        assert main(["export", str(flight.folder), "-o", str(tmp_path / name), *map(str, window)]) == 0
    for folder in (flight.folder, tmp_path / "copy", tmp_path / "only"):
        capture = kvforensics.open(folder)
        assert (capture.verdict, found(capture), statuses(capture)["acme"]) == ("leak", [LEAK], "exposed")
        assert capture.witness("F1").role.tolist() == ["allocated", "wrote", "released", "read"]
        assert capture.explain("a").outcomes[0] == "was-read"
        main(["tenants", str(folder), "--export", "acme", "-o", str(tmp_path / f"{folder.name}.md")])
        assert "some of its prompt or answer was read" in (tmp_path / f"{folder.name}.md").read_text()
        kvforensics.postmortem(capture, tmp_path / f"{folder.name}.html")
        assert "acme" in Page((tmp_path / f"{folder.name}.html").read_text()).text
        for minimal in (True, False):
            shared = kvforensics.export_redacted(capture, tmp_path / f"{folder.name}-{minimal}", minimal=minimal)
            assert [each[:2] for each in found(kvforensics.open(shared))] == [LEAK[:2]]
            assert not any(b"acme" in each.read_bytes() for each in shared.iterdir())
    assert main(["export", str(flight.folder), "-o", str(tmp_path / "later"), "--since", str(after)]) == 0
    assert found(kvforensics.open(tmp_path / "later")) == found(kvforensics.open(flight.folder, since=after)) == []


@pytest.mark.slow
def test_a_window_has_only_the_kept_findings_of_its_time(tmp_path):
    flight = Flight(tmp_path / "whole", KEEP).feed(START)
    marks = [mark()]
    for reader in "bcd":
        flight.feed([*leak(reader), ROTATE])
        marks.append(mark())
    folder = without_segments(flight.folder, tmp_path / "late", flight.feed(traffic(0, 2)).close()[-1:])
    window = ["--since", str(marks[1]), "--until", str(marks[2])]
    assert main(["export", str(folder), "-o", str(tmp_path / "copy"), *window]) == 0
    for capture in (kvforensics.open(folder, since=marks[1], until=marks[2]), kvforensics.open(tmp_path / "copy")):
        assert [each[2] for each in found(capture)] == ["c"]
        assert not {"b", "d"} & set(capture.requests.request)
        assert "ruled out" not in statuses(capture).values()
    assert kvforensics.open(folder, since=marks[3]).verdict == "clean"
    assert [each[2] for each in found(kvforensics.open(folder, tmp_path / "copy"))] == ["b", "c", "d"]


def test_a_killed_collectors_finding_outlives_its_segment(tmp_path):
    flight = Flight(tmp_path / "killed", KEEP).feed([*START, *leak()])
    assert found(kvforensics.open(flight.folder)) == [LEAK]
    capture = kvforensics.open(without_segments(flight.folder, tmp_path / "later"))
    assert (found(capture), statuses(capture)["acme"]) == ([LEAK], "exposed")


@pytest.mark.slow
def test_the_summary_stands_in_for_a_damaged_segment(tmp_path):
    first, _ = Flight(tmp_path, KEEP).feed([*START, *traffic(0, 20), *leak(), ROTATE, *traffic(20, 22)]).close()
    os.truncate(first, first.stat().st_size * 2 // 3)
    capture = kvforensics.open(tmp_path)
    assert found(capture) == [LEAK]
    assert capture.gaps.why.str.contains("damaged").any()


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["cut", "flipped", "removed"])
def test_a_findings_file_that_was_tampered_with_is_a_gap(tmp_path, harm):
    first, _ = Flight(tmp_path, KEEP).feed([*START, *leak(), ROTATE, *traffic(0, 2)]).close()
    first.unlink()
    file = tmp_path / "kept-000001.findings"
    data = file.read_bytes()
    file.unlink()
    if harm != "removed":
        file.write_bytes(data[:-100] if harm == "cut" else data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
    capture = kvforensics.open(tmp_path)
    assert capture.verdict != "clean"
    assert capture.gaps.why.str.contains(file.name).any()
    assert kvforensics.verify(tmp_path)["state"] == "altered"


# Which segments stay


@pytest.mark.slow
def test_the_worst_findings_keep_their_segments_and_all_keep_their_summaries(tmp_path):
    flight = Flight(tmp_path, KEEP).feed(START)
    peak = 0
    faults = [blank_read(f"blank{n}") for n in range(12)] + [leak(f"within{n}", "acme") for n in range(10)]
    faults += [leak("unknown", None), leak("across")] + [[]] * 15
    for number, fault in enumerate(faults):
        for events in (fault, segment_of_traffic(number), [ROTATE]):
            flight.feed(events)
            peak = max(peak, size(tmp_path))
            assert all((tmp_path / name).exists() for name in pins(tmp_path))
    flight.close()
    staying = readers_in_segments(tmp_path)
    assert {"across", "unknown", "within0"} <= staying
    assert not any(each.startswith("blank") for each in staying)
    assert [found(kvforensics.open(tmp_path / name))[0][2] for name in pins(tmp_path)[:2]] == ["across", "unknown"]
    assert kvforensics.open(tmp_path).findings.reader.tolist() == [each[2] for each in flight.alerts]
    assert len(flight.alerts) == 24
    assert KEEP * 0.7 < peak <= KEEP
    assert (flight.warnings, kvforensics.verify(tmp_path)["state"]) == ([], "intact")


@pytest.mark.slow
def test_a_restart_remembers_which_findings_are_worst(tmp_path):
    first = Flight(tmp_path, KEEP).feed(START)
    for number in range(12):
        first.feed([*blank_read(f"blank{number}"), *segment_of_traffic(number), ROTATE])
    first.feed([*leak("across"), *segment_of_traffic(12), ROTATE])  # and is killed
    second = Flight(tmp_path, KEEP).feed(START)
    for number in range(20):
        second.feed([*leak(f"within{number}", "acme"), *segment_of_traffic(number), ROTATE])
    second.close()
    assert found(kvforensics.open(tmp_path / pins(tmp_path)[0]))[0][2] == "across"
    assert not any(each.startswith("blank") for each in readers_in_segments(tmp_path))
    assert len(kvforensics.open(tmp_path).findings) == 33


def test_lines_of_segments_that_have_gone_are_removed(tmp_path):
    files = Flight(tmp_path, KEEP).feed([*START, *leak(), ROTATE, *leak("c")]).close()
    files[0].unlink()
    flight = Flight(tmp_path, KEEP).feed(START)
    assert pins(tmp_path) == [files[1].name]
    files[1].unlink()
    flight.feed([ROTATE])
    assert pins(tmp_path) == []


def test_deleting_a_findings_file_forgets_its_findings(tmp_path):
    flight = Flight(tmp_path / "whole", KEEP).feed([*START, *leak(), ROTATE])
    (flight.folder / "kept-000001.findings").unlink()
    flight.feed(leak("c")).close()
    assert [each[2] for each in found(kvforensics.open(without_segments(flight.folder, tmp_path / "kept")))] == ["c"]


@pytest.mark.slow
def test_when_summaries_overflow_the_worst_stay_and_the_rest_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(findings_files, "_MAX_BYTES", 40_000)
    for run in range(2):
        flight = Flight(tmp_path / "whole", 100 * KEEP).feed([*START, *leak(f"early{run}")])
        for number in range(300):
            flight.feed(blank_read(f"blank{run}-{number}"))
            if number % 50 == 0:
                flight.feed([ROTATE])
        flight.feed(leak(f"late{run}")).close()
        assert {kind for kind, _ in flight.warnings} == {"findings-dropped"}
    folder = without_segments(flight.folder, tmp_path / "kept")
    capture = kvforensics.open(folder)
    assert size(folder) <= 40_000 + (folder / "PINNED").stat().st_size
    assert capture.findings.query("kind == 'foreign-read'").reader.tolist() == ["early0", "late0", "early1", "late1"]
    [why] = [each for each in capture.gaps.why if "dropped" in each]
    assert f"{604 - len(capture.findings)} in all, 0 of them across tenants" in why
    assert kvforensics.verify(flight.folder)["state"] == "intact"


# A full disk


@pytest.mark.slow
@pytest.mark.parametrize("keep", [KEEP, None])
def test_a_finding_is_on_disk_when_it_is_told_although_the_disk_is_full(tmp_path, full_disk, keep):
    flight = Flight(tmp_path, keep).feed(START)
    seen = []
    flight.on_finding = lambda finding: seen.append(kvforensics.open(tmp_path))
    full_disk()
    flight.feed(leak())
    [capture] = seen
    assert (found(capture), statuses(capture)["acme"]) == ([LEAK], "exposed")
    assert sorted(capture.requests.request) == ["a", "b"]


def test_a_finding_that_could_not_be_written_at_all_is_written_when_there_is_room(tmp_path, full_disk):
    flight = Flight(tmp_path, KEEP).feed(START)
    full_disk("for good")
    flight.feed([*leak(), ROTATE, *leak("c"), ROTATE])
    assert found(kvforensics.open(tmp_path)) == []
    full_disk(False)
    flight.feed([ROTATE, *traffic(0, 2)]).close()
    assert [each[2] for each in found(kvforensics.open(tmp_path))] == ["b", "c"]
    assert kvforensics.verify(tmp_path)["state"] == "intact"
    assert not (tmp_path / disk_reserve.NAME).exists()


def test_a_collector_says_so_if_it_ends_with_findings_unwritten(tmp_path, full_disk):
    flight = Flight(tmp_path, KEEP).feed(START)
    full_disk("for good")
    flight.feed(leak()).close()
    assert "some findings that were alerted on are not in it" in flight.warnings[-1][1]


@pytest.mark.slow
def test_a_full_disk_takes_the_mildest_segments_first_and_never_the_worst(tmp_path, full_disk):
    flight = Flight(tmp_path, 100 * KEEP).feed(START)
    for fault in (leak("within", "acme"), blank_read("blank"), leak("across"), [], [], []):
        flight.feed([*fault, ROTATE])
    full_disk()
    flight.feed(traffic(0, 1))
    history = []
    for _ in range(8):
        flight.feed([ROTATE])
        history.append(readers_in_segments(tmp_path))
    changes = [each for index, each in enumerate(history) if each not in history[:index]]
    assert changes == [{"within", "blank", "across"}, {"within", "across"}, {"across"}]
    assert len(kvforensics.open(tmp_path).findings) == 3
