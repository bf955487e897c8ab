"""`--tensors findings`: ask the probe for the raw KV of slots in a finding, and keep it if it is still the same."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.events.model import NO_FINGERPRINT, SKIPPED_TENSORS, Event, Kind
from kvforensics.events.runs import NO_RUNS, Array, covers, expand, to_runs

_RUNS_A_WISH = 2048


class TensorFetcher(PipelineObserver):
    def __init__(self, pipeline: EventPipeline) -> None:
        self._pipeline = pipeline
        self._asked: dict[Any, Array] = {}
        self._awaited: dict[int, dict[int, set[int]]] = {}  # pool, slot, fingerprints
        self._unsent: list[tuple[int, Array]] = []

    def before_check(self, event: Event) -> bool:
        if event.kind == Kind.CLOSE:
            for pool in self._pipeline.checker.state.pools.values():
                if pool.source == event.source and (
                    missed := sum(map(len, self._awaited.pop(pool.number, {}).values()))
                ):
                    self._pipeline.store(
                        Event(Kind.SKIPPED, pool=pool.number, stop=missed, ref=SKIPPED_TENSORS, source=pool.source)
                    )
        return event.kind != Kind.TENSOR or self._keep_awaited(event)

    def before_rotation(self) -> None:
        self._unsent, self._asked = self.wishes(), {}

    def wishes(self) -> list[tuple[int, Array]]:
        """Pools and runs that have joined a finding since the last call."""
        unsent, self._unsent = self._unsent, []
        return [*unsent, *self._new_wishes()]

    def _new_wishes(self) -> Iterator[tuple[int, Array]]:
        state = self._pipeline.checker.state
        for key, finding in state.results.findings.items():
            if finding.slots is self._asked.get(key) or finding.pool not in state.pools:
                continue
            pool, slots = state.pools[finding.pool], expand(finding.slots)
            slots, self._asked[key] = slots[~covers(self._asked.get(key, NO_RUNS), slots)], finding.slots
            # A slot written again after the read no longer has the fingerprint of what was read.
            rewritten = pool.computed[slots] > finding.last_seq
            fingerprints = np.where(rewritten, NO_FINGERPRINT, pool.fingerprint[slots])
            awaited = self._awaited.setdefault(pool.number, {})
            for slot, fingerprint in zip(slots.tolist(), fingerprints.tolist(), strict=True):
                awaited.setdefault(slot, set()).add(fingerprint)
            runs = to_runs(slots)
            for start in range(0, len(runs), _RUNS_A_WISH):
                yield pool.number, runs[start : start + _RUNS_A_WISH]

    def _keep_awaited(self, event: Event) -> bool:
        awaited, slots = self._awaited.get(event.pool, {}), expand(event.runs)
        kept = np.zeros(len(slots), np.bool_)
        for index, (slot, fingerprint) in enumerate(zip(slots.tolist(), event.digests.tolist(), strict=True)):
            kept[index] = fingerprint in awaited.get(slot, ())
            awaited.get(slot, set()).discard(fingerprint)
        event.blob = np.frombuffer(event.blob, np.uint8).reshape(len(slots), -1)[kept].tobytes()
        event.runs, event.digests = to_runs(slots[kept]), event.digests[kept]
        return bool(kept.any())
