"""Builds the `Summary` of a capture, which the terminal, the tables and the report all render."""

import math
import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kvforensics.analysis.coverage.doubts import Doubts
from kvforensics.analysis.coverage.observation import Coverage
from kvforensics.analysis.delivery.containment import why_delivered
from kvforensics.analysis.delivery.outputs import summarize_guard
from kvforensics.analysis.findings import devices
from kvforensics.analysis.findings.describing import Describer
from kvforensics.analysis.findings.merging import merge_findings
from kvforensics.analysis.findings.shared_prefixes import Occurrence, group_hits
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.records import merge_sides
from kvforensics.analysis.results import (
    CoverageSummary,
    Finding,
    Gap,
    Hazard,
    PoolCoverage,
    Request,
    Summary,
    UnverifiedRequest,
)
from kvforensics.check.results import verdict
from kvforensics.events.gpus import UNCORRECTED_ECC

_WITNESSES = ("tables", "claims", "bytes")


def summarize(coverage: Coverage, doubts: Doubts, gpus: list[devices.GpuHistory]) -> Summary:
    streams = coverage.streams
    index = coverage.index
    describers = [Describer(stream, index) for stream in streams]
    nodes = _node_names(streams)

    occurrences: dict[Hashable, Occurrence] = {}
    for describer in describers:
        for key, occurrence in describer.hazards():
            occurrences.setdefault(key, occurrence)
    hazards = group_hits(occurrences.values())
    ecc_errors = [hazard for hazard in hazards if hazard.kind == UNCORRECTED_ECC]

    findings = [finding for describer in describers for finding in describer.findings()]
    # Within a stream the order is causal. Between streams there are only clocks.
    if len(streams) > 1:
        findings.sort(key=lambda finding: finding.first_read.time or 0.0)
    findings = merge_findings(findings, index)
    delivered = why_delivered(coverage, doubts)
    for number, finding in enumerate(findings, 1):
        finding.id = f"F{number}"
        finding.ecc_error = devices.ecc_error(finding, ecc_errors)
        finding.response = index.requests[finding.reader_number].response
        finding.node = nodes.get(finding.pool)
        finding.why_delivered = delivered.get(finding.reader_number)
        finding.contained = finding.why_delivered is None

    window = coverage.window
    observed = _coverage_summary(
        requests=index.requests.values(),
        gaps=[gap.describe() for gap in coverage.gaps],
        pools=list(_pools(coverage, nodes)),
        since=window.start if math.isfinite(window.start) else None,
        until=window.stop if math.isfinite(window.stop) else None,
    )
    return Summary(
        verdict=_verdict(findings, observed),
        findings=findings,
        hazards=hazards,
        coverage=observed,
        devices=devices.summarize(gpus),
        guard=summarize_guard(streams, index),
    )


def restrict(
    summary: Summary, requests: list[Request], findings: list[Finding], hazards: list[Hazard], gaps: list[Gap]
) -> Summary:
    """The summary of only these, with the verdict that follows from them."""
    whole = summary.coverage
    observed = _coverage_summary(requests, gaps, whole.pools, whole.since, whole.until)
    return replace(summary, verdict=_verdict(findings, observed), findings=findings, hazards=hazards, coverage=observed)


def _verdict(findings: list[Finding], coverage: CoverageSummary) -> str:
    return verdict({finding.kind for finding in findings}, observed=coverage.is_complete)


def _coverage_summary(
    requests: Collection[Request], gaps: list[Gap], pools: list[PoolCoverage], since: float | None, until: float | None
) -> CoverageSummary:
    merged = merge_sides(requests)
    return CoverageSummary(
        requests=len(merged),
        gaps=gaps,
        reads=sum(request.reads for request in requests),
        unverified=[
            UnverifiedRequest(request.request, request.tenant, request.unverified)
            for request in merged
            if request.unverified
        ],
        cut_short=[request.request for request in requests if request.status == "cut short"],
        witnesses=[name for name in _WITNESSES if any(name in pool.witnesses for pool in pools)],
        pools=pools,
        since=since,
        until=until,
    )


def _pools(coverage: Coverage, nodes: dict[str, str]) -> Iterator[PoolCoverage]:
    for stream in coverage.recorded_streams:
        for number, pool in stream.results.pools.items():
            name = stream.pool_names[number]
            witnesses = ["tables"]
            if pool.has_claims:
                witnesses.append("claims")
            if pool.fingerprints:
                witnesses.append("bytes")
            yield PoolCoverage(
                pool=name,
                engine=stream.results.sources.get(pool.source, {}).get("engine"),
                gpu=pool.info.get("gpu"),
                slots=pool.info["slots"],
                page=pool.info["page"],
                witnesses=witnesses,
                fingerprints=pool.fingerprints,
                fingerprints_skipped=pool.fingerprints_skipped,
                tensors=pool.tensors,
                tensors_skipped=pool.tensors_skipped,
                observed=[list(span) for span in coverage.observed(stream, pool.source)],
                node=nodes.get(name),
            )


def _node_names(streams: Sequence[CheckedStream]) -> dict[str, str]:
    """For each pool, its capture's folder, less what all folders have in common. Empty if there is only one."""
    folders = {name: stream.folder(pool).absolute() for stream in streams for pool, name in stream.pool_names.items()}
    if len(set(folders.values())) < 2:
        return {}
    common = Path(os.path.commonpath([folder.parent for folder in folders.values()]))
    return {name: folder.relative_to(common).as_posix() for name, folder in folders.items()}
