"""Whose data was read, whom to notify, and the answer for one request."""

import csv
import json

import pytest

import kvforensics
from kvforensics.analysis.tenants.senders import SentText
from kvforensics.cli.main import main
from tests.scenes import arrive, crowd, end, fingerprint, on, pool, prefill, read, write
from tests.support import ROOT, imported

SYSTEM = [1, 2]
DOCUMENT = [3, 4, 5]


def served(name, tokens, start, tenant):
    return [*prefill(name, tokens, start, tenant), on("release", name, start, start + len(tokens)), end(name)]


def leak(acme="acme", beta="beta"):
    """All send one system prompt. acme and cedar go on with one document, and acme with four tokens of its own.

    beta-1 reads the seven that are not its own. delta-2 then hits what beta-1 computed from them.
    """
    events = [pool(slots=128, page=1), *served("acme-1", [*SYSTEM, *DOCUMENT, 6, 7, 8, 9], 0, acme)]
    events += [
        *served("cedar-1", [*SYSTEM, *DOCUMENT, 20], 10, "cedar"),
        *served("delta-1", [*SYSTEM, 30], 20, "delta"),
    ]
    tokens = [*SYSTEM, *range(40, 49)]
    events += [arrive("beta-1", tokens, beta), on("alloc", "beta-1", 30, 41), write("beta-1", 30, 41, step=1)]
    events += [read("beta-1", 0, 9, step=1), end("beta-1")]
    events += [
        arrive("delta-2", tokens, "delta"),
        on("share", "delta-2", 30, 41),
        read("delta-2", 30, 41),
        end("delta-2"),
    ]
    return [event | {"t": 1_700_000_000 + index} for index, event in enumerate(events)]


def statuses(capture):
    return dict(zip(capture.tenants.tenant.fillna("?"), capture.tenants.status, strict=True))


def test_a_system_prompt_a_shared_document_and_private_text_are_told_apart(tmp_path):
    capture = imported(tmp_path, leak())
    columns = ["tenant", "requests", "wrote", "private_tokens", "shared_tokens", "common_tokens"]
    assert capture.exposures[columns].values.tolist() == [
        ["acme", ["acme-1"], True, 4, 3, 0],
        ["cedar", ["cedar-1"], False, 0, 3, 0],
    ]
    assert statuses(capture) == {"acme": "exposed", "cedar": "exposed", "beta": "ruled out", "delta": "ruled out"}
    table = capture.tenants.set_index("tenant")
    assert (table.read_by["cedar"], table.first_read["acme"]) == (["beta"], capture.findings.first_read["F1"])
    assert table.requests_reading_others.to_dict() == {"acme": 0, "cedar": 0, "beta": 1, "delta": 0}
    assert table.requests_served_tainted.to_dict() == {"acme": 0, "cedar": 0, "beta": 0, "delta": 1}


def test_what_the_readers_tenant_sent_in_another_request_discloses_nothing(tmp_path):
    declaration, *events = leak()
    capture = imported(tmp_path, [declaration, *served("beta-0", [*SYSTEM, *DOCUMENT], 60, "beta"), *events])
    assert capture.exposures[["tenant", "private_tokens", "shared_tokens", "common_tokens"]].values.tolist() == [
        ["acme", 4, 0, 3],
        ["beta", 0, 0, 3],
        ["cedar", 0, 0, 3],
    ]
    assert (statuses(capture)["acme"], statuses(capture)["cedar"]) == ("exposed", "ruled out")


@pytest.mark.parametrize("when", [{}, {"t": 1_700_000_999}])
def test_a_reader_that_sends_back_what_it_read_does_not_clear_its_victim(tmp_path, when):
    pasted = [event | when for event in served("beta-2", [*SYSTEM, *DOCUMENT, 6, 7, 8, 9], 60, "beta")]
    capture = imported(tmp_path, [*leak(), *pasted])
    assert statuses(capture) == {"acme": "exposed", "cedar": "exposed", "beta": "ruled out", "delta": "ruled out"}
    assert capture.tenants.set_index("tenant").private_tokens["acme"] == 4
    assert imported(tmp_path / "again", [*leak(), *pasted]).explain("acme-1").outcomes == ["was-read"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "status"), [("-", "possibly exposed"), ("NULL", "possibly exposed"), ("acme ", "exposed")]
)
def test_a_dash_in_a_log_is_no_tenant_and_spaces_make_no_other(tmp_path, cell, status):
    imported(tmp_path, [*leak(acme=None), *served("acme-2", [77], 60, None)])
    (tmp_path / "log.csv").write_text(f'request,tenant\nacme-1,"{cell}"\nacme-2,acme\n')
    assert statuses(kvforensics.open(tmp_path / "capture", tenants=tmp_path / "log.csv"))["acme"] == status


def test_nor_does_one_whose_answer_repeats_what_it_read(tmp_path):
    secret = [6, 7, 8, 9]
    events = [pool(page=1), *served("acme-1", [*SYSTEM, *secret], 0, "acme"), arrive("b", SYSTEM, "beta")]
    events += [{"event": "tokens", "request": "b", "at": 2, "tokens": [50] * 4}, read("b", 0, 6)]
    events += [{"event": "tokens", "request": "b", "at": 2, "tokens": secret}, end("b")]
    assert statuses(imported(tmp_path, events)) == {"acme": "exposed", "beta": "ruled out"}


@pytest.mark.parametrize("rows", ["a-2,acme", "a-2,acme\ndup,gamma", "a-2,acme\ndup,gamma\ndup,acme"])
def test_an_exposed_credential_that_the_log_does_not_name_may_be_any_tenants(tmp_path, rows):
    first, second, gammas = (f"credential-0000-{digit * 16}" for digit in "123")
    events = [pool(), *served("dup", [1, 2], 0, first), *served("a-2", [3], 4, second), *served("g", [4], 8, gammas)]
    events[-6]["client_id"] = "dup"
    imported(tmp_path, [*events, arrive("b", [7, 8], "beta"), read("b", 0, 2)])
    (tmp_path / "log.csv").write_text(f"request,tenant\n{rows}\n")
    found = statuses(kvforensics.open(tmp_path / "capture", tenants=tmp_path / "log.csv"))
    assert (found[first], found["acme"], found.get("gamma")) == ("exposed", "possibly exposed", None)


def test_text_that_only_the_readers_own_tenant_sent_is_still_exposed(tmp_path):
    [row] = imported(tmp_path, leak(beta="acme")).tenants.query("tenant == 'acme'").to_dict("records")
    assert (row["status"], row["private_tokens"], row["read_by"]) == ("exposed", 4, ["acme"])


CORRUPT = [*prefill("x", [9], 60, "delta"), fingerprint(60, [5]), fingerprint(60, [6]), read("x", 60, 61)]


@pytest.mark.parametrize(
    ("events", "why"),
    [
        ([*leak(), {"event": "gap", "why": "lost"}], "1 gap"),
        ([*leak(), *CORRUPT], "no known write"),
        (leak(acme=None), "of no known tenant"),
    ],
)
def test_nobody_is_ruled_out_while_a_read_is_unaccounted_for(tmp_path, events, why):
    capture = imported(tmp_path, events)
    assert "ruled out" not in statuses(capture).values()
    assert why in capture.tenants.set_index("tenant").why["delta"]
    unattributed = capture.tenants.query("status == 'unattributed'")
    assert (unattributed.private_tokens + unattributed.unknown_tokens).tolist() == {"1": [], "n": [1], "o": [7]}[why[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_id", "outcomes", "status"),
    [
        ("beta-1", ["read-another"], 1),
        ("delta-2", ["read-wrong"], 1),
        ("acme-1", ["was-read"], 1),
        ("cedar-1", ["was-read"], 1),
        ("delta-1", ["clean"], 0),
        ("never", ["not-recorded"], 3),
    ],
)
def test_each_answer_for_one_request(tmp_path, capsys, request_id, outcomes, status):
    imported(tmp_path, leak())
    assert main(["explain", request_id, str(tmp_path / "capture"), "--json"]) == status
    answer = json.loads(capsys.readouterr().out)
    assert (answer["outcomes"], bool(answer["findings"])) == (outcomes, status == 1)


def test_a_request_whose_own_reads_were_right_is_not_clean_beside_a_gap(tmp_path):
    explanation = imported(tmp_path, [*leak(), {"event": "gap", "why": "lost"}]).explain("delta-1")
    assert explanation.outcomes == ["unverified"]
    assert "Whether others read its KV is open: the capture has 1 gap." in repr(explanation)


def test_the_incident_across_both_pools():
    capture = kvforensics.open(*(ROOT / "captures/incident-0.5.19").iterdir())
    assert capture.explain("beta-1").outcomes == ["read-another", "read-wrong"]
    assert [each["pools"] for each in capture.explain("beta-1").to_dict()["requests"]] == [["decode"], ["prefill"]]
    assert "beta-1 (beta) read 252 tokens of acme-1 (acme)" in repr(capture.explain("acme-1"))
    assert statuses(capture)["acme"] == "exposed"


def test_a_gateways_log_gives_tenants_and_finds_retries(tmp_path, capsys):
    imported(tmp_path, [event | {"tenant": None} if event["event"] == "request" else event for event in leak()])
    rows = [
        "Ticket;Attempt;Tenant",
        "g1;acme-1;007",
        "g2;lost;b",
        "g2;beta-1;b",
        "g3;delta-1;d",
        "g4;delta-1;e",
        "g5;old;z",
    ]
    (tmp_path / "log.csv").write_text("\n".join(rows))
    columns = {"gateway_id": "Ticket", "request": "Attempt"}
    capture = kvforensics.open(tmp_path / "capture", tenants=tmp_path / "log.csv", columns=columns)
    assert capture.requests.tenant.fillna("?").tolist() == ["007", "?", "?", "b", "?"]
    assert (statuses(capture)["007"], statuses(capture)["z"]) == ("exposed", "unobserved")
    retried = capture.explain("g2").to_dict()
    assert (retried["outcomes"], retried["not_recorded"]) == (["read-another", "not-recorded"], ["lost"])

    options = [f"--tenants={tmp_path / 'log.csv'}", "--column=gateway_id=Ticket", "--column=request=Attempt"]
    assert main(["analyze", str(tmp_path / "capture"), *options]) == 1
    said = capsys.readouterr().out
    assert "beta-1 (b) read 7 tokens of acme-1 (007)" in said
    assert " ".join(options) in said.splitlines()[-1]


def test_an_id_that_vllm_was_given_is_found_without_its_prefix(tmp_path):
    capture = imported(tmp_path, [pool(), *served("chatcmpl-77", [1], 0, None)])
    (tmp_path / "log.jsonl").write_text('{"request_id": "77", "tenant": "acme"}\n')
    assert capture.explain("77").outcomes == ["clean"]
    assert kvforensics.open(tmp_path / "capture", tenants=tmp_path / "log.jsonl").requests.tenant.item() == "acme"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "md"])
@pytest.mark.parametrize(
    ("tenant", "fact"),
    [
        ("acme", "its prompt or answer was read"),
        ("beta", "it read another request's data"),
        ("delta", "it was served data"),
    ],
)
def test_an_export_names_no_other_tenant(tmp_path, suffix, tenant, fact):
    imported(tmp_path, leak())
    assert main(["tenants", str(tmp_path / "capture"), "--export", tenant, "-o", str(tmp_path / f"out.{suffix}")]) == 0
    text = (tmp_path / f"out.{suffix}").read_text()
    assert fact in text and "another tenant" in text
    assert [other for other in ("acme", "beta", "cedar", "delta") if other in text] == [tenant]


def test_names_stay_text(tmp_path, capsys):
    name = "=1+1|<script>\x1b[2J"
    tenant = "$x^$\x1b[31m"
    capture = imported(tmp_path, json.loads(json.dumps(leak(acme=tenant)).replace('"acme-1"', json.dumps(name))))
    for suffix in ("csv", "md"):
        kvforensics.export_tenant(capture, tenant, tmp_path / f"out.{suffix}")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        [_, row] = csv.DictReader(file)
    assert (row["your_request"], row["tokens"]) == ("'=1+1|<script>\\x1b[2J", "7")
    assert "\\|\\<script\\>" in (tmp_path / "out.md").read_text()
    assert "\\$x^\\$" in (tmp_path / "out.md").read_text()
    assert (main(["tenants", str(tmp_path / "capture")]), main(["explain", name, str(tmp_path / "capture")])) == (0, 1)
    assert "\x1b" not in capsys.readouterr().out


def test_a_finding_is_compared_only_with_requests_that_may_share_its_text(tmp_path, monkeypatch):
    capture = imported(tmp_path, crowd(40, writers=40))
    comparisons = []
    counts = SentText.counts
    monkeypatch.setattr(SentText, "counts", lambda text: comparisons.append(1) or counts(text))
    assert capture.exposures.requests.tolist() == [[f"w{index}"] for index in range(40)]
    assert len(comparisons) == 2 * 40  # for its tokens, and for its list of requests
