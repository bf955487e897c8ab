import json
import signal
import sys

import pytest

import kvforensics
from kvforensics.cli.main import main
from tests.scenes import A_HAS_LEFT, B_ARRIVES, incident, pool, read
from tests.support import CLI, ROOT, cli, imported, started, stored_bytes, write_events


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "verdict", "status"),
    [
        (A_HAS_LEFT, "clean", 0),
        (incident(), "leak", 1),
        ([*A_HAS_LEFT, B_ARRIVES, read("b", 8, 12)], "corrupt", 1),
        ([pool()], "inconclusive", 3),
    ],
)
def test_analyze_exits_with_the_verdict(tmp_path, capsys, events, verdict, status):
    capture = imported(tmp_path, events)
    assert main(["analyze", str(tmp_path / "capture")]) == status
    assert capsys.readouterr().out.startswith(verdict.upper())
    assert main(["analyze", str(tmp_path / "capture"), "--json"]) == status
    assert json.loads(capsys.readouterr().out) == capture.to_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("analyze nowhere", "does not exist"),
        ("analyze events.jsonl", "run `kvforensics import`"),
        ("report capture -o report.pdf", ".html or .md"),
        ("import nowhere -o new", "cannot read nowhere"),
        ("import events.jsonl -o capture", "ever overwritten"),
        ("capture -o capture -- touch ran", "ever overwritten"),
        ("capture -o new --", "no command was given"),
        ("capture -o new -- serve.py", "-- python SCRIPT"),
        ("capture -o new --tenant-pattern ( -- touch ran", "--tenant-pattern cannot be used"),
    ],
)
def test_bad_input_exits_with_2_and_changes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    imported(tmp_path, A_HAS_LEFT)
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["capture", "events.jsonl"]


def test_a_fault_of_our_own_exits_with_4_and_quotes_no_data(tmp_path, monkeypatch, capsys):
    def broken(*paths, **options):
        raise KeyError("".join(["sec", "ret"]))

    monkeypatch.setattr("kvforensics.analysis.core.load", broken)
    assert main(["analyze", str(tmp_path)]) == 4
    assert "secret" not in capsys.readouterr().err


@pytest.mark.slow
def test_import_from_standard_input_then_report(tmp_path):
    events = write_events(tmp_path / "events", incident()).read_text()
    assert cli("import", "-", "-o", "capture", input=events, cwd=tmp_path).returncode == 0
    assert cli("report", "capture", "-o", "post mortem.md", cwd=tmp_path).returncode == 0
    assert "(post%20mortem-timeline.png)" in (tmp_path / "post mortem.md").read_text()
    assert (tmp_path / "post mortem-timeline.png").exists()


@pytest.mark.slow
def test_a_command_with_no_engine_keeps_its_streams_and_status_and_is_never_clean(tmp_path):
    process = cli("capture", "-o", tmp_path / "capture", "--", "sh", "-c", "cat; echo err >&2; exit 7", input="in")
    assert (process.returncode, process.stdout) == (7, "in")
    assert process.stderr.startswith("err\nkvforensics: INCONCLUSIVE")
    assert "no supported engine ran in the command" in process.stderr
    assert kvforensics.open(tmp_path / "capture").verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_are_passed_on(tmp_path, number):
    script = (
        f"import signal, sys; signal.signal({int(number)}, lambda *_: sys.exit(42)); print(flush=True); signal.pause()"
    )
    with started(*CLI, "capture", "-o", tmp_path / "capture", "--", sys.executable, "-c", script) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 42


@pytest.mark.slow
def test_the_commands_own_sitecustomize_runs_and_nothing_of_ours_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    script = """
import sitecustomize, sys, threading
print(sitecustomize.MINE, threading.active_count(), [m for m in sys.modules if m.startswith(("kvforensics", "numpy"))])
"""
    command = "capture", "-o", tmp_path / "capture", "--", sys.executable, "-c", script
    assert cli(*command, env={"PYTHONPATH": str(tmp_path)}).stdout == "True 1 []\n"


@pytest.mark.slow
def test_a_key_file_is_made_once_kept_private_and_kept_out_of_the_capture(tmp_path):
    def key_id(name, *options):
        cli("capture", "-o", name, *options, "--", "true", cwd=tmp_path)
        return kvforensics.open(tmp_path / name).analysis.streams[0].results.capture["key"]

    assert key_id("one", "--key-file", "key") == key_id("two", "--key-file", "key") != key_id("three")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "key").read_bytes().strip() not in stored_bytes(tmp_path / "one")
    assert cli("capture", "-o", "four", "--key-file", "four/key", "--", "true", cwd=tmp_path).returncode == 2


def test_a_folder_of_captures_stands_for_all_of_them(tmp_path, capsys):
    folder = ROOT / "captures/late-write"
    assert kvforensics.open(folder).to_dict() == kvforensics.open(*sorted(folder.iterdir())).to_dict()
    assert main(["verify", str(folder)]) == 0
    assert capsys.readouterr().out.count("INTACT") == 3
    assert main(["export", str(folder), "--redact", "-o", str(tmp_path / "copy")]) == 0
    assert main(["lab", str(folder), "--no-start", "--case", str(tmp_path / "case")]) == 0
    assert kvforensics.open_case(tmp_path / "case").capture.verdict == "leak"
    (tmp_path / "archive").mkdir()
    (tmp_path / "archive/decode").symlink_to(folder / "decode")
    assert main(["analyze", str(tmp_path / "archive")]) == 2
    assert "is a link" in capsys.readouterr().err
