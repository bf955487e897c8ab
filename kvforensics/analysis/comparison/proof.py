"""Whether a fault is fixed. Its absence from AFTER proves nothing unless AFTER had requests that would set it off."""

import bisect
import math
from dataclasses import replace

import numpy as np

from kvforensics.analysis.comparison import circumstances, replay
from kvforensics.analysis.comparison.results import FIXED, NEW, PERSISTS, UNPROVEN, FaultResult, Occasions
from kvforensics.analysis.comparison.side import ComparedCapture
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.findings.mechanisms import FindingGroup
from kvforensics.analysis.results import Finding
from kvforensics.analysis.scope.client_requests import UNAFFECTED
from kvforensics.analysis.scope.fisher import log_p_value
from kvforensics.analysis.scope.trigger import trigger_of
from kvforensics.check import causes
from kvforensics.check.results import TAINTED
from kvforensics.events.runs import Array
from kvforensics.gateway.log import GatewayLog
from kvforensics.gateway.where import select
from kvforensics.text import counted

_SIGNIFICANCE = 0.05
_LATE_COPY_HAZARD = "release-during-transfer"


def judge_faults(before: ComparedCapture, after: ComparedCapture, obstacle: str | None) -> list[FaultResult]:
    """New faults come first. `obstacle` is a reason why AFTER can prove no fix at all."""
    old_faults = []
    recurring = set()
    for fault in before.faults:
        groups = [group for group in after.faults if _is_same_fault(fault, group)]
        recurring |= {group.mechanism for group in groups}
        again = [finding for group in groups for finding in group.findings]
        direct = [finding for finding in fault.findings if finding.kind != TAINTED]
        if again:
            result = _result(fault, again, PERSISTS, f"AFTER shows it too, in {_responses(again)}")
        elif direct:
            result = _AbsentFault(fault, direct, before, after).judge(obstacle)
        else:
            result = _result(fault, [], UNPROVEN, "BEFORE shows only the KV that it tainted, not its condition")
        old_faults.append(result)
    new_faults = [
        FaultResult(
            group.primary, [], _ids(group.findings), NEW, f"only AFTER shows it, in {_responses(group.findings)}"
        )
        for group in after.faults
        if group.mechanism not in recurring
    ]
    return new_faults + old_faults


def _is_same_fault(old: FindingGroup, new: FindingGroup) -> bool:
    old_causes = {finding.cause for finding in old.findings}
    return new.mechanism == old.mechanism or any(finding.cause in old_causes for finding in new.findings)


def _result(fault: FindingGroup, again: list[Finding], status: str, why: str) -> FaultResult:
    return FaultResult(fault.primary, _ids(fault.findings), _ids(again), status, why)


def _ids(findings: list[Finding]) -> list[str]:
    return [finding.id for finding in findings]


def _responses(findings: list[Finding]) -> str:
    responses = counted(mechanisms.count_responses(findings), "response")
    if all(finding.contained for finding in findings):
        return f"{responses}; the guard contained that, which does not fix it"
    return responses


class _AbsentFault:
    """A fault of BEFORE that AFTER does not show."""

    def __init__(
        self, fault: FindingGroup, findings: list[Finding], before: ComparedCapture, after: ComparedCapture
    ) -> None:
        """`findings` are the fault's own wrong reads, without the tainted reads that followed."""
        self._fault = fault
        self._findings = findings
        self._before = before
        self._after = after
        self._mechanism = causes.MECHANISMS[fault.mechanism]
        self._struck = np.zeros(len(before.requests), np.bool_)  # the requests that read wrong KV
        self._struck[before.reader_rows(findings)] = True
        in_common = [name for name in self._mechanism.may_require if before.requests[name][self._struck].all()]
        self._circumstances = [*self._mechanism.requires, *in_common]
        self._trigger = trigger_of(before.analysis, findings)
        self._where_in_after = self._trigger.where_with(after.sizes) if self._trigger else None

    def judge(self, obstacle: str | None) -> FaultResult:
        occasions, why_unproven = self._count_occasions()
        result = _result(self._fault, [], UNPROVEN, obstacle or why_unproven)
        if not self._mechanism.depends_on_prompts:
            condition = circumstances.describe(self._circumstances)
            trigger = self._trigger.words if self._trigger else None
            result = replace(result, condition=condition, trigger=trigger, occasions=occasions)
        if obstacle:
            return result
        if occasions.needed is not None and occasions.after >= occasions.needed:
            why = f"its condition held for {counted(occasions.after, 'request')} in AFTER, with no wrong read"
            is_firm = _is_significant(occasions.struck, occasions.before, occasions.after)
            return replace(result, status=FIXED, why=why, evidence="firm" if is_firm else "thin")
        if self._is_replayed():
            why = "AFTER replays the requests that it struck, with no wrong read"
            if self._mechanism is causes.LATE_COPY and not occasions.after:
                why += "; a request gave up a transfer again, and its slots were held back"
            return replace(result, status=FIXED, why=why, evidence="thin")
        return result

    def _count_occasions(self) -> tuple[Occasions, str]:
        """Count the requests that met the fault's condition. Also returns what to tell the user if they are too few."""
        in_before = self._eligible(self._before)
        in_after = self._eligible(self._after)
        if self._trigger:
            in_before &= _matching(self._before, self._trigger.where)
            in_after &= _matching(self._after, self._where_in_after or "false")
        counts = Occasions(int(self._struck.sum()), int((in_before | self._struck).sum()), int(in_after.sum()), None)

        if self._mechanism.depends_on_prompts:
            return counts, (
                "it depends on what the prompts were, which a capture does not show; replay the requests that it "
                "struck and those whose KV they read, with the same ids and prompts"
            )
        if self._trigger and not self._where_in_after:
            return counts, "its trigger names a size that AFTER's engine does not have, so it cannot be told there"
        low, high = map(int, self._before.requests["prompt_tokens"][self._struck].agg(["min", "max"]))
        similar_length = self._after.requests["prompt_tokens"].between(low, high).to_numpy()
        if counts.after and not self._trigger and not (in_after & similar_length).any():
            length = counted(high, "token") if low == high else f"{low:,} to {high:,} tokens"
            return counts, f"it struck prompts of {length}, and none such met its condition in AFTER; send some"

        is_deterministic = self._trigger and counts.struck == counts.before and not self._mechanism.is_race
        needed = 1 if is_deterministic else _occasions_needed(counts.struck, counts.before)
        counts = replace(counts, needed=needed)
        if not counts.after:
            return counts, "its condition never occurred in AFTER; send traffic that meets it"
        return counts, (
            f"its absence may be luck: AFTER needs {needed:,} requests that meet its condition, "
            f"and has {counts.after:,}"
        )

    def _eligible(self, side: ComparedCapture) -> Array:
        """A mask of the verified requests in the fault's circumstances. A rejected one has no reads to verify."""
        unaffected = _unaffected(side)
        if circumstances.REFUSED in self._circumstances:
            unaffected = np.ones(len(side.requests), np.bool_)
            unaffected[side.reader_rows(side.findings)] = False
        eligible: Array = unaffected & side.requests[self._circumstances].all(axis=1).to_numpy(np.bool_)
        return eligible

    def _is_replayed(self) -> bool:
        # One run says nothing about a race, unless it shows that the race's hazard is gone too.
        hazard_is_gone = self._before.has_hazard(_LATE_COPY_HAZARD) and not self._after.has_hazard(_LATE_COPY_HAZARD)
        if self._mechanism.is_race and not (self._mechanism is causes.LATE_COPY and hazard_is_gone):
            return False
        # Other requests may play a part in any fault, except in one that the prompts alone decide.
        if not self._mechanism.depends_on_prompts and not replay.replays_all(self._before, self._after):
            return False
        # The same requests need not meet a trigger that refers to an engine size, if that size has changed.
        if self._trigger and self._trigger.where != self._where_in_after:
            return False
        eligible = self._eligible(self._after)
        if self._mechanism is causes.LATE_COPY and self._after.gave_up_a_transfer:
            # An engine that now holds those slots back gives the reader others.
            eligible = _unaffected(self._after)
        return replay.replays_findings(self._before, self._after, self._findings, eligible)


def _unaffected(side: ComparedCapture) -> Array:
    return (side.requests["outcome"] == UNAFFECTED).to_numpy(np.bool_)


def _matching(side: ComparedCapture, where: str) -> Array:
    return select(GatewayLog(side.requests), where, notes=[]).fillna(False).to_numpy(np.bool_)


def _is_significant(struck: int, before: int, after: int) -> bool:
    """Whether it is unlikely that a fault which affected `struck` of `before` requests would affect none of `after`."""
    p_value = math.exp(log_p_value(total=before + after, affected=struck, selected=before, overlap=struck))
    return round(p_value, 9) <= _SIGNIFICANCE


def _occasions_needed(struck: int, before: int) -> int:
    enough = math.ceil(before / _SIGNIFICANCE)
    return bisect.bisect_left(range(enough), True, key=lambda after: _is_significant(struck, before, after))
