"""Models that bring their own drafter, and recurrent state beside other caches. All else in each run is clean."""

import json

import pytest

from tests.engines.sglang import drafters
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_features import STALE_COPY, check, total
from tests.engines.sglang.test_incident import both_sides

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


def served(scenario, folder, has_drafts=True):
    """The capture and the replies, once the traffic is known to have had retractions, hits and drafts."""
    replies = isolated(scenario, folder, "1.0.1")
    assert {reply["status"] for reply in replies.values()} == {200}
    assert total(replies, "num_retractions")
    assert replies["a-turn-2"]["meta_info"]["cached_tokens"] >= 128, "it was to resume from what decoding left"
    if has_drafts:
        rates = [reply["meta_info"].get("spec_accept_rate") for reply in replies.values()]
        assert any(0 < rate < 1 for rate in rates if rate), "some drafts were to be accepted, and some rejected"
    return both_sides(folder), replies


def rejected_state(folder):
    length = json.loads((folder / "note").read_text())
    return "misplaced-read", "unknown", "b-draft", "b-draft", [[length - 1, length]]


def test_the_state_after_a_rejected_draft_is_committed(tmp_path):
    capture, replies = served(drafters.qwen, tmp_path)
    assert replies["a-image-again"]["meta_info"]["cached_tokens"] == 64, "it was to resume from a state with the image"
    check(capture, rejected_state(tmp_path))
    assert capture.findings.pool.item() == "kv-state"


def test_states_from_a_wrong_branch_and_from_a_wrong_host_slot(tmp_path):
    capture, replies = served(drafters.qwen_with_trees_and_the_host_tier, tmp_path)
    for name in ("c-again", "b-fault"):
        assert replies[name]["meta_info"]["cached_tokens_details"]["host"] == 64
    check(capture, rejected_state(tmp_path), ("foreign-read", "bad-transfer", "b-fault", "a-fault", [[63, 64]]))
    assert set(capture.findings.pool) == {"kv-state"}


def test_stale_slots_of_a_recurrent_state_and_of_the_window_beside_it(tmp_path):
    capture, _ = served(drafters.zaya, tmp_path, has_drafts=False)
    check(
        capture,
        ("foreign-read", "stale-pointer", "b-fault", "a-fault", [[64, 68]]),
        ("foreign-read", "stale-pointer", "b-state", "a-state", [[69, 70]]),
    )
    assert capture.findings.pool.tolist() == ["kv-window", "kv-state"]


def test_a_stale_entry_in_the_table_of_an_assistant_that_reads_frozen_kv(tmp_path):
    """The first finding is in the target's table, and the second in the assistant's alone."""
    capture, _ = served(drafters.gemma, tmp_path)
    check(capture, STALE_COPY, ("foreign-read", "stale-pointer", "b-fault", "a-fault", [[5, 9]]))
    assert [sorted(pools) for pools in capture.findings.pools] == [["kv-tp0", "kv-tp1"]] * 2


def test_a_sparse_latent_cache_with_its_mtp_layer_and_data_parallel_attention(tmp_path):
    capture, _ = served(drafters.glm, tmp_path)
    check(capture, STALE_COPY)
    assert capture.findings.pool.item() == "kv-dp1"
