"""Finds which of the fields in the server's schema change a prompt's KV. Those then get a trial.

One prompt is computed twice as it is, and then once with each field set, always alone and past all caches.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvforensics.analysis.results import JsonFields
from kvforensics.audit.api import endpoints, field_values
from kvforensics.audit.api.field_values import FieldValues
from kvforensics.audit.cache_keys import trials
from kvforensics.audit.cache_keys.trials import Trial
from kvforensics.audit.driver import TrafficDriver
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.prompt_kv import PromptKV
from kvforensics.audit.requests import IMAGE, REFUSED, SCREENED, SERVED, TENANTS, AuditReply, Traffic
from kvforensics.audit.traffic import TrafficGenerator

# A field's effect.
NO_EFFECT = "no effect on KV"
CHANGES_INPUT = "changes the tokens or other input"
CHANGES_BYTES = "changes KV, but not the recorded input"
NOT_MEASURED = "not measured"
WAS_REFUSED = "refused"
NO_ANSWER = "got no answer"
NOT_SENT = "not sent"

# Other scenarios cover these, or the audit needs them to be as it sets them.
_COVERED = re.compile(
    r"model|prompt|messages|input|(text|data)(_\d)?|query|queries|items|documents"
    r"|(input|token|label_token)_ids|(prompt|input)_embeds"
    r"|stream|background|rid|request_id|n|best_of|.*beam.*|(max|min)_(\w+_)?tokens|sampling_params|cache_salt|extra_key"
)
_FIELDS_PER_CHECK = 40


@dataclass(frozen=True)
class FieldEffect(JsonFields):
    endpoint: str
    field: str
    effect: str


def _fields_to_screen(limits: EngineLimits, endpoint: str) -> list[str]:
    return [name for name in limits.api.fields.get(endpoint, ()) if not _COVERED.fullmatch(name)]


def _effect(reply: AuditReply, kv: PromptKV | None, plain: list[PromptKV]) -> str:
    """`plain` are the prompt's computations without the field."""
    if reply.outcome != SERVED:
        return WAS_REFUSED if reply.outcome == REFUSED else NO_ANSWER
    if not kv or not kv.contexts or not plain:
        return NOT_MEASURED
    if kv.contexts != plain[0].contexts:
        return CHANGES_INPUT
    controls = [each for each in plain if not each.cached_tokens and kv.is_comparable(each)]
    if len(controls) < 2 or controls[0].differing_positions(controls[1]):
        return NOT_MEASURED
    return CHANGES_BYTES if kv.differing_positions(controls[0]) else NO_EFFECT


def effects(observed: Observations, limits: EngineLimits) -> list[FieldEffect]:
    """Of every field of each endpoint whose screening began."""
    screened = [reply for reply in observed.replies if reply.request.purpose == SCREENED]
    results = []
    for endpoint in dict.fromkeys(reply.request.endpoint or "" for reply in screened):
        replies = [reply for reply in screened if reply.request.endpoint == endpoint]
        kv = {reply.request.id: observed.prompt_kv.get(reply.request.id) for reply in replies}
        plain = [each for reply in replies if not reply.request.tested_field and (each := kv[reply.request.id])]
        last_tries = {reply.request.tested_field: reply for reply in replies}
        for name in _fields_to_screen(limits, endpoint):
            reply = last_tries.get(name)
            effect = _effect(reply, kv[reply.request.id], plain) if reply else NOT_SENT
            results.append(FieldEffect(endpoint, name, effect))
    return results


class FieldScreen:
    """An iterator over traffic. Each part depends on the replies to the parts before it."""

    def __init__(self, generator: TrafficGenerator, driver: TrafficDriver, observe: Callable[[], Observations]) -> None:
        self._generator = generator
        self._driver = driver
        self._observe = observe
        self._schema = driver.deployment.schema
        self._values = FieldValues(self._schema, driver.deployment.hidden_size)

    def __iter__(self) -> Iterator[Traffic]:
        api = self._generator.limits.api
        for endpoint in sorted(api.fields, key=lambda name: len(api.fields[name])):
            yield from self._screen(endpoint)

    def _settings(self, endpoint: str, names: list[str], variant: int) -> dict[str, Any] | None:
        fields = self._schema.fields(endpoints.BY_NAME[endpoint].path)
        values = {name: self._values.value(name, fields[name], variant) for name in names}
        return values if None not in values.values() and field_values.is_harmless(values) else None

    def _screen(self, endpoint: str) -> Iterator[Traffic]:
        generator = self._generator
        limits = generator.limits
        common: dict[str, Any] = {}
        if limits.api.media.get(IMAGE) == endpoint:  # or the fields for images would have nothing to act on
            common = {"media": IMAGE, "media_seed": generator.ids.name()}
        piece = generator.piece(TENANTS[0], limits.usual_length)

        def cold(names: list[str]) -> Traffic:
            """The first name is the field under test. The others are those that it needs."""
            if (fields := self._settings(endpoint, names, 0)) is None:
                return []
            labels = {"endpoint": endpoint, "purpose": SCREENED, "tested_field": next(iter(names), ""), "server": 0}
            return trials.cold(generator, generator.request(TENANTS[0], 0, 1, piece, fields=fields, **labels | common))

        yield cold([]) + cold([])
        names = _fields_to_screen(limits, endpoint)
        for start in range(0, len(names), _FIELDS_PER_CHECK):
            sent = {name: [name] for name in names[start : start + _FIELDS_PER_CHECK]}
            # One at a time, as a field may stop the server.
            for name in sent:
                if not (traffic := cold([name])):
                    continue
                yield traffic
                if self._driver.rounds[-1][0].outcome not in (SERVED, REFUSED):
                    yield cold([]) + cold([])  # a restarted server has new pools
                elif companions := self._named_in_refusal(name, names):
                    sent[name] += companions
                    yield cold(sent[name])
            for each in effects(self._observe(), limits):
                if each.endpoint == endpoint and each.field in sent and each.effect in (CHANGES_INPUT, CHANGES_BYTES):
                    yield trials.through_every_tier(generator, partial(self._trials, each, sent[each.field], common))

    def _named_in_refusal(self, name: str, names: list[str]) -> list[str]:
        """An error mostly names the other fields that this one needs."""
        reply = self._driver.rounds[-1][0]
        if reply.outcome != REFUSED:
            return []
        words = re.findall(r"\w+", reply.text)
        return [word for word in dict.fromkeys(words) if word != name and "_" in word and word in names][:1]

    def _trials(self, effect: FieldEffect, names: list[str], common: dict[str, Any]) -> list[Trial]:
        first, second = (self._settings(effect.endpoint, names, variant) for variant in (0, 1))
        values = [first, {}, *([second] if second not in (first, None) else [])]
        variants = [common | {"fields": fields} for fields in values]
        by_bytes = effect.effect == CHANGES_BYTES
        return [Trial(effect.field, effect.endpoint, variants, plain_variant=1, compares_bytes=by_bytes)]
