"""The GPUs on record, each once, with its samples in order of time."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import DeviceSummary, EccError, Finding, GpuSummary, Hazard, Unsampled
from kvforensics.check.results import CORRUPT_READ
from kvforensics.events.gpus import NOT_RECORDED, READING_SECONDS, REPEAT_SECONDS, bare_uuid
from kvforensics.events.model import Record

COLUMNS = (
    "time until uuid name driver mig parent memory_used memory_total ecc_counter ecc_corrected ecc_uncorrected "
    "processes other_processes other_pids error"
)
_MAX_SAMPLE_AGE = REPEAT_SECONDS * 1.5  # seconds for which a sample is taken to stay true
_NOTICED_WITHIN = 5 * READING_SECONDS  # seconds from an ECC error to the sample that shows it


@dataclass(eq=False)
class GpuHistory:
    uuid: str | None  # None for the failures of an NVML that had named no GPU yet
    description: Record = field(default_factory=dict)  # from the capture's header
    pools: list[str] = field(default_factory=list)
    samples: list[Record] = field(default_factory=list)  # each holds from `time` to `until`

    def values_of(self, key: str) -> list[Any]:
        return [sample[key] for sample in self.samples if key in sample]

    def latest(self, key: str) -> Any:
        return next((sample[key] for sample in reversed(self.samples) if key in sample), self.description.get(key))

    def increases(self, key: str) -> list[tuple[float, int]]:
        """When an ECC count was seen to be higher, and by how much. Reloading the driver resets it."""
        with_count = [sample for sample in self.samples if key in sample]
        return [
            (now["time"], now[key] - before[key])
            for before, now in pairwise(with_count)
            if now[key] > before[key] and now.get("ecc_counter") == before.get("ecc_counter")
        ]

    def unsampled(self) -> list[Unsampled]:
        stretches: list[Unsampled] = []
        for since, until, why in self._holes():
            if stretches and stretches[-1].until == since and stretches[-1].why == why:
                stretches[-1].until = until
            else:
                stretches.append(Unsampled(self.uuid, since, until, why))
        return stretches

    def _holes(self) -> Iterator[tuple[float, float, str]]:
        for sample, following in zip_longest(self.samples, self.samples[1:]):
            if "error" in sample:
                yield sample["time"], sample["until"], sample["error"]
            if self.uuid and following and following["time"] > sample["until"]:
                yield sample["until"], following["time"], NOT_RECORDED


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f}"


def short_uuid(uuid: object) -> str:
    """As in GPU-1a2b3c4d, which is enough to find it in `nvidia-smi -L`."""
    return "-".join(str(uuid).split("-")[:2])


def gpu_histories(streams: Sequence[CheckedStream]) -> list[GpuHistory]:
    found: dict[str | None, GpuHistory] = {}

    def history_of(uuid: str | None) -> GpuHistory:
        return found.setdefault(uuid and bare_uuid(uuid), GpuHistory(uuid))

    by_sampler: dict[object, list[Record]] = defaultdict(list)
    for stream in streams:
        for description in stream.results.capture.get("devices", ()):
            history_of(description.get("uuid")).description = description
        for _, time, sample in stream.results.devices:
            by_sampler[sample.get("sampler")].append({**sample, "time": time})
    series = [of_gpu for samples in by_sampler.values() for of_gpu in _by_gpu(samples)]
    for samples in series:
        history_of(samples[0].get("uuid"))
    # Two collectors on one host both sample every GPU. The one with an engine on it knows more.
    taken: dict[str | None, list[tuple[float, float]]] = defaultdict(list)
    for samples in sorted(series, key=lambda samples: not any("other_processes" in sample for sample in samples)):
        uuid = samples[0].get("uuid")
        history_of(uuid).samples += _outside(samples, taken[uuid])
        taken[uuid].append((samples[0]["time"], samples[-1]["until"]))
    for stream in streams:
        for number, pool in stream.results.pools.items():
            if gpu := pool.info.get("gpu"):
                history_of(gpu).pools.append(stream.pool_names[number])
    for history in found.values():
        history.samples.sort(key=lambda sample: sample["time"])
    return list(found.values())


def _by_gpu(samples: list[Record]) -> list[list[Record]]:
    """One collector's samples, by GPU, each with the time until which it holds."""
    by_uuid: dict[str | None, list[Record]] = defaultdict(list)
    samples = sorted(samples, key=lambda sample: sample["time"])
    for sample in samples:
        by_uuid[sample.get("uuid")].append(sample)
    times = sorted({sample["time"] for sample in samples})
    for own in by_uuid.values():
        for sample, following in zip_longest(own, own[1:]):
            ends = [following["time"]] if following else []
            if "uuid" not in sample:  # a failure to list the GPUs also ends once they are listed
                after = bisect.bisect(times, sample["time"])
                ends += times[after : after + 1]
            sample["until"] = next((end for end in ends if end - sample["time"] <= _MAX_SAMPLE_AGE), sample["time"])
    return list(by_uuid.values())


def _outside(samples: list[Record], spans: list[tuple[float, float]]) -> list[Record]:
    """The samples, cut back to the time outside these spans."""
    for start, stop in spans:
        before = [{**sample, "until": min(sample["until"], start)} for sample in samples if sample["time"] < start]
        after = [{**sample, "time": max(sample["time"], stop)} for sample in samples if sample["until"] > stop]
        samples = before + after
    return samples


def summarize(gpus: list[GpuHistory]) -> DeviceSummary:
    return DeviceSummary(
        gpus=[_gpu_summary(gpu.uuid, gpu) for gpu in gpus if gpu.uuid],
        unsampled=[stretch for gpu in gpus for stretch in gpu.unsampled()],
    )


def _gpu_summary(uuid: str, gpu: GpuHistory) -> GpuSummary:
    return GpuSummary(
        uuid=uuid,
        name=gpu.latest("name"),
        driver=gpu.latest("driver"),
        mig=gpu.latest("mig"),
        parent=gpu.latest("parent"),
        memory_total=gpu.latest("memory_total"),
        pools=gpu.pools,
        samples=len(gpu.samples) - len(gpu.values_of("error")),
        peak_memory_used=max(gpu.values_of("memory_used"), default=None),
        ecc_counter=gpu.latest("ecc_counter"),
        ecc_corrected=gpu.latest("ecc_corrected"),
        ecc_uncorrected=gpu.latest("ecc_uncorrected"),
        new_ecc_corrected=_total_increase(gpu, "ecc_corrected"),
        new_ecc_uncorrected=_total_increase(gpu, "ecc_uncorrected"),
        other_processes=max(gpu.values_of("other_processes"), default=None),
        other_pids=sorted({pid for pids in gpu.values_of("other_pids") for pid in pids}),
    )


def _total_increase(gpu: GpuHistory, key: str) -> int | None:
    return sum(increase for _, increase in gpu.increases(key)) if gpu.values_of(key) else None


def ecc_error(finding: Finding, errors: list[Hazard]) -> EccError | None:
    """The uncorrected error that may explain a corrupt read: on one of its pools' GPUs, and not clearly later."""
    if finding.kind != CORRUPT_READ:
        return None
    latest = (finding.first_read.time or math.inf) + _NOTICED_WITHIN
    for error in errors:
        if error.pool is not None and error.pool in finding.pools and (error.when.time or 0) <= latest:
            return EccError(error.pool, error.when)
    return None
