import json

import pytest

import kvforensics
from tests.support import ROOT, cli, found

LEAK = [("foreign-read", "stale-pointer", "beta-1", "acme-1", [[0, 32]])]


def check_guarded(printed, folder, right_answer):
    guarded = printed.partition("capture --guard")[2]
    exchanges = json.loads((folder / "answers.json").read_text())["exchanges"]
    assert [name for name, exchange in exchanges.items() if exchange["error"]] == ["beta-1"]
    assert exchanges["beta-1"]["answer"] == ""
    assert right_answer.endswith(json.dumps(exchanges["beta-2"]["answer"]))
    assert "beta-1 received  no token" in guarded
    assert json.dumps(exchanges["beta-2"]["answer"]) in guarded
    assert "7741" not in guarded
    assert "contained" in guarded.lower()
    assert found(kvforensics.open(folder)) == LEAK


def check_run(process, folder):
    assert process.returncode == 0, process.stderr
    without, with_fault = (line for line in process.stdout.splitlines() if line.startswith("beta-1's answer"))
    assert "PLANTED" in process.stdout
    assert "7741-ZEBRA" in with_fault
    assert "7741" not in without
    assert found(kvforensics.open(folder)) == LEAK
    assert kvforensics.open(folder / "without-fault").verdict == "clean"
    check_guarded(process.stdout, folder / "with-guard", without)
    assert (folder / "timeline.png").read_bytes().startswith(b"\x89PNG")
    assert "beta-1" in (folder / "report.html").read_text()
    assert json.loads((folder / "triage.ipynb").read_text())["cells"]


@pytest.mark.engine
@pytest.mark.core
def test_live(tmp_path):
    check_run(cli("demo", cwd=tmp_path), tmp_path / "captures/demo-run")


@pytest.mark.slow
def test_recorded_and_a_second_run_leaves_the_first_alone(tmp_path):
    check_run(cli("demo", "--recorded", cwd=tmp_path), tmp_path / "captures/demo-run")
    (tmp_path / "captures/demo-run/triage.ipynb").write_text("my notes")
    check_run(cli("demo", "--recorded", cwd=tmp_path), tmp_path / "captures/demo-run-2")
    assert (tmp_path / "captures/demo-run/triage.ipynb").read_text() == "my notes"


@pytest.mark.parametrize("name", ["demo-leak", "demo-clean", "demo-guarded"])
def test_kept_captures_are_small(name):
    assert 0 < sum(file.stat().st_size for file in (ROOT / "captures" / name).iterdir()) < 1_000_000
