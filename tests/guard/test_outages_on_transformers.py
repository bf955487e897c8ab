"""A real engine whose collector is suspended and then killed, judged by what its clients received."""

import json
import sys
from pathlib import Path

import pytest

from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.transformers.plans import RIG
from tests.guard.rig import alerts_in, unchecked_tokens
from tests.support import cli

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("policy", ["on", "strict"])
def test_an_outage_follows_the_policy_and_ends_with_it(tmp_path, monkeypatch, policy):
    monkeypatch.setenv("PYTHONPATH", str(RIG))
    folder = tmp_path / "capture"
    script = Path(__file__).with_name("transformers_outages.py")
    process = cli("capture", "-o", folder, "--guard", policy, "--guard-wait", "8", "--", sys.executable, script, folder)
    assert process.returncode == 0, process.stderr
    received = json.loads(process.stdout)
    answer = received["healthy"]
    assert (len(answer[0]), answer[1]) == (6, None)
    in_outage = answer if policy == "on" else [[], ERROR_MESSAGE]
    assert received == {
        **dict.fromkeys(["healthy", "resumed", "restarted"], answer),
        **dict.fromkeys(["suspended", "killed"], in_outage),
    }
    reasons = {"collector-late", "collector-gone"}
    if policy == "on":
        assert unchecked_tokens(folder) == {"suspended": set(range(6)), "killed": set(range(6))}
        warnings = " ".join(warning["message"] for warning in alerts_in(process.stderr, "warning"))
        assert all(f"unchecked ({reason})" in warnings for reason in reasons)
    else:
        assert not unchecked_tokens(folder)
        assert {line["reason"] for line in alerts_in(process.stderr, "guard")} == reasons
