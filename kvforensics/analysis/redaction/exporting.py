"""Writing the smallest redacted copy that shows the chosen findings, and none that the original lacks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from kvforensics.analysis.core import Analysis, analyze
from kvforensics.analysis.loading.options import LoadOptions
from kvforensics.analysis.redaction import destination
from kvforensics.analysis.redaction.copying import StreamCopy
from kvforensics.analysis.redaction.dependencies import FindingDependencies
from kvforensics.analysis.redaction.pseudonyms import Pseudonyms
from kvforensics.analysis.redaction.request_filter import RequestFilter
from kvforensics.analysis.redaction.verification import CopyVerifier
from kvforensics.analysis.results import Finding
from kvforensics.analysis.tenants.earlier_senders import lacks_an_earlier_run
from kvforensics.errors import BadInput, Fault
from kvforensics.store.layout import SEGMENT_NAME
from kvforensics.text import counted, printable

_MAX_ATTEMPTS = 4  # each reads the whole capture


@dataclass(frozen=True)
class RedactedExport:
    folder: Path
    ids: dict[str, str]  # a finding's id in the original -> its id in the copy
    requests: int


def export(
    analysis: Analysis, folder: Path, findings: Iterable[str] | None = None, minimal: bool = True
) -> RedactedExport:
    folder = folder.expanduser()
    all_findings = analysis.summary.findings
    ids = [findings] if isinstance(findings, str) else list(() if findings is None else findings)
    if findings is not None and all_findings and not ids:
        raise BadInput("the list of findings is empty; name some, or give None for the first of each kind and cause")
    if ids and not minimal:
        raise BadInput("a whole copy has every finding; ask for some findings or for the whole, not for both")
    chosen = _choose(all_findings, ids)
    destination.require_empty_folder(folder, analysis.paths)
    with destination.staged(folder) as draft:
        copy = _write_minimal(analysis, draft, chosen) if minimal and chosen else None
        copy = copy or _write_and_verify(analysis, draft, all_findings, filters=None)
        if not copy:
            raise Fault(
                "the redacted copy does not give the same findings, so none was written; this is a bug in kvforensics"
            )
    return replace(copy, folder=folder)


def _choose(findings: list[Finding], ids: list[str]) -> list[Finding]:
    """With no ids, the first of each kind and cause."""
    if not ids:
        return list({(finding.kind, finding.cause): finding for finding in reversed(findings)}.values())
    by_id = {finding.id: finding for finding in findings}
    for name in ids:
        if str(name).upper() not in by_id:
            raise BadInput(
                f"there is no finding {printable(name)!r}: the capture has {counted(len(findings), 'finding')}; "
                + ("give an id as `analyze` prints it, such as F1" if findings else "name none to get a whole copy")
            )
    return [by_id[name.upper()] for name in ids]


def _write_minimal(analysis: Analysis, draft: Path, chosen: list[Finding]) -> RedactedExport | None:
    """Start with the requests that the findings name, and add their slots' neighbours until the copy verifies."""
    dependencies = FindingDependencies(analysis, chosen)
    for _ in range(_MAX_ATTEMPTS):
        required = {stream: dependencies.of(stream) for stream in analysis.streams}
        filters = [RequestFilter(stream, events) for stream, events in required.items() if events.requests]
        if copy := _write_and_verify(analysis, draft, chosen, filters):
            return copy
        if not dependencies.widen(local + used.stream.offset for used in filters for local in used.neighbours):
            break
    return None


def _write_and_verify(
    analysis: Analysis, draft: Path, chosen: list[Finding], filters: list[RequestFilter] | None
) -> RedactedExport | None:
    """Write one segment for each stream, and analyse the copy. None if it does not give the original's findings."""
    for earlier_attempt in list(draft.iterdir()):
        earlier_attempt.unlink()
    pseudonyms = Pseudonyms(analysis)
    if filters is None:
        copies = [StreamCopy(analysis, stream, pseudonyms) for stream in analysis.streams]
    else:
        copies = [StreamCopy(analysis, each.stream, pseudonyms, each) for each in filters]
    for number, stream_copy in enumerate(copies, 1):
        path = draft / SEGMENT_NAME.format(number)
        stream_copy.write(path, analysis.coverage.lacks_files, lacks_an_earlier_run(analysis.streams))
    copy = analyze([draft], LoadOptions(trace=False))
    ids = CopyVerifier(analysis, copy, copies).finding_ids(chosen)
    return None if ids is None else RedactedExport(draft, ids, len(copy.requests))
