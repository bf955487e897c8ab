"""A collector process that is killed, suspended or out of disk, under both policies."""

import os
import resource
import signal

import pytest

from kvforensics.collector.control import ControlClient
from kvforensics.errors import BadInput
from tests.guard.rig import alerts_in, eventually, guarded, stored_outputs, unchecked_tokens

pytestmark = pytest.mark.parametrize("policy", ["on", "strict"])


def serve_one_checked_token(engine):
    engine.add("a")
    engine.add("b")
    engine.step("a", "b")
    engine.guard.wait()
    assert engine.tokens == {"a": 1, "b": 1}


def serve_two_steps_in_vain(engine):
    """The second has a wrong read. Only here is the wait short, so that a busy machine fails no other step."""
    engine.guard._wait_seconds = 0.2
    engine.step("a", "b")
    engine.step("a", "b", borrows={"b": "a"})
    eventually(lambda: not engine.guard.is_holding)
    engine.guard._wait_seconds = 60.0


def guard_is_connected(folder):
    try:
        return any(ControlClient(folder).ask("status")["guard"]["guards"].values())
    except BadInput:
        return False


def check_guarded_again(engine):
    engine.add("c")
    engine.add("d")
    engine.step("c", "d")
    engine.guard.wait()
    engine.step("c", "d", borrows={"d": "c"})
    engine.guard.wait()
    assert (engine.tokens["c"], engine.tokens["d"], engine.errors[-1]) == (2, 1, "d")


@pytest.mark.parametrize("suspended_first", [False, True])
def test_killed_and_restarted(tmp_path, capfd, policy, suspended_first):
    """Reports that were sent to a suspended collector die with it, and must be sent again."""
    folder = tmp_path / "capture"
    with guarded(folder, policy) as engine:
        serve_one_checked_token(engine)
        process = engine.collector._process
        if suspended_first:
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
            serve_two_steps_in_vain(engine)
            eventually(lambda: not engine.guard._link.has_reports)
        process.kill()
        process.wait()
        if not suspended_first:
            eventually(lambda: engine.guard._link.channel is None)
            serve_two_steps_in_vain(engine)
        engine.collector.restart_if_dead()
        eventually(lambda: guard_is_connected(folder))
        engine.rejoin()
        engine.step("b")  # recorded, but computed from the wrong read
        engine.guard.wait()
        check_guarded_again(engine)
    log = capfd.readouterr().err
    reason = "collector-late" if suspended_first else "collector-gone"
    if policy == "on":
        assert (engine.tokens["a"], engine.tokens["b"], engine.errors) == (3, 4, ["d"])
        assert unchecked_tokens(folder) == {"a": {1, 2}, "b": {1, 2, 3}}
        assert any(line["kind"] == "unchecked" and reason in line["message"] for line in alerts_in(log, "warning"))
    else:
        assert (engine.tokens["a"], engine.tokens["b"], engine.errors) == (1, 1, ["a", "b", "d"])
        assert not unchecked_tokens(folder)
        assert {output.name for output in stored_outputs(folder) if output.reason == reason} == {"a", "b"}


def test_suspended_and_resumed(tmp_path, capfd, policy):
    folder = tmp_path / "capture"
    with guarded(folder, policy) as engine:
        serve_one_checked_token(engine)
        process = engine.collector._process
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
        serve_two_steps_in_vain(engine)
        process.send_signal(signal.SIGCONT)
        eventually(lambda: engine.guard._passed.fence == engine.fence)
        check_guarded_again(engine)
    findings = alerts_in(capfd.readouterr().err, "finding")
    contained = {finding["reader"]["request"]: finding["contained"] for finding in findings}
    if policy == "on":
        assert (engine.tokens["a"], engine.tokens["b"], engine.errors) == (3, 3, ["b", "d"])
        assert unchecked_tokens(folder) == {"a": {1, 2}, "b": {1, 2}}
    else:
        assert (engine.tokens["a"], engine.tokens["b"], engine.errors) == (1, 1, ["a", "b", "d"])
    assert contained == {"b": policy == "strict", "d": True}


def test_out_of_disk(tmp_path, policy):
    """The checker needs no disk, so nothing is unchecked and nobody else is stopped."""
    folder = tmp_path / "capture"
    reader, writer = os.pipe()  # the limit would hold for a log file too
    with open(reader) as log:
        with open(writer, "wb") as stderr, guarded(folder, policy, log=stderr) as engine:
            serve_one_checked_token(engine)
            resource.prlimit(engine.collector._process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
            engine.step("a", "b")
            eventually(lambda: not ControlClient(folder).ask("status")["writing"])
            check_guarded_again(engine)
            engine.step("a", "b")
            engine.guard.wait()
        lines = log.read()
    assert (engine.tokens["a"], engine.tokens["b"], engine.errors) == (3, 3, ["d"])
    assert {warning["kind"] for warning in alerts_in(lines, "warning")} & {"disk", "unchecked", "fault"} == {"disk"}
    assert [finding["contained"] for finding in alerts_in(lines, "finding")] == [True]
