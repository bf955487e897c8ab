"""A capture's requests as a gateway would log them: once each, however many sides and samples they had."""

from typing import TYPE_CHECKING

import pandas as pd

from kvforensics.check.results import TAINTED
from kvforensics.events.model import Record

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture

AFFECTED, UNAFFECTED, LEFT_OUT = "affected", "unaffected", "left out"


def cases(capture: "Capture", findings: list[Record] | None = None) -> pd.DataFrame:
    """A request that was only served tainted KV, was not verified or never read says nothing of the trigger.

    Nor does one whose findings are not among those given.
    """
    findings = capture._summary["findings"] if findings is None else findings
    readers = {each["reader_number"] for each in findings if each["kind"] != TAINTED}
    rows = [_case(group, readers) for group in capture._responses.prompts]
    return pd.DataFrame(rows, columns=["request", "tenant", "prompt_tokens", "output_tokens", "outcome"], dtype=object)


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
