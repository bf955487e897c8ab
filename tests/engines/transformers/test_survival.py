"""Kills, crashes and hook points that have moved: the capture opens and says so, and the engine is not harmed."""

import json
import os
import signal

import pytest

import kvforensics
from tests.engines.transformers.plans import captured, command, request, served, traffic
from tests.engines.transformers.test_faults import STALE_ROW
from tests.engines.transformers.test_legal import SCENARIOS, TIGHT
from tests.support import CLI, ROOT, cli, collector_of, found, started, wait_for

pytestmark = pytest.mark.engine

LEAK = [("foreign-read", "stale-pointer", "reader", "writer", [[0, 16]])]


def test_a_killed_engine_loses_nothing_that_it_had_handed_over(tmp_path):
    plan = STALE_ROW | {"faults": STALE_ROW["faults"] | {"killed": {"step": 9}}}
    process = cli("capture", "-o", tmp_path / "capture", "--", *command(tmp_path, plan))
    capture = kvforensics.open(tmp_path / "capture")
    assert process.returncode == 128 + signal.SIGKILL
    assert "cut short: bystander, reader" in process.stderr
    assert found(capture) == LEAK
    assert capture.requests.status.tolist() == ["finished", "cut short", "cut short"]
    assert capture.requests.verdict.tolist() == ["clean", "inconclusive", "leak"]


def test_the_engine_outlives_a_killed_collector(tmp_path):
    flag = tmp_path / "held"
    plan = STALE_ROW | {"faults": STALE_ROW["faults"] | {"held_up": {"step": 10, "flag": str(flag)}}}
    with started(*CLI, "capture", "-o", tmp_path / "capture", "--", *command(tmp_path, plan)) as process:
        wait_for(flag.exists)
        wait_for(lambda: found(kvforensics.open(tmp_path / "capture")))
        os.kill(collector_of(process.pid), signal.SIGKILL)
        flag.unlink()
        output, errors = process.communicate(timeout=120)
    capture = kvforensics.open(tmp_path / "capture")
    assert process.returncode == 0
    assert json.loads(output) == served(tmp_path, STALE_ROW)
    assert "the capture was not closed" in errors
    assert found(capture) == LEAK
    assert capture.to_dict()["coverage"]["cut_short"] == ["bystander", "reader"]


def test_a_step_that_raises_is_a_gap_that_does_not_quote_the_error(tmp_path):
    capture, _ = captured(tmp_path, {"requests": [request("a", 20, 20)], "faults": {"crashing_step": {"step": 3}}})
    assert capture.verdict == "inconclusive"
    assert "the engine raised RuntimeError" in capture.gaps.why[0]
    assert "secret" not in json.dumps(capture.to_dict())


def test_a_hook_that_fails_is_a_gap_and_accuses_nobody(tmp_path):
    plan = {"requests": [request("a", 20, 20), request("b", 20, 5, turn=12)]}
    capture, engine = captured(tmp_path, plan | {"faults": {"unreadable_inputs": {"step": 3}}})
    assert engine == served(tmp_path, plan)
    assert capture.verdict == "inconclusive"
    assert "the hook on compute_batch failed" in capture.gaps.why[0]
    assert capture.requests.verdict.tolist() == ["inconclusive", "clean"]


def test_every_hook_may_fail_and_the_answers_stay_the_same(tmp_path):
    scenario, count, _, _ = SCENARIOS["hybrid-forks-offload"]
    sharing = {"requests": traffic(60), "batching": TIGHT}
    broken = {"source": str(ROOT / "tests/engines/conformance/operating.py"), "path": str(tmp_path / "broken")}
    gaps = ""
    for name, plan in {"forks": scenario | {"requests": traffic(count)}, "sharing": sharing}.items():
        capture, engine = captured(tmp_path / name, plan | {"faults": {"broken_hooks": broken}})
        assert engine == served(tmp_path / name, plan)
        assert found(capture) == []
        gaps += " ".join(capture.gaps.why)
    failed = set((tmp_path / "broken").read_text().split())
    assert len(failed) >= 15 and all(f"the hook on {method} failed" in gaps for method in failed)
