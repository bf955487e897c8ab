"""Published bugs on the unmodified engine, and planted ones beyond those of the conformance suite."""

import pytest

import kvforensics
from tests.engines.conformance import cases
from tests.engines.vllm import cache_keys, conformance
from tests.engines.vllm.engine import LEGACY, MODELS, NEW, OLD, script
from tests.engines.vllm.traffic import prompt, request
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


@pytest.mark.core
def test_two_published_cache_key_bugs_are_found_though_the_text_is_the_same(tmp_path):
    run = cache_keys.serve(tmp_path, OLD)
    replies = run.replies
    assert [replies[name]["cached"] for name in ("beta-1", "cedar-1", "acme-2")] == [32, 16, 32]
    assert replies["beta-1"]["logprob"] != pytest.approx(replies["beta-alone"]["logprob"], abs=1e-3)
    assert all(replies[f"{tenant}-1"]["text"] == replies[f"{tenant}-alone"]["text"] for tenant in ("beta", "cedar"))
    assert found(run.capture) == [
        ("foreign-read", "cache-key", "beta-1", "acme-1", [[0, 32]]),
        ("foreign-read", "cache-key", "cedar-1", "acme-1", [[0, 16]]),
    ]
    assert run.capture.gaps.empty


def test_the_same_requests_are_clean_once_fixed(tmp_path):
    run = cache_keys.serve(tmp_path, NEW)
    assert [run.replies[name]["cached"] for name in ("beta-1", "cedar-1", "acme-2")] == [0, 0, 32]
    assert run.capture.verdict == "clean", run.capture


def test_the_older_runner_shows_the_conformance_suites_faults(tmp_path):
    served = conformance.serve(tmp_path, cases.FAULTS, LEGACY)
    assert served.answers["stale-reader"] != served.answers["stale-control"]
    assert found(kvforensics.open(served.capture)) == cases.FINDINGS


def test_a_cache_entry_that_outlives_its_block_is_one_finding_on_two_ranks(tmp_path):
    """The pool has six blocks. The filler gets the first request's first block last, and leaves its last slot alone."""
    rounds = [
        [request("first", prompt(1, 40))],
        [request("filler", prompt(2, 95), 1)],
        [request("again", prompt(1, 40))],
    ]
    plants = {"faults.entries_outlive_blocks": {}}
    run = script(tmp_path, NEW, rounds, blocks=7, plants=plants, max_model_len=96, tensor_parallel_size=2)
    assert run.replies["again"]["cached"] == 32
    assert run.replies["again"]["tokens"] != run.replies["first"]["tokens"]
    assert found(run.capture) == [("foreign-read", "cache-key", "again", "filler", [[0, 15], [16, 32]])]
    assert sorted(run.capture.to_dict()["findings"][0]["pools"]) == ["kv-tp0", "kv-tp1"]


def test_an_adapter_is_its_weights_under_any_name_or_id(tmp_path):
    """The same weights under a new id are a right hit. New weights under a known name and path (vllm#42125) are not."""
    link = tmp_path / "adapter"
    link.symlink_to(MODELS / "red")

    def ask(name, number):
        return [request(name, prompt(1, 40), adapter=["one name", number, str(link)])]

    rounds = [ask("red", 1), ask("red-again", 2), {"link": str(link), "to": str(MODELS / "blue")}, ask("blue", 3)]
    run = script(tmp_path, NEW, rounds, enable_lora=True, max_lora_rank=8)
    assert [reply["cached"] for reply in run.replies.values()] == [0, 32, 32]
    assert found(run.capture) == [("foreign-read", "cache-key", "blue", "red", [[0, 32]])]


def test_a_stale_entry_in_a_window_counts_only_while_it_is_in_reach(tmp_path):
    """The window is 24, so the step at position 40 reaches back to 17."""
    plants = {"faults.stale_row": {"reader": "reader", "writer": "writer", "pages": 2}}
    rounds = [[request("writer", prompt(1, 40))], [request("reader", prompt(2, 40), 12)]]
    run = script(tmp_path, NEW, rounds, "window", 40, plants=plants)
    assert found(run.capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[17, 32]])]
    assert run.capture.findings.pool["F1"] == "kv-window"


def test_a_stale_entry_and_a_dummy_run_reach_a_recurrent_state(tmp_path):
    """The stale reader also writes where it read. The dummy run comes before the step at position 11."""
    plants = {"stand_ins.convolutions": {}, "faults.stray_state": {"reader": "live"}}
    plants["faults.stale_row"] = {"reader": "reader", "writer": "writer", "pages": 1}
    rounds = [
        [request("live", prompt(3, 9), 6)],
        [request("writer", prompt(1, 20), 30), request("reader", prompt(2, 9), 2, joins_after=2)],
    ]
    run = script(tmp_path, NEW, rounds, "recurrent", 40, plants=plants, enable_prefix_caching=False)
    stray, *stale = found(run.capture)
    assert stray == ("blank-read", "stray-write", "live", None, [[10, 11]])
    assert sorted(each[:4] for each in stale) == [
        ("foreign-read", "stale-pointer", "reader", "writer"),
        ("foreign-read", "stray-write", "writer", "reader"),
    ]
    assert set(run.capture.findings.pool) == {"kv-state"}


@pytest.mark.parametrize("release", [OLD, NEW])
def test_a_one_token_prompt_starts_from_the_state_that_another_left(tmp_path, release):
    """vllm#51562, in the engine's own metadata. The block was last used for the other request's attention layers."""
    rounds = [[request("alone", [55])], [request("other", prompt(1, 8))], [request("after", [55])]]
    options = {"max_model_len": 32, "enable_prefix_caching": False, "plants": {"stand_ins.delta_nets": {}}}
    run = script(tmp_path, release, rounds, "delta", 4, **options)
    assert (run.replies["after"]["tokens"] == run.replies["alone"]["tokens"]) == (release == NEW)
    assert found(run.capture) == (
        [("foreign-read", "unfilled-page", "after", "other", [[0, 1]])] if release == OLD else []
    )
    assert run.capture.verdict == ("leak" if release == OLD else "clean")
