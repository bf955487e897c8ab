"""What the capture shows of the audit's asks. What was sent proves nothing until it is seen there."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from kvforensics.analysis.capture import Capture
from kvforensics.audit import lives
from kvforensics.audit.asks import SERVED, TENANTS, Reply, id_in, serial, tenant_of
from kvforensics.audit.lives import Cycle, Tally
from kvforensics.events.model import Record


class PoolSeen(NamedTuple):
    name: str
    info: Record
    tally: Tally

    @property
    def usable(self) -> int:
        return usable(self.info)


def usable(pool: Record) -> int:
    return int(pool.get("usable_slots") or pool["slots"])


def attribute(capture: Capture, replies: list[Reply]) -> dict[int, str]:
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


class Survey:
    def __init__(self, capture: Capture, replies: list[Reply]) -> None:
        self.capture, self.replies = capture, replies
        self.ids = attribute(capture, replies)
        self.requests: dict[str, list[Record]] = defaultdict(list)  # sides and samples, by ask
        for each in capture._requests:
            if each["number"] in self.ids:
                self.requests[self.ids[each["number"]]].append(each)
        self.cycles: Counter[Cycle] = Counter()
        self.pools: list[PoolSeen] = []
        self.hits: Counter[str] = Counter()
        self.computed: Counter[str] = Counter()
        self.preempted: set[str] = set()
        self.ended_in_transfer: set[str] = set()
        for part in capture._parts:
            ids = ["", *(self.ids.get(capture._ranks.lead(each + part.offset), "") for each in part.results.requests)]
            seen = lives.observe(part, np.array([_tenant_number(each) for each in ids]))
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

    def with_purpose(self, *purposes: str) -> list[Reply]:
        """Those that were served, and seen to be."""
        chosen = [each for each in self.replies if each.ask.purpose in purposes]
        return [each for each in chosen if each.outcome == SERVED and each.ask.id in self.requests]

    def unrecorded(self) -> list[Reply]:
        return [each for each in self.replies if each.outcome == SERVED and each.ask.id not in self.requests]


def _tenant_number(ask_id: str) -> int:
    return TENANTS.index(tenant_of(ask_id)) + 1 if ask_id else 0
