"""What the capture proves: which responses, and whose data."""

from collections import defaultdict
from collections.abc import Iterator

from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.results import Party
from kvforensics.analysis.tenants.notification import CONTAINED, EXPOSED, RULED_OUT, TenantStatus
from kvforensics.analysis.views import terminal, wording
from kvforensics.report import figures
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Code, Heading, Line, Paragraph, Strong, Table, link, with_code
from kvforensics.report.phrases import (
    MAX_SENTENCE,
    listed,
    sentence,
    short,
    tenant_name,
    truncation_note,
    with_short_names,
)
from kvforensics.report.sections import cause

TITLE = "Impact"
WHOSE_DATA = "Whose data"
_MAX_FINDINGS = 50
_MAX_TENANTS = 100
_TONES = {EXPOSED: "bad", CONTAINED: "plain", RULED_OUT: "good"}


def responses(data: ReportData) -> Iterator[Block]:
    yield Heading("Which responses")
    yield Paragraph(
        "These reads are proved by the capture. A read means that the KV was visible to the reader's attention; it "
        "need not have surfaced in the answer."
    )
    if data.summary.guard:
        yield Paragraph(
            "A read is contained if the capture shows that the guard kept all that was computed from it from every "
            "client. Any other counts as delivered."
        )
    if len(data.findings) > _MAX_FINDINGS:
        yield _totals_table(data)
    yield _findings_table(data)
    yield from truncation_note(len(data.findings), _MAX_FINDINGS, "findings")


def _totals_table(data: ReportData) -> Table:
    groups = defaultdict(list)
    for finding in data.findings:
        groups[finding.kind, finding.cause].append(finding)
    rows = []
    for kind_and_cause, findings in sorted(groups.items(), key=lambda item: -len(item[1])):
        writers = {finding.writer_number for finding in findings if finding.writer_number != finding.reader_number}
        tokens = sum(finding.token_count for finding in findings)
        counts = len(findings), mechanisms.count_responses(findings), len(writers - {None}), tokens
        rows.append([*kind_and_cause, *(f"{count:,}" for count in counts)])
    return Table(["Kind", "Cause", "Findings", "Responses", "Requests read", "Tokens"], rows, "wwnnnn")


def _party(party: Party | None) -> str:
    return wording.name_and_tenant(with_short_names(party)) if party else "no known request"


def _findings_table(data: ReportData) -> Table:
    with_witness = {finding.id for finding in data.all_examples}
    rows: list[list[Line]] = []
    for finding in data.findings[:_MAX_FINDINGS]:
        label = link(cause.heading(finding), finding.id) if finding.id in with_witness else finding.id
        writer = "itself" if finding.writer_number == finding.reader_number else _party(finding.writer)
        rows.append([label, _party(finding.reader), writer, f"{finding.token_count:,}", finding.kind, finding.cause])
    heads = ["Finding", "Reader", "Read the KV of", "Tokens", "Kind", "Cause"]
    if not data.summary.guard:
        return Table(heads, rows, "wttnww")
    for row, finding in zip(rows, data.findings, strict=False):
        row.append("contained" if finding.contained else Strong("delivered", "bad"))
    return Table([*heads, "Output"], rows, "wttnwww")


def whose_data(data: ReportData) -> Iterator[Block]:
    yield Heading(WHOSE_DATA)
    yield from tenants(data)
    yield from figures.tenants(data)


def tenants(data: ReportData) -> Iterator[Block]:
    shown = data.tenants[:_MAX_TENANTS]
    heads = ["Tenant", "Status", "Requests", "Of those, read", "Tokens read", "By", "Requests served wrong KV"]
    yield Table(heads, list(map(_tenant_row, shown)), "ttnnntn")
    yield from truncation_note(len(data.tenants), _MAX_TENANTS, "tenants, the exposed first", "kvforensics tenants")
    remarks = [sentence(short(reason, MAX_SENTENCE)) for reason in terminal.tenant_reasons(shown)]
    if any(finding.contained for finding in data.findings):
        remarks.append("A contained reader got an error, and does not count as served wrong KV.")
    if any(status.shared_tokens for status in data.tenants):
        remarks.append("Tokens in a prefix that several tenants had sent count for each of those tenants.")
    if any(status.common_tokens for status in data.tenants):
        remarks.append("Text that the reader's tenant had sent too, such as a system prompt, is not counted.")
    if unknown := sum(status.unknown_tokens for status in data.tenants):
        remarks.append(f"Slots read whose bytes match no write, and so no tenant: {unknown:,}.")
    yield Paragraph(" ".join([*remarks, "All of this holds for the recorded period only."]), "aside")
    if not data.prefixes_traced:
        caveat = "Only the tenant that computed the KV is named, and text that all share counts as its own. "
        yield Paragraph((caveat, Code("kvforensics tenants"), " traces shared text, which takes longer."), "aside")
    if all(status.tenant is None for status in data.tenants):
        yield Paragraph(with_code("No request has a tenant. Add `--tenants` with the gateway's log to name them."))


def _tenant_row(status: TenantStatus) -> list[Line]:
    is_harmed = status.requests_served_wrong and status.status != EXPOSED
    return [
        tenant_name(status.tenant),
        Strong(status.both_facts, "doubt" if is_harmed else _TONES.get(status.status, "doubt")),
        f"{status.requests:,}",
        f"{status.requests_exposed + status.requests_contained:,}",
        f"{status.private_tokens + status.shared_tokens:,}",
        listed(map(tenant_name, status.read_by), 2),
        f"{status.requests_served_wrong:,}",
    ]
