"""Reads the GPUs on a thread of its own, so that an NVML call that hangs blocks nothing else."""

import threading
import time
from collections import deque
from typing import Any, NamedTuple

from kvforensics.collector.gpu import nvml
from kvforensics.collector.gpu.other_processes import OtherProcesses, ProcessScan
from kvforensics.events.gpus import bare_uuid

Sample = dict[str, Any]  # the `info` of a DEVICE event
_MAX_PIDS = 16
_MAX_QUEUED_READINGS = 64


class PoolPlacement(NamedTuple):
    pool: int
    source: int
    pid: int
    gpu: str  # its UUID


class RecordedEngines(NamedTuple):
    pids: frozenset[int] = frozenset()
    placements: tuple[PoolPlacement, ...] = ()


class GpuReading(NamedTuple):
    time: float
    samples: list[tuple[Sample, list[PoolPlacement]]]  # each with the pools on its GPU


class GpuReader:
    def __init__(self, interval: float) -> None:
        self.engines = RecordedEngines()  # the collector's thread replaces this, and never mutates it
        self.readings: deque[GpuReading] = deque(maxlen=_MAX_QUEUED_READINGS)
        self.busy_since: float | None = time.monotonic()  # when the current reading began
        self._interval = interval
        self._finishing = threading.Event()
        self._seemed_shared: set[str] = set()  # UUIDs that had other processes at the last reading
        self._uuids: list[str] = []
        self._thread = threading.Thread(target=self._run, name="nvml", daemon=True)
        self._thread.start()

    def finish(self, timeout: float) -> None:
        """Stop after one more reading."""
        self._finishing.set()
        self._thread.join(timeout)

    def failure(self, error: str) -> GpuReading:
        return GpuReading(time.time(), [(gpu.fields, []) for gpu in nvml.failed(self._uuids, error)])

    def _run(self) -> None:
        library = nvml.Nvml()
        while True:
            is_last = self._finishing.is_set()
            self.busy_since = time.monotonic()
            try:
                self.readings.append(self._read(library))
            except nvml.NoDriver:
                break
            except Exception as error:
                self.readings.append(self.failure(type(error).__name__))
            finally:
                self.busy_since = None
            if is_last:
                break
            self._finishing.wait(self._interval)
        library.close()

    def _read(self, library: nvml.Nvml) -> GpuReading:
        engines = self.engines
        gpus = library.read()
        scan = ProcessScan(engines.pids)
        samples: list[tuple[Sample, list[PoolPlacement]]] = []
        seemed_shared = self._seemed_shared
        self._seemed_shared = set()
        self._uuids = [gpu.fields["uuid"] for gpu in gpus if gpu.fields["uuid"]]
        for gpu in gpus:
            if "error" in gpu.fields:
                samples.append((gpu.fields, []))
                continue
            pools = [pool for pool in engines.placements if _is_on_gpu(pool, gpu, gpus, scan)]
            # MIG instances are isolated from each other, so only an instance's own processes count.
            is_mig_parent = gpu.fields["mig"] and "parent" not in gpu.fields
            others = scan.others(None if is_mig_parent else gpu.pids, {pool.pid for pool in pools}, gpu.mps)
            if others.at_least:
                # Require two readings in a row: a process may start or exit between NVML's list and the /proc scan.
                self._seemed_shared.add(gpu.fields["uuid"])
                if gpu.fields["uuid"] not in seemed_shared:
                    others = OtherProcesses(None)
            sample = {**gpu.fields, "other_processes": others.at_least}
            if others.pids:
                sample["other_pids"] = list(others.pids[:_MAX_PIDS])
            samples.append((sample, pools))
        return GpuReading(time.time(), samples)


def _is_on_gpu(pool: PoolPlacement, gpu: nvml.Gpu, gpus: list[nvml.Gpu], scan: ProcessScan) -> bool:
    """CUDA may give the UUID of a MIG instance, or that of its parent GPU."""
    uuid = gpu.fields["uuid"]
    parent = gpu.fields.get("parent")
    if parent and bare_uuid(parent) == bare_uuid(pool.gpu):
        return scan.includes(gpu.pids, pool.pid)
    instances = [other.fields["uuid"] for other in gpus if other.fields.get("parent") == uuid]
    return bare_uuid(pool.gpu) in map(bare_uuid, [uuid, *instances])
