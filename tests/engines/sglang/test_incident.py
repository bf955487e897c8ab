"""The GLM-5.3 incident, and the late write, on unmodified prefill and decode servers with real Mooncake."""

import json
from collections import defaultdict
from datetime import timedelta

import pytest

import kvforensics
from tests.engines.sglang import scenarios
from tests.engines.sglang.servers import isolated
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

READER = "beta-1"


def both_sides(folder):
    return kvforensics.open(*(path.parent for path in sorted(folder.glob("*/*.h5"))))


def steps(folder, side):
    return [json.loads(line) for line in (folder / f"{side}.kv").read_text().splitlines()]


def whose_bytes(folder):
    """By the test's own comparison of KV bytes: who computed what the reader's first step found in its prompt."""
    authors = {None: None}
    for step in steps(folder, "prefill") + steps(folder, "decode"):
        for digest in step["table"][-step["written"] :]:
            authors.setdefault(digest, step["request"])
    first = next(step for step in steps(folder, "decode") if step["request"] == READER)
    positions = defaultdict(set)
    for position, digest in enumerate(first["table"][:-1]):
        positions[authors[digest]].add(position)
    return positions


def by_writer(findings):
    positions = defaultdict(set)
    for _, _, reader, writer, runs in findings:
        assert reader == READER
        positions[writer] |= {position for run in runs for position in range(*run)}
    return positions


@pytest.mark.parametrize("page", [1, pytest.param(16, marks=pytest.mark.core), 64])
def test_the_incident(tmp_path, page):
    replies = isolated(scenarios.incident, tmp_path, "0.5.19", page)
    assert replies[READER]["status"] == 200
    capture = both_sides(tmp_path)
    truth = whose_bytes(tmp_path)
    victim = "delta-1" if page == 64 else "acme-1"  # delta-1 takes over all of acme-1's pages if they are that large
    assert {victim, "cedar-1"} <= set(truth)
    assert by_writer(found(capture)) == truth
    assert capture.gaps.empty

    # One page was sent. Whatever else the prefill pool had in it came along.
    for _, cause, _, _, runs in found(capture):
        assert cause == ("bad-transfer" if runs[-1][1] <= page else "unfilled-page")
    unfilled = capture.findings[capture.findings.cause == "unfilled-page"]
    assert all({"rejected", "short"} <= set(capture.witness(each).role) for each in unfilled.index)
    small = capture.hazards.query("kind == 'pool-smaller-than-context' and pool == 'prefill'")
    assert small.time.item() < capture.findings.first_read.min()
    assert capture.requests.arrived.max() - capture.requests.arrived.min() < timedelta(minutes=30)
    assert capture.lineage(READER).pool.unique().tolist() == ["prefill", "prefill-token", "decode", "decode-token"]

    prefill, decode = (kvforensics.open(tmp_path / side) for side in ("prefill", "decode"))
    assert prefill.verdict == "inconclusive"
    assert prefill.hazards.query("kind == 'short-transfer'").request.tolist() == [READER]
    alone = by_writer(found(decode))
    assert all(alone[writer] <= truth[writer] for writer in alone)
    # Only prefill knows whose KV filled the rest of delta-1's last page of 64: it was cedar-1's.
    known = [victim] if page == 64 else [victim, "cedar-1"]
    assert all(alone[writer] == truth[writer] - set(range(page)) for writer in known)


@pytest.mark.parametrize(("release", "page"), [pytest.param("0.5.22", 1, marks=pytest.mark.core), ("1.0.1", 16)])
def test_the_same_traffic_is_clean_once_fixed(tmp_path, release, page):
    replies = isolated(scenarios.incident, tmp_path, release, page)
    assert {name for name, reply in replies.items() if reply["status"] != 200} == {READER}
    capture = both_sides(tmp_path)
    assert capture.verdict == "clean", capture
    assert capture.requests.request.str.startswith("HEALTH_CHECK").any()
    decode = kvforensics.open(tmp_path / "decode")
    assert (decode.verdict, found(decode)) == ("inconclusive", [])


def test_a_transfer_that_lands_after_its_request_was_aborted(tmp_path):
    assert len(isolated(scenarios.late_write, tmp_path, False)[-1]["output_ids"]) == 30
    capture = both_sides(tmp_path)
    [acmes] = [set(step["table"]) for step in steps(tmp_path, "prefill") if step["request"] == "acme-1"]
    tables = [step["table"] for step in steps(tmp_path, "decode") if step["request"] == READER]
    assert not acmes & set(tables[0]), "the transfer was to land in the middle of the answer"
    assert by_writer(found(capture)) == {"acme-1": {at for at, digest in enumerate(tables[-1]) if digest in acmes}}
    assert [finding[:2] for finding in found(capture)] == [("foreign-read", "late-write")]
    assert {"released", "sent", "landed"} <= set(capture.witness("F1").role)
    assert set(capture.witness("F1").query("role == 'allocated'").by) == {READER}
    assert capture.hazards.query("kind == 'release-during-transfer'").request.tolist() == ["acme-1"]


def test_deferred_release_prevents_it(tmp_path):
    assert len(isolated(scenarios.late_write, tmp_path, True)[-1]["output_ids"]) == 30
    capture = both_sides(tmp_path)
    assert capture.verdict == "clean", capture
    assert set(capture.hazards.kind) == {"pool-smaller-than-context"}
