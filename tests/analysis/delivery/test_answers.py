"""Each command tells a contained finding from a delivered one."""

import json

import pytest

import kvforensics
from kvforensics.analysis.reveal.surfacing import check_surfaced
from kvforensics.cli.main import main
from tests.analysis.delivery.rig import B_LEAVES, B_READS_A, STOP_B, output, recorded
from tests.scenes import A, arrive, end, on, pool, prefill, read

CONTAINED = [*B_READS_A, STOP_B, *B_LEAVES]
E_READS_D = [
    *prefill("d", [5, 6, 7, 8], 20, "delta"),
    on("release", "d", 20, 24),
    end("d"),
    arrive("e", [9] * 4, "beta"),
    read("e", 20, 24),
    output("e", tokens=(3, 4), contained=False),
    end("e"),
]
WITHOUT_A_FINDING = [
    *prefill("s", [1, 2], 30, "cedar"),
    output("s", "unchecked", "collector-late", (0, 2)),
    output("s", reason="changed-kv", tokens=(2, 3), contained=True),
    end("s"),
]


@pytest.fixture(scope="module")
def contained(tmp_path_factory):
    return kvforensics.open(recorded(tmp_path_factory.mktemp("contained"), CONTAINED))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return kvforensics.open(recorded(tmp_path_factory.mktemp("mixed"), [*CONTAINED, *E_READS_D, *WITHOUT_A_FINDING]))


def statuses(capture):
    return capture.tenants.set_index("tenant").status.to_dict()


def test_a_contained_leak_is_still_a_leak(contained, mixed, tmp_path, capsys):
    junit = tmp_path / "junit.xml"
    assert main(["analyze", str(contained.paths[0]), "--junit", str(junit)]) == 1
    first_line = capsys.readouterr().out.splitlines()[0]
    assert first_line == "LEAK  1 response read another tenant's KV; contained by the guard, none delivered"
    assert 'name="no wrong read was delivered" />' in junit.read_text()
    assert main(["analyze", str(mixed.paths[0]), "--junit", str(junit)]) == 1
    assert capsys.readouterr().out.splitlines()[0].endswith("; 1 contained by the guard, 1 delivered")
    assert '<failure message="F2: e (beta) read' in junit.read_text()


def test_stops_without_a_finding_and_unchecked_tokens_are_shown(mixed):
    assert "1 request stopped with no finding: its KV changed while it was in use (s, " in repr(mixed)
    assert "(s, output tokens 0 to 1 left unchecked)" in repr(mixed)
    assert "stopped with no finding" in mixed._repr_html_()
    stops = json.loads(json.dumps(mixed.to_dict()))["guard"]["stopped"]
    assert [(stop["request"], stop["too_late"]) for stop in stops] == [("b", False), ("e", True), ("s", False)]
    answer = mixed.explain("s")
    assert repr(answer).splitlines()[0].endswith("; the guard stopped it")
    assert [each["tokens"] for each in answer.to_dict()["outputs"]] == [[0, 2], [2, 3]]


def test_explain_says_it_of_the_reader_and_of_the_writer(mixed):
    answers = {name: mixed.explain(name).to_dict() for name in "abde"}
    assert [answer["outcomes"] for answer in answers.values()] == [["was-read"], ["read-another"]] * 2
    assert [answer["contained"] for answer in answers.values()] == [["was-read"], ["read-another"], [], []]


def test_contained_is_neither_exposed_nor_ruled_out(mixed, tmp_path):
    assert statuses(mixed) == {"delta": "exposed", "acme": "contained", "beta": "ruled out", "cedar": "ruled out"}
    acme = mixed.tenants.set_index("tenant").loc["acme"]
    assert (acme.requests_exposed, acme.requests_contained, acme.private_tokens) == (0, 1, 4)
    letters = {}
    for tenant in statuses(mixed):
        kvforensics.export_tenant(mixed, tenant, tmp_path / "letter.md")
        letters[tenant] = (tmp_path / "letter.md").read_text()
    assert "**Contained**" in letters["acme"] and "beta" not in letters["acme"]
    assert "stopped" not in letters["delta"]
    assert "you got an error, and no answer computed from that data | b |" in letters["beta"]
    assert "| it read another request's data | e |" in letters["beta"]
    assert "it was stopped after 2 output tokens" in letters["cedar"]


def test_one_delivered_read_exposes_a_tenant(tmp_path):
    another = [arrive("e", [9] * 4, "beta"), read("e", 0, 4), end("e")]
    capture = kvforensics.open(recorded(tmp_path, [*CONTAINED, *another]))
    assert capture.findings.contained.tolist() == [True, False]
    assert statuses(capture)["acme"] == "exposed"
    assert capture.explain("a").to_dict()["contained"] == []


def test_a_gap_on_the_victims_kv_keeps_it_in_doubt(tmp_path):
    before = [pool("other"), *prefill("a0", A, 0, "acme", pool="other"), end("a0")]
    gap = {"event": "gap", "why": "a test", "pool": "other"}
    capture = kvforensics.open(recorded(tmp_path, [*before, gap, *CONTAINED]))
    assert capture.findings.contained.tolist() == [True]
    assert statuses(capture)["acme"] == "possibly exposed"
    assert "unverified" in capture.explain("a").outcomes


def test_a_contained_read_of_a_nameless_request_rules_nobody_out(tmp_path):
    events = [each | {"tenant": "null"} if each.get("tenant") == "acme" else each for each in CONTAINED]
    assert statuses(kvforensics.open(recorded(tmp_path, events))) == {"null": "contained", "beta": "possibly exposed"}


def test_an_altered_capture_contains_nothing(tmp_path):
    manifest = recorded(tmp_path, CONTAINED) / "MANIFEST.sha256"
    manifest.write_text("0" * 64 + manifest.read_text()[64:])
    assert kvforensics.open(tmp_path).findings.contained.tolist() == [False]


def test_contained_is_not_fixed(contained, mixed):
    comparison = kvforensics.compare(mixed, contained)
    assert comparison.outcome == "not fixed"
    assert "the guard contained that, which does not fix it" in repr(comparison)
    assert [comparison.to_dict()[side]["contained"] for side in ("before", "after")] == [1, 1]


def test_scope_marks_what_the_capture_proves_contained(mixed, tmp_path):
    (tmp_path / "log.csv").write_text("request,tenant\nb,beta\nx,beta\n")
    scope = kvforensics.scope(tmp_path / "log.csv", mixed, where="true")
    assert scope.proved.contained.tolist() == [True, False]
    assert "2 findings, 1 contained by the guard" in repr(scope)
    assert scope.estimated_responses.request.tolist() == ["x"]


def test_tokens_that_the_guard_held_back_did_not_surface(contained):
    assert check_surfaced(contained.analysis.finding("F1"), None, None).verdict == "no"


@pytest.mark.slow
def test_the_postmortem_says_what_was_delivered(contained, mixed, tmp_path):
    def report(capture, **options):
        return kvforensics.postmortem(capture, tmp_path / "report.md", **options)[0].read_text()

    text = report(contained)
    assert text.startswith("# Postmortem: Contained KV-cache leak")
    for part in ("Read, but contained: acme.", "**Guard**, for b: stopped before its first", "Keep the guard on"):
        assert part in text
    assert "contained by the guard, none delivered" in report(contained, redact=True)
    text = report(mixed)
    assert text.startswith("# Postmortem: KV-cache leak")
    assert "is not shown to have contained e (beta)" in text
    assert "| contained |" in text and "| **delivered** |" in text
