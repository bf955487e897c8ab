"""Lines on standard error, and the command of --on-finding."""

import json
import os
import select
import shlex
import socket

import pytest

import kvforensics
from kvforensics.check.health import PoolHealth
from kvforensics.cli.main import main
from kvforensics.collector.alerts import sinks, writer
from tests import scenes
from tests.live.scraping import alerts_in, named
from tests.scenes import A_HAS_LEFT, B_ARRIVES, B, arrive, read
from tests.support import CLI, found, run

LEAK = [*A_HAS_LEFT, B_ARRIVES, read("b", 0, 4)]


def test_a_finding_is_one_line_with_the_fields_of_analyze(cluster):
    node = cluster.node()
    node.engine().run(scenes.incident())
    [line] = cluster.until(node.lines)
    [finding] = kvforensics.open(node.close()).to_dict()["findings"]
    shared = ("kind", "cause", "pool", "reader", "writer", "positions", "token_count", "origin")
    assert node.lines() == [
        {"alert": "finding", "time": line["time"], "host": socket.gethostname(), "capture": str(node.folder)}
        | {"next": f"kvforensics analyze {node.folder}"}
        | {field: finding[field] for field in shared}
    ]
    assert main(shlex.split(line["next"])[1:]) == 1


@pytest.mark.parametrize("name", [*scenes.HOSTILE, "$(touch ran) `touch ran` '\"\n"])
def test_the_command_gets_the_line_on_its_standard_input_and_nowhere_else(cluster, monkeypatch, capfd, name):
    monkeypatch.chdir(cluster.folder)
    node = cluster.node(on_finding='cat >> told; echo "chatter $# $(env | grep -c foreign-read)"')
    node.engine().run(scenes.named(name, name + "2"))
    assert node.findings() == [("foreign-read", "stale-pointer", name + "2", name, [[0, 4]])]
    assert alerts_in((cluster.folder / "told").read_text()) == node.lines("finding")
    assert [line["kind"] for line in node.lines("warning")] == ["gap"]
    assert "chatter 0 0\n" in cluster.errors.read_text() and not capfd.readouterr().out
    assert not (cluster.folder / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "failure"),
    [("exit 3", "status 3"), ("/no/such/program", "status 127"), ("sleep 600 & wait", "ended after 0.3 s")],
)
def test_a_command_that_fails_is_a_warning(cluster, monkeypatch, command, failure):
    monkeypatch.setattr(sinks, "COMMAND_SECONDS", 0.3 if "sleep" in command else 60)
    node = cluster.node(on_finding=command)
    node.engine().run(LEAK)
    [warning] = cluster.until(lambda: node.lines("warning"))
    assert warning["kind"] == "on-finding" and failure in warning["message"]


@pytest.mark.slow
def test_a_slow_command_holds_up_nothing_and_its_queue_is_bounded(cluster, monkeypatch):
    monkeypatch.setattr(sinks, "_MAX_QUEUED", 30)
    gate = cluster.folder / "gate"
    told = cluster.folder / "told"
    node = cluster.node(on_finding=f"until [ -e {gate} ]; do sleep 0.05; done; cat >> {told}")
    engine = node.engine()
    events = scenes.crowd(40)
    for start in range(0, len(events), 10):
        engine.run(events[start : start + 10])
        cluster.until(lambda: len(node.lines("finding")) == node.scrape()("findings_total"))
    dropped = node.scrape()("alerts_dropped_total", by="command")
    assert len(node.lines("finding")) == 40 and 6 <= dropped <= 10 and not told.exists()
    gate.touch()
    node.close()
    assert len(alerts_in(told.read_text())) == 40 - dropped
    assert [line["kind"] for line in node.lines("warning")] == ["on-finding"]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_full_standard_error_stalls_nothing_and_loses_nothing(cluster, monkeypatch, blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    while select.select([], [writing], [], 0)[1]:
        os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, blocking)
    monkeypatch.setattr(sinks, "_STDERR", writing)
    node = cluster.node()
    node.engine().run(scenes.crowd(3))
    assert node.scrape()("findings_total") == 3
    with open(reading) as pipe, open(writing):
        readers = (json.loads(line)["reader"]["request"] for line in pipe if line.strip())
        assert [next(readers) for _ in range(3)] == ["r0", "r1", "r2"]


@pytest.mark.slow
def test_a_storm_is_bounded_and_counted_and_hides_no_other_kind(cluster, monkeypatch):
    monkeypatch.setattr(writer, "_FINDING_RATE", (200, 0.0))
    node = cluster.node()
    node.engine().run([*scenes.crowd(250), arrive("last", B), read("last", 60, 64)])
    scrape = node.scrape()
    assert (scrape("findings_total"), scrape("alerts_dropped_total", by="storm")) == (251, 50)
    assert [each[0] for each in node.findings()] == ["foreign-read"] * 200 + ["blank-read"]
    assert [(line["kind"], line["left_out"]) for line in node.lines("warning")] == [("storm", 50)]


def test_ranks_give_one_alert_but_another_server_or_a_reused_id_gives_its_own(cluster):
    node = cluster.node()
    again = [arrive("c", B, "beta"), read("c", 0, 4)]
    for server, rank in (("one", 0), ("one", 1), ("two", 0)):
        engine = node.engine(server=server, rank=rank, ranks=2).run(LEAK)
        if server == "one":
            frame = engine.frame(*again)
            frame[0].info["name"] = "b"
            engine.take(frame)
    assert node.scrape()("findings_total") == 3
    assert len(node.findings()) == len(found(kvforensics.open(node.folder))) == 3


def test_a_line_fits_in_one_write_to_a_pipe(cluster):
    node = cluster.node()
    name = "\N{GRINNING FACE}" * 4096
    node.engine().run(scenes.named(name, "b", name, name))
    node.close()
    assert max(map(len, cluster.errors.read_text().splitlines(keepends=True))) <= select.PIPE_BUF
    [line] = node.lines("finding")
    assert line["truncated"] and name.startswith(line["writer"]["request"]) and line["reader"]["request"] == "b"


def test_warnings_are_limited_and_counted_and_run_no_command(cluster):
    node = cluster.node(on_finding=f"touch {cluster.folder}/ran")
    node.engine().run([scenes.pool(), *({"event": "gap", "why": f"why {index // 2}"} for index in range(100))])
    node.monitor.warn("disk", "it is full")
    scrape = node.scrape()
    assert (scrape("gaps_total"), scrape("warnings_total", kind="disk")) == (100, 1)
    node.close()
    gaps = [(line["message"], line["left_out"]) for line in node.lines() if line["kind"] == "gap"]
    assert gaps[:2] == [("why 0", 0), ("why 1", 1)] and len(gaps) < 25
    assert "disk" in {line["kind"] for line in node.lines("warning")} and not (cluster.folder / "ran").exists()


def test_a_fault_in_the_metrics_costs_no_event_and_no_alert(cluster, monkeypatch):
    monkeypatch.setattr(PoolHealth, "allocate", lambda *_: int("secret"))
    node = cluster.node()
    node.engine().run(LEAK)
    assert node.findings() == found(kvforensics.open(node.folder)) != []
    assert [line["kind"] for line in node.lines("warning")] == ["fault"] and "secret" not in cluster.errors.read_text()
    cluster.errors.write_text("")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--peer host:1", "need --key-file"),
        ("--listen 9401", "need --key-file"),
        ("--key-file key --peer 9401", "prefill-0:9401"),
        ("--metrics 70000", "not an address"),
        ("--metrics ::1:9400", "[::1]:9400"),
        ("--metrics some-name:9400", "0.0.0.0:9400"),
        ("--key-file key --metrics 9400 --listen localhost:9400", "its own port"),
        ("--on-finding=", "is empty"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(tmp_path, monkeypatch, capsys, flags, advice):
    monkeypatch.chdir(tmp_path)
    assert main(["capture", "-o", "out", *flags.split(), "--", "touch", "ran"]) == 2
    assert advice in capsys.readouterr().err and not os.listdir()


ENGINE = """
import json, os, sys, time, kvforensics
with kvforensics.Recorder() as recorder:
    for event in json.loads(sys.argv[1]):
        recorder.event(**event)
    while not os.path.exists(sys.argv[2]):
        time.sleep(0.01)
print("served")
"""


@pytest.mark.slow
def test_capture_runs_the_command_while_its_engine_serves(tmp_path):
    told = tmp_path / "told"
    command = f"cat > {told}.new; grep SigIgn /proc/self/status >> {told}.new; echo chatter; mv {told}.new {told}"
    flags = ["-o", tmp_path / "out", "--on-finding", command]
    process = run(*CLI, "capture", *flags, "--", CLI[0], "-c", ENGINE, json.dumps(LEAK), told)
    assert (process.returncode, process.stdout) == (0, "served\n")
    assert named(alerts_in(process.stderr)) == named(alerts_in(told.read_text())) == found(kvforensics.open(flags[1]))
    assert process.stderr.splitlines()[-1].startswith("kvforensics: Next: ")
    terminate = 1 << 14
    assert not int(told.read_text().split()[-1], 16) & terminate, "the command could not be terminated"
