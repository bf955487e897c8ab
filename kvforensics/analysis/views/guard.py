"""The sentences for what the guard did, shared by the terminal, notebooks and reports."""

from collections import defaultdict
from collections.abc import Iterable

from kvforensics.analysis.results import GuardedOutput, Summary
from kvforensics.events import guard
from kvforensics.text import counted, printable

HEADING = "The guard"
_REASONS = {
    guard.WRONG_READ: "it read wrong or tainted KV",
    guard.CHANGED_KV: "its KV changed while it was in use",
    guard.UNVERIFIED: "a read could not be verified",
    guard.GAP: "the recording had a gap",
    guard.COLLECTOR_LATE: "the collector was late",
    guard.COLLECTOR_GONE: "no collector was there",
}


def reason(output: GuardedOutput) -> str:
    return _REASONS.get(output.reason, f"the guard reported {printable(output.reason)}")


def what_it_did(output: GuardedOutput) -> str:
    """Without the request and the reason."""
    start, stop = output.tokens
    if output.outcome == guard.UNCHECKED:
        tokens = f"token {start:,}" if stop == start + 1 else f"tokens {start:,} to {stop - 1:,}"
        return f"output {tokens} left unchecked"
    when = f"after {counted(start, 'output token')}" if start else "before its first output token"
    return f"stopped {when}, perhaps too late" if output.too_late else f"stopped {when}"


def sentence(output: GuardedOutput) -> str:
    return f"{printable(output.request)}: {what_it_did(output)}, as {reason(output)}"


def stopped_without_finding(summary: Summary) -> list[GuardedOutput]:
    readers = {finding.reader_number for finding in summary.findings}
    return [stop for stop in summary.guard.stopped if stop.number not in readers] if summary.guard else []


def lines(summary: Summary) -> list[str]:
    """All that the findings do not say: a line for each reason, with its first request."""
    if not summary.guard:
        return []
    return [
        *(f"an engine was not guarded: {printable(why)}" for why in summary.guard.unguarded),
        *_by_reason(stopped_without_finding(summary), "stopped with no finding"),
        *_by_reason(summary.guard.unchecked, "had output that left unchecked"),
    ]


def _by_reason(outputs: Iterable[GuardedOutput], what: str) -> Iterable[str]:
    groups = defaultdict(list)
    for output in outputs:
        groups[reason(output)].append(output)
    for why, group in groups.items():
        requests = len({output.number or output.request for output in group})
        first = f"{printable(group[0].request)}, {what_it_did(group[0])}"
        yield f"{counted(requests, 'request')} {what}: {why} ({'first: ' if len(group) > 1 else ''}{first})"
