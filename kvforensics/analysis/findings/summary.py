"""The results as plain data. This is `analyze --json`; tables, story and report all render it."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from kvforensics.analysis.coverage import Coverage
from kvforensics.analysis.coverage.nodes import observes
from kvforensics.analysis.findings import devices
from kvforensics.analysis.findings.describing import Describer
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.analysis.request_index.responses import Responses
from kvforensics.check.results import MISPLACED, RawFinding, RequestResult, judge_request, verdict
from kvforensics.events.gpus import UNCORRECTED_ECC
from kvforensics.events.model import Record

SCHEMA = 1


def _request(
    part: CheckedStream, number: int, result: RequestResult, findings: list[RawFinding], exposed: bool
) -> Record:
    judged = judge_request(result, findings, has_read=result.reads > 0)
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


def requests(part: CheckedStream) -> list[Record]:
    by_reader = defaultdict(list)
    for finding in part.results.findings.values():
        by_reader[finding.reader].append(finding)
    findings = part.results.findings.values()
    exposed = {each.writer for each in findings if each.writer != each.reader and each.kind != MISPLACED}
    pools = defaultdict(list)
    for number, pool in part.results.pools.items():
        pools[pool.source].append(part.pool_names[number])
    return [
        _request(part, number, result, by_reader[number], number in exposed) | {"pools": pools[result.source]}
        for number, result in part.results.requests.items()
    ]


def releases(parts: Sequence[CheckedStream]) -> list[Record]:
    sources = [each for part in parts for each in part.results.sources.values() if each.get("engine")]
    pairs = dict.fromkeys((each["engine"], each.get("version")) for each in sources)
    return [{"engine": engine, "version": version} for engine, version in pairs]


def _pools(part: CheckedStream, coverage: Coverage) -> list[Record]:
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
            "observed": [list(span) for span in coverage.observed(part, pool.source)],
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


def _nodes(parts: Sequence[CheckedStream]) -> dict[str, str]:
    """By pool, its capture's folder below what all have in common. Nothing, if there is only one folder."""
    folders = {name: part.folder(pool).absolute() for part in parts for pool, name in part.pool_names.items()}
    if len(set(folders.values())) < 2:
        return {}
    common = Path(os.path.commonpath([each.parent for each in folders.values()]))
    return {name: folder.relative_to(common).as_posix() for name, folder in folders.items()}


def summarize(
    parts: Sequence[CheckedStream],
    ranks: Ranks,
    responses: Responses,
    coverage: Coverage,
    gpus: list[devices.GpuHistory],
) -> Record:
    describers = [Describer(part, ranks) for part in parts]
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
        finding["response"] = responses.requests[finding["reader_number"]]["response"]
    pools = [pool for part in parts if observes(part) for pool in _pools(part, coverage)]
    nodes = _nodes(parts)
    for each in (*findings, *pools):
        each["node"] = nodes.get(each["pool"])
    word, counts = judged(findings, [gap.to_dict() for gap in coverage.gaps], list(responses.requests.values()))
    window = coverage.window
    return {
        "schema": SCHEMA,
        "verdict": word,
        "findings": [{"id": f"F{index}", **finding} for index, finding in enumerate(findings, 1)],
        "hazards": list(hazards.values()),
        "coverage": {
            **counts,
            "witnesses": [
                name for name in ("tables", "claims", "bytes") if any(name in pool["witnesses"] for pool in pools)
            ],
            "pools": pools,
            "since": window.start if math.isfinite(window.start) else None,
            "until": window.stop if math.isfinite(window.stop) else None,
        },
        "devices": devices.summarize(gpus),
    }
