"""Decode and prefill context parallelism, on two ranks of a model with latent attention."""

import pytest

from tests.engines.vllm.engine import NEW, script
from tests.engines.vllm.planted import CONTEXT, USUAL, check_only_findings, healthy
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

KERNELS = {"split_batches.sharded_latent_attention": {}}
STALE_ROW = [
    [request("control", prompt(2, 40), 6, more={"cache_salt": "apart"})],
    [request("writer", prompt(1, 40))],
    [request("reader", prompt(2, 40), 6)],
]


def test_each_rank_answers_for_the_positions_that_it_stores(tmp_path):
    """A block has 32 tokens, of which rank 1 stores the odd ones. The step at position 20 reads 21 tokens."""
    plants = KERNELS | {
        "split_batches.local_length_too_long": {"reader": "overreader", "rank": 0},
        "split_batches.stale_row_on_one_rank": {"reader": "reader", "writer": "writer", "rank": 1},
    }
    rounds = [[request("overreader", prompt(3, 20), 2)], *STALE_ROW, *healthy()]
    options = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    served = script(tmp_path, NEW, rounds, "latent", 5, plants=plants, max_model_len=CONTEXT, **options)
    assert served.noted() >= USUAL | {"gathered prefix"}
    assert served.replies["reader"]["tokens"] != served.replies["control"]["tokens"]
    findings = [
        ("blank-read", "unfilled-page", "overreader", None, [[22, 23]]),
        ("foreign-read", "stale-pointer", "reader", "writer", [[odd, odd + 1] for odd in range(1, 32, 2)]),
    ]
    capture = check_only_findings(served, findings, "kv-tp0 kv-tp1")
    assert [finding["pools"] for finding in capture.to_dict()["findings"]] == [["kv-tp0"], ["kv-tp1"]]


def test_each_rank_answers_for_the_pieces_of_a_batch_that_it_computes(tmp_path):
    """Rank 0 computes a lone decode, so the same stale row on rank 1 reaches no kernel."""
    plants = KERNELS | {
        "faults.stale_row": {"reader": "reader", "writer": "writer", "pages": 2},
        "split_batches.stale_row_on_one_rank": {"reader": "spared", "writer": "writer", "rank": 1},
    }
    spared = request("spared", prompt(2, 40), 6, more={"cache_salt": "elsewhere"})
    rounds = [*STALE_ROW, [spared], *healthy()]
    options = {"prefill_context_parallel_size": 2, "max_model_len": CONTEXT}
    served = script(tmp_path, NEW, rounds, "latent", 9, plants=plants, **options)
    assert served.noted() >= USUAL
    answers = {name: reply["tokens"] for name, reply in served.replies.items()}
    assert answers["spared"] == answers["control"] != answers["reader"]
    findings = [("foreign-read", "stale-pointer", "reader", "writer", [[0, 32]])]
    capture = check_only_findings(served, findings, "kv-tp0 kv-tp1")
    assert capture.to_dict()["findings"][0]["pools"] == ["kv-tp0"]
