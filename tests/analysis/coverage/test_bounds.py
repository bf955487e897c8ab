"""A doubt has bounds, and what is missing is a gap."""

import errno
import json
import shutil
import time

import numpy as np
import pytest

import kvforensics
from kvforensics.analysis.slots.occupancy import NOT_KNOWN
from kvforensics.cli.main import main
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events.model import Event, Kind
from kvforensics.plots.scene import Scene
from kvforensics.store import heartbeat
from tests.analysis.test_exposure import statuses
from tests.collector.flight import ROTATE, Flight
from tests.scenes import A, B, arrive, copy, end, on, pool, prefill, read
from tests.support import ROOT, imported

T0 = 1_700_000_000
GAP = {"event": "gap", "why": "lost"}


def served(tenant, start, name=None, pool="kv", tokens=None):
    name = name or f"{tenant}-1"
    events = prefill(name, tokens or [1, *name.encode()[:2], sum(name.encode())], start, tenant, pool=pool)
    return [*events, on("release", name, start, start + 4, pool), end(name)]


def timed(events):
    return [event | {"t": T0 + index} for index, event in enumerate(events)]


@pytest.mark.slow
@pytest.mark.parametrize("dated", [timed, list])
def test_a_gap_says_nothing_of_kv_that_was_overwritten_before_it_or_written_after(tmp_path, dated):
    before = [
        *served("early", 0),
        *served("cached", 0),
        *served("both", 4),
        *prefill("live-1", [1, 7, 7, 7], 4, "live"),
    ]
    after = [end("live-1"), *served("late", 8), *served("both", 12, "both-2")]
    capture = imported(tmp_path, dated([pool(), *before, GAP, *after]))
    assert statuses(capture) == {
        **dict.fromkeys(("cached", "live", "both"), "possibly exposed"),
        **dict.fromkeys(("early", "late"), "ruled out"),
    }
    outcomes = {name: capture.explain(name).outcomes for name in capture.requests.request}
    assert [name for name, its in outcomes.items() if its == ["clean"]] == ["early-1", "both-1", "late-1", "both-2"]
    if dated is timed:
        observed = capture.tenants.set_index("tenant").observed
        assert (observed["early"], observed["late"]) == ([[T0 + 1, T0 + 22]], [[T0 + 23, T0 + 36]])
        assert capture.coverage.observed.item() == [*observed["early"], *observed["late"]]


def test_whoever_sent_text_that_lay_in_the_pool_is_in_doubt_unless_all_sent_it(tmp_path):
    events = [pool(), *served("twin", 0, tokens=A), *served("other", 0, tokens=[A[0], 5, 5, 5])]
    capture = imported(tmp_path, [*events, *served("acme", 0, tokens=A), GAP])
    assert statuses(capture) == {"acme": "possibly exposed", "twin": "possibly exposed", "other": "ruled out"}


@pytest.mark.parametrize(
    ("where", "doubted"), [({"pool": "host"}, {"cold"}), ({"pool": "kv", "slots": [[0, 4]]}, {"acme"})]
)
def test_a_gap_in_one_pool_or_some_slots_leaves_the_rest(tmp_path, where, doubted):
    events = [pool(), pool("host"), *served("acme", 0), *served("beta", 4), *served("cold", 0, pool="host")]
    capture = imported(tmp_path, [*events, GAP | where, *served("beta", 8, "beta-2")])
    assert {tenant for tenant, status in statuses(capture).items() if status != "ruled out"} == doubted


def test_an_unverified_read_doubts_whose_kv_it_met(tmp_path):
    beyond_its_tokens = [arrive("b", A[:2], "beta"), on("share", "b", 0, 4), read("b", 0, 4), end("b")]
    capture = imported(tmp_path, [pool(), *served("acme", 0, tokens=A), *served("cedar", 4), *beyond_its_tokens])
    assert statuses(capture) == {"acme": "possibly exposed", "beta": "possibly exposed", "cedar": "ruled out"}


def test_a_gap_on_another_server_is_said_and_doubts_nobody_here(tmp_path):
    imported(tmp_path / "a", timed([pool(), *served("acme", 0), *served("acme", 4, "acme-2")]))
    imported(tmp_path / "b", timed([pool(), *served("beta", 0), GAP]))
    table = kvforensics.open(tmp_path / "a/capture", tmp_path / "b/capture").tenants.set_index("tenant")
    assert table.status.to_dict() == {"beta": "possibly exposed", "acme": "ruled out"}
    assert "another was not observed all that time" in table.why["acme"]


def test_one_side_of_a_transfer_clears_nobody():
    both = ROOT / "captures/incident-0.5.19"
    assert statuses(kvforensics.open(*both.iterdir()))["acme"] == "exposed"
    prefill_alone = kvforensics.open(both / "prefill")
    assert prefill_alone.explain("acme-1").outcomes == ["unverified"]
    assert statuses(prefill_alone)["acme"] == "possibly exposed"


def export(source, target, *options):
    assert main(["export", str(source), "-o", str(target), *options]) == 0
    return kvforensics.open(target)


def test_a_running_recorder_clears_what_has_ended(tmp_path):
    flight = Flight(tmp_path).feed([pool(), *served("acme", 0), *prefill("live", B, 4, "beta")])
    with flight.running():
        capture = kvforensics.open(tmp_path)
    assert capture.verdict == "inconclusive"
    assert capture.requests[["verdict", "status"]].values.tolist() == [["clean", "finished"], ["inconclusive", "open"]]
    assert [capture.explain(name).outcomes for name in ("acme-1", "live")] == [["clean"], ["unverified"]]
    assert statuses(capture)["acme"] == "ruled out"


@pytest.mark.slow
@pytest.mark.parametrize("keeps_up", [True, False])
def test_what_a_stuck_collector_has_not_written_is_a_gap(tmp_path, monkeypatch, keeps_up):
    monkeypatch.setattr(heartbeat, "_PATIENCE_SECONDS", 60 if keeps_up else 0)
    flight = Flight(tmp_path / "flight").feed([pool(), *served("acme", 0)])
    with flight.running(keeps_up):
        captures = (
            export(flight.folder, tmp_path / "copy", "--since", "30m"),
            kvforensics.open(flight.folder, since="5m"),
        )
    expected = ("clean", "ruled out") if keeps_up else ("inconclusive", "possibly exposed")
    assert [(each.verdict, statuses(each)["acme"]) for each in captures] == [expected] * 2


@pytest.mark.slow
def test_the_time_after_a_recording_was_stopped_is_a_gap_if_it_is_asked_for(tmp_path, capsys):
    flight = Flight(tmp_path / "flight").feed([pool(), *served("acme", 0)])
    flight.source._store(Event(Kind.CLOSE, time=time.time(), info={"left_running": True}))
    flight.pipeline.close()
    assert kvforensics.open(flight.folder).verdict == "clean"
    exported = export(flight.folder, tmp_path / "copy", "--since", "30m")
    assert "That is a gap in the copy" in capsys.readouterr().out
    again = export(tmp_path / "copy", tmp_path / "again", "--since", "30m")
    for capture in (exported, again, kvforensics.open(flight.folder, since="30m")):
        assert capture.gaps.why.tolist() == ["the recording had stopped, and the engine went on"]
        assert statuses(capture) == {"acme": "possibly exposed"}
    assert export(tmp_path / "copy", tmp_path / "shared", "--redact").verdict == "inconclusive"


@pytest.fixture
def restarted(tmp_path):
    """Three runs, in segments 1, 2 to 3, and 4. Returns the folder, and a time in segment 2."""
    folder = tmp_path / "flight"
    Flight(folder).feed([pool(), *served("first", 0), *served("cedar", 4)]).close()
    flight = Flight(folder).feed([pool(), *served("acme", 0)])
    mark = time.time()
    flight.feed([ROTATE, *served("cedar", 4, "cedar-2")]).close()
    Flight(folder).feed([pool(), *served("last", 0), *served("cedar", 4, "cedar-3")]).close()
    return folder, mark


@pytest.mark.slow
@pytest.mark.parametrize("missing", [[2], [2, 3]])
def test_a_hole_between_runs_is_a_gap_in_every_copy(tmp_path, restarted, missing):
    folder, mark = restarted
    assert kvforensics.open(folder).verdict == "clean"
    for number in missing:
        (folder / f"segment-{number:06}.h5").unlink()
    capture = kvforensics.open(folder)
    [gap] = capture.to_dict()["coverage"]["gaps"]
    assert gap["since"] < mark < gap["until"]
    assert [statuses(capture)[each] for each in ("cedar", "first", "last")] == ["possibly exposed", *["ruled out"] * 2]
    copies = {"from": ["--since", str(mark)], "to": ["--until", str(mark)], "all": ["--since", "1h"]}
    for name, options in (copies | {"redacted": ["--redact"]}).items():
        assert len(export(folder, tmp_path / name, *options).gaps) >= 1, name


@pytest.mark.slow
def test_a_missing_last_run_is_a_gap(tmp_path, restarted):
    folder, _ = restarted
    (folder / "segment-000004.h5").unlink()
    assert "in the manifest" in kvforensics.open(folder).gaps.why.item()
    assert main(["export", str(folder), "-o", str(tmp_path / "copy"), "--since", "1h"]) == 2


def test_altered_evidence_is_not_exported_as_intact(tmp_path, capsys):
    imported(tmp_path / "a", timed([pool(), *served("acme", 0), arrive("b", B), read("b", 0, 4)]))
    imported(tmp_path / "b", timed([pool(), *served("acme", 0)]))
    shutil.copy(tmp_path / "b/capture/segment-000001.h5", tmp_path / "a/capture")
    for more in ([], ["--redact"]):
        assert (
            main(["export", str(tmp_path / "a/capture"), "-o", str(tmp_path / "copy"), "--since", "2020-01-01", *more])
            == 2
        )
        assert "not as its manifest has it" in capsys.readouterr().err
    assert statuses(kvforensics.open(tmp_path / "a/capture")) == {"acme": "possibly exposed"}


@pytest.fixture
def leaked(tmp_path):
    """b reads acme's KV in the first segment. Returns the folder, and a time in the second."""
    flight = Flight(tmp_path / "flight").feed([pool(), *served("acme", 0), *served("cedar", 4)])
    flight.feed([arrive("b", B, "beta"), read("b", 0, 4), end("b"), ROTATE])
    time.sleep(0.005)
    mark = time.time()
    flight.feed(served("delta", 8)).close()
    return flight.folder, mark


def test_a_window_clears_nobody_for_the_time_before_it(tmp_path, leaked):
    folder, mark = leaked
    exported = export(folder, tmp_path / "copy", "--since", str(mark))
    assert [exported.explain(name).outcomes for name in ("acme-1", "cedar-1", "delta-1")] == [["unverified"]] * 2 + [
        ["clean"]
    ]
    assert (statuses(exported)["acme"], statuses(exported)["cedar"]) == ("possibly exposed", "ruled out")
    table = exported.tenants.set_index("tenant")
    assert table.observed["cedar"][0][0] > kvforensics.open(folder).findings.last_read.item().timestamp()
    assert "1 of its requests began earlier" in table.why["cedar"]


@pytest.mark.slow
def test_a_copy_beside_its_original_counts_once(tmp_path, leaked):
    folder, mark = leaked
    whole = kvforensics.open(folder).to_dict()
    export(folder, tmp_path / "window", "--until", str(mark))
    shutil.copytree(folder, tmp_path / "copy")
    for paths in ([folder, tmp_path / "window"], [tmp_path / "window", folder], [folder, tmp_path / "copy"]):
        assert kvforensics.open(*paths).to_dict() == whole
    kept = ROOT / "captures/demo-leak"
    assert len(kvforensics.open(kept, shutil.copytree(kept, tmp_path / "kept")).requests) == 5


@pytest.mark.slow
def test_a_capture_from_before_the_fault_does_not_prove_its_fix(tmp_path, capsys):
    def capture(name, start, stale):
        events = [pool(), *served("acme", 0)]
        for index in range(20):
            events += [*prefill(f"b{index}", B, 4, "beta"), read(f"b{index}", *(0, 4) if stale else (4, 8))]
            events += [on("release", f"b{index}", 4, 8), end(f"b{index}")]
        return imported(tmp_path / name, [each | {"t": start + index} for index, each in enumerate(events)])

    week, before = 7 * 86400, capture("before", T0, stale=True)
    assert kvforensics.compare(before, capture("later", T0 + week, stale=False)).outcome == "fixed"
    capture("earlier", T0 - week, stale=False)
    assert main(["compare", str(tmp_path / "before/capture"), str(tmp_path / "earlier/capture"), "--json"]) == 3
    result = json.loads(capsys.readouterr().out)
    assert result["outcome"] == "inconclusive"
    assert "AFTER was recorded before BEFORE" in result["faults"][0]["why"]


def test_scope_leaves_out_what_the_capture_verified(tmp_path):
    events = [pool(), *served("acme", 0), arrive("b", B, "beta"), read("b", 0, 4), end("b")]
    capture = imported(tmp_path, timed([*events, *prefill("live", A, 8, "delta"), GAP]))
    times = {"acme-1": T0, "b": T0, "live": T0, "unseen": T0}
    rows = [f"{name},t,{time},{time + 20}" for name, time in [*times.items(), ("acme-1", T0 - 86400)]]
    (tmp_path / "log.csv").write_text("\n".join(["request,tenant,time,ended", *rows]))
    result = kvforensics.scope(tmp_path / "log.csv", capture, where="true")
    assert result.estimated_responses[["row", "request"]].values.tolist() == [[5, "acme-1"], [3, "live"], [4, "unseen"]]


def test_a_picture_shows_nothing_for_the_time_of_a_hole(tmp_path):
    flight = Flight(tmp_path).feed([pool(), *served("acme", 0), ROTATE])
    time.sleep(0.05)
    hole = time.time()
    flight.feed([*served("beta", 0), ROTATE, *served("cedar", 4)]).close()[1].unlink()
    capture = kvforensics.open(*tmp_path.glob("*.h5"))
    scene = Scene(capture)
    moments = np.array([hole - scene.clock.start])
    assert {scene.sample(each, range(1), moments).states.item() for each in scene.pools.values()} == {NOT_KNOWN}
    assert "not observed" in [each.get_text() for each in kvforensics.plot_health(capture).legends[0].texts]


def test_a_run_that_could_write_nothing_is_a_gap(tmp_path, monkeypatch):
    def fail(*_, **options):
        raise OSError(errno.ENOSPC, "")

    folder = tmp_path / "flight"
    Flight(folder).feed([pool(), *served("acme", 0)]).close()
    with monkeypatch.context() as full:
        full.setattr("kvforensics.collector.storage.open_segment.LiveFile", fail)
        Flight(folder).feed([pool(), *served("beta", 0)])
    for capture in (kvforensics.open(folder), export(folder, tmp_path / "copy", "--since", "30m")):
        assert "wrote no segment" in capture.gaps.why.item()


@pytest.mark.parametrize("where", [{"pool": "kv"}, {"pool": "kv", "slots": [[0, 4]]}])
def test_a_gap_in_a_pool_may_hide_a_load_from_its_store(tmp_path, where):
    saved = [*served("acme", 0), copy(None, 0, 0, 4, from_pool="kv", pool="store"), *served("beta", 0)]
    events = [pool(), pool("store"), pool("other"), *saved, *served("cedar", 0, pool="other"), GAP | where]
    found = statuses(imported(tmp_path, events))
    assert (found["acme"], found["cedar"]) == ("possibly exposed", "ruled out")


def test_a_letter_says_when_text_under_another_key_could_not_be_compared(tmp_path):
    Flight(tmp_path).feed([pool(), *served("sharer", 0, tokens=A)]).close()
    events = [pool(), *served("acme", 0, tokens=A), *served("cedar", 4), arrive("b", B, "beta"), read("b", 0, 4)]
    Flight(tmp_path).feed(events).close()
    capture = kvforensics.open(tmp_path)
    why = capture.tenants.set_index("tenant").why
    assert "could not be compared" in why["sharer"] and "none disclosed its text" not in why["sharer"]
    assert "could not be compared" in repr(capture.explain("sharer-1"))
    assert "none disclosed its text" in why["cedar"]


def test_scope_never_puts_a_proved_victim_out_of_reach(tmp_path):
    capture = imported(tmp_path, timed([pool(), *served("acme", 0), arrive("b", B, "beta"), read("b", 0, 4)]))
    (tmp_path / "log.csv").write_text(f"request,tenant,time,ended\nacme-1,acme,{T0},{T0 + 5}\n")
    result = kvforensics.scope(tmp_path / "log.csv", capture, where="true")
    assert result.estimated_tenants.estimate.tolist() == ["possible"]
    assert "the log has no row for: 1" in repr(result)


def test_what_was_read_is_what_the_slot_held_though_its_writer_has_other_tokens_now(tmp_path):
    replaced = {"event": "tokens", "request": "a", "at": 0, "tokens": B}
    events = [pool(), *served("beta", 4, tokens=B), *served("twin", 8, tokens=A), *prefill("a", A, 0, "acme"), replaced]
    capture = imported(tmp_path, [*events, arrive("b", [7] * 4, "beta"), read("b", 0, 4)])
    assert statuses(capture) == {"acme": "exposed", "twin": "exposed", "beta": "ruled out"}


def test_a_window_has_a_read_of_its_time_that_comes_after_a_later_event(tmp_path):
    stepped_back = [arrive("b", B, "beta") | {"t": T0 + 60}, read("b", 0, 4, t=T0 + 20), end("b") | {"t": T0 + 61}]
    imported(tmp_path, [*timed([pool(), *served("acme", 0)]), *stepped_back])
    assert kvforensics.open(tmp_path / "capture", until=T0 + 30).verdict == "leak"


def test_and_one_that_a_lagging_collector_put_into_a_later_segment(tmp_path):
    flight = Flight(tmp_path).feed([pool(), *served("acme", 0), arrive("b", B, "beta")])
    until = time.time()
    flight.feed([ROTATE])
    for event in flight._translated(read("b", 0, 4)):
        event.time = until
        flight.source.feed(event)
    flight.feed([ROTATE, *served("cedar", 4)]).close()
    capture = kvforensics.open(tmp_path, until=until)
    assert (capture.verdict, len(capture.gaps), capture.requests.request.tolist()) == ("leak", 0, ["acme-1", "b"])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dropped", "dropped, then rotated", "stopped", "stopped, then replaced"])
def test_a_window_that_ends_in_a_gap_has_it(tmp_path, how):
    flight = Flight(tmp_path / "flight").feed([pool(), *served("acme", 0)])
    if how.startswith("stopped"):
        flight.source.close(left_running=True)
    time.sleep(0.005)
    until = time.time()
    time.sleep(0.005)
    if how.startswith("stopped"):
        flight.source = SourceIngest(flight.pipeline.ingest, {"engine": "test"})
    flight.feed([ROTATE] * how.endswith("rotated") + [GAP] * (not how.endswith("replaced")))
    flight.feed([pool("later"), *served("late", 0, pool="later")]).close()
    copied = export(flight.folder, tmp_path / "copy", "--until", str(until))
    for capture in (kvforensics.open(flight.folder), kvforensics.open(flight.folder, until=until), copied):
        assert (capture.verdict, statuses(capture)["acme"]) == ("inconclusive", "possibly exposed")
