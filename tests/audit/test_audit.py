"""Whole audits of the toy engine, whose flags say what they must find."""

import json
import signal
import socket

import pytest

import kvforensics
from kvforensics.audit.http_client import ServerAddress
from kvforensics.audit.prompts import PromptBuilder
from tests.audit.rig import TOY, audit, audit_toy, junit, staging
from tests.live.scraping import free_port
from tests.support import CLI, cli, started, wait_for

pytestmark = pytest.mark.slow


def test_an_engine_with_a_prefix_cache(tmp_path):
    xml = tmp_path / "junit.xml"
    run = audit_toy(tmp_path / "audit", "--cache --added 1", "--json", "--junit", xml, "--fail-on", "cross-tenant-hit")
    results = json.loads(run.output)
    assert (run.status, results["verdict"], results["doubts"]) == (1, "clean", []), run.errors
    assert results == run.results and sum(results["requests"].values()) <= 140
    expected = {"freed": "no", "shared": "yes", "shared-writable": "no", "side-channel": "yes", "holds-context": "yes"}
    assert run.sheet.items() >= (expected | {"scrubbed": "not measured", "salts": "not offered"}).items()

    # The toy gives one answer whatever it is asked, and has no way to notice an abort before its first token.
    unreached = {name for name, status in run.scenarios.items() if status == "not reached"}
    assert unreached - {"abort-prefill"} == {"samples", "abort-queued", "preemption"}
    assert "samples" in (tmp_path / "audit/audit.md").read_text()
    cycles = {(each["content"], each["sharing"], each["ending"]) for each in results["life_cycles"] if each["slots"]}
    assert {
        ("answer", "private", "aborted"),
        ("prompt", "cached", "finished"),
        ("prompt", "shared", "finished"),
    } <= cycles
    assert not any(ending == "preempted" for *_, ending in cycles)

    cases = junit(xml)
    assert (cases["no hazard cross-tenant-hit"], cases["every read was right"]) == ("failure", None)
    assert (cases["scenario samples"], cases["scenario page-edges"]) == ("skipped", None)


def test_an_engine_that_scrubs_shares_nothing_and_has_a_small_pool(tmp_path):
    run = audit_toy(tmp_path / "audit", "--scrub --pool 200")
    assert run.status == 0 and run.output.startswith("CLEAN"), run.output + run.errors
    expected = {"scrubbed": "yes", "lingers": "not at all", "freed": "yes", "shared": "no", "side-channel": "no"}
    assert run.sheet.items() >= (expected | {"holds-context": "no"}).items()
    assert run.scenarios["pool-edges"] == "reached"


def test_a_leak_is_shrunk_replayed_and_shown_fixed(tmp_path):
    run = audit_toy(
        tmp_path / "audit", "--unfilled-above 200 --api-key=hunter2", env={"KVFORENSICS_API_KEY": "hunter2"}
    )
    assert run.status == 1 and run.output.startswith("LEAK"), run.output + run.errors
    saved = run.reproducer
    folder = tmp_path / "audit/reproducer"
    requests = [request for sent in saved["rounds"] for request in sent]
    assert (saved["confirmed"], saved["fault"]["kind"]) == ("restarted", "foreign-read")
    assert len(requests) <= 3 and len(requests[-1]["prompt"].split()) > 200
    assert "--api-key=HIDDEN" in saved["commands"][0]
    texts = [file.read_text() for file in (*folder.glob("*.*"), *run.folder.glob("audit.*"))]
    assert not any("hunter2" in text for text in texts)

    for name, flags, status, outcome in (("same", "--unfilled-above 200", 1, "not fixed"), ("fixed", "", 0, "fixed")):
        replay = audit_toy(tmp_path / name, flags, "--replay", folder)
        compared = cli("compare", folder / "capture", tmp_path / name / "capture", "--json")
        assert (replay.status, compared.returncode, json.loads(compared.stdout)["outcome"]) == (status, status, outcome)
        assert kvforensics.open(tmp_path / name / "capture").requests.request.tolist() == [
            request["id"] for request in requests
        ]


def test_a_fault_that_needs_an_abort_keeps_the_abort(tmp_path):
    run = audit_toy(tmp_path / "audit", "--unfilled-after-aborts 1")
    requests = [request for sent in run.reproducer["rounds"] for request in sent]
    assert run.reproducer["confirmed"] == "restarted" and len(requests) <= 4, run.errors
    assert any("abort_after_chunks" in request for request in requests)


def test_staging_is_judged_by_what_this_audit_did(tmp_path):
    with staging(tmp_path / "live", "--unfilled-above 200", "--keep", "8MB") as where:
        first = audit(tmp_path / "first", *where, "--requests", 140, "--flags=--page-size 8 --hf-token abc")
        long_ones = "full-pool,abort-queued,abort-prefill,context-edges"
        second = audit(tmp_path / "second", *where, "--requests", 60, "--skip", long_ones)
    assert (first.status, first.reproducer["confirmed"]) == (1, "warm"), first.errors
    assert first.reproducer["commands"] == [["--page-size", "8", "--hf-token", "HIDDEN"]]
    assert (second.status, second.results["analysis"]["findings"]) == (0, []), second.output + second.errors
    assert second.scenarios["full-pool"] == "skipped"
    released = [each["figures"]["released"] for run in (first, second) for each in run.results["sheet"][:1]]
    assert released[1] < released[0]  # it sent less
    assert kvforensics.open(tmp_path / "first/capture").verdict == "leak"


def test_the_capture_of_another_server_proves_nothing(tmp_path):
    with staging(tmp_path / "one") as one, staging(tmp_path / "other") as other:
        run = audit(tmp_path / "audit", *one[:2], *other[2:])
    assert run.status == 3 and "did not show in the capture" in run.output, run.errors


@pytest.mark.parametrize(
    ("flags", "arguments", "why"),
    [
        ("", ["--requests", 12], "the required scenario shared-prefix did not occur"),
        ("", ["--requests", 45, "--require", "adapters"], "adapters did not occur: the server lists no adapter"),
        ("--die-above 140", [], "stopped answering in the scenario full-pool"),
        ("--break-above 140", [], "every request of 5 rounds failed or hung"),
        ("--drop-ids", [], "did not show in the capture"),
        ("--unrecorded-path /v1/responses", ["--requests", 60], "/v1/responses served a request that did not show"),
    ],
)
def test_what_was_not_tried_or_not_seen_is_inconclusive(tmp_path, flags, arguments, why):
    run = audit_toy(tmp_path / "audit", flags, *arguments)
    assert (run.status, run.results["verdict"]) == (3, "inconclusive"), run.errors
    assert why in " ".join(run.output.split())


def test_an_endpoint_that_is_not_recorded_can_be_skipped(tmp_path):
    flags = "--unrecorded-path /v1/responses --failing-path /v1/messages"
    run = audit_toy(tmp_path / "audit", flags, "--requests", 60, "--skip", "endpoints")
    assert "failed: /v1/messages" in run.output and "/openapi.json" in run.output
    assert run.status == 0 and "not recorded: /v1/responses" in run.output, run.output + run.errors


def test_the_sheet_rules_nothing_out_past_a_gap(tmp_path):
    run = audit_toy(tmp_path / "audit", "--gap", "--requests", 45)
    assert (run.status, run.sheet["holds-context"]) == (3, "yes")
    assert {run.sheet[name] for name in ("freed", "shared", "shared-writable", "side-channel")} == {"not measured"}


def test_a_replay_that_is_all_refused_shows_nothing(tmp_path):
    (saved := tmp_path / "saved.json").write_text(
        json.dumps({"schema": 1, "rounds": [[{"id": "audit-acme-0000001", "new": 999, "prompt": " a"}]]})
    )
    run = audit_toy(tmp_path / "audit", "", "--replay", saved)
    assert (run.status, run.results["doubts"]) == (3, ["no request was served"])


def test_a_replay_on_a_server_that_lacks_an_endpoint_shows_nothing(tmp_path):
    request = {"id": "audit-acme-0000001", "new": 2, "prompt": " a"}
    rounds = [[request], [request | {"id": "audit-beta-0000002", "endpoint": "chat"}]]
    (saved := tmp_path / "saved.json").write_text(json.dumps({"schema": 2, "rounds": rounds}))
    run = audit_toy(tmp_path / "audit", "", "--replay", saved)
    assert run.status == 3 and "audit-beta-0000002 was refused (HTTP 404" in run.output


def test_a_marker_in_an_answer_is_reported_but_is_no_verdict_and_names_stay_text(tmp_path):
    command = [*TOY, "--port", free_port(), "--name", "<img src=x>\x1b[2J", "--blurt", PromptBuilder(0).marker("acme")]
    run = audit(tmp_path / "audit", "--requests", 45, "--", *command)
    assert run.status == 0 and {each["marker_of"] for each in run.results["surfaced"]} == {"acme"}
    page = (run.folder / "audit.md").read_text()
    assert "\x1b" not in run.output + page and "\\<img src=x\\>" in page


def test_no_redirect_is_followed_and_no_proxy_is_used(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        url = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        run = audit_toy(tmp_path / "audit", f"--redirect {url}", env={"http_proxy": url, "no_proxy": ""})
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()
    assert run.status == 2 and "HTTP 307" in run.errors


def test_a_server_that_is_not_the_commands_gets_no_traffic(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        run = audit(tmp_path / "audit", "--", *TOY, "--port", other.getsockname()[1])
    assert run.status == 2 and "already listens" in run.errors and not run.folder.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--no-such-flag", "unrecognized arguments"), ("--api-key k", "KVFORENSICS_API_KEY"), ("--pool 48", "needs 64")],
)
def test_an_engine_that_cannot_be_audited(tmp_path, flags, message):
    run = audit_toy(tmp_path / "audit", flags)
    assert run.status == 2 and message in run.errors


def test_a_cancelled_job_leaves_no_server_of_a_script_running(tmp_path):
    address = ServerAddress("127.0.0.1", free_port())
    script = ["sh", "-c", '"$@" &', "sh", *TOY, "--port", address.port]
    with started(*CLI, "audit", "-o", tmp_path / "audit", "--url", address, "--", *script) as process:
        wait_for(lambda: "sending traffic" in process.stderr.readline() or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    assert not address.is_listening()
    assert len(kvforensics.open(tmp_path / "audit/capture").requests) >= 3
    assert "the audit was interrupted" in json.loads((tmp_path / "audit/audit.json").read_text())["doubts"]


def test_ctrl_c_while_a_reproducer_is_confirmed_loses_nothing(tmp_path):
    command = [*TOY, "--port", free_port(), "--unfilled-above", 100]
    with started(*CLI, "audit", "-o", tmp_path / "audit", "--shrink-seconds", 10, "--", *command) as process:
        wait_for(lambda: "on a new engine" in process.stderr.readline() or process.poll() is not None, 300)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 1
    results = json.loads((tmp_path / "audit/audit.json").read_text())
    assert results["verdict"] == "leak" and results["reproducer"]["confirmed"] in ("warm", "once")


def test_hits_across_tenants_fail_a_job_although_staging_records_no_tenant(tmp_path):
    xml = tmp_path / "junit.xml"
    with staging(tmp_path / "live", "--cache", "--keep", "8MB") as where:
        run = audit(tmp_path / "audit", *where, "--requests", 45, "--fail-on", "cross-tenant-hit", "--junit", xml)
    assert run.status == 1 and "failed by --fail-on: cross-tenant-hit" in run.errors
    assert junit(xml)["no hazard cross-tenant-hit"] == "skipped"
