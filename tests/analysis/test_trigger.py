import random

import pytest

import kvforensics
from kvforensics import trigger
from tests import scenes
from tests.support import ROOT, imported


def kept(name):
    folder = ROOT / "captures" / name
    return kvforensics.open(*([each for each in folder.iterdir() if each.is_dir()] or [folder]))


def served(folder, requests, **pool):
    """Each of (length, tenant, affected) by itself; an affected one reads slots that it did not fill."""
    events = [scenes.pool(**{"slots": 4096, "page": 16} | pool), scenes.pool("small", slots=300, page=16)]
    for number, (length, tenant, affected) in enumerate(requests):
        name = f"r{number}"
        arrive, alloc, write, read = scenes.prefill(name, [number] * length, 0, tenant)
        writes = [] if affected else [write]
        events += [arrive, alloc, *writes, read, scenes.on("release", name, 0, length)]
        events.append(scenes.end(name))
    return imported(folder, events)


def traffic(rule, count=120):
    rng = random.Random(1)
    drawn = [(rng.randrange(2, 1000), rng.choice(["a", "b", "o'c"])) for _ in range(count)]
    return [(length, tenant, rule(length, tenant)) for length, tenant in drawn]


def test_the_incident_is_a_prompt_too_long_for_the_prefill_pool():
    found = trigger(kept("incident-0.5.19"))
    assert found == {
        "condition": "prompt longer than the prefill pool (256 slots), or within 3 tokens of it",
        "where": "prompt_tokens >= 253",
        "widest": "prompt_tokens >= 236",
        "evidence": "thin",
        "missed": [],
        "spared": [],
        "affected": 1,
        "unaffected": 1,
        "left_out": 0,
    }
    assert "evidence is thin" in repr(found).splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "affected", "said"),
    [
        ("incident-0.5.22", 0, "No request was affected"),
        ("late-write", 1, "No trigger can be told"),
        ("demo-leak", 1, "No condition"),
        ("vllm-cache-keys", 2, "No condition"),
    ],
)
def test_no_trigger_is_made_up_for_other_captures(name, affected, said):
    found = trigger(kept(name))
    assert (found["condition"], found["widest"], found["affected"]) == (None, "true", affected)
    assert repr(found).splitlines()[0].startswith(said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda length, _: length > 300, "prompt longer than the small pool (300 slots)"),
        (lambda length, _: length > 800, "prompt longer than the context length (800 tokens)"),
        (lambda length, _: length % 16 == 0, "prompt that ends with a page of 16 slots"),
        (lambda length, _: length > 555, "prompt of at least 5"),
        (lambda length, _: length < 150, "prompt of at most 1"),
        (lambda _, tenant: tenant == "o'c", "tenant o'c"),
        (
            lambda length, tenant: length > 300 and tenant == "a",
            "prompt longer than the small pool (300 slots), and ten",
        ),
    ],
)
def test_a_planted_rule_is_found(tmp_path, rule, words):
    found = trigger(served(tmp_path, traffic(rule), context_length=800))
    assert found["condition"].startswith(words)
    assert (found["evidence"], found["missed"], found["spared"]) == ("firm", [], [])


@pytest.mark.slow
def test_exceptions_are_named_and_rule_nobody_out(tmp_path):
    requests = [*traffic(lambda length, _: length > 300), (20, "a", True), (900, "b", False)]
    found = trigger(served(tmp_path, requests))
    assert (found["where"], found["widest"]) == ("prompt_tokens >= 301", "true")
    assert found["missed"] == [{"request": "r120", "tenant": "a"}]
    assert found["spared"] == [{"request": "r121", "tenant": "b"}]
    assert repr(found).splitlines()[2:] == ["Affected without it: r120.", "Unaffected despite it: r121."]


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.04, 0.1, 0.5])
def test_requests_hit_at_random_have_no_trigger(tmp_path, share):
    rng = random.Random(2)
    found = trigger(served(tmp_path, traffic(lambda *_: rng.random() < share)))
    assert found["affected"] and found["condition"] is None


def test_samples_of_one_request_count_once_and_an_id_used_again_counts_again(tmp_path):
    def sample(name, start, began):
        steps = [scenes.arrive(name, scenes.A, client_id="x"), *scenes.prefill(name, scenes.A, start)[1:]]
        return [each | {"t": began} for each in steps]

    events = [scenes.pool(), *sample("0_x", 0, 10), *sample("1_x", 4, 10)]
    events += [scenes.end(name) | {"t": 11} for name in ("0_x", "1_x")] + sample("later", 8, 12)
    found = trigger(imported(tmp_path, [*events, scenes.arrive("waiting", scenes.B) | {"t": 13}]))
    assert (found["affected"], found["unaffected"], found["left_out"]) == (0, 2, 1)
