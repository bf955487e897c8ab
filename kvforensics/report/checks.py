"""Results as a CI job's checks. Each keeps its name from run to run, so that a server can follow it."""

from typing import NamedTuple

from kvforensics.analysis.comparison import proof
from kvforensics.analysis.views import comparison, terminal, wording
from kvforensics.events.model import Record

PASSED, FAILED, INCONCLUSIVE, SKIPPED = "passed", "failed", "open", "skipped"
_STATES = {proof.FIXED: PASSED, proof.UNPROVEN: INCONCLUSIVE, proof.PERSISTS: FAILED, proof.NEW: FAILED}


class Check(NamedTuple):
    name: str
    state: str
    message: str = ""
    lines: tuple[str, ...] = ()


def _observation(unobserved: list[str]) -> Check:
    return Check(
        "all was observed", INCONCLUSIVE if unobserved else PASSED, next(iter(unobserved), ""), tuple(unobserved)
    )


def of_capture(summary: Record) -> list[Check]:
    state = {"clean": PASSED, "inconclusive": SKIPPED}.get(summary["verdict"], FAILED)
    reads = Check(
        "every read was right", state, wording.headline(summary), tuple(terminal.finding_lines(summary["findings"]))
    )
    return [reads, _observation(wording.why_not_clean(summary))]


def of_hazards(summary: Record, kinds: list[str]) -> list[Check]:
    """That none was seen passes only where all was observed."""
    seen = {kind: f"{times:,} x {kind}: {meaning}" for kind, times, meaning in wording.hazard_lines(summary)}
    unseen = (SKIPPED, "none was seen, but not all was observed") if wording.why_not_clean(summary) else (PASSED, "")
    return [Check(f"no hazard {kind}", *((FAILED, seen[kind]) if kind in seen else unseen)) for kind in kinds]


def of_comparison(result: Record) -> list[Check]:
    new = [each for each in result["faults"] if each["status"] == proof.NEW]
    titles, lost = tuple(f"{comparison.fault_title(each)}: {each['why']}" for each in new), result["coverage_lost"]
    none_new = SKIPPED if result["unobserved"] else PASSED
    return [
        *(
            Check(
                f"fixed: {comparison.fault_title(each | {'after': []})}",
                _STATES[each["status"]],
                each["why"],
                tuple(comparison.fault_lines(each)),
            )
            for each in result["faults"]
            if each["status"] != proof.NEW
        ),
        Check("no new fault", FAILED if new else none_new, next(iter(titles), ""), titles),
        Check("no coverage lost", FAILED if lost else PASSED, next(iter(lost), ""), tuple(lost)),
        _observation(result["unobserved"]),
    ]
