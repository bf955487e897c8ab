"""The situations that an audit tries to bring about, and how the capture shows that it did."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from kvforensics.audit import traffic
from kvforensics.audit.limits import LONGEST_PROMPT, EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import REFUSED, SERVED, AuditReply, Play
from kvforensics.audit.traffic import TrafficGenerator

_FULL = 0.85  # engines keep some pages spare


class Scenario(NamedTuple):
    name: str
    meaning: str
    play: Callable[[TrafficGenerator], Play]
    is_reached: Callable[[Observations, EngineLimits], bool]
    obstacle: Callable[[EngineLimits], str | None] = lambda limits: None  # why it cannot occur here
    required: bool = False


def _recycled(survey: Observations, limits: EngineLimits) -> bool:
    return any(pool.tally.recycled_across_tenants for pool in survey.pools)


def _page_edges(survey: Observations, limits: EngineLimits) -> bool:
    lengths = {each["prompt_length"] for group in survey.requests.values() for each in group if each["reads"]}
    return all(any({edge - 1, edge + 1} <= lengths for edge in lengths if edge % page == 0) for page in limits.pages)


def _straddled(survey: Observations, limits: EngineLimits, edge: int) -> bool:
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


def _aborted(stage: Callable[[int, int], bool]) -> Callable[[Observations, EngineLimits], bool]:
    """The stage is told from how many positions were computed, and how many the prompt has."""

    def is_reached(survey: Observations, limits: EngineLimits) -> bool:
        return any(
            each["status"] == "aborted" and stage(survey.computed[reply.ask.id], each["prompt_length"])
            for reply in survey.replies
            if reply.ask.aborts
            for each in survey.requests.get(reply.ask.id, ())
        )

    return is_reached


def _in_transfer(survey: Observations, limits: EngineLimits) -> bool:
    return any(reply.ask.aborts and reply.ask.id in survey.ended_in_transfer for reply in survey.replies)


def _full(survey: Observations, limits: EngineLimits) -> bool:
    paged = [pool for pool in survey.pools if pool.usable in limits.pools]
    return bool(survey.preempted) or any(pool.tally.peak_held >= _FULL * pool.usable for pool in paged)


def _sampled(survey: Observations, limits: EngineLimits) -> bool:
    def readers(reply: AuditReply) -> int:
        sides = Counter(tuple(each["pools"]) for each in survey.requests.get(reply.ask.id, ()) if each["reads"])
        return max(sides.values(), default=0)

    return any(1 < reply.ask.samples <= readers(reply) for reply in survey.replies)


def _reused(survey: Observations, limits: EngineLimits) -> bool:
    served = Counter(reply.ask.id for reply in survey.replies if reply.outcome == SERVED)
    return any(times > 1 and len(survey.requests.get(name, ())) > 1 for name, times in served.items())


def _rejected(survey: Observations, limits: EngineLimits) -> bool:
    return any(reply.outcome == REFUSED for reply in survey.replies)


def _served(*purposes: str) -> Callable[[Observations, EngineLimits], bool]:
    return lambda survey, limits: all(survey.with_purpose(each) for each in purposes)


def _unless(holds: Callable[[EngineLimits], object], obstacle: str) -> Callable[[EngineLimits], str | None]:
    return lambda limits: None if holds(limits) else obstacle


def _context_obstacle(limits: EngineLimits) -> str | None:
    if not limits.context:
        return "the engine states no context length"
    return f"the context is over {LONGEST_PROMPT:,} tokens" if limits.context > LONGEST_PROMPT else None


# In the order of their first tries: the pools are dirtied first, and what may take long or stop an engine comes last.
ALL = (
    Scenario("recycling", "one tenant's slots went to another", TrafficGenerator.recycling, _recycled, required=True),
    Scenario(
        "page-edges",
        "prompts ended before, at and after a page's end",
        TrafficGenerator.page_edges,
        _page_edges,
        required=True,
    ),
    Scenario(
        "shared-prefix",
        "tenants' prompts began alike",
        TrafficGenerator.shared_prefix,
        lambda survey, limits: len(survey.with_purpose(traffic.OVERLAP)) > 1,
        required=True,
    ),
    Scenario(
        "side-channel",
        "a tenant guessed another's prompt",
        TrafficGenerator.side_channel,
        _served(traffic.GUESS, traffic.MISS),
    ),
    Scenario(
        "salts",
        "one prompt came under two salts",
        TrafficGenerator.salts,
        _served(traffic.SALTED_GUESS, traffic.SALTED_OWN),
        _unless(lambda limits: limits.salts, "the engine takes no salt"),
    ),
    Scenario(
        "adapters",
        "one prompt came with and without an adapter",
        TrafficGenerator.adapters,
        _served(traffic.ADAPTED),
        _unless(lambda limits: limits.adapters, "the server lists no adapter"),
    ),
    Scenario(
        "abort-decode",
        "a request was aborted while it answered",
        TrafficGenerator.abort_decode,
        _aborted(lambda computed, prompt: computed > prompt),
        required=True,
    ),
    Scenario(
        "pool-edges",
        "prompts were just shorter and longer than a pool",
        TrafficGenerator.pool_edges,
        lambda survey, limits: all(_straddled(survey, limits, size) for size in limits.reachable_pools),
        _unless(lambda limits: limits.reachable_pools, "no prompt can outgrow a pool"),
        required=True,
    ),
    Scenario("full-pool", "a pool was 85% held, or a request was preempted", TrafficGenerator.full_pool, _full),
    Scenario(
        "abort-queued",
        "a request was aborted before it ran",
        TrafficGenerator.abort_queued,
        _aborted(lambda computed, prompt: not computed),
    ),
    Scenario(
        "abort-prefill",
        "a request was aborted between its first step and its first decode",
        TrafficGenerator.abort_prefill,
        _aborted(lambda computed, prompt: 0 < computed <= prompt),
    ),
    Scenario(
        "abort-transfer",
        "a request was aborted while it awaited its KV",
        TrafficGenerator.abort_prefill,
        _in_transfer,
        _unless(lambda limits: limits.transfers, "there is no prefill server"),
    ),
    Scenario(
        "samples",
        "one prompt had several answers",
        TrafficGenerator.samples,
        _sampled,
        _unless(lambda limits: limits.samples, "the engine gives one answer to a prompt"),
    ),
    Scenario("reused-ids", "an id was used again", TrafficGenerator.reused_ids, _reused),
    Scenario("rejected", "a request was refused", TrafficGenerator.rejected, _rejected),
    Scenario(
        "context-edges",
        "prompts were just shorter and longer than the context",
        TrafficGenerator.context_edges,
        lambda survey, limits: _straddled(survey, limits, limits.context),
        _context_obstacle,
    ),
)
NAMES = [each.name for each in ALL]
