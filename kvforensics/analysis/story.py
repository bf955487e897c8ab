"""A summary as text for the terminal."""

from kvforensics.analysis import wording
from kvforensics.analysis.wording import Record

MAX_FINDINGS = 20
_MAX_WITNESS_LINES = 12
_WIDTH = 96


def verdict_line(summary: Record) -> str:
    return f"{summary['verdict'].upper()}  {wording.headline(summary)}"


def _finding(finding: Record) -> list[str]:
    heading, pool = f"{finding['id']:<3} {wording.title(finding)}", f"pool {wording.pools(finding)}"
    lines = [f"{heading}  {pool:>{max(0, _WIDTH - 2 - len(heading))}}", f"    {wording.what_happened(finding)}", ""]
    witness = finding["witness"][:_MAX_WITNESS_LINES]
    width = max(len(wording.moment(line)) for line in witness)
    lines += [f"    {wording.moment(line):<{width}}  {wording.witness_line(finding, line)}" for line in witness]
    if more := len(finding["witness"]) - len(witness):
        lines.append(f"    and {wording.counted(more, 'more event')}")
    lines += [
        "",
        *(f"    {remark}" for remark in wording.remarks(finding)),
        f"    Look at: {wording.advice(finding)}",
        "",
    ]
    return lines


def tell(summary: Record) -> str:
    lines = [verdict_line(summary), ""]
    for finding in summary["findings"][:MAX_FINDINGS]:
        lines += _finding(finding)
    if more := len(summary["findings"][MAX_FINDINGS:]):
        lines += [f"And {wording.counted(more, 'more finding')}; --json lists them all.", ""]
    if unobserved := wording.unobserved(summary):
        lines += ["Not observed", *(f"    {line}" for line in unobserved), ""]
    if hazards := wording.hazard_lines(summary):
        lines += ["Hazards, which do not change the verdict"]
        lines += [*(f"    {times:,} x {kind}: {meaning}" for kind, times, meaning in hazards), ""]
    dated = any(finding["first_read"]["time"] for finding in summary["findings"])
    return "\n".join([*lines, wording.checked(summary) + (" Times are UTC." if dated else "")])
