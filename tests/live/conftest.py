import pytest

from kvforensics.collector import tcp_port
from kvforensics.collector.alerts import sinks
from kvforensics.collector.metrics import cache, coverage, exporter
from kvforensics.collector.peers import senders
from tests.live.nodes import Cluster


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Its figures are brought up to date at every turn, and what failed is tried again at once."""
    for module, names in {
        exporter: ["_PUBLISH_SECONDS"],
        coverage: ["_SETTLE_SECONDS"],
        cache: ["_CENSUS_SECONDS"],
        senders: ["RECONNECT_SECONDS"],
        tcp_port: ["RETRY_SECONDS"],
    }.items():
        for name in names:
            monkeypatch.setattr(module, name, 0.0)
    monkeypatch.setattr(cache, "_CENSUS_SHARE", float("inf"))
    nodes = Cluster(tmp_path)
    with nodes.errors.open("a") as errors:
        monkeypatch.setattr(sinks, "_STDERR", errors.fileno())
        yield nodes
        nodes.close()
    assert not [line for line in nodes.lines() if line["kind"] == "fault"]
