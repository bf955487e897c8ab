"""One part's findings and hazards as plain data, with the names and times of their events."""

from collections.abc import Hashable, Iterator

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.check.results import FOREIGN, RawFinding, RawHazard, RawWitness
from kvforensics.events.gpus import SHARED_GPU, UNCORRECTED_ECC
from kvforensics.events.model import Kind, Record
from kvforensics.events.runs import count, union

_BY_SENDER = ("rejected", "computed", "sent")
_OF_EARLIER_COPIES = ("miscopied", "underfilled", "relayed")
_BY_TRANSFER = {"copied": "received", "filled": "short", "wrote": "received"}


class Describer:
    def __init__(self, part: CheckedStream, ranks: Ranks) -> None:
        self.part, self._ranks, results = part, ranks, part.results
        seqs = {entry.seq for finding in results.findings.values() for entry in finding.witness}
        seqs |= {seq for finding in results.findings.values() for seq in (finding.first_seq, finding.last_seq)}
        seqs |= {hazard.first_seq for hazard in results.hazards.values()}
        ordered = np.array(sorted(seqs - {0}), np.int64)
        self._rows = dict(zip(ordered.tolist(), part.stored.rows(ordered), strict=True))

    def _actor(self, entry: RawWitness) -> int:
        if entry.request or self._rows[entry.seq]["kind"] != Kind.GROW:
            return entry.request or int(self._rows[entry.seq]["request"])
        # One such event allocates for many requests, so its row cannot say for which.
        event, slot = self.part.stored.event(entry.seq), entry.slots[0, 0]
        return int(event.numbers[(event.runs[:, 0] <= slot) & (slot < event.runs[:, 1])][-1])

    def _when(self, seq: int) -> Record:
        row = self._rows.get(seq)
        time, step = (0.0, 0) if row is None else (float(row["time"]), int(row["step"]))
        return {"event": seq, "time": time or None, "step": step or None}

    def _who(self, request: int) -> Record | None:
        return {"request": self.part.name(request), "tenant": self.part.tenant(request)} if request else None

    def _number(self, request: int) -> int | None:
        return self._ranks.canonical(request + self.part.offset) if request else None

    def findings(self) -> list[Record]:
        ordered = sorted(
            self.part.results.findings.values(),
            key=lambda each: (each.first_seq, each.kind != FOREIGN, not each.writer, each.positions[0, 0]),
        )
        kept = {"segment_gone": True} if self.part.has_only_findings else {}
        return [self._finding(finding) | kept for finding in ordered]

    def _finding(self, finding: RawFinding) -> Record:
        origin = finding.origin
        return {
            "kind": finding.kind,
            "cause": finding.cause,
            "pool": self.part.pool_names[finding.pool],
            "reader": self._who(finding.reader),
            "writer": self._who(finding.writer),
            "positions": finding.positions.tolist(),
            "recurrent": bool(self.part.results.pools[finding.pool].info.get("recurrent")),
            "token_count": count(finding.positions),
            "writer_positions": finding.writer_positions.tolist(),
            "slots": finding.slots.tolist(),
            "steps": finding.steps,
            "first_read": self._when(finding.first_seq),
            "last_read": self._when(finding.last_seq),
            "reader_number": self._number(finding.reader),
            "writer_number": self._number(finding.writer),
            "left_by": self._who(finding.left_by),
            "row": finding.row,
            "origin": {"reader": self._who(origin.reader), "writer": self._who(origin.writer)} if origin else None,
            "witness": self._witness(finding.witness),
        }

    def _witness(self, entries: list[RawWitness]) -> list[Record]:
        """Neighbouring events that say the same of one request, page after page, become one line."""
        lines: list[Record] = []
        for entry in sorted(entries, key=lambda each: (each.seq, each.role == "read")):
            row = self._rows[entry.seq]
            line = {"role": entry.role, "by": self._who(self._actor(entry))}
            kind = row["at"] if row["kind"] == Kind.PAST else row["kind"]
            if kind in (Kind.RECEIVE, Kind.FINGERPRINT) and entry.role in _BY_TRANSFER:
                line["role"] = _BY_TRANSFER[entry.role] if kind == Kind.RECEIVE else "landed"
            elif entry.role in ("copied", "filled") or (kind == Kind.COPY and entry.role in _OF_EARLIER_COPIES):
                line["from_pool"] = self.part.pool_names.get(int(row["ref"]))
            if lines and all(lines[-1].get(key) == value for key, value in line.items()):
                lines[-1]["slots"] = union(lines[-1]["slots"], entry.slots)
            else:
                lines.append({**line, **self._when(entry.seq), "slots": entry.slots})
        # Only the clocks order what a sender did against what its receiver did meanwhile.
        for index in range(len(lines)):
            while (
                index
                and lines[index]["role"] in _BY_SENDER
                and (lines[index]["time"] or 0) < (lines[index - 1]["time"] or 0)
            ):
                lines[index - 1], lines[index], index = lines[index], lines[index - 1], index - 1
        return [{**line, "slots": line["slots"].tolist()} for line in lines]

    def hazards(self) -> Iterator[tuple[Hashable, Record]]:
        """Each with what is the same on all ranks."""
        for hazard in self.part.results.hazards.values():
            yield (
                self._identity(hazard),
                {
                    "kind": hazard.kind,
                    "pool": self.part.pool_names.get(hazard.pool),
                    "request": self._who(hazard.request),
                    "other": self._who(hazard.other),
                    "slots": hazard.slots.tolist(),
                    **self._when(hazard.first_seq),
                },
            )

    def _identity(self, hazard: RawHazard) -> Hashable:
        if hazard.kind in (SHARED_GPU, UNCORRECTED_ECC):  # each rank has a GPU of its own
            return hazard.kind, self.part.pool_names.get(hazard.pool)
        pool = self._ranks.pool_key(self.part.pool_names.get(hazard.pool)) if hazard.pool else self.part.offset
        return hazard.kind, pool, self._number(hazard.request), self._number(hazard.other)
