"""The situations that an audit tries to cause, and how the capture shows that each occurred."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from kvforensics.audit import api_traffic, race_traffic, traffic
from kvforensics.audit.api import actions, endpoints
from kvforensics.audit.cache_keys import trials
from kvforensics.audit.cache_keys.trials import Trial
from kvforensics.audit.limits import LONGEST_PROMPT, EngineLimits
from kvforensics.audit.observations import Observations
from kvforensics.audit.requests import (
    AUDIO,
    DONE,
    IMAGE,
    MAX_CONCURRENT,
    REFUSED,
    SCREENED,
    SERVED,
    AuditReply,
    IdGenerator,
    Traffic,
    served_ids,
)
from kvforensics.audit.traffic import TrafficGenerator
from kvforensics.events import delays

REQUEST_FIELDS = "request-fields"
_FULL = 0.85  # engines keep some pages spare

IsReached = Callable[[Observations, EngineLimits], bool]


class Scenario(NamedTuple):
    name: str
    meaning: str
    generate: Callable[[TrafficGenerator], Traffic]
    is_reached: IsReached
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


def _used_every_endpoint(observed: Observations, limits: EngineLimits) -> bool:
    return {reply.request.endpoint for reply in observed.with_purpose(api_traffic.ON_ENDPOINT)} >= {
        *limits.api.endpoints
    }


def _screened_every_endpoint(observed: Observations, limits: EngineLimits) -> bool:
    screened = {reply.request.endpoint for reply in observed.with_purpose(SCREENED)}
    return screened >= limits.api.fields.keys()


def _needs_action(action: str) -> Callable[[EngineLimits], str | None]:
    def obstacle(limits: EngineLimits) -> str | None:
        if action in limits.api.actions:
            return None
        if not limits.is_ours:
            return "the audit changes only an engine that it started"
        return actions.why_not_offered(action, limits.dialect.engine)

    return obstacle


def _action_scenario(name: str, meaning: str, action: str, while_answering: bool, weight: float = 1.0) -> Scenario:
    return Scenario(
        name,
        meaning,
        lambda generator: api_traffic.around_action(generator, action, while_answering),
        lambda observed, limits: any(
            (reply.request.action, reply.outcome) == (action, DONE) and not reply.request.purpose
            for reply in observed.replies
        ),
        _needs_action(action),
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
        return fields <= {reply.request.tested_field for reply in observed.with_purpose(trials.REPEAT)}

    def generate(generator: TrafficGenerator) -> Traffic:
        return trials.through_every_tier(generator, lambda: make_trials(generator))

    return Scenario(name, meaning, generate, is_reached, obstacle, weight=0, tests_cache_key=True)


def _race_scenario(kind: str, meaning: str, generate: Callable[[TrafficGenerator], Traffic]) -> Scenario:
    def obstacle(limits: EngineLimits) -> str | None:
        if kind == delays.TRANSFER and not limits.has_transfers:
            return "there is no prefill server"
        if kind != delays.TRANSFER and not (
            limits.has_store and trials.evictions(TrafficGenerator(limits, IdGenerator(0), 0))
        ):
            return "there is no store"
        return None if limits.is_ours else "the audit changes only an engine that it started"

    def is_reached(observed: Observations, limits: EngineLimits) -> bool:
        return any(reply.was_late and reply.request.late == kind for reply in observed.replies)

    return Scenario(
        f"late-{kind}", meaning, generate, is_reached, obstacle, weight=3, needs_answers=True, needs_a_full_pool=True
    )


def _needs_adapter(limits: EngineLimits) -> str | None:
    return None if limits.adapters else "the server lists no adapter"


def _needs_salt(limits: EngineLimits) -> str | None:
    has_salt = any(limits.api.has_field(endpoint, "cache_salt") for endpoint in limits.api.endpoints)
    return None if has_salt else "the engine takes no salt"


def _needs_media(limits: EngineLimits) -> str | None:
    return None if limits.api.media else "the server takes no image, sound or embeddings"


def _needs_completions(limits: EngineLimits, field: str) -> str | None:
    """With a field of the engines' own. One request for several prompts or beams needs a real router."""
    is_offered = limits.api.has_field(endpoints.COMPLETIONS.name, field) and limits.dialect.takes_token_ids
    return None if is_offered and not limits.prefill_servers else "the server does not offer it"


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
        lambda limits: None if limits.dialect.takes_salt else "the engine takes no salt",
    ),
    Scenario(
        "adapters",
        "one prompt came with and without an adapter",
        TrafficGenerator.adapters,
        _served(traffic.ADAPTED),
        _needs_adapter,
    ),
    Scenario(
        "abort-decode",
        "a request was aborted while it answered",
        TrafficGenerator.abort_decode,
        _aborted_when(lambda computed, prompt: computed > prompt),
        required=True,
        needs_answers=True,
    ),
    Scenario(
        "pool-edges",
        "prompts were just shorter and longer than a pool",
        TrafficGenerator.pool_edges,
        lambda observed, limits: all(_covers_edge(observed, limits, size) for size in limits.pools_below_context),
        lambda limits: None if limits.pools_below_context else "no prompt can outgrow a pool",
        required=True,
    ),
    _race_scenario(delays.TRANSFER, "a transfer was held back, and its request aborted", race_traffic.late_transfer),
    _key_scenario(
        "key-adapters", "one prompt came under two adapters, on each endpoint", trials.adapters, _needs_adapter
    ),
    _key_scenario(
        "key-adapter-weights",
        "an adapter's name stood for two sets of weights",
        trials.replaced_adapters,
        _needs_action(actions.LOAD_ADAPTER),
    ),
    _key_scenario(
        "key-moved-values",
        "one value came as an adapter's name, and in another field",
        trials.moved_values,
        lambda limits: _needs_adapter(limits) or _needs_salt(limits),
    ),
    _key_scenario("key-media", "one text came with two images, sounds or embeddings", trials.media, _needs_media),
    _key_scenario(
        "key-media-ids",
        "two images or sounds came under one id",
        trials.media_ids,
        lambda limits: None if limits.api.media.keys() & {IMAGE, AUDIO} else "the server takes no image or sound",
    ),
    _key_scenario("key-salts", "one prompt came under two salts, on each endpoint", trials.salts, _needs_salt),
    Scenario(
        REQUEST_FIELDS,
        "the fields in the schema of each endpoint were tried",
        lambda generator: [],  # it needs the replies as it goes; see `FieldScreen`
        _screened_every_endpoint,
        lambda limits: None if any(len(names) > 1 for names in limits.api.fields.values()) else "there is no schema",
        weight=0,
    ),
    Scenario(
        "full-pool",
        "a pool was 85% held, or a request was preempted",
        TrafficGenerator.full_pool,
        _filled_a_pool,
        needs_a_full_pool=True,
    ),
    Scenario(
        "endpoints",
        "each endpoint served a request beside one that was aborted",
        api_traffic.every_endpoint,
        _used_every_endpoint,
        lambda limits: None if len(limits.api.endpoints) > 1 else "the server has one endpoint",
    ),
    _race_scenario(delays.SAVE, "a save was held back while others wanted its slots", race_traffic.late_save),
    _race_scenario(delays.LOAD, "a load was held back, and its request aborted", race_traffic.late_load),
    Scenario(
        "media",
        "images, sounds or embeddings came in several requests at once",
        api_traffic.media,
        _served(api_traffic.WITH_MEDIA),
        _needs_media,
    ),
    Scenario(
        "conversations",
        "a conversation that the server keeps went on after an aborted turn",
        api_traffic.conversations,
        _served(api_traffic.LATER_TURN),
        lambda limits: None if limits.api.conversations else "the server keeps no conversation",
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
        lambda limits: None if limits.dialect.takes_samples else "the engine gives one answer to a prompt",
        needs_answers=True,
    ),
    Scenario(
        "batches",
        "one request had several prompts",
        api_traffic.batches,
        _served(api_traffic.BATCH),
        lambda limits: _needs_completions(limits, "prompt"),
    ),
    Scenario(
        "beams",
        "a beam search ran",
        api_traffic.beams,
        _served(api_traffic.BEAMS),
        lambda limits: _needs_completions(limits, "use_beam_search"),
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
        _served(api_traffic.AFTER_CHURN),
        _needs_action(actions.LOAD_ADAPTER),
    ),
    _action_scenario("cache-reset", "the caches were reset amid traffic", actions.RESET_ALL_CACHES, True),
    _action_scenario("pause", "the engine was paused in the middle of an answer", actions.PAUSE, True),
    _action_scenario("sleep", "the engine slept and woke", actions.SLEEP, False, weight=0.3),
    _action_scenario("weight-update", "the weights were reloaded", actions.UPDATE_WEIGHTS, False, weight=0),
    Scenario("reused-ids", "an id was used again", TrafficGenerator.reused_ids, _reused_an_id),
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
        lambda observed, limits: _covers_edge(observed, limits, limits.context_length),
        _context_obstacle,
    ),
)
NAMES = [scenario.name for scenario in ALL]
