"""Public bug reports, retold as events in reports/. The right answers, in expected.json, are model-labelled."""

import json
from pathlib import Path

import pytest

from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events.public_events import PublicEventParser
from tests.check.test_checkpoint import Restarting
from tests.check.test_twin import both_ways  # noqa: F401
from tests.support import found, imported

REPORTS = Path(__file__).parent / "reports"
EXPECTED = json.loads((REPORTS / "expected.json").read_text())
FIRST_TIME = 1_798_190_000  # each line's time is this and its number


def events_of(name):
    return [json.loads(line) for line in (REPORTS / name).read_text().splitlines()]


def test_every_report_has_an_answer():
    assert {path.name for path in REPORTS.glob("*.jsonl")} == set(EXPECTED)


@pytest.mark.slow
@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("name", EXPECTED)
def test_report(tmp_path, name):
    expected = EXPECTED[name]
    capture = imported(tmp_path, events_of(name))
    assert capture.verdict == expected["verdict"]
    if "hazards" in expected:
        assert capture.hazards.kind.tolist() == expected["hazards"]
    findings = [expected, *expected.get("other_findings", [])] if "kind" in expected else []
    fields = ("kind", "cause", "reader", "writer", "positions")
    assert found(capture) == [tuple(each[field] for field in fields) for each in findings]
    for finding in capture.to_dict()["findings"][:1]:
        assert finding == finding | {key: expected[key] for key in ("token_count", "recurrent") if key in expected}
        if "witness_lines" in expected:
            copies = [line for line in finding["witness"] if "from_pool" in line]
            assert [line["time"] - FIRST_TIME for line in copies] == expected["witness_lines"]


def witnesses(events, restart_after=None):
    """Each finding's kind and cause, and the times of the copies and hits in its witness."""
    run = Restarting()
    source = SourceIngest(run.ingest, {})
    vocabulary = PublicEventParser()
    for number, event in enumerate(events, 1):
        for each in vocabulary.translate(event):
            source.feed(each)
        if number == restart_after:
            run.restart()
    return {
        (finding.kind, finding.cause, line.role, run.moments[line.seq - 1][-1])
        for finding in run.checker.results().findings.values()
        for line in finding.witness
        if line.role in ("miscopied", "underfilled", "relayed", "matched", "copied", "read")
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, expected in EXPECTED.items() if "kind" in expected])
def test_a_finding_and_its_witness_survive_a_checkpoint_at_any_line(name):
    events = events_of(name)
    whole = witnesses(events)
    first_wrong_read = min(time for _, _, role, time in whole if role == "read") - FIRST_TIME
    for line in range(1, int(first_wrong_read)):
        assert witnesses(events, line) == whole, f"after line {line}"
