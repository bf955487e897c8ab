import pytest

from kvforensics.collector.live import cache, coverage, metrics, outlets, peers, port
from tests.live.nodes import Cluster


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Its figures are brought up to date at every turn, and what failed is tried again at once."""
    for module, names in {
        metrics: ["_PUBLISH_SECONDS"],
        coverage: ["_LATE_SECONDS"],
        cache: ["_CENSUS_SECONDS"],
        peers: ["REDIAL_SECONDS"],
        port: ["RETRY_SECONDS"],
    }.items():
        for name in names:
            monkeypatch.setattr(module, name, 0.0)
    monkeypatch.setattr(cache, "_CENSUS_SHARE", float("inf"))
    nodes = Cluster(tmp_path)
    with nodes.errors.open("a") as errors:
        monkeypatch.setattr(outlets, "_STANDARD_ERROR", errors.fileno())
        yield nodes
        nodes.close()
    assert not [line for line in nodes.lines() if line["kind"] == "fault"]
