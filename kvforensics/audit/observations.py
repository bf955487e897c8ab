"""What the capture shows of the audit's requests. A scenario counts only if it is seen there, not when it is sent."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Request
from kvforensics.audit import slot_reuse
from kvforensics.audit.prompt_kv import PromptKV, PromptKVTracker
from kvforensics.audit.requests import SCREENED, SERVED, TENANTS, AuditReply, audit_id_in, tenant_of
from kvforensics.events.model import Record


class ObservedPool(NamedTuple):
    name: str
    usable_slots: int
    counts: slot_reuse.PoolCounts


def usable_slots(pool_info: Record) -> int:
    return int(pool_info.get("usable_slots") or pool_info["slots"])


def match_requests(analysis: Analysis, replies: list[AuditReply]) -> dict[int, str]:
    """For each recorded request that is one of these, by its number: the id that we sent."""
    sent = {reply.request.id for reply in replies}
    return {number: sent_id for number, sent_id in audit_ids(analysis).items() if sent_id in sent}


def audit_ids(analysis: Analysis) -> dict[int, str]:
    """An engine that gives a request an id of its own keeps ours as an alias."""
    found = {
        request.number: next(filter(None, map(audit_id_in, analysis.index.ids(request))), None)
        for request in analysis.requests
    }
    return {number: sent_id for number, sent_id in found.items() if sent_id}


class Observations:
    """Requests are keyed by the id that we sent."""

    def __init__(self, analysis: Analysis, replies: list[AuditReply]) -> None:
        self.analysis = analysis
        self.replies = replies
        self.requests: dict[str, list[Request]] = {}  # one for each sample, and each side of a transfer
        self.cycles: Counter[slot_reuse.LifeCycle] = Counter()
        self.pools: list[ObservedPool] = []
        self.hits: Counter[str] = Counter()  # tokens
        self.computed: Counter[str] = Counter()  # positions
        self.preempted: set[str] = set()
        self.ended_in_transfer: set[str] = set()
        ids = match_requests(analysis, replies)
        by_id = {reply.request.id: reply.request for reply in replies}
        self.sent = {number: by_id[sent_id] for number, sent_id in ids.items()}  # by the capture's numbers
        tested = {reply.request.id for reply in replies if reply.request.trial or reply.request.purpose == SCREENED}
        self.prompt_kv = {sent_id: PromptKV() for sent_id in tested.intersection(ids.values())}
        for request in analysis.requests:
            if request.number in ids:
                self.requests.setdefault(ids[request.number], []).append(request)
        for stream in analysis.streams:
            numbers = [analysis.index.canonical(number + stream.offset) for number in stream.results.requests]
            self._add_stream(stream, ["", *(ids.get(number, "") for number in numbers)])

    def _add_stream(self, stream: CheckedStream, ids: list[str]) -> None:
        """`ids` is indexed by the stream's request numbers, and has "" for those that are not ours."""
        tenants = np.array([TENANTS.index(tenant_of(sent_id)) + 1 if sent_id else 0 for sent_id in ids])
        # A score is an engine request for each of its texts, of which our prompt is the longest.
        followed = {
            number: self.prompt_kv[ids[number]]
            for number, request in stream.results.requests.items()
            if ids[number] in self.prompt_kv
            and request.prompt_length == max(each.prompt_length for each in self.requests[ids[number]])
        }
        tracker = PromptKVTracker(stream, followed)
        stats = slot_reuse.observe(stream, tenants, tracker.feed)
        tracker.finish()
        self.cycles += stats.cycles
        for pool, counts in stats.pool_counts.items():
            self.pools.append(
                ObservedPool(stream.pool_names[pool], usable_slots(stream.results.pools[pool].info), counts)
            )
        for by_id, by_number in ((self.hits, stats.hits), (self.computed, stats.computed)):
            for number, tokens in by_number.items():
                by_id[ids[number]] = max(by_id[ids[number]], tokens)
        self.preempted |= {ids[number] for number in stats.preempted} - {""}
        self.ended_in_transfer |= {ids[number] for number in stats.ended_in_transfer}

    def recorded(self, reply: AuditReply) -> list[Request]:
        return self.requests.get(reply.request.id, [])

    def with_purpose(self, *purposes: str) -> list[AuditReply]:
        """Only those that were served and recorded."""
        served = [reply for reply in self.replies if reply.outcome == SERVED and self.recorded(reply)]
        return [reply for reply in served if reply.request.purpose in purposes]
