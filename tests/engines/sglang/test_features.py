"""Each kind of cache, attention and parallelism: legal traffic is clean, and a fault in it is found exactly."""

import json

import pytest

import kvforensics
from tests.engines.sglang import features
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_incident import both_sides
from tests.engines.sglang.test_serving import HARMLESS
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

STALE_COPY = ("foreign-read", "stale-pointer", "b-copy", "a-copy", [[0, 64]])
STALE_ENTRY = {"stale_entries": {"pairs": [["b-fault", "a-fault", 5, 6]]}}


def total(replies, fact):
    return sum(reply["meta_info"].get(fact) or 0 for reply in replies.values())


def served(folder, release, set_up, faults=None, count=12, split=False):
    """The capture, once the traffic is known to have reached what it is meant to."""
    replies = isolated(features.traffic, folder, release, set_up, faults, count, split)
    assert {reply["status"] for reply in replies.values()} == {200}
    assert total(replies, "num_retractions") + total(replies, "total_retractions")
    assert total(replies, "cached_tokens") or "--dp-size" in set_up or "--attn-dp-size" in set_up
    if "graphs" in set_up:
        assert "graph: True" in (folder / "server.log").read_text()
    if {"chain", "tree"} & set(set_up.split()) and "eagle" not in set_up:
        assert max(reply["meta_info"].get("spec_accept_length", 0) for reply in replies.values()) > 1
    return both_sides(folder), replies


def check(capture, *findings):
    assert found(capture) == list(findings), capture
    assert capture.gaps.empty, capture
    assert set(capture.requests.query("verdict != 'clean'").request) == {reader for _, _, reader, _, _ in findings}
    assert set(capture.hazards.kind) <= HARMLESS, capture


@pytest.mark.parametrize(
    ("release", "set_up"),
    [
        ("1.0.1", "window chain fa3 graphs --page-size 4"),
        ("0.5.19", "window flashinfer graphs"),
        ("1.0.1", "window flashinfer"),
        ("0.5.22", "tiny fa3 --prefill-attention-backend torch_native"),
        ("0.5.22", "window trtllm_mha graphs --page-size 4"),
        ("0.5.22", "latent flashinfer_mla graphs"),
        ("1.0.1", "latent flashmla graphs --page-size 64"),
        ("0.5.19", "latent trtllm_mla graphs --page-size 64"),
        ("1.0.1", "sparse dsa graphs late"),
        ("0.5.19", "sparse chain dsa graphs"),
    ],
)
def test_a_fault_in_a_gpu_backends_own_copy_of_the_table(tmp_path, release, set_up):
    check(served(tmp_path, release, set_up, count=6 if "chain" in set_up else 12)[0], STALE_COPY)


@pytest.mark.parametrize(("word", "why"), [("unknown", "OwnBackend takes a copy"), ("hidden", "full prefill graph")])
def test_with_a_table_that_is_not_read_a_stale_row_is_still_found(tmp_path, word, why):
    capture, _ = served(tmp_path, "1.0.1", f"tiny {word}", STALE_ENTRY)
    assert found(capture) == [("foreign-read", "stale-pointer", "b-fault", "a-fault", [[5, 6]])]
    assert set(capture.requests.verdict) == {"inconclusive", "leak"}
    assert why in capture.gaps.why.item()


@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_stale_entry_in_the_sliding_window(tmp_path, release):
    fault = {"stale_window": {"start": 64, "stop": 68}}
    capture, _ = served(tmp_path, release, "window triton graphs late --page-size 4", fault)
    check(capture, STALE_COPY, ("foreign-read", "stale-pointer", "b-fault", "a-fault", [[64, 68]]))
    assert capture.findings.pool.tolist() == ["kv", "kv-window"]


# 70 tokens of prompt and 4 fed back. With overlap, the 0.5 line also runs one step past the last token.
@pytest.mark.parametrize(
    ("release", "set_up", "tokens"), [("0.5.19", "recurrent late", 75), ("1.0.1", "recurrent graphs", 74)]
)
def test_a_recurrent_state_that_is_not_cleared(tmp_path, release, set_up, tokens):
    capture, replies = served(tmp_path, release, set_up, {"uncleared_state": {}}, 8)
    assert replies["a-turn-2"]["meta_info"]["cached_tokens"] == 128, "it was to resume from a decode step's checkpoint"
    check(capture, ("foreign-read", "unfilled-page", "b-fault", "a-fault", [[0, 1]]))
    assert capture.findings.pool.item() == "kv-state"
    assert f"read the recurrent state after {tokens} tokens of a-fault" in repr(capture)


def test_a_retraction_that_saves_a_recurrent_state_one_token_ahead(tmp_path):
    """On the unmodified engine: https://github.com/sgl-project/sglang/pull/39743."""
    for name in ("overlap", "none"):
        (tmp_path / name).mkdir()
    overlap, wrong = served(tmp_path / "overlap", "0.5.22", "recurrent", None, 8, True)
    plain, right = served(tmp_path / "none", "0.5.22", "recurrent --disable-overlap-schedule", None, 8, True)
    check(plain)
    retracted = {name for name, reply in wrong.items() if reply["meta_info"]["num_retractions"]}
    spoiled = {name for name in wrong if wrong[name]["output_ids"] != right[name]["output_ids"]}
    assert spoiled and spoiled <= set(overlap.findings.reader) <= retracted
    assert {finding[:2] for finding in found(overlap)} == {("misplaced-read", "bad-transfer")}


def test_an_accepted_draft_that_is_not_moved_into_place(tmp_path):
    capture, _ = served(tmp_path, "0.5.19", "tiny tree late", {"skipped_move": {"path": f"{tmp_path}/note"}}, 4)
    spoiled = json.loads((tmp_path / "note").read_text())
    check(capture, ("misplaced-read", "unknown", "b-fault", "b-fault", [[spoiled[0], spoiled[-1] + 1]]))


def test_a_stale_entry_among_drafts_from_n_grams(tmp_path):
    set_up = "tiny chain --speculative-algorithm NGRAM --speculative-num-draft-tokens 5"
    check(served(tmp_path, "1.0.1", set_up, STALE_ENTRY, 4)[0], (*STALE_COPY[:2], "b-fault", "a-fault", [[5, 6]]))


@pytest.mark.parametrize(("release", "in_kernel"), [("0.5.19", False), ("1.0.1", True)])
def test_a_load_from_the_wrong_slots_of_the_host_tier(tmp_path, release, in_kernel):
    isolated(features.reloaded, tmp_path, release, "tiny host", {"wrong_load": {"in_kernel": in_kernel}})
    check(both_sides(tmp_path), ("foreign-read", "bad-transfer", "b-fault", "a-fault", [[0, 69]]))


def test_a_window_with_the_host_tier_is_clean(tmp_path):
    capture, replies = served(tmp_path, "0.5.22", "window host late --page-size 4", count=24)
    assert any((reply["meta_info"].get("cached_tokens_details") or {}).get("host") for reply in replies.values())
    check(capture)


def test_a_window_from_storage_is_clean(tmp_path):
    set_up = "window host late --hicache-storage-backend file --hicache-storage-prefetch-policy wait_complete"
    reply = isolated(features.reloaded, tmp_path, "1.0.1", set_up)["b-fault"]
    assert reply["meta_info"]["cached_tokens_details"]["storage"]
    check(both_sides(tmp_path))


def test_a_fault_on_two_ranks_is_one_finding(tmp_path):
    capture, replies = served(tmp_path, "0.5.22", "tiny --tp-size 2", STALE_ENTRY, 8)
    check(capture, (*STALE_COPY[:2], "b-fault", "a-fault", [[5, 6]]))
    assert sorted(capture.findings.pools.item()) == ["kv-tp0", "kv-tp1"]
    assert sorted(capture.requests.request) == sorted(replies)
    assert set(capture.lineage("b-fault").pool) == set(capture.block_table("b-fault").pool) == {"kv-tp0", "kv-tp1"}


@pytest.mark.parametrize(
    ("release", "set_up", "split", "pools"),
    [
        ("0.5.22", "tiny --dp-size 2", False, "kv-dp0 kv-dp1"),
        ("1.0.1", "latent padding --tp-size 2 --attn-dp-size 2", False, "kv-dp0 kv-dp1"),
        ("1.0.1", "latent --page-size 4 prefill:--tp-size=2", True, "decode prefill-tp0 prefill-tp1"),
        ("0.5.19", "window late", True, "decode decode-window prefill prefill-window"),
        ("1.0.1", "tiny chain eagle", True, "decode prefill"),
    ],
)
def test_parallel_and_split_servers_are_clean(tmp_path, release, set_up, split, pools):
    capture, _ = served(tmp_path, release, set_up, None, 8, split)
    check(capture)
    assert (
        sorted(pool for pool in capture.coverage.query("fingerprints > 0").index if "token" not in pool)
        == pools.split()
    )


def test_a_hit_that_ignores_the_adapter(tmp_path):
    replies = isolated(features.adapters, tmp_path, "0.5.22", False)
    tokens = {name: reply["output_ids"] for name, reply in replies.items()}
    assert tokens["a-None-1"] != tokens["a-red-1"] != tokens["a-blue-1"] == tokens["a-renamed"]
    assert replies["a-red-2"]["meta_info"]["cached_tokens"]
    [finding] = found(both_sides(tmp_path))
    assert finding == ("foreign-read", "cache-key", "b-fault", "a-None-1", [[0, 40]])


def test_adapters_are_verified_across_a_transfer(tmp_path):
    isolated(features.adapters, tmp_path, "1.0.1", True)
    assert both_sides(tmp_path).verdict == "clean"


def test_weight_updates_and_sleep(tmp_path):
    isolated(features.weight_updates, tmp_path, "0.5.22")
    capture = both_sides(tmp_path)
    assert found(capture) == [("foreign-read", "cache-key", "b-fault", "a-woken", [[0, 40]])]
    assert capture.hazards.kind.tolist() == ["kv-kept-across-weight-update"]
    assert capture.gaps.empty


def test_embeddings_are_a_context_and_beams_are_unverified(tmp_path):
    replies = isolated(features.odd_requests, tmp_path, "1.0.1")
    assert {reply["status"] for reply in replies.values()} == {200}
    capture = kvforensics.open(tmp_path / "server")
    assert found(capture) == [("foreign-read", "stale-pointer", "b-embeddings", "a-embeddings", [[5, 6]])]
    verdicts = dict(zip(capture.requests.request, capture.requests.verdict, strict=True))
    assert verdicts == {"a-plain": "clean", "a-embeddings": "clean", "b-embeddings": "leak", "a-beams": "inconclusive"}
    assert all("as in a beam search" in why for why in capture.gaps.why)


@pytest.mark.parametrize(("release", "leaks"), [("0.5.19", True), ("0.5.22", False)])
def test_a_score_from_the_kv_of_another_requests_embeddings(tmp_path, release, leaks):
    """On the unmodified engine, with its prefix cache: sgl-project/sglang#27472."""
    [[right], [overridden], [second]] = isolated(features.scores, tmp_path, release)
    assert right != pytest.approx(overridden, abs=1e-3)
    assert second == pytest.approx(overridden if leaks else right, abs=1e-5)
    capture = kvforensics.open(tmp_path / "server")
    _, writer, reader = capture.requests.request
    # From the first overridden token on. The last token of a prompt is always computed.
    findings = [("foreign-read", "cache-key", reader, writer, [[4, 24]])] if leaks else []
    check(capture, *findings)


def test_a_slot_that_is_freed_twice_is_then_allocated_twice(tmp_path):
    assert {reply["status"] for reply in isolated(features.freed_twice, tmp_path, "1.0.1").values()} == {200}
    first, _ = json.loads((tmp_path / "twice").read_text())["c-later"]
    assert found(kvforensics.open(tmp_path / "server")) == [
        ("foreign-read", "stale-pointer", "b-stale", "a-left", [[31, 32]]),
        ("misplaced-read", "double-allocation", "c-later", "c-later", [[first, first + 1]]),
    ]
