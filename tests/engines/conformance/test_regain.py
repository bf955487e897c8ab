"""A cached system prompt and a finished request's KV outlast a killed collector, on each real engine."""

import importlib
from pathlib import Path

import pytest

import kvforensics
from tests.engines.conformance.cases import prompt, request
from tests.engines.conformance.driver import PAGE, Request, Script
from tests.support import CLI, found

pytestmark = pytest.mark.engine

SYSTEM = prompt("system", 2 * PAGE)
LATER = [request(f"later-{index}", 5 + index, 3, SYSTEM) for index in range(18)]
ROUNDS = [
    [request("first", 9, 3, SYSTEM)],
    [request("stale-writer", 40, 4)],
    [request("committing", 20, 6)],
    [request("killing", 20, 6)],
    *(LATER[index : index + 3] for index in range(0, len(LATER), 3)),
    [request("stale-reader", 40, 6)],
    [Request("stale-control", prompt("stale-reader", 40), 6)],
]
# A `stop` returns once all is on disk, so the kill finds the same segment on a machine of any speed.
CUES = [["committing", 1, "stop"], ["committing", 2, "start"], ["killing", 2, "kill"]]


@pytest.mark.parametrize(
    "engine",
    [
        "transformers",
        pytest.param("sglang", marks=pytest.mark.sglang),
        pytest.param("vllm", marks=pytest.mark.vllm),
    ],
)
def test_verdicts_return_after_a_restart(engine, tmp_path):
    operator = {"source": str(Path(__file__).with_name("operating.py")), "folder": str(tmp_path), "cli": CLI}
    faults = {
        "stale_row": {"reader": "stale-reader", "writer": "stale-writer", "pages": 2},
        "operator": operator | {"cues": CUES},
    }
    driver = importlib.import_module(f"tests.engines.{engine}.conformance")
    served = driver.serve(tmp_path, Script(128, ROUNDS, faults))
    assert {served.hits[each.name] for each in LATER} == {2 * PAGE}
    assert served.answers["stale-reader"] != served.answers["stale-control"]

    for path in (served.capture, max(served.capture.glob("*.h5"))):
        capture = kvforensics.open(path)
        later = capture.requests[capture.requests.request.str.startswith("later")]
        assert later.verdict.tolist() == ["clean"] * len(LATER)
        assert found(capture) == [("foreign-read", "stale-pointer", "stale-reader", "stale-writer", [[0, 2 * PAGE]])]
        assert "while its collector was gone" in "\n".join(capture.gaps.why)
        assert capture.requests.request.tolist().count("stale-writer") == 1
