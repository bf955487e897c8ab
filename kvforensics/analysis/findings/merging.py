"""One finding for what several ranks, or several streams of one rank, each found."""

from collections import defaultdict
from dataclasses import replace

from kvforensics.analysis.request_index.index import RequestIndex
from kvforensics.analysis.request_index.records import union_of
from kvforensics.analysis.results import Finding, Moment, Party
from kvforensics.events.runs import count


def merge_findings(findings: list[Finding], index: RequestIndex) -> list[Finding]:
    """`findings` are in order. Each result keeps the slots and the witness of the rank that showed it first."""
    groups = defaultdict(list)
    for finding in findings:
        # The reader's number already says which server's pool it is.
        pool_index = index.pool_share(finding.pool).pool_index
        groups[finding.kind, finding.cause, pool_index, finding.reader_number, finding.writer_number].append(finding)
    return [_merge(group, index) for group in groups.values()]


def _merge(group: list[Finding], index: RequestIndex) -> Finding:
    by_rank = defaultdict(list)
    for finding in group:
        by_rank[index.pool_share(finding.pool).rank].append(finding)
    on_first_rank = next(iter(by_rank.values()))
    positions = union_of(finding.positions for finding in group)
    return replace(
        group[0],
        writer=_writer(group[0], index),
        positions=positions.tolist(),
        writer_positions=union_of(finding.writer_positions for finding in group).tolist(),
        slots=union_of(finding.slots for finding in on_first_rank).tolist(),
        token_count=count(positions),
        steps=max(map(_count_steps, by_rank.values())),
        last_read=max((finding.last_read for finding in on_first_rank), key=_seconds),
        pools=list(dict.fromkeys(finding.pool for finding in group)),
        rank_count=len(by_rank),
    )


def _writer(finding: Finding, index: RequestIndex) -> Party | None:
    """To a reader past a transfer, by its receiving side, even if the bytes were traced to a rank that sent nothing."""
    receiver = index.requests[finding.writer_number].sent_to if finding.writer_number else None
    if receiver is None or index.is_sender(finding.reader_number):
        return finding.writer
    return Party(index.requests[receiver].request, index.requests[receiver].tenant)


def _seconds(moment: Moment) -> float:
    return moment.time or 0.0


def _count_steps(findings: list[Finding]) -> int:
    """Of one rank. Reads that two of them have count once.

    A findings file may repeat a segment that was cut short, and a checkpoint repeats the end of the segment before it.
    """
    total = 0
    overlapping = 0
    until = -1.0
    for finding in sorted(findings, key=lambda finding: (_seconds(finding.first_read), bool(finding.repeated_steps))):
        begins_later = _seconds(finding.first_read) > until
        if begins_later or finding.repeated_steps:
            total += overlapping
            overlapping = 0
        if begins_later:
            total += finding.repeated_steps
        overlapping = max(overlapping, finding.steps - finding.repeated_steps)
        until = max(until, _seconds(finding.last_read))
    return total + overlapping
