"""Traffic in which one transfer, save or load is late, while other requests take the slots that it concerns."""

import math
from typing import Any

from kvforensics.audit.cache_keys import trials
from kvforensics.audit.requests import MAX_CONCURRENT, AuditRequest, Round, Traffic
from kvforensics.audit.traffic import ABORT_SECONDS, TrafficGenerator
from kvforensics.events import delays


def _late_length(generator: TrafficGenerator) -> int:
    limits = generator.limits
    return min(limits.max_length - generator.long_answer, limits.pool_sizes[0] // 2)


def _takers(generator: TrafficGenerator, late: AuditRequest, tenant: str, **more: Any) -> Round:
    """They come when the late request has ended. They fit the pool together, but only by taking its slots."""
    limits = generator.limits
    total = limits.pool_sizes[-1] * 3 // 4
    count = min(MAX_CONCURRENT - 2, max(2, math.ceil(total / (limits.max_length - generator.long_answer))))
    length = min(total // count, limits.max_length - generator.long_answer)
    timing: dict[str, Any] = {"after": late.id, "delay": ABORT_SECONDS, "stream": True}
    return [generator.request(tenant, length, generator.long_answer, **timing | more) for _ in range(count)]


def late_transfer(generator: TrafficGenerator) -> Traffic:
    """The ways to overtake a transfer take turns."""
    ways = [_past_a_running_request, _past_a_waiting_request]
    if generator.limits.prefill_servers > 1:
        ways.insert(0, _past_another_prefill_server)
    return ways[generator.tries("late transfer") % len(ways)](generator)


def _aborted_in_transfer(generator: TrafficGenerator, tenant: str, **more: Any) -> AuditRequest:
    length = _late_length(generator)
    return generator.request(tenant, length, 8, late=delays.TRANSFER, abort_when_late=True, server=0, **more)


def _past_another_prefill_server(generator: TrafficGenerator) -> Traffic:
    first, second, *_ = generator.shuffled_tenants()
    late = _aborted_in_transfer(generator, first)
    return [[late, *_takers(generator, late, second, server=1)]]


def _past_a_running_request(generator: TrafficGenerator) -> Traffic:
    """It needs no transfer for the slots of its next tokens."""
    first, second, third, _ = generator.shuffled_tenants()
    limits = generator.limits
    answer = min(4 * generator.long_answer, limits.max_length - 16, limits.pool_sizes[0] // 5)
    late = _aborted_in_transfer(generator, first, joins_after_chunks=1)
    return [[generator.request(third, 8, answer), late, *_takers(generator, late, second)]]


def _past_a_waiting_request(generator: TrafficGenerator) -> Traffic:
    """It is not aborted, and the sender's pool is recycled meanwhile."""
    first, second, *_ = generator.shuffled_tenants()
    samples = 2 - generator.tries("waiting request") % 2
    late = generator.ordinary(first, samples=samples, late=delays.TRANSFER, server=0)
    count = min(MAX_CONCURRENT - 1, math.ceil(generator.limits.pool_sizes[-1] / _late_length(generator)) + 1)
    timing: dict[str, Any] = {"after": late.id, "delay": ABORT_SECONDS, "server": 0}
    return [[late, *(generator.request(second, _late_length(generator), 1, **timing) for _ in range(count))]]


def late_save(generator: TrafficGenerator) -> Traffic:
    """Its slots are wanted by others meanwhile. Then what it saved is loaded."""
    first, second, *_ = generator.shuffled_tenants()
    prefix = generator.piece(first, _late_length(generator))
    aborts = generator.tries("late save") % 2 == 1
    late = generator.request(first, 0, 8, prefix, late=delays.SAVE, abort_when_late=aborts)
    eviction = trials.evictions(generator)[0]()
    return [[late, *_takers(generator, late, second)], *eviction, [generator.request(first, 4, 4, prefix)]]


def late_load(generator: TrafficGenerator) -> Traffic:
    """Its request is aborted, and others take its slots. Then the same prefix is asked for again."""
    first, second, *_ = generator.shuffled_tenants()
    prefix = generator.piece(first, _late_length(generator) - 4)
    late = generator.request(first, 4, 8, prefix, late=delays.LOAD, abort_when_late=True)
    eviction = trials.evictions(generator)[0]()
    saver, reader = (generator.request(first, 4, 2, prefix) for _ in range(2))
    return [[saver], *eviction, [late, *_takers(generator, late, second)], [reader]]
