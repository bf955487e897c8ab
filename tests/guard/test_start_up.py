"""`capture --guard` as a command: what it refuses, what it says, and beside a sidecar."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from kvforensics.cli import guard_watch
from kvforensics.cli.main import main
from kvforensics.doctor.guard import why_unverifiable
from tests.guard.rig import alerts_in, eventually, stored_outputs, unchecked_tokens
from tests.support import CLI, ROOT

SGLANG = ["python3", "-m", "sglang.launch_server", "--model-path", "m"]
VLLM = ["vllm", "serve", "m"]
CONSUMER = '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
STORE = '{"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}'
UNRECORDED = "from kvforensics.probe.transport.client import report_unrecorded; report_unrecorded('x', 'x is unknown')"
LASTING_GAP = """
from kvforensics.events.model import Event, Kind
from kvforensics.probe.transport.client import CollectorClient
gap = Event(Kind.GAP, info={"why": "x is unknown", "lasting": True})
CollectorClient({"engine": "x"}, lambda source: source.emit(gap), lambda: None).poll()
"""


def capture(folder, policy, *command):
    return main(["capture", "-o", str(folder), "--guard", policy, "--", *map(str, command)])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (VLLM, None),
        (SGLANG, None),
        (["python3", "serve.py", "--nnodes", "2"], None),
        ([*VLLM, "--nnodes", "2", "-dp", "2"], None),
        ([*SGLANG, "--disaggregation-mode", "prefill"], None),
        ([*VLLM, "--nnodes", "2", "-tp", "16"], "other hosts"),
        ([*SGLANG, "--nnodes", "2"], "other hosts"),
        ([*SGLANG, "--enable-two-batch-overlap"], "two-batch overlap"),
        ([*SGLANG, "--disaggregation-mode", "decode"], "--peer"),
        ([*VLLM, "--kv-transfer-config", CONSUMER], "--peer"),
        ([*VLLM, "--kv-transfer-config", STORE], "--tensors none"),
        ([*SGLANG, "--enable-hierarchical-cache", "--hicache-storage-backend", "file"], "--tensors none"),
    ],
)
def test_what_a_command_line_shows(command, cause):
    reasons = why_unverifiable(command, has_peers=False, has_fingerprints=False)
    assert [cause in reason for reason in reasons] == ([True] if cause else [])
    if cause in ("--peer", "--tensors none"):
        assert not why_unverifiable(command, has_peers=True, has_fingerprints=True)


def connector(name, role="kv_producer", **extra):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (connector("MooncakeConnector"), None),
        (connector("MooncakeConnector", transfer_mode="layerwise"), "leave out transfer_mode"),
        (connector("MoRIIOConnector"), "MoRIIOConnector can send"),
        (connector("MultiConnector", connectors=[connector("NixlConnector"), connector("MoRIIOConnector")]), "MoRIIO"),
        (connector("LMCacheConnectorV1", **{"lmcache.enable_pd": True}), "enable_pd"),
        (connector("LMCacheMPConnector"), None),
        (connector("LMCacheMPConnector", **{"lmcache.mp.lazy_offload": True}), "with lmcache.mp.lazy_offload"),
        (connector("OffloadingConnector", spec_name="TieringOffloadingSpec"), None),
        (connector("OffloadingConnector", spec_name="FSOffloadingSpec"), "use TieringOffloadingSpec"),
        (connector("FlexKVConnectorV1", "kv_consumer"), "FlexKVConnectorV1 can save"),
        (connector("ExampleConnector") | {"kv_connector_module_path": "plugin"}, "ExampleConnector can save"),
    ],
)
def test_a_connector_whose_sends_cannot_be_held(config, cause):
    command = [*VLLM, "--kv-transfer-config", json.dumps(config)]
    reasons = why_unverifiable(command, has_peers=True, has_fingerprints=True)
    assert [cause in reason for reason in reasons] == ([True] if cause else [])


def test_strict_refuses_an_old_release_before_it_starts_anything(tmp_path, monkeypatch, capfd):
    (tmp_path / "vllm-0.9.0.dist-info").mkdir()
    (tmp_path / "vllm-0.9.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.9.0\n")
    script = tmp_path / "vllm"
    script.write_text(f"#!{sys.executable}\nprint('started')\n")
    script.chmod(0o700)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert capture(tmp_path / "capture", "strict", script, "serve", "m") == 2
    output, log = capfd.readouterr()
    assert "refuses to start: releases before 0.29.0 are not supported" in log
    assert not output
    assert not (tmp_path / "capture").exists()


@pytest.mark.parametrize("script", [UNRECORDED, LASTING_GAP])
def test_strict_refuses_in_the_engine(tmp_path, capfd, script):
    assert capture(tmp_path / "capture", "strict", sys.executable, "-c", f"{script}\nprint('served')") == 2
    output, log = capfd.readouterr()
    assert not output
    assert log.splitlines()[-1].startswith("kvforensics: --guard strict refuses to start: x is unknown. ")


def test_strict_refuses_a_store_without_fingerprints_in_a_script(tmp_path, capfd):
    pool = 'Event(Kind.POOL, pool=1, info={"name": "kv", "slots": 8, "page": 1, "store": "0 1"})'
    script = LASTING_GAP.replace("source.emit(gap)", f"source.declare({pool})")
    options = ["-o", str(tmp_path / "capture"), "--tensors", "none", "--guard", "strict"]
    assert main(["capture", *options, "--", sys.executable, "-c", script]) == 2
    assert "leave out --tensors none" in capfd.readouterr().err


DECODE = """
from kvforensics.engines.decode_check import check_decode
from kvforensics.events.settings import Settings
check_decode(Settings.from_environment())
print("served")
"""


@pytest.mark.parametrize(
    ("script", "options", "outcome"),
    [
        ("SERVER; true", [], "refuses"),
        ("exec SERVER", [], "refuses"),
        ("SERVER & wait", [], "refuses"),
        ("SERVER", ["--peer", "127.0.0.1:1", "--key-file", "key"], ""),
        ("SERVER", ["--socket-dir", "."], "will stop"),
        # Each of these may yet start a prefill server.
        ("sleep 120 & SERVER; kill $!", [], "will stop"),
        ("(sleep 120 & echo $! > pid); SERVER; kill $(cat pid)", [], "will stop"),
        ("mkfifo pipe; cat pipe & exec SERVER > pipe", [], "will stop"),
        ("mkfifo pipe; SERVER > pipe & read line < pipe; echo $line; wait", [], "will stop"),
        ("PYTHON vllm", [], "will stop"),
    ],
)
def test_a_decode_server_is_refused_only_if_no_prefill_can_join(tmp_path, monkeypatch, capfd, script, options, outcome):
    (tmp_path / "vllm").write_text(DECODE)
    script = script.replace("SERVER", "PYTHON vllm serve").replace("PYTHON", sys.executable)
    monkeypatch.chdir(tmp_path)
    status = main(["capture", "-o", "capture", *options, "--guard", "strict", "--", "sh", "-c", script])
    output, log = capfd.readouterr()
    assert (status, output) == ((2, "") if outcome == "refuses" else (0, "served\n")), log
    assert set(re.findall("--guard strict (refuses|will stop).*add --peer", log)) == {outcome} - {""}


def test_an_engine_that_catches_the_refusal_is_ended(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(guard_watch, "_EXIT_SECONDS", 0.0)
    script = f"import time\ntry: {UNRECORDED}\nexcept Exception: time.sleep(120); print('served')"
    assert capture(tmp_path / "capture", "strict", sys.executable, "-c", script) == 2
    assert not capfd.readouterr().out


def test_without_strict_it_serves_and_records_why(tmp_path, capfd):
    assert capture(tmp_path / "capture", "on", sys.executable, "-c", f"{UNRECORDED}\nprint('served')") == 0
    output, log = capfd.readouterr()
    assert output == "served\n"
    assert "NOT GUARDED: x is unknown" in log
    assert "unguarded" in [warning["kind"] for warning in alerts_in(log, "warning")]
    assert [output.reason for output in stored_outputs(tmp_path / "capture")] == ["unguarded"]


def test_a_command_in_which_no_guard_came_up(tmp_path, capfd):
    assert main(["capture", "--socket-dir", str(tmp_path), "--guard", "--", "true"]) == 0
    assert "no guard came up" in capfd.readouterr().err


def test_collect_says_where_the_flag_goes(tmp_path, capfd):
    with pytest.raises(SystemExit):
        main(["collect", "-o", str(tmp_path), "--socket-dir", str(tmp_path), "--guard"])
    assert "capture --socket-dir DIR --guard" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "coverage"),
    [
        ("", "nothing here stands against it."),
        ("--nnodes 2", "partial."),
        ("--kv-transfer-config '%s'", "given --peer"),
        (f"--kv-transfer-config '{CONSUMER.replace('Nixl', 'Mooncake')}'", "given one collector"),
    ],
)
def test_doctor_says_what_the_guard_covers(capsys, flags, coverage):
    main(["doctor", "--vllm", "0.36.0", f"--flags=vllm serve m {flags.replace('%s', CONSUMER)}"])
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Guard: ")]
    assert coverage in line


RUNTIME = """
import sys, kvforensics
recorder = kvforensics.Recorder()
recorder.event("pool", pool="kv", slots=1024)
for number, line in enumerate(sys.stdin):
    name = f"r{number}"
    slots = [[8 * number, 8 * number + 4]]
    recorder.event("request", request=name, tokens=[number] * 4)
    recorder.event("alloc", pool="kv", request=name, slots=slots)
    recorder.event("write", pool="kv", request=name, at=0, slots=slots)
    start = 8 * (number - (line == "borrow\\n"))
    recorder.event("read", pool="kv", request=name, at=0, slots=[[start, start + 4]])
    print(recorder.check_output(name, 1).released, flush=True)
    recorder.event("end", request=name, status="finished")
"""


def test_a_sidecar_that_starts_after_the_engine(tmp_path, capsys):
    folder = str(tmp_path / "capture")
    sockets = f"/tmp/kvforensics-test-{os.getpid()}"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    command = [*CLI, "capture", "--socket-dir", sockets, "--guard", "--guard-wait", "120", "--", sys.executable]

    def status():
        main(["status", folder])
        return capsys.readouterr().out

    def serve(what):
        print(what, file=engine.stdin, flush=True)
        return engine.stdout.readline().strip()

    with subprocess.Popen([*command, "-c", RUNTIME], **options) as engine:
        assert serve("own") == "1"
        with subprocess.Popen([*CLI, "collect", "-o", folder, "--socket-dir", sockets]) as collector:
            try:
                eventually(lambda: "Guard     on in 1 engine; 0 requests stopped, 1 token unchecked" in status())
                assert [serve("own"), serve("own"), serve("borrow")] == ["1", "1", "0"]
                eventually(lambda: "findings: 1 contained, 0 delivered" in status())
                assert main(["stop", folder]) == 2
                assert "unchecked until `kvforensics start`" in capsys.readouterr().err
                assert main(["stop", "--force", folder]) == 0
                assert serve("borrow") == "1"
            finally:
                engine.stdin.close()
                collector.send_signal(signal.SIGTERM)
    shutil.rmtree(sockets)
    assert unchecked_tokens(tmp_path / "capture")["r0"] == {0}
