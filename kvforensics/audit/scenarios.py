"""The situations that an audit tries to bring about, and how the capture shows that it did."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from kvforensics.audit import plays
from kvforensics.audit.asks import REFUSED, SERVED, Play, Reply
from kvforensics.audit.limits import LONGEST_PROMPT, Limits
from kvforensics.audit.plays import Plays
from kvforensics.audit.survey import Survey

_FULL = 0.85  # engines keep some pages spare


class Scenario(NamedTuple):
    name: str
    meaning: str
    play: Callable[[Plays], Play]
    is_reached: Callable[[Survey, Limits], bool]
    obstacle: Callable[[Limits], str | None] = lambda limits: None  # why it cannot occur here
    required: bool = False


def _recycled(survey: Survey, limits: Limits) -> bool:
    return any(pool.tally.recycled_across_tenants for pool in survey.pools)


def _page_edges(survey: Survey, limits: Limits) -> bool:
    lengths = {each["prompt_length"] for group in survey.requests.values() for each in group if each["reads"]}
    return all(any({edge - 1, edge + 1} <= lengths for edge in lengths if edge % page == 0) for page in limits.pages)


def _straddled(survey: Survey, limits: Limits, edge: int) -> bool:
    """A prompt that the server refuses at its door is not in the capture, so its answer stands for it."""
    lengths = [
        max((each["prompt_length"] for each in survey.requests.get(reply.ask.id, ())), default=reply.ask.length)
        for reply in survey.replies
        if reply.outcome in (SERVED, REFUSED) or reply.ask.id in survey.requests
    ]
    # A server may cut the prompt that it rejects.
    lengths += [reply.ask.length for reply in survey.replies if reply.outcome == REFUSED]
    near = limits.pages[-1] + 48
    return any(edge - near <= each <= edge for each in lengths) and any(edge < each <= edge + near for each in lengths)


def _aborted(stage: Callable[[int, int], bool]) -> Callable[[Survey, Limits], bool]:
    """The stage is told from how many positions were computed, and how many the prompt has."""

    def is_reached(survey: Survey, limits: Limits) -> bool:
        return any(
            each["status"] == "aborted" and stage(survey.computed[reply.ask.id], each["prompt_length"])
            for reply in survey.replies
            if reply.ask.aborts
            for each in survey.requests.get(reply.ask.id, ())
        )

    return is_reached


def _in_transfer(survey: Survey, limits: Limits) -> bool:
    return any(reply.ask.aborts and reply.ask.id in survey.ended_in_transfer for reply in survey.replies)


def _full(survey: Survey, limits: Limits) -> bool:
    paged = [pool for pool in survey.pools if pool.usable in limits.pools]
    return bool(survey.preempted) or any(pool.tally.peak_held >= _FULL * pool.usable for pool in paged)


def _sampled(survey: Survey, limits: Limits) -> bool:
    def readers(reply: Reply) -> int:
        sides = Counter(tuple(each["pools"]) for each in survey.requests.get(reply.ask.id, ()) if each["reads"])
        return max(sides.values(), default=0)

    return any(1 < reply.ask.samples <= readers(reply) for reply in survey.replies)


def _reused(survey: Survey, limits: Limits) -> bool:
    served = Counter(reply.ask.id for reply in survey.replies if reply.outcome == SERVED)
    return any(times > 1 and len(survey.requests.get(name, ())) > 1 for name, times in served.items())


def _rejected(survey: Survey, limits: Limits) -> bool:
    return any(reply.outcome == REFUSED for reply in survey.replies)


def _served(*purposes: str) -> Callable[[Survey, Limits], bool]:
    return lambda survey, limits: all(survey.with_purpose(each) for each in purposes)


def _unless(holds: Callable[[Limits], object], obstacle: str) -> Callable[[Limits], str | None]:
    return lambda limits: None if holds(limits) else obstacle


def _context_obstacle(limits: Limits) -> str | None:
    if not limits.context:
        return "the engine states no context length"
    return f"the context is over {LONGEST_PROMPT:,} tokens" if limits.context > LONGEST_PROMPT else None


# In the order of their first tries: the pools are dirtied first, and what may take long or stop an engine comes last.
ALL = (
    Scenario("recycling", "one tenant's slots went to another", Plays.recycling, _recycled, required=True),
    Scenario(
        "page-edges", "prompts ended before, at and after a page's end", Plays.page_edges, _page_edges, required=True
    ),
    Scenario(
        "shared-prefix",
        "tenants' prompts began alike",
        Plays.shared_prefix,
        lambda survey, limits: len(survey.with_purpose(plays.OVERLAP)) > 1,
        required=True,
    ),
    Scenario("side-channel", "a tenant guessed another's prompt", Plays.side_channel, _served(plays.GUESS, plays.MISS)),
    Scenario(
        "salts",
        "one prompt came under two salts",
        Plays.salts,
        _served(plays.SALTED_GUESS, plays.SALTED_OWN),
        _unless(lambda limits: limits.salts, "the engine takes no salt"),
    ),
    Scenario(
        "adapters",
        "one prompt came with and without an adapter",
        Plays.adapters,
        _served(plays.ADAPTED),
        _unless(lambda limits: limits.adapters, "the server lists no adapter"),
    ),
    Scenario(
        "abort-decode",
        "a request was aborted while it answered",
        Plays.abort_decode,
        _aborted(lambda computed, prompt: computed > prompt),
        required=True,
    ),
    Scenario(
        "pool-edges",
        "prompts were just shorter and longer than a pool",
        Plays.pool_edges,
        lambda survey, limits: all(_straddled(survey, limits, size) for size in limits.reachable_pools),
        _unless(lambda limits: limits.reachable_pools, "no prompt can outgrow a pool"),
        required=True,
    ),
    Scenario("full-pool", "a pool was 85% held, or a request was preempted", Plays.full_pool, _full),
    Scenario(
        "abort-queued",
        "a request was aborted before it ran",
        Plays.abort_queued,
        _aborted(lambda computed, prompt: not computed),
    ),
    Scenario(
        "abort-prefill",
        "a request was aborted between its first step and its first decode",
        Plays.abort_prefill,
        _aborted(lambda computed, prompt: 0 < computed <= prompt),
    ),
    Scenario(
        "abort-transfer",
        "a request was aborted while it awaited its KV",
        Plays.abort_prefill,
        _in_transfer,
        _unless(lambda limits: limits.transfers, "there is no prefill server"),
    ),
    Scenario(
        "samples",
        "one prompt had several answers",
        Plays.samples,
        _sampled,
        _unless(lambda limits: limits.samples, "the engine gives one answer to a prompt"),
    ),
    Scenario("reused-ids", "an id was used again", Plays.reused_ids, _reused),
    Scenario("rejected", "a request was refused", Plays.rejected, _rejected),
    Scenario(
        "context-edges",
        "prompts were just shorter and longer than the context",
        Plays.context_edges,
        lambda survey, limits: _straddled(survey, limits, limits.context),
        _context_obstacle,
    ),
)
NAMES = [each.name for each in ALL]
