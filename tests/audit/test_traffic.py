"""The traffic, and what is read off a capture of it."""

import itertools

import pytest

from kvforensics.audit import scenarios
from kvforensics.audit.exploration import ScenarioChooser
from kvforensics.audit.limits import EngineLimits
from kvforensics.audit.observations import match_requests
from kvforensics.audit.prompts import PromptBuilder
from kvforensics.audit.requests import (
    MAX_CONCURRENT,
    TENANTS,
    AuditReply,
    AuditRequest,
    IdGenerator,
    PromptPiece,
    all_requests,
)
from kvforensics.audit.slot_reuse import LifeCycle
from tests.support import imported

LIMITS = [
    EngineLimits([256, 512], [1], 1024, True, True, True, ["red"]),
    EngineLimits([256], [64], 192, False, False, False, []),
    EngineLimits([2_000_000], [64], 1_000_000, True, True, True, []),
    EngineLimits([500_000], [16, 256], 4096, False, True, True, []),
    EngineLimits([4096], [16], 0, False, False, False, []),
]


def chooser(limits, seed=0, skipped=()):
    possible = [each for each in scenarios.ALL if not each.obstacle(limits) and each.name not in skipped]
    return ScenarioChooser(possible, limits, IdGenerator(seed), seed)


@pytest.mark.slow
@pytest.mark.parametrize("limits", LIMITS)
def test_only_the_scenarios_of_edges_and_rejections_ask_for_more_than_fits(limits):
    for name, traffic in itertools.islice(chooser(limits), 400):
        assert all(0 < len(each) <= MAX_CONCURRENT for each in traffic), name
        if name not in ("pool-edges", "context-edges", "rejected"):
            assert all(
                request.max_tokens > 0 and 0 < request.length <= limits.max_length + 4 - request.max_tokens
                for request in all_requests(traffic)
            ), name


def test_a_seed_decides_the_traffic():
    one, again, other = (list(itertools.islice(chooser(LIMITS[0], seed), 40)) for seed in (1, 1, 2))
    assert one == again != other


def test_what_has_not_been_seen_is_preferred():
    choosing = chooser(LIMITS[0])
    unseen = LifeCycle("answer", "cached", "aborted")
    choosing.seen = {*choosing.cycles, *scenarios.ALL} - {unseen}
    list(itertools.islice(choosing, 30))
    assert {each for each in choosing.tries if isinstance(each, LifeCycle)} == {unseen}


def test_a_skipped_scenario_does_not_come_back_as_a_life_cycle():
    skipped = [name for name in scenarios.NAMES if name.startswith("abort")] + ["rejected"]
    generated = [traffic for _, traffic in itertools.islice(chooser(LIMITS[0], skipped=skipped), 300)]
    assert not any(request.aborts for traffic in generated for request in all_requests(traffic))


def test_prompts_have_their_length_their_prefix_and_their_tenants_marker_only():
    builder = PromptBuilder(3, added_tokens=1)
    long, short = (builder.build((PromptPiece("a", length, "beta"),)) for length in (500, 31))
    assert (len(long.split()), len(short.split())) == (499, 30) and long.startswith(short)
    assert [tenant for tenant in TENANTS if builder.marker(tenant) in long] == ["beta"]
    assert len(PromptBuilder(3, as_ids=True).build((PromptPiece("a", 31, "beta"),))) == 31


def test_samples_of_one_length_under_an_engines_own_ids_go_to_their_own_requests(tmp_path):
    names = ["audit-acme-0000001", "x1", "x2", "audit-beta-0000003", "audit-beta-0000040", "y1", "y2", "warm-up"]
    events = [{"event": "request", "request": name, "tokens": [7] * len(name)} for name in names]
    requests = [AuditRequest(name, 1) for name in names if "audit" in name]
    requests += [
        AuditRequest(name, 1, prompt=[7, 7], samples=2) for name in ("audit-cedar-0000002", "audit-delta-0000041")
    ]
    ids = match_requests(
        imported(tmp_path, events).analysis, [AuditReply(request, [], "served") for request in requests]
    )
    assert [ids.get(number, "")[-2:] for number in range(1, 9)] == ["01", "02", "02", "03", "40", "41", "41", ""]
