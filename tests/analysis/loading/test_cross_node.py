"""Nodes that are checked apart, and tell each other only summaries, give what one checker of all events gives."""

import pickle

import pytest

import kvforensics
from kvforensics.analysis.loading import check_plan, node_check
from tests.analysis.loading.rig import FAULTS, Fleet, all_to_all

SHAPES = {
    "a pair": ([("prefill-0", "decode-0")], FAULTS),
    "three to one": (all_to_all(3, 1), FAULTS),
    # One checker has seen the senders close by the time that it turns to a second receiver, and forgotten their bytes.
    "all to all": (all_to_all(3, 3), ("short", "swapped", "garbled")),
    "a chain": ([("a-0", "b-0"), ("b-0", "c-0")], ("short", "swapped")),
    "a ring, and one more": ([("a-0", "b-0"), ("b-0", "a-0"), ("b-0", "c-0")], ("short", "swapped")),
}


def as_one(paths, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(check_plan, "_waves", lambda members, links: [[tuple(members)]])
        return kvforensics.open(*paths)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
@pytest.mark.parametrize("shape", SHAPES)
def test_apart_they_agree_with_one_checker_and_with_the_truth(tmp_path, monkeypatch, shape, seed):
    routes, faults = SHAPES[shape]
    monkeypatch.setattr(node_check, "COMPILED_FROM", 1 if seed == 3 else 10**9)
    fleet = Fleet(tmp_path, routes, 40, seed, faults, faulty=0.3)
    apart, together = kvforensics.open(*fleet.paths), as_one(fleet.paths, monkeypatch)
    assert set(apart.findings.reader) == fleet.harmed != set()
    assert apart.to_dict() == together.to_dict()
    assert apart.requests.equals(together.requests)
    [pools] = [part.pool_names for part in apart.analysis.streams]
    assert apart.analysis.streams[0].transfers(pools).tolist() == together.analysis.streams[0].transfers(pools).tolist()


@pytest.mark.slow
def test_bytes_that_land_unannounced_are_traced_to_their_writer_on_another_node(tmp_path):
    fleet = Fleet(tmp_path, all_to_all(2, 3), 30, faults=["misdirected"], faulty=0.3)
    findings = kvforensics.open(*fleet.paths).findings
    assert set(findings.reader) == fleet.harmed and findings.node.nunique() > 1
    assert [int(each[1:]) for each in findings.writer] == [int(each[1:]) + 1 for each in findings.reader]


@pytest.mark.slow
def test_without_a_fault_each_node_is_read_once_and_no_digest_that_the_receiver_has_travels(tmp_path, monkeypatch):
    fleet, outcomes, run = Fleet(tmp_path, all_to_all(2, 2), 60, faulty=0), [], node_check.run
    monkeypatch.setattr(node_check, "run", lambda *given, **how: outcomes.append(run(*given, **how)) or outcomes[-1])
    assert kvforensics.open(*fleet.paths, trace=False).verdict == "clean"
    summaries = [summary for each in outcomes for summary in each.summaries.values() if summary.pending.size >= 64]
    assert len(outcomes) == 4 and len(summaries) > 30
    assert not any(len(summary.contexts) for summary in summaries)
    assert min(len(pickle.dumps(summary)) for summary in summaries if summary.pending.size >= 128) < 128 * 12
