"""What the capture proves: which responses, and whose data."""

from collections import defaultdict
from collections.abc import Iterator

from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.tenants import notification
from kvforensics.analysis.views import terminal
from kvforensics.events.model import Record
from kvforensics.report import figures
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Code, Heading, Line, Paragraph, Strong, Table, link, with_code
from kvforensics.report.phrases import left_out, listed, sentence, short, tenant_name
from kvforensics.report.sections import cause

TITLE, WHOSE = "Impact", "Whose data"
MAX_FINDINGS, MAX_TENANTS = 50, 100
_TONES = {notification.EXPOSED: "bad", notification.RULED_OUT: "good"}


def blocks(inquiry: ReportData) -> Iterator[Block]:
    yield Heading("Which responses")
    yield Paragraph(
        "These reads are proved by the capture. A read means that the KV was visible to the reader's attention; it "
        "need not have surfaced in the answer."
    )
    if len(inquiry.findings) > MAX_FINDINGS:
        yield _totals(inquiry)
    yield _findings(inquiry)
    yield from left_out(inquiry.findings, MAX_FINDINGS, "findings", "kvforensics analyze --json")
    if not inquiry.redacted:
        yield Heading(WHOSE)
        yield from tenants(inquiry)
        yield from figures.tenants(inquiry)


def _totals(inquiry: ReportData) -> Table:
    groups = defaultdict(list)
    for each in inquiry.findings:
        groups[each["kind"], each["cause"]].append(each)
    rows = []
    for (kind, why), its in sorted(groups.items(), key=lambda pair: -len(pair[1])):
        writers = {each["writer_number"] for each in its if each["writer_number"] != each["reader_number"]} - {None}
        counts = len(its), mechanisms.responses(its), len(writers), sum(each["token_count"] for each in its)
        rows.append([kind, why, *(f"{count:,}" for count in counts)])
    return Table(["Kind", "Cause", "Findings", "Responses", "Requests read", "Tokens"], rows, "wwnnnn")


def _who(who: Record) -> str:
    return short(who["request"]) + (f" ({short(who['tenant'])})" if who["tenant"] is not None else "")


def _findings(inquiry: ReportData) -> Table:
    detailed = {each["id"] for its in inquiry.examples.values() for each in its}
    rows: list[list[Line]] = []
    for each in inquiry.findings[:MAX_FINDINGS]:
        own = each["writer_number"] == each["reader_number"]
        rows.append(
            [
                link(cause.heading(each), each["id"]) if each["id"] in detailed else each["id"],
                _who(each["reader"]),
                "itself" if own else _who(each["writer"]) if each["writer"] else "no known request",
                f"{each['token_count']:,}",
                each["kind"],
                each["cause"],
            ]
        )
    return Table(["Finding", "Reader", "Read the KV of", "Tokens", "Kind", "Cause"], rows, "wttnww")


def tenants(inquiry: ReportData) -> Iterator[Block]:
    every, traced = inquiry.whose
    rows = every[:MAX_TENANTS]
    heads = ["Tenant", "Status", "Requests", "Of those, read", "Tokens read", "By", "Requests served wrong KV"]
    wrong = defaultdict(set)
    for each in inquiry.findings:
        wrong[each["reader"]["tenant"]].add(each["reader"]["request"])
    yield Table(heads, [_tenant(row, len(wrong[row["tenant"]])) for row in rows], "twnnntn")
    yield from left_out(every, MAX_TENANTS, "tenants, the exposed first", "kvforensics tenants")
    remarks = [sentence(short(each, 600)) for each in terminal.tenant_reasons(rows)]
    if shared := sum(row["shared_tokens"] for row in every):
        remarks.append(f"Of the tokens read, {shared:,} are in prefixes that several tenants had sent.")
    if any(row["common_tokens"] for row in every):
        remarks.append("Text that the reader's tenant had sent too, such as a system prompt, is not counted.")
    if unknown := sum(row["unknown_tokens"] for row in every):
        remarks.append(f"Slots read whose bytes match no write, and so no tenant: {unknown:,}.")
    yield Paragraph(" ".join([*remarks, "All of this holds for the recorded period only."]), "aside")
    if not traced:
        caveat = "Only the tenant that computed the KV is named, and text that all share counts as its own. "
        yield Paragraph((caveat, Code("kvforensics tenants"), " traces shared text, which takes longer."), "aside")
    if all(row["tenant"] is None for row in every):
        yield Paragraph(with_code("No request has a tenant. Add `--tenants` with the gateway's log to name them."))


def _tenant(row: Record, served_wrong: int) -> list[Line]:
    return [
        tenant_name(row["tenant"]),
        Strong(row["status"], _TONES.get(row["status"], "doubt")),
        f"{row['requests']:,}",
        f"{row['requests_exposed']:,}",
        f"{row['private_tokens'] + row['shared_tokens']:,}",
        listed(map(tenant_name, row["read_by"]), 2),
        f"{served_wrong:,}",
    ]
