"""The results as plain data. This is `analyze --json`; tables, story and report all render it."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kvforensics.analysis import devices
from kvforensics.analysis.part import Part
from kvforensics.analysis.ranks import Ranks
from kvforensics.check.results import FOREIGN, Finding, Hazard, RequestResult, Witness, judgement, verdict
from kvforensics.events.gpus import SHARED_GPU, UNCORRECTED_ECC
from kvforensics.events.model import Kind, Record
from kvforensics.events.runs import count, union

SCHEMA = 1
NO_ENGINE = (
    "no supported engine ran in the command. Supported: vLLM, SGLang, Transformers' continuous batching "
    "(`generate_batch`, `transformers serve --continuous-batching`) and `kvforensics.Recorder`, in a Python started "
    "without -I, -E or -S"
)

_BY_SENDER = ("rejected", "computed", "sent")
_BY_TRANSFER = {"copied": "received", "filled": "short", "wrote": "received"}


class _Describer:
    def __init__(self, part: Part, ranks: Ranks) -> None:
        self.part, self._ranks, results = part, ranks, part.results
        seqs = {entry.seq for finding in results.findings.values() for entry in finding.witness}
        seqs |= {seq for finding in results.findings.values() for seq in (finding.first_seq, finding.last_seq)}
        seqs |= {hazard.first_seq for hazard in results.hazards.values()} | {gap.seq for gap in results.gaps}
        ordered = np.array(sorted(seqs - {0}), np.int64)
        self._rows = dict(zip(ordered.tolist(), part.segment.rows(ordered), strict=True))

    def _actor(self, entry: Witness) -> int:
        if entry.request or self._rows[entry.seq]["kind"] != Kind.GROW:
            return entry.request or int(self._rows[entry.seq]["request"])
        # One such event allocates for many requests, so its row cannot say for which.
        event, slot = self.part.segment.event(entry.seq), entry.slots[0, 0]
        return int(event.numbers[(event.runs[:, 0] <= slot) & (slot < event.runs[:, 1])][-1])

    def _when(self, seq: int) -> Record:
        row = self._rows.get(seq)
        time, step = (0.0, 0) if row is None else (float(row["time"]), int(row["step"]))
        return {"event": seq, "time": time or None, "step": step or None}

    def _who(self, request: int) -> Record | None:
        return {"request": self.part.name(request), "tenant": self.part.tenant(request)} if request else None

    def _number(self, request: int) -> int | None:
        return self._ranks.lead(request + self.part.offset) if request else None

    def findings(self) -> list[Record]:
        ordered = sorted(
            self.part.results.findings.values(),
            key=lambda each: (each.first_seq, each.kind != FOREIGN, each.positions[0, 0]),
        )
        return [self._finding(finding) for finding in ordered]

    def _finding(self, finding: Finding) -> Record:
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

    def _witness(self, entries: list[Witness]) -> list[Record]:
        """Neighbouring events that say the same of one request, page after page, become one line."""
        lines: list[Record] = []
        for entry in sorted(entries, key=lambda each: (each.seq, each.role == "read")):
            row = self._rows[entry.seq]
            line = {"role": entry.role, "by": self._who(self._actor(entry))}
            kind = row["at"] if row["kind"] == Kind.PAST else row["kind"]
            if kind in (Kind.RECEIVE, Kind.FINGERPRINT) and entry.role in _BY_TRANSFER:
                line["role"] = _BY_TRANSFER[entry.role] if kind == Kind.RECEIVE else "landed"
            elif entry.role in ("copied", "filled"):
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

    def _identity(self, hazard: Hazard) -> Hashable:
        if hazard.kind in (SHARED_GPU, UNCORRECTED_ECC):  # each rank has a GPU of its own
            return hazard.kind, self.part.pool_names.get(hazard.pool)
        pool = self._ranks.pool(self.part.pool_names.get(hazard.pool)) if hazard.pool else self.part.offset
        return hazard.kind, pool, self._number(hazard.request), self._number(hazard.other)

    def gaps(self) -> list[Record]:
        results = self.part.results
        gaps = [
            {
                "why": gap.why,
                "pool": self.part.pool_names.get(gap.pool),
                "slots": gap.slots.tolist(),
                **self._when(gap.seq),
            }
            for gap in results.gaps
        ]
        if not results.sources and self.part.segment.closed:
            gaps.append(_undated_gap(NO_ENGINE))
        return gaps


def _undated_gap(why: str) -> Record:
    return {"why": why, "pool": None, "slots": [], "event": 0, "time": None, "step": None}


def _request(part: Part, number: int, result: RequestResult, findings: list[Finding], exposed: bool) -> Record:
    judged = judgement(result, findings, has_read=result.reads > 0)
    return {
        "number": number + part.offset,
        "request": part.name(number),
        "sequence": result.info["name"],
        "tenant": part.tenant(number),
        "verdict": judged.verdict,
        "exposed": exposed,
        "status": result.status,
        "arrived": result.arrived or None,
        "ended": result.ended or None,
        "prompt_length": result.prompt_length,
        "length": result.length,
        "reads": result.reads,
        "verified": judged.verified.tolist(),
        "wrong": judged.wrong.tolist(),
        "unverified": judged.unverified.tolist(),
    }


def requests(part: Part) -> list[Record]:
    by_reader = defaultdict(list)
    for finding in part.results.findings.values():
        by_reader[finding.reader].append(finding)
    exposed = {each.writer for each in part.results.findings.values() if each.writer != each.reader}
    pools = defaultdict(list)
    for number, pool in part.results.pools.items():
        pools[pool.source].append(part.pool_names[number])
    return [
        _request(part, number, result, by_reader[number], number in exposed) | {"pools": pools[result.source]}
        for number, result in part.results.requests.items()
    ]


def releases(parts: Sequence[Part]) -> list[Record]:
    sources = [each for part in parts for each in part.results.sources.values() if each.get("engine")]
    pairs = dict.fromkeys((each["engine"], each.get("version")) for each in sources)
    return [{"engine": engine, "version": version} for engine, version in pairs]


def _pools(part: Part) -> list[Record]:
    return [
        {
            "pool": part.pool_names[number],
            "engine": part.results.sources.get(pool.source, {}).get("engine"),
            "gpu": pool.info.get("gpu"),
            "slots": pool.info["slots"],
            "page": pool.info["page"],
            "witnesses": ["tables", *["claims"] * pool.has_claims, *["bytes"] * bool(pool.fingerprints)],
            "fingerprints": pool.fingerprints,
            "fingerprints_skipped": pool.fingerprints_skipped,
            "tensors": pool.tensors,
            "tensors_skipped": pool.tensors_skipped,
        }
        for number, pool in part.results.pools.items()
    ]


def judged(findings: list[Record], gaps: list[Record], requests: list[Record]) -> tuple[str, Record]:
    """The verdict, and what of `coverage` follows from these."""
    unverified, reads = [each for each in requests if each["unverified"]], sum(each["reads"] for each in requests)
    return verdict({each["kind"] for each in findings}, observed=bool(reads and not gaps and not unverified)), {
        "requests": len(requests),
        "gaps": gaps,
        "reads": reads,
        "unverified": [
            {"request": each["request"], "tenant": each["tenant"], "positions": each["unverified"]}
            for each in unverified
        ],
        "cut_short": [each["request"] for each in requests if each["status"] == "cut short"],
    }


def _nodes(parts: Sequence[Part]) -> dict[str, str]:
    """By pool, its capture's folder below what all have in common. Nothing, if there is only one folder."""
    folders = {name: part.folder(pool).absolute() for part in parts for pool, name in part.pool_names.items()}
    if len(set(folders.values())) < 2:
        return {}
    common = Path(os.path.commonpath([each.parent for each in folders.values()]))
    return {name: folder.relative_to(common).as_posix() for name, folder in folders.items()}


def summarize(
    parts: Sequence[Part], ranks: Ranks, all_requests: list[Record], gpus: list[devices.Device], unread: list[str]
) -> Record:
    describers = [_Describer(part, ranks) for part in parts]
    findings = [finding for describer in describers for finding in describer.findings()]
    # Within a part the order is causal. Between parts there are only clocks.
    if len(parts) > 1:
        findings.sort(key=lambda finding: finding["first_read"]["time"] or 0.0)
    findings = ranks.findings(findings)
    hazards: dict[Hashable, Record] = {}
    for key, hazard in (each for describer in describers for each in describer.hazards()):
        hazards.setdefault(key, hazard)
    ecc_errors = [each for each in hazards.values() if each["kind"] == UNCORRECTED_ECC]
    for finding in findings:
        finding["ecc_error"] = devices.ecc_error(finding, ecc_errors)
    gaps = [gap for describer in describers for gap in describer.gaps()]
    gaps += map(_undated_gap, [*ranks.missing(), *unread])
    pools, nodes = [pool for part in parts for pool in _pools(part)], _nodes(parts)
    for each in (*findings, *pools):
        each["node"] = nodes.get(each["pool"])
    word, coverage = judged(findings, gaps, all_requests)
    return {
        "schema": SCHEMA,
        "verdict": word,
        "findings": [{"id": f"F{index}", **finding} for index, finding in enumerate(findings, 1)],
        "hazards": list(hazards.values()),
        "coverage": {
            **coverage,
            "witnesses": [
                name for name in ("tables", "claims", "bytes") if any(name in pool["witnesses"] for pool in pools)
            ],
            "pools": pools,
            "since": min((part.results.since for part in parts if part.results.since), default=None),
            "until": max((part.results.until for part in parts if part.results.until), default=None),
        },
        "devices": devices.summarize(gpus),
    }
