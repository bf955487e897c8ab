"""The traffic, and what is read off a capture of it."""

import itertools
from types import SimpleNamespace

import pytest

from kvforensics.audit import actions, api_traffic, scenarios
from kvforensics.audit.api.dialects import SGLANG, TRANSFORMERS, VLLM
from kvforensics.audit.api.schema import ApiSchema
from kvforensics.audit.deployment import Deployment, ServerAddresses
from kvforensics.audit.exploration import Explorer, ScenarioChooser
from kvforensics.audit.limits import ApiFeatures, EngineLimits, find_limits
from kvforensics.audit.prompts import PromptBuilder
from kvforensics.audit.requests import (
    MAX_CONCURRENT,
    TENANTS,
    IdGenerator,
    PromptPiece,
    all_requests,
)
from kvforensics.audit.slot_reuse import LifeCycle
from kvforensics.audit.traffic import TrafficGenerator
from tests.support import imported

EVERYTHING = ApiFeatures(
    ("completions", "chat", "responses", "generate"),
    dict.fromkeys(("completions", "chat"), ("prompt", "cache_salt", "extra_key", "use_beam_search")),
    {"image": "chat", "embeddings": "completions"},
    ("responses", "generate"),
    frozenset(actions.NAMES),
)
TIERS = {"has_host_tier": True, "has_store": True, "is_ours": True, "api": EVERYTHING}
LIMITS = [
    EngineLimits([256, 512], [1], 1024, True, SGLANG, ("red",), prefill_servers=2, **TIERS),
    EngineLimits([768], [16], 512, False, VLLM, ("red", "blue"), **TIERS),
    EngineLimits([256], [64], 192, False, TRANSFORMERS),
    EngineLimits([2_000_000], [64], 1_000_000, True, SGLANG, token_budget=3_000_000, **TIERS),
    EngineLimits([500_000], [16, 256], 4096, False, VLLM),
    EngineLimits([4096], [16], 0),
]


def chooser(limits, seed=0, skipped=()):
    possible = [each for each in scenarios.ALL if each.will_run(limits, set(), set(skipped))]
    return ScenarioChooser(possible, TrafficGenerator(limits, IdGenerator(seed), seed))


@pytest.mark.slow
@pytest.mark.parametrize("limits", LIMITS)
def test_only_the_scenarios_of_edges_and_rejections_ask_for_more_than_fits(limits):
    for name, traffic in itertools.islice(chooser(limits), 400):
        assert all(0 < len(each) <= MAX_CONCURRENT for each in traffic), name
        if name not in ("pool-edges", "context-edges", "rejected"):
            assert all(
                request.max_tokens > 0 and 0 < request.length <= limits.max_length + 4 - request.max_tokens
                for request in all_requests(traffic)
                if not request.action
            ), name


def test_a_seed_decides_the_traffic():
    one, again, other = (list(itertools.islice(chooser(LIMITS[0], seed), 40)) for seed in (1, 1, 2))
    assert one == again != other


def test_what_has_not_been_seen_is_preferred():
    choosing = chooser(LIMITS[0])
    unseen = LifeCycle("answer", "cached", "aborted")
    choosing.seen = {*choosing.cycles, *scenarios.ALL} - {unseen}
    list(itertools.islice(choosing, 80))
    assert {each for each in choosing.tries if isinstance(each, LifeCycle)} == {unseen}


def test_a_skipped_scenario_does_not_come_back_as_a_life_cycle():
    skipped = [name for name in scenarios.NAMES if name.startswith("abort")] + ["rejected"]
    generated = [traffic for _, traffic in itertools.islice(chooser(LIMITS[4], skipped=skipped), 300)]
    assert not any(request.aborts for traffic in generated for request in all_requests(traffic))


def test_prompts_have_their_length_their_prefix_and_their_tenants_marker_only():
    builder = PromptBuilder(3, added_tokens=1)
    long, short = (builder.build((PromptPiece("a", length, "beta"),), as_ids=False) for length in (500, 31))
    assert (len(long.split()), len(short.split())) == (499, 30) and long.startswith(short)
    assert [tenant for tenant in TENANTS if builder.marker(tenant) in long] == ["beta"]
    assert len(PromptBuilder(3).build((PromptPiece("a", 31, "beta"),), as_ids=True)) == 31


def test_a_large_pool_is_recycled_and_filled_if_there_is_time():
    limits = EngineLimits([2_000_000], [16], 32_768, False, VLLM, token_budget=5_000_000)
    generator = TrafficGenerator(limits, IdGenerator(0), 0)
    assert sum(request.length for request in all_requests(generator.recycling())) > 2_000_000
    at_once = generator.full_pool()[0]
    prompts = sum(request.length for request in at_once)
    assert 0.85 * 2_000_000 < prompts < 2_000_000 < prompts + sum(request.max_tokens for request in at_once)


@pytest.mark.parametrize(
    ("limits", "flags"),
    [
        (EngineLimits([2_000_000], [16], 32_768, False, VLLM, token_budget=10**6), "--num-gpu-blocks-override 256"),
        (EngineLimits([2_000_000], [1], 1024, False, SGLANG), "--max-total-tokens 4096 --context-length 1024"),
    ],
)
def test_a_pool_that_cannot_be_filled_gets_the_flags_that_shrink_it(limits, flags):
    [full_pool] = [each for each in scenarios.ALL if each.name == "full-pool"]
    assert flags in full_pool.why_not(limits, set())


def test_neither_a_window_nor_a_lower_tier_limits_a_requests_length(tmp_path):
    sizes = {"kv": (768, 512), "kv-window": (460, 15), "kv-host": (64, 0), "kv-media": (8, 0)}
    pools = [{"event": "pool", "pool": name, "slots": slots, "page": 4} for name, (slots, _) in sizes.items()]
    events = [
        pool | ({"context_length": context} if context else {})
        for pool, (_, context) in zip(pools, sizes.values(), strict=True)
    ]
    deployment = Deployment(ServerAddresses([], []), "model", "", {}, 0, ApiSchema({}))
    limits = find_limits(imported(tmp_path, events).analysis, deployment, [])
    assert (limits.pool_sizes, limits.context_length, limits.has_host_tier) == ([460, 768], 512, True)


def test_a_restart_before_the_traffic_is_not_taken_from_its_time():
    session = SimpleNamespace(restart_seconds=500.0, driver=SimpleNamespace(replies=[]))
    assert Explorer(session, None).seconds >= 0


def test_a_server_that_is_not_ours_is_not_changed():
    limits = EngineLimits([768], [16], 512, True, VLLM, ("red",), has_store=True)
    sent = [request for _, traffic in itertools.islice(chooser(limits), 200) for request in all_requests(traffic)]
    assert not any(request.action or request.late for request in sent)


def test_a_new_try_shares_no_name_with_the_last_and_keeps_its_links():
    ids = IdGenerator(0)
    traffic = api_traffic.adapter_churn(TrafficGenerator(LIMITS[1], ids, 0))
    [load], [user, unload, reload, follower], _ = ids.fresh_copy(traffic)
    assert load.adapter == user.adapter == unload.adapter != reload.adapter == follower.adapter
    assert (reload.after, follower.after) == (unload.id, reload.id)
    assert not {load.adapter, reload.adapter} & {request.adapter for request in all_requests(traffic)}
