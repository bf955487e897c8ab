"""Traffic for the cache-key tests. A trial sends one prompt several times, and changes one field each time.

Between its requests the KV is left on the device, or is pushed down to the host or a store. A last request repeats an
earlier one, and its hit shows that the tier would have served the others.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kvforensics.audit import actions
from kvforensics.audit.api import endpoints
from kvforensics.audit.api.media import OTHER_PALETTE, OTHER_RATE, OTHER_SHAPE, PALETTE, ROTATED
from kvforensics.audit.requests import (
    AUDIO,
    EMBEDDINGS,
    IMAGE,
    TENANTS,
    AuditRequest,
    Traffic,
)
from kvforensics.audit.traffic import TrafficGenerator

# A request's purpose.
VARIANT = "variant"
REPEAT = "repeat"
COLD = "cold"  # a variant again, past all caches
EVICTION = "eviction"

SALT_FIELDS = "cache_salt", "extra_key"  # they change no KV, but must keep it apart
_TRIALS_PER_EVICTION = 2  # their KV must fit into the lower tier, beside the requests that push it there
_LOWER_TIER_LENGTH = 300  # stores keep only whole chunks, of 256 tokens by default
_SAVE_SECONDS = 0.2  # for a save that goes on after its request
_MEDIA_FORMS: dict[str, list[tuple[str | None, str]]] = {
    IMAGE: [(None, OTHER_SHAPE), (PALETTE, OTHER_PALETTE), (None, ROTATED)],
    AUDIO: [(None, OTHER_RATE)],
}

Settings = dict[str, Any]  # fields of an AuditRequest


@dataclass(frozen=True)
class Trial:
    field: str
    endpoint: str
    variants: list[Settings]
    preparations: tuple[list[Settings], ...] = ()  # the actions before each variant
    plain_variant: int = 0  # is repeated too, as an engine may cache nothing for a request that has the field
    compares_bytes: bool = False  # the recorder does not know the field, so only fingerprints can tell


def cold(generator: TrafficGenerator, request: AuditRequest) -> Traffic:
    """The request, so that it should hit no cache. Whether it did is read from the capture."""
    api = generator.limits.api
    if api.has_field(request.endpoint or "", "cache_salt"):
        return [[replace(request, salt=generator.ids.name())]]
    reset = [[generator.action(actions.RESET_ALL_CACHES)]] if actions.RESET_ALL_CACHES in api.actions else []
    return [*reset, [request]]


def evictions(generator: TrafficGenerator) -> list[Callable[[], Traffic]]:
    """The ways to push KV off the device, so that together they reach each lower tier."""
    limits = generator.limits

    def by_reset() -> Traffic:
        return [[generator.action(actions.RESET_CACHE, purpose=EVICTION, delay=_SAVE_SECONDS)]]

    def by_filling() -> Traffic:
        count = math.ceil(limits.pool_sizes[-1] / (limits.max_length - 1))
        length = min(limits.max_length - 1, limits.pool_sizes[-1] // count)
        return [[generator.request(TENANTS[-1], length, 1, purpose=EVICTION)] for _ in range(count)]

    can_reset = actions.RESET_CACHE in limits.api.actions
    reset_reaches_host = can_reset and limits.dialect.reset_keeps_host_tier
    ways = []
    if (limits.has_store and can_reset) or (limits.has_host_tier and reset_reaches_host):
        ways.append(by_reset)
    needs_filling = (limits.has_host_tier and not reset_reaches_host) or (limits.has_store and not can_reset)
    if needs_filling and limits.pool_sizes[-1] <= limits.token_budget // 16:
        ways.append(by_filling)
    return ways


def _steps(generator: TrafficGenerator, trial: Trial, length: int) -> list[Traffic]:
    """The traffic of each variant, then that of the repeat."""
    piece = generator.piece(TENANTS[0], length)
    labels = {"trial": generator.ids.name(), "tested_field": trial.field}

    def request(index: int, purpose: str) -> AuditRequest:
        common = {"endpoint": trial.endpoint, "variant": index, "logprobs": trial.compares_bytes, "server": 0}
        return generator.request(
            TENANTS[index], 0, 1, piece, purpose=purpose, **common | labels | trial.variants[index]
        )

    steps = []
    for index, preparation in enumerate(trial.preparations or [[]] * len(trial.variants)):
        steps.append([*([generator.action(**each, **labels)] for each in preparation), [request(index, VARIANT)]])
    # After a preparation, the earlier variants cannot be sent again.
    repeated = [len(trial.variants) - 1 if trial.preparations else 0]
    if trial.plain_variant:
        repeated.append(trial.plain_variant)
    last = [[request(index, REPEAT)] for index in repeated]
    return [*steps, last, _cold_variants(generator, trial, request)]


def _cold_variants(generator: TrafficGenerator, trial: Trial, request: Callable[[int, str], AuditRequest]) -> Traffic:
    indices = range(len(trial.variants)) if trial.compares_bytes else ()
    return [requests for index in indices for requests in cold(generator, request(index, COLD))]


def through_every_tier(generator: TrafficGenerator, make_trials: Callable[[], list[Trial]]) -> Traffic:
    """`make_trials` is called for each tier, as a trial's adapters and media must be new to the server."""
    limits = generator.limits
    traffic = [
        each for trial in make_trials() for step in _steps(generator, trial, limits.usual_length) for each in step
    ]
    length = max(limits.usual_length, min(_LOWER_TIER_LENGTH, limits.max_length // 3))
    for evict in evictions(generator):
        trials = make_trials()
        for start in range(0, len(trials), _TRIALS_PER_EVICTION):
            group = [_steps(generator, trial, length) for trial in trials[start : start + _TRIALS_PER_EVICTION]]
            for number, steps in enumerate(itertools.zip_longest(*(steps[:-1] for steps in group), fillvalue=[])):
                traffic += [*(evict() if number else ()), *itertools.chain(*steps)]
            traffic += itertools.chain(*(steps[-1] for steps in group))
    return traffic


def _salted(field: str, salt: str) -> Settings:
    return {"salt": salt} if field == "cache_salt" else {"fields": {field: salt}}


def salts(generator: TrafficGenerator) -> list[Trial]:
    api = generator.limits.api
    return [
        Trial(name, endpoint, [_salted(name, generator.ids.name()), {}, _salted(name, generator.ids.name())])
        for endpoint in api.endpoints
        for name in SALT_FIELDS
        if api.has_field(endpoint, name)
    ]


def adapters(generator: TrafficGenerator) -> list[Trial]:
    first, *others = generator.limits.adapters
    variants: list[Settings] = [{"adapter": first}, {}, *({"adapter": other} for other in others[:1])]
    return [Trial("adapter", endpoint, variants) for endpoint in generator.limits.api.endpoints]


def replaced_adapters(generator: TrafficGenerator) -> list[Trial]:
    """One name stands for two sets of weights in turn."""

    def trial(how: str, first: str, *second: str) -> Trial:
        name = generator.ids.name()
        before: list[Settings] = [{"action": first, "adapter": name, "adapter_version": 1}]
        after: list[Settings] = [{"action": action, "adapter": name, "adapter_version": 2} for action in second]
        return Trial(f"adapter's weights: {how}", api.endpoints[0], [{"adapter": name}] * 2, (before, after))

    api = generator.limits.api
    same_path = actions.LOAD_ADAPTER_AT_SAME_PATH
    trials = [
        trial("a new path", actions.LOAD_ADAPTER, actions.UNLOAD_ADAPTER, actions.LOAD_ADAPTER),
        trial("the same path", same_path, actions.UNLOAD_ADAPTER, same_path),
    ]
    if actions.REPLACE_ADAPTER in api.actions:
        trials.append(trial("replaced in place", actions.LOAD_ADAPTER, actions.REPLACE_ADAPTER))
    return trials


def _two_items(generator: TrafficGenerator) -> list[Trial]:
    return [
        Trial(kind, endpoint, [{"media": kind, "media_seed": generator.ids.name()} for _ in range(2)])
        for kind, endpoint in generator.limits.api.media.items()
    ]


def media(generator: TrafficGenerator) -> list[Trial]:
    """Two items, and then one item in two forms."""
    trials = _two_items(generator)
    for kind, endpoint in generator.limits.api.media.items():
        for forms in _MEDIA_FORMS.get(kind, ()):
            item = {"media": kind, "media_seed": generator.ids.name()}
            trials.append(Trial(f"{kind}: {forms[1]}", endpoint, [item | {"media_form": form} for form in forms]))
    return trials


def media_ids(generator: TrafficGenerator) -> list[Trial]:
    """Two items under one id."""
    return [
        replace(trial, field=f"{trial.field} under one id", variants=[each | shared_id for each in trial.variants])
        for trial in _two_items(generator)
        if trial.field != EMBEDDINGS
        for shared_id in [{"media_id": generator.ids.name()}]
    ]


def moved_values(generator: TrafficGenerator) -> list[Trial]:
    """A key that joins its parts without their names cannot tell one field's value from the same in another field."""
    api = generator.limits.api
    name = generator.limits.adapters[0]
    endpoint = api.endpoints[0]
    trials = [
        Trial(f"adapter's {what}: as {other}", endpoint, [{"adapter": name}, _salted(other, value)])
        for what, value in {"name": name, "id": generator.limits.adapter_id}.items()
        for other in SALT_FIELDS
        if value and api.has_field(endpoint, other)
    ]
    for kind in api.media.keys() & {IMAGE, AUDIO}:
        item = {"media": kind, "media_seed": generator.ids.name()}
        variants = [item | {"adapter": name}, item | {"media_id": name}]
        trials.append(Trial(f"adapter's name: as the id of an {kind}", endpoints.CHAT.name, variants))
    return trials
