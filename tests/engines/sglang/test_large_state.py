"""A full-size recurrent state has the same witnesses as a tiny one."""

import pytest

import kvforensics
from tests.engines.sglang import large_state
from tests.engines.sglang.servers import isolated
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


def test_each_step_fingerprints_a_state_of_over_4_mib(tmp_path):
    replies = isolated(large_state.two_requests, tmp_path, "1.0.1")
    assert [reply["status"] for reply in replies] == [200, 200]
    capture = kvforensics.open(tmp_path / "server")
    assert found(capture) == [("foreign-read", "unfilled-page", "b-fault", "a-fault", [[0, 1]])]
    states = capture.coverage.loc["kv-state"]
    assert "bytes" in states.witnesses
    assert states.fingerprints >= 2 * large_state.ANSWER
    assert states.fingerprints_skipped == 0
