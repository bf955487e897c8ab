"""The captures that an audit is judged by, without what they held before it began."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from kvforensics.analysis.core import Analysis, analyze
from kvforensics.analysis.findings.summary import restrict
from kvforensics.analysis.loading.options import LoadOptions
from kvforensics.analysis.redaction import destination
from kvforensics.analysis.results import Finding, Gap, Hazard, Request, SharedPrefix
from kvforensics.audit.observations import audit_ids
from kvforensics.errors import BadInput
from kvforensics.store import exporting, folder
from kvforensics.store.reader import Segment
from kvforensics.store.spans import Span, span_of

_Item = TypeVar("_Item", Finding, Hazard, Gap, Request)


def _identity(item: Finding | Hazard | Gap | Request) -> tuple[object, ...]:
    """A key that stays the same between analyses. Numbers would shift as segments are added and removed."""
    if isinstance(item, Finding):
        return item.first_read.time, item.first_read.step, item.kind, item.reader, item.writer
    if isinstance(item, Hazard):
        return item.when.time, item.when.step, item.kind, item.request
    if isinstance(item, Gap):
        return item.when.time, item.when.step, item.why
    return item.request, item.sequence, item.arrived


class AuditCaptures:
    def __init__(self, folders: list[Path], already_recording: bool) -> None:
        self._folders = folders
        self._old_files: set[Path] = set()
        self._old_items: set[tuple[object, ...]] = set()
        self._since: dict[Path, float] = {}  # by folder: the start of the segment in which the audit began
        if not already_recording:
            return
        for path in folders:
            files = folder.find_segments(path)
            if not folder.is_recording(path):
                raise BadInput(f"no collector is writing to {path}; give the folder of a running `capture`")
            self._old_files.update(files[:-1])
            span = span_of(Segment(files[-1]))
            self._since[path] = span.start if span else -math.inf
        before = self.snapshot()
        hazards = [each for hazard in before.summary.hazards for each in hazard.occurrences()]
        for items in (before.summary.findings, hazards, before.summary.coverage.gaps, before.requests):
            self._old_items.update(map(_identity, items))

    def snapshot(self) -> Analysis:
        """Analyse the captures as they are now. They are still open, so use the findings and not the verdict."""
        files = [file for path in self._folders for file in folder.find_segments(path) if file not in self._old_files]
        return self._without_old(analyze(files, LoadOptions(trace=False, jobs=1)))

    def wait_until_recorded(self, ids: Iterable[str], seconds: float) -> Analysis:
        """A snapshot once these requests are recorded and have ended, or else after so many seconds."""
        deadline = time.monotonic() + seconds
        wanted = set(ids)
        while True:
            time.sleep(0.4)
            is_overdue = time.monotonic() > deadline
            analysis = self.snapshot()
            recorded = audit_ids(analysis)
            ours = [request for request in analysis.requests if recorded.get(request.number) in wanted]
            if is_overdue or (wanted <= set(recorded.values()) and all(request.ended for request in ours)):
                return analysis

    def finalize(self, target: Path) -> Analysis:
        """The final analysis, for the verdict. Captures that are still being recorded are first copied to `target`."""
        if not self._since:
            return analyze(self._folders, LoadOptions())
        names = [path.resolve().name for path in self._folders]
        copies = [target / (name if names.count(name) == 1 else f"{name}-{n}") for n, name in enumerate(names, 1)]
        if len(copies) == 1:
            copies = [target]
        for source, copied in zip(self._folders, copies, strict=True):
            with destination.staged(copied) as draft:
                exporting.copy_window(source, draft, Span(self._since[source], math.inf))
                # Times overlap where segments meet, so the window may include an earlier one that we never read.
                for file in self._old_files:
                    if file.parent == source:
                        (draft / file.name).unlink(missing_ok=True)
        return self._without_old(analyze(copies, LoadOptions()))

    def _without_old(self, analysis: Analysis) -> Analysis:
        if not self._old_items:
            return analysis

        def new(items: list[_Item]) -> list[_Item]:
            return [item for item in items if _identity(item) not in self._old_items]

        summary = analysis.summary
        requests = new(analysis.requests)
        gaps = summary.coverage.gaps
        # An old gap still counts if it affects a new request.
        if all(request.verdict != "inconclusive" for request in requests):
            gaps = new(gaps)
        hazards = [
            SharedPrefix.of(occurrences) if isinstance(hazard, SharedPrefix) else hazard
            for hazard in summary.hazards
            if (occurrences := new(hazard.occurrences()))
        ]
        summary = restrict(summary, requests, new(summary.findings), hazards, gaps)
        return replace(analysis, requests=requests, summary=summary)
