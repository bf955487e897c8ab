"""The same faults and the same legal traffic, held to the same assertions, on every real engine."""

import importlib

import pytest

import kvforensics
from tests.analysis.redaction.rig import shapes
from tests.engines.conformance import cases
from tests.privacy import unlisted
from tests.support import cli, found

pytestmark = pytest.mark.engine

ENGINES = {"transformers": [], "sglang": [pytest.mark.sglang], "vllm": [pytest.mark.vllm]}
HARMLESS = {"cross-tenant-hit", "pool-smaller-than-context"}


def on_every_engine(core=()):
    engines = [
        pytest.param(name, marks=[*marks, pytest.mark.core] if name in core else marks)
        for name, marks in ENGINES.items()
    ]
    return pytest.mark.parametrize("driver", engines, indirect=True)


@pytest.fixture
def driver(request):
    return importlib.import_module(f"tests.engines.{request.param}.conformance")


def serve(driver, folder, script):
    """What the engine says and the capture, once each request is known to have ended as the script has it."""
    served = driver.serve(folder, script)
    requests = [request for requests in script.rounds for request in requests]
    lengths = {name: len(answer) for name, answer in served.answers.items()}
    assert lengths == {each.name: each.new for each in requests if each.aborted_after is None}
    assert set(served.aborted) == {each.name for each in requests if each.aborted_after is not None}
    assert unlisted(served.capture) == set(), "docs/privacy.md is to list all that a default capture stores"
    return served, kvforensics.open(served.capture)


def by_request(capture, column):
    return dict(zip(capture.requests.request, capture.requests[column], strict=True))


@on_every_engine(core=["transformers"])
def test_planted_faults_are_found_exactly(driver, tmp_path):
    served, capture = serve(driver, tmp_path, cases.FAULTS)

    assert served.answers["stale-reader"] != served.answers["stale-control"], "the row was to reach the kernel"
    assert found(capture) == cases.FINDINGS, capture
    assert capture.verdict == "leak"
    assert capture.gaps.empty, capture
    assert capture.findings.left_by["F1"] == "stale-writer"
    harmed = {reader: "leak" if kind == "foreign-read" else "corrupt" for kind, _, reader, _, _ in cases.FINDINGS}
    assert by_request(capture, "verdict") == dict.fromkeys(served.answers, "clean") | harmed
    exposed = {name for name, was in by_request(capture, "exposed").items() if was}
    assert exposed == {writer for _, _, _, writer, _ in cases.FINDINGS if writer}

    copy = kvforensics.open(kvforensics.export_redacted(capture, tmp_path / "redacted", capture.findings.index))
    assert shapes(copy) == shapes(capture)
    assert len(copy.requests) < len(capture.requests)
    [report] = kvforensics.postmortem(capture, tmp_path / "report.html")
    assert all(f'<td class="w">{cause}</td>' in report.read_text() for _, cause, *_ in cases.FINDINGS)


@on_every_engine()
def test_legal_traffic_is_clean(driver, tmp_path):
    served, capture = serve(driver, tmp_path, cases.LEGAL)

    assert {name: served.hits.get(name) for name in cases.HITS} == cases.HITS
    assert list(served.answers)[:2] == ["prefix-live", "prefix-writer"], "the writer was to be running still"
    assert "long" in served.chunked
    assert set(served.preempted) & {each.name for each in cases.CROWD}

    assert found(capture) == []
    assert capture.verdict == "clean", capture
    assert set(capture.hazards.kind) <= HARMLESS, capture
    assert capture.to_dict()["coverage"]["witnesses"] == ["tables", "claims", "bytes"]
    statuses = dict.fromkeys(served.answers, "finished") | dict.fromkeys(served.aborted, "aborted")
    assert by_request(capture, "status") == statuses
    assert by_request(capture, "verdict") == dict.fromkeys(statuses, "clean")


@on_every_engine()
def test_with_a_moved_hook_point_the_engine_serves_unrecorded_and_says_why(driver, tmp_path):
    served, capture = serve(driver, tmp_path, cases.MOVED)

    [why] = set(capture.gaps.why)
    assert f"is not supported, as {driver.MOVED_HOOK} has changed; use " in why
    assert f"{why}; the engine goes on unrecorded" in served.errors
    assert (capture.verdict, found(capture)) == ("inconclusive", [])
    assert cli("analyze", served.capture).returncode == 3
