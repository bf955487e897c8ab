"""The shipped rules under promtool, and the Kubernetes example's commands run as processes."""

import contextlib
import json
import re
import secrets
import sys
import tempfile
from pathlib import Path

import numpy
import pytest
import yaml

import kvforensics
from kvforensics.cli import recording_options
from kvforensics.cli.main import build_parser
from tests import scenes
from tests.live.nodes import local
from tests.live.processes import PROMETHEUS, RULES, Prometheus, Sidecar
from tests.live.scraping import free_port, named
from tests.support import ROOT, found, run, wait_for

OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each["spec"]
    for each in yaml.safe_load_all((ROOT / "deploy/kubernetes/sglang.yaml").read_text())
}
POD = {role: OBJECTS["StatefulSet", role]["template"] for role in ("prefill", "decode")}


def container(role, name):
    [it] = [each for key in ("initContainers", "containers") for each in POD[role]["spec"][key] if each["name"] == name]
    return it


def mounted(role, name, path):
    """The volume that has the path in this container."""
    [volume] = [it["name"] for it in container(role, name)["volumeMounts"] if path.is_relative_to(it["mountPath"])]
    return volume


@pytest.mark.slow
def test_the_rules_fire_when_they_should():
    tested = run(PROMETHEUS / "promtool", "test", "rules", RULES.with_name("rules.test.yaml"))
    assert tested.returncode == 0, tested.stdout + tested.stderr


def test_the_rules_use_only_metrics_that_exist_and_all_are_described(cluster):
    text = cluster.node(peers=(local(),)).scrape().text
    served = set(re.findall(r"^# TYPE (kvforensics_\w+)", text, re.MULTILINE))
    assert set(re.findall(r"kvforensics_\w+", RULES.read_text())) <= served
    described = set(re.findall(r"`(\w+)", (ROOT / "docs/monitoring.md").read_text()))
    assert {name.removeprefix("kvforensics_") for name in served} <= described
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) <= described


def test_the_example_fits_together():
    plans = {}
    for role in POD:
        collect = build_parser().parse_args(container(role, "collector")["command"][1:])
        wrapper = build_parser().parse_args(
            container(role, "engine")["command"][2:] + container(role, "engine")["args"]
        )
        plans[role] = recording_options.collector_options(collect)["live"]
        assert not recording_options.given_flags(wrapper) and collect.tensors == "fingerprints" and not collect.tokens
        assert mounted(role, "collector", collect.socket_dir) == mounted(role, "engine", wrapper.socket_dir)
        private = {mounted(role, "collector", path) for path in (collect.output, collect.key_file)}
        assert private == {"captures", "key"}
        assert not private & {each["name"] for each in container(role, "engine")["volumeMounts"]}
        ports = {each.port for each in (plans[role].metrics, plans[role].listen) if each}
        assert {each["containerPort"] for each in container(role, "collector")["ports"]} == ports
    [peer] = plans["decode"].peers
    service = OBJECTS["Service", peer.host]
    policy = OBJECTS["NetworkPolicy", "collectors"]
    assert service["selector"] == POD["prefill"]["metadata"]["labels"] and peer.port == plans["prefill"].listen.port
    [rule] = [rule for rule in policy["ingress"] if {"port": peer.port} in rule["ports"]]
    assert rule["from"] == [{"podSelector": {"matchLabels": POD["decode"]["metadata"]["labels"]}}]


ENGINE = """
import json, sys, kvforensics
with kvforensics.Recorder() as recorder:
    for event in json.loads(sys.argv[1]):
        recorder.event(**event)
print(kvforensics.__file__)
"""


@pytest.mark.slow
def test_the_example_runs_and_its_alert_outlives_a_killed_collector(tmp_path):
    """Each mount becomes a folder, each address a port on loopback, and the engine's Python has only numpy."""
    ports = {(role, port): free_port() for role in POD for port in ("9400", "9401")}
    (tmp_path / "key").write_text(secrets.token_hex(32))
    image = tmp_path / "image"
    assert not run(sys.executable, "-m", "venv", "--without-pip", image).returncode
    for package in Path(numpy.__file__).parent.parent.glob("numpy*"):
        (next(image.glob("lib/*/site-packages")) / package.name).symlink_to(package)

    def command(role, name):
        places = {"/probe": tmp_path / "probe", "/captures": tmp_path, "/etc/kvforensics": tmp_path}
        places |= {"/run/kvforensics": f"{sockets}/{role}", "0.0.0.0:9400": ports[role, "9400"]}
        places |= dict.fromkeys(("0.0.0.0:9401", "prefill-collectors:9401"), f"127.0.0.1:{ports['prefill', '9401']}")
        pattern = rf"(?:^|(?<==))(?:{'|'.join(map(re.escape, places))})"
        words = [re.sub(pattern, lambda it: str(places[it[0]]), word) for word in container(role, name)["command"][1:]]
        assert not re.search(r"0\.0\.0\.0|-collectors", " ".join(words))
        return words

    def sidecar(role):
        log = tmp_path / f"{role}.txt"
        return stack.enter_context(Sidecar(log, ports[role, "9400"], *command(role, "collector")))

    with contextlib.ExitStack() as stack:
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        for role in POD:
            assert not run(sys.executable, *command(role, "copy-probe")).returncode
        _ = sidecar("prefill")
        decode = sidecar("decode")
        python = image / "bin/python"
        events = json.dumps(scenes.incident())
        engine = run(
            python, *command("decode", "engine"), python, "-c", ENGINE, events, cwd="/", env={"PYTHONPATH": ""}
        )
        assert (engine.stdout, engine.stderr) == (f"{tmp_path}/probe/kvforensics/__init__.py\n", "")
        [alert] = named(wait_for(decode.lines))
        assert decode.until(lambda: decode.scrape()("peers_connected")) == 1
        checked = run(PROMETHEUS / "promtool", "check", "metrics", input=decode.scrape().text)
        assert checked.returncode == 0, checked.stderr

        # Prometheus starts only now, so it never saw the counter at 0.
        prometheus = stack.enter_context(Prometheus(tmp_path, {role: ports[role, "9400"] for role in POD}))
        assert prometheus.alerts() == [["KVCacheLeak", "decode"]]
        decode.process.kill()
        decode.process.wait()
        assert sidecar("decode").scrape()("findings_total") == 0
        prometheus.alerts()
        assert prometheus.query('ALERTS{alertname="KVCacheLeak", alertstate="firing"}')
    assert found(kvforensics.open(tmp_path / "decode")) == [alert]
