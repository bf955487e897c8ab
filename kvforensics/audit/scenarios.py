"""The situations that an audit tries to cause, and how the capture shows that each occurred."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from kvforensics.audit import traffic
from kvforensics.audit.limits import LONGEST_PROMPT, EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import REFUSED, SERVED, AuditReply, Traffic, served_ids
from kvforensics.audit.traffic import TrafficGenerator

_FULL = 0.85  # engines keep some pages spare

IsReached = Callable[[Observations, EngineLimits], bool]


class Scenario(NamedTuple):
    name: str
    meaning: str
    generate: Callable[[TrafficGenerator], Traffic]
    is_reached: IsReached
    obstacle: Callable[[EngineLimits], str | None] = lambda limits: None  # why it cannot occur on this engine
    required: bool = False


def _covers_page_edges(observed: Observations, limits: EngineLimits) -> bool:
    lengths = {request.prompt_length for group in observed.requests.values() for request in group if request.reads}
    edges = [length for length in lengths if {length - 1, length + 1} <= lengths]
    return all(any(edge % page == 0 for edge in edges) for page in limits.page_sizes)


def _covers_edge(observed: Observations, limits: EngineLimits, edge: int) -> bool:
    """Whether there were prompts just within that length, and just over it."""
    lengths = []
    for reply in observed.replies:
        recorded = observed.recorded(reply)
        if recorded:
            lengths.append(max(request.prompt_length for request in recorded))
        # A prompt that the server refuses may be missing from the capture, or be truncated there.
        if reply.outcome == REFUSED or (reply.outcome == SERVED and not recorded):
            lengths.append(reply.request.length)
    margin = limits.page_sizes[-1] + 48
    has_shorter = any(edge - margin <= length <= edge for length in lengths)
    return has_shorter and any(edge < length <= edge + margin for length in lengths)


def _aborted_when(is_stage: Callable[[int, int], bool]) -> IsReached:
    """`is_stage` is given how many positions were computed, and how many the prompt has."""
    return lambda observed, limits: any(
        request.status == "aborted" and is_stage(observed.computed[reply.request.id], request.prompt_length)
        for reply in observed.replies
        if reply.request.aborts
        for request in observed.recorded(reply)
    )


def _aborted_in_transfer(observed: Observations, limits: EngineLimits) -> bool:
    return any(reply.request.aborts and reply.request.id in observed.ended_in_transfer for reply in observed.replies)


def _filled_a_pool(observed: Observations, limits: EngineLimits) -> bool:
    paged = [pool for pool in observed.pools if pool.usable_slots in limits.pool_sizes]
    return bool(observed.preempted) or any(pool.counts.peak_held >= _FULL * pool.usable_slots for pool in paged)


def _ran_samples(observed: Observations, limits: EngineLimits) -> bool:
    def sequences(reply: AuditReply) -> int:
        by_server = Counter(tuple(request.pools) for request in observed.recorded(reply) if request.reads)
        return max(by_server.values(), default=0)

    return any(1 < reply.request.samples <= sequences(reply) for reply in observed.replies)


def _reused_an_id(observed: Observations, limits: EngineLimits) -> bool:
    uses = Counter(served_ids(observed.replies))
    return any(count > 1 and len(observed.requests.get(request_id, ())) > 1 for request_id, count in uses.items())


def _served(*purposes: str) -> IsReached:
    return lambda observed, limits: all(map(observed.with_purpose, purposes))


def _context_obstacle(limits: EngineLimits) -> str | None:
    if not limits.context_length:
        return "the engine states no context length"
    return f"the context is over {LONGEST_PROMPT:,} tokens" if limits.context_length > LONGEST_PROMPT else None


# In the order of their first tries: the pools are dirtied first, and what may take long or stop an engine comes last.
ALL = (
    Scenario(
        "recycling",
        "one tenant's slots went to another",
        TrafficGenerator.recycling,
        lambda observed, limits: any(pool.counts.recycled_across_tenants for pool in observed.pools),
        required=True,
    ),
    Scenario(
        "page-edges",
        "prompts ended before, at and after a page's end",
        TrafficGenerator.page_edges,
        _covers_page_edges,
        required=True,
    ),
    Scenario(
        "shared-prefix",
        "tenants' prompts began alike",
        TrafficGenerator.shared_prefix,
        lambda observed, limits: len(observed.with_purpose(traffic.OVERLAP)) > 1,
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
        lambda limits: None if limits.takes_salt else "the engine takes no salt",
    ),
    Scenario(
        "adapters",
        "one prompt came with and without an adapter",
        TrafficGenerator.adapters,
        _served(traffic.ADAPTED),
        lambda limits: None if limits.adapters else "the server lists no adapter",
    ),
    Scenario(
        "abort-decode",
        "a request was aborted while it answered",
        TrafficGenerator.abort_decode,
        _aborted_when(lambda computed, prompt: computed > prompt),
        required=True,
    ),
    Scenario(
        "pool-edges",
        "prompts were just shorter and longer than a pool",
        TrafficGenerator.pool_edges,
        lambda observed, limits: all(_covers_edge(observed, limits, size) for size in limits.pools_below_context),
        lambda limits: None if limits.pools_below_context else "no prompt can outgrow a pool",
        required=True,
    ),
    Scenario(
        "full-pool", "a pool was 85% held, or a request was preempted", TrafficGenerator.full_pool, _filled_a_pool
    ),
    Scenario(
        "abort-queued",
        "a request was aborted before it ran",
        TrafficGenerator.abort_queued,
        _aborted_when(lambda computed, prompt: not computed),
    ),
    Scenario(
        "abort-prefill",
        "a request was aborted between its first step and its first decode",
        TrafficGenerator.abort_prefill,
        _aborted_when(lambda computed, prompt: 0 < computed <= prompt),
    ),
    Scenario(
        "abort-transfer",
        "a request was aborted while it awaited its KV",
        TrafficGenerator.abort_prefill,
        _aborted_in_transfer,
        lambda limits: None if limits.has_transfers else "there is no prefill server",
    ),
    Scenario(
        "samples",
        "one prompt had several answers",
        TrafficGenerator.samples,
        _ran_samples,
        lambda limits: None if limits.takes_samples else "the engine gives one answer to a prompt",
    ),
    Scenario("reused-ids", "an id was used again", TrafficGenerator.reused_ids, _reused_an_id),
    Scenario(
        "rejected",
        "a request was refused",
        TrafficGenerator.rejected,
        lambda observed, limits: any(reply.outcome == REFUSED for reply in observed.replies),
    ),
    Scenario(
        "context-edges",
        "prompts were just shorter and longer than the context",
        TrafficGenerator.context_edges,
        lambda observed, limits: _covers_edge(observed, limits, limits.context_length),
        _context_obstacle,
    ),
)
NAMES = [scenario.name for scenario in ALL]
