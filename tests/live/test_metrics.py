"""The live figures, against what the analysis makes of the same capture."""

import select
import socket
import time
from collections import Counter

import numpy as np
import pytest

import kvforensics
from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.analysis.slots.health import pool_health
from kvforensics.check.causes import CAUSES
from kvforensics.check.results import KINDS
from kvforensics.collector.alerts import reporter
from kvforensics.collector.metrics import server
from kvforensics.collector.metrics.cache import REUSE_BUCKETS
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import count
from tests import scenes
from tests.check.histories import History
from tests.live.nodes import local
from tests.live.scraping import scrape
from tests.scenes import A_HAS_LEFT, A, B, arrive, end, on, prefill, read


def timed(engine, events, start=1.7e9):
    for index, event in enumerate(events):
        frame = engine.frame(event)
        for each in frame:
            each.time = start + index * 0.017
        engine.take(frame)


def positions(requests, field):
    return sum(count(np.array(each, np.int64).reshape(-1, 2)) for each in requests[field])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_live_and_offline_agree(cluster, seed):
    node = cluster.node()
    engine = node.engine()
    timed(engine, History(seed, mischief=(0, 0.05, 0.3)[seed % 3]).events)
    slots = node.scrape()
    engine.source.close()
    live = node.scrape()
    capture = kvforensics.open(node.close())
    summary = capture.to_dict()
    requests = capture.requests

    def by(name, *labels):
        series = [each for each in live.samples if each.name == f"kvforensics_{name}" and each.value]
        return {tuple(each.labels[label] for label in labels): each.value for each in series}

    assert by("findings_total", "kind", "cause") == Counter((it["kind"], it["cause"]) for it in summary["findings"])
    assert by("hazards_total", "kind") == Counter((each["kind"],) for each in summary["hazards"])
    assert live("gaps_total") == len(summary["coverage"]["gaps"])
    assert by("requests_total", "verdict") == Counter(zip(requests.verdict))
    for result in ("verified", "unverified", "wrong"):
        assert live("read_positions_total", result=result) == positions(requests, result)
    assert live("fingerprints_total", result="taken") == sum(it["fingerprints"] for it in summary["coverage"]["pools"])
    for health in pool_health(capture.analysis).values():
        figures = health.figures()
        counts, waits, reused = health.census
        pool = {"pool": health.name}
        assert [slots("slots", state=state, **pool) for state in ("held", "unscrubbed", "unobserved")] == [*counts[-1]]
        for bound in REUSE_BUCKETS:
            assert live("slot_reuse_seconds_bucket", le=str(bound), **pool) == reused[waits <= bound].sum()
        assert live("slot_reuse_seconds_sum", **pool) == pytest.approx((waits * reused).sum())
        if capture.gaps.empty:  # the analysis also leaves out requests that meet a gap later
            assert live("prompt_tokens_total", **pool) == figures.prompt_tokens
            assert live("hit_tokens_total", **pool) == (figures.hit_tokens or 0)


def test_counts_are_right_and_go_on_through_rotations(cluster):
    node = cluster.node()
    engine = node.engine()
    hit = [arrive("hit", [*A, 1, 2]), on("share", "hit", 0, 4)]
    skipped = Event(Kind.SKIPPED, pool=1, stop=7)
    grow = Event(Kind.GROW, pool=1, runs=np.array([[8, 12]]), numbers=np.array([2]))
    stages = [
        [scenes.pool(context_length=999), *prefill("a", A, 0), scenes.fingerprint(0, A), on("release", "a", 0, 4)],
        [end("a"), skipped, *hit],
        [on("alloc", "hit", 4, 8), read("hit", 0, 4), on("release", "hit", 0, 8), end("hit")],
        [*prefill("b", B, 0), scenes.fingerprint(0, B), grow, arrive("c", A), read("c", 0, 4)],
        [read("c", 0, 4), end("c")],
    ]
    for index, stage in enumerate(stages):
        timed(engine, stage, 1.7e9 + 20 * index)
        node.pipeline.rotate()
    live = node.scrape()
    assert (live("rotations_total"), live("findings_total"), live("hazards_total"), live("gaps_total")) == (5, 1, 1, 0)
    assert (live("prompt_tokens_total"), live("hit_tokens_total")) == (14, 4)
    assert [live("fingerprints_total", result=each) for each in ("taken", "skipped")] == [8, 7]
    assert [live("slot_reuse_seconds_bucket", le=bound) for bound in ("10.0", "30.0", "+Inf")] == [0, 4, 4]
    assert [live("slots", state=each) for each in ("held", "unscrubbed", "empty")] == [8, 0, 56]
    assert [live("requests_total", verdict=each) for each in ("clean", "leak", "no reads")] == [2, 1, 0]
    assert len(node.findings()) == 1


def test_a_shared_prefix_is_one_hazard_through_rotations(cluster):
    node = cluster.node()
    engine = node.engine()
    engine.run(scenes.A_HAS_LEFT)
    for name in ("b", "c", "d"):
        engine.run([arrive(name, A, name), on("share", name, 0, 4), read(name, 0, 4), on("release", name, 0, 4)])
        node.pipeline.rotate()
    live = node.scrape()
    assert (live("hazards_total"), live("shared_prefix_hits_total", kind="cross-tenant-hit")) == (1, 3)


def test_counters_start_at_zero_and_no_label_is_a_users(cluster):
    node = cluster.node()
    before = node.scrape()
    assert {before("findings_total", kind=kind, cause=cause) for kind in KINDS for cause in CAUSES} == {0}
    assert set(reporter.HAZARDS) == set(HAZARDS) and before("hazards_total", kind="short-transfer") == 0
    assert (before("gaps_total"), before("last_finding_age_seconds")) == (0, None)
    pool = 'a"b\n{c}\\'
    node.engine().run(scenes.named("secret-a", "secret-b", "secret-tenant", pool))
    after = node.scrape()
    assert "secret" not in after.text and after("prompt_tokens_total", pool=pool) == 4
    assert after("last_finding_age_seconds", kind="foreign-read", cause="stale-pointer") >= 0


def test_engines_that_come_and_go_leave_a_bounded_number_of_series(cluster):
    node = cluster.node()
    for _ in range(40):
        node.engine().run(A_HAS_LEFT).source.close()
    live = node.scrape()
    assert (live("requests_total"), live("prompt_tokens_total"), live("slots")) == (40, 16 * 4, None)


def test_a_stuck_loop_shows_as_lag(cluster):
    node = cluster.node()
    node.turn()
    time.sleep(0.2)
    assert scrape(node.options.metrics.port)("lag_seconds") >= 0.2


def test_a_busy_port_is_a_warning_and_is_tried_again(cluster):
    with socket.create_server(address := local()):
        node = cluster.node(metrics=address)
        node.engine().run(scenes.incident())
        [warning] = cluster.until(lambda: node.lines("warning"))
    assert warning["kind"] == "port" and f"{address} for --metrics (Address already in use)" in warning["message"]
    assert node.scrape()("findings_total") == 1


def test_a_client_that_says_nothing_or_nonsense_keeps_no_other_out(cluster, capfd):
    node = cluster.node()
    with socket.create_connection(node.options.metrics), socket.create_connection(node.options.metrics) as other:
        other.sendall(b"\x16\x03\x01 nonsense\r\n\r\n")
        other.recv(1)
        assert node.scrape()("recording") == 1
    assert not capfd.readouterr().err


def test_a_client_past_the_limit_waits_for_its_turn(cluster, monkeypatch):
    monkeypatch.setattr(server, "_MAX_CLIENTS", 1)
    monkeypatch.setattr(server, "_CLIENT_TIMEOUT_SECONDS", 600)
    address = cluster.node().options.metrics
    with socket.create_connection(address) as idle, socket.create_connection(address, timeout=30) as waiting:
        waiting.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert not select.select([waiting], [], [], 0.2)[0]
        idle.close()
        assert waiting.recv(12) == b"HTTP/1.0 200"
