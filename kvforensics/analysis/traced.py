"""A part with its trace, which is taken while it is checked or else by one replay when first needed."""

from functools import cached_property

from kvforensics.analysis.part import NOT_CLOSED, Part
from kvforensics.analysis.tracer import Trace, Tracer
from kvforensics.check.results import Results
from kvforensics.store.joined import Stream


class TracedPart(Part):
    def __init__(self, segment: Stream, offset: int, at_once: bool) -> None:
        self._at_once = at_once
        super().__init__(segment, offset)

    def _check(self) -> Results:
        if not self._at_once:
            return super()._check()
        try:
            tracer = self._replay()
        except (LookupError, ValueError, TypeError):
            return super()._check()  # which names the event at fault
        if not self.segment.closed:
            tracer.cut_off(NOT_CLOSED, self.segment.length)
        self.trace, results = tracer.trace(), tracer.results()
        results.gaps += results.unanswered.values()
        return results

    def _replay(self) -> Tracer:
        tracer = Tracer()
        for event in self.segment.events():
            tracer.feed(event)
        return tracer

    @cached_property
    def trace(self) -> Trace:
        return self._replay().trace()
