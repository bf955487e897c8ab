"""How the capture shows that a scenario occurred."""

from collections import Counter
from collections.abc import Callable

from kvforensics.audit import api_traffic
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import (
    REFUSED,
    SCREENED,
    SERVED,
    AuditReply,
    served_ids,
)

_FULL = 0.85  # engines keep some pages spare

IsReached = Callable[[Observations, EngineLimits], bool]


def covers_page_edges(observed: Observations, limits: EngineLimits) -> bool:
    lengths = {request.prompt_length for group in observed.requests.values() for request in group if request.reads}
    edges = [length for length in lengths if {length - 1, length + 1} <= lengths]
    return all(any(edge % page == 0 for edge in edges) for page in limits.page_sizes)


def covers_edge(observed: Observations, limits: EngineLimits, edge: int) -> bool:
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


def aborted_when(is_stage: Callable[[int, int], bool]) -> IsReached:
    """`is_stage` is given how many positions were computed, and how many the prompt has."""
    return lambda observed, limits: any(
        request.status == "aborted" and is_stage(observed.computed[reply.request.id], request.prompt_length)
        for reply in observed.replies
        if reply.request.aborts
        for request in observed.recorded(reply)
    )


def aborted_in_transfer(observed: Observations, limits: EngineLimits) -> bool:
    return any(reply.request.aborts and reply.request.id in observed.ended_in_transfer for reply in observed.replies)


def filled_a_pool(observed: Observations, limits: EngineLimits) -> bool:
    paged = [pool for pool in observed.pools if pool.usable_slots in limits.pool_sizes]
    return bool(observed.preempted) or any(pool.counts.peak_held >= _FULL * pool.usable_slots for pool in paged)


def ran_samples(observed: Observations, limits: EngineLimits) -> bool:
    def sequences(reply: AuditReply) -> int:
        by_server = Counter(tuple(request.pools) for request in observed.recorded(reply) if request.reads)
        return max(by_server.values(), default=0)

    return any(1 < reply.request.samples <= sequences(reply) for reply in observed.replies)


def reused_an_id(observed: Observations, limits: EngineLimits) -> bool:
    uses = Counter(served_ids(observed.replies))
    return any(count > 1 and len(observed.requests.get(request_id, ())) > 1 for request_id, count in uses.items())


def served(*purposes: str) -> IsReached:
    return lambda observed, limits: all(map(observed.with_purpose, purposes))


def used_every_endpoint(observed: Observations, limits: EngineLimits) -> bool:
    return {reply.request.endpoint for reply in observed.with_purpose(api_traffic.ON_ENDPOINT)} >= {
        *limits.api.endpoints
    }


def screened_every_endpoint(observed: Observations, limits: EngineLimits) -> bool:
    screened = {reply.request.endpoint for reply in observed.with_purpose(SCREENED)}
    return screened >= limits.api.fields.keys()
