"""Which of a tenant's requests had sent some text by the time that it was read.

Thousands of findings may read one prefix that thousands of requests sent. So the findings share one list of these
requests, and nothing here goes through all of it for each finding.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvforensics.analysis.results import Finding, Request
from kvforensics.events.model import MAX_POSITION
from kvforensics.events.runs import Array


class Senders:
    """One tenant's requests that all had the same stretch of text, in order of arrival."""

    def __init__(self, tenant: str | None, requests: list[Request]) -> None:
        self.tenant = tenant
        self.requests = sorted(requests, key=lambda request: (request.arrived or 0, request.number))
        self.by_number = {request.number: request for request in self.requests}
        self._with_times = sum(bool(request.arrived) for request in requests)
        self._numbers_rise = list(self.by_number) == sorted(self.by_number)

    def rest_came_later(self, request: Request, finding: Finding) -> bool:
        """Whether this request and all after it are of the reader's tenant, and arrived after the read."""
        if self.tenant is None or self.tenant != finding.reader.tenant or not _arrived_after_read(request, finding):
            return False
        if finding.first_read.time and self._with_times:
            return self._with_times == len(self.requests)
        return self._numbers_rise


def _arrived_after_read(request: Request, finding: Finding) -> bool:
    """Where timestamps are missing or equal, the order of arrival decides."""
    read_at = finding.first_read.time
    if request.number == finding.reader_number:
        return False
    if read_at and request.arrived and request.arrived != read_at:
        return request.arrived > read_at
    return request.number > finding.reader_number


def _length_before_read(request: Request, finding: Finding) -> int:
    """Leaves out text that the reader's tenant sent or generated after the read: it may have learnt it from that."""
    same_tenant = request.tenant is not None and request.tenant == finding.reader.tenant
    if not (same_tenant or request.number == finding.reader_number) or request.number == finding.writer_number:
        return MAX_POSITION
    if _arrived_after_read(request, finding):
        return 0
    was_running = not request.ended or request.ended >= (finding.first_read.time or 0)
    return request.prompt_length if was_running else MAX_POSITION


class SentText(NamedTuple):
    """Some of the writer's positions that a finding read, and one tenant's requests that had that text."""

    finding: Finding
    positions: Array  # ascending
    senders: Senders

    def tokens_of(self, number: int) -> int:
        """How many of the positions this request had before the read."""
        request = self.senders.by_number.get(number)
        length = _length_before_read(request, self.finding) if request else 0
        if length > self.positions.item(-1):
            return len(self.positions)
        return int(self.positions.searchsorted(length))

    def counts(self) -> Iterator[tuple[int, int]]:
        """Each request that had any of the positions before the read, and how many. The reader may come twice."""
        for request in self.senders.requests:
            if self.senders.rest_came_later(request, self.finding):
                break
            if tokens := self.tokens_of(request.number):
                yield request.number, tokens
        if tokens := self.tokens_of(self.finding.reader_number):
            yield self.finding.reader_number, tokens


def all_senders(texts: Iterable[SentText]) -> set[int]:
    """The requests that had any of these texts before it was read."""
    found = set()
    undecided: dict[Senders, deque[Request]] = {}
    for text in texts:
        if text.senders not in undecided:
            undecided[text.senders] = deque(text.senders.requests)
        queue = undecided[text.senders]
        passed_over = []
        while queue and not text.senders.rest_came_later(queue[0], text.finding):
            request = queue.popleft()
            if text.tokens_of(request.number):
                found.add(request.number)
            else:
                passed_over.append(request)
        queue.extendleft(reversed(passed_over))
        if text.tokens_of(text.finding.reader_number):
            found.add(text.finding.reader_number)
    return found
