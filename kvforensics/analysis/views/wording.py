"""The sentences for findings, hazards and coverage, shared by the terminal, notebooks and reports.

They contain users' names with control characters escaped. Escaping for HTML or Markdown is up to the caller.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvforensics.analysis import results
from kvforensics.analysis.delivery import containment
from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.analysis.results import (
    NOTICED_ROLES,
    Finding,
    Gap,
    Hazard,
    Moment,
    Runs,
    SharedPrefix,
    Summary,
    WitnessEvent,
)
from kvforensics.check.causes import CAUSES
from kvforensics.check.results import FOREIGN, MISPLACED
from kvforensics.events.gpus import NOT_RECORDED
from kvforensics.text import counted, first_few, format_time, plural, printable, run_total

MAX_FINDINGS = 20
_MAX_WITNESS_ROWS = 12
_MAX_RUNS = 4
HAZARDS_HEADING = "Hazards, which do not change the verdict"
_NO_READS = "no read of a KV cache was observed"
_WRITING_ROLES = ("wrote", "copied", "received", "landed")
# By a witness event's role.
WITNESS_SENTENCES = {
    "wrote": "{by} wrote {slots}",
    "computed": "{by} computed this KV, elsewhere",
    "padded": "padding or a warm-up wrote {slots}",
    "copied": "a copy for {by} from pool {from_pool} landed in {slots}",
    "miscopied": "a copy for {by}{source} went wrong; its KV later reached {slots}",
    "underfilled": "a copy for {by}{source} filled only part of a buffer; the rest later reached {slots}",
    "relayed": "a copy for {by}{source} moved the KV that later reached {slots}",
    "matched": "the cache lookup for {by} matched the entry that was then loaded into {slots}",
    "filled": "the last copy for {by} filled only {slots}",
    "rejected": "the sender rejected {by}, and went on with it all the same",
    "received": "the transfer for {by} brought {slots}",
    "short": "the transfer for {by} filled only {slots}, and reported success",
    "sent": "the sender set off the transfer for {by} to {slots}",
    "landed": "a transfer which was given up on had landed in {slots}, as a fingerprint showed",
    "scrubbed": "{slots} {were} scrubbed",
    "intact": "{slots} {were} last seen intact",
    "changed": "{slots} had changed with no write on record, as a fingerprint showed",
    "shared": "{by} was given {slots} by a cache hit or a fork",
    "allocated": "{by} was allocated {slots}",
    "reallocated": "{by} was allocated {slots} a second time",
    "released": "{by} released {slots}",
    "read": "{by} read {slots}",
}
_CONTAINED = "Contained: the guard gave the client an error in place of every token computed from this read."
# By a finding's `why_delivered`.
_DELIVERED = {
    containment.TOO_LATE: "Counts as delivered: output from a wrong or unverified read may have left before the stop.",
    containment.NO_ANSWER: "Counts as delivered: the guard's word that it stopped this in time is not on record.",
    containment.CUT_OFF: "Counts as delivered: this capture lacks a rank of the request, or ends too soon after it.",
    containment.UNOBSERVED: "Counts as delivered: a gap or an unverified read hides where its KV may have gone.",
    containment.SENT_ON: "Counts as delivered: its KV was sent on, and no stop on the other side is on record.",
    containment.SPREAD: "Counts as delivered: a request that was not contained read KV that this one had computed.",
}

_Named = results.Party | results.Request | results.UnverifiedRequest


def format_runs(noun: str, runs: Runs) -> str:
    """As in "slots 3, 8 to 15", with both ends included."""
    shown = (str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in runs[:_MAX_RUNS])
    more = f" and {run_total(runs[_MAX_RUNS:]):,} more" if len(runs) > _MAX_RUNS else ""
    return f"{plural(run_total(runs), noun)} {', '.join(shown)}{more}"


def request_name(who: _Named | None) -> str:
    return printable(who.request) if who else "the engine"


def name_and_tenant(who: _Named | None) -> str:
    if who is None or who.tenant is None:
        return request_name(who)
    return f"{request_name(who)} ({printable(who.tenant)})"


def format_moment(moment: Moment) -> str:
    """Its time of day or, in a capture without times, its event's number."""
    if moment.time is not None:
        return format_time(moment.time, date=False)
    return f"event {moment.event}" if moment.event else ""


# One finding


class WitnessRow(NamedTuple):
    when: str
    what: str
    role: str


@dataclass(frozen=True)
class FindingText:
    """The lines that are shown of one finding. The terminal, notebooks and reports only lay them out."""

    id: str
    title: str
    pools: str
    what_happened: str
    witness: list[WitnessRow]
    events_left_out: int
    remarks: list[str]
    advice: str


def finding_text(
    finding: Finding, max_rows: int = _MAX_WITNESS_ROWS, format_when: Callable[[Moment], str] = format_moment
) -> FindingText:
    shown = finding.witness[:max_rows]
    roles = {event.role for event in finding.witness}
    return FindingText(
        id=finding.id,
        title=finding_title(finding),
        pools=_pool_label(finding),
        what_happened=what_happened(finding),
        witness=[WitnessRow(_when(event, format_when), witness_line(finding, event), event.role) for event in shown],
        events_left_out=len(finding.witness) - len(shown),
        remarks=_remarks(finding),
        advice=f"Look at: {CAUSES[finding.cause].advice_for(roles, finding.recurrent)}",
    )


def _when(event: WitnessEvent, format_when: Callable[[Moment], str]) -> str:
    return f"by {format_when(event.when)}" if event.role in NOTICED_ROLES else format_when(event.when)


def finding_title(finding: Finding) -> str:
    return f"{finding.kind.replace('-', ' ')}, caused by {CAUSES[finding.cause].phrase}"


def _pool_label(finding: Finding) -> str:
    label = printable(finding.pool)
    if finding.node and finding.node not in finding.pool:
        label += f" on {printable(finding.node)}"
    if finding.rank_count > 1:
        label += f" and {counted(finding.rank_count - 1, 'more rank')}"
    return label


def what_happened(finding: Finding) -> str:
    writer = name_and_tenant(finding.writer)
    slots = counted(finding.token_count, "slot")
    tokens = counted(finding.token_count, "token")
    if finding.recurrent and finding.writer:
        tokens = f"the recurrent state after {counted(finding.writer_positions[-1][1], 'token')}"
    misplaced = f"{tokens} of its own, from other positions or since replaced,"
    if finding.writer_number != finding.reader_number:
        misplaced = f"{tokens} of its own text, computed by {writer} and out of place,"
    what = {
        "foreign-read": f"{tokens} of {writer}",
        "tainted-read": f"{tokens} that {writer} had computed from wrong KV,",
        "misplaced-read": misplaced,
        "blank-read": f"{slots} holding no request's KV",
        "corrupt-read": f"{slots} whose bytes match no known write",
    }[finding.kind]
    positions = format_runs("position", finding.positions)
    return f"{name_and_tenant(finding.reader)} read {what} at {positions}, for {counted(finding.steps, 'step')}"


def witness_line(finding: Finding, event: WitnessEvent) -> str:
    one_slot = run_total(event.slots) == 1
    them = "it" if one_slot else "them"
    text = WITNESS_SENTENCES[event.role].format(
        by=request_name(event.by),
        slots=format_runs("slot", event.slots),
        were="was" if one_slot else "were",
        from_pool=printable(event.from_pool),
        source=f" from pool {printable(event.from_pool)}" if event.from_pool else "",
    )
    if event.role == "released" and finding.kind == FOREIGN and event.by == finding.writer:
        later_roles = {later.role for later in finding.witness if later.when.event > event.when.event}
        if later_roles.isdisjoint(_WRITING_ROLES):
            text += f"; nothing scrubbed {them}"
    if event.role == "read" and not finding.origin:
        text += CAUSES[finding.cause].read_remark.format(them=them)
    return text


def _remarks(finding: Finding) -> list[str]:
    remarks = []
    if finding.left_by:
        row = "" if finding.row is None else f" in row {finding.row} of the block table"
        remarks.append(f"The pointer was left{row} by {name_and_tenant(finding.left_by)}.")
    if origin := finding.origin:
        whose = f"the KV of {name_and_tenant(origin.writer)}" if origin.writer else "KV that was no request's"
        remarks.append(f"The taint began when {name_and_tenant(origin.reader)} read {whose}.")
    shifted = finding.writer_positions != finding.positions and not finding.recurrent
    other_writer = finding.writer_number != finding.reader_number
    if shifted and (finding.kind == FOREIGN or (finding.kind == MISPLACED and other_writer)):
        positions = format_runs("position", finding.writer_positions)
        remarks.append(f"In {request_name(finding.writer)} that was {positions}.")
    if error := finding.ecc_error:
        noticed = ""
        if finding.first_read.time and error.when.time:
            lead = finding.first_read.time - error.when.time
            noticed = f", noticed {abs(lead):,.1f} s {'before' if lead >= 0 else 'after'} this read"
        remarks.append(
            f"The GPU of pool {printable(error.pool)} had an uncorrected ECC error{noticed}. "
            "Faulty memory may explain it; NVML does not say where the error lay."
        )
    if finding.contained:
        remarks.append(_CONTAINED)
    elif finding.why_delivered in _DELIVERED:
        remarks.append(_DELIVERED[finding.why_delivered])
    return remarks


# A whole capture


def headline(summary: Summary) -> str:
    affected = {finding.response for finding in summary.findings}
    outcome = f"; {delivery(summary.findings)}" if summary.guard else ""
    if summary.verdict == "leak":
        return _leak_headline([finding for finding in summary.findings if finding.kind == FOREIGN], affected) + outcome
    if summary.verdict == "corrupt":
        return f"{counted(len(affected), 'response')} read KV that was wrong{outcome}"
    if summary.verdict == "clean":
        return "every read found the KV of the reader's own context"
    return "no wrong read was seen, but not all was observed" if summary.coverage.reads else _NO_READS


def delivery(findings: list[Finding]) -> str:
    """What became of their responses, in a capture with a guard."""
    delivered = {finding.response for finding in findings if not finding.contained}
    contained = {finding.response for finding in findings} - delivered
    if not delivered:
        return "contained by the guard, none delivered"
    if not contained:
        return "not contained by the guard"
    return f"{len(contained):,} contained by the guard, {len(delivered):,} delivered"


def _leak_headline(leaks: list[Finding], affected: set[int]) -> str:
    readers = {leak.response for leak in leaks}
    across_tenants = {leak.response for leak in leaks if _crosses_tenants(leak)}
    whose = "tenant" if across_tenants == readers else "request"
    text = f"{counted(len(readers), 'response')} read another {whose}'s KV"
    if across_tenants and across_tenants != readers:
        text += f", {len(across_tenants):,} of them another tenant's"
    if others := affected - readers:
        text += f", and {len(others):,} more read KV that was wrong"
    return text


def _crosses_tenants(finding: Finding) -> bool:
    known_tenants = {party.tenant for party in (finding.reader, finding.writer) if party} - {None}
    return len(known_tenants) == 2


class HazardLine(NamedTuple):
    kind: str
    times: int
    meaning: str  # with the first example

    def __str__(self) -> str:
        return f"{self.times:,} x {self.kind}: {self.meaning}"


def hazard_lines(summary: Summary) -> list[HazardLine]:
    """One for each kind that occurred."""
    first_of_kind = {hazard.kind: hazard for hazard in reversed(summary.hazards)}
    hits_by_kind: dict[str, list[Hazard]] = defaultdict(list)
    for hazard in summary.hazards:
        if isinstance(hazard, SharedPrefix):
            hits_by_kind[hazard.kind] += hazard.hits
    lines = []
    for kind, times in Counter(hazard.kind for hazard in summary.hazards).items():
        first = first_of_kind[kind]
        example = [request_name(first.request)] if first.request else []
        if first.pool:
            example.append(f"pool {printable(first.pool)}")
        meaning = HAZARDS.get(kind, "reported by the engine's adapter")
        if len(hits := hits_by_kind[kind]) > 1:
            meaning += f" ({_hit_counts(hits, times)}; first: {', '.join(example)})"
        elif example:
            meaning += f" ({'first: ' if times > 1 else ''}{', '.join(example)})"
        lines.append(HazardLine(printable(kind), times, meaning))
    return lines


def _hit_counts(hits: list[Hazard], prefixes: int) -> str:
    total = SharedPrefix.of(hits)
    readers = counted(total.request_count, "request")
    if total.tenant_count:
        readers += f" of {counted(total.tenant_count, 'tenant')}"
    longest = counted(max(run_total(hit.slots) for hit in hits), "slot")
    return f"{readers} hit {prefixes:,} shared {'prefix' if prefixes == 1 else 'prefixes'} of up to {longest}"


def _gap_period(gap: Gap) -> str:
    if not gap.since:
        return ""
    if not gap.until:
        return f" (from {format_time(gap.since)} UTC on)"
    return f" (from {format_time(gap.since)} to {format_time(gap.until)} UTC)"


def unobserved(summary: Summary) -> list[str]:
    """A line for each reason for a gap, for requests that were cut short, and for reads that could not be verified."""
    coverage = summary.coverage
    gap_by_reason = {gap.why: gap for gap in coverage.gaps}
    lines = []
    for why, times in Counter(gap.why for gap in coverage.gaps).items():
        when = f" ({times:,} times)" if times > 1 else _gap_period(gap_by_reason[why])
        lines.append(printable(why) + when)
    if coverage.cut_short:
        lines.append(f"cut short: {printable(first_few(coverage.cut_short, 5))}")
    if coverage.unverified:
        first = coverage.unverified[0]
        lines.append(
            f"{counted(len(coverage.unverified), 'request')} read slots whose content, or at positions whose tokens, "
            f"are not on record (first: {request_name(first)}, {format_runs('position', first.positions)})"
        )
    return lines


def why_not_clean(summary: Summary) -> list[str]:
    """What would keep the verdict from being clean even if there were no findings."""
    if not summary.coverage.reads:
        return [_NO_READS, *unobserved(summary)]
    return [] if summary.coverage.is_complete else unobserved(summary)


def window_sentence(summary: Summary) -> str:
    """Empty unless the capture is only a part of what was recorded."""
    limits = {"before": summary.coverage.since, "after": summary.coverage.until}
    edges = [f"{word} {format_time(time)}" for word, time in limits.items() if time]
    return f"This capture does not cover what was recorded {' or '.join(edges)} UTC." if edges else ""


def closing_line(summary: Summary) -> str:
    """What was checked, and with which witnesses."""
    coverage = summary.coverage
    gaps = counted(len(coverage.gaps), "gap") if coverage.gaps else "no gaps"
    text = f"Checked {counted(coverage.requests, 'request')} on {counted(len(coverage.pools), 'pool')}, with {gaps}."
    if window := window_sentence(summary):
        text += f" {window}"
    if coverage.witnesses:
        skipped = sum(pool.fingerprints_skipped for pool in coverage.pools)
        text += f" Witnesses: {', '.join(coverage.witnesses)}"
        text += f" ({counted(skipped, 'fingerprint')} skipped)." if skipped else "."
    if summary.guard and summary.guard.policies:
        text += f" Guard: {printable(', '.join(summary.guard.policies))}."
    if failures := nvml_failures(summary):
        text += f" NVML failed ({', '.join(failures)}), so GPU samples are missing."
    if any(finding.first_read.time for finding in summary.findings):
        text += " Times are UTC."
    return text


def nvml_failures(summary: Summary) -> list[str]:
    reasons = dict.fromkeys(stretch.why for stretch in summary.devices.unsampled)
    return [printable(why) for why in reasons if why != NOT_RECORDED]
