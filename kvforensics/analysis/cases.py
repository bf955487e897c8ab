"""A capture's requests as a gateway would log them: once each, however many sides and samples they had."""

from collections import defaultdict
from typing import TYPE_CHECKING

import pandas as pd

from kvforensics.check.results import TAINTED
from kvforensics.events.model import Record

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture

AFFECTED, UNAFFECTED, LEFT_OUT = "affected", "unaffected", "left out"
_BETWEEN_SIDES = 5.0  # seconds


def cases(capture: "Capture", findings: list[Record] | None = None) -> pd.DataFrame:
    """A request that was only served tainted KV, was not verified or never read says nothing of the trigger.

    Nor does one whose findings are not among those given.
    """
    findings = capture._summary["findings"] if findings is None else findings
    readers = {each["reader_number"] for each in findings if each["kind"] != TAINTED}
    rows = [_case(group, readers) for group in groups(capture)]
    return pd.DataFrame(rows, columns=["request", "tenant", "prompt_tokens", "output_tokens", "outcome"], dtype=object)


def groups(capture: "Capture") -> list[list[Record]]:
    """Each case's sides and samples, in the order of their arrival."""
    lead = capture._ranks.lead
    receivers = {
        lead(each.sender + part.offset): lead(number + part.offset)
        for part in capture._parts
        for number, each in part.results.requests.items()
        if each.sender
    }
    grouped: dict[int, list[Record]] = {}
    latest: dict[tuple[str, str | None, int], tuple[int, float]] = {}
    senders = defaultdict(list)
    for each in sorted(capture._requests, key=lambda each: each["arrived"] or 0):
        if receivers.get(each["number"], each["number"]) != each["number"]:
            senders[receivers[each["number"]]].append(each)
            continue
        # Samples of one prompt share an id and run together. An id that is used again later is another request.
        key = each["request"], each["tenant"], each["prompt_length"]
        first, until = latest.get(key, (0, 0.0))
        # One side of a transfer may have turned it down before the other has heard of it.
        refused = any(one["status"] == "rejected" and one["pools"] != each["pools"] for one in grouped.get(first, ()))
        if not each["arrived"] or each["arrived"] > until + _BETWEEN_SIDES * refused:
            first, until = each["number"], 0.0
        latest[key] = first, max(until, each["ended"] or each["arrived"] or 0)
        grouped.setdefault(first, []).append(each)
    for group in grouped.values():
        # Senders of senders are reached too, as the list grows.
        for each in group:
            group += senders.pop(each["number"], [])
    return list(grouped.values())


def _case(group: list[Record], readers: set[int]) -> Record:
    first, verdicts = group[0], {each["verdict"] for each in group}
    clean = first["verdict"] == "clean" and verdicts <= {"clean", "no reads"}
    return {
        "request": first["request"],
        "tenant": next((each["tenant"] for each in group if each["tenant"] is not None), None),
        "prompt_tokens": first["prompt_length"],
        "output_tokens": max(0, max(each["length"] for each in group) - first["prompt_length"]),
        "outcome": AFFECTED if any(each["number"] in readers for each in group) else UNAFFECTED if clean else LEFT_OUT,
    }
