"""A capture's requests as a gateway would log them: once each, however many servers and samples they had."""

import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Finding, Request
from kvforensics.check.results import TAINTED

AFFECTED = "affected"
UNAFFECTED = "unaffected"
LEFT_OUT = "left out"  # unverified, without reads or only served tainted KV: it says nothing about the trigger


def client_requests(analysis: Analysis, findings: list[Finding]) -> pd.DataFrame:
    """One row for each of `index.prompts`. Only the readers in `findings` count as affected."""
    readers = {finding.reader_number for finding in findings if finding.kind != TAINTED}
    rows = [_row(group, readers) for group in analysis.index.prompts]
    return pd.DataFrame(rows, columns=["request", "tenant", "prompt_tokens", "output_tokens", "outcome"], dtype=object)


def _row(group: list[Request], readers: set[int]) -> tuple[str, str | None, int, int, str]:
    first = group[0]
    tenant = next((request.tenant for request in group if request.tenant is not None), None)
    output_tokens = max(0, max(request.length for request in group) - first.prompt_length)
    if any(request.number in readers for request in group):
        outcome = AFFECTED
    elif first.verdict == "clean" and all(request.verdict in ("clean", "no reads") for request in group):
        outcome = UNAFFECTED
    else:
        outcome = LEFT_OUT
    return first.request, tenant, first.prompt_length, output_tokens, outcome
