"""KV that stays in a cache while the collector is away is regained where a fingerprint proves it unchanged."""

import contextlib
import os
import signal
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

import kvforensics
from kvforensics.cli.main import main
from kvforensics.collector import run_key
from kvforensics.collector.config import socket_path_in
from kvforensics.collector.control import ControlClient
from kvforensics.collector.launch import CollectorProcess
from kvforensics.collector.regain import replay
from kvforensics.collector.regain.regainer import KvRegainer
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.errors import BadInput, Fault
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import VARIABLE, Settings
from tests.collector.flight import ROTATE, Flight
from tests.scenes import arrive, end, fingerprint, on, pool, prefill, read, write
from tests.support import CLI, found, started, wait_for

KEY = bytes(range(32))
SYSTEM = [1, 2, 3, 4]
SECRET = [11, 12, 13, 14]
GONE = {"event": "gap", "why": "the collector was gone"}
THEFT = ("foreign-read", "unfilled-page", "thief", "victim", [[0, 4]])


def hashes(tokens):
    """Like real KV, each depends on all tokens up to its own."""
    return [f"kv of {tokens[: position + 1]}" for position in range(len(tokens))]


def cached(name, tokens, start, tenant):
    slots = start, start + len(tokens)
    return [
        *prefill(name, tokens, start, tenant),
        fingerprint(start, hashes(tokens)),
        on("release", name, *slots),
        end(name),
    ]


def hit(name, seen=None):
    """A request with the system prompt. `seen` are the fingerprints of that at its first read."""
    tokens = [*SYSTEM, 5, 6, 7, 8]
    return [
        *(arrive(name, tokens, "acme"), on("share", name, 0, 4), on("alloc", name, 4, 8), write(name, 4, 8, at=4)),
        *([fingerprint(0, seen or hashes(SYSTEM))] if seen != [] else []),
        *(read(name, 0, 8), fingerprint(4, hashes(tokens)[4:]), on("release", name, 0, 8), end(name)),
    ]


def thief(name="thief", start=8, seen=None):
    """It is given the victim's slots, and reads them unfilled."""
    slots = start, start + 4
    return [
        *(
            arrive(name, [21, 22, 23, 24], "beta"),
            on("alloc", name, *slots),
            fingerprint(start, seen or hashes(SECRET)),
        ),
        *(read(name, *slots), on("release", name, *slots), end(name)),
    ]


BEFORE = [*cached("first", SYSTEM, 0, "acme"), *cached("victim", SECRET, 8, "gamma")]
JOINS = [GONE, pool(warm=True)]


def verdicts(capture):
    return dict(zip(capture.requests.request, capture.requests.verdict, strict=True))


class Collector(Flight):
    def __init__(self, folder, key=KEY, **source):
        super().__init__(folder, key=key, source=source)
        self.regainer = KvRegainer(self.pipeline, folder, lambda *warning: pytest.fail(str(warning)))
        self.pipeline.observers.append(self.regainer)

    def kill(self):
        self.pipeline.commit()

    def stop_and_start(self):
        self.source.close(left_running=True)
        return self.join()

    def join(self, **source):
        self.source = SourceIngest(self.pipeline.ingest, {"engine": "test", **source})
        self._vocabulary = PublicEventParser()
        return self


def restarted(folder, before=None, **options):
    Collector(folder).feed(before or [pool(), *BEFORE]).kill()
    return Collector(folder, **options)


@pytest.mark.slow
@pytest.mark.parametrize("rotation", [[], [ROTATE]], ids=["first segment", "later segment"])
@pytest.mark.parametrize("interruption", ["kill", "stop"])
def test_every_view_of_the_capture_agrees_with_the_alerts(tmp_path, interruption, rotation):
    folder = tmp_path / "capture"
    before = [pool(), *BEFORE, *rotation]
    collector = restarted(folder, before) if interruption == "kill" else Collector(folder).feed(before).stop_and_start()
    collector.feed([*JOINS, *hit("second"), *rotation])
    since = datetime.now(UTC).isoformat()
    collector.feed([*hit("third"), *thief()])
    last = collector.close()[-1]
    assert collector.alerts == [THEFT[:4]]
    assert main(["export", str(folder), "--since", since, "-o", str(tmp_path / "export")]) == 0
    for path in (folder, last, tmp_path / "export"):
        capture = kvforensics.open(path)
        [finding] = capture.to_dict()["findings"]
        assert found(capture) == [THEFT] and finding["writer"]["tenant"] == "gamma"
        assert [line["role"] for line in finding["witness"]][-3:] == ["wrote", "allocated", "read"]
        assert verdicts(capture)["third"] == "clean"
        assert capture.requests.request.is_unique, "a writer that is declared again is still one request"
    assert verdicts(kvforensics.open(folder))["second"] == "clean"


def test_a_hit_on_regained_kv_is_no_hazard_since_the_readers_tenant_may_have_computed_it_again(tmp_path):
    restarted(tmp_path, [pool(), *cached("first", SYSTEM, 0, "gamma")]).feed([*JOINS, *hit("second")]).close()
    capture = kvforensics.open(tmp_path)
    assert verdicts(capture)["second"] == "clean"
    assert capture.hazards.empty


def statuses(path):
    tenants = kvforensics.open(path).tenants
    return dict(zip(tenants.tenant, tenants.status, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["kill", "stop"])
def test_a_leak_of_regained_kv_rules_nobody_out_since_anyone_may_have_rewritten_it(tmp_path, interruption):
    folder = tmp_path / "capture"
    collector = (
        restarted(folder) if interruption == "kill" else Collector(folder).feed([pool(), *BEFORE]).stop_and_start()
    )
    collector.feed([*JOINS, *cached("other", [31, 32, 33, 34], 16, "golf"), *thief()]).close()
    assert main(["export", str(folder), "--redact", "--whole", "-o", str(tmp_path / "redacted")]) == 0
    assert statuses(folder)["golf"] == "possibly exposed"
    assert sorted(statuses(tmp_path / "redacted").values()) == sorted(statuses(folder).values())
    assert len(kvforensics.open(tmp_path / "redacted").requests) == len(kvforensics.open(folder).requests) == 4


@pytest.mark.slow
def test_a_redacted_copy_of_a_later_run_does_not_rule_out_who_may_have_sent_the_text_in_an_earlier_one(tmp_path):
    Flight(tmp_path / "capture", key=KEY).feed([pool(), *cached("early", SECRET, 0, "cedar")]).close()
    later = [pool(), *cached("victim", SECRET, 8, "gamma"), *cached("late", SYSTEM, 0, "cedar"), *thief()]
    last = Flight(tmp_path / "capture", key=KEY).feed(later).close()[-1]
    assert main(["export", str(last), "--redact", "--whole", "-o", str(tmp_path / "redacted")]) == 0
    assert statuses(last)["cedar"] == "possibly exposed"
    assert sorted(statuses(tmp_path / "redacted").values()) == sorted(statuses(last).values())


def test_a_slot_that_changed_or_has_no_new_fingerprint_stays_unverified(tmp_path):
    changed = [*hashes(SYSTEM)[:2], "other", "bytes"]
    collector = restarted(tmp_path)
    collector.feed([*JOINS, *hit("unseen", []), *hit("changed", changed), *thief(seen=hashes([9, 9, 9, 9]))]).close()
    capture = kvforensics.open(tmp_path)
    unverified = dict(zip(capture.requests.request, capture.requests.unverified, strict=True))
    assert found(capture) == collector.alerts == []
    assert (unverified["unseen"], unverified["changed"], unverified["thief"]) == ([[0, 4]], [[2, 4]], [[0, 4]])


@pytest.mark.parametrize(
    ("options", "pools"),
    [
        ({"key": bytes(32)}, [pool(warm=True)]),
        ({"process": "another"}, [pool(warm=True)]),
        ({}, [pool(slots=128, warm=True)]),
        ({}, [pool("other", warm=True), pool(warm=True)]),
    ],
    ids=["key", "process", "layout", "cache group"],
)
def test_equal_bytes_in_another_pool_prove_nothing(tmp_path, options, pools):
    restarted(tmp_path, **options).feed([GONE, *pools, *hit("second"), *thief()]).close()
    capture = kvforensics.open(tmp_path)
    assert found(capture) == [] and verdicts(capture)["second"] == "inconclusive"


def test_fingerprints_that_do_not_tell_contexts_apart_prove_nothing(tmp_path):
    """As those of a first layer alone, which depend only on the token and its position."""
    twin = [*prefill("twin", [99, *SYSTEM[1:]], 16), fingerprint(16, ["other", *hashes(SYSTEM)[1:]]), end("twin")]
    restarted(tmp_path, [pool(), *BEFORE, *twin]).feed([*JOINS, *hit("second"), *thief()]).close()
    capture = kvforensics.open(tmp_path)
    assert found(capture) == [] and verdicts(capture)["second"] == "inconclusive"


def test_kv_whose_step_was_not_recorded_to_its_end_is_not_regained(tmp_path):
    unread = [*prefill("first", SYSTEM, 0, "acme")[:-1], fingerprint(0, hashes(SYSTEM))]
    restarted(tmp_path, [pool(), *unread]).feed([*JOINS, *hit("second")]).close()
    assert verdicts(kvforensics.open(tmp_path))["second"] == "inconclusive"


def test_tainted_kv_is_regained_with_its_taint(tmp_path):
    first = [
        *(arrive("first", SYSTEM, "acme"), on("alloc", "first", 0, 4), write("first", 0, 4)),
        *(read("first", 8, 12), fingerprint(0, hashes(SYSTEM)), on("release", "first", 0, 4), end("first")),
    ]
    collector = restarted(tmp_path, [pool(), *cached("victim", SECRET, 8, "gamma"), *first])
    last = collector.feed([*JOINS, *hit("second")]).close()[-1]
    [finding] = kvforensics.open(last).to_dict()["findings"]
    assert collector.alerts == [("tainted-read", "stale-pointer", "second", "first")]
    assert (finding["origin"]["reader"]["request"], finding["origin"]["writer"]["tenant"]) == ("first", "gamma")


def test_kv_is_regained_through_several_restarts(tmp_path):
    restarted(tmp_path).feed([*JOINS, *hit("second"), ROTATE]).kill()
    Collector(tmp_path).kill()
    Collector(tmp_path).feed([*JOINS, *hit("third"), *thief()]).close()
    capture = kvforensics.open(tmp_path)
    assert found(capture) == [THEFT] and verdicts(capture)["third"] == "clean" and capture.requests.request.is_unique


def test_each_rank_regains_its_own_share_and_they_make_one_finding(tmp_path):
    def on_both_ranks(events):
        collector = Collector(tmp_path, server="s", rank=0, ranks=2).feed(events)
        first = collector.source
        collector.join(server="s", rank=1, ranks=2).feed(events)
        first.close()
        return collector.close()[-1]

    on_both_ranks([pool(), *BEFORE])
    last = on_both_ranks([*JOINS, *hit("second"), *thief()])
    for capture in map(kvforensics.open, (tmp_path, last)):
        assert found(capture) == [THEFT] and verdicts(capture)["second"] == "clean"
        assert capture.requests.request.is_unique


def test_regaining_clears_nobody_whose_kv_lay_in_the_pool_meanwhile(tmp_path):
    collector = restarted(tmp_path)
    joined = time.time()
    last = collector.feed([*JOINS, *hit("second"), fingerprint(8, hashes(SECRET))]).close()[-1]
    for path in (tmp_path, last):
        capture = kvforensics.open(path)
        assert capture.verdict == "inconclusive" and capture.tenants.set_index("tenant").status["gamma"] != "ruled out"
    assert kvforensics.open(last).analysis.coverage.nodes.all[0].recorded[0].start >= joined


@pytest.mark.slow
def test_every_command_takes_a_finding_on_regained_kv(tmp_path):
    folder = tmp_path / "capture"
    last = restarted(folder).feed([*JOINS, *hit("second"), *thief()]).close()[-1]
    for index, path in enumerate((folder, last)):
        capture = kvforensics.open(path)
        assert capture.tenants.set_index("tenant").status["gamma"] == "exposed"
        assert "victim" in str(capture.explain("thief"))
        assert main(["export", str(path), "--redact", "-o", str(tmp_path / f"redacted-{index}")]) == 0
        [redacted] = found(kvforensics.open(tmp_path / f"redacted-{index}"))
        assert redacted[:2] == THEFT[:2]


@pytest.mark.slow
def test_a_large_segment_is_read_in_the_background(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "_MAX_INLINE_EVENTS", 0)
    collector = restarted(tmp_path).feed([*JOINS, *hit("early")])
    names = (f"thief-{number}" for number in range(10**6))
    wait_for(lambda: collector.feed(thief(next(names))).alerts)
    collector.feed(hit("late")).close()
    collector.regainer.close()
    after = verdicts(kvforensics.open(tmp_path))
    assert (after["early"], after["late"]) == ("inconclusive", "clean")


def test_a_damaged_segment_leaves_its_kv_unverified(tmp_path):
    [segment] = Collector(tmp_path).feed([pool(), *BEFORE]).close()
    collector = Collector(tmp_path)
    segment.write_bytes(segment.read_bytes()[:600])
    last = collector.feed([*JOINS, *hit("second")]).close()[-1]
    assert verdicts(kvforensics.open(last)) == {"second": "inconclusive"}


def test_the_default_key_lasts_until_it_is_forgotten_and_needs_both_halves(tmp_path, monkeypatch):
    sockets = tmp_path / "sockets"
    memory = tmp_path / "memory"
    sockets.mkdir()
    memory.mkdir()
    monkeypatch.setattr(run_key, "_MEMORY_FOLDER", memory)
    key = run_key.load(sockets, tmp_path / "capture")
    assert run_key.load(sockets, tmp_path / "capture") == key != run_key.load(sockets, tmp_path / "other")
    [in_memory] = memory.iterdir()
    assert {path.stat().st_mode & 0o777 for path in (in_memory, *sockets.iterdir())} == {0o600}
    in_memory.unlink()
    assert run_key.load(sockets, tmp_path / "capture") != key
    run_key.forget(sockets)
    assert not [*sockets.iterdir(), *memory.iterdir()]
    memory.rmdir()
    assert run_key.load(sockets, tmp_path / "capture") != run_key.load(sockets, tmp_path / "capture")


class Runtime:
    """A `Recorder` in this process, which reports to a collector's."""

    def __init__(self, folder):
        self._folder = folder
        self.recorder = kvforensics.Recorder()

    def serve(self, events):
        for event in events:
            self.recorder.event(**{field: value for field, value in event.items() if value is not None})

    def ask(self, command):
        with contextlib.suppress(BadInput, Fault), contextlib.closing(ControlClient(self._folder)) as collector:
            return collector.ask(command)
        return {}

    def join(self):
        """It looks for a collector only when it has something to say."""
        wait_for(lambda: self.recorder.scrub("kv", [[60, 64]]) or self.ask("status").get("engines"))

    def serve_until_committed(self):
        self.serve([pool(), *BEFORE])
        wait_for(lambda: (kvforensics.open(self._folder).requests.status == "finished").sum() == 2)

    def serve_after_the_gap(self):
        self.join()
        self.serve([event for number in range(18) for event in hit(f"later-{number}")] + thief())
        self.recorder.close()


def check_later_requests(folder):
    capture = kvforensics.open(folder)
    assert [verdict for name, verdict in verdicts(capture).items() if name.startswith("later")] == ["clean"] * 18
    assert found(capture) == [THEFT]


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["kill", "stop"])
def test_under_capture(tmp_path, monkeypatch, interruption):
    collector = CollectorProcess(tmp_path, Settings(), {})
    monkeypatch.setenv(VARIABLE, collector.settings.dumps())
    runtime = Runtime(tmp_path)
    runtime.serve_until_committed()
    in_memory = run_key._path_in_memory(Path(collector.settings.beside_socket("key-half")).read_bytes())
    if interruption == "kill":
        os.kill(killed := runtime.ask("status")["pid"], signal.SIGKILL)
        wait_for(lambda: collector.restart_if_dead() or runtime.ask("status").get("pid", killed) != killed)
    else:
        runtime.ask("stop")
        runtime.ask("start")
    runtime.serve_after_the_gap()
    assert in_memory.exists() and collector.finish() and not in_memory.exists()
    check_later_requests(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("with_options", [False, True], ids=["defaults", "--keep and --key-file"])
def test_with_a_sidecar(tmp_path, monkeypatch, with_options):
    folder = tmp_path / "capture"
    options = ["--keep", "8MB", "--key-file", tmp_path / "key"] if with_options else []
    with tempfile.TemporaryDirectory() as sockets:
        collect = *CLI, "collect", "-o", folder, "--socket-dir", sockets, *options
        monkeypatch.setenv(VARIABLE, Settings(socket=socket_path_in(Path(sockets))).dumps())
        with started(*collect) as first:
            assert "collecting" in first.stderr.readline()
            runtime = Runtime(folder)
            runtime.serve_until_committed()
        with started(*collect) as second:
            runtime.serve_after_the_gap()
            second.terminate()
            alerts = second.communicate(timeout=60)[1]
        check_later_requests(folder)
        assert '"foreign-read"' in alerts and '"gamma"' in alerts
        assert not list(Path(sockets).rglob("key-half"))
