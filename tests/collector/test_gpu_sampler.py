"""The real pynvml on a stand-in for NVIDIA's library."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pynvml
import pytest

import kvforensics
from kvforensics.collector.gpu import reader, sampler
from kvforensics.collector.gpu.other_processes import ProcessScan
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from tests.collector.fake_proc import HOST, Proc
from tests.gpu_scenes import DRIVER, GIB, NAME, uuid
from tests.scenes import A_HAS_LEFT
from tests.support import cli, run, wait_for

ENGINE = 300
STRANGER = 400
INSTANCE = 10
OTHER_INSTANCE = 11


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("fake_nvml.c")], check=True)
    return path


@pytest.fixture
def nvml(library, tmp_path, monkeypatch):
    """Sets what the library answers."""

    def answer(device=0, **numbers):
        for name, value in numbers.items():
            (tmp_path / "draft").write_text(" ".join(map(str, value if isinstance(value, list) else [value])))
            (tmp_path / "draft").replace(tmp_path / f"{name}-{device}")

    proc = Proc(tmp_path / "proc", HOST)
    proc.add(ENGINE)
    proc.add(STRANGER)
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(reader, "ProcessScan", partial(ProcessScan, proc=proc.path))
    monkeypatch.setattr(sampler, "READING_SECONDS", 0.005)
    answer(count=2, used=60 * GIB, corrected=5, uncorrected=2, pids=[ENGINE])
    yield answer
    answer(hang=0)
    for thread in [each for each in threading.enumerate() if each.name == "nvml"]:
        thread.join(5)


class Collecting:
    """A collector's pipeline and sampler, with an engine that has served a request."""

    def __init__(self, tmp_path, gpu=None, pid=ENGINE, keep=None):
        self.folder = tmp_path / "capture"
        self.warnings = []
        self.folder.mkdir()
        info = {"devices": sampler.describe_gpus()}
        self.pipeline = EventPipeline(self.folder, Settings(), Digests(), info, keep, self.warn)
        self.sampler = sampler.GpuSampler(self.pipeline, self.warn)
        self.pipeline.observers.append(self.sampler)
        self.source = SourceIngest(self.pipeline.ingest, {"engine": "Recorder", "pid": pid})
        vocabulary = PublicEventParser()
        events = [each for event in A_HAS_LEFT for each in vocabulary.translate(event)]
        events[0].info["gpu"] = gpu or uuid(0)
        for event in events:
            self.source.feed(event)

    def warn(self, kind, sentence):
        self.warnings.append((kind, sentence))

    def poll_until(self, condition):
        wait_for(lambda: self.sampler.poll() or condition(), 20)

    def read(self, times=4):
        """Until so many readings were taken, of which only the first can have begun before now."""
        self.sampler.poll()
        wait_for(lambda: len(self.sampler._reader.readings) >= times, 20)
        self.sampler.poll()

    @property
    def stored(self):
        return [sample for _, _, sample in self.pipeline.state.results.devices]

    def finish(self):
        self.sampler.close()
        self.pipeline.close()
        capture = kvforensics.open(self.folder)
        assert capture.verdict == "clean"
        return capture


def gpus(capture):
    return {each["uuid"]: each for each in capture.to_dict()["devices"]["gpus"]}


def unsampled(capture):
    return [(each["uuid"], each["why"]) for each in capture.to_dict()["devices"]["unsampled"]]


def test_healthy_gpus(nvml, tmp_path):
    nvml(1, ecc_off=1)
    assert sampler.describe_gpus() == [{"uuid": uuid(index), "name": NAME, "driver": DRIVER} for index in (0, 1)]
    collecting = Collecting(tmp_path)
    collecting.read()
    nvml(used=70 * GIB, corrected=9)
    collecting.read()
    capture = collecting.finish()
    first, second = gpus(capture).values()
    assert first.pop("samples") >= 3
    assert first == {
        "uuid": uuid(0),
        "name": NAME,
        "driver": DRIVER,
        "mig": False,
        "parent": None,
        "pools": ["kv"],
        "memory_total": 80 * GIB,
        "peak_memory_used": 70 * GIB,
        "other_processes": 0,
        "other_pids": [],
        "ecc_counter": "volatile",
        "ecc_corrected": 9,
        "ecc_uncorrected": 2,
        "new_ecc_corrected": 4,
        "new_ecc_uncorrected": 0,
    }
    assert [second[key] for key in ("ecc_uncorrected", "new_ecc_uncorrected", "other_processes")] == [None] * 3
    assert (collecting.warnings, unsampled(capture), len(capture.hazards)) == ([], [], 0)


def test_only_changes_are_stored_and_a_sample_now_and_then(nvml, tmp_path, monkeypatch):
    collecting = Collecting(tmp_path)
    collecting.read()
    before = len(collecting.stored)
    nvml(used=60 * GIB + 2**20)
    collecting.read(10)
    assert len(collecting.stored) == before
    monkeypatch.setattr(sampler, "REPEAT_SECONDS", 0)
    collecting.read()
    assert [each["memory_used"] for each in collecting.stored[-2:]] == [60 * GIB + 2**20, 0]
    collecting.finish()


def test_a_stranger_is_a_hazard_only_on_a_gpu_with_a_pool(nvml, tmp_path):
    nvml(1, pids=[STRANGER])
    collecting = Collecting(tmp_path)
    collecting.read()
    assert not collecting.pipeline.state.results.hazards
    nvml(clients=[STRANGER])
    collecting.read()
    capture = collecting.finish()
    assert capture.hazards[["kind", "pool"]].values.tolist() == [["shared-gpu", "kv"]]
    assert [each["other_pids"] for each in gpus(capture).values()] == [[STRANGER], []]


def test_a_stranger_must_be_seen_twice(nvml):
    nvml(pids=[ENGINE, STRANGER])
    watch = reader.GpuReader(60)
    library = reader.nvml.Nvml()
    watch.finish(20)
    watch.engines = reader.RecordedEngines(frozenset([ENGINE]), (reader.PoolPlacement(1, 1, ENGINE, uuid(0)),))
    assert [watch._read(library).samples[0][0]["other_processes"] for _ in range(2)] == [None, 1]


def test_an_uncorrected_error_that_kills_the_engine_is_its_pools_hazard(nvml, tmp_path, monkeypatch):
    collecting = Collecting(tmp_path)
    collecting.read()
    nvml(1, uncorrected=1)
    collecting.read()
    assert not collecting.pipeline.state.results.hazards
    collecting.sampler._reader._interval = 60
    wait_for(lambda: collecting.sampler._reader.busy_since is None)
    nvml(uncorrected=3)
    collecting.source.close()
    assert collecting.finish().hazards[["kind", "pool"]].values.tolist() == [["uncorrected-ecc", "kv"]]


def test_each_segment_stands_alone(nvml, tmp_path):
    nvml(pids=[ENGINE, STRANGER])
    collecting = Collecting(tmp_path)
    collecting.read()
    nvml(uncorrected=3)
    collecting.read()
    for _ in range(2):
        collecting.pipeline.rotate()
    whole = collecting.finish()
    assert [each["new_ecc_uncorrected"] for each in whole.to_dict()["devices"]["gpus"]] == [1, 0]
    assert unsampled(whole) == []
    segments = sorted(collecting.folder.glob("*.h5"))
    assert len(segments) == 3
    for segment in map(kvforensics.open, segments):
        assert sorted(segment.hazards.kind) == ["shared-gpu", "uncorrected-ecc"]
        assert [each["ecc_uncorrected"] for each in gpus(segment).values()] == [3, 0]


@pytest.mark.parametrize("named", [INSTANCE, 0], ids=["CUDA names the instance", "CUDA names its GPU"])
def test_mig(nvml, tmp_path, named):
    nvml(count=1, mig=1, pids=[ENGINE, STRANGER])
    nvml(INSTANCE, used=8 * GIB, pids=[ENGINE])
    nvml(OTHER_INSTANCE, pids=[STRANGER])
    collecting = Collecting(tmp_path, gpu=uuid(named))
    collecting.read()
    assert not collecting.pipeline.state.results.hazards
    nvml(INSTANCE, pids=[ENGINE, STRANGER])
    nvml(uncorrected=3)
    collecting.read()
    capture = collecting.finish()
    assert list(gpus(capture)) == [uuid(0), uuid(INSTANCE, "MIG"), uuid(OTHER_INSTANCE, "MIG")]
    last = capture.devices.groupby("uuid").tail(1).set_index("uuid")
    whole = last.loc[uuid(0)]
    instance = last.loc[uuid(INSTANCE, "MIG")]
    assert (whole.mig, whole.ecc_counter, whole.ecc_uncorrected) == (True, "aggregate", 103)
    assert (instance.parent, instance.memory_used, instance.other_processes) == (uuid(0), 8 * GIB, 1)
    assert whole.memory_used is instance.ecc_uncorrected is pd.NA
    assert (sorted(capture.hazards.kind), collecting.warnings) == (["shared-gpu", "uncorrected-ecc"], [])


def test_a_lost_gpu_warns_once_and_leaves_the_other_sampled(nvml, tmp_path):
    collecting = Collecting(tmp_path)
    collecting.read()
    nvml(error=pynvml.NVML_ERROR_GPU_IS_LOST)
    nvml(1, used=7 * GIB)
    collecting.read()
    capture = collecting.finish()
    [(kind, sentence)] = collecting.warnings
    assert (kind, "GPU is lost" in sentence, unsampled(capture)) == ("nvml", True, [(uuid(0), "GPU is lost")])
    assert gpus(capture)[uuid(1)]["peak_memory_used"] == 7 * GIB


@pytest.mark.slow
@pytest.mark.parametrize("at_the_start", [False, True])
@pytest.mark.parametrize(("trouble", "why"), [({"failure": 999}, "Unknown Error"), ({"hang": 1}, "no answer")])
def test_trouble_is_a_stretch_without_samples(nvml, tmp_path, monkeypatch, trouble, why, at_the_start):
    monkeypatch.setattr(sampler, "_WAIT_SECONDS", 0.1)
    nvml(**trouble if at_the_start else {})
    collecting = Collecting(tmp_path)
    if not at_the_start:
        collecting.read()
        nvml(**trouble)
    with monkeypatch.context() as hasty:
        hasty.setattr(sampler, "_HUNG_SECONDS", 0.3 if "hang" in trouble else 60)
        collecting.poll_until(lambda: collecting.warnings)
    nvml(failure=0, hang=0, used=3 * GIB)
    collecting.read()
    monkeypatch.setattr(sampler, "_WAIT_SECONDS", 20)
    capture = collecting.finish()
    assert [kind for kind, _ in collecting.warnings] == ["nvml"]
    assert unsampled(capture) == [(each, why) for each in ([None] if at_the_start else [uuid(0), uuid(1)])]
    assert all(each["until"] > each["since"] for each in capture.to_dict()["devices"]["unsampled"])
    assert capture.devices.query(f"uuid == '{uuid(0)}'").memory_used.iloc[-1] == 3 * GIB


def test_a_hang_that_never_ends_does_not_keep_the_capture_open(nvml, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "_WAIT_SECONDS", 0.1)
    nvml(hang=1)
    collecting = Collecting(tmp_path)
    assert (unsampled(collecting.finish()), len(collecting.warnings)) == ([(None, "no answer")], 1)


@pytest.mark.parametrize("absent", ["library", "kernel module", "permission"])
def test_no_driver_is_no_error(nvml, tmp_path, monkeypatch, absent):
    if absent == "library":
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(str(tmp_path / name)))
    elif absent == "permission":
        nvml(count=1, error=pynvml.NVML_ERROR_NO_PERMISSION)
    else:
        nvml(failure=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    collecting = Collecting(tmp_path)
    capture = collecting.finish()
    assert (sampler.describe_gpus(), collecting.warnings, len(capture.devices), unsampled(capture)) == ([], [], 0, [])


RUNTIME = """
import kvforensics
from tests.scenes import A_HAS_LEFT
with kvforensics.Recorder() as recorder:
    for event in A_HAS_LEFT:
        recorder.event(**event)
        print(event)
raise SystemExit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [{"failure": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, {"hang": 1}], ids=str)
def test_a_failing_nvml_leaves_the_engines_output_unchanged(nvml, library, tmp_path, trouble):
    nvml(**trouble)
    command = [sys.executable, "-c", RUNTIME]
    root = Path(__file__).parents[2]
    plain = run(*command, cwd=root)
    fake = {"LD_LIBRARY_PATH": str(library.parent)}
    recorded = cli("capture", "-o", tmp_path / "capture", "--", *command, env=fake, cwd=root)
    assert (recorded.stdout, recorded.returncode) == (plain.stdout, 7)
    assert recorded.stderr.count("until it recovers") == 1
    capture = kvforensics.open(tmp_path / "capture")
    assert (capture.verdict, len(unsampled(capture))) == ("clean", 1)
    assert "GPU samples are missing" in repr(capture)


def test_a_real_gpu(tmp_path):
    if not sampler.describe_gpus() and not Path("/dev/nvidiactl").exists():
        pytest.skip("needs an NVIDIA GPU")
    torch = pytest.importorskip("torch")
    held = torch.ones(GIB, dtype=torch.uint8, device="cuda")
    properties = torch.cuda.get_device_properties(0)
    collecting = Collecting(tmp_path, gpu=f"GPU-{properties.uuid}", pid=os.getpid())
    collecting.read(2)
    capture = collecting.finish()
    [gpu] = [each for each in gpus(capture).values() if each["pools"]]
    assert (collecting.warnings, gpu["name"], gpu["new_ecc_uncorrected"] or 0) == ([], properties.name, 0)
    assert held.numel() <= gpu["peak_memory_used"] <= gpu["memory_total"]
    assert gpu["memory_total"] == pytest.approx(properties.total_memory, rel=0.05)
