"""Everything that the sections of one report are written from."""

from collections.abc import Iterator
from functools import cached_property

from kvforensics.analysis import api, custody
from kvforensics.analysis.capture import Capture
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.redaction.pseudonyms import REDACTED_START_TIME
from kvforensics.analysis.results import Finding, Moment
from kvforensics.analysis.scope.estimate import ScopeEstimate, ScopeQuery, estimate_scope
from kvforensics.analysis.scope.trigger import TriggerResult, find_trigger
from kvforensics.analysis.tenants.notification import TenantStatus, tenant_statuses, untraced_statuses
from kvforensics.analysis.views import wording
from kvforensics.check.results import FOREIGN, PoolResult
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.report.notes import Notes
from kvforensics.report.options import ReportOptions
from kvforensics.report.phrases import with_short_names
from kvforensics.report.reveals import Reveals, reveal_all
from kvforensics.store.spans import Span
from kvforensics.text import format_time

MAX_REVEALS = 10
_EXAMPLES = 3
# Tracing who shared an exposed prefix takes time for each foreign read, and for each pair of such a read and a writer.
_MAX_TRACED_READS = 20_000
_MAX_TRACED_PAIRS = 1_000_000


class ReportData:
    def __init__(self, capture: Capture, options: ReportOptions, evidence: list[custody.EvidenceFolder]) -> None:
        """For a redacted report, `capture` is the redacted copy and `evidence` is still the original's."""
        self.capture = capture
        self.options = options
        self.evidence = evidence
        self.analysis = capture.analysis
        self.summary = self.analysis.summary
        self.findings = self.summary.findings
        self.foreign_reads = [finding for finding in self.findings if finding.kind == FOREIGN]
        self.is_contained = bool(self.findings) and all(finding.contained for finding in self.findings)
        self.redacted = options.redact
        self.notes = Notes() if options.redact else options.answers
        # A redacted copy's clock was reset, so its dates would mislead. It can also be given to an ordinary report.
        self.has_dates = not any(stream.results.capture.get("redacted") for stream in self.analysis.streams)
        self.comparison = None if options.after is None else api.compare(capture, options.after)
        self.reveals = Reveals({}, {})
        if options.model is not None:
            self.reveals = reveal_all(capture, self.foreign_reads[:MAX_REVEALS], options.model, options.case)

        self.estimate: ScopeEstimate | None = None
        self.estimate_error: str | None = None
        if self.findings and self.analysis.log:
            try:
                self.estimate = estimate_scope(self.analysis.log, self.analysis, ScopeQuery(self.trigger))
            except BadInput as error:
                self.estimate_error = str(error)

    @cached_property
    def groups(self) -> list[mechanisms.FindingGroup]:
        return mechanisms.group_by_mechanism(self.findings)

    @cached_property
    def examples(self) -> dict[str, list[Finding]]:
        """By mechanism, the findings that are shown with their witness."""
        return {group.mechanism: with_short_names(group.examples(_EXAMPLES)) for group in self.groups}

    @property
    def all_examples(self) -> list[Finding]:
        return [finding for findings in self.examples.values() for finding in findings]

    @cached_property
    def trigger(self) -> TriggerResult:
        return find_trigger(self.analysis)

    @cached_property
    def prefixes_traced(self) -> bool:
        """Whether there are few enough leaks to find, in a report's time, who else had sent the exposed text."""
        writers = [finding.writer_number for finding in self.foreign_reads if finding.writer]
        return len(writers) <= _MAX_TRACED_READS and len(writers) * len(set(writers)) <= _MAX_TRACED_PAIRS

    @cached_property
    def tenants(self) -> list[TenantStatus]:
        return tenant_statuses(self.analysis) if self.prefixes_traced else untraced_statuses(self.analysis)

    def tenants_with(self, status: str) -> list[str]:
        return [str(tenant.tenant) for tenant in self.tenants if tenant.status == status]

    def pools(self) -> Iterator[PoolResult]:
        return (pool for stream in self.analysis.streams for pool in stream.results.pools.values())

    @cached_property
    def sources(self) -> list[Record]:
        """What each recorded process said of itself."""
        return [source for stream in self.analysis.streams for source in stream.results.sources.values()]

    @cached_property
    def releases(self) -> list[tuple[str, str]]:
        """Each engine and version."""
        return list(dict.fromkeys(map(release_of, self.sources)))

    @cached_property
    def period(self) -> Span | None:
        """From the first arrival, or the start of the window, to the last event."""
        spans = self.analysis.coverage.recorded
        return Span(spans[0].start, spans[-1].stop) if spans else None

    def format_time(self, time: float, date: bool = True) -> str:
        return format_time(time, date) if self.has_dates else f"{time - REDACTED_START_TIME:+,.3f} s"

    def format_second(self, time: float) -> str:
        """Without the milliseconds, where there is a date."""
        text = self.format_time(time)
        return text.partition(".")[0] if self.has_dates else text

    def format_moment(self, moment: Moment) -> str:
        return self.format_time(moment.time, date=False) if moment.time else wording.format_moment(moment)


def release_of(source: Record) -> tuple[str, str]:
    return str(source.get("engine")), str(source.get("version", ""))
