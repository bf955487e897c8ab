"""The device's part of recording a step: compare, fingerprint, and send the inputs on their way to the host."""

import itertools
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.bytes_witness import BytesWitness
from kvforensics.probe.pool import Pool
from kvforensics.probe.source import Source
from kvforensics.probe.tables import Comparison, HostTables, Tables
from kvforensics.probe.translation import Landed, Step, Translation


class Batch(NamedTuple):
    """Request i computes `tokens[bounds[i] : bounds[i + 1]]`. Tokens after the last request's are padding."""

    requests: list[int]
    tokens: Tensor
    positions: Tensor
    bounds: Tensor
    tables: list[Tables]
    # The scheduler's tokens of the request in a row, for those that never reach a kernel: a prefix hit's. It gives none
    # if the adapter reports them itself.
    prompt: Callable[[int], Sequence[int]]
    table_rows: Sequence[int] = ()  # each request's row in the engine's block table, where it has one
    discarded: Collection[int] = ()  # requests that have ended, so that their output reaches nobody
    warm_ups: Collection[int] = ()  # the engine's own requests, whose reads are left out


class StepRecorder:
    def __init__(self, source: Source, witness: BytesWitness, tokens_sent: dict[int, int]) -> None:
        self._source, self._witness, self._tokens_sent = source, witness, tokens_sent
        self._comparisons: dict[Pool, Comparison] = {}
        self._requests: list[int] = []
        self._request_array: Array = np.empty(0, np.int64)
        self._previous: Step | None = None
        self._losses = 0

    def record(self, batch: Batch) -> None:
        """Call on the engine's stream, once the forward pass is enqueued."""
        self._witness.start_step()
        if self._source.congested:
            return
        rows = None
        if batch.requests != self._requests:
            places = {request: row for row, request in enumerate(self._requests)}
            rows = np.array([places.get(request, -1) for request in batch.requests])
            self._requests, self._request_array = batch.requests, np.array(batch.requests, np.int64)
        step = Step(self._witness.step, time.time(), self._request_array, rows, batch.prompt, batch.table_rows)
        step.discarded, step.warm_ups = batch.discarded, batch.warm_ups
        tensors, shapes = [batch.tokens, batch.positions, batch.bounds], []
        for tables in batch.tables:
            changed = self._comparisons.setdefault(tables.pool, Comparison()).changed(tables, rows)
            fingerprints = self._witness.start_writes(tables.pool, tables.writes)
            tensors += [
                tables.writes,
                tables.entries,
                tables.starts,
                tables.firsts,
                tables.stops,
                changed,
                *fingerprints,
            ]
            shapes.append((tables.pool, tables.paged, tables.read, len(fingerprints)))
        self._source.landing.submit(tensors, partial(self._landed, step, shapes))
        for tables in batch.tables:
            self._witness.sweep(tables.pool)

    def forget(self, requests: Collection[int]) -> None:
        """They have run a step that was recorded elsewhere, so this one's last is no longer theirs."""
        self._requests = [0 if request in requests else request for request in self._requests]

    def _landed(
        self, step: Step, shapes: list[Any], tokens: Array, positions: Array, bounds: Array, *rest: Array
    ) -> None:
        arrays, pools = iter(rest), []
        for pool, paged, read, extra in shapes:
            writes, entries, starts, firsts, stops, changed, *fingerprints = itertools.islice(arrays, 6 + extra)
            tables = HostTables(
                pool, entries, starts - (firsts // pool.page if paged else firsts), firsts, stops, paged
            )
            pools.append(Landed(tables, writes, pool.slots_at(writes), changed, read, fingerprints))
        previous, self._previous = self._previous, None
        if self._losses != self._source.losses:
            self._losses, previous = self._source.losses, None
            self._tokens_sent.clear()
        step.pools = pools
        Translation(self._source, step, previous, tokens, positions, bounds).emit(self._witness, self._tokens_sent)
        self._previous = step
