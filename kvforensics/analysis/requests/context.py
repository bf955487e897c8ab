"""A request's context as attention saw it: who wrote the KV at each position, and whether it was right."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.slot_change_log import NOBODY
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.analysis.requests.block_tables import NO_SLOT, TABLES_AND_READS, Table
from kvforensics.analysis.slots.occupancy import last_writes
from kvforensics.analysis.views.frames import frame
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import DISCARDED, NO_NUMBERS, Event, Kind, Record
from kvforensics.events.runs import Array, covers, grown

RIGHT, WRONG, UNVERIFIED = STATUSES = ("right", "wrong", "unverified")
_COLUMNS = "pool start stop status writer writer_tenant own copied kind findings writer_number"


class _Reads:
    """The slot and the event of each position's last read. A read that the next one covers is never spelled out."""

    def __init__(self) -> None:
        self._table, self.slots, self.seqs = Table(), NO_NUMBERS, NO_NUMBERS
        self._last: Event | None = None

    def feed(self, event: Event) -> None:
        last = self._last
        if event.kind == Kind.TABLE:
            if last and event.at < last.stop:
                self.settle()
            self._table.point(event)
        elif event.ref != DISCARDED:
            if last and (event.at > last.at or event.stop < last.stop):
                self.settle()
            self._last = event

    def settle(self) -> None:
        if last := self._last:
            self.slots, self.seqs = grown(self.slots, last.stop, NO_SLOT), grown(self.seqs, last.stop)
            self.slots[last.at : last.stop] = grown(self._table.slots, last.stop, NO_SLOT)[last.at : last.stop]
            self.seqs[last.at : last.stop], self._last = last.seq, None


def _rows(
    part: CheckedStream, request: int, pool: int, reads: _Reads, ranks: Ranks, summary: Record
) -> Iterator[Record]:
    reads.settle()
    positions = np.flatnonzero(reads.seqs)
    writers, copied = last_writes(part.trail(pool), reads.slots[positions], reads.seqs[positions])
    statuses = covers(part.results.requests[request].unverified, positions) * STATUSES.index(UNVERIFIED)

    def lead(number: int) -> int | None:
        return ranks.canonical(number + part.offset) if number > NOBODY else None

    ids = {
        (each["kind"], each["cause"], each["writer_number"]): each["id"]
        for each in summary["findings"]
        if each["reader_number"] == lead(request) and part.pool_names[pool] in each["pools"]
    }
    findings = [each for each in part.results.findings.values() if (each.reader, each.pool) == (request, pool)]
    findings.sort(key=lambda each: (each.kind != FOREIGN, each.first_seq))
    touched = [covers(each.positions, positions) for each in findings]
    # What was wrong at any read counts, whatever the last one found.
    for finding, wrong in zip(findings[::-1], touched[::-1], strict=True):
        copied[wrong & (writers != finding.writer)] = False
        writers[wrong], statuses[wrong] = finding.writer, STATUSES.index(WRONG)

    for first, stop in _stretches(positions, [statuses, writers, copied, *touched]):
        writer, here = (
            max(int(writers[first]), NOBODY),
            [f for f, hit in zip(findings, touched, strict=True) if hit[first]],
        )
        yield {
            "pool": part.pool_names[pool],
            "start": int(positions[first]),
            "stop": int(positions[stop - 1]) + 1,
            "status": STATUSES[statuses[first]],
            "writer": part.name(writer),
            "writer_tenant": part.tenant(writer),
            "own": writer == request,
            "copied": bool(copied[first]),
            "kind": here[0].kind if here else None,
            "findings": [ids[each.kind, each.cause, lead(each.writer)] for each in here],
            "writer_number": lead(writer),
        }


def _stretches(positions: Array, columns: list[Array]) -> list[tuple[int, int]]:
    breaks = np.diff(positions) != 1
    for column in columns:
        breaks |= column[1:] != column[:-1]
    return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(positions)])) if len(positions) else []


def context(sides: list[tuple[CheckedStream, int]], ranks: Ranks, summary: Record) -> pd.DataFrame:
    rows: list[Record] = []
    for part, request in sides:
        pools: dict[int, _Reads] = defaultdict(_Reads)
        for event in part.near(request, TABLES_AND_READS):
            if event.request == request and event.kind in (Kind.TABLE, Kind.READ):
                pools[event.pool].feed(event)
        rows += (row for pool, reads in pools.items() for row in _rows(part, request, pool, reads, ranks, summary))
    return frame(rows, _COLUMNS)
