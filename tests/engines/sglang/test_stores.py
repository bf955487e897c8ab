"""The host tier, storage behind it and external caches: healthy loads are clean, and wrong ones are named."""

import pytest
import torch
import transformers

import kvforensics
from tests.engines.sglang import image_models, stores
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_features import check
from tests.engines.sglang.test_incident import both_sides
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


def hits(replies, *names):
    return [replies[name]["meta_info"]["cached_tokens"] for name in names]


def tokens(replies, name):
    return replies[name]["output_ids"]


def test_the_host_tier_on_two_ranks(tmp_path):
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**image_models.TEXT)).save_pretrained(tmp_path / "model")
    replies = isolated(stores.host_tier, tmp_path)
    assert hits(replies, "c-hit", "c-loaded") == [64, 64]
    assert replies["c-loaded"]["meta_info"]["cached_tokens_details"]["host"] == 64
    assert tokens(replies, "c-loaded") == tokens(replies, "c-first")
    check(both_sides(tmp_path), ("foreign-read", "bad-transfer", "b-fault", "a-fault", [[0, 64]]))


def test_files_that_another_server_saved(tmp_path):
    """The second server's host tier is `buffer_only`."""
    replies = isolated(stores.restarted, tmp_path)
    assert hits(replies, "c-reloaded", "c-loaded", "c-hit", "b-loaded", "d-loaded") == [64] * 5
    assert tokens(replies, "c-loaded") == tokens(replies, "c-saved")
    assert tokens(replies, "b-loaded") != tokens(replies, "b-saved")
    check(both_sides(tmp_path), ("foreign-read", "cache-key", "b-loaded", "a-saved", [[0, 64]]))

    assert kvforensics.open(tmp_path / "first").verdict == "clean"
    without_the_saver = kvforensics.open(tmp_path / "second")
    assert (set(without_the_saver.requests.verdict), found(without_the_saver)) == ({"inconclusive"}, [])


def test_a_storage_key_that_omits_the_adapter(tmp_path):
    """On the unmodified engine: sgl-project/sglang#26747."""
    replies = isolated(stores.adapters_in_files, tmp_path, "0.5.19")
    assert hits(replies, "a-again", "b-blue") == [64, 64]
    check(both_sides(tmp_path), ("foreign-read", "cache-key", "b-blue", "a-red", [[0, 64]]))


def test_flexkv_is_not_told_the_adapter(tmp_path):
    replies = isolated(stores.adapters_in_flexkv, tmp_path)
    assert hits(replies, "a-again", "b-blue") == [69, 69]
    check(both_sides(tmp_path), ("foreign-read", "cache-key", "b-blue", "a-red", [[0, 69]]))


def test_lmcache_loads_the_entry_of_other_tokens(tmp_path):
    replies = isolated(stores.lmcache, tmp_path)
    assert hits(replies, "c-loaded", "b-fault", "d-loaded", "d-hit") == [64] * 4
    assert tokens(replies, "c-loaded") == tokens(replies, "c-first")
    check(both_sides(tmp_path), ("foreign-read", "cache-key", "b-fault", "a-first", [[0, 64]]))


def test_a_linker_whose_loads_are_short_late_wrong_or_fail(tmp_path):
    replies = isolated(stores.linked, tmp_path)
    assert hits(replies, "b-loaded", "b-hit", "b-short", "b-late", "b-wrong") == [64] * 5
    assert tokens(replies, "b-loaded") == tokens(replies, "b-first")
    assert replies["b-failed"]["status"] == 503
    capture = both_sides(tmp_path)
    assert found(capture) == [
        ("foreign-read", "unfilled-page", "b-short", "a-before-short", [[48, 64]]),
        # Nothing had changed, and the old KV was of the same positions, so it might also have been a wrong entry.
        ("foreign-read", "unknown", "b-late", "a-before-late", [[0, 64]]),
        ("foreign-read", "cache-key", "b-wrong", "a-oldest", [[0, 64]]),
    ]
    assert capture.gaps.empty
    assert set(capture.requests.query("verdict != 'clean'").request) == {"b-short", "b-late", "b-wrong"}
    assert set(capture.hazards.request.dropna()) <= {"b-late", "b-failed"}
    assert capture.hazards.query("kind == 'discarded-read'").request.tolist() == ["b-failed"]


def test_the_host_tier_and_offloading_on_a_decode_server(tmp_path):
    replies = isolated(stores.decode_tier, tmp_path)
    assert hits(replies, "c-turn-2") == [112], "prefill was to load what decode had computed"
    assert tokens(replies, "c-loaded") == tokens(replies, "c-turn-1")[:4]
    check(both_sides(tmp_path), ("foreign-read", "bad-transfer", "b-fault", "a-fault", [[0, 64]]))
