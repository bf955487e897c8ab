"""The usual scenarios, with a sidecar collector for each server and Prometheus watching them."""

import contextlib
import itertools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.engines.sglang import scenarios
from tests.engines.sglang.servers import Server, environment
from tests.live.processes import Prometheus, Sidecar
from tests.support import CLI, run


def watched(folder, prefills, flags, scenario, *arguments):
    """Returns the replies, the alerts that fired or were pending, and each collector's lines and metrics."""
    peers = {name: 32001 + 10 * index for index, name in enumerate(prefills)}
    roles = {name: ["--listen", port] for name, port in peers.items()}
    roles["decode"] = [f"--peer=127.0.0.1:{port}" for port in peers.values()]
    flags = ["--key-file", Path(folder, "key"), "--tenant-pattern", "^([a-z]+)-", *flags]

    def server(folder, name, release, *more, env=None, capture=(), **options):
        """With the environment that `capture --socket-dir` gives its command."""
        show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
        given = json.loads(run(*CLI, "capture", f"--socket-dir={sockets}/{name}", "--", *show).stdout)
        probe = {"KVFORENSICS_CAPTURE": given["KVFORENSICS_CAPTURE"]}
        probe["PYTHONPATH"] = given["PYTHONPATH"].split(":")[0] + ":" + environment(release)["PYTHONPATH"]
        return Server(folder, name, release, *more, capture=None, env=probe | (env or {}), **options)

    with contextlib.ExitStack() as stack:
        sidecars = {}
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        for port, (name, role) in zip(itertools.count(32000, 10), roles.items()):
            command = ["collect", "-o", Path(folder, name), f"--socket-dir={sockets}/{name}", "--metrics", port]
            sidecars[name] = stack.enter_context(Sidecar(Path(folder, f"{name}.txt"), port, *command, *role, *flags))
        prometheus = stack.enter_context(Prometheus(folder, {name: it.metrics for name, it in sidecars.items()}))
        with mock.patch.object(scenarios, "Server", server):
            replies = getattr(scenarios, scenario)(folder, *arguments)
        return {
            "replies": replies,
            "firing": prometheus.alerts(),
            "pending": prometheus.alerts("pending"),
            "lines": {name: each.lines() for name, each in sidecars.items()},
            "metrics": {name: each.scrape().text for name, each in sidecars.items()},
        }
