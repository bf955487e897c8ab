"""`kvforensics.compare`: two captures side by side, and whether the first one's faults are fixed in the second."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.analysis.comparison import proof
from kvforensics.analysis.comparison.side import Side
from kvforensics.analysis.views import comparison, frames, wording
from kvforensics.analysis.views.measures import side_by_side
from kvforensics.errors import BadInput
from kvforensics.store import folder
from kvforensics.store.spans import utc

SCHEMA = 1
_WORST_FIRST = ((proof.NEW, comparison.REGRESSED), (proof.PERSISTS, comparison.NOT_FIXED))


class Comparison:
    def __init__(self, before: Capture, after: Capture) -> None:
        if shared := {file.resolve() for file in before._files} & {file.resolve() for file in after._files}:
            raise BadInput(f"{min(shared)} is on both sides; compare a capture with another")
        self.before, self.after = before, after
        old, new = Side(before), Side(after)
        lost, faults = _coverage_lost(old, new), [proof.Fault(group, old, new) for group in old.faults]
        known = {group.mechanism for fault in faults for group in fault.again}
        records = [proof.new(group) for group in new.faults if group.mechanism not in known]
        out_of_order = _out_of_order(before, after)
        records += [fault.judge(lost, out_of_order) for fault in faults]
        self._result: dict[str, Any] = {
            "schema": SCHEMA,
            "outcome": _outcome({each["status"] for each in records}, lost, new),
            "faults": records,
            "coverage_lost": lost,
            "unobserved": wording.why_not_clean(new.summary),
            "before": old.record(),
            "after": new.record(),
        }

    @property
    def outcome(self) -> str:
        """`fixed`, `clean`, `inconclusive`, `coverage lost`, `not fixed` or `regressed`."""
        return str(self._result["outcome"])

    @cached_property
    def faults(self) -> pd.DataFrame:
        """Each is `fixed`, `unproven`, `persists` or `new`."""
        return frames.frame(self._result["faults"], "status kind cause before after why condition trigger evidence")

    @cached_property
    def table(self) -> pd.DataFrame:
        """The figures side by side, as they are shown. `to_dict` has them as numbers."""
        columns = ["topic", "measure", "before", "after"]
        rows = [(each.heading, each.name, *each.worded()) for each in side_by_side(self._result)]
        return pd.DataFrame(rows, columns=columns).set_index(columns[:2])

    def to_dict(self) -> dict[str, Any]:
        """What `compare --json` prints."""
        return copy.deepcopy(self._result)

    def __repr__(self) -> str:
        return comparison.text(self._result)

    def _repr_html_(self) -> str:
        return comparison.html(self._result)


def _out_of_order(before: Capture, after: Capture) -> str | None:
    """What was recorded before a fault showed is no evidence of its fix. A redacted copy has no true dates."""
    if any(part.results.capture.get("redacted") for side in (before, after) for part in side._parts):
        return None
    earlier, later = before._coverage.recorded, after._coverage.recorded
    if not earlier or not later:
        return None
    ends = f"it ends at {utc(later[-1].stop)} UTC"
    if later[-1].stop < earlier[0].start:
        begins = f"BEFORE begins at {utc(earlier[0].start)} UTC"
        return f"AFTER was recorded before BEFORE: {ends}, and {begins}; swap the two, or record AFTER again"
    last_fault = max((each["last_read"]["time"] or 0 for each in before._summary["findings"]), default=0)
    if _runs(before) & _runs(after) and later[0].start < last_fault:
        return "AFTER is of the same recording, and begins before its last wrong read; record AFTER once the fix is in"
    return None


def _runs(capture: Capture) -> set[str]:
    return {each.info["run"] for part in capture._parts for each in part.stored.segments if "run" in each.info}


def _coverage_lost(before: Side, after: Side) -> list[str]:
    old, new = (side.summary["coverage"] for side in (before, after))
    lost = ["all of BEFORE was observed, and not all of AFTER"] * (before.fully_observed and not after.fully_observed)
    had = {pool["pool"]: pool["witnesses"] for pool in old["pools"]}
    busy = {name for request in after.capture._requests if request["reads"] for name in request["pools"]}
    used = [pool for pool in new["pools"] if pool["pool"] in busy]
    for name in old["witnesses"] if new["reads"] else ():
        lacking = [pool["pool"] for pool in used if name in had.get(pool["pool"], ()) and name not in pool["witnesses"]]
        if name not in new["witnesses"]:
            lost.append(f"BEFORE had {name} as a witness, and AFTER has not")
        elif lacking:
            lost.append(f"pool {lacking[0]} had {name} as a witness in BEFORE, and has not in AFTER")
    return lost


def _outcome(statuses: set[str], lost: list[str], after: Side) -> str:
    for status, outcome in _WORST_FIRST:
        if status in statuses:
            return outcome
    if lost:
        return comparison.COVERAGE_LOST
    if proof.UNPROVEN in statuses or not after.fully_observed:
        return comparison.INCONCLUSIVE
    return comparison.FIXED if statuses else comparison.CLEAN


def opened(side: Capture | PathLike) -> Capture:
    return side if isinstance(side, Capture) else Capture(*folder.find_captures(Path(side).expanduser()))


def compare(before: Capture | PathLike, after: Capture | PathLike) -> Comparison:
    """Each is a `Capture`, a capture's path, or a folder that holds one for each server."""
    for side in (before, after):
        if not isinstance(side, Capture):
            folder.find_captures(Path(side).expanduser())  # a wrong path is told before any wait
    return Comparison(opened(before), opened(after))
