import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kvforensics
from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.cli.main import main
from tests.fix_scenes import GAP, both, hit_across_tenants, reproducer
from tests.scenes import HOSTILE, named
from tests.support import imported

LEAK = reproducer(True)
CLEAN = reproducer(False)
RISKY = [*CLEAN, *hit_across_tenants()]
COMPARE = ["compare", "before/capture", "after/capture"]
FIXED = "fixed: foreign read, caused by an unfilled page (F1)"
NO_HIT = "no hazard cross-tenant-hit"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def junit():
    """What became of each test case, after checking the totals against them."""
    [suite] = ElementTree.parse("results.xml").getroot()
    cases = {case.get("name"): next((each.tag for each in case), "passed") for case in suite}
    totals = [len(cases), *map(list(cases.values()).count, ("failure", "error", "skipped"))]
    assert [int(suite.get(key)) for key in ("tests", "failures", "errors", "skipped")] == totals
    return cases


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "outcome", "status", "not_passed"),
    [
        (LEAK, CLEAN, "fixed", 0, {}),
        (CLEAN, CLEAN, "clean", 0, {}),
        (LEAK, LEAK, "not fixed", 1, {FIXED: "failure"}),
        (CLEAN, LEAK, "regressed", 1, {"no new fault": "failure"}),
        (
            LEAK,
            [*CLEAN, GAP],
            "coverage lost",
            1,
            {FIXED: "error", "no new fault": "skipped", "no coverage lost": "failure", "all was observed": "error"},
        ),
        (LEAK, reproducer(False, reader="c"), "inconclusive", 3, {FIXED: "error"}),
        ([*CLEAN, GAP], [*CLEAN, GAP], "inconclusive", 3, {"no new fault": "skipped", "all was observed": "error"}),
    ],
)
def test_compare_exits_with_the_outcome(tmp_path, capsys, before, after, outcome, status, not_passed):
    comparison = kvforensics.compare(*both(tmp_path, before, after))
    assert main(COMPARE) == status
    assert capsys.readouterr().out.startswith(f"{outcome.upper()}  ")
    assert main([*COMPARE, "--json", "--junit", "results.xml"]) == status
    assert json.loads(capsys.readouterr().out) == comparison.to_dict()
    always = ["no new fault", "no coverage lost", "all was observed"]
    names = [*always, FIXED] if before is LEAK else always
    assert junit() == dict.fromkeys(names, "passed") | not_passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "status", "reads", "observed", "hazard"),
    [
        (CLEAN, 0, "passed", "passed", "passed"),
        (LEAK, 1, "failure", "passed", "passed"),
        (RISKY, 1, "passed", "passed", "failure"),
        ([*CLEAN, GAP], 3, "skipped", "error", "skipped"),
        ([*RISKY, GAP], 1, "skipped", "error", "failure"),
        ([*LEAK, GAP], 1, "failure", "error", "skipped"),
    ],
)
def test_analyze_passes_only_what_was_observed(tmp_path, events, status, reads, observed, hazard):
    imported(tmp_path, events)
    assert main(["analyze", "capture", "--fail-on", "cross-tenant-hit", "--junit", "results.xml"]) == status
    assert junit() == {"every read was right": reads, "all was observed": observed, NO_HIT: hazard}
    assert Path("results.xml").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ([], 0),
        (["--fail-on=double-release"], 0),
        (["--fail-on=any"], 1),
        (["--fail-on=double-release, cross-tenant-hit"], 1),
        (["--fail-on=cross-tenant-hit", "--fail-on=double-release"], 1),
    ],
)
def test_only_the_hazards_named_fail_and_the_verdict_stays(tmp_path, capsys, options, status):
    imported(tmp_path, RISKY)
    assert main(["analyze", "capture", "--json", *options]) == status
    printed = capsys.readouterr()
    assert json.loads(printed.out)["verdict"] == "clean"
    assert ("failed by --fail-on: 1 x cross-tenant-hit" in printed.err) == bool(status)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after", "status"), [(RISKY, CLEAN, 0), (RISKY, RISKY, 1)])
def test_compare_fails_on_the_hazards_of_after(tmp_path, before, after, status):
    both(tmp_path, before, after)
    assert main([*COMPARE, "--fail-on", "any", "--junit", "results.xml"]) == status
    hazards = {name: state for name, state in junit().items() if name.startswith("no hazard")}
    assert hazards == {f"no hazard {kind}": "passed" for kind in HAZARDS} | {NO_HIT: ["passed", "failure"][status]}


@pytest.mark.slow
@pytest.mark.parametrize("command", [COMPARE, ["analyze", "after/capture"]], ids=["compare", "analyze"])
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((name, name) for name in [*HOSTILE[:3], "]]></error><testcase name='x'/>&x;"]),
        ("a\x1b[2J\nb\ufffe", "a\\x1b[2J\\nb\ufffd"),
    ],
)
def test_names_stay_text_in_junit(tmp_path, capsys, command, name, shown):
    both(tmp_path, CLEAN, named(name, "b", name, name))
    assert main([*command, "--junit", "results.xml"]) == 1
    assert len(junit()) == (3 if command is COMPARE else 2)
    error = ElementTree.parse("results.xml").find(".//error")
    assert error.get("message") == error.text.splitlines()[0] == shown
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare nowhere after/capture", "nowhere does not exist"),
        ("compare before/capture nowhere", "nowhere does not exist"),
        ("compare before/capture empty", "holds no .h5 file"),
        ("compare before/capture after/events.jsonl", "run `kvforensics import`"),
        ("compare before before/capture", "on both sides"),
        ("compare before after --fail-on cross-tenant", "knows no hazard 'cross-tenant'"),
        ("analyze after/capture --fail-on any,", "knows no hazard ''"),
        ("analyze after/capture --junit empty", "cannot write empty"),
        ("compare before after --junit before/capture/segment-000001.h5", "a part of the capture"),
        ("analyze after/capture --junit before/capture/segment-000001.h5", "the name of a capture's file"),
        ("analyze after/capture --junit before/capture/MANIFEST.sha256", "the name of a capture's file"),
    ],
)
def test_bad_input_is_named_and_the_evidence_is_untouched(tmp_path, capsys, arguments, message):
    both(tmp_path, LEAK, CLEAN)
    Path("empty").mkdir()
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert kvforensics.verify("before/capture")["state"] == "intact"
