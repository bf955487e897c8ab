"""Whether the faults of one capture (BEFORE) are fixed in another (AFTER)."""

from kvforensics.analysis.comparison import proof, results
from kvforensics.analysis.comparison.results import ComparisonResult, FaultResult
from kvforensics.analysis.comparison.side import ComparedCapture
from kvforensics.analysis.core import Analysis
from kvforensics.errors import BadInput
from kvforensics.text import format_time


def compare(before: Analysis, after: Analysis) -> ComparisonResult:
    if shared := {file.resolve() for file in before.files} & {file.resolve() for file in after.files}:
        raise BadInput(f"{min(shared)} is on both sides; compare a capture with another")
    old = ComparedCapture(before)
    new = ComparedCapture(after)
    coverage_lost = _coverage_lost(before, after)
    obstacle, is_reversed = _out_of_order(before, after)
    if not obstacle and (coverage_lost or not after.summary.coverage.is_complete):
        obstacle = "too little of AFTER was observed, so it may have struck unseen"
    faults = proof.judge_faults(old, new, obstacle)
    outcome = _outcome(faults, coverage_lost, after)
    return ComparisonResult(outcome, faults, coverage_lost, old.figures(), new.figures(), after.summary, is_reversed)


def _out_of_order(before: Analysis, after: Analysis) -> tuple[str | None, bool]:
    """What was recorded before a fault showed is no evidence of its fix. A redacted copy has no true dates.

    Gives that in words, and whether all of AFTER is the earlier.
    """
    if any(stream.results.capture.get("redacted") for stream in (*before.streams, *after.streams)):
        return None, False
    earlier = before.coverage.recorded
    later = after.coverage.recorded
    if not earlier or not later:
        return None, False
    if later[-1].stop < earlier[0].start:
        return (
            f"AFTER was recorded before BEFORE: it ends at {format_time(later[-1].stop)} UTC, and BEFORE begins at "
            f"{format_time(earlier[0].start)} UTC; swap the two, or record AFTER again"
        ), True
    last_wrong_read = max((finding.last_read.time or 0 for finding in before.summary.findings), default=0)
    if _runs(before) & _runs(after) and later[0].start < last_wrong_read:
        return (
            "AFTER is of the same recording, and begins before its last wrong read; record AFTER once the fix is in"
        ), False
    return None, False


def _runs(analysis: Analysis) -> set[str]:
    segments = (segment for stream in analysis.streams for segment in stream.stored.segments)
    return {segment.info["run"] for segment in segments if "run" in segment.info}


def _coverage_lost(before: Analysis, after: Analysis) -> list[str]:
    lost = []
    if before.summary.coverage.is_complete and not after.summary.coverage.is_complete:
        lost.append("all of BEFORE was observed, and not all of AFTER")
    old = before.summary.coverage
    new = after.summary.coverage
    if not new.reads:
        return lost
    in_use = {name for request in after.requests if request.reads for name in request.pools}
    for witness in old.witnesses:
        had_it = in_use & {pool.pool for pool in old.pools if witness in pool.witnesses}
        lacking = [pool.pool for pool in new.pools if pool.pool in had_it and witness not in pool.witnesses]
        if witness not in new.witnesses:
            lost.append(f"BEFORE had {witness} as a witness, and AFTER has not")
        elif lacking:
            lost.append(f"pool {lacking[0]} had {witness} as a witness in BEFORE, and has not in AFTER")
    return lost


def _outcome(faults: list[FaultResult], coverage_lost: list[str], after: Analysis) -> str:
    statuses = {fault.status for fault in faults}
    if results.NEW in statuses:
        return results.REGRESSED
    if results.PERSISTS in statuses:
        return results.NOT_FIXED
    if coverage_lost:
        return results.COVERAGE_LOST
    if results.UNPROVEN in statuses or not after.summary.coverage.is_complete:
        return results.INCONCLUSIVE
    return results.FIXED if faults else results.CLEAN
