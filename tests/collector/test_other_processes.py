import os
import subprocess
import sys

import pytest

import kvforensics
from kvforensics.collector.gpu import other_processes
from kvforensics.collector.gpu.other_processes import ProcessScan
from tests.collector.fake_proc import CONTAINER, HOST, Proc

SHELL = 100
LAUNCHER = 200
ENGINE = 300
OTHER = 400
GPU = "/dev/nvidia0"


@pytest.fixture
def host(tmp_path):
    proc = Proc(tmp_path, HOST)
    proc.add(SHELL)
    proc.add(LAUNCHER, SHELL, session=SHELL)
    proc.add(ENGINE, LAUNCHER, LAUNCHER, SHELL)
    return proc


@pytest.fixture
def container(tmp_path):
    proc = Proc(tmp_path, CONTAINER)
    proc.add(LAUNCHER)
    proc.add(ENGINE, LAUNCHER, file=GPU, ring=True)
    return proc


def others(proc, listed, engines=(ENGINE,), holders=(ENGINE,), mps=False):
    return tuple(ProcessScan(engines, proc.path).others(listed, holders, mps))


@pytest.mark.parametrize(
    "process",
    [
        pytest.param({"parent": ENGINE}, id="a child in a session of its own"),
        pytest.param({"parent": LAUNCHER}, id="the launcher's child"),
        pytest.param({"group": LAUNCHER, "session": SHELL}, id="an orphan of the same job"),
        pytest.param({"name": "nvidia-cuda-mps"}, id="the MPS server"),
    ],
)
def test_helpers_are_no_strangers(host, process):
    host.add(OTHER, **process)
    assert others(host, [LAUNCHER, ENGINE, OTHER]) == (0, ())


def test_workers_with_a_process_group_each_belong_together(tmp_path):
    proc = Proc(tmp_path, HOST)
    proc.add(LAUNCHER)
    for worker in (ENGINE, OTHER):
        proc.add(worker, LAUNCHER, session=LAUNCHER)
    assert others(proc, [LAUNCHER, ENGINE, OTHER]) == (0, ())


@pytest.mark.parametrize("process", [{}, {"parent": SHELL, "session": SHELL}], ids=["a daemon", "the shell's next job"])
def test_a_stranger_is_named_unless_it_is_recorded_too(host, process):
    host.add(OTHER, **process)
    assert others(host, [ENGINE, OTHER]) == (1, (OTHER,))
    assert others(host, [ENGINE, OTHER], engines=(ENGINE, OTHER)) == (0, ())


def test_an_engine_in_a_container_is_found_from_the_host(tmp_path):
    proc = Proc(tmp_path, HOST)
    proc.add(ENGINE, inner=7)
    proc.add(OTHER, inner=8)
    assert others(proc, [ENGINE, OTHER], [7], [7]) == (1, (OTHER,))


def test_nobody_is_accused_or_cleared_where_a_process_cannot_be_seen(host):
    host.add(OTHER)
    assert others(host, [ENGINE, 999]) == others(host, [OTHER]) == others(host, None) == (None, ())
    assert others(host, [ENGINE, OTHER], holders=()) == (None, ())


def test_in_a_container_strangers_are_counted(container):
    assert others(container, [9001]) == (0, ())
    assert others(container, [9001, 9002, LAUNCHER]) == (2, ())
    assert others(container, [9001, 9002], mps=True) == (None, ())


@pytest.mark.parametrize("file", ["/dev/nvidiactl", None], ids=["open", "exiting"])
def test_a_containers_helper_may_be_the_second_process(container, file):
    container.add(OTHER, file=file)
    assert others(container, [9001, 9002]) == (None, ())
    assert others(container, [9001, 9002, 9003]) == (1, ())


def test_a_driver_that_hides_other_containers_clears_nobody(container):
    assert others(container, [ENGINE]) == (None, ())


def test_a_sidecar_that_cannot_see_the_engine_knows_nothing(container):
    assert others(container, [9001, 9002, 9003], [LAUNCHER], [LAUNCHER]) == (None, ())


def test_the_real_proc_is_read_rightly(monkeypatch):
    monkeypatch.setattr(other_processes, "_HOST_NAMESPACE", os.readlink("/proc/self/ns/pid"))
    # Each ends when its input does. The second is an orphan in a session of its own, and so nobody's helper.
    waits = "import os; print(os.getpid(), flush=True); os.read(0, 1)"
    orphan = f"import os\nif os.fork(): os._exit(0)\nos.setsid()\n{waits}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", waits], start_new_session=True, **pipes) as child,
        subprocess.Popen([sys.executable, "-c", orphan], **pipes) as parent,
    ):
        helper, stranger = (int(each.stdout.readline()) for each in (child, parent))
        parent.wait()
        engine = [os.getpid()]
        assert ProcessScan(engine).others([*engine, helper, stranger], engine) == (1, (stranger,))


@pytest.mark.slow
def test_a_recorded_process_is_known_by_its_ring(tmp_path, monkeypatch):
    monkeypatch.setattr(other_processes, "_HOST_NAMESPACE", "elsewhere")
    with kvforensics.Recorder(tmp_path / "capture"):
        for pid, count in ((os.getpid(), 0), (os.getppid(), None)):
            assert ProcessScan([pid]).others([-1], [pid]).at_least == count
