"""What an operator's tools get under a guard."""

import json
import subprocess

from kvforensics.collector.live_options import HostPort, LiveOptions
from tests.guard.rig import eventually, stepped
from tests.live.scraping import free_port, scrape
from tests.support import ROOT


def test_the_metrics_and_the_command_tell_contained_from_delivered(tmp_path):
    port = free_port()
    alerts = tmp_path / "alerts.jsonl"
    live = LiveOptions(on_finding=f"cat >> {alerts}", metrics=HostPort("127.0.0.1", port))
    with stepped(tmp_path / "capture", live=live) as engine:
        for name in ("lender", "delivered", "contained"):
            engine.add(name)
        engine.step("delivered", borrows={"delivered": "lender"})
        engine.time_out()
        engine.settle()
        engine.step("contained", borrows={"contained": "lender"})
        engine.settle()
        eventually(lambda: engine.collector.turn() or scrape(port)("guard_findings_total") == 2)
        metrics = scrape(port)
    assert metrics("guards", policy="on") == metrics("guards") == 1
    assert metrics("guard_findings_total", output="delivered") == metrics("guard_delivered_requests_total") == 1
    assert metrics("guard_stopped_requests_total", reason="wrong-read") == 2
    assert metrics("guard_unchecked_tokens_total", reason="collector-late") == 1
    for line in alerts.read_text().splitlines():
        drained = tmp_path / json.loads(line)["reader"]["request"]
        subprocess.run(["sh", ROOT / "deploy/kubernetes/drain.sh", drained], input=line, text=True, check=True)
    assert len(alerts.read_text().splitlines()) == 2
    assert [(tmp_path / name).exists() for name in ("delivered", "contained")] == [True, False]


def test_a_finding_that_no_guard_answers_for_is_delivered(tmp_path):
    with stepped(tmp_path) as engine:
        engine.add("a")
        engine.add("b")
        engine.guard.close()
        engine.step("b", borrows={"b": "a"})
        engine.settle = engine.collector.turn
        engine.settle()
        assert engine.collector.status()["findings"] == {"contained": 0, "delivered": 1}
