"""Whether a fault is fixed. That it is absent proves nothing until the later capture has given it its chance."""

import bisect
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from kvforensics.analysis import mechanisms, trigger, wording
from kvforensics.analysis.cases import UNAFFECTED
from kvforensics.analysis.comparison import circumstances as had
from kvforensics.analysis.comparison.side import Side
from kvforensics.analysis.mechanisms import Group
from kvforensics.analysis.wording import Record, counted
from kvforensics.check.results import TAINTED
from kvforensics.events.runs import Array
from kvforensics.gateway.where import select

FIXED, UNPROVEN, PERSISTS, NEW = "fixed", "unproven", "persists", "new"
BY_CHANCE = 0.05
REPRODUCER_REQUESTS = 20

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
_BY_CONTENT = "cache-key"  # a capture does not show which prompts were alike, so only a replay counts


class Trial(NamedTuple):
    """The requests on which a fault could have struck."""

    condition: str
    struck: int
    before: int
    after: int
    needed: int | None  # None if no number will do
    why_not: str


class Fault:
    """One of BEFORE's."""

    def __init__(self, group: Group, before: Side, after: Side) -> None:
        self._group, self._before, self._after = group, before, after
        self._direct = [each for each in group.findings if each["kind"] != TAINTED]
        self._struck = np.zeros(len(before.requests), np.bool_)
        self._struck[[before.row(each["reader_number"]) for each in self._direct]] = True
        causes = {each["cause"] for each in group.findings}
        self.again = [
            each
            for each in after.faults
            if each.mechanism == group.mechanism or not causes.isdisjoint(one["cause"] for one in each.findings)
        ]

    def judge(self, lost: list[str]) -> Record:
        """`lost` is the coverage that AFTER has lost."""
        again = [finding for each in self.again for finding in each.findings]
        record = _record(self._group, self._group.findings, again)
        if again:
            responses = counted(mechanisms.responses(again), "response")
            return record | {"status": PERSISTS, "why": f"AFTER shows it too, in {responses}"}
        if not self._direct:
            return record | {"status": UNPROVEN, "why": "BEFORE shows only the KV that it tainted, not its condition"}
        trial, needs = self._trial()
        record |= {"condition": trial.condition, "occasions": _occasions(trial)}
        enough = trial.needed is not None and trial.after >= trial.needed
        if not enough and not self._is_replayed(needs):
            return record | {"status": UNPROVEN, "why": trial.why_not}
        if lost or not self._after.fully_observed:
            why = "its condition occurred in AFTER, but not all was observed there, so it may have struck unseen"
            return record | {"status": UNPROVEN, "why": why}
        if not enough:
            why = "AFTER replays the requests that it struck, and they read rightly"
            return record | {"status": FIXED, "why": why, "evidence": "thin"}
        why = f"its condition occurred {counted(trial.after, 'time')} in AFTER, with no wrong read"
        firm = chance(trial.struck, trial.before, trial.after) <= BY_CHANCE
        return record | {"status": FIXED, "why": why, "evidence": "firm" if firm else "thin"}

    def _needs(self) -> list[str]:
        always, perhaps = _NEEDS.get(self._group.mechanism, ([], []))
        return [*always, *(name for name in perhaps if self._before.requests[name][self._struck].all())]

    def _trial(self) -> tuple[Trial, list[str]]:
        before, after, needs = self._before, self._after, self._needs()
        found = trigger.established(before.capture, self._direct)
        words = " and ".join(had.WORDS[name] for name in needs) or "read the cache"
        condition = f"a request that {words}" + (f", given: {found.words}" if found else "")
        in_before, in_after = _met(before, needs), _met(after, needs)
        lengths = before.requests["prompt_tokens"][self._struck]
        low, high = int(lengths.min()), int(lengths.max())
        alike = after.requests["prompt_tokens"].between(low, high).to_numpy()
        if found:
            in_before &= _holds(before, found.where)
            in_after &= _holds(after, found.where_with(after.sizes) or "false")
        struck, earlier, later = int(self._struck.sum()), int((in_before | self._struck).sum()), int(in_after.sum())

        every_time = found and struck == earlier and self._group.mechanism not in _RACES
        needed: int | None = 1 if every_time else _needed(struck, earlier)
        replay = "replay the requests that it struck and those whose KV they read, with the same ids and prompts"
        if self._group.mechanism == _BY_CONTENT:
            needed, why = None, f"it depends on what the prompts were, which a capture does not show; {replay}"
        elif not later:
            why = "its condition never occurred in AFTER; send traffic that meets it"
        elif not found and not (in_after & alike).any():
            length = counted(high, "token") if low == high else f"{low:,} to {high:,} tokens"
            needed, why = (
                None,
                f"its condition never occurred in AFTER with a prompt of {length}, as it struck; send such",
            )
        else:
            why = (
                f"it struck on {struck:,} of {counted(earlier, 'occasion')} in BEFORE, so "
                f"{later:,} without it may be luck; AFTER needs {needed:,}"
            )
        return Trial(condition, struck, earlier, later, needed, why), needs

    def _is_replayed(self, needs: list[str]) -> bool:
        """Each reader and writer is there again, in the same order. So is all else, unless content alone decides."""
        before, after, mechanism = self._before, self._after, self._group.mechanism
        if mechanism in _RACES:
            return False
        sent, again = _identities(before), _identities(after)
        if mechanism != _BY_CONTENT and (len(sent) > REPRODUCER_REQUESTS or Counter(sent) - Counter(again)):
            return False
        # A trigger that names a size is not met by the same requests where that size is another.
        if (found := trigger.established(before.capture, self._direct)) and found.where != found.where_with(
            after.sizes
        ):
            return False
        rows: dict[tuple[str, int], list[int]] = {}
        for row, identity in enumerate(again):
            rows.setdefault(identity, []).append(row)
        met = _met(after, needs)

        def is_there(finding: Record) -> bool:
            reader = before.row(finding["reader_number"])
            writer = before.row(finding["writer_number"] or finding["reader_number"])
            return any(
                met[one] and _order(after, other, one) == _order(before, writer, reader)
                for one in rows.get(sent[reader], ())
                for other in rows.get(sent[writer], ())
            )

        return all(map(is_there, self._direct))


def new(group: Group) -> Record:
    responses = counted(mechanisms.responses(group.findings), "response")
    return _record(group, [], group.findings) | {"status": NEW, "why": f"only AFTER shows it, in {responses}"}


def _record(group: Group, before: list[Record], after: list[Record]) -> Record:
    return {
        "title": wording.title(group.lead),
        "kind": group.lead["kind"],
        "cause": group.lead["cause"],
        "before": [each["id"] for each in before],
        "after": [each["id"] for each in after],
        **dict.fromkeys(("status", "why", "condition", "occasions", "evidence")),
    }


def _occasions(trial: Trial) -> Record:
    return {name: getattr(trial, name) for name in ("struck", "before", "after", "needed")}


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


def _identities(side: Side) -> list[tuple[str, int]]:
    return list(zip(side.requests["request"], side.requests["prompt_tokens"].tolist(), strict=True))


def _order(side: Side, writer: int, reader: int) -> tuple[bool, bool]:
    """Whether the writer came first, and whether it had gone when the reader came. The rows are in order of arrival."""
    (_, _, ended), (_, arrived, _) = side.span(writer), side.span(reader)
    return writer < reader, bool(ended and arrived and ended <= arrived)


def chance(struck: int, before: int, after: int) -> float:
    """That a fault which is still there struck on none of the later occasions: Fisher's exact test."""

    def ways(among: int) -> float:
        return math.lgamma(among + 1) - math.lgamma(among - struck + 1)

    return round(math.exp(ways(before) - ways(before + after)), 9)


def _needed(struck: int, before: int) -> int:
    most = math.ceil(before / BY_CHANCE)
    return bisect.bisect_left(range(most), True, key=lambda after: chance(struck, before, after) <= BY_CHANCE)
