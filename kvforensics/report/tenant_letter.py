"""One tenant's facts, fit to send to it. No other tenant is named, and no id of another's, which may hold its name."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.tenants.notification import distinct_reads
from kvforensics.analysis.views import wording
from kvforensics.check.results import FOREIGN, TAINTED
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.report.output import csv_cell, markdown_text, write_private
from kvforensics.store.spans import Span, in_words

_COLUMNS = ("what", "your_request", "other_party", "tokens", "first_utc", "last_utc")
_READS = {FOREIGN: "it read another request's data", TAINTED: "it was served data computed from wrong data"}


def format_of(path: Path) -> str:
    if path.suffix.lower() not in (".csv", ".md"):
        raise BadInput(f"cannot tell the format of {path}; end its name in .csv or .md")
    return path.suffix.lower()


def _party(other: str | None, tenant: str) -> str:
    return "not known" if other is None else "another request of yours" if other == tenant else "another tenant"


def _utc(time: float | None) -> str:
    return wording.format_moment({"time": time}, date=True) if time else ""


def _facts(capture: Capture, tenant: str) -> Iterator[tuple[str, ...]]:
    findings = {each["id"]: each for each in capture._summary["findings"]}
    for each in distinct_reads(capture._exposures, findings):
        if each["tenant"] == tenant:
            party, times = _party(each["reader_tenant"], tenant), (_utc(each["first_read"]), _utc(each["last_read"]))
            for request, tokens in each["tokens_by_request"].items():
                yield "some of its prompt or answer was read", request, party, str(tokens), *times
    same_reads = {
        (each["response"], each["kind"], each["writer_number"], repr(each["positions"])): each
        for each in findings.values()
    }
    for each in same_reads.values():
        if each["reader"]["tenant"] == tenant:
            party = _party(each["writer"]["tenant"], tenant) if each["kind"] in _READS else "none"
            what = _READS.get(each["kind"], "it read data that was wrong")
            times = _utc(each["first_read"]["time"]), _utc(each["last_read"]["time"])
            yield what, each["reader"]["request"], party, str(each["token_count"]), *times


def _spans(capture: Capture, status: Record) -> list[Span]:
    """Those for which the tenant is ruled out, or else all that was recorded."""
    return [Span(*each) for each in status["observed"]] or capture._coverage.recorded


def _csv(status: Record, spans: list[Span], facts: list[tuple[str, ...]]) -> str:
    text = io.StringIO()
    period = (_utc(spans[0].start), _utc(spans[-1].stop)) if spans else ("", "")
    rows = [_COLUMNS, (f"status: {status['status']}; {status['why']}", "", "", "", *period), *facts]
    # Quoted throughout, for spreadsheets that split at semicolons.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([csv_cell(each) for each in row] for row in rows)
    return "\ufeff" + text.getvalue()


def _markdown(status: Record, spans: list[Span], facts: list[tuple[str, ...]]) -> str:
    firsts = [first for *_, first, _ in facts if first]
    if all(any(_utc(each.start) <= first <= _utc(each.stop) for each in spans) for first in firsts):
        other_times = "It says nothing of other times."
    else:
        other_times = "Of other times it has only the events below."
    covered = f"covers the time {in_words(spans)}" if spans else "covers a time that the recording does not give"
    lines = [
        f"# KV-cache exposure: {markdown_text(status['tenant'])}",
        "",
        f"**{status['status'].capitalize()}**: {status['why']}.",
    ]
    lines += [
        "",
        f"The recording has {wording.counted(status['requests'], 'request')} of yours. This letter {covered}.",
    ]
    lines += [
        f"{other_times} Servers that were not recorded are not covered either.",
        "Data that was read was visible to the model; it need not have appeared in an answer.",
    ]
    if facts:
        heads = ("What happened", "Your request", "Other party", "Tokens", "First (UTC)", "Last (UTC)")
        lines += ["", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
        lines += [f"| {' | '.join(map(markdown_text, row))} |" for row in facts]
    return "\n".join(lines) + "\n"


def export_tenant(capture: Capture, tenant: str, path: str | Path) -> None:
    """Write one tenant's facts to a `.csv` or `.md` file."""
    render = _csv if format_of(Path(path)) == ".csv" else _markdown
    if capture._attribution:
        tenant = capture._attribution.capture_name(tenant)
    status = next((each for each in capture._tenants if each["tenant"] == tenant and tenant is not None), None)
    if status is None:
        raise BadInput(f"there is no tenant {tenant!r}; `kvforensics tenants` lists them, and --tenants LOG adds more")
    write_private(Path(path), render(status, _spans(capture, status), list(_facts(capture, tenant))).encode(), capture)
