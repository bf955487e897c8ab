"""Results as a CI job's checks. A check's name is the same in every run, so that a CI server can show its history."""

from dataclasses import replace
from typing import NamedTuple

from kvforensics.analysis.comparison import results as comparison
from kvforensics.analysis.results import Summary
from kvforensics.analysis.views import comparison as comparison_view
from kvforensics.analysis.views import terminal, wording

PASSED = "passed"
FAILED = "failed"
INCONCLUSIVE = "inconclusive"
SKIPPED = "skipped"
_FAULT_STATES = {comparison.FIXED: PASSED, comparison.UNPROVEN: INCONCLUSIVE, comparison.PERSISTS: FAILED}


class Check(NamedTuple):
    name: str
    state: str
    message: str = ""
    lines: tuple[str, ...] = ()


def _none_of(name: str, problems: list[str], if_any: str, if_none: str = PASSED) -> Check:
    """A check that there are no such problems. `if_any` and `if_none` are its possible states."""
    return Check(name, if_any, problems[0], tuple(problems)) if problems else Check(name, if_none)


def of_capture(summary: Summary) -> list[Check]:
    state = {"clean": PASSED, "inconclusive": SKIPPED}.get(summary.verdict, FAILED)
    findings = tuple(terminal.finding_lines(summary.findings))
    checks = [
        Check("every read was right", state, wording.headline(summary), findings),
        _none_of("all was observed", wording.why_not_clean(summary), INCONCLUSIVE),
    ]
    if summary.guard:
        delivered = [f"{each.id}: {wording.what_happened(each)}" for each in summary.findings if not each.contained]
        if_none = PASSED if summary.coverage.is_complete else SKIPPED
        checks.append(_none_of("no wrong read was delivered", delivered[: wording.MAX_FINDINGS], FAILED, if_none))
    return checks


def of_hazards(summary: Summary, kinds: list[str], has_tenants: bool) -> list[Check]:
    """A hazard that was not seen passes only if everything was observed."""
    seen = {line.kind: (FAILED, str(line)) for line in wording.hazard_lines(summary)}
    unseen = (PASSED, "") if summary.coverage.is_complete else (SKIPPED, "none was seen, but not all was observed")
    if not has_tenants:
        seen.setdefault("cross-tenant-hit", (SKIPPED, "the capture names no tenant; record it with --tenant-header"))
    return [Check(f"no hazard {kind}", *seen.get(kind, unseen)) for kind in kinds]


def of_comparison(result: comparison.ComparisonResult) -> list[Check]:
    checks = []
    new_faults = []
    for fault in result.faults:
        if fault.status == comparison.NEW:
            new_faults.append(f"{comparison_view.fault_title(fault)}: {fault.why}")
        else:
            # Without what AFTER shows, which would change the check's name.
            name = f"fixed: {comparison_view.fault_title(replace(fault, after=[]))}"
            checks.append(
                Check(name, _FAULT_STATES[fault.status], fault.why, tuple(comparison_view.fault_lines(fault)))
            )
    unobserved = comparison_view.unobserved(result)
    return [
        *checks,
        _none_of("no new fault", new_faults, FAILED, SKIPPED if unobserved else PASSED),
        _none_of("no coverage lost", result.coverage_lost, FAILED),
        _none_of("all was observed", unobserved, INCONCLUSIVE),
    ]
