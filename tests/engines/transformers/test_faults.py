"""Faults planted in the real engine. What must be found follows from each plan, not from the checker."""

import pytest

from tests.engines.transformers.plans import PAGE, captured, prompt, request
from tests.support import found

pytestmark = pytest.mark.engine

STALE_ROW = {
    "requests": [request("writer", 20, 3), request("bystander", 11, 30), request("reader", 21, 6, turn=8)],
    "faults": {"stale_row": {"writer": "writer", "reader": "reader", "pages": 2}},
}
TWO_LIVE = [request("writer", 20, 20), request("reader", 27, 20, turn=1)]


@pytest.mark.parametrize(
    "variant",
    [
        {"stand_ins": ["flash_kernel"]},
        {"stand_ins": ["streams", "slow_device"], "batching": {"use_async_batching": True}},
        {"model": {"kind": "latent"}},
    ],
    ids=["block-table", "async", "latent"],
)
def test_stale_table_row_on_other_paths(tmp_path, variant):
    capture, _ = captured(tmp_path, STALE_ROW | variant)
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, 2 * PAGE]])]


def test_a_step_like_the_last_whose_kernel_gets_another_table(tmp_path):
    plan = {"requests": TWO_LIVE, "stand_ins": ["flash_kernel"], "faults": {"other_table": {"reader": "reader"}}}
    capture, _ = captured(tmp_path, plan)
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, PAGE]])]


def test_unfilled_page(tmp_path):
    # The writer fills the whole pool, so whatever the reader is given holds the writer's KV.
    plan = {
        "batching": {"num_blocks": 4, "allow_block_sharing": False, "max_batch_tokens": 8},
        "requests": [request("writer", 31, 2), request("reader", 20, 4, turn=10)],
        "faults": {"unfilled": {"reader": "reader", "start": 3, "stop": 13}},
    }
    capture, _ = captured(tmp_path, plan)
    assert found(capture) == [("foreign-read", "unfilled-page", "reader", "writer", [[3, 13]])]


def test_colliding_cache_key_and_the_taint_it_hands_on(tmp_path):
    tokens = prompt("writer", 20)[:3] + prompt("reader", 17)
    requests = [
        request("writer", 20, 2),
        request("reader", 20, 2, turn=5) | {"tokens": tokens},
        request("heir", 20, 2, turn=10) | {"tokens": tokens},
    ]
    capture, _ = captured(tmp_path, {"requests": requests, "faults": {"short_key": {"tokens": 3}}})
    assert found(capture) == [
        ("foreign-read", "cache-key", "reader", "writer", [[3, PAGE]]),
        ("foreign-read", "cache-key", "heir", "writer", [[3, PAGE]]),
        ("tainted-read", "cache-key", "heir", "reader", [[PAGE, 2 * PAGE]]),
    ]


def test_pages_freed_twice_are_a_hazard_before_they_are_a_leak(tmp_path):
    # One page goes to the reader and, while the reader decodes from position 6 on, to the writer too.
    requests = [request("freed", 4, 1), request("reader", 5, 4, turn=3), request("writer", 4, 1, turn=5)]
    capture, _ = captured(tmp_path, {"requests": requests, "faults": {"freed_twice": {"request": "freed"}}})
    assert found(capture) == [("foreign-read", "double-allocation", "reader", "writer", [[0, 4]])]
    assert ["double-release", "freed"] in capture.hazards[["kind", "request"]].values.tolist()


def test_page_copied_behind_the_engines_back(tmp_path):
    fault = {"step": 4, "writer": "writer", "writer_page": 0, "reader": "reader", "reader_page": 1}
    capture, _ = captured(tmp_path, {"requests": TWO_LIVE, "faults": {"copied_page": fault}})
    assert found(capture) == [("foreign-read", "unknown", "reader", "writer", [[PAGE, 2 * PAGE]])]
    assert capture.findings.writer_positions.tolist() == [[[0, PAGE]]]


def test_bytes_spoiled_after_the_last_sweep_are_found_at_release(tmp_path):
    fault = {"step": 19, "reader": "reader", "position": 13}
    capture, _ = captured(tmp_path, {"requests": TWO_LIVE, "faults": {"corrupt_bytes_at_step": fault}})
    assert capture.verdict == "corrupt"
    assert found(capture) == [("corrupt-read", "unknown", "reader", None, [[13, 14]])]


def test_without_fingerprints_the_verdict_says_that_bytes_went_unwatched(tmp_path):
    capture, _ = captured(tmp_path, STALE_ROW, "--tensors", "none")
    assert found(capture) == [("foreign-read", "stale-pointer", "reader", "writer", [[0, 2 * PAGE]])]
    assert capture.to_dict()["coverage"]["witnesses"] == ["tables", "claims"]
