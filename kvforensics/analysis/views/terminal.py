"""A summary as text for the terminal."""

from kvforensics.analysis.views import wording
from kvforensics.events.model import Record

MAX_FINDINGS = 20
MAX_WITNESS_LINES = 12
_MAX_REASONS = 8
_WIDTH = 96


def verdict_line(summary: Record) -> str:
    return f"{summary['verdict'].upper()}  {wording.headline(summary)}"


def _finding(finding: Record) -> list[str]:
    heading, pool = f"{finding['id']:<3} {wording.finding_title(finding)}", f"pool {wording.pool_label(finding)}"
    lines = [f"{heading}  {pool:>{max(0, _WIDTH - 2 - len(heading))}}", f"    {wording.what_happened(finding)}", ""]
    witness = finding["witness"][:MAX_WITNESS_LINES]
    width = max(len(wording.format_moment(line)) for line in witness)
    lines += [f"    {wording.format_moment(line):<{width}}  {wording.witness_line(finding, line)}" for line in witness]
    if more := len(finding["witness"]) - len(witness):
        lines.append(f"    and {wording.counted(more, 'more event')}")
    lines += [
        "",
        *(f"    {remark}" for remark in wording.remarks(finding)),
        *(
            ["    Its segment is not here: this is the summary that the recorder kept."]
            if "segment_gone" in finding
            else []
        ),
        f"    Look at: {wording.advice(finding)}",
        "",
    ]
    return lines


def finding_lines(records: list[Record]) -> list[str]:
    lines = [line for finding in records[:MAX_FINDINGS] for line in _finding(finding)]
    if more := len(records[MAX_FINDINGS:]):
        lines += [f"And {wording.counted(more, 'more finding')}; --json lists them all.", ""]
    return lines


def tenant_table(rows: list[Record]) -> str:
    """The notification table."""
    columns = {
        "requests": "requests",
        "requests_exposed": "exposed",
        "private_tokens": "private",
        "shared_tokens": "shared",
    }
    columns |= {
        "common_tokens": "common",
        "requests_reading_others": "read others",
        "requests_served_tainted": "tainted",
    }
    table = [["tenant", "status", *columns.values()]]
    for row in rows:
        name = "(not known)" if row["tenant"] is None else wording.printable(row["tenant"])
        table.append([name, row["status"], *(f"{row[column]:,}" for column in columns)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in table
    ]
    lines += ["", "Private, shared and common count the tokens that were read; the other columns count requests."]
    lines += tenant_reasons(rows)
    if all(row["tenant"] is None for row in rows):
        lines.append("No request has a tenant. Next: add --tenants with the gateway's log.")
    return "\n".join(lines)


def tenant_reasons(rows: list[Record]) -> list[str]:
    """A line for each reason, with its tenants where others of the same status have another."""
    by_status: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        by_status.setdefault(row["status"], {}).setdefault(row["why"], []).append(wording.printable(row["tenant"]))
    lines = []
    for status, whys in by_status.items():
        for why, names in list(whys.items())[:_MAX_REASONS]:
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            lines.append(f"{status} ({', '.join(names[:3])}{more}): {why}" if len(whys) > 1 else f"{status}: {why}")
        if len(whys) > _MAX_REASONS:
            lines.append(f"{status}: {len(whys) - _MAX_REASONS:,} more reasons, which `tenants --json` gives")
    return lines


def last_line(summary: Record) -> str:
    dated = any(finding["first_read"]["time"] for finding in summary["findings"])
    return wording.coverage_sentence(summary) + (" Times are UTC." if dated else "")


def summary_text(summary: Record) -> str:
    lines = [verdict_line(summary), "", *finding_lines(summary["findings"])]
    if unobserved := wording.unobserved(summary):
        lines += ["Not observed", *(f"    {line}" for line in unobserved), ""]
    if hazards := wording.hazard_lines(summary):
        lines += ["Hazards, which do not change the verdict"]
        lines += [*(f"    {times:,} x {kind}: {meaning}" for kind, times, meaning in hazards), ""]
    return "\n".join([*lines, last_line(summary)])
