"""The host's GPUs over time, as events and hazards. Having no driver is no error."""

import secrets
import time

from kvforensics.collector.gpu.reader import Engines, GpuReader, GpuReading, Placement, Sample
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver, Warn
from kvforensics.events.gpus import NO_ANSWER, READING_SECONDS, REPEAT_SECONDS, SHARED_GPU, UNCORRECTED_ECC
from kvforensics.events.model import Event, Kind

_HUNG_SECONDS = 10.0
_PATIENCE_SECONDS = 1.0  # at the start and at the end
_MEMORY_STEP = 0.005  # of the total: a smaller change waits for the next sample
_ENGINES_CHANGE = frozenset(map(int, (Kind.SOURCE, Kind.POOL, Kind.CLOSE)))


def describe() -> list[dict[str, str]]:
    """Nothing, if NVML fails or is slow. The sampler then says so, or names the GPUs later."""
    watch = GpuReader(READING_SECONDS)
    watch.finish(_PATIENCE_SECONDS)
    samples = watch.readings[0].samples if watch.readings else []
    return [
        {key: sample[key] for key in ("uuid", "name", "driver") if sample[key]}
        for sample, _ in samples
        if "error" not in sample and "parent" not in sample
    ]


class GpuSampler(PipelineObserver):
    def __init__(self, pipeline: EventPipeline, warn: Warn) -> None:
        self._pipeline, self._warn = pipeline, warn
        self._name = secrets.token_hex(4)  # tells two collectors' samples of one GPU apart
        self._pids: dict[int, int] = {}  # by source, of those that are running
        self._placements: list[Placement] = []
        self._latest = GpuReading(0.0, [])
        self._stored: dict[str | None, tuple[float, Sample]] = {}
        self._last_time = 0.0
        self._counted: dict[tuple[str, str], tuple[int, list[Placement]]] = {}  # uncorrected errors, and the pools then
        self._hazards: set[tuple[str, Placement]] = set()
        self._errors: set[str] = set()
        self._watch = GpuReader(READING_SECONDS)

    def after_check(self, event: Event) -> None:
        if event.kind not in _ENGINES_CHANGE:
            return
        if event.kind == Kind.SOURCE:
            self._pids[event.source] = event.info.get("pid", 0)
        elif event.kind == Kind.CLOSE:
            self._pids.pop(event.source, None)
            self._placements = [each for each in self._placements if each.source != event.source]
        elif gpu := event.info.get("gpu"):
            self._placements.append(Placement(event.pool, event.source, self._pids.get(event.source, 0), gpu))
        self._watch.engines = Engines(frozenset(self._pids.values()), tuple(self._placements))

    def before_rotation(self) -> None:
        self._store_latest()

    def after_rotation(self) -> None:
        self._stored.clear()
        # What an error did to a pool outlasts the segment. Sharing is raised again if it goes on.
        lasting = [pool for kind, pool in self._hazards if kind == UNCORRECTED_ECC and pool in self._placements]
        self._hazards.clear()
        self._raise(UNCORRECTED_ECC, lasting, time.time())
        self._take(self._latest._replace(time=time.time()))

    def poll(self) -> None:
        self._poll(_HUNG_SECONDS)

    def close(self) -> None:
        self._watch.finish(0 if NO_ANSWER in self._errors else _PATIENCE_SECONDS)
        self._poll(hung_after=0)
        self._store_latest()

    def _store_latest(self) -> None:
        """A sample is known to hold only up to the next one."""
        for sample, _ in self._latest.samples:
            self._store(sample, time.time())

    def _poll(self, hung_after: float) -> None:
        while self._watch.readings:
            self._take(self._watch.readings.popleft())
        asked = self._watch.asked
        if asked is None or (waited := time.monotonic() - asked) < hung_after:
            return
        if NO_ANSWER not in self._errors:
            self._take(self._watch.failure(NO_ANSWER)._replace(time=max(self._latest.time, time.time() - waited)))
        elif time.time() - self._latest.time >= REPEAT_SECONDS:
            self._take(self._watch.failure(NO_ANSWER))

    def _take(self, reading: GpuReading) -> None:
        self._latest = reading
        errors = {sample["error"] for sample, _ in reading.samples if "error" in sample}
        for error in sorted(errors - self._errors):
            self._warn(
                "nvml", f"NVML failed ({error}), so GPU samples are missing until it recovers; recording goes on"
            )
        self._errors = errors
        for sample, pools in reading.samples:
            when, before = self._stored.get(sample["uuid"], (0.0, {}))
            if abs(reading.time - when) >= REPEAT_SECONDS or _differs(sample, before):
                self._store(sample, reading.time)
            if sample.get("other_processes"):
                self._raise(SHARED_GPU, [each for each in pools if each in self._placements], reading.time)
            if (count := sample.get("ecc_uncorrected")) is not None:
                counter = sample["uuid"], sample["ecc_counter"]
                # Such an error often kills the engine, so the pools of the last reading count too.
                earlier, its_pools = self._counted.get(counter, (count, []))
                self._counted[counter] = count, pools
                if count > earlier:
                    self._raise(UNCORRECTED_ECC, [*its_pools, *pools], reading.time)

    def _store(self, sample: Sample, when: float) -> None:
        # A reading may be older than the sample that was repeated at a rotation.
        when = self._last_time = max(when, self._last_time)
        self._stored[sample["uuid"]] = when, sample
        known = {key: value for key, value in sample.items() if value is not None}
        self._pipeline.store(Event(Kind.DEVICE, time=when, info={**known, "sampler": self._name}))

    def _raise(self, kind: str, pools: list[Placement], when: float) -> None:
        for each in pools:
            # A rotation forgets the pools of engines that have ended.
            if (kind, each) not in self._hazards and each.pool in self._pipeline.checker.state.results.pools:
                self._hazards.add((kind, each))
                self._pipeline.store(
                    Event(Kind.HAZARD, pool=each.pool, time=when, source=each.source, info={"kind": kind})
                )


def _differs(sample: Sample, before: Sample) -> bool:
    used, used_before = sample.get("memory_used"), before.get("memory_used")
    if used is None or used_before is None or abs(used - used_before) > _MEMORY_STEP * sample["memory_total"]:
        return sample != before
    return sample != {**before, "memory_used": used}
