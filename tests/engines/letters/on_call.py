"""The README's way from an alert to each tenant's letter, through a restart, rotation and a full disk."""

import contextlib
import json
import random
import resource
import signal
import subprocess
import urllib.request
from pathlib import Path

from tests.engines.audit import deployments
from tests.support import CLI, cli, wait_for

SHARED = 18  # tokens; the planted fault then takes the rest of their second page from the earlier prompt


def _ask(tenant, model, tokens):
    body = json.dumps({"model": str(model), "prompt": tokens, "max_tokens": 2}).encode()
    headers = {"Content-Type": "application/json", "X-Tenant": tenant}
    request = urllib.request.Request(f"http://127.0.0.1:{deployments.PORT}/v1/completions", body, headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)["id"]


class Deployment:
    def __init__(self, folder, engine, model):
        self.folder = Path(folder)
        self.flight = Path(folder, "flight")
        self._engine = engine
        self._model = model
        self._chance = random.Random(0)
        (self.folder / "armed").write_text("")
        (self.folder / "victims").write_text("")

    @contextlib.contextmanager
    def serving(self):
        saboteur = {"source": str(deployments._SABOTEUR), "folder": str(self.folder)}
        command, environment = deployments.ENGINES[self._engine](self._model, saboteur)
        options = ["-o", self.flight, "--keep", "4MB", "--tenant-header", "X-Tenant"]
        # Through a pipe, as the collector's own limit on file sizes would keep it from writing to a log.
        with open(self.folder / "engine.log", "a") as log:
            copying = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        command = list(map(str, [*CLI, "capture", *options, "--", *command]))
        server = subprocess.Popen(command, env=environment, stdout=copying.stdin, stderr=copying.stdin)
        wait_for(lambda: server.poll() is not None or deployments._is_healthy(), 600)
        assert server.poll() is None, self._log()[-6000:]
        yield
        server.send_signal(signal.SIGTERM)
        server.wait(120)
        copying.stdin.close()

    def _log(self):
        return (self.folder / "engine.log").read_text(errors="replace")

    def await_alert(self, kind, number=1):
        wait_for(lambda: self._log().count(f'"kind": "{kind}"') >= number)

    def _prompt(self, length):
        return [self._chance.randrange(100, 40_000) for _ in range(length)]

    def send(self, tenant, length=48):
        return _ask(tenant, self._model, self._prompt(length))

    def leak(self, victim, reader):
        """Returns the ids that the two clients saw."""
        secret = self._prompt(48)
        first = _ask(victim, self._model, secret)
        (self.folder / "armed").write_text("wrong_hit")
        second = _ask(reader, self._model, secret[:SHARED] + self._prompt(30))
        (self.folder / "armed").write_text("")
        if self._engine == "sglang":  # a wrong hit leaves one page in two nodes of its tree
            wait_for(lambda: deployments.fetch(deployments._ADDRESS, "/flush_cache")[0] == 200)
        return first, second

    def rotate(self):
        newest = max(self.flight.glob("*.h5"))
        while max(self.flight.glob("*.h5")) == newest:
            self.send("steady", 480)

    def limit_files(self, size):
        collector = json.loads(cli("status", self.flight, "--json").stdout)["pid"]
        resource.prlimit(collector, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def export(self, name):
        exported = cli("export", self.flight, "--since", "30m", "-o", self.folder / name)
        assert exported.returncode == 0, exported.stderr


def incident(folder, engine, model):
    deployment = Deployment(folder, engine, model)
    ids = {}
    with deployment.serving():
        ids["early"] = deployment.send("early")
    with deployment.serving():
        deployment.rotate()
        ids["acme"], ids["beta"] = deployment.leak("acme", "beta")
        deployment.await_alert("foreign-read")
        deployment.export("first")

        deployment.limit_files(1)
        deployment.send("steady")
        deployment.await_alert("disk")
        ids["cedar"], ids["delta"] = deployment.leak("cedar", "delta")
        deployment.await_alert("foreign-read", 2)
        deployment.export("disk-full")

        deployment.limit_files(resource.RLIM_INFINITY)
        deployment.rotate()
        ids["late"] = deployment.send("late")
        deployment.export("recovered")
    return ids
