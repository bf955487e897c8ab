"""Real collectors and a real Prometheus, on loopback, each in a session of its own."""

import contextlib
import json
import subprocess
import time
import urllib.parse
from pathlib import Path

from tests.live.scraping import DIRECT, alerts_in, free_port, scrape
from tests.support import CLI, ROOT, wait_for

PROMETHEUS = ROOT / ".rigs/prometheus/usr/bin"
RULES = ROOT / "deploy/prometheus/rules.yaml"


def _or_none(function, *arguments):
    with contextlib.suppress(OSError):
        return function(*arguments)


class _Process(contextlib.AbstractContextManager):
    def __init__(self, log, *command):
        self.log = Path(log)
        with self.log.open("a") as file:
            self.process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, start_new_session=True)

    def until(self, function, *arguments):
        def ready():
            assert self.process.poll() is None, self.log.read_text()
            return _or_none(function, *arguments)

        return wait_for(ready)

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(60)


class Sidecar(_Process):
    def __init__(self, log, metrics, *arguments):
        super().__init__(log, *CLI, *arguments)
        self.metrics = metrics
        self.until(lambda: self.scrape()("recording"))

    def scrape(self):
        return scrape(self.metrics)

    def lines(self):
        return alerts_in(self.log.read_text())


class Prometheus(_Process):
    """With the shipped rules. `targets` has each instance's name and port."""

    def __init__(self, folder, targets):
        self._port = free_port()
        settings = Path(folder, "prometheus.json")
        self._targets = len(targets)
        groups = [{"targets": [f"127.0.0.1:{port}"], "labels": {"instance": name}} for name, port in targets.items()]
        job = {"job_name": "kvforensics", "static_configs": groups}
        every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings.write_text(json.dumps({"global": every, "rule_files": [str(RULES)], "scrape_configs": [job]}))
        flags = [f"--config.file={settings}", f"--storage.tsdb.path={folder}/prometheus"]
        flags += [f"--web.listen-address=127.0.0.1:{self._port}"]
        super().__init__(Path(folder, "prometheus.txt"), PROMETHEUS / "prometheus", *flags)

    def query(self, expression):
        address = f"http://127.0.0.1:{self._port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with DIRECT.open(address, timeout=30) as reply:
            return [each["metric"] for each in json.load(reply)["data"]["result"]]

    def alerts(self, state="firing"):
        """All that ever were in that state, once every target has been scraped anew and the rules have run."""
        for _ in range(3):
            self.until(self.query, f"min(timestamp(up)) > {time.time()} and count(up == 1) == {self._targets}")
        ever = self.query(f'count by (alertname, instance) (count_over_time(ALERTS{{alertstate="{state}"}}[1h]))')
        return sorted([each["alertname"], each["instance"]] for each in ever)
