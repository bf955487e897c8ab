"""The simplest condition that separates a capture's affected requests from the rest."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kvforensics.analysis.scope.client_requests import AFFECTED, LEFT_OUT, cases
from kvforensics.analysis.scope.conditions import Condition, Sizes, conditions, named_sizes
from kvforensics.analysis.views import display
from kvforensics.analysis.views.wording import counted, printable
from kvforensics.events.model import Record
from kvforensics.events.runs import Array

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture

_BY_CHANCE = math.log(0.01)
_FEW = 5


class Trigger(dict[str, Any]):
    """A dict that shows itself in words."""

    def __repr__(self) -> str:
        return "\n".join(sentences(self))

    def _repr_html_(self) -> str:
        return display.cell(display.paragraphs(sentences(self)))


def trigger(capture: "Capture") -> Trigger:
    """`condition` is in words and `where` is for `scope`; both are None if nothing separates the requests."""
    return Trigger(_search(capture, None)[0])


def established(capture: "Capture", findings: list[Record]) -> Condition | None:
    """The trigger of these findings alone, if it holds for them all."""
    found, condition = _search(capture, findings)
    return None if found["missed"] else condition


def _pools(capture: "Capture") -> list[Record]:
    return [
        pool.info | {"name": part.pool_names[number]}
        for part in capture._parts
        for number, pool in part.results.pools.items()
    ]


def sizes(capture: "Capture") -> Sizes:
    return named_sizes(_pools(capture))


def _search(capture: "Capture", findings: list[Record] | None) -> tuple[Record, Condition | None]:
    everything = cases(capture, findings)
    judged = everything[everything["outcome"] != LEFT_OUT]
    affected = (judged["outcome"] == AFFECTED).to_numpy()
    counts = {
        "affected": int(affected.sum()),
        "unaffected": int((~affected).sum()),
        "left_out": len(everything) - len(judged),
    }
    nothing: Record = {"condition": None, "where": None, "widest": "true", "evidence": "none"}
    nothing |= {"missed": [], "spared": []}
    if affected.all() or not affected.any():
        return nothing | counts, None
    pools = _pools(capture)
    log_factorials = np.concatenate([[0], np.log(np.arange(1, len(affected) + 1)).cumsum()])
    scored = [(_chance(each, affected, log_factorials), each) for each in conditions(judged, affected, pools)]
    chance, best = min(scored, key=lambda pair: pair[0])
    exact = bool((best.holds == affected).all())
    # Among a few requests something always fits. Then only a size of the engine's own is worth naming.
    if chance > _BY_CHANCE and not (best.explained and exact):
        return nothing | counts, None
    return {
        "condition": best.words,
        "where": best.where,
        # With an exception it is not the whole story, and rules no request out.
        "widest": best.widest() if exact else "true",
        "evidence": "thin" if chance > _BY_CHANCE or min(counts["affected"], counts["unaffected"]) < _FEW else "firm",
        "missed": _named(judged[affected & ~best.holds]),
        "spared": _named(judged[~affected & best.holds]),
    } | counts, best


def _chance(condition: Condition, affected: Array, log_factorials: Array) -> float:
    """The log of how often it or a rival would fit so well by luck: Fisher's exact test, with Bonferroni's bound."""

    def ways(among: int, chosen: int | Array) -> Array:
        return np.asarray(log_factorials[among] - log_factorials[chosen] - log_factorials[among - chosen])

    everyone, hit, selected = len(affected), int(affected.sum()), int(condition.holds.sum())
    both = np.arange(np.count_nonzero(condition.holds & affected), min(hit, selected) + 1)
    tail = np.logaddexp.reduce(ways(hit, both) + ways(everyone - hit, selected - both)) - ways(everyone, selected)
    return float(tail) + math.log(condition.rivals)


def _named(rows: pd.DataFrame) -> list[Record]:
    return [{"request": one, "tenant": its} for one, its in zip(rows["request"], rows["tenant"], strict=True)]


def sentences(found: Record) -> list[str]:
    """A trigger in words, safe for a terminal."""
    affected, unaffected = found["affected"], found["unaffected"]
    if not affected:
        return ["No request was affected, so there is no trigger to find."]
    if not unaffected:
        return [f"No trigger can be told: beside {counted(affected, 'affected request')}, none was verified as clean."]
    if found["condition"] is None:
        return [
            f"No condition on lengths or tenants separates the {counted(affected, 'affected request')} from "
            f"{unaffected:,} unaffected better than chance would. The cause may be timing, or the requests too few."
        ]
    lines = [
        f"Trigger: {printable(found['condition'])}.",
        f"It holds for {affected - len(found['missed']):,} of {counted(affected, 'affected request')}, "
        f"and for {len(found['spared']):,} of {unaffected:,} unaffected.",
    ]
    for key, label in (("missed", "Affected without it"), ("spared", "Unaffected despite it")):
        if names := [printable(each["request"]) for each in found[key]]:
            lines.append(f"{label}: {', '.join(names[:5])}{f' and {len(names) - 5:,} more' * (len(names) > 5)}.")
    if found["left_out"]:
        lines.append(f"Left out as unverified, only tainted or without reads: {counted(found['left_out'], 'request')}.")
    if found["evidence"] == "thin":
        lines.append(
            "The evidence is thin: with so few requests, other conditions fit too. Capture more to confirm it."
        )
    return lines
