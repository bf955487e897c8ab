"""Since when and how far. A capture covers minutes, so all of this is an estimate from the gateway's log."""

from collections.abc import Iterator

import pandas as pd

from kvforensics.analysis.scope.estimate import ScopeEstimate
from kvforensics.analysis.scope.reach import RECENT
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Callout, Code, Heading, Paragraph, Table, with_code
from kvforensics.report.phrases import MAX_SENTENCE, sentence, short, tenant_name, truncation_note
from kvforensics.text import counted

TITLE = "Beyond the capture"
_MAX_ROWS = 20
_NOT_KNOWN = "Not known: the capture shows only its own period."


def in_brief(data: ReportData) -> str:
    estimate = data.estimate
    if estimate is None:
        return _NOT_KNOWN
    if estimate.likely.empty:
        possible = f"{estimate.possible_count:,} that cannot be ruled out"
        return f"{_NOT_KNOWN} The gateway's log has no other likely response, and {possible}."
    since = f", the first on {data.format_time(estimate.likely_span.start)[:10]}" if estimate.likely_span else ""
    return (
        f"Estimated, not proved: {counted(len(estimate.likely), 'more likely response')} in the gateway's log{since}."
    )


def blocks(data: ReportData) -> Iterator[Block]:
    if data.estimate:
        scope = data.estimate
        rows = counted(scope.rows, "row")
        yield Callout("Estimate", f"This section rests on {rows} of the gateway's log. None of it is proved.", "doubt")
        yield from _responses(data, data.estimate)
        yield from _tenants(scope)
        assumed = " ".join(sentence(short(note, 400)) for note in scope.notes[:_MAX_ROWS])
        yield Paragraph((f"{assumed} ", Code("kvforensics scope"), " takes restarts and your own condition."), "aside")
    elif data.estimate_error:
        yield Paragraph(f"The gateway's log gives no estimate: {short(data.estimate_error, MAX_SENTENCE)}.")
    else:
        text = (
            "The fault may have been at work before the recording began, and after it. "
            "With `--tenants` and the gateway's request log, this section estimates since when and how far."
        )
        yield Paragraph(with_code(text))


def _responses(data: ReportData, estimate: ScopeEstimate) -> Iterator[Block]:
    yield Heading("Other responses")
    likely = len(estimate.likely)
    possible = estimate.possible_count
    if estimate.where == "false":
        yield Paragraph(
            f"With no trigger to go by, the log's {counted(possible, 'other request')} cannot be ruled out."
        )
        return
    period = ""
    if estimate.likely_span:
        first, last = map(data.format_second, estimate.likely_span)
        period = f", on {first} UTC" if first == last else f", from {first} to {last} UTC"
    opening = f"Beside those proved, the log has {counted(likely, 'likely response')}{period}: requests with "
    closing = f". {possible:,} more cannot be ruled out." if possible else "."
    yield Paragraph((opening, Code(short(estimate.where, MAX_SENTENCE)), closing))
    if likely:
        columns = ["time", "gateway_id", "request", "tenant", "prompt_tokens"]
        rows = [
            [_cell(time), _cell(gateway_id or engine_id), tenant_name(tenant), _cell(length)]
            for time, gateway_id, engine_id, tenant, length in _rows(estimate.likely[columns])
        ]
        yield Table(["Time (UTC)", "Request", "Tenant", "Prompt tokens"], rows, "mttn")
        yield from truncation_note(likely, _MAX_ROWS, "likely responses", "kvforensics scope --csv responses")


def _tenants(estimate: ScopeEstimate) -> Iterator[Block]:
    tenants = estimate.estimated_tenants
    reached = estimate.tenants_in_reach
    text = (
        f"The KV of {reached['tenant'].count():,} of the log's {counted(int(tenants['tenant'].count()), 'tenant')} "
        "could still have been in a pool while an affected, likely or possible response ran."
    )
    if (reached["estimate"] == RECENT).any():
        text += " Recent means that less than the pools hold was served in between; it ranks tenants, and clears none."
    yield Heading("Tenants within reach")
    yield Paragraph(text)
    if len(reached):
        rows = [
            [tenant_name(tenant), *map(_cell, rest)]
            for tenant, *rest in _rows(reached[["tenant", "estimate", "requests", "first", "last"]])
        ]
        yield Table(["Tenant", "Estimate", "Requests", "First (UTC)", "Last (UTC)"], rows, "twnww")
        yield from truncation_note(len(reached), _MAX_ROWS, "tenants", "kvforensics scope --csv tenants")


def _rows(table: pd.DataFrame) -> list[list[object]]:
    """The first rows, with None for what is missing."""
    shown = table.head(_MAX_ROWS).astype(object)
    return [list(row) for row in shown.where(shown.notna(), None).to_numpy()]


def _cell(value: object) -> str:
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else short(value)
