"""Whether there was a leak, what sets it off, and what was observed."""

import pandas as pd

from kvforensics.analysis import api
from kvforensics.analysis.results import Finding
from kvforensics.analysis.views import display, guard, wording
from kvforensics.notebook.output import Output, Table, Text, banner, kept_inputs, sentences
from kvforensics.plots.timeline import timeline
from kvforensics.report.case_folder import Case
from kvforensics.text import counted


def verdict(case: Case) -> Text:
    summary = case.capture.analysis.summary
    return banner(summary.verdict, display.VERDICT_COLOURS[summary.verdict], wording.headline(summary))


def findings(case: Case) -> Output:
    summary = case.capture.analysis.summary
    first = f"The first: {wording.what_happened(summary.findings[0])}." if summary.findings else ""
    return Output(
        verdict(case),
        sentences(first, wording.closing_line(summary), *guard.lines(summary)),
        timeline(case.capture),
        Table((_finding_row(each, bool(summary.guard)) for each in summary.findings), "`case.capture.findings`"),
        kept_inputs(case),
    )


def _finding_row(finding: Finding, is_guarded: bool) -> dict[str, object]:
    is_own = finding.writer_number == finding.reader_number
    writer = wording.name_and_tenant(finding.writer) if finding.writer else "no known request"
    return {
        "Finding": finding.id,
        "Response": wording.name_and_tenant(finding.reader),
        "Read the KV of": "itself" if is_own else writer,
        "Tokens": finding.token_count,
        "What": wording.finding_title(finding),
        "First read (UTC)": finding.first_read.time and pd.Timestamp(finding.first_read.time, unit="s"),
        "Output": ("contained" if finding.contained else "delivered") if is_guarded else None,
    }


def trigger(case: Case) -> Output:
    """The proof of each finding, and the condition that the affected requests share."""
    found = case.capture.analysis.summary.findings
    if not found:
        return Output(sentences("No wrong read was found, so there is no cause and no trigger."))
    proof = Text(display.findings_html(found), "\n".join(map(wording.what_happened, found[: wording.MAX_FINDINGS])))
    return Output(proof, api.trigger(case.capture))


def coverage(case: Case) -> Output:
    summary = case.capture.analysis.summary
    pools = case.capture.coverage.reset_index()
    blind = [pool.pool for pool in summary.coverage.pools if "bytes" not in pool.witnesses]
    unobserved = wording.unobserved(summary) or ["Nothing went unrecorded: the capture has no gap."]
    no_bytes = f"In {counted(len(blind), 'pool')} without `bytes`, a write that no hook sees would be missed."
    shown = pools[["pool", "engine", "slots", "witnesses", "gaps", "fingerprints"]].rename(columns=str.capitalize)
    gaps = case.capture.gaps[["why", "pool", "since", "until"]].rename(columns=str.capitalize)
    return Output(
        sentences(*unobserved, no_bytes if blind else ""),
        Table(shown, "`case.capture.coverage`"),
        Table(gaps, "`case.capture.gaps`"),
    )
