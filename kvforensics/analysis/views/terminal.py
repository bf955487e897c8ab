"""Results as text for the terminal."""

from collections import defaultdict
from collections.abc import Iterator

from kvforensics.analysis.results import Finding, Summary
from kvforensics.analysis.tenants.notification import TenantStatus
from kvforensics.analysis.views import guard, wording
from kvforensics.text import aligned, counted, first_few, printable

_MAX_REASONS = 8
_WIDTH = 96
# The counts in the tenant table: each heading, and its field of TenantStatus.
_TENANT_COUNTS = {
    "requests": "requests",
    "exposed": "requests_exposed",
    "contained": "requests_contained",
    "private": "private_tokens",
    "shared": "shared_tokens",
    "common": "common_tokens",
    "read others": "requests_reading_others",
    "tainted": "requests_served_tainted",
}


def summary_text(summary: Summary) -> str:
    """What `analyze` prints."""
    lines = [verdict_line(summary), "", *finding_lines(summary.findings)]
    if guarded := guard.lines(summary):
        lines += [guard.HEADING, *(f"    {line}" for line in guarded), ""]
    if unobserved := wording.unobserved(summary):
        lines += ["Not observed", *(f"    {line}" for line in unobserved), ""]
    if hazards := wording.hazard_lines(summary):
        lines += [wording.HAZARDS_HEADING, *(f"    {line}" for line in hazards), ""]
    return "\n".join([*lines, wording.closing_line(summary)])


def verdict_line(summary: Summary) -> str:
    return f"{summary.verdict.upper()}  {wording.headline(summary)}"


def finding_lines(findings: list[Finding]) -> list[str]:
    lines = [line for finding in findings[: wording.MAX_FINDINGS] for line in _finding(finding)]
    if more := len(findings[wording.MAX_FINDINGS :]):
        lines += [f"And {counted(more, 'more finding')}; --json lists them all.", ""]
    return lines


def _finding(finding: Finding) -> Iterator[str]:
    text = wording.finding_text(finding)
    heading = f"{text.id:<3} {text.title}  "
    yield heading + f"pool {text.pools}".rjust(_WIDTH - len(heading))
    yield f"    {text.what_happened}"
    yield ""
    yield from (f"    {line}" for line in aligned((row.when, row.what) for row in text.witness))
    if text.events_left_out:
        yield f"    and {counted(text.events_left_out, 'more event')}"
    yield ""
    yield from (f"    {remark}" for remark in text.remarks)
    if finding.segment_gone:
        yield "    Its segment is not here: this is the summary that the recorder kept."
    yield f"    {text.advice}"
    yield ""


def tenant_table(tenants: list[TenantStatus]) -> str:
    """What `tenants` prints."""
    counts = dict(_TENANT_COUNTS)
    if not any(tenant.requests_contained for tenant in tenants):
        del counts["contained"]
    rows = [["tenant", "status", *counts]]
    for tenant in tenants:
        name = "(not known)" if tenant.tenant is None else tenant.tenant
        rows.append([name, tenant.both_facts, *(f"{getattr(tenant, field):,}" for field in counts.values())])
    lines = aligned(rows, "<<" + ">" * len(counts))
    lines += ["", "Private, shared and common count the tokens that were read; the other columns count requests."]
    lines += tenant_reasons(tenants)
    if all(tenant.tenant is None for tenant in tenants):
        lines.append("No request has a tenant. Next: add --tenants with the gateway's log.")
    return "\n".join(lines)


def tenant_reasons(tenants: list[TenantStatus]) -> Iterator[str]:
    """A line for each reason for a status. It names its tenants only where the status has several reasons."""
    by_status: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for tenant in tenants:
        by_status[tenant.status][tenant.why].append(printable(tenant.tenant))
    for status, by_reason in by_status.items():
        for why, names in list(by_reason.items())[:_MAX_REASONS]:
            yield f"{status} ({first_few(names, 3)}): {why}" if len(by_reason) > 1 else f"{status}: {why}"
        if len(by_reason) > _MAX_REASONS:
            yield f"{status}: {len(by_reason) - _MAX_REASONS:,} more reasons, which `tenants --json` gives"
    if any(tenant.both_facts != tenant.status for tenant in tenants):
        yield "served wrong KV: it got answers that may be wrong, or hold another's data; the status is of its own data"
