"""The thread that reads the GPUs, so that an NVML which hangs holds up nothing else."""

import threading
import time
from collections import deque
from typing import Any, NamedTuple

from kvforensics.collector.gpu import nvml
from kvforensics.collector.gpu.other_processes import Others, ProcessScan
from kvforensics.events.gpus import bare_uuid

Sample = dict[str, Any]
_MAX_PIDS = 16
_MAX_WAITING = 64  # readings


class Placement(NamedTuple):
    pool: int
    source: int
    pid: int
    gpu: str


class Engines(NamedTuple):
    pids: frozenset[int] = frozenset()
    placements: tuple[Placement, ...] = ()


class GpuReading(NamedTuple):
    time: float
    samples: list[tuple[Sample, list[Placement]]]  # each with the pools that it concerns


class GpuReader:
    def __init__(self, interval: float) -> None:
        self.engines = Engines()  # replaced whole by the collector's thread
        self.readings: deque[GpuReading] = deque(maxlen=_MAX_WAITING)
        self.asked: float | None = time.monotonic()  # when the reading now under way began
        self._interval, self._last = interval, threading.Event()
        self._suspected: set[str] = set()
        self._uuids: list[str] = []
        self._thread = threading.Thread(target=self._run, name="nvml", daemon=True)
        self._thread.start()

    def finish(self, patience: float) -> None:
        """After one more reading."""
        self._last.set()
        self._thread.join(patience)

    def failure(self, error: str) -> GpuReading:
        return GpuReading(time.time(), [(gpu.fields, []) for gpu in nvml.failed(self._uuids, error)])

    def _run(self) -> None:
        library = nvml.Nvml()
        while True:
            last, self.asked = self._last.is_set(), time.monotonic()
            try:
                self.readings.append(self._read(library))
            except nvml.NoDriver:
                break
            except Exception as error:
                self.readings.append(self.failure(type(error).__name__))
            finally:
                self.asked = None
            if last:
                break
            self._last.wait(self._interval)
        library.close()

    def _read(self, library: nvml.Nvml) -> GpuReading:
        engines, gpus = self.engines, library.read()
        neighbours = ProcessScan(engines.pids)
        samples: list[tuple[Sample, list[Placement]]] = []
        suspected, self._suspected = self._suspected, set()
        self._uuids = [gpu.fields["uuid"] for gpu in gpus if gpu.fields["uuid"]]
        for gpu in gpus:
            if "error" in gpu.fields:
                samples.append((gpu.fields, []))
                continue
            pools = [each for each in engines.placements if _holds(gpu, each, gpus, neighbours)]
            # Instances are walled off from each other, so only an instance's own processes count.
            divided = gpu.fields["mig"] and "parent" not in gpu.fields
            others = neighbours.others(None if divided else gpu.pids, {each.pid for each in pools}, gpu.mps)
            if others.at_least:
                # Look twice: a process may come or go between NVML's list and the look at /proc.
                self._suspected.add(gpu.fields["uuid"])
                others = others if gpu.fields["uuid"] in suspected else Others(None)
            named = {"other_pids": list(others.pids[:_MAX_PIDS])} if others.pids else {}
            samples.append(({**gpu.fields, "other_processes": others.at_least, **named}, pools))
        return GpuReading(time.time(), samples)


def _holds(gpu: nvml.Gpu, pool: Placement, gpus: list[nvml.Gpu], neighbours: ProcessScan) -> bool:
    """CUDA may name a MIG instance, or the GPU that it is part of."""
    uuid, parent = gpu.fields["uuid"], gpu.fields.get("parent")
    if parent and bare_uuid(parent) == bare_uuid(pool.gpu):
        return neighbours.includes(gpu.pids, pool.pid)
    instances = [each.fields["uuid"] for each in gpus if each.fields.get("parent") == uuid]
    return bare_uuid(pool.gpu) in map(bare_uuid, [uuid, *instances])
