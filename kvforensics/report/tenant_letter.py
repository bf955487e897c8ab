"""One tenant's facts, fit to send to it. It has no other tenant's name, nor their request ids, which may hold one."""

import io
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from kvforensics.analysis.capture import Capture, analysis_of
from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.tenants.exposure import distinct_reads, exposures
from kvforensics.analysis.tenants.notification import TenantStatus, tenant_statuses
from kvforensics.analysis.views import guard
from kvforensics.check.results import FOREIGN, TAINTED
from kvforensics.errors import BadInput
from kvforensics.report import to_markdown
from kvforensics.report.document import Table
from kvforensics.report.output import markdown_text, write_csv, write_private
from kvforensics.store.spans import Span, in_words
from kvforensics.text import counted, format_time

_READS = {FOREIGN: "it read another request's data", TAINTED: "it was served data computed from wrong data"}


class _Fact(NamedTuple):
    """One row. The fields' names are the CSV's headings."""

    what: str
    your_request: str
    other_party: str
    tokens: str
    first_utc: str
    last_utc: str


def export_tenant(capture: Capture, tenant: str, path: str | Path) -> None:
    """Write one tenant's facts to a `.csv` or `.md` file."""
    path = Path(path)
    if path.suffix.lower() not in _RENDERERS:
        raise BadInput(f"cannot tell the format of {path}; end its name in .csv or .md")
    analysis = analysis_of(capture)
    if analysis.attribution:
        tenant = analysis.attribution.capture_name(tenant)
    statuses = {status.tenant: status for status in tenant_statuses(analysis) if status.tenant is not None}
    if tenant not in statuses:
        raise BadInput(f"there is no tenant {tenant!r}; `kvforensics tenants` lists them, and --tenants LOG adds more")
    write_private(render(analysis, {path: statuses[tenant]}), capture)


def render(analysis: Analysis, statuses: dict[Path, TenantStatus]) -> dict[Path, bytes]:
    """Each letter, in the format that its file's name says."""
    facts: dict[str | None, list[_Fact]] = defaultdict(list)
    for tenant, fact in chain(_read_by_others(analysis), _own_wrong_reads(analysis), _own_stops(analysis)):
        facts[tenant].append(fact)
    letters = {}
    for path, status in statuses.items():
        # The times for which the tenant is ruled out, or else all that was recorded.
        spans = status.observed or analysis.coverage.recorded
        own = facts[status.tenant]
        if analysis.attribution and path.suffix.lower() == ".md":
            own = [_with_gateway_id(fact, str(status.tenant), analysis.attribution) for fact in own]
        letters[path] = _RENDERERS[path.suffix.lower()](status, spans, own).encode()
    return letters


def _with_gateway_id(fact: _Fact, tenant: str, attribution: Attribution) -> _Fact:
    """That is the id that the tenant saw."""
    seen = attribution.gateway_id_of(fact.your_request, tenant)
    return fact if seen in (None, fact.your_request) else fact._replace(your_request=f"{seen} ({fact.your_request})")


def _other_party(other: str | None, tenant: str | None) -> str:
    if other is None:
        return "not known"
    return "another request of yours" if other == tenant else "another tenant"


def _utc(time: float | None) -> str:
    return format_time(time) if time else ""


def _read_by_others(analysis: Analysis) -> Iterator[tuple[str | None, _Fact]]:
    for exposure in distinct_reads(analysis, exposures(analysis)):
        party = _other_party(exposure.reader_tenant, exposure.tenant)
        times = _utc(exposure.first_read), _utc(exposure.last_read)
        what = "some of its prompt or answer was read"
        if exposure.contained:
            what += "; the reader was stopped, and nothing computed from it was delivered"
        for request, tokens in exposure.tokens_by_request().items():
            yield exposure.tenant, _Fact(what, request, party, str(tokens), *times)


def _own_wrong_reads(analysis: Analysis) -> Iterator[tuple[str | None, _Fact]]:
    # Each sample of a response has its own finding for the same read.
    distinct = {
        (finding.response, finding.kind, finding.writer_number, repr(finding.positions)): finding
        for finding in sorted(analysis.summary.findings, key=lambda finding: not finding.contained)
    }
    for finding in distinct.values():
        tenant = finding.reader.tenant
        what = _READS.get(finding.kind, "it read data that was wrong")
        if finding.contained:
            what += "; you got an error, and no answer computed from that data"
        party = "none"
        if finding.kind in _READS:
            party = _other_party(finding.writer.tenant if finding.writer else None, tenant)
        times = _utc(finding.first_read.time), _utc(finding.last_read.time)
        yield tenant, _Fact(what, finding.reader.request, party, str(finding.token_count), *times)


def _own_stops(analysis: Analysis) -> Iterator[tuple[str | None, _Fact]]:
    for stop in guard.stopped_without_finding(analysis.summary):
        what = f"it was {guard.what_it_did(stop)}, as {guard.reason(stop)}"
        yield stop.tenant, _Fact(what, stop.request, "none", "", _utc(stop.time), _utc(stop.time))


def _served_wrong(status: TenantStatus) -> str:
    answers = counted(status.requests_served_wrong, "answer")
    return f"{answers} that you got came from wrong data, and may be wrong or hold another's text"


def _csv(status: TenantStatus, spans: list[Span], facts: list[_Fact]) -> str:
    period = (_utc(spans[0].start), _utc(spans[-1].stop)) if spans else ("", "")
    answers = f"; {_served_wrong(status)}" if status.requests_served_wrong else ""
    status_row = _Fact(f"status: {status.status}; {status.why}{answers}", "", "", "", *period)
    text = io.StringIO()
    write_csv(text, [_Fact._fields, status_row, *facts])
    return "\ufeff" + text.getvalue()  # without the byte order mark, Excel does not read it as UTF-8


def _markdown(status: TenantStatus, spans: list[Span], facts: list[_Fact]) -> str:
    times = [fact.first_utc for fact in facts if fact.first_utc]
    if all(any(_utc(span.start) <= time <= _utc(span.stop) for span in spans) for time in times):
        other_times = "It says nothing of other times."
    else:
        other_times = "Of other times it has only the events below."
    covered = f"the time {in_words(spans)}" if spans else "a time that the recording does not give"
    findings = [f"**{status.status.capitalize()}**: {status.why}."]
    if status.requests_served_wrong:
        findings = [f"**Your answers were affected**: {_served_wrong(status)}.", "", f"Your own data: {findings[0]}"]
    lines = [
        f"# KV-cache exposure: {markdown_text(status.tenant)}",
        "",
        *findings,
        "",
        f"The recording has {counted(status.requests, 'request')} of yours. This letter covers {covered}.",
        f"{other_times} Servers that were not recorded are not covered either.",
        "KV is the server's working memory of a request's prompt and answer.",
        "Data that was read was visible to the model; it need not have appeared in an answer.",
    ]
    if status.requests_contained:
        lines.append("Where the reader was stopped, its client got an error, and no answer that could hold your data.")
    if facts:
        heads = ("What happened", "Your request", "Other party", "Tokens", "First (UTC)", "Last (UTC)")
        lines += ["", to_markdown.table(Table(heads, facts, "t" * len(heads)))]
    return "\n".join(lines) + "\n"


_RENDERERS = {".csv": _csv, ".md": _markdown}
