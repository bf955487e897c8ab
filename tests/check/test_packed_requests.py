"""The compiled loop over blocks of events gives the results, and the trace, that feeding each event gives."""

import dataclasses

import numpy as np
import pytest

from benchmarks import checker as benchmark
from benchmarks import timeline
from benchmarks.paging import SimulatedPool
from benchmarks.recording import CaptureWriter
from benchmarks.simulation import Simulation
from kvforensics.analysis.loading import node_check
from kvforensics.analysis.loading.tracer import TracingChecker
from kvforensics.check.checker import Checker
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.runs import expand, to_runs
from kvforensics.events.settings import Settings
from kvforensics.store.reader import Segment
from kvforensics.store.writer import SegmentWriter
from tests.check.histories import History, HistoryWithBytes
from tests.check.test_twin import translated
from tests.support import ROOT

pytestmark = pytest.mark.slow
BLOCK_CHECK = "kvforensics.analysis.loading.block_check"


def plain(value):
    """Comparable with ==."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def by_slot(log):
    """Each change to each slot, in the order of their events."""
    sizes = log.stops - log.starts
    changes = log.change_of(np.arange(len(sizes)))
    assert (np.diff(changes["seq"]) >= 0).all()
    columns = [column.repeat(sizes) for column in (changes["time"], changes["request"], log.values, log.ops)]
    table = np.array([*columns, expand(np.column_stack([log.starts, log.stops])), changes["seq"].repeat(sizes)])
    return table[:, np.lexsort(table)].tobytes()


@pytest.fixture
def share_fed(monkeypatch):
    """Asserts that both ways agree on a stream, and returns the share of its events that still had to be fed."""
    monkeypatch.setattr(f"{BLOCK_CHECK}._MAX_SHARE_OF_OTHER_KINDS", 1)
    monkeypatch.setattr(f"{BLOCK_CHECK}._MAX_SHARE_LEFT", 1)
    monkeypatch.setattr(node_check, "_BLOCKS_FROM", 1)
    fed = []
    feed = TracingChecker.feed
    monkeypatch.setattr(TracingChecker, "feed", lambda *arguments: fed.append(feed(*arguments)))

    def checked(stream, is_long):
        monkeypatch.setattr(node_check, "_is_long", lambda stream: is_long)
        fed.clear()
        return node_check.run(node_check.NodeJob(stream), traced=True)

    def compare(stream):
        expected = checked(stream, False)
        actual = checked(stream, True)
        assert plain(actual.results) == plain(expected.results)
        for pool, log in expected.trace.change_logs.items():
            assert by_slot(actual.trace.change_logs[pool]) == by_slot(log)
        return len(fed) / stream.length

    return compare


def stored(path, events):
    """Every other file has its requests in three rows of a block table, which they take from each other."""
    writer = SegmentWriter(path)
    parser = PublicEventParser()
    source = SourceIngest(Ingest(Settings(), writer.append), {})
    for time, event in enumerate(events, 1):
        for each in translated(event, parser):
            each.time = time
            if each.kind == Kind.TABLE and int(path.stem) % 2:
                each.ref = 1 + each.request % 3
            source.feed(each)
    writer.close()
    return Segment(path)


@pytest.mark.parametrize("runtime", [History, HistoryWithBytes])
def test_random_histories(tmp_path, monkeypatch, share_fed, runtime):
    monkeypatch.setattr("kvforensics.store.reader._BLOCK_ROWS", 200)
    monkeypatch.setattr("kvforensics.check.packed_requests.RING_ENTRIES", 1 << 14)
    monkeypatch.setattr("kvforensics.events.retention.MAX_REQUESTS", 3)
    shares = [
        share_fed(stored(tmp_path / f"{seed}.h5", runtime(seed, mischief=(0, 0.02, 0.1, 0.3)[seed % 4]).events))
        for seed in range(8)
    ]
    assert min(shares) < 0.7


@pytest.mark.parametrize(("ring_entries", "most_fed"), [(1 << 20, 0.3), (1 << 16, 1)])
def test_chats_with_leaks(tmp_path, monkeypatch, share_fed, ring_entries, most_fed):
    monkeypatch.setattr("kvforensics.check.packed_requests.RING_ENTRIES", ring_entries)
    monkeypatch.setattr("kvforensics.events.retention.MAX_REQUESTS", 50)
    timeline.record(timeline.arrivals(50_000)[:300], tmp_path, leaks=2)
    assert share_fed(Segment(tmp_path / "segment-000001.h5")) < most_fed


@pytest.fixture
def share_fed_untraced(monkeypatch, share_fed):
    """As `share_fed`. Without a trace, the loop takes two pools."""
    fed = []
    feed = Checker.feed
    monkeypatch.setattr(Checker, "feed", lambda *arguments: fed.append(feed(*arguments)))

    def checked(stream, is_long):
        monkeypatch.setattr(node_check, "_is_long", lambda stream: is_long)
        fed.clear()
        return plain(node_check.run(node_check.NodeJob(stream)).results)

    def compare(stream):
        assert checked(stream, False) == checked(stream, True)
        return len(fed) / stream.length

    return compare


@pytest.mark.parametrize("runtime", [History, HistoryWithBytes])
def test_random_histories_in_two_pools(tmp_path, share_fed_untraced, runtime):
    shares = [
        share_fed_untraced(stored(tmp_path / f"{seed}.h5", runtime(seed, mischief=(0.02, 0.1, 0.3)[seed % 3]).events))
        for seed in range(8, 14)
    ]
    assert min(shares) < 0.7


def test_copies_from_a_prefill_pool_to_a_decode_pool(tmp_path, share_fed_untraced):
    simulation = benchmark.record(timeline.arrivals(50_000)[:200], tmp_path, pages=1000)
    assert simulation.planted
    assert share_fed_untraced(Segment(tmp_path / "node" / "segment-000001.h5")) < 0.15


@pytest.mark.parametrize("remembered", [2, 500])
def test_rows_of_the_block_table_and_frees(tmp_path, monkeypatch, share_fed, remembered):
    """Some requests read on into the entries that earlier occupants left in their row. One frees its slots twice."""
    monkeypatch.setattr("kvforensics.events.retention.MAX_REQUESTS", remembered)
    recording = CaptureWriter(tmp_path)
    rows = {}
    free_rows = list(range(100, 0, -1))
    left_in_row = {}
    tables = {}

    def emit(event):
        request = event.request
        if event.kind == Kind.TABLE:
            event.ref = rows[request] = rows.get(request) or free_rows.pop()
            tables[request] = expand(event.runs)
        elif event.kind == Kind.END:
            free_rows.append(rows[request])
            left_in_row[rows[request]] = tables[request]
        recording(event)
        if event.kind == Kind.READ and not request % 40 and rows[request] in left_in_row:
            stale = to_runs(left_in_row[rows[request]][512:513])
            recording(Event(Kind.TABLE, request, 1, at=512, ref=rows[request], runs=stale))
        for _ in range((event.kind == Kind.RELEASE) + (event.kind == Kind.RELEASE and request == 150)):
            recording(Event(Kind.FREE, pool=1, runs=to_runs(expand(event.runs)[-64:])))

    for _ in Simulation([SimulatedPool(emit, "kv")], [], set()).run(timeline.arrivals(20_000)[:200]):
        pass
    recording.close()
    segment = Segment(tmp_path / "segment-000001.h5")
    assert share_fed(segment) < 0.2
    results = node_check.run(node_check.NodeJob(segment)).results
    assert any(finding.row is not None and finding.left_by for finding in results.findings.values())
    assert [kind for kind, *_ in results.hazards] == ["double-release"]


def test_a_real_engine(share_fed):
    assert share_fed(Segment(next((ROOT / "captures" / "demo-leak").rglob("*.h5")))) < 1
