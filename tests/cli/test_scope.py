import csv
import io
import json

import pytest

from kvforensics.cli.main import main
from tests.support import ROOT

NAMES = ["<script>", "=1+1", "a|b", "\x1b[2J\nLEAK", 'x";@y']


@pytest.fixture
def scope(tmp_path, capsys):
    rows = [{"id": name, "who": name, "time": "01/09/2026 10:00:01", "prompt_tokens": 900} for name in NAMES]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))

    def scope(*arguments):
        status = main(["scope", str(tmp_path / "log"), *map(str, arguments), "--column=tenant=who", "--date-order=dmy"])
        return status, *capsys.readouterr()

    return scope


def test_the_incident_in_the_terminal(scope):
    status, printed, _ = scope(*(ROOT / "captures/incident-0.5.19").iterdir())
    assert status == 0
    assert "Trigger: prompt longer than the prefill pool" in printed
    assert "5 likely responses, where prompt_tokens >= 253" in printed
    assert "5 tenants whose KV could still have been in a pool" in printed
    assert "\\x1b[2J\\nLEAK" in printed and "\x1b" not in printed


def test_json_keeps_names_exactly(scope):
    data = json.loads(scope("--where", "true", "--json", "--time-zone", "Europe/Berlin")[1])
    assert list(data) == ["schema", "trigger", "where", "widest", "rows", "notes", "proved", "estimated"]
    assert [each["tenant"] for each in data["estimated"]["responses"]] == NAMES
    assert data["estimated"]["tenants"][0]["first"] == 1788249601


@pytest.mark.parametrize("table", ["responses", "tenants"])
def test_csv_holds_no_formula_and_no_escape(scope, table):
    _, printed, notes = scope("--where", "true", "--csv", table)
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert {row["tenant"] for row in rows} == {"<script>", "'=1+1", "a|b", "\\x1b[2J\\nLEAK", 'x";@y'}
    assert {row["estimate"] for row in rows} == {"likely" if table == "responses" else "possible"}
    assert "taken as UTC" in notes


def test_a_clean_capture_needs_a_condition(scope):
    status, printed, error = scope(ROOT / "captures/demo-clean")
    assert (status, printed) == (2, "")
    assert "no affected request" in error and "--where" in error
