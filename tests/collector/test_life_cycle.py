"""Standby, sidecars, restarts and all that may stand in a collector's way. The runtime serves throughout."""

import json
import os
import shutil
import signal
import socket
import stat
import tempfile
import time
from pathlib import Path

import pytest

import kvforensics
from kvforensics.cli.recording_options import parse_size
from tests.collector.runtime import running, status
from tests.support import CLI, cli, collector_of, found, imported, started, wait_for

pytestmark = pytest.mark.slow

THEFT = ("foreign-read", "unfilled-page", "thief", "victim", [[4, 8]])


@pytest.fixture
def sockets():
    """Shorter than a test's own folder, as a socket's path must be."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_standby_records_nothing_until_start_and_again_after_stop(tmp_path):
    with running("-o", tmp_path, "--standby") as runtime:
        runtime.serve("unseen", "unseen-thief")
        assert (status(tmp_path)["state"], status(tmp_path)["engines"]) == ("standby", [])
        assert "an idle one joins at its next step" in cli("start", tmp_path).stdout
        runtime.serve("victim", "thief")
        assert cli("start", tmp_path).stdout.startswith("Already recording: 1 engine has joined")
        assert "Findings  1 " in cli("status", tmp_path).stdout
        assert "a Recorder has no cache" in cli("snapshot", tmp_path, "-o", tmp_path / "snapshot").stderr
        pointer = tmp_path / "CONTROL"
        private = Path(pointer.read_text()).parent
        assert {stat.S_IMODE(each.stat().st_mode) for each in (pointer, *private.iterdir())} == {0o600}
        assert stat.S_IMODE(private.stat().st_mode) == 0o700

        cli("stop", tmp_path)
        so_far = kvforensics.open(tmp_path)
        assert found(so_far) == [THEFT] and not so_far.gaps.why.str.contains("unrecorded").any()
        runtime.serve("between")
        cli("start", tmp_path)
        runtime.serve("unproved-thief")
        errors = runtime.finish()
    capture = kvforensics.open(tmp_path)
    assert found(capture) == [THEFT]
    assert capture.requests.request.tolist() == ["victim", "thief", "unproved-thief"]
    assert capture.requests.verdict.tolist() == ["inconclusive", "leak", "inconclusive"]
    assert capture.gaps.why.tolist() == ["the engine went unrecorded between a stop and a start"]
    assert "cannot reach" not in errors and "is gone" not in errors
    assert not pointer.exists() and not private.exists() and not (tmp_path / "snapshot").exists()
    assert cli("verify", tmp_path).returncode == 0
    assert (refusal := cli("stop", tmp_path)).returncode == 2 and "no collector is running" in refusal.stderr


def test_a_sidecar_may_start_late_die_and_come_back(tmp_path, sockets):
    collect = *CLI, "collect", "-o", tmp_path, "--socket-dir", sockets, "--keep", "8MB"
    with running("--socket-dir", sockets) as runtime:
        for name in ("early", "earlier-thief"):
            runtime.serve(name)
            time.sleep(0.15)
        with started(*collect) as first:
            runtime.join(tmp_path)
            second = cli("collect", "-o", tmp_path, "--socket-dir", sockets / "other")
            assert second.returncode == 2 and "another collector is using" in second.stderr
            first.kill()
        runtime.serve("lost")
        with started(*collect) as again:
            runtime.join(tmp_path)
            again.terminate()
            runtime.serve("victim", "thief")  # within the grace
            errors = runtime.finish()
            assert "the last collector died" in again.communicate(timeout=60)[1] and again.returncode == 0
    capture = kvforensics.open(tmp_path)
    assert found(capture) == [THEFT]
    assert [why.partition(":")[0] for why in capture.gaps.why] == [
        "the engine served unrecorded before it joined a recording",
        "the capture was not closed",
        "the engine went unrecorded while its collector was gone",
    ]
    assert (errors.count("cannot reach the collector"), errors.count("the collector is gone")) == (1, 1)
    assert cli("verify", tmp_path).returncode == 0


def test_capture_restarts_a_killed_collector_as_it_was_and_wakes_a_stopped_one(tmp_path):
    def kill_collector():
        os.kill(former := status(tmp_path)["pid"], signal.SIGKILL)
        return wait_for(lambda: (now := status(tmp_path)) and now["pid"] != former and now)["state"]

    with running("-o", tmp_path, "--standby") as runtime:
        assert kill_collector() == "standby"
        cli("start", tmp_path)
        runtime.serve("first")
        assert kill_collector() == "recording"
        runtime.join(tmp_path)
        os.kill(collector := collector_of(runtime.process.pid), signal.SIGSTOP)
        runtime.serve("victim", "thief")
        wait_for(lambda: Path(f"/proc/{collector}/stat").read_text().rpartition(") ")[2].startswith("T"))
        errors = runtime.finish()
    assert "the collector died (signal 9); starting another\n" in errors and "starting another in 1 s" in errors
    assert "the collector was stopped or held up" in errors
    assert found(kvforensics.open(tmp_path)) == [THEFT]


def test_a_flight_recorder_serves_whatever_is_in_its_way_and_records_once_it_can(tmp_path):
    folder = tmp_path / "capture"
    imported(tmp_path, [{"event": "pool", "pool": "kv", "slots": 8}])
    before = {each.name: each.read_bytes() for each in folder.iterdir()}
    assert cli("capture", "-o", folder, "--", "true").returncode == 2
    with running("-o", folder, "--keep", "4MB") as runtime:
        runtime.serve("unseen")
        assert {each.name: each.read_bytes() for each in folder.iterdir()} == before
        shutil.rmtree(folder)
        runtime.join(folder)
        with running("-o", folder, "--keep", "4MB") as rival:
            rival.serve("elsewhere")
            assert "another collector is using" in rival.finish()
        errors = runtime.finish()
    assert errors.count("already holds a capture") == 1 and "the collector keeps trying" in errors
    with running("-o", folder, "--keep", "4MB") as restarted:
        restarted.serve("victim", "thief")
        assert "LEAK" in restarted.finish()
    capture = kvforensics.open(folder)
    assert found(capture) == [THEFT] and {name.partition("-")[0] for name in capture.requests.request} == {
        "filler",
        "victim",
        "thief",
    }


def test_a_busy_port_keeps_no_flight_recorder_from_serving_or_recording(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with running("-o", tmp_path, "--keep", "4MB", "--metrics", port) as runtime:
            runtime.serve("victim", "thief")
            assert f"127.0.0.1:{port}" in runtime.finish()
    assert found(kvforensics.open(tmp_path)) == [THEFT]


@pytest.mark.parametrize("free", [0, 200_000])
def test_a_full_disk_is_a_warning_and_findings_are_still_told(tmp_path, free):
    mount = f'mount -t tmpfs -o size=1m none "$0" && mkdir "$0/capture" && head -c {2**20 - free} /dev/zero >"$0/full"'
    within = "unshare", "--map-root-user", "--mount", "sh", "-c", mount + ' && exec "$@"', tmp_path
    with running("-o", tmp_path / "capture", "--keep", "8MB", within=within) as runtime:
        runtime.serve(*(f"long-{number}" for number in range(40)), "victim", "thief")
        errors = runtime.finish()
    assert "No space left on device" in errors
    alerts = [json.loads(line) for line in errors.splitlines() if line.startswith("{")]
    assert [each["cause"] for each in alerts if each["alert"] == "finding"] == ["unfilled-page"]


def test_a_caller_that_talks_nonsense_or_nothing_holds_nobody_up(tmp_path):
    with (
        running("-o", tmp_path) as runtime,
        socket.socket(socket.AF_UNIX) as silent,
        socket.socket(socket.AF_UNIX) as odd,
    ):
        for caller in (silent, odd):
            caller.connect((tmp_path / "CONTROL").read_text())
        odd.sendall(b'[]\n\xff\n{"command": "tidy"}\n')
        with odd.makefile() as replies:
            assert all("does not know that command" in replies.readline() for _ in range(3))
        runtime.serve("a")
        assert status(tmp_path)["state"] == "recording"
        runtime.finish()
    assert kvforensics.open(tmp_path).verdict == "clean"


def test_sizes_are_read_as_kubernetes_reads_them():
    sizes = {"10G": 10**10, "500MB": 5 * 10**8, "64MiB": 2**26, "1.5gi": 3 * 2**29, "4000000": 4 * 10**6}
    assert {text: parse_size("--keep", text) for text in sizes} == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "out", "--keep", "lots"], "is not a size"),
        (["-o", "out", "--keep", "3MB"], "give at least 4MB"),
        (["-o", "out", "--keep", "1G", "--key-file", "out/key"], "keep the key file outside it"),
        (["--socket-dir", "/tmp/unused", "--tokens"], "give --tokens to `kvforensics collect`"),
        (["--socket-dir", "/" + "x" * 90], "too long a path for a socket"),
        ([], "give -o DIR"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_command_runs(tmp_path, options, message):
    process = cli("capture", *options, "--", "touch", "ran", cwd=tmp_path)
    assert process.returncode == 2 and message in process.stderr
    assert not list(tmp_path.iterdir())
