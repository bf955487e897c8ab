import json
import re
import shutil
import stat

import pytest

import kvforensics
from kvforensics import BadInput, notebook
from kvforensics.cli.main import main
from tests.scenes import named
from tests.support import ROOT, imported

LEAK, CLEAN, INCIDENT = (ROOT / "captures" / name for name in ("demo-leak", "demo-clean", "incident-0.5.19"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lab(*arguments):
    return main(["lab", *map(str, arguments), "--no-start"])


def test_a_private_case_with_seven_notebooks_points_at_the_capture(tmp_path):
    assert lab(LEAK) == 0
    files = list((tmp_path / "case").iterdir())
    assert sorted(file.stem for file in files) == [
        *("cache-health", "case", "compare", "exposure", "notes", "postmortem", "request", "timelines", "triage")
    ]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert kvforensics.open_case("case").capture.to_dict() == kvforensics.open(LEAK).to_dict()


def test_a_second_run_keeps_the_work_and_takes_a_log_which_a_third_remembers(tmp_path, capsys):
    imported(tmp_path, named("a", "b", tenant=None))
    (tmp_path / "log.csv").write_text("engine,who\na,acme\n")
    lab("capture")
    (tmp_path / "case/notes.md").write_text("mine")
    (tmp_path / "case/request.ipynb").unlink()
    lab("capture", "--tenants", "log.csv", "--column", "request=engine", "--column", "tenant=who")
    assert lab("capture") == 0
    assert "Left as they were: " in capsys.readouterr().out
    assert (tmp_path / "case/notes.md").read_text() == "mine"
    assert (tmp_path / "case/request.ipynb").exists()
    assert kvforensics.open_case("case").capture.findings.writer_tenant.tolist() == ["acme"]


def test_another_servers_capture_may_join_a_case_but_other_evidence_may_not(capsys):
    assert lab(INCIDENT / "decode") == lab(INCIDENT / "decode", INCIDENT / "prefill") == 0
    assert lab(CLEAN) == 2
    assert "choose another folder with --case" in capsys.readouterr().err
    assert len(kvforensics.open_case("case").capture.paths) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "does not exist"),
        (["--tenants", "log.csv"], "give a capture too"),
        ([LEAK, "--after", "missing"], "does not exist"),
        ([ROOT / "README.md"], "README.md"),
        ([LEAK, "--tenants", "missing.csv"], "missing.csv"),
        ([LEAK, "--column", "tenant=who"], "--tenants"),
        ([LEAK, "--port", "70000"], "--port"),
        (["copy", "--case", "copy/case"], "never written to"),
        ([LEAK, "--case", "copy"], "never written to"),
        ([LEAK, "--case", "file"], "cannot write to file"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, capsys, arguments, message):
    shutil.copytree(LEAK, tmp_path / "copy")
    (tmp_path / "file").write_text("")
    before = set(tmp_path.rglob("*"))
    assert lab(*arguments) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"captures": []}', '{"captures": "a"}', '{"captures": [1]}', '{"captures": ["a"], "tenants": 1}'],
)
def test_a_damaged_pointer_says_what_to_do(tmp_path, text):
    (tmp_path / "case.json").write_text(text)
    with pytest.raises(BadInput, match="remove it, and run"):
        kvforensics.open_case()


def test_a_pointer_may_be_relative_and_saved_with_a_byte_order_mark(tmp_path):
    shutil.copytree(LEAK, tmp_path / "copy")
    (tmp_path / "case").mkdir()
    (tmp_path / "case/case.json").write_text(json.dumps({"captures": ["../copy"]}), encoding="utf-8-sig")
    assert kvforensics.open_case("case").capture.verdict == "leak"
    assert kvforensics.open_case(ROOT / "notebooks").capture.verdict == "leak"
    with pytest.raises(BadInput, match="kvforensics lab PATH"):
        kvforensics.open_case(tmp_path)


def test_text_that_an_earlier_jupyter_kept_in_a_checkpoint_is_taken_out(tmp_path, capsys):
    revealed = {"outputs": [{"data": {"text/plain": ["| ZEBRA", "    Surfaced in the reader's answer: no"]}}]}
    others = [{"source": "notes"}, {"outputs": [{"text": "a table"}]}]
    hidden = tmp_path / "case/.ipynb_checkpoints"
    hidden.mkdir(parents=True)
    (hidden / "exposure-checkpoint.ipynb").write_text(json.dumps({"cells": [revealed, *others]}))
    (hidden / "torn-checkpoint.ipynb").write_text("{")
    assert lab(LEAK) == 0
    assert json.loads((hidden / "exposure-checkpoint.ipynb").read_text()) == {"cells": [{"outputs": []}, *others]}
    assert "removed revealed text" in capsys.readouterr().err


def test_a_log_without_ids_gives_a_case_and_a_report_their_estimate_and_no_tenant(tmp_path, capsys):
    (tmp_path / "log.csv").write_text(
        "tenant,time,prompt_tokens\nacme,2026-12-01 10:00,40\ndune,2026-12-02 10:00,900\n"
    )
    assert lab(INCIDENT, "--tenants", "log.csv") == 0
    case = kvforensics.open_case("case")
    assert "1 likely response" in repr(notebook.scope(case).parts[0])
    assert "gives only an estimate" in repr(notebook.tenants(case, picture=False).parts[1])
    assert case.capture.tenants.tenant.tolist() == ["acme", "beta"]

    assert main(["report", str(INCIDENT), "--tenants", "log.csv", "-o", "report.md"]) == 0
    assert "--column request=HEADER" in capsys.readouterr().err
    report = (tmp_path / "report.md").read_text()
    assert "suggests 1 more answer" in report
    assert re.findall(r"kvforensics (\w+) .*log\.csv", report) == ["scope", "report"]
    assert main(["tenants", str(INCIDENT), "--tenants", "log.csv"]) == 2


def test_a_case_and_a_report_take_the_logs_zone_and_order_of_dates(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("id,tenant,time,prompt_tokens\nr1,dune,02/12/2026 00:30,900\n")
    report = ["report", str(INCIDENT), "--tenants", "log.csv", "-o", "report.md"]
    assert main(report) == 0
    assert "give --date-order" in capsys.readouterr().out
    assert main([*report, "--date-order", "dmy", "--time-zone", "Asia/Tokyo"]) == 0
    assert "on 2026-12-01 15:30:00 UTC" in (tmp_path / "report.md").read_text()

    assert lab(INCIDENT, "--tenants", "log.csv", "--date-order", "dmy") == 0
    kvforensics.open_case("case", time_zone="Asia/Tokyo")
    notebook.postmortem(kvforensics.open_case("case"))
    assert "on 2026-12-01 15:30:00 UTC" in (tmp_path / "case/postmortem.html").read_text()
