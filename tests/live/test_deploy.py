"""The shipped rules under promtool, and the Kubernetes examples' commands run as processes."""

import contextlib
import json
import os
import re
import secrets
import shlex
import sys
import tempfile
from pathlib import Path

import kubernetes_validate
import numpy
import pytest
import tomllib
import yaml

import kvforensics
from kvforensics.cli import recording_options
from kvforensics.cli.main import build_parser
from tests import scenes
from tests.live.nodes import local
from tests.live.processes import PROMETHEUS, RULES, Prometheus, Sidecar
from tests.live.scraping import free_port, named
from tests.support import ROOT, found, run, wait_for

EXAMPLES = ROOT / "deploy/kubernetes"
DOCUMENTS = [each for file in sorted(EXAMPLES.glob("*.yaml")) for each in yaml.safe_load_all(file.read_text())]
OBJECTS = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in DOCUMENTS}
POD = {role: OBJECTS["StatefulSet", role]["template"] for role in ("prefill", "decode", "vllm")}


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


@pytest.mark.slow
@pytest.mark.parametrize("release", ["1.29", "1.37"])
def test_the_examples_fit_the_schemas_of_kubernetes(release):
    for document in DOCUMENTS:
        kubernetes_validate.validate(document, release, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(DOCUMENTS[0] | {"spek": {}}, release, strict=True)


def test_the_image_gets_all_that_the_wheel_is_built_from():
    copied = [line.split()[1:-1] for line in (EXAMPLES / "Dockerfile").read_text().splitlines() if line[:4] == "COPY"]
    sources = [ROOT / path for paths in copied for path in paths]
    assert all(source.exists() for source in sources)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    for path in (*wheel["packages"], *wheel["force-include"], project["project"]["readme"]):
        assert any((ROOT / path).is_relative_to(source) for source in sources), path


@pytest.mark.parametrize(("kind", "drains"), [("foreign-read", True), ("blank-read", False)])
def test_only_a_leak_drains_whatever_a_client_calls_its_request(tmp_path, kind, drains):
    alert = json.dumps({"reader": {"request": '"kind": "foreign-read"', "kind": "foreign-read"}, "kind": kind})
    assert run(EXAMPLES / "drain.sh", tmp_path / "drained", input=alert).returncode == 0
    assert (tmp_path / "drained").exists() == drains


def test_the_example_fits_together():
    plans = {}
    for role in POD:
        collect = build_parser().parse_args(container(role, "collector")["command"][1:])
        engine = container(role, "engine")
        words = shlex.split(engine["command"][2])
        wrapper = build_parser().parse_args(words[words.index("capture") : -1] + engine["args"])
        plans[role] = recording_options.collector_options(collect)["live"]
        assert not recording_options.given_flags(wrapper) and collect.tensors == "fingerprints" and not collect.tokens
        assert mounted(role, "collector", collect.socket_dir) == mounted(role, "engine", wrapper.socket_dir)
        # A volume belongs to root, and the collector refuses a socket folder that is not its user's.
        assert collect.socket_dir.parent in [Path(each["mountPath"]) for each in engine["volumeMounts"]]
        assert mounted(role, "engine", Path("/dev/shm")) == "shm"
        ports = {each["name"] for each in engine["ports"]}
        assert {engine[probe]["httpGet"]["port"] for probe in ("startupProbe", "readinessProbe")} <= ports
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


class Pods:
    """Each mount becomes a folder, each address a port on loopback, and the engine's Python has only numpy."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.shared = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        self.ports = {(role, port): free_port() for role in POD for port in ("9400", "9401")}
        (folder / "key").write_text(secrets.token_hex(32))
        self.image = folder / "image"
        assert not run(sys.executable, "-m", "venv", "--without-pip", self.image).returncode
        for package in Path(numpy.__file__).parent.parent.glob("numpy*"):
            (next(self.image.glob("lib/*/site-packages")) / package.name).symlink_to(package)

    def here(self, role, words):
        places = {"/probe": self.folder / "probe", "/captures": self.folder, "/etc/kvforensics": self.folder}
        places |= {"/run/kvforensics": self.shared / role, "drain.sh": EXAMPLES / "drain.sh"}
        places |= {"0.0.0.0:9400": self.ports[role, "9400"]}
        peer = f"127.0.0.1:{self.ports['prefill', '9401']}"
        places |= dict.fromkeys(("0.0.0.0:9401", "prefill-collectors:9401"), peer)
        pattern = rf"(?:^|(?<=[= ]))(?:{'|'.join(map(re.escape, places))})"
        words = [re.sub(pattern, lambda it: str(places[it[0]]), word) for word in words]
        assert not re.search(r"0\.0\.0\.0|-collectors", " ".join(words))
        return words

    def sidecar(self, role):
        assert not run(sys.executable, *self.here(role, container(role, "copy-probe")["command"][1:])).returncode
        words = self.here(role, container(role, "collector")["command"][1:])
        return self.stack.enter_context(Sidecar(self.folder / f"{role}.txt", self.ports[role, "9400"], *words))

    def engine(self, role, events):
        wrapper = self.here(role, container(role, "engine")["command"])
        variables = {"PYTHONPATH": "", "PATH": f"{self.image}/bin:{os.defpath}"}
        return run(*wrapper, "python3", "-c", ENGINE, json.dumps(events), cwd="/", env=variables)

    def passes(self, role, name, probe):
        return run(*self.here(role, container(role, name)[probe]["exec"]["command"])).returncode == 0


@pytest.fixture
def pods(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Pods(tmp_path, stack)


@pytest.mark.slow
@pytest.mark.parametrize("role", POD)
def test_a_leak_takes_the_engine_out_of_service(pods, role):
    sidecar = pods.sidecar(role)
    assert pods.passes(role, "collector", "readinessProbe")
    assert pods.passes(role, "engine", "livenessProbe")
    assert pods.engine(role, scenes.incident()).returncode == 0
    wait_for(lambda: not pods.passes(role, "collector", "readinessProbe"))
    assert not pods.passes(role, "engine", "livenessProbe")
    restarted = pods.engine(role, [])
    assert (restarted.returncode, restarted.stdout) == (1, "")
    assert sidecar.until(lambda: sidecar.scrape()("findings_total")) == 1


@pytest.mark.slow
def test_the_example_runs_and_its_alert_outlives_a_killed_collector(tmp_path, pods):
    pods.sidecar("prefill")
    decode = pods.sidecar("decode")
    engine = pods.engine("decode", scenes.incident())
    assert (engine.stdout, engine.stderr) == (f"{tmp_path}/probe/kvforensics/__init__.py\n", "")
    [alert] = named(wait_for(decode.lines))
    assert decode.until(lambda: decode.scrape()("peers_connected")) == 1
    checked = run(PROMETHEUS / "promtool", "check", "metrics", input=decode.scrape().text)
    assert checked.returncode == 0, checked.stderr

    # Prometheus starts only now, so it never saw the counter at 0.
    with Prometheus(tmp_path, {role: pods.ports[role, "9400"] for role in ("prefill", "decode")}) as prometheus:
        assert prometheus.alerts() == [["KVCacheLeak", "decode"]]
        decode.process.kill()
        decode.process.wait()
        assert pods.sidecar("decode").scrape()("findings_total") == 0
        prometheus.alerts()
        assert prometheus.query('ALERTS{alertname="KVCacheLeak", alertstate="firing"}')
    pods.stack.close()
    assert found(kvforensics.open(tmp_path / "decode")) == [alert]
