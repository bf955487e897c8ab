"""64 nodes, on local cores and on a real Dask cluster on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

import kvforensics
from kvforensics.analysis.loading import executors
from kvforensics.cli.main import main
from tests.analysis.loading.rig import Fleet, all_to_all
from tests.support import CLI, ROOT, Page, run, started, wait_for

pytestmark = pytest.mark.slow
DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    routes = [route for index, route in enumerate(all_to_all(32, 32)) if index // 32 - index % 32 in (0, 1, 5, -31)]
    made = Fleet(tmp_path_factory.mktemp("fleet"), routes, 200, faulty=0.05)
    made.expected = kvforensics.open(*made.paths, trace=False, jobs=1).to_dict()
    assert len(made.paths) == 64
    assert {each["reader"]["request"] for each in made.expected["findings"]} == made.harmed != set()
    return made


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def cluster(folder, count):
    import distributed

    port = free_port()
    with contextlib.ExitStack() as stack, (folder / "dask.log").open("w") as log:
        address, quietly = f"tcp://127.0.0.1:{port}", {"cwd": folder, "stdout": log, "stderr": log}
        stack.enter_context(started(*DASK, "scheduler", "--port", port, *LOOPBACK, **quietly))
        worker = *DASK, "worker", address, "--nthreads", 1, "--no-nanny", *LOOPBACK
        for _ in range(count):
            stack.enter_context(started(*worker, **quietly))
        client = stack.enter_context(distributed.Client(address, timeout=120, set_as_default=False))
        client.wait_for_workers(count, timeout=120)
        yield address, client


def test_on_dask_with_a_worker_killed_midway_the_result_is_the_same(fleet, tmp_path):
    with cluster(tmp_path, 2) as (address, client):
        victim, pid = min(client.run(os.getpid).items())
        relative = [path.name for path in fleet.paths]
        with started(
            *CLI, "analyze", *relative, "--json", "--scheduler", address, cwd=fleet.paths[0].parent
        ) as analyze:
            wait_for(lambda: analyze.poll() is not None or "Checking" in str(client.processing().get(victim)), 60)
            assert analyze.poll() is None, analyze.stderr.read()
            os.kill(pid, signal.SIGKILL)
            printed, errors = analyze.communicate(timeout=240)
        assert analyze.returncode == 1, errors
        assert json.loads(printed) == fleet.expected
        assert list(client.nthreads()) != [victim] and len(client.nthreads()) == 1


def test_on_local_cores_from_a_script_with_no_main_guard_the_result_is_the_same(fleet, tmp_path):
    (tmp_path / "script.py").write_text(
        "import json, sys, kvforensics\nprint(json.dumps(kvforensics.open(*sys.argv[1:], jobs=2).to_dict()))"
    )
    result = run(sys.executable, tmp_path / "script.py", *fleet.paths)
    assert (result.stderr, json.loads(result.stdout)) == ("", fleet.expected)


def test_a_missing_and_an_unreadable_node_are_named_gaps_in_the_report(fleet, tmp_path):
    shutil.copytree(fleet.paths[0].parent, tmp_path / "fleet")
    paths = sorted((tmp_path / "fleet").iterdir())
    shutil.rmtree(tmp_path / "fleet/prefill-07")
    (tmp_path / "fleet/decode-20/segment-000001.h5").write_bytes(b"<html>504 Gateway Time-out</html>")
    assert main(["report", *map(str, paths), "-o", str(tmp_path / "report.html")]) == 0
    text = Page((tmp_path / "report.html").read_text()).text
    assert "prefill-07 does not exist" in text and "decode-20/segment-000001.h5 is not an HDF5 file" in text
    assert "Altered: it does not match" in text and "segment-000001.h5 was changed" in text


def test_a_report_without_a_node_does_not_call_its_evidence_intact(fleet, tmp_path):
    assert main(["report", *map(str, fleet.paths[:2]), str(tmp_path / "lost"), "-o", str(tmp_path / "report.md")]) == 0
    assert "**Incomplete**" in (tmp_path / "report.md").read_text()


def test_findings_and_pools_are_named_by_their_node(fleet):
    assert {each["pool"] for each in fleet.expected["coverage"]["pools"]} == {
        f"{path.name}/{path.name.split('-')[0]}" for path in fleet.paths
    }
    assert all(each["pool"] == f"{each['node']}/decode" for each in fleet.expected["findings"])


def test_ctrl_c_leaves_no_process_and_no_file_behind(fleet, tmp_path):
    with started(*CLI, "report", *fleet.paths, "--jobs", 2, "-o", tmp_path / "report.html") as report:
        children = Path(f"/proc/{report.pid}/task/{report.pid}/children")
        pids = wait_for(lambda: len(found := children.read_text().split()) >= 3 and found)
        time.sleep(0.5)
        os.killpg(report.pid, signal.SIGINT)
        assert (*report.communicate(timeout=60), report.returncode) == ("", "", 130)
        wait_for(lambda: not any(is_running(pid) for pid in pids), 20)
    assert list(tmp_path.iterdir()) == []


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"


def die_of_three(number):
    return os.kill(os.getpid(), signal.SIGKILL) if number == 3 else number


def test_a_job_that_kills_its_process_costs_no_other(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with executors.on_cores(2) as pool:
        results = pool.map("Counting", die_of_three, range(6))
    assert [type(each) if index == 3 else each for index, each in enumerate(results)] == [
        0,
        1,
        2,
        executors.WorkerDied,
        4,
        5,
    ]


def test_a_scheduler_that_is_not_there_is_bad_input(monkeypatch, capsys):
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 0.5)
    assert main(["analyze", str(ROOT / "captures/demo-leak"), "--scheduler", f"127.0.0.1:{free_port()}"]) == 2
    assert "no Dask scheduler answers" in capsys.readouterr().err
