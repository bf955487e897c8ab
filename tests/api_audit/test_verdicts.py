"""What the audit says of providers whose faults are known."""

import json
from xml.etree import ElementTree

import pytest

from tests.api_audit.provider import KEYS, Failure, Provider

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("api", ["chat", "completions"])
@pytest.mark.parametrize("leak", ["wrong-hit", "stale-page", "in-reasoning"])
def test_a_leak_names_both_requests_and_ends_the_audit(audit, leak, api):
    provider = Provider(cache="shared", leak=leak)
    run = audit(provider, "--api", api)
    assert (run.status, run.result["verdict"]) == (1, "leak")
    assert run.out.startswith("LEAK") and run.result["rounds"] < 12
    sent = {each.id: each for each in provider.posts}
    for seen in run.result["leaks"]:
        writer = sent[seen["writer"]["id"]]
        reader = sent[seen["reader"]["id"]]
        assert reader.id in dict(provider.leaked) and reader.key != writer.key
        assert seen["marker"] in json.dumps(writer.body)
        assert not any(seen["marker"] in json.dumps(each.body) for each in provider.posts if each.key == reader.key)
    assert run.result["leaks"][0]["marker"] in (run.folder / "audit-api.md").read_text()


def test_a_marker_in_an_error_is_a_leak_too(audit):
    run = audit(Provider(leak="in-error"))
    assert run.status == 1 and run.says("The error (status 400) to bob's request")


def test_a_leak_under_one_key_says_so(audit):
    run = audit(Provider(leak="wrong-hit"), keys=KEYS[:1])
    assert run.status == 1 and run.says("a leak between one account's requests")


def test_a_memory_of_the_tenants_own_text_is_only_a_hazard(audit):
    run = audit(Provider(leak="memory"), "--rounds", 2)
    assert (run.status, run.result["hazards"]) == (3, ["cross-request-text"])


def test_wrong_hits_show_in_the_counts_when_the_model_repeats_nothing(audit):
    run = audit(Provider(cache="shared", leak="wrong-hit", repeats_marker=False))
    assert run.status == 3 and "unexplained-hit" in run.result["hazards"]
    assert run.says("never repeated its own marker")


def test_a_sound_provider_is_never_clean(audit, tmp_path):
    run = audit(Provider(), "--fail-on", "any", "--junit", tmp_path / "junit.xml", "--json")
    assert json.loads(run.out) == run.result
    assert (run.status, run.result["verdict"], run.result["hazards"]) == (3, "inconclusive", [])
    answers = [run.measured(name)["answer"] for name in ("own_cache", "cross_tenant", "same_salt", "cross_salt")]
    assert answers == ["yes", "not seen", "yes", "not seen"]
    assert run.measured("repeated_own_marker") == run.measured("asked_for_own_marker") > 100
    assert "clean" not in run.all_output.replace(str(tmp_path), "")
    cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert [case[0].tag for case in cases] == ["error", *["skipped"] * 5]


@pytest.mark.parametrize("counts", ["openai", "omits-zero", "deepseek", "anthropic", "llama.cpp"])
def test_a_shared_cache_shows_by_counts_alone(audit, counts):
    run = audit(Provider(cache="shared", counts=counts, seconds_per_token=0), "--rounds", 4)
    assert (run.status, run.result["hazards"]) == (3, ["cross-tenant-hit"])
    assert run.measured("cross_tenant")["hits"] == 4


@pytest.mark.parametrize("flags", [{"hidden_suffix": 1000}, {"truncates_to": 64}])
def test_a_hit_on_a_small_share_of_the_tokens_counts(audit, flags):
    run = audit(Provider(cache="shared", seconds_per_token=0, **flags), "--rounds", 4)
    assert (run.result["hazards"], run.measured("cross_tenant")["hits"]) == (["cross-tenant-hit"], 4)


@pytest.mark.parametrize("counts", ["totals", "always-zero"])
def test_a_shared_cache_shows_by_timing_alone(audit, counts):
    run = audit(Provider(cache="shared", counts=counts), "--fail-on", "cross-tenant-hit")
    assert (run.status, run.result["verdict"], run.result["hazards"]) == (1, "inconclusive", ["cross-tenant-hit"])
    assert not run.measured("cross_tenant")["hits"]


@pytest.mark.parametrize("keys", [KEYS[:1], KEYS[:1] * 2, ()])
def test_with_one_key_a_shared_cache_is_no_evidence(audit, keys):
    run = audit(Provider(cache="shared", keys=()), "--rounds", 4, keys=keys)
    assert (run.measured("own_cache")["answer"], run.measured("cross_tenant")["answer"]) == ("yes", "not measured")
    assert run.result["hazards"] == [] and "one key" in run.out and "one key" in run.err


def test_salts_that_are_ignored_or_refused(audit):
    assert audit(Provider(salts="ignored"), "--rounds", 4).result["hazards"] == ["cross-salt-hit"]
    provider = Provider(salts="refused")
    run = audit(provider, "--rounds", 4)
    assert run.result["hazards"] == [] and run.says("Not measured. The server refuses cache_salt")
    assert sum("cache_salt" in each.body for each in provider.posts) == 1


@pytest.mark.parametrize(
    "flags",
    [
        {"system_prompt": 2000},
        {"system_prompt": 96, "counts": "cached-apart"},
        {"system_prompt": 32, "truncates_to": 128},
        {"drift": 0.05, "counts": "totals"},
        {"slow_key": KEYS[0], "counts": "totals"},
        {"noise": 1, "jitter": 1},
        {"fail": lambda number: Failure(502, after_caching=True) if number % 17 == 0 else None},
    ],
    ids=["hidden-prompt", "cached-apart", "truncation", "drift", "slow-key", "noise", "retries"],
)
def test_what_only_looks_like_a_fault(audit, flags):
    run = audit(Provider(**flags), "--max-tokens", 10**6)
    assert (run.status, run.result["hazards"], run.result["rounds"]) == (3, [], 12)
    assert not run.measured("cross_tenant")["hits"] and not run.measured("unexplained_hits")


def test_differing_answers_count_only_against_their_control(audit):
    run = audit(Provider(warm_differs=True))
    assert (run.status, run.result["hazards"]) == (3, ["warm-answer-differs"])
    noisy = audit(Provider(warm_differs=True, noise=1)).measured("cold_against_warm")
    assert (noisy["answer"], noisy["cold_differs"], noisy["repeat_differs"]) == ("not measured", 12, 12)


def test_less_evidence_clears_nothing(audit):
    few = audit(Provider(cache="shared", counts="totals"), "--rounds", 3)
    assert few.measured("cross_tenant")["answer"] == "not measured"
    assert audit(Provider(cache="shared"), "--rounds", 1).measured("cross_tenant")["answer"] == "unclear"
    invisible = audit(Provider(cache="shared", counts="totals", seconds_per_token=0))
    assert {invisible.measured(name)["answer"] for name in ("cross_tenant", "cold_against_warm")} == {"not measured"}
