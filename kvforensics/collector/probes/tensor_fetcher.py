"""`--tensors findings`: asks the probe for the raw KV of a finding's slots, and keeps it if it has not changed."""

from collections.abc import Iterator

import numpy as np

from kvforensics.check.results import FindingKey
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.events.model import NO_FINGERPRINT, SKIPPED_TENSORS, Event, Kind
from kvforensics.events.runs import NO_RUNS, Array, covers, expand, to_runs

_RUNS_PER_MESSAGE = 2048


class TensorFetcher(PipelineObserver):
    def __init__(self, pipeline: EventPipeline) -> None:
        self._pipeline = pipeline
        self._requested_runs: dict[FindingKey, Array] = {}
        self._awaited: dict[int, dict[int, set[int]]] = {}  # the fingerprints wanted, by pool and slot
        self._unsent: list[tuple[int, Array]] = []  # pools and runs of slots

    def before_check(self, event: Event) -> bool:
        if event.kind == Kind.CLOSE:
            self._record_missed(event.source)
        return event.kind != Kind.TENSOR or self._keep_awaited_slots(event)

    def before_rotation(self) -> None:
        self._unsent += self._new_slots()
        self._requested_runs = {}

    def send_requests(self, probes: list[ProbeConnection]) -> None:
        """Ask for the slots that have joined a finding since the last call. A lost request counts as skipped."""
        self._unsent += self._new_slots()
        for pool, runs in self._unsent:
            for probe in probes:
                for local_number, number in probe.ingest.pools.items() if probe.ingest else ():
                    if number == pool:
                        probe.send({"pool": local_number, "runs": runs.tolist()})
        self._unsent.clear()

    def _new_slots(self) -> Iterator[tuple[int, Array]]:
        state = self._pipeline.state
        for key, finding in state.results.findings.items():
            if finding.slots is self._requested_runs.get(key) or finding.pool not in state.pools:
                continue
            pool = state.pools[finding.pool]
            slots = expand(finding.slots)
            slots = slots[~covers(self._requested_runs.get(key, NO_RUNS), slots)]
            self._requested_runs[key] = finding.slots
            # A slot that was written again after the read no longer has the fingerprint of what was read.
            rewritten = pool.computed[slots] > finding.last_seq
            fingerprints = np.where(rewritten, NO_FINGERPRINT, pool.fingerprint[slots])
            awaited = self._awaited.setdefault(pool.number, {})
            for slot, fingerprint in zip(slots.tolist(), fingerprints.tolist(), strict=True):
                awaited.setdefault(slot, set()).add(fingerprint)
            runs = to_runs(slots)
            for start in range(0, len(runs), _RUNS_PER_MESSAGE):
                yield pool.number, runs[start : start + _RUNS_PER_MESSAGE]

    def _keep_awaited_slots(self, event: Event) -> bool:
        """Cut a TENSOR event down to the slots that still hold what was read. Returns whether any do."""
        awaited = self._awaited.get(event.pool, {})
        slots = expand(event.runs)
        keep = np.zeros(len(slots), np.bool_)
        for index, (slot, fingerprint) in enumerate(zip(slots.tolist(), event.digests.tolist(), strict=True)):
            keep[index] = fingerprint in awaited.get(slot, ())
            awaited.get(slot, set()).discard(fingerprint)
        event.blob = np.frombuffer(event.blob, np.uint8).reshape(len(slots), -1)[keep].tobytes()
        event.runs = to_runs(slots[keep])
        event.digests = event.digests[keep]
        return bool(keep.any())

    def _record_missed(self, source: int) -> None:
        for number, pool in self._pipeline.state.pools.items():
            if pool.source != source:
                continue
            if missed := sum(map(len, self._awaited.pop(number, {}).values())):
                self._pipeline.store(Event(Kind.SKIPPED, pool=number, stop=missed, ref=SKIPPED_TENSORS, source=source))
