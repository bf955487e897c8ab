"""Writing the smallest copy that, once analysed, shows the chosen findings and no other than the original's."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.redaction import destination, verification
from kvforensics.analysis.redaction.copying import StreamCopy
from kvforensics.analysis.redaction.dependencies import FindingDependencies
from kvforensics.analysis.redaction.pseudonyms import Pseudonyms
from kvforensics.analysis.redaction.request_filter import RequestFilter
from kvforensics.analysis.views.wording import counted, printable
from kvforensics.errors import BadInput, Fault
from kvforensics.events.model import Record
from kvforensics.store.layout import SEGMENT_NAME

_MAX_CUTS = 4  # each reads the whole capture


class Export(NamedTuple):
    folder: Path
    ids: dict[str, str]  # by its id in the original, each finding's id in the copy
    requests: int


def export(capture: Capture, folder: Path, findings: Iterable[str] | None = None, minimal: bool = True) -> Export:
    folder, all_findings = folder.expanduser(), capture._summary["findings"]
    asked = [findings] if isinstance(findings, str) else [] if findings is None else list(findings)
    if findings is not None and all_findings and not asked:
        raise BadInput("the list of findings is empty; name some, or give None for the first of each kind and cause")
    if asked and not minimal:
        raise BadInput("a whole copy has every finding; ask for some findings or for the whole, not for both")
    chosen = _choose(all_findings, asked) if minimal else all_findings
    destination.require_empty_folder(folder, capture.paths)
    with destination.staged(folder) as draft:
        attempt = _smallest(capture, draft, chosen) if minimal and chosen else None
        copy, ids = attempt or _whole(capture, draft)
    return Export(folder, ids, len(copy._requests))


def _choose(findings: list[Record], asked: list[str]) -> list[Record]:
    if not asked:
        return list({(each["kind"], each["cause"]): each for each in reversed(findings)}.values())
    by_id = {each["id"]: each for each in findings}
    for name in asked:
        if str(name).upper() not in by_id:
            raise BadInput(
                f"there is no finding {printable(name)!r}: the capture has {counted(len(findings), 'finding')}; "
                + ("give an id as `analyze` prints it, such as F1" if findings else "name none to get a whole copy")
            )
    return [by_id[name.upper()] for name in asked]


def _smallest(capture: Capture, draft: Path, chosen: list[Record]) -> tuple[Capture, dict[str, str]] | None:
    needs = FindingDependencies(capture, chosen)
    for _ in range(_MAX_CUTS):
        cuts = [RequestFilter(part, needs.of(part)) for part in capture._parts]
        if attempt := _attempt(capture, draft, chosen, [cut for cut in cuts if cut.need.requests]):
            return attempt
        if not needs.widen(number + cut.part.offset for cut in cuts for number in cut.neighbours):
            break
    return None


def _whole(capture: Capture, draft: Path) -> tuple[Capture, dict[str, str]]:
    if attempt := _attempt(capture, draft, capture._summary["findings"], None):
        return attempt
    raise Fault("the redacted copy does not give the same findings, so none was written; this is a bug in kvforensics")


def _attempt(
    capture: Capture, draft: Path, chosen: list[Record], cuts: list[RequestFilter] | None
) -> tuple[Capture, dict[str, str]] | None:
    """Captures that are joined by transfers become one segment, so that the copy needs no key's id."""
    for earlier in list(draft.iterdir()):
        earlier.unlink()
    pseudonyms = Pseudonyms(capture)
    if cuts is None:
        copies = [StreamCopy(part, pseudonyms) for part in capture._parts]
    else:
        copies = [StreamCopy(cut.part, pseudonyms, cut) for cut in cuts]
    for index, each in enumerate(copies, 1):
        each.write(draft / SEGMENT_NAME.format(index), incomplete=capture._coverage.lacks_files)
    copy = Capture(draft, trace=False)
    ids = verification.CopyVerifier(capture, copy, copies).ids(chosen)
    return None if ids is None else (copy, ids)
