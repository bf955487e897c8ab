"""Seeded traffic. Each public method returns a few rounds of requests that aim at one scenario."""

import math
import random
from collections import Counter
from dataclasses import replace
from typing import Any

from kvforensics.audit import slot_reuse
from kvforensics.audit.api import dialects
from kvforensics.audit.limits import LONGEST_PROMPT, SMALL_POOL, EngineLimits
from kvforensics.audit.requests import MAX_CONCURRENT, TENANTS, AuditRequest, IdGenerator, PromptPiece, Round, Traffic

# A request's purpose, by which the isolation sheet finds it again.
GUESS = "guess"  # a right guess at another tenant's prompt
MISS = "miss"  # a wrong guess of the same length
SALTED_GUESS = "salted guess"  # a right guess, under another salt
SALTED_OWN = "salted own"  # a tenant's own prompt again, under its own salt
OVERLAP = "overlap"  # runs beside another tenant's request with the same prefix
ADAPTED = "adapted"  # has a LoRA adapter

ABORT_SECONDS = 0.2  # after which an engine has acted on an abort
_RECYCLING_CONCURRENCY = 32
_LONGEST_FILLER = 4096  # attention makes a longer prompt cost more for each token
_PREFILL_TOKENS_PER_STEP = 1024  # fewer than the engines' defaults


class TrafficGenerator:
    def __init__(self, limits: EngineLimits, ids: IdGenerator, seed: int) -> None:
        self.limits = limits
        self.ids = ids
        self.random = random.Random(seed)
        self._tries: Counter[str] = Counter()
        self._page = limits.page_sizes[-1]
        self._max_length = limits.max_length
        self._usual_length = limits.usual_length
        self.long_answer = min(self._max_length - self._usual_length, max(2 * self._page + 8, 48))

    def tries(self, name: str) -> int:
        """How often it was asked before, for a scenario whose variants take turns."""
        self._tries[name] += 1
        return self._tries[name] - 1

    def action(self, action: str, **fields: Any) -> AuditRequest:
        return AuditRequest(self.ids.request_id(TENANTS[0]), 0, action=action, **fields)

    def _tenant(self) -> str:
        return self.random.choice(TENANTS)

    def shuffled_tenants(self) -> list[str]:
        return self.random.sample(TENANTS, len(TENANTS))

    def piece(self, tenant: str, length: int) -> PromptPiece:
        return PromptPiece(self.ids.prompt_seed(), max(1, length), tenant)

    def request(
        self, tenant: str, length: int, max_tokens: int = 4, prefix: PromptPiece | None = None, **fields: Any
    ) -> AuditRequest:
        """Its prompt is `prefix`, then `length` tokens that no other request has."""
        pieces = [prefix] if prefix else []
        if length or not prefix:
            pieces.append(self.piece(tenant, length))
        return AuditRequest(self.ids.request_id(tenant), max_tokens, tuple(pieces), **fields)

    def ordinary(self, tenant: str | None = None, **fields: Any) -> AuditRequest:
        length = self.random.randint(self._usual_length // 2, self._usual_length)
        return self.request(tenant or self._tenant(), length, **fields)

    def prefix(self, tenant: str) -> PromptPiece:
        """A prefix for requests to share. It may end inside a page, which the engine must then not share."""
        return self.piece(tenant, self.random.randint(self._usual_length // 2, self._usual_length - 4))

    def recycling(self) -> Traffic:
        """Somewhat more tokens than the largest pool holds, as far as there is time for them."""
        largest = self.limits.pool_sizes[-1]
        tokens = min(1.3 * largest, self.limits.token_budget)
        length = min(self._max_length // 2, max(self._usual_length, int(tokens) // 10), _LONGEST_FILLER)
        concurrent = max(2, min(_RECYCLING_CONCURRENCY, int(min(self.limits.pool_sizes[0], tokens)) // length // 2))
        tenants = self.shuffled_tenants()
        return [
            [self.request(tenants[number % len(tenants)], length - index % 8) for index in range(concurrent)]
            for number in range(math.ceil(tokens / (length * concurrent)))
        ]

    def _quick_recycling(self) -> Traffic:
        """A large pool is recycled by the traffic as a whole."""
        return self.recycling() if self.limits.pool_sizes[-1] <= SMALL_POOL else []

    def page_edges(self) -> Traffic:
        page = self.random.choice(self.limits.page_sizes)
        pages = self.random.randint(1, max(1, self._usual_length // page))
        edge = min(max(pages * page, 4), self._max_length - 4)
        tenants = self.shuffled_tenants()
        around = [self.request(tenant, edge + offset) for tenant, offset in zip(tenants, (-1, 0, 1), strict=False)]
        full_hit = replace(around[1], id=self.ids.request_id(self._tenant()))
        return [around, [full_hit, self.request(self._tenant(), 1)]]

    def _around(self, edge: int) -> Traffic:
        """Prompts of about this length, longest first. Each follows another tenant's, so that old KV is in the pool."""
        traffic = []
        for offset in (self._page + self.random.randint(1, 40), 1, 0, -self.random.randint(1, 6), -self._page - 8):
            first, second, *_ = self.shuffled_tenants()
            traffic.append([self.ordinary(first)])
            traffic.append([self.request(second, min(edge + offset, LONGEST_PROMPT), max_tokens=3)])
        return traffic

    def pool_edges(self) -> Traffic:
        return [requests for size in self.limits.pools_below_context for requests in self._around(size)]

    def context_edges(self) -> Traffic:
        return self._around(self.limits.context_length)

    def _pool_overflow(self) -> Round:
        """Requests whose prompts fit into a pool together, and whose answers do not."""
        pool = self.random.choice(self.limits.pool_sizes)
        # The first must still be answering when the last has been prefilled.
        answer = max(self.long_answer, min(self._max_length // 2, pool // _PREFILL_TOKENS_PER_STEP))
        longest = self._max_length - answer
        count = min(MAX_CONCURRENT, max(self.random.randint(3, 6), math.ceil(pool / max(1, longest))))
        spare = self.random.randint(self._page, max(self._page, self.long_answer - 8))
        length = max(2, min(longest, pool // count - spare))
        return [self.request(TENANTS[index % len(TENANTS)], length, answer) for index in range(count)]

    def _quick_overflow(self) -> Round:
        """Empty if there is no time to fill the pool."""
        return self._pool_overflow() if self.limits.pool_sizes[-1] <= self.limits.token_budget else []

    def full_pool(self) -> Traffic:
        overflow = self._pool_overflow()[: MAX_CONCURRENT - 1]
        return [[*overflow, self.ordinary(joins_after_chunks=4)], [self.ordinary()]]

    def preemption(self) -> Traffic:
        """SGLang admits a request if 70% of its answer fits, or all of it under `ignore_eos`."""
        if self.limits.dialect is not dialects.SGLANG:
            return self.full_pool()
        pool = self.limits.pool_sizes[-1]
        count = min(MAX_CONCURRENT, max(3, math.ceil(pool / (0.9 * self._max_length))))
        share = min(pool // count, self._max_length * 9 // 10)
        answer = min(share * 2 // 3, max(16 * self._page, 64, pool // _PREFILL_TOKENS_PER_STEP))
        length = share - int(answer * self.random.uniform(0.85, 0.95))
        fields = {"ignore_eos": False, "min_tokens": answer}
        return [[self.request(self._tenant(), length, answer, fields=fields) for _ in range(count)], [self.ordinary()]]

    def abort_queued(self) -> Traffic:
        waits = [round(0.3 * self.random.random() ** 2 + 0.02, 3) for _ in range(4)]
        overflow = self._quick_overflow()[: MAX_CONCURRENT - len(waits)]
        length = self._max_length // 2
        queued = [self.request(self._tenant(), length, 8, delay=0.1, abort_after_seconds=wait) for wait in waits]
        return [overflow + queued, [self.ordinary()]]

    def abort_prefill(self) -> Traffic:
        """How long a prefill takes is not known, so the abort comes after anything from milliseconds to a second."""
        length = min(self._max_length - 16, 1 << 15)
        traffic = []
        for _ in range(4):
            first, second, *_ = self.shuffled_tenants()
            seconds = round(10 ** self.random.uniform(-2.3, 0), 4)
            aborted = self.request(first, length, 8, abort_after_seconds=seconds)
            traffic.append([aborted, self.ordinary(second, delay=seconds)])
        return traffic

    def abort_decode(self) -> Traffic:
        first, second, third, _ = self.shuffled_tenants()
        aborted = self.ordinary(first, max_tokens=self.long_answer, abort_after_chunks=self.random.randint(1, 5))
        return [[aborted, self.ordinary(second, max_tokens=12)], [self.ordinary(third, delay=ABORT_SECONDS)]]

    def shared_prefix(self) -> Traffic:
        first, second, third, _ = self.shuffled_tenants()
        prefix = self.prefix(first)
        max_tokens = min(24, self._max_length - prefix.length - self._page)
        owner = self.request(first, self._page, max_tokens, prefix, purpose=OVERLAP)
        sharer = self.request(second, self._page, 4, prefix, joins_after_chunks=2, purpose=OVERLAP)
        near_miss = self.request(third, self._page, 4, prefix._replace(length=prefix.length - self._page // 2))
        return [[owner, sharer], [near_miss], [self.request(first, 4, follows=owner.id)]]

    def _secret_and_guess(
        self, owner_salt: str | None = None, guesser_salt: str | None = None
    ) -> tuple[AuditRequest, AuditRequest, AuditRequest]:
        """A tenant's secret prompt, another tenant's right guess at it, and the first tenant's repeat of it."""
        owner, guesser, *_ = self.shuffled_tenants()
        secret = self.piece(owner, min(self._max_length // 2, max(self._usual_length, 1024)))
        return (
            self.request(owner, 2, 4, secret, salt=owner_salt),  # so that a long prompt is decoded early in an audit
            self.request(guesser, 2, 1, secret, salt=guesser_salt, purpose=SALTED_GUESS if guesser_salt else GUESS),
            self.request(owner, 2, 1, secret, salt=owner_salt, purpose=SALTED_OWN),
        )

    def side_channel(self) -> Traffic:
        traffic = []
        for _ in range(3):
            secret, guess, _ = self._secret_and_guess()
            traffic += [[secret], [guess], [self.request(self._tenant(), guess.length, 1, purpose=MISS)]]
        return traffic

    def salts(self) -> Traffic:
        salts = [f"salt-{self.ids.prompt_seed()}" for _ in range(2)]
        secret, guess, repeat = self._secret_and_guess(*salts)
        return [[secret], [repeat], [guess]]

    def samples(self) -> Traffic:
        first, second, *_ = self.shuffled_tenants()
        return [[self.ordinary(first, max_tokens=6, samples=self.random.randint(2, 3)), self.ordinary(second)]]

    def adapters(self) -> Traffic:
        """The same prompt has different KV under each adapter."""
        adapters = [None, *self.random.sample(self.limits.adapters, min(2, len(self.limits.adapters)))]
        self.random.shuffle(adapters)
        tenants = self.shuffled_tenants()
        prefix = self.prefix(tenants[0])
        return [
            [self.request(tenant, 4, 4, prefix, adapter=adapter, purpose=ADAPTED if adapter else "")]
            for tenant, adapter in zip(tenants, adapters, strict=False)
        ]

    def reused_ids(self) -> Traffic:
        """One id is used again after its request has ended, and once more while that second request runs."""
        first = self.ordinary(max_tokens=16)
        second = replace(self.ordinary(max_tokens=16), id=first.id)
        third = replace(self.ordinary(joins_after_chunks=1), id=first.id)
        return [[first], [second, third]]

    def rejected(self) -> Traffic:
        empty = replace(self.ordinary(), pieces=(), prompt="")
        negative = self.ordinary(max_tokens=-1)
        # An engine may accept this one and cap its answer, so it is aborted early.
        too_many = 2 * max(self.limits.context_length, self.limits.pool_sizes[-1])
        overlong = self.ordinary(max_tokens=too_many, abort_after_chunks=4)
        return [[invalid, self.ordinary()] for invalid in (negative, empty, overlong)]

    def life_cycle(self, cycle: slot_reuse.LifeCycle) -> Traffic:
        """An owner that ends as the cycle says, a request that shares its slots, and then others that reuse them."""
        first, second, *_ = self.shuffled_tenants()
        prefix = self.prefix(first)
        chunks = self.random.randint(4, 8)
        if cycle.content == slot_reuse.ANSWER:
            chunks += self._page
        runs_long = cycle.ending != slot_reuse.FINISHED or cycle.sharing == slot_reuse.SHARED
        max_tokens = min(self.long_answer if runs_long else self._page + 4, self._max_length - prefix.length - 8)
        aborts = cycle.ending == slot_reuse.ABORTED
        owner = self.request(first, 0, max_tokens, prefix, abort_after_chunks=chunks if aborts else None)
        if cycle.content == slot_reuse.UNWRITTEN and aborts and self.random.random() < 0.5:
            return self.abort_prefill() + self._quick_recycling()
        if cycle.content != slot_reuse.ANSWER:
            sharer = self.request(second, 4, 4, prefix)
        elif cycle.sharing == slot_reuse.CACHED and cycle.ending == slot_reuse.FINISHED:
            sharer = self.request(second, 4, follows=owner.id)
        else:  # the same prompt gets the same answer, whose KV an engine may keep only once
            sharer = self.request(second, 0, max_tokens, prefix)
        traffic = [[owner]]
        if cycle.ending == slot_reuse.PREEMPTED:  # engines preempt the request that came last
            traffic = [[replace(owner, delay=0.05), *self._pool_overflow()[: MAX_CONCURRENT - 2]]]
        if cycle.sharing == slot_reuse.SHARED:
            traffic[0].append(replace(sharer, joins_after_chunks=1))
        elif cycle.sharing == slot_reuse.CACHED:
            traffic.append([sharer])
        return traffic + self._quick_recycling()
