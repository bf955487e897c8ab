"""Seeded traffic for the ways into a server other than a plain completion, and for the calls that change its state."""

from dataclasses import replace
from typing import Any

from kvforensics.audit import actions
from kvforensics.audit.api import endpoints
from kvforensics.audit.requests import EMBEDDINGS, AuditRequest, Round, Traffic
from kvforensics.audit.traffic import TrafficGenerator

# A request's purpose.
ON_ENDPOINT = "on an endpoint"
BATCH = "batch"
BEAMS = "beams"
WITH_MEDIA = "with media"
LATER_TURN = "later turn"
AFTER_CHURN = "after adapters changed"
AFTER_ACTION = "after an action"


def every_endpoint(generator: TrafficGenerator) -> Traffic:
    """On each: a stream that is aborted, beside a request with the same prefix. Then all endpoints at once."""
    names = generator.limits.api.endpoints
    traffic = []
    for name in names:
        first, second, *_ = generator.shuffled_tenants()
        prefix = generator.prefix(first)
        aborted = generator.request(first, 8, 24, prefix, endpoint=name, abort_after_chunks=3)
        joins = {"joins_after_chunks": 1, "stream": True, "purpose": ON_ENDPOINT}
        traffic.append([aborted, generator.request(second, 8, 4, prefix, endpoint=name, **joins)])
    return [*traffic, [generator.ordinary(endpoint=name) for name in names]]


def batches(generator: TrafficGenerator) -> Traffic:
    """The prompts of one request share a prefix, and are scheduled in one step."""
    aborted = generator.ordinary(max_tokens=16, prompts=2, abort_after_chunks=3)
    return [[generator.ordinary(prompts=3, purpose=BATCH)], [aborted, generator.ordinary(joins_after_chunks=3)]]


def beams(generator: TrafficGenerator) -> Traffic:
    return [[generator.ordinary(samples=2, beams=True, purpose=BEAMS), generator.ordinary()]]


def media(generator: TrafficGenerator) -> Traffic:
    """Two items, each in several texts at once, with an id of its own or with none. One request is aborted."""
    traffic = []
    for kind, endpoint in generator.limits.api.media.items():
        seeds = [generator.ids.name() for _ in range(2)]

        def request(seed: str, kind: str = kind, endpoint: str = endpoint, **more: Any) -> AuditRequest:
            media_id = seed if kind != EMBEDDINGS and generator.random.random() < 0.5 else None
            item = {"media": kind, "media_seed": seed, "media_id": media_id}
            return generator.ordinary(endpoint=endpoint, purpose=WITH_MEDIA, **item | more)

        aborted = request(seeds[0], abort_after_seconds=round(generator.random.uniform(0.02, 0.3), 3))
        traffic += [[aborted, request(seeds[0]), request(seeds[1])], [request(seed) for seed in seeds]]
    return traffic


def conversations(generator: TrafficGenerator) -> Traffic:
    return [each for endpoint in generator.limits.api.conversations for each in _two_conversations(generator, endpoint)]


def _two_conversations(generator: TrafficGenerator, endpoint: str) -> Traffic:
    """They have one opening. A turn of each is aborted, and both go on."""
    names = {tenant: generator.ids.name() for tenant in generator.shuffled_tenants()[:2]}
    opening = generator.piece(next(iter(names)), generator.limits.usual_length // 2)

    def turns(**more: Any) -> Round:
        return [generator.request(each, 8, endpoint=endpoint, conversation=names[each], **more) for each in names]

    def calls(action: str) -> Round:
        return [generator.action(action, conversation=name) for name in names.values()]

    talk = [turns(prefix=opening), turns(max_tokens=16, abort_after_chunks=2), turns(purpose=LATER_TURN)]
    if endpoint == endpoints.GENERATE.name:
        return [calls(actions.OPEN_SESSION), *talk, calls(actions.CLOSE_SESSION)]
    return talk


def adapter_churn(generator: TrafficGenerator) -> Traffic:
    """An adapter is unloaded while it serves a request, and another is loaded, perhaps into its place."""
    first, second, *_ = generator.shuffled_tenants()
    old, new = generator.ids.name(), generator.ids.name()
    prefix = generator.prefix(first)
    unload = generator.action(actions.UNLOAD_ADAPTER, adapter=old, joins_after_chunks=2)
    load = generator.action(actions.LOAD_ADAPTER, adapter=new, adapter_version=2, after=unload.id)
    follower = generator.request(second, 4, 4, prefix, adapter=new, after=load.id, purpose=AFTER_CHURN)
    return [
        [generator.action(actions.LOAD_ADAPTER, adapter=old, adapter_version=1)],
        [generator.request(first, 4, 24, prefix, adapter=old), unload, load, follower],
        [generator.action(actions.UNLOAD_ADAPTER, adapter=new)],
    ]


def around_action(generator: TrafficGenerator, action: str, while_answering: bool) -> Traffic:
    """A prefix is cached, the server's state changes, and another tenant sends that prefix."""
    first, second, *_ = generator.shuffled_tenants()
    prefix = generator.prefix(first)
    before = generator.request(first, 4, 24, prefix)
    call = generator.action(action)
    after = generator.request(second, 4, 4, prefix, purpose=AFTER_ACTION)
    if while_answering:
        return [[before, replace(call, joins_after_chunks=2), generator.ordinary(joins_after_chunks=2)], [after]]
    return [[before], [replace(call, delay=0.3)], [after]]
