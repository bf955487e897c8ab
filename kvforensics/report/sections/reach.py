"""Since when and how far. A capture covers minutes, so all of this is an estimate from the gateway's log."""

from collections.abc import Iterator

import pandas as pd

from kvforensics.analysis.scope.estimate import Scope
from kvforensics.analysis.scope.reach import OUT_OF_REACH, RECENT
from kvforensics.analysis.views.wording import counted
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Callout, Code, Heading, Line, Paragraph, Table, with_code
from kvforensics.report.estimate import Estimate
from kvforensics.report.phrases import left_out, sentence, short, tenant_name

TITLE = "Beyond the capture"
MAX_ROWS = 20
_NOT_KNOWN = "Not known: the capture shows only its own period."


def in_brief(inquiry: ReportData) -> str:
    estimate = inquiry.estimate
    if estimate is None or estimate.scope is None:
        return _NOT_KNOWN
    likely, possible = _counts(estimate, estimate.scope)
    since = f", the first on {inquiry.when(span[0])[:10]}" if (span := estimate.span()) else ""
    if not likely:
        return (
            f"{_NOT_KNOWN} The gateway's log has no other likely response, and {possible:,} that cannot be ruled out."
        )
    return f"Estimated, not proved: {counted(likely, 'more likely response')} in the gateway's log{since}."


def _counts(estimate: Estimate, scope: Scope) -> tuple[int, int]:
    likely = len(estimate.likely())
    return likely, len(scope.estimated_responses) - likely


def blocks(inquiry: ReportData) -> Iterator[Block]:
    estimate = inquiry.estimate
    if estimate is None:
        advice = "With `--tenants` and the gateway's request log, this section estimates since when and how far."
        yield Paragraph(
            with_code(f"The fault may have been at work before the recording began, and after it. {advice}")
        )
    elif estimate.scope is None:
        yield Paragraph(f"The gateway's log gives no estimate: {short(estimate.refusal, 600)}.")
        yield Paragraph(with_code("`kvforensics scope` has options for a log's columns, dates and time zone."), "aside")
    else:
        rows = counted(estimate.scope._basis["rows"], "row")
        yield Callout("Estimate", f"This section rests on {rows} of the gateway's log. None of it is proved.", "doubt")
        yield from _responses(inquiry, estimate, estimate.scope)
        yield from _tenants(estimate.scope)
        assumed = " ".join(sentence(short(note, 400)) for note in estimate.scope._basis["notes"][:MAX_ROWS])
        yield Paragraph((f"{assumed} ", Code("kvforensics scope"), " takes restarts and your own condition."), "aside")


def _responses(inquiry: ReportData, estimate: Estimate, scope: Scope) -> Iterator[Block]:
    yield Heading("Other responses")
    (likely, possible), where = _counts(estimate, scope), scope._basis["where"]
    if where == "false":
        yield Paragraph(
            f"With no trigger to go by, the log's {counted(possible, 'other request')} cannot be ruled out."
        )
        return
    span = estimate.span()
    ends = list(dict.fromkeys(inquiry.when(time)[:-4] for time in span or ()))
    period = f", {'from' if len(ends) > 1 else 'on'} {' to '.join(ends)} UTC" if ends else ""
    yield Paragraph(
        (
            f"Beside those proved, the log has {counted(likely, 'likely response')}{period}: requests with ",
            Code(short(where, 600)),
            f". {possible:,} more cannot be ruled out." if possible else ".",
        )
    )
    if likely:
        columns = ["time", "gateway_id", "request", "tenant", "prompt_tokens"]
        rows: list[list[Line]] = [
            [_cell(time), _cell(outer or inner), tenant_name(tenant), _cell(length)]
            for time, outer, inner, tenant, length in _rows(estimate.likely()[columns])
        ]
        yield Table(["Time (UTC)", "Request", "Tenant", "Prompt tokens"], rows, "mttn")
        yield from left_out(range(likely), MAX_ROWS, "likely responses", "kvforensics scope --csv responses")


def _tenants(scope: Scope) -> Iterator[Block]:
    every = scope.estimated_tenants
    reached = every[every["estimate"] != OUT_OF_REACH]
    named = int(reached["tenant"].count())
    yield Heading("Tenants within reach")
    yield Paragraph(
        f"The KV of {named:,} of the log's {counted(int(every['tenant'].count()), 'tenant')} could still have been in "
        "a pool while an affected, likely or possible response ran."
        + " Recent means that less than the pools hold was served in between; it ranks tenants, and clears none."
        * bool((reached["estimate"] == RECENT).any())
    )
    if len(reached):
        rows = [
            [tenant_name(tenant), *map(_cell, rest)]
            for tenant, *rest in _rows(reached[["tenant", "estimate", "requests", "first", "last"]])
        ]
        yield Table(["Tenant", "Estimate", "Requests", "First (UTC)", "Last (UTC)"], rows, "twnww")
        yield from left_out(range(len(reached)), MAX_ROWS, "tenants", "kvforensics scope --csv tenants")


def _rows(table: pd.DataFrame) -> list[list[object]]:
    shown = table.head(MAX_ROWS).astype(object)
    return [list(row) for row in shown.where(shown.notna(), None).to_numpy()]


def _cell(value: object) -> str:
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else short(value)
