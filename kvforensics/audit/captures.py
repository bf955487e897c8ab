"""The captures that an audit is judged by, less what they held before it began."""

import copy
import math
import time
from collections.abc import Iterable
from pathlib import Path

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.findings.summary import judged
from kvforensics.analysis.redaction import destination
from kvforensics.audit.requests import id_in
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.store import exporting, folder, spans
from kvforensics.store.reader import Segment


def _key(record: Record) -> str:
    """Numbers shift as segments come and go. Times and names do not."""
    when = record.get("first_read", record)
    names = [record.get(field) for field in ("kind", "why", "reader", "writer", "request", "sequence", "arrived")]
    return repr((when.get("time"), when.get("step"), names))


class AuditCaptures:
    def __init__(self, folders: list[Path], in_use: bool) -> None:
        """`in_use`: they were being recorded before the audit, and will be after it."""
        self._folders, self._old = folders, set[str]()
        self._passed = {file for each in folders for file in folder.find_segments(each)[:-1]} if in_use else set()
        self._since = {}
        if in_use:
            if idle := [each for each in folders if not folder.is_recording(each)]:
                raise BadInput(f"no collector is writing to {idle[0]}; give the folder of a running `capture`")
            before = self._open()
            summary = before._summary
            records = [*summary["findings"], *summary["hazards"], *summary["coverage"]["gaps"], *before._requests]
            self._old = set(map(_key, records))
            self._since = {each: span.start if (span := spans.span_of(Segment(folder.find_segments(each)[-1]))) else -math.inf for each in folders}

    def _open(self) -> Capture:
        files = [file for each in self._folders for file in folder.find_segments(each) if file not in self._passed]
        return Capture(*files, trace=False, jobs=1)

    def look(self) -> Capture:
        """While it is being written. Only its findings count."""
        return self._narrowed(self._open())

    def settled(self, ids: Iterable[str], seconds: float) -> Capture:
        """Once these asks are on record, and all of ours have ended; or else after so many seconds."""
        deadline, wanted = time.monotonic() + seconds, set(ids)
        while True:
            time.sleep(0.4)
            overdue, capture = time.monotonic() > deadline, self.look()
            ours = [each for each in capture._requests if id_in(each["request"])]
            if overdue or (wanted <= {id_in(each["request"]) for each in ours} and all(each["ended"] for each in ours)):
                return capture

    def keep(self, target: Path) -> Capture:
        """What the verdict rests on. Captures in use are copied there, from the segment in which the audit began."""
        if not self._since:
            return Capture(*self._folders)
        names = [each.resolve().name for each in self._folders]
        copies = [target / (name if names.count(name) == 1 else f"{name}-{n}") for n, name in enumerate(names, 1)]
        copies = copies if len(copies) > 1 else [target]
        for source, copied in zip(self._folders, copies, strict=True):
            with destination.staged(copied) as draft:
                exporting.copy_window(source, draft, spans.Span(self._since[source], math.inf))
                # Times overlap where segments meet, and what the earlier one holds is not known to be old.
                for file in (each for each in self._passed if each.parent == source):
                    (draft / file.name).unlink(missing_ok=True)
        return self._narrowed(Capture(*copies))

    def _narrowed(self, capture: Capture) -> Capture:
        if not self._old:
            return capture

        def new(records: list[Record]) -> list[Record]:
            return [each for each in records if _key(each) not in self._old]

        narrowed, summary = copy.copy(capture), capture._summary
        requests = narrowed._requests = new(capture._requests)
        findings = new(summary["findings"])
        # An old gap still counts if it reaches a new request.
        gaps = summary["coverage"]["gaps"]
        gaps = gaps if any(each["verdict"] == "inconclusive" for each in requests) else new(gaps)
        verdict, coverage = judged(findings, gaps, requests)
        narrowed._summary = summary | {
            "verdict": verdict,
            "findings": findings,
            "hazards": new(summary["hazards"]),
            "coverage": summary["coverage"] | coverage,
        }
        return narrowed
