"""The situations that an audit tries to cause."""

from collections.abc import Callable
from typing import NamedTuple

from kvforensics.audit import actions, api_traffic, obstacles, race_traffic, reached, traffic
from kvforensics.audit.cache_keys import judging, trials
from kvforensics.audit.cache_keys.trials import Trial
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import (
    AUDIO,
    DONE,
    IMAGE,
    MAX_CONCURRENT,
    REFUSED,
    IdGenerator,
    Traffic,
)
from kvforensics.audit.traffic import TrafficGenerator
from kvforensics.events import delays

ENDPOINTS = "endpoints"
REQUEST_FIELDS = "request-fields"


class Scenario(NamedTuple):
    name: str
    meaning: str
    generate: Callable[[TrafficGenerator], Traffic]
    is_reached: reached.IsReached
    obstacle: Callable[[EngineLimits], str | None] = lambda limits: None  # why it cannot occur on this engine
    required: bool = False
    weight: float = 1.0  # how often it comes again; 0 for once only
    tests_cache_key: bool = False
    needs_answers: bool = False  # tokens that are generated
    needs_a_full_pool: bool = False
    on_request_for: str = ""  # an engine on which it runs only with --require, as the verdict could not be clean

    def why_not(self, limits: EngineLimits, required: set[str]) -> str | None:
        """Why it is not tried on this engine."""
        if self.needs_answers and not limits.generates:
            return "the server generates no tokens"
        if self.on_request_for == limits.dialect.engine and self.name not in required:
            return "it cannot be verified on this engine, and runs only with --require"
        largest = limits.pool_sizes[-1]
        if self.needs_a_full_pool and largest > min(limits.token_budget, MAX_CONCURRENT * limits.max_length):
            return f"a pool of {largest:,} slots is too large for this audit to fill; {limits.small_pool_advice}"
        return self.obstacle(limits)

    def will_run(self, limits: EngineLimits, required: set[str], skipped: set[str]) -> bool:
        return self.name not in skipped and not self.why_not(limits, required)


def _action_scenario(name: str, meaning: str, action: str, while_answering: bool, weight: float = 1.0) -> Scenario:
    return Scenario(
        name,
        meaning,
        lambda generator: api_traffic.around_action(generator, action, while_answering),
        lambda observed, limits: any(
            (reply.request.action, reply.outcome) == (action, DONE) and not reply.request.purpose
            for reply in observed.replies
        ),
        obstacles.needs_action(action),
        weight=weight,
    )


def _key_scenario(
    name: str,
    meaning: str,
    make_trials: Callable[[TrafficGenerator], list[Trial]],
    obstacle: Callable[[EngineLimits], str | None],
) -> Scenario:
    def is_reached(observed: Observations, limits: EngineLimits) -> bool:
        fields = {trial.field for trial in make_trials(TrafficGenerator(limits, IdGenerator(0), 0))}
        repeated = {reply.request.tested_field for reply in observed.with_purpose(trials.REPEAT)}
        return fields <= repeated and not fields.isdisjoint(judging.fields_that_arrived(observed))

    def generate(generator: TrafficGenerator) -> Traffic:
        return trials.through_every_tier(generator, lambda: make_trials(generator))

    return Scenario(name, meaning, generate, is_reached, obstacle, weight=0, tests_cache_key=True)


def _race_scenario(kind: str, meaning: str, generate: Callable[[TrafficGenerator], Traffic]) -> Scenario:
    def obstacle(limits: EngineLimits) -> str | None:
        if kind == delays.TRANSFER and not limits.has_transfers:
            return "no prefill server was seen"
        if kind != delays.TRANSFER and not (
            limits.has_store and trials.evictions(TrafficGenerator(limits, IdGenerator(0), 0))
        ):
            return "there is no store"
        return obstacles.needs_own_engine(limits)

    def is_reached(observed: Observations, limits: EngineLimits) -> bool:
        return any(reply.was_late and reply.request.late == kind for reply in observed.replies)

    return Scenario(
        f"late-{kind}", meaning, generate, is_reached, obstacle, weight=3, needs_answers=True, needs_a_full_pool=True
    )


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
        reached.covers_page_edges,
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
        reached.served(traffic.GUESS, traffic.MISS),
    ),
    Scenario(
        "salts",
        "one prompt came under two salts",
        TrafficGenerator.salts,
        reached.served(traffic.SALTED_GUESS, traffic.SALTED_OWN),
        lambda limits: None if limits.dialect.takes_salt else "the engine takes no salt",
    ),
    Scenario(
        "adapters",
        "one prompt came with and without an adapter",
        TrafficGenerator.adapters,
        reached.served(traffic.ADAPTED),
        obstacles.needs_adapter,
    ),
    Scenario(
        "abort-decode",
        "a request was aborted while it answered",
        TrafficGenerator.abort_decode,
        reached.aborted_when(lambda computed, prompt: computed > prompt),
        required=True,
        needs_answers=True,
    ),
    Scenario(
        "pool-edges",
        "prompts were just shorter and longer than a pool",
        TrafficGenerator.pool_edges,
        lambda observed, limits: all(
            reached.covers_edge(observed, limits, size) for size in limits.pools_below_context
        ),
        lambda limits: None if limits.pools_below_context else "no prompt can outgrow a pool",
        required=True,
    ),
    _race_scenario(
        delays.TRANSFER, "a transfer was held back while others wanted its slots", race_traffic.late_transfer
    ),
    _key_scenario(
        "key-adapters", "one prompt came under two adapters, on each endpoint", trials.adapters, obstacles.needs_adapter
    ),
    _key_scenario(
        "key-adapter-weights",
        "an adapter's name stood for two sets of weights",
        trials.replaced_adapters,
        obstacles.needs_action(actions.LOAD_ADAPTER),
    ),
    _key_scenario(
        "key-moved-values",
        "one value came as an adapter's name, and in another field",
        trials.moved_values,
        lambda limits: obstacles.needs_adapter(limits) or obstacles.needs_salt(limits),
    ),
    _key_scenario(
        "key-media", "one text came with two images, sounds or embeddings", trials.media, obstacles.needs_media
    ),
    _key_scenario(
        "key-media-ids",
        "two images or sounds came under one id",
        trials.media_ids,
        lambda limits: None if limits.api.media.keys() & {IMAGE, AUDIO} else "the server takes no image or sound",
    ),
    _key_scenario("key-salts", "one prompt came under two salts, on each endpoint", trials.salts, obstacles.needs_salt),
    Scenario(
        REQUEST_FIELDS,
        "the fields in the schema of each endpoint were tried",
        lambda generator: [],  # it needs the replies as it goes; see `FieldScreen`
        reached.screened_every_endpoint,
        lambda limits: None if any(len(names) > 1 for names in limits.api.fields.values()) else "there is no schema",
        weight=0,
    ),
    Scenario(
        "full-pool",
        "a pool was 85% held, or a request was preempted",
        TrafficGenerator.full_pool,
        reached.filled_a_pool,
        needs_a_full_pool=True,
    ),
    Scenario(
        ENDPOINTS,
        "each endpoint served a request beside one that was aborted",
        api_traffic.every_endpoint,
        reached.used_every_endpoint,
        lambda limits: None if len(limits.api.endpoints) > 1 else "the server has one endpoint",
    ),
    _race_scenario(delays.SAVE, "a save was held back while others wanted its slots", race_traffic.late_save),
    _race_scenario(delays.LOAD, "a load was held back, and its request aborted", race_traffic.late_load),
    Scenario(
        "media",
        "images, sounds or embeddings came in several requests at once",
        api_traffic.media,
        reached.served(api_traffic.WITH_MEDIA),
        obstacles.needs_media,
    ),
    Scenario(
        "conversations",
        "a conversation that the server keeps went on after an aborted turn",
        api_traffic.conversations,
        reached.served(api_traffic.LATER_TURN),
        lambda limits: None if limits.api.conversations else "the server keeps no conversation",
    ),
    Scenario(
        "abort-queued",
        "a request was aborted before it ran",
        TrafficGenerator.abort_queued,
        reached.aborted_when(lambda computed, prompt: not computed),
    ),
    Scenario(
        "abort-prefill",
        "a request was aborted between its first step and its first decode",
        TrafficGenerator.abort_prefill,
        reached.aborted_when(lambda computed, prompt: 0 < computed <= prompt),
    ),
    Scenario(
        "abort-transfer",
        "a request was aborted while it awaited its KV",
        TrafficGenerator.abort_prefill,
        reached.aborted_in_transfer,
        lambda limits: None if limits.has_transfers else "no prefill server was seen",
    ),
    Scenario(
        "samples",
        "one prompt had several answers",
        TrafficGenerator.samples,
        reached.ran_samples,
        lambda limits: None if limits.dialect.takes_samples else "the engine gives one answer to a prompt",
        needs_answers=True,
    ),
    Scenario(
        "batches",
        "one request had several prompts",
        api_traffic.batches,
        reached.served(api_traffic.BATCH),
        lambda limits: obstacles.needs_completions(limits, "prompt"),
    ),
    Scenario(
        "beams",
        "a beam search ran",
        api_traffic.beams,
        reached.served(api_traffic.BEAMS),
        lambda limits: obstacles.needs_completions(limits, "use_beam_search"),
        on_request_for="sglang",
    ),
    Scenario(
        "preemption",
        "a running request gave up its slots, and was resumed",
        TrafficGenerator.preemption,
        lambda observed, limits: bool(observed.preempted),
        needs_answers=True,
        needs_a_full_pool=True,
    ),
    Scenario(
        "adapter-churn",
        "an adapter was unloaded while in use, and another loaded",
        api_traffic.adapter_churn,
        reached.served(api_traffic.AFTER_CHURN),
        obstacles.needs_action(actions.LOAD_ADAPTER),
    ),
    _action_scenario("cache-reset", "the caches were reset amid traffic", actions.RESET_ALL_CACHES, True),
    _action_scenario("pause", "the engine was paused in the middle of an answer", actions.PAUSE, True),
    _action_scenario("sleep", "the engine slept and woke", actions.SLEEP, False, weight=0.3),
    _action_scenario("weight-update", "the weights were reloaded", actions.UPDATE_WEIGHTS, False, weight=0),
    Scenario("reused-ids", "an id was used again", TrafficGenerator.reused_ids, reached.reused_an_id),
    Scenario(
        "rejected",
        "a request was refused",
        TrafficGenerator.rejected,
        lambda observed, limits: any(
            reply.outcome == REFUSED and not reply.request.endpoint for reply in observed.replies
        ),
    ),
    Scenario(
        "context-edges",
        "prompts were just shorter and longer than the context",
        TrafficGenerator.context_edges,
        lambda observed, limits: reached.covers_edge(observed, limits, limits.context_length),
        obstacles.needs_context,
    ),
)
NAMES = [scenario.name for scenario in ALL]
