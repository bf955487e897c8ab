"""Pipeline and context parallelism, and chunked local attention: clean but for a planted fault, which is found."""

import json

import pytest

import kvforensics
from tests.engines.sglang import parallel
from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_features import STALE_ENTRY, check, total
from tests.engines.sglang.test_incident import both_sides
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

FLASH_ATTENTION = {"parallelism.flash_attention": {}}
LLAMA_4 = {
    "architectures": ["Llama4ForConditionalGeneration"],
    "model_type": "llama4",
    "text_config": {
        "vocab_size": 2000,
        "hidden_size": 64,
        "head_dim": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 4,
        "intermediate_size": 64,
        "intermediate_size_mlp": 64,
        "interleave_moe_layer_step": 8,
        "moe_layers": [],
        "attention_chunk_size": 16,
        "max_position_embeddings": 2048,
    },
}


def one_by_one(*names):
    return [{name: prompt(name, 70)} for name in names]


def stale_table(table, columns, phase, **only):
    return {"parallelism.stale_kernel_table": {"table": table, "columns": columns, "phase": phase, "only": only}}


def stale_read(start, stop, pair="table"):
    return "foreign-read", "stale-pointer", f"b-{pair}", f"a-{pair}", [[start, stop]]


def served(folder, set_up, plants, last_batches, nodes=1, pool=400):
    replies = isolated(parallel.traffic, folder, set_up, plants, last_batches, nodes, pool)
    assert {reply["status"] for reply in replies.values()} == {200}
    assert total(replies, "cached_tokens") or "--disable-radix-cache" in set_up
    assert total(replies, "prompt_tokens") > pool or "sparse" in set_up, "slots were to be used again"
    if "graphs" in set_up.split():
        assert "graph: True" in (folder / "node-0.log").read_text()
    capture = both_sides(folder)
    assert sorted(capture.requests.request) == sorted([*replies, *(name for each in last_batches for name in each)])
    return capture


def test_a_fault_on_all_stages_of_two_nodes_is_one_finding(tmp_path):
    set_up = "latent graphs --attention-backend fa3 --tp-size 2 --pp-size 2 --disable-radix-cache"
    capture = served(tmp_path, set_up, FLASH_ATTENTION | STALE_ENTRY, one_by_one("a-fault", "b-fault"), nodes=2)
    check(capture, stale_read(5, 6, "fault"))
    assert sorted(capture.findings.pools.item()) == ["kv-pp0-tp0", "kv-pp0-tp1", "kv-pp1-tp0", "kv-pp1-tp1"]

    for node in ("node-0", "node-1"):
        stage = kvforensics.open(tmp_path / node)
        assert found(stage) == [stale_read(5, 6, "fault")]
        assert "only 2 of a server's 4 ranks" in stage.gaps.why.item()
        assert set(stage.requests.verdict) == {"inconclusive", "leak"}


def test_a_fault_on_one_stage_with_the_radix_cache(tmp_path):
    plants = FLASH_ATTENTION | stale_table("page_table", (1, 2), "decode", pp_rank=1)
    set_up = "tiny late --attention-backend fa3 --pp-size 2 --page-size 4"
    capture = served(tmp_path, set_up, plants, one_by_one("a-table", "b-table"))
    check(capture, stale_read(4, 8))
    assert capture.findings.pools.item() == ["kv-pp1"]


@pytest.mark.parametrize(("flags", "graphs"), [("--attn-cp-size 2", True), ("", False)])
def test_interleaved_prefill_where_a_rank_has_no_row_for_a_request(tmp_path, flags, graphs):
    """c-again has one token to compute, which falls to rank 0. So b-table has the first row of rank 1's table."""
    set_up = f"sparse --attention-backend dsa --tp-size 2 --enable-prefill-cp --cp-strategy interleave {flags}"
    plants = {"parallelism.interleaved_attention": {}} | stale_table("page_table_1", (5, 7), "extend", attn_cp_rank=1)
    if graphs:
        set_up = set_up.replace("sparse", "sparse graphs")
        plants["parallelism.interleaved_graphs"] = {"sizes": [32, 64, 128]}
    last_batches = [
        {"c-first": prompt("c", 65)},
        {"a-table": prompt("a", 70)},
        {"c-again": prompt("c", 65), "b-table": prompt("c", 64) + prompt("b", 20)},
    ]
    capture = served(tmp_path, f"{set_up} --chunked-prefill-size 128", plants, last_batches, pool=1024)
    check(capture, stale_read(5, 7))
    assert capture.findings.pools.item() == ["kv-cp1"]
    prefills = [line for line in (tmp_path / "node-0.log").read_text().splitlines() if "Prefill batch" in line]
    assert "#new-seq: 2, #new-token: 21," in prefills[-1]
    assert f"graph: {graphs}" in prefills[-1]


def test_a_fault_in_one_ranks_table_of_a_zigzag_prefill(tmp_path):
    set_up = "latent --attention-backend fa3 --tp-size 2 --enable-prefill-cp --cp-strategy zigzag"
    plants = FLASH_ATTENTION | stale_table("page_table", (5, 7), "extend", attn_cp_rank=1)
    capture = served(tmp_path, set_up, plants, one_by_one("a-table", "b-table"))
    check(capture, stale_read(5, 7))
    assert capture.findings.pools.item() == ["kv-cp1"]


def test_a_fault_in_one_ranks_share_of_the_positions(tmp_path):
    """Rank 1 has the odd positions, and two of them in a page. A prompt's second chunk gathers its first."""
    set_up = "latent graphs --attention-backend fa3 --tp-size 2 --dcp-size 2 --page-size 2"
    plants = FLASH_ATTENTION | {
        "parallelism.sharded_positions": {},
        "parallelism.stale_prefix_row": {"index": 10, "rank": 0},
    }
    plants |= stale_table("page_table", (1, 2), "decode", attn_dcp_rank=1)
    capture = served(tmp_path, set_up, plants, one_by_one("a-table", "b-table", "a-prefix", "b-prefix"), pool=200)
    in_decode = "foreign-read", "stale-pointer", "b-table", "a-table", [[5, 6], [7, 8]]
    check(capture, in_decode, stale_read(20, 21, "prefix"))
    assert capture.findings.pools.tolist() == [["kv-tp1"], ["kv-tp0"]]


@pytest.mark.parametrize(
    ("set_up", "columns", "positions"),
    [("graphs --tp-size 2", (1, 3), (65, 67)), ("late --page-size 4", (0, 1), (64, 68))],
)
def test_a_fault_in_the_tables_of_chunked_local_attention(tmp_path, set_up, columns, positions):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(LLAMA_4))
    plants = FLASH_ATTENTION | stale_table("local_attn_metadata.local_block_table", columns, "decode")
    set_up = f"{tmp_path / 'model'} {set_up} --attention-backend fa3 --load-format dummy"
    capture = served(tmp_path, set_up, plants, one_by_one("a-table", "b-table"))
    check(capture, stale_read(*positions))
    assert all(pool.startswith("kv-window") for pool in capture.findings.pools.item())
