"""What makes a large capture bearable: reading little of it, remembering results, and showing progress."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest

import kvforensics
from benchmarks import traffic
from benchmarks.checker import record
from kvforensics.analysis.loading import results_cache
from kvforensics.cli.main import main
from kvforensics.store import reader
from kvforensics.store.reader import Segment
from tests.scenes import incident
from tests.support import CLI, cli, imported, run, started, wait_for, write_events

pytestmark = pytest.mark.slow
_AT_ONCE = "import sys, kvforensics.progress as p, kvforensics.cli.main as m; p.DELAY_SECONDS = 0; sys.exit(m.main())"
AT_ONCE = sys.executable, "-c", _AT_ONCE


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    record(traffic.synthetic(8_000_000), folder)
    return folder / "node"


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, original = [], Segment._slice

    def counted(*arguments):
        values = original(*arguments)
        sizes.append(values.nbytes)
        return values

    monkeypatch.setattr(Segment, "_slice", counted)
    monkeypatch.setattr(reader, "_BLOCK_ROWS", 512)
    return sizes


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(results_cache, "LEAST_BYTES", 0)
    return tmp_path / "cache/kvforensics"


def size(folder):
    return (folder / "segment-000001.h5").stat().st_size


def assert_is_about(answer, question, request):
    """Against the request's row, which came from checking the whole capture."""
    length = max(stop for _, stop in [*request.verified, *request.wrong])
    if question == "explain":
        assert {row["request"] for row in answer.to_dict()["requests"]} == {request.request}
        assert ("read-another" in answer.outcomes) == bool(request.wrong)
        return
    rows = answer[answer.pool == "decode"]
    if question == "block_table":
        assert rows.position.tolist() == list(range(length))
    elif question == "context":
        assert (rows.stop - rows.start).sum() == length
        assert rows[rows.status == "wrong"][["start", "stop"]].values.tolist() == request.wrong
    else:
        assert (rows.stop - rows.start)[rows.read].sum() == length
        assert rows.findings.map(len).any() == bool(request.wrong)


@pytest.mark.parametrize("question", ["explain", "lineage", "context", "block_table"])
def test_a_question_about_one_request_reads_little(large, bytes_read, question):
    capture = kvforensics.open(large)
    assert sum(bytes_read) > size(large) * 0.9
    for request in (capture.findings.reader["F2"], "r20"):
        bytes_read.clear()
        answer = getattr(capture, question)(request)
        assert sum(bytes_read) < size(large) / 2  # the capture is only some ten requests' lives long
        assert_is_about(answer, question, capture.requests.loc[capture.analysis.index.resolve(request)])


def test_explain_after_analyze_checks_nothing_again(large, bytes_read, cache, capsys):
    assert main(["explain", "r20", str(large)]) == 0
    checked = capsys.readouterr().out
    [kept] = cache.iterdir()
    kept.unlink()
    assert main(["analyze", str(large)]) == 1
    capsys.readouterr(), bytes_read.clear()
    assert main(["explain", "r20", str(large)]) == 0
    assert capsys.readouterr().out == checked
    assert sum(bytes_read) < size(large) / 3
    assert (cache.stat().st_mode & 0o777, kept.stat().st_mode & 0o777) == (0o700, 0o600)


@pytest.mark.parametrize("change", ["capture", "mode", "content", "switch"])
def test_remembered_results_are_not_used_once_in_doubt(tmp_path, cache, monkeypatch, change):
    imported(tmp_path, incident())
    main(["analyze", str(tmp_path / "capture")])
    [kept] = cache.iterdir()
    checks, original = [], kvforensics.analysis.loading.checking.check
    monkeypatch.setattr("kvforensics.analysis.loading.checking.check", lambda *it: checks.append(1) or original(*it))
    status = main(["explain", "b", str(tmp_path / "capture")])
    assert not checks
    {
        "capture": lambda: os.utime(tmp_path / "capture/segment-000001.h5", (1, 1)),
        "mode": lambda: kept.chmod(0o666),
        "content": lambda: kept.write_bytes(b"junk"),
        "switch": lambda: monkeypatch.setenv("KVFORENSICS_CACHE", "off"),
    }[change]()
    assert (main(["explain", "b", str(tmp_path / "capture")]), checks) == (status, [1])


def test_until_stops_reading_there(large, bytes_read):
    whole = kvforensics.open(large, trace=False)
    between = whole.to_dict()["findings"][0]["last_read"]["time"] + 1
    bytes_read.clear()
    early = kvforensics.open(large, until=between, trace=False)
    assert early.findings.reader.tolist() == whole.findings.reader.tolist()[:1]
    assert early.to_dict()["coverage"]["until"] == between
    assert sum(bytes_read) < size(large) / 2


@contextlib.contextmanager
def on_a_terminal(*arguments):
    """The command, once it has shown progress."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with open(ours, "rb", 0) as screen, open(theirs), started(*AT_ONCE, *arguments, stderr=theirs) as process:
        assert select.select([screen], [], [], 120)[0]
        assert b"Checking" in screen.read(4096)
        yield process


def test_a_terminal_sees_progress_and_a_pipe_does_not(large):
    with on_a_terminal("analyze", large) as analyze:
        assert analyze.communicate(timeout=120)[0].startswith("LEAK")
    assert run(*AT_ONCE, "analyze", large).stderr == ""


def test_ctrl_c_during_a_check_leaves_the_capture_as_it_was(large, tmp_path):
    with on_a_terminal("report", large, "-o", tmp_path / "report.html") as report:
        report.send_signal(signal.SIGINT)
        assert report.wait(60) == 130
    assert (list(tmp_path.iterdir()), kvforensics.verify(large)["state"]) == ([], "intact")


def test_ctrl_c_during_an_import_leaves_no_capture(tmp_path):
    with started(*CLI, "import", "-", "-o", tmp_path / "capture", stdin=subprocess.PIPE) as importing:
        importing.stdin.write(write_events(tmp_path / "events", incident()).read_text())
        importing.stdin.flush()
        wait_for((tmp_path / "capture/segment-000001.h5").exists)
        importing.send_signal(signal.SIGINT)
        assert (importing.wait(60), importing.stderr.read()) == (130, "")
    assert not (tmp_path / "capture").exists()
    assert cli("import", "-", "-o", tmp_path / "capture", input=(tmp_path / "events").read_text()).returncode == 0
