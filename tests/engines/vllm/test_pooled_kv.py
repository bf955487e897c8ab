"""Caches that pool several tokens in one row."""

import pytest

from tests.engines.vllm import configs
from tests.engines.vllm.engine import NEW, script
from tests.engines.vllm.traffic import prompt, request
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def check_clean(served, healthy):
    """These rounds come before any fault."""
    capture = served.capture
    assert capture.gaps.empty, capture
    assert all("bytes" in witnesses for witnesses in capture.coverage.witnesses)
    verdicts = capture.requests.set_index("request").verdict
    assert set(verdicts[[each["name"] for requests in healthy for each in requests]]) == {"clean"}, capture
    assert list(capture.hazards.query("request.isna()").kind) == ["unseen-write"]  # the corrupt row
    assert not capture.hazards.request.isin([each["name"] for requests in healthy for each in requests]).any()
    return capture


def test_deepseek_v4_with_dspark_drafts(tmp_path):
    """The drafts of "short" cross position 127, so a row of 128 tokens is compressed before they are verified."""
    healthy = [
        [request("first", prompt(1, 262), 8), request("short", prompt(2, 116), 20)],
        [request("hit", prompt(1, 262) + prompt(3, 9), 8), request("other", prompt(4, 30), 8)],
    ]
    faulty = [
        [request("state-reader", prompt(6, 20), 2), request("state-writer", prompt(5, 20), 8)],
        [request("page-reader", prompt(7, 258), 2)],
        [request("row-reader", prompt(1, 262), 1)],
    ]
    plants = {
        "deepseek_v4.kernels": {},
        "deepseek_v4.corrupt_row": {"reader": "row-reader", "position": 41},
        "faults.stale_row": {"reader": "page-reader", "writer": "first", "pages": 1},
        "deepseek_v4.stale_state": {"reader": "state-reader", "writer": "state-writer"},
    }
    options = configs.dummy_model(tmp_path, configs.DEEPSEEK_V4) | {
        "dtype": "bfloat16",
        "kv_cache_dtype": "fp8",
        "block_size": 256,
        "speculative_config": configs.drafts("dspark", 7),
        "max_model_len": 320,
        "max_num_batched_tokens": 128,
    }
    served = script(tmp_path, NEW, healthy + faulty, blocks=200, plants=plants, **options)
    assert served.noted() >= {"acceptance", "rejection", "chunk", "ahead"}
    assert {(each["ratio"], each["width"]) for each in served.noted("compression")} == {(4, 512), (4, 128), (128, 512)}
    assert [served.replies[name]["cached"] for name in ("hit", "row-reader")] == [256, 256]

    capture = check_clean(served, healthy)
    assert found(capture) == [
        ("foreign-read", "stale-pointer", "state-reader", "state-writer", [[0, 8]]),
        ("foreign-read", "stale-pointer", "page-reader", "first", [[0, 256]]),
        ("corrupt-read", "unknown", "row-reader", None, [[43, 44]]),  # a row counts as its last token's
    ]


def test_glm_5_flash_with_mtp_drafts(tmp_path):
    """Its indexer pools 4 tokens a row. The keys of an unfinished row wait in a ring of 8, which drafts write too."""
    healthy = [
        [request("first", prompt(1, 134), 12), request("beside", prompt(2, 7), 8, joins_after=2)],
        [request("hit", prompt(1, 134) + prompt(3, 3), 6)],
    ]
    faulty = [
        [request("row-reader", prompt(1, 134), 1)],
        [request("tail-writer", prompt(4, 7), 1), request("tail-reader", prompt(5, 7), 2)],
    ]
    plants = {
        "glm_5_flash.kernels": {},
        "glm_5_flash.corrupt_row": {"reader": "row-reader", "position": 41},
        "glm_5_flash.stale_tail": {"reader": "tail-reader", "writer": "tail-writer"},
    }
    options = configs.dummy_model(tmp_path, configs.GLM_5_FLASH) | {
        "dtype": "bfloat16",
        "block_size": 128,
        "speculative_config": configs.drafts("mtp", 2),
        "env": configs.with_torchvision(NEW),
        "max_model_len": 256,
        "max_num_batched_tokens": 128,
    }
    served = script(tmp_path, NEW, healthy + faulty, blocks=16, plants=plants, **options)
    assert served.noted() >= {"acceptance", "rejection", "pooled in decode", "prefill beside drafts"}
    assert [served.replies[name]["cached"] for name in ("hit", "row-reader")] == [128, 128]

    capture = check_clean(served, healthy)
    assert found(capture) == [
        ("corrupt-read", "unknown", "row-reader", None, [[43, 44]]),
        ("foreign-read", "stale-pointer", "tail-reader", "tail-writer", [[4, 7]]),
    ]
    assert list(capture.findings.pool) == ["kv", "kv-ring"]
