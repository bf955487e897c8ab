"""What the capture shows of the audit's asks. What was sent proves nothing until it is seen there."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.capture import Capture
from kvforensics.audit import slot_reuse
from kvforensics.audit.requests import SERVED, TENANTS, AuditReply, id_in, serial, tenant_of
from kvforensics.audit.slot_reuse import LifeCycle, PoolCounts
from kvforensics.events.model import Record


class PoolSeen(NamedTuple):
    name: str
    info: Record
    tally: PoolCounts

    @property
    def usable(self) -> int:
        return usable(self.info)


def usable(pool: Record) -> int:
    return int(pool.get("usable_slots") or pool["slots"])


def match_requests(capture: Capture, replies: list[AuditReply]) -> dict[int, str]:
    """The ask that each request stands for, by its number.

    SGLang gives samples ids of its own. They are known by their length, and by the asks that came just before them.
    """
    sent, sampled = {reply.ask.id for reply in replies}, defaultdict(list)
    for reply in (each for each in replies if each.ask.samples > 1):
        sampled[reply.prompt_tokens or reply.ask.length].append(reply.ask.id)
    ids, latest = {}, 0
    for request in sorted(capture._requests, key=lambda each: each["arrived"] or 0):
        if name := id_in(request["request"]):
            latest = serial(name)
        elif alike := sampled.get(request["prompt_length"]):
            name = min((abs(serial(each) - latest), each) for each in alike)[1]
        if name and name in sent:
            ids[request["number"]] = name
    return ids


class Observations:
    def __init__(self, capture: Capture, replies: list[AuditReply]) -> None:
        self.capture, self.replies = capture, replies
        self.ids = match_requests(capture, replies)
        self.requests: dict[str, list[Record]] = defaultdict(list)  # sides and samples, by ask
        for each in capture._requests:
            if each["number"] in self.ids:
                self.requests[self.ids[each["number"]]].append(each)
        self.cycles: Counter[LifeCycle] = Counter()
        self.pools: list[PoolSeen] = []
        self.hits: Counter[str] = Counter()
        self.computed: Counter[str] = Counter()
        self.preempted: set[str] = set()
        self.ended_in_transfer: set[str] = set()
        for part in capture._parts:
            ids = [
                "",
                *(self.ids.get(capture._ranks.canonical(each + part.offset), "") for each in part.results.requests),
            ]
            seen = slot_reuse.observe(part, np.array([_tenant_number(each) for each in ids]))
            self.cycles += seen.cycles
            self.pools += [
                PoolSeen(part.pool_names[number], part.results.pools[number].info, tally)
                for number, tally in seen.tallies.items()
            ]
            for most, by_number in ((self.hits, seen.hits), (self.computed, seen.computed)):
                for number, tokens in by_number.items():
                    most[ids[number]] = max(most[ids[number]], tokens)
            self.preempted |= {ids[each] for each in seen.preempted} - {""}
            self.ended_in_transfer |= {ids[each] for each in seen.ended_in_transfer}

    def with_purpose(self, *purposes: str) -> list[AuditReply]:
        """Those that were served, and seen to be."""
        chosen = [each for each in self.replies if each.ask.purpose in purposes]
        return [each for each in chosen if each.outcome == SERVED and each.ask.id in self.requests]

    def unrecorded(self) -> list[AuditReply]:
        return [each for each in self.replies if each.outcome == SERVED and each.ask.id not in self.requests]


def _tenant_number(ask_id: str) -> int:
    return TENANTS.index(tenant_of(ask_id)) + 1 if ask_id else 0
