"""Seeded traffic. Each method makes one play, of a few rounds."""

import math
import random
from dataclasses import replace
from typing import Any

from kvforensics.audit import slot_reuse
from kvforensics.audit.limits import LONGEST_PROMPT, EngineLimits
from kvforensics.audit.requests import MAX_AT_ONCE, TENANTS, AuditRequest, IdGenerator, Play, PromptPiece, Round
from kvforensics.audit.slot_reuse import LifeCycle

GUESS, MISS = "guess", "miss"
SALTED_GUESS, SALTED_OWN = "salted guess", "salted own"
OVERLAP, ADAPTED = "overlap", "adapted"
_ABORT_SECONDS = 0.2  # in which an engine has acted on an abort


class TrafficGenerator:
    def __init__(self, limits: EngineLimits, names: IdGenerator, seed: int) -> None:
        self._limits, self._names, self._chance = limits, names, random.Random(seed)
        self._page = limits.pages[-1]
        self._long_answer = min(limits.room - limits.short, max(2 * self._page + 8, 48))

    def _tenants(self) -> list[str]:
        return self._chance.sample(TENANTS, len(TENANTS))

    def _piece(self, tenant: str, length: int) -> PromptPiece:
        return PromptPiece(self._names.seed(), max(1, length), tenant)

    def _ask(
        self, tenant: str, length: int, new: int = 4, after: PromptPiece | None = None, **more: Any
    ) -> AuditRequest:
        """`length` is that of its own text, which comes `after` what it has in common with others."""
        pieces = ([after] if after else []) + ([self._piece(tenant, length)] if length or not after else [])
        return AuditRequest(self._names.id(tenant), new, tuple(pieces), **more)

    def _ordinary(self, tenant: str | None = None, **more: Any) -> AuditRequest:
        length = self._chance.randint(self._limits.short // 2, self._limits.short)
        return self._ask(tenant or self._chance.choice(TENANTS), length, **more)

    def _prefix(self, tenant: str) -> PromptPiece:
        """It may end within a page, whose key must then differ."""
        return self._piece(tenant, self._chance.randint(self._limits.short // 2, self._limits.short - 4))

    def recycling(self) -> Play:
        """About as much text as the largest pool holds, where a few rounds can send that."""
        pool = self._limits.pools[-1]
        length = min(self._limits.room // 2, max(self._limits.short, pool // 8))
        at_once = max(2, min(MAX_AT_ONCE, self._limits.pools[0] // length // 2))
        rounds = min(4, math.ceil(1.3 * pool / (length * at_once)))
        tenants = self._tenants()
        return [[self._ask(tenants[turn], length - each % 8) for each in range(at_once)] for turn in range(rounds)]

    def page_edges(self) -> Play:
        page = self._chance.choice(self._limits.pages)
        pages = self._chance.randint(1, max(1, self._limits.short // page))
        edge = min(max(pages * page, 4), self._limits.room - 4)
        asks = [self._ask(tenant, edge + step) for tenant, step in zip(self._tenants(), (-1, 0, 1), strict=False)]
        again = replace(asks[1], id=self._names.id(self._chance.choice(TENANTS)))  # a hit on all of a prompt
        return [asks, [again, self._ask(self._chance.choice(TENANTS), 1)]]

    def _around(self, edge: int) -> Play:
        """Each follows another tenant's request, so that there is KV to inherit. The quick refusals come first."""
        page, play = self._page, []
        for step in (page + self._chance.randint(1, 40), 1, 0, -self._chance.randint(1, 6), -page - 8):
            first, second, *_ = self._tenants()
            play += [[self._ordinary(first)], [self._ask(second, min(edge + step, LONGEST_PROMPT), new=3)]]
        return play

    def pool_edges(self) -> Play:
        return [each for size in self._limits.reachable_pools for each in self._around(size)]

    def context_edges(self) -> Play:
        return self._around(self._limits.context)

    def _crowd(self) -> Round:
        """Their prompts fit into a pool together, and their answers do not."""
        pool, new = self._chance.choice(self._limits.pools), self._long_answer
        longest = self._limits.room - new
        count = min(MAX_AT_ONCE, max(self._chance.randint(3, 6), math.ceil(pool / max(1, longest))))
        length = max(2, min(longest, pool // count - self._chance.randint(self._page, max(self._page, new - 8))))
        return [self._ask(TENANTS[each % len(TENANTS)], length, new) for each in range(count)]

    def full_pool(self) -> Play:
        return [[*self._crowd()[: MAX_AT_ONCE - 1], self._ordinary(joins_after_chunks=4)], [self._ordinary()]]

    def _aborted_in_crowd(self, length: int, longest_wait: float) -> Play:
        waits = [round(longest_wait * self._chance.random() ** 2 + 0.02, 3) for _ in range(4)]
        crowd = self._crowd()[: MAX_AT_ONCE - len(waits)]
        late = [
            self._ask(self._chance.choice(TENANTS), length, 8, delay=0.1, abort_after_seconds=each) for each in waits
        ]
        return [crowd + late, [self._ordinary()]]

    def abort_queued(self) -> Play:
        return self._aborted_in_crowd(self._limits.room // 2, 0.3)

    def abort_prefill(self) -> Play:
        """How long a prefill takes is not known, so the wait is anything from milliseconds to a second."""
        length, play = min(self._limits.room - 16, 1 << 15), []
        for _ in range(4):
            first, second, *_ = self._tenants()
            seconds = round(10 ** self._chance.uniform(-2.3, 0), 4)
            play.append(
                [self._ask(first, length, 8, abort_after_seconds=seconds), self._ordinary(second, delay=seconds)]
            )
        return play

    def abort_decode(self) -> Play:
        first, second, third, _ = self._tenants()
        aborted = self._ordinary(first, new=self._long_answer, abort_after_chunks=self._chance.randint(1, 5))
        return [[aborted, self._ordinary(second, new=12)], [self._ordinary(third, delay=_ABORT_SECONDS)]]

    def shared_prefix(self) -> Play:
        first, second, third, _ = self._tenants()
        prefix = self._prefix(first)
        opener = self._ask(
            first, self._page, min(24, self._limits.room - prefix.length - self._page), prefix, purpose=OVERLAP
        )
        together = [opener, self._ask(second, self._page, 4, prefix, joins_after_chunks=2, purpose=OVERLAP)]
        near_miss = self._ask(third, self._page, 4, prefix._replace(length=prefix.length - self._page // 2))
        return [together, [near_miss], [self._ask(first, 4, follows=opener.id)]]

    def _guessing(self, *salts: str | None) -> tuple[AuditRequest, AuditRequest, AuditRequest]:
        """An owner's secret, another tenant's guess at it, and the owner's own return to it."""
        owner, guesser, *_ = self._tenants()
        secret = self._piece(owner, min(self._limits.room // 2, max(self._limits.short, 1024)))
        first, second = salts or (None, None)
        return (
            self._ask(owner, 2, 1, secret, salt=first),
            self._ask(guesser, 2, 1, secret, salt=second, purpose=SALTED_GUESS if salts else GUESS),
            self._ask(owner, 2, 1, secret, salt=first, purpose=SALTED_OWN),
        )

    def side_channel(self) -> Play:
        play = []
        for _ in range(3):
            secret, guess, _ = self._guessing()
            play += [[secret], [guess], [self._ask(self._chance.choice(TENANTS), guess.length, 1, purpose=MISS)]]
        return play

    def salts(self) -> Play:
        secret, guess, own = self._guessing(f"salt-{self._names.seed()}", f"salt-{self._names.seed()}")
        return [[secret], [own], [guess]]

    def samples(self) -> Play:
        first, second, *_ = self._tenants()
        return [[self._ordinary(first, new=6, samples=self._chance.randint(2, 3)), self._ordinary(second)]]

    def adapters(self) -> Play:
        """One prompt gives other KV under each."""
        chosen = [None, *self._chance.sample(self._limits.adapters, min(2, len(self._limits.adapters)))]
        self._chance.shuffle(chosen)
        tenants = self._tenants()
        prefix = self._prefix(tenants[0])
        return [
            [self._ask(tenant, 4, 4, prefix, adapter=adapter, purpose=ADAPTED if adapter else "")]
            for tenant, adapter in zip(tenants, chosen, strict=False)
        ]

    def reused_ids(self) -> Play:
        """After the first has ended, and while it runs."""
        first = self._ordinary(new=16)
        second, third = (replace(self._ordinary(), id=first.id) for _ in range(2))
        return [[first], [replace(second, new=16), replace(third, joins_after_chunks=1)]]

    def rejected(self) -> Play:
        too_many = 2 * max(self._limits.context, self._limits.pools[-1])
        empty = replace(self._ordinary(), pieces=(), prompt="")
        # An engine may take the last one, and cut its answer short.
        wrong = [self._ordinary(new=-1), empty, self._ordinary(new=too_many, abort_after_chunks=4)]
        return [[each, self._ordinary()] for each in wrong]

    def towards(self, cycle: LifeCycle) -> Play:
        """An owner that ends as the cycle says, a partner for its slots, and then others to take them."""
        first, second, *_ = self._tenants()
        prefix, preempted = self._prefix(first), cycle.ending == slot_reuse.PREEMPTED
        chunks = self._chance.randint(4, 8) + self._page * (cycle.content == slot_reuse.ANSWER)
        new = (
            self._long_answer
            if cycle.ending != slot_reuse.FINISHED or cycle.sharing == slot_reuse.SHARED
            else self._page + 4
        )
        new = min(new, self._limits.room - prefix.length - 8)
        owner = self._ask(
            first, 0, new, prefix, abort_after_chunks=chunks if cycle.ending == slot_reuse.ABORTED else None
        )
        if cycle.content == slot_reuse.UNWRITTEN and cycle.ending == slot_reuse.ABORTED and self._chance.random() < 0.5:
            return self.abort_prefill() + self.recycling()
        if cycle.content != slot_reuse.ANSWER:
            partner = self._ask(second, 4, 4, prefix)
        elif cycle.sharing == slot_reuse.CACHED and cycle.ending == slot_reuse.FINISHED:
            partner = self._ask(second, 4, follows=owner.id)
        else:  # the same prompt has the same answer, whose KV an engine may keep once
            partner = self._ask(second, 0, new, prefix)
        # Engines preempt the request that came last.
        rounds = [[replace(owner, delay=0.05), *self._crowd()[: MAX_AT_ONCE - 2]] if preempted else [owner]]
        if cycle.sharing == slot_reuse.SHARED:
            rounds[0].append(replace(partner, joins_after_chunks=1))
        elif cycle.sharing == slot_reuse.CACHED:
            rounds.append([partner])
        return rounds + self.recycling()
