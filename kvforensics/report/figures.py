"""The report's pictures. Each is left out where it would show no more than the table beside it."""

from collections.abc import Iterator

from kvforensics.analysis.results import Finding
from kvforensics.analysis.tenants.crossings import crossings
from kvforensics.plots.context import plot_context
from kvforensics.plots.health import plot_health
from kvforensics.plots.tenants import plot_tenants
from kvforensics.plots.timeline import Timeline, timeline
from kvforensics.report.data import ReportData
from kvforensics.report.document import Block, Figure, Heading


def slot_reuse(data: ReportData) -> Iterator[Block]:
    if not any(pool.high for pool in data.pools()):
        return
    figure = timeline(data.capture)
    caption = (
        "How slots were reused. A solid colour is KV in use. Pale stripes are KV left over after release, which "
        "stays readable until it is overwritten."
    )
    if not all(finding.segment_gone for finding in data.findings):
        caption += " A red box is a wrong read: the colour under it says whose KV was read."
    if isinstance(figure, Timeline) and figure.gpus:
        caption += " The strip at the bottom has a row for each GPU, with its memory from empty to full."
    yield Figure("timeline", figure.png(), "Slots against time, coloured by whose KV they hold", caption)


def context(data: ReportData, finding: Finding) -> Iterator[Block]:
    if not finding.segment_gone:
        yield Figure(
            "context",
            plot_context(data.capture, finding.reader_number).png(),
            "The reader's positions, in a lane for each request that wrote them",
            f"The context of {finding.id}'s reader. Another request's KV is right for a prefix hit; only what is "
            "marked in red was wrong.",
        )


def tenants(data: ReportData) -> Iterator[Block]:
    pairs = crossings(data.summary)
    if len(pairs) > 1 and pairs["reader_tenant"].notna().any():
        yield Figure(
            "tenants",
            plot_tenants(data.capture).png(),
            "A grid of the tenants that wrote KV against those that read it",
            "Who read whose KV. A tenant that had only sent the same prefix as a writer is in the table, not here.",
        )


def health(data: ReportData) -> Iterator[Block]:
    if any(pool.high and pool.has_claims for pool in data.pools()):
        yield Heading("The pools")
        yield Figure(
            "health",
            plot_health(data.capture).png(),
            "For each pool: slots in use over time, the hit ratio, and the time from release to reuse",
            "Unscrubbed KV is what a wrong read can find, and the time to reuse is how long it lay there.",
        )
