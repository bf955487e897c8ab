"""A request's context as attention saw it: who wrote the KV at each position, and whether it was right."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import pairwise

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.slot_change_log import NOBODY
from kvforensics.analysis.requests.block_tables import NO_SLOT, RebuiltTable, tables_and_reads
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import DISCARDED, NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, covers, grown

STATUSES = ("right", "wrong", "unverified")
RIGHT, WRONG, UNVERIFIED = STATUSES


@dataclass
class ContextRun:
    """Consecutive positions that have the same writer and status. A row of `Capture.context`."""

    pool: str
    start: int
    stop: int
    status: str
    writer: str | None
    writer_tenant: str | None
    own: bool
    copied: bool
    kind: str | None
    findings: list[str]
    writer_number: int | None


class _LastReads:
    """The slot and the event of each position's last read. A read that the next one covers is never expanded."""

    def __init__(self) -> None:
        self.slots = NO_NUMBERS
        self.seqs = NO_NUMBERS
        self._table = RebuiltTable()
        self._pending: Event | None = None

    def feed(self, event: Event) -> None:
        pending = self._pending
        if event.kind == Kind.TABLE:
            if pending and event.at < pending.stop:
                self.flush()
            self._table.update(event)
        elif event.ref != DISCARDED:
            if pending and (event.at > pending.at or event.stop < pending.stop):
                self.flush()
            self._pending = event

    def flush(self) -> None:
        if read := self._pending:
            self.slots = grown(self.slots, read.stop, NO_SLOT)
            self.seqs = grown(self.seqs, read.stop)
            self.slots[read.at : read.stop] = grown(self._table.slots, read.stop, NO_SLOT)[read.at : read.stop]
            self.seqs[read.at : read.stop] = read.seq
            self._pending = None


def _pool_runs(
    analysis: Analysis, stream: CheckedStream, request: int, pool: int, reads: _LastReads
) -> Iterator[ContextRun]:
    def canonical(number: int) -> int | None:
        return analysis.index.canonical_of(stream, number) or None

    reads.flush()
    positions = np.flatnonzero(reads.seqs)
    writers, copied = stream.change_log(pool).last_writes(reads.slots[positions], reads.seqs[positions])
    unverified = covers(stream.results.requests[request].unverified, positions)
    statuses = np.where(unverified, STATUSES.index(UNVERIFIED), STATUSES.index(RIGHT))

    finding_ids = {
        (finding.kind, finding.cause, finding.writer_number): finding.id
        for finding in analysis.summary.findings
        if finding.reader_number == canonical(request) and stream.pool_names[pool] in finding.pools
    }
    findings = [found for found in stream.results.findings.values() if (found.reader, found.pool) == (request, pool)]
    findings.sort(key=lambda finding: (finding.kind != FOREIGN, finding.first_seq))
    masks = [covers(finding.positions, positions) for finding in findings]
    # A position that was wrong at any read is wrong, whatever the last read found. The first finding names the writer.
    for finding, wrong in zip(reversed(findings), reversed(masks), strict=True):
        copied[wrong & (writers != finding.writer)] = False
        writers[wrong] = finding.writer
        statuses[wrong] = STATUSES.index(WRONG)

    for first, stop in _uniform_ranges(positions, [statuses, writers, copied, *masks]):
        writer = max(int(writers[first]), NOBODY)
        here = [finding for finding, wrong in zip(findings, masks, strict=True) if wrong[first]]
        yield ContextRun(
            pool=stream.pool_names[pool],
            start=int(positions[first]),
            stop=int(positions[stop - 1]) + 1,
            status=STATUSES[statuses[first]],
            writer=stream.name(writer),
            writer_tenant=stream.tenant(writer),
            own=writer == request,
            copied=bool(copied[first]),
            kind=here[0].kind if here else None,
            findings=[finding_ids[finding.kind, finding.cause, canonical(finding.writer)] for finding in here],
            writer_number=canonical(writer),
        )


def _uniform_ranges(positions: Array, columns: list[Array]) -> list[tuple[int, int]]:
    """Ranges of indices in which the positions are consecutive and no column changes."""
    breaks = np.diff(positions) != 1
    for column in columns:
        breaks |= column[1:] != column[:-1]
    return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(positions)])) if len(positions) else []


def context_runs(analysis: Analysis, number: int) -> list[ContextRun]:
    """The request's context on each rank, and on both sides of a transfer."""
    runs: list[ContextRun] = []
    for stream, request in analysis.index.sides(number):
        reads_by_pool: dict[int, _LastReads] = defaultdict(_LastReads)
        for event in tables_and_reads(stream, request):
            reads_by_pool[event.pool].feed(event)
        for pool, reads in reads_by_pool.items():
            runs += _pool_runs(analysis, stream, request, pool, reads)
    return runs


def context(analysis: Analysis, request: str | int) -> pd.DataFrame:
    runs = context_runs(analysis, analysis.index.resolve(request))
    return frame(map(vars, runs), " ".join(field.name for field in fields(ContextRun)))
