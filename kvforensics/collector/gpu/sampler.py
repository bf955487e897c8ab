"""Stores GPU samples as events, and raises the hazards that they show: a shared GPU, or an uncorrected ECC error."""

import secrets
import time

from kvforensics.collector.gpu.reader import GpuReader, GpuReading, PoolPlacement, RecordedEngines, Sample
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver, Warn
from kvforensics.events.gpus import NO_ANSWER, READING_SECONDS, REPEAT_SECONDS, SHARED_GPU, UNCORRECTED_ECC
from kvforensics.events.model import Event, Kind

_HUNG_SECONDS = 10.0
_WAIT_SECONDS = 1.0  # for NVML, at the collector's start and at its end
_MEMORY_STEP = 0.005  # of total memory; a smaller change is not worth a sample
_ENGINE_KINDS = frozenset(map(int, (Kind.SOURCE, Kind.POOL, Kind.CLOSE)))


def describe_gpus() -> list[dict[str, str]]:
    """For the capture's header. Empty if NVML fails or is slow; the sampler then warns, or names the GPUs later."""
    reader = GpuReader(READING_SECONDS)
    reader.finish(_WAIT_SECONDS)
    samples = reader.readings[0].samples if reader.readings else []
    return [
        {key: sample[key] for key in ("uuid", "name", "driver") if sample[key]}
        for sample, _ in samples
        if "error" not in sample and "parent" not in sample
    ]


class GpuSampler(PipelineObserver):
    def __init__(self, pipeline: EventPipeline, warn: Warn) -> None:
        self._pipeline = pipeline
        self._warn = warn
        self._id = secrets.token_hex(4)  # tells two collectors' samples of one GPU apart
        self._pids: dict[int, int] = {}  # by the number of each running source
        self._placements: list[PoolPlacement] = []
        self._latest = GpuReading(0.0, [])
        self._stored: dict[str | None, tuple[float, Sample]] = {}  # by UUID, the last sample stored and its time
        self._last_stored_time = 0.0
        # By UUID and ECC counter, the uncorrected errors and the pools at the last reading.
        self._ecc_counts: dict[tuple[str, str], tuple[int, list[PoolPlacement]]] = {}
        self._hazards: set[tuple[str, PoolPlacement]] = set()  # raised in this segment
        self._errors: set[str] = set()
        self._reader = GpuReader(READING_SECONDS)

    def after_check(self, event: Event) -> None:
        if event.kind not in _ENGINE_KINDS:
            return
        if event.kind == Kind.SOURCE:
            self._pids[event.source] = event.info.get("pid", 0)
        elif event.kind == Kind.CLOSE:
            self._pids.pop(event.source, None)
            self._placements = [placement for placement in self._placements if placement.source != event.source]
        elif gpu := event.info.get("gpu"):
            self._placements.append(PoolPlacement(event.pool, event.source, self._pids.get(event.source, 0), gpu))
        self._reader.engines = RecordedEngines(frozenset(self._pids.values()), tuple(self._placements))

    def before_rotation(self) -> None:
        """Repeat the latest samples, since a sample is known to hold only up to the next one."""
        for sample, _ in self._latest.samples:
            self._store(sample, time.time())

    def after_rotation(self) -> None:
        self._stored.clear()
        # The damage from an ECC error outlasts the segment. Sharing is raised again only if it goes on.
        damaged = [pool for kind, pool in self._hazards if kind == UNCORRECTED_ECC and pool in self._placements]
        self._hazards.clear()
        self._raise_hazard(UNCORRECTED_ECC, damaged, time.time())
        self._handle(self._latest._replace(time=time.time()))

    def poll(self) -> None:
        self._handle_readings(_HUNG_SECONDS)

    def close(self) -> None:
        self._reader.finish(0 if NO_ANSWER in self._errors else _WAIT_SECONDS)
        self._handle_readings(hung_seconds=0)
        self.before_rotation()

    def _handle_readings(self, hung_seconds: float) -> None:
        while self._reader.readings:
            self._handle(self._reader.readings.popleft())
        busy_since = self._reader.busy_since
        if busy_since is None or (waited := time.monotonic() - busy_since) < hung_seconds:
            return
        if NO_ANSWER not in self._errors:
            hung_at = max(self._latest.time, time.time() - waited)
            self._handle(self._reader.failure(NO_ANSWER)._replace(time=hung_at))
        elif time.time() - self._latest.time >= REPEAT_SECONDS:
            self._handle(self._reader.failure(NO_ANSWER))

    def _handle(self, reading: GpuReading) -> None:
        self._latest = reading
        errors = {sample["error"] for sample, _ in reading.samples if "error" in sample}
        for error in sorted(errors - self._errors):
            message = f"NVML failed ({error}), so GPU samples are missing until it recovers; recording goes on"
            self._warn("nvml", message)
        self._errors = errors
        for sample, pools in reading.samples:
            stored_time, stored_sample = self._stored.get(sample["uuid"], (0.0, {}))
            if abs(reading.time - stored_time) >= REPEAT_SECONDS or _has_changed(sample, stored_sample):
                self._store(sample, reading.time)
            if sample.get("other_processes"):
                self._raise_hazard(SHARED_GPU, [pool for pool in pools if pool in self._placements], reading.time)
            if (count := sample.get("ecc_uncorrected")) is not None:
                counter = sample["uuid"], sample["ecc_counter"]
                previous_count, previous_pools = self._ecc_counts.get(counter, (count, []))
                self._ecc_counts[counter] = count, pools
                if count > previous_count:
                    # Such an error often kills the engine, so the pools of the previous reading count too.
                    self._raise_hazard(UNCORRECTED_ECC, [*previous_pools, *pools], reading.time)

    def _store(self, sample: Sample, unix_time: float) -> None:
        # Keep times in order: a reading may be older than the sample that was repeated at a rotation.
        self._last_stored_time = max(unix_time, self._last_stored_time)
        self._stored[sample["uuid"]] = self._last_stored_time, sample
        known = {key: value for key, value in sample.items() if value is not None}
        self._pipeline.store(Event(Kind.DEVICE, time=self._last_stored_time, info={**known, "sampler": self._id}))

    def _raise_hazard(self, kind: str, placements: list[PoolPlacement], unix_time: float) -> None:
        for placement in placements:
            # A rotation forgets the pools of engines that have exited.
            if (kind, placement) not in self._hazards and placement.pool in self._pipeline.state.results.pools:
                self._hazards.add((kind, placement))
                hazard = Event(Kind.HAZARD, pool=placement.pool, time=unix_time, source=placement.source)
                hazard.info = {"kind": kind}
                self._pipeline.store(hazard)


def _has_changed(sample: Sample, previous: Sample) -> bool:
    used = sample.get("memory_used")
    previously_used = previous.get("memory_used")
    if used is None or previously_used is None or abs(used - previously_used) > _MEMORY_STEP * sample["memory_total"]:
        return sample != previous
    return sample != {**previous, "memory_used": used}
