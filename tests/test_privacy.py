"""docs/privacy.md lists all that a default capture shows. The conformance tests hold each real engine to it too."""

import sys

import pytest

import kvforensics
from kvforensics.analysis.redaction import allowed
from kvforensics.events.model import Event, Kind
from kvforensics.store import validation
from tests.collector.flight import ROTATE, Flight, roomy, traffic
from tests.privacy import listed_fields, unlisted
from tests.scenes import A_HAS_LEFT, B_ARRIVES, incident, read
from tests.support import ROOT, cli, imported

RUNTIME = """
import kvforensics
with kvforensics.Recorder() as recorder:
    recorder.pool("kv", 16)
    recorder.request("a", [1, 2], tenant="acme", salt="SECRET-salt", context="SECRET-adapter")
    recorder.write("kv", "a", 0, [[0, 2]])
    recorder.read("kv", "a", 0, [[0, 2]])
    recorder.end("a")
"""


@pytest.mark.slow
def test_a_flight_recorder_with_a_leak_and_a_restart_stores_only_what_is_listed(tmp_path):
    for _ in range(2):
        flight = Flight(tmp_path, keep=10**7, key=b"k" * 32).feed([roomy(), *A_HAS_LEFT[1:], *traffic(0, 20), ROTATE])
        flight.feed([B_ARRIVES, read("b", 0, 4), ROTATE, {"event": "gap", "why": "a test"}, ROTATE])
        flight.close()
    assert list(tmp_path.glob("*.findings"))
    assert unlisted(tmp_path) == set()


@pytest.mark.slow
def test_a_captured_command_stores_only_what_is_listed_and_none_of_its_arguments(tmp_path):
    look = f"import os; print(*os.listdir('out'))\n{RUNTIME}"
    command = [sys.executable, "-c", look, "SECRET-argument"]
    result = cli(
        "capture", "-o", "out", "--keep", "1GB", "--", *command, cwd=tmp_path, env={"TOKEN": "SECRET-variable"}
    )
    assert result.returncode == 0, result.stderr
    assert unlisted(tmp_path / "out") == set()
    infos = [event.info for stream in kvforensics.open(tmp_path / "out").analysis.streams for event in stream.events()]
    assert any(info.get("tenant") == "acme" for info in infos)
    assert not [info for info in infos if "SECRET" in str(info) or str(tmp_path) in str(info)]

    (tmp_path / "running").mkdir()
    for name in result.stdout.splitlines()[0].split():
        if not name.endswith(".h5"):
            (tmp_path / "running" / name).touch()
    assert (tmp_path / "running/CONTROL").exists()
    assert unlisted(tmp_path / "running") == set()


def test_the_real_engines_kept_captures_store_no_other_field():
    # `make demo` leaves its output, with a report and a notebook, in captures/demo-run.
    kept = [folder for folder in (ROOT / "captures").iterdir() if not folder.name.startswith("demo-run")]
    folders = {file.parent for folder in kept for file in folder.rglob("*.h5")}
    assert set().union(*map(unlisted, folders)) == {"token ids", "answers.json"}  # of the demo, with --tokens


def test_every_field_that_reading_or_redaction_knows_is_listed():
    fields = listed_fields()
    assert set(validation._TYPES) <= set().union(*fields.values())
    assert {kind.name: extra for kind, rules in allowed._INFO.items() if (extra := set(rules) - fields[kind])} == {}


def test_what_is_not_listed_is_noticed(tmp_path):
    imported(tmp_path / "tokens", incident(), tokens=True)
    assert unlisted(tmp_path / "tokens/capture") == {"token ids"}
    Flight(tmp_path / "more").feed([Event(Kind.HAZARD, info={"kind": "test", "host": "h"})]).close()
    (tmp_path / "more/notes.txt").touch()
    assert unlisted(tmp_path / "more") == {"HAZARD.host", "notes.txt"}
