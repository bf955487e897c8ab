"""Reading a collector's metrics and lines as an operator's tools would."""

import json
import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def alerts_in(text):
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith('{"alert"')]


def named(findings):
    """As `support.found` has them."""
    return [
        (it["kind"], it["cause"], it["reader"]["request"], (it["writer"] or {}).get("request"), it["positions"])
        for it in findings
        if it["alert"] == "finding"
    ]


def scrape(port):
    with DIRECT.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        return Scrape(reply.read().decode())


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series with these labels, or None if there is none."""
        values = [
            each.value
            for each in self.samples
            if each.name == f"kvforensics_{name}" and labels.items() <= each.labels.items()
        ]
        return sum(values) if values else None
