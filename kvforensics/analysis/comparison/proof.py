"""Whether a fault is fixed. That it is absent proves nothing until the later capture has given it its chance."""

import bisect
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.comparison import circumstances as had
from kvforensics.analysis.comparison import replay
from kvforensics.analysis.comparison.side import Side
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.findings.mechanisms import FindingGroup
from kvforensics.analysis.scope import trigger
from kvforensics.analysis.scope.client_requests import UNAFFECTED
from kvforensics.analysis.scope.conditions import Condition
from kvforensics.analysis.views import wording
from kvforensics.analysis.views.wording import counted
from kvforensics.check.results import TAINTED
from kvforensics.events.model import Record
from kvforensics.events.runs import Array
from kvforensics.gateway.where import select

FIXED, UNPROVEN, PERSISTS, NEW = "fixed", "unproven", "persists", "new"
BY_CHANCE = 0.05

# What a fault cannot strike without, and what else counts if it held for each request that it struck.
_NEEDS = {
    mechanisms.REJECTED: ([had.REFUSED], []),
    mechanisms.SHORT_COPY: ([had.COPIED], []),
    mechanisms.KEPT_STATE: ([had.REUSED_STATE], []),
    mechanisms.LATE_COPY: ([], [had.AFTER_TRANSFER, had.AFTER_ABORT, had.REUSED]),
    "bad-transfer": ([], [had.COPIED]),
    "late-write": ([], [had.AFTER_ABORT, had.REUSED]),
    "unfilled-page": ([], [had.REUSED, had.REUSED_STATE]),
    "stale-pointer": ([], [had.FOLLOWED]),
    "shared-write": ([], [had.SHARED]),
    "stray-write": ([], [had.CROWDED]),
    "double-allocation": ([], [had.CROWDED, had.FOLLOWED]),
}
_RACES = (mechanisms.LATE_COPY, "late-write", "unknown")  # the same requests may strike once and not again
_RACE_OF_A_COPY = "release-during-transfer"
_BY_CONTENT = "cache-key"  # a capture does not show which prompts were alike, so only a replay counts


class Trial(NamedTuple):
    """The requests on which a fault could have struck."""

    struck: int
    before: int
    after: int
    needed: int | None  # None if no number will do


class Fault:
    """One of BEFORE's."""

    def __init__(self, group: FindingGroup, before: Side, after: Side) -> None:
        self._group, self._before, self._after = group, before, after
        self._direct = [each for each in group.findings if each["kind"] != TAINTED]
        self._struck = np.zeros(len(before.requests), np.bool_)
        self._struck[[before.row(each["reader_number"]) for each in self._direct]] = True
        always, perhaps = _NEEDS.get(group.mechanism, ([], []))
        self._needs = [*always, *(name for name in perhaps if before.requests[name][self._struck].all())]
        causes = {each["cause"] for each in group.findings}
        self.again = [
            each
            for each in after.faults
            if each.mechanism == group.mechanism or not causes.isdisjoint(one["cause"] for one in each.findings)
        ]

    def judge(self, lost: list[str], out_of_order: str | None) -> Record:
        """`lost` is the coverage that AFTER has lost, and `out_of_order` says so if it is the older capture."""
        again = [finding for each in self.again for finding in each.findings]
        record = _record(self._group, self._group.findings, again)
        if again:
            responses = counted(mechanisms.responses(again), "response")
            return record | {"status": PERSISTS, "why": f"AFTER shows it too, in {responses}"}
        if not self._direct:
            return record | {"status": UNPROVEN, "why": "BEFORE shows only the KV that it tainted, not its condition"}
        trial, why_not = self._trial()
        if self._group.mechanism != _BY_CONTENT:
            words = self._trigger.words if self._trigger else None
            record |= {"condition": had.described(self._needs), "trigger": words, "occasions": trial._asdict()}
        if out_of_order:
            return record | {"status": UNPROVEN, "why": out_of_order}
        if lost or not self._after.fully_observed:
            return record | {
                "status": UNPROVEN,
                "why": "too little of AFTER was observed, so it may have struck unseen",
            }
        if trial.needed is not None and trial.after >= trial.needed:
            why = f"its condition held for {counted(trial.after, 'request')} in AFTER, with no wrong read"
            firm = chance(trial.struck, trial.before, trial.after) <= BY_CHANCE
            return record | {"status": FIXED, "why": why, "evidence": "firm" if firm else "thin"}
        if self._is_replayed():
            why = "AFTER replays the requests that it struck, with no wrong read"
            return record | {"status": FIXED, "why": why, "evidence": "thin"}
        return record | {"status": UNPROVEN, "why": why_not}

    @cached_property
    def _trigger(self) -> Condition | None:
        return trigger.established(self._before.capture, self._direct)

    def _trial(self) -> tuple[Trial, str]:
        """With why it proves nothing, should it fall short."""
        before, after, found = self._before, self._after, self._trigger
        in_before, in_after = _met(before, self._needs), _met(after, self._needs)
        where = found.where_with(after.sizes) if found else None
        if found:
            in_before &= _holds(before, found.where)
            in_after &= _holds(after, where) if where else False
        struck, earlier, later = int(self._struck.sum()), int((in_before | self._struck).sum()), int(in_after.sum())
        trial = Trial(struck, earlier, later, None)

        if self._group.mechanism == _BY_CONTENT:
            return trial, (
                "it depends on what the prompts were, which a capture does not show; replay the requests that it "
                "struck and those whose KV they read, with the same ids and prompts"
            )
        if found and not where:
            return trial, "its trigger names a size that AFTER's engine does not have, so it cannot be told there"
        low, high = map(int, before.requests["prompt_tokens"][self._struck].agg(["min", "max"]))
        alike = after.requests["prompt_tokens"].between(low, high).to_numpy()
        if later and not found and not (in_after & alike).any():
            length = counted(high, "token") if low == high else f"{low:,} to {high:,} tokens"
            return trial, f"it struck prompts of {length}, and none such met its condition in AFTER; send some"
        every_time = found and struck == earlier and self._group.mechanism not in _RACES
        needed = 1 if every_time else _needed(struck, earlier)
        if not later:
            why = "its condition never occurred in AFTER; send traffic that meets it"
        else:
            why = f"its absence may be luck: AFTER needs {needed:,} requests that meet its condition, and has {later:,}"
        return trial._replace(needed=needed), why

    def _is_replayed(self) -> bool:
        before, after, mechanism, found = self._before, self._after, self._group.mechanism, self._trigger
        # One run says nothing of a race, unless it shows that the race was not run.
        defused = mechanism == mechanisms.LATE_COPY and before.shows(_RACE_OF_A_COPY) > after.shows(_RACE_OF_A_COPY)
        if mechanism in _RACES and not defused:
            return False
        # Bystanders may be a part of any fault but one that content alone decides.
        if mechanism != _BY_CONTENT and not replay.is_whole(before, after):
            return False
        # A trigger that names a size is not met by the same requests where that size is another.
        if found and found.where != found.where_with(after.sizes):
            return False
        return replay.repeats(before, after, self._direct, _met(after, self._needs))


def new(group: FindingGroup) -> Record:
    responses = counted(mechanisms.responses(group.findings), "response")
    return _record(group, [], group.findings) | {"status": NEW, "why": f"only AFTER shows it, in {responses}"}


def _record(group: FindingGroup, before: list[Record], after: list[Record]) -> Record:
    return {
        "title": wording.finding_title(group.lead),
        "kind": group.lead["kind"],
        "cause": group.lead["cause"],
        "before": [each["id"] for each in before],
        "after": [each["id"] for each in after],
        **dict.fromkeys(("status", "why", "condition", "trigger", "occasions", "evidence")),
    }


def _met(side: Side, needs: list[str]) -> Array:
    """The requests that had these circumstances, and were verified. One that is refused has nothing to verify."""
    table = side.requests
    right = (table["outcome"] == UNAFFECTED).to_numpy(np.bool_)
    if had.REFUSED in needs:
        right = np.ones(len(table), np.bool_)
        right[[side.row(each["reader_number"]) for each in side.summary["findings"]]] = False
    met: Array = right & table[needs].all(axis=1).to_numpy(np.bool_)
    return met


def _holds(side: Side, where: str) -> Array:
    table = side.requests.astype({"tenant": "string"})
    holds: Array = select(table, where, []).fillna(False).to_numpy(np.bool_)
    return holds


def chance(struck: int, before: int, after: int) -> float:
    """That a fault which is still there struck on none of the later occasions: Fisher's exact test."""

    def ways(among: int) -> float:
        return math.lgamma(among + 1) - math.lgamma(among - struck + 1)

    return round(math.exp(ways(before) - ways(before + after)), 9)


def _needed(struck: int, before: int) -> int:
    most = math.ceil(before / BY_CHANCE)
    return bisect.bisect_left(range(most), True, key=lambda after: chance(struck, before, after) <= BY_CHANCE)
