"""The faults that the other tests plant in each mode, under `--guard strict`: only their readers are stopped."""

import json

import pytest

from tests.engines.sglang import drafters, features, guarded, test_pooled
from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_features import STALE_ENTRY
from tests.engines.sglang.test_guard import logprobs, stopped, was_stopped
from tests.engines.sglang.test_guarded_transfers import healthy_tokens
from tests.engines.sglang.test_parallel import FLASH_ATTENTION, LLAMA_4, stale_table

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


@pytest.fixture(autouse=True)
def strict_guard(monkeypatch, tmp_path):
    monkeypatch.setenv("RIG_CAPTURE_OPTIONS", "--guard strict --guard-wait 120")
    yield
    assert not [log for log in tmp_path.glob("*.log") if "please report this" in log.read_text()]


def check(replies, *victims):
    assert stopped(replies) == set(victims)
    assert {name for name, reply in replies.items() if reply["status"] != 200} == set(victims)


@pytest.mark.parametrize(
    ("release", "set_up", "faults", "victims"),
    [
        ("0.5.19", "window triton graphs late", {"stale_window": {"start": 64, "stop": 68}}, "b-copy b-fault"),
        ("1.0.1", "recurrent late", {"uncleared_state": {}}, "b-fault"),
        ("0.5.19", "tiny tree late", {"skipped_move": {"path": "FOLDER/note"}}, "b-fault"),
        ("1.0.1", "sparse dsa graphs late", None, "b-copy"),
    ],
    ids=["window", "recurrent", "tree", "sparse"],
)
def test_a_fault_in_each_kind_of_cache(tmp_path, release, set_up, faults, victims):
    faults = json.loads(json.dumps(faults).replace("FOLDER", str(tmp_path)))
    check(isolated(features.traffic, tmp_path, release, set_up, faults, 4), *victims.split())


def test_the_error_finds_its_client_among_several_tokenizer_workers(tmp_path):
    names = ["a-fault", "b-fault", "c-after"]
    check(isolated(guarded.tokenizer_workers, tmp_path, "1.0.1", STALE_ENTRY, names), "b-fault")


def test_a_hit_that_ignores_the_adapter(tmp_path):
    check(isolated(features.adapters, tmp_path, "0.5.22", False), "b-fault")


def test_a_hit_from_before_a_weight_update(tmp_path):
    check(isolated(features.weight_updates, tmp_path, "0.5.22"), "b-fault")


def test_a_stale_entry_in_a_prompt_of_embeddings_and_an_unverified_beam_search(tmp_path):
    check(isolated(features.odd_requests, tmp_path, "1.0.1"), "b-embeddings", "a-beams")


def test_a_prefill_graph_that_writes_to_a_cached_prompt(tmp_path):
    replies = isolated(features.prefill_graphs, tmp_path, "1.0.1", "tiny padding graphs prefill_graphs shifted")
    again = replies.pop("a-again")
    check(replies, "b-padded")
    # The overwritten slot may have been evicted in time.
    assert was_stopped(again) or again["output_ids"] == replies["a-first"]["output_ids"]


@pytest.mark.parametrize(
    ("set_up", "plants", "pair"),
    [
        (
            "tiny late --attention-backend fa3 --pp-size 2 --page-size 4",
            FLASH_ATTENTION | stale_table("page_table", (1, 2), "decode", pp_rank=1),
            "table",
        ),
        ("latent padding late --tp-size 2 --attn-dp-size 2", STALE_ENTRY, "fault"),
        (
            "latent --attention-backend fa3 --tp-size 2 --enable-prefill-cp --cp-strategy zigzag",
            FLASH_ATTENTION | stale_table("page_table", (5, 7), "extend", attn_cp_rank=1),
            "table",
        ),
        (
            "FOLDER/model late --page-size 4 --attention-backend fa3 --load-format dummy",
            FLASH_ATTENTION | stale_table("local_attn_metadata.local_block_table", (0, 1), "decode"),
            "table",
        ),
        (
            "latent --attention-backend fa3 --tp-size 2 --dcp-size 2 --page-size 2",
            FLASH_ATTENTION
            | {"parallelism.sharded_positions": {}, "parallelism.stale_prefix_row": {"index": 10, "rank": 0}},
            "prefix",
        ),
    ],
    ids=["pipeline", "data-parallel-attention", "context", "local-attention", "decode-context"],
)
def test_a_fault_on_one_of_several_ranks_or_tables(tmp_path, set_up, plants, pair):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(LLAMA_4))
    names = ["c-before", f"a-{pair}", f"b-{pair}", "c-after"]
    check(isolated(guarded.one_by_one, tmp_path, set_up.replace("FOLDER", str(tmp_path)), plants, names, 400), names[2])


@pytest.mark.parametrize(
    ("scenario", "victims"),
    [(drafters.qwen, "b-draft"), (drafters.zaya, "b-fault b-state"), (drafters.gemma, "b-copy b-fault")],
    ids=["qwen", "zaya", "gemma"],
)
def test_a_fault_in_a_model_with_its_own_drafter_or_state(tmp_path, scenario, victims):
    check(isolated(scenario, tmp_path, "1.0.1"), *victims.split())


def test_a_copy_that_loads_the_wrong_slots_of_the_host_tier(tmp_path):
    check(isolated(features.reloaded, tmp_path, "1.0.1", "tiny host", {"wrong_load": {"in_kernel": True}}), "b-fault")


def test_a_stale_entry_that_is_freed_twice(tmp_path):
    replies = isolated(features.freed_twice, tmp_path, "1.0.1")
    twice = tmp_path / "twice"
    has_a_slot_twice = twice.exists() and "c-later" in json.loads(twice.read_text())
    check(replies, "b-stale", *["c-later"] * has_a_slot_twice)
    assert has_a_slot_twice or replies["c-later"]["output_ids"] == healthy_tokens(prompt("c-later", 120), 4)


def test_an_idle_ranks_padding_that_writes_to_a_cached_prompt(tmp_path):
    set_up = "latent padding graphs even --tp-size 2 --attn-dp-size 2"
    replies = isolated(features.data_parallel, tmp_path, "1.0.1", set_up)
    again = replies.pop("a-again")
    check(replies)
    # The overwritten slot may have been evicted in time. The fault is too small to change a token.
    assert was_stopped(again) or logprobs(again, "output") == pytest.approx(
        logprobs(replies["a-first"], "output"), abs=1e-4
    )


def check_pooled(folder, model, flags, pool, plants, alone):
    plants = plants | test_pooled.GRAPHS | {"stand_ins.late_device": {}}
    replies = isolated(test_pooled.traffic, folder, model, flags, pool, plants, alone | {"b-stray": 5})
    victim = replies.pop("a-victim")
    check(replies, *alone, "b-stray")
    # b-stray's write to its prompt may have been evicted in time.
    assert was_stopped(victim) or victim["meta_info"]["cached_tokens"] == 0


def test_faults_in_a_cache_that_compresses_tokens(tmp_path):
    plants = {"deepseek_v4_kernels.install": {}, "pooled_plants.compressed": {"path": f"{tmp_path}/note"}}
    alone = {"b-keys": 5, "b-entry": 5, "b-window": 5, "b-overlap": 5, "b-tail": 126}
    check_pooled(tmp_path, "compressed", "--swa-full-tokens-ratio 0.1", 25600, plants, alone)


def test_faults_in_an_indexer_that_pools_tokens(tmp_path):
    plants = {"kpool_kernels.install": {}, "gpu_attention.backend": {"name": "dsa"}}
    plants["pooled_plants.pooled"] = {"path": f"{tmp_path}/note"}
    check_pooled(tmp_path, "pooled", test_pooled.GLM, 4096, plants, {"b-keys": 5, "b-entry": 5, "b-tail": 6})
