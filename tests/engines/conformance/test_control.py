"""Starting, stopping, a killed collector, snapshots and failing hooks, in the middle of each real engine's traffic."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import kvforensics
from tests.engines.conformance.cases import prompt, request
from tests.engines.conformance.driver import PAGE, Request, Script
from tests.support import CLI, cli, found

pytestmark = pytest.mark.engine

SHARED = prompt("shared", 2 * PAGE + 3)
LONG = prompt("long", 110)


def traffic(name):
    """One request runs throughout. The others come and go, on its prefix and on each other's freed pages."""
    others = [
        Request(f"{name}-{index}", [*SHARED[: 35 - index % 2 * PAGE], *prompt(index, 9)], 9, joins_after=2 + 7 * index)
        for index in range(9)
    ]
    return [Request(name, [*SHARED, 11, 12], 75), *others]


ROUNDS = [
    [request("unrecorded", 60, 4, SHARED)],
    [Request("chunked", LONG, 3)],
    traffic("runner"),
    [request("stale-writer", 40, 4)],
    [request("stale-reader", 40, 6)],
    [request("bystander", 40, 4)],
    [request("chosen", 5, 80, SHARED), request("beside", 20, 80)],
    [request("asleep-1", 7, 80, SHARED), request("asleep-2", 20, 80)],
    [request("restart", 20, 6)],
    traffic("again"),
]
CUES = [
    ["chunked", 1, "start"],
    ["chunked", 3, "stop"],
    ["runner", 5, "start"],
    ["runner", 20, "stop"],
    ["runner", 35, "start"],
    ["runner", 50, "kill"],
    ["chosen", 4, "snapshot", "one", "--request", "chosen"],
    ["asleep-1", 3, "stop"],
    ["asleep-1", 4, "snapshot", "all"],
    ["restart", 2, "start"],
    ["again", 2, "break"],
]


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("transformers", marks=pytest.mark.core),
        pytest.param("sglang", marks=pytest.mark.sglang),
        pytest.param("vllm", marks=pytest.mark.vllm),
    ],
)
def test_an_operator_may_act_at_any_step(engine, tmp_path):
    operator = {"source": str(Path(__file__).with_name("operating.py")), "folder": str(tmp_path), "cli": CLI}
    faults = {
        "stale_row": {"reader": "stale-reader", "writer": "stale-writer", "pages": 2},
        "operator": operator | {"cues": CUES},
    }
    driver = importlib.import_module(f"tests.engines.{engine}.conformance")
    served = driver.serve(tmp_path, Script(40, ROUNDS, faults, options=["--standby"]))
    capture = kvforensics.open(served.capture)
    said = [json.loads(line) for line in (tmp_path / "said.jsonl").read_text().splitlines()]
    verdicts = capture.requests.groupby("request").verdict.agg(set)

    assert [(command, status) for command, status, _ in said] == [
        (command, 0) for _, _, command, *_ in CUES if command not in ("kill", "break")
    ], said
    assert served.hits["runner-0"] == 2 * PAGE
    assert found(capture) == [("foreign-read", "stale-pointer", "stale-reader", "stale-writer", [[0, 2 * PAGE]])]
    assert set(capture.hazards.kind) <= {"pool-smaller-than-context"}, capture
    assert "unrecorded" not in verdicts and "asleep-2" not in {*capture.requests.query("status == 'finished'").request}
    assert (verdicts["runner"], verdicts["runner-1"], verdicts["bystander"]) == ({"inconclusive"},) * 2 + ({"clean"},)
    gaps = "\n".join(capture.gaps.why)
    assert "between a stop and a start" in gaps and "while its collector was gone" in gaps
    assert "before it joined a recording" not in gaps
    assert served.errors.count("the collector is gone") in (1, 2), "once for each of the engine's links"
    assert "cannot reach the collector" not in served.errors

    broken = set((tmp_path / "broken").read_text().split())
    assert len(broken) >= 6 and all(f"the hook on {method} failed" in gaps for method in broken)
    assert "secret" not in gaps + served.errors
    for first, again in zip(traffic("runner"), traffic("again"), strict=True):
        assert served.answers[first.name] == served.answers[again.name]

    for folder, names in (("one", ["chosen"]), ("all", ["asleep-1", "asleep-2"])):
        snapshot = kvforensics.open(tmp_path / folder)
        assert sorted(snapshot.requests.request) == names
        assert snapshot.verdict == "inconclusive" and "this is a snapshot" in snapshot.gaps.why[0]
        assert cli("verify", tmp_path / folder).returncode == 0
        for name in names:
            table = snapshot.block_table(name)
            truth = np.load(tmp_path / f"{name}.npz")
            assert table.position.tolist() == list(range(len(table))) and len(table) > 20
            assert table.slot.tolist() == truth["slots"][: len(table)].tolist()
            # Sorted: each rig has its own order of a slot's layers and heads.
            stored = np.sort(snapshot.kv(table.slot).reshape(len(table), -1))
            assert stored.any() and stored.tobytes() == np.sort(truth["kv"][: len(table)]).tobytes()
        assert kvforensics.plot_kv(snapshot).axes
