"""One finding for what several ranks, or several streams of one rank, each found."""

from collections import defaultdict
from dataclasses import replace

from kvforensics.analysis.request_index.index import RequestIndex
from kvforensics.analysis.request_index.records import union_of
from kvforensics.analysis.results import Finding, Moment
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
        positions=positions.tolist(),
        writer_positions=union_of(finding.writer_positions for finding in group).tolist(),
        slots=union_of(finding.slots for finding in on_first_rank).tolist(),
        token_count=count(positions),
        steps=max(map(_count_steps, by_rank.values())),
        last_read=max((finding.last_read for finding in on_first_rank), key=_seconds),
        pools=list(dict.fromkeys(finding.pool for finding in group)),
    )


def _seconds(moment: Moment) -> float:
    return moment.time or 0.0


def _count_steps(findings: list[Finding]) -> int:
    """Of one rank. Reads that two of them have count once.

    A findings file may repeat a segment that was cut short, and a checkpoint repeats the end of the segment before it.
    """
    total = findings[0].steps
    last_read = findings[0].last_read
    for finding in findings[1:]:
        total += finding.steps - min(total, _steps_until(finding, last_read))
        last_read = max(last_read, finding.last_read, key=_seconds)
    return total


def _steps_until(finding: Finding, moment: Moment) -> int:
    """At most how many of the finding's steps came no later than `moment`."""
    if _seconds(finding.first_read) > _seconds(moment):
        return 0
    if not (finding.first_read.step and moment.step):
        return finding.steps
    return min(finding.steps, max(0, moment.step - finding.first_read.step + 1))
