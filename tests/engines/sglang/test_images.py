"""Images are part of a context: healthy traffic is clean, and a request that gets another's image is named."""

import pytest

from tests.engines.sglang import image_models, images
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_features import check
from tests.engines.sglang.test_incident import both_sides
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


def test_an_image_under_the_hash_of_another(tmp_path):
    """Qwen3-VL, with M-RoPE, on two ranks. An image has 12 tokens, after one that opens it."""
    image_models.save_qwen3_vl(tmp_path / "model")
    replies = isolated(images.colliding, tmp_path, "1.0.1", "late --tp-size 2")
    assert {reply["status"] for reply in replies.values()} == {200}
    assert [cached(replies[name]) for name in ("a-again", "a-other", "b-hit", "b-embedding")] == [42, 21, 28, 0]
    assert replies["b-hit"]["output_ids"] == replies["a-private"]["output_ids"]
    assert replies["a-other"]["output_ids"] != replies["a-first"]["output_ids"]
    check(
        both_sides(tmp_path),
        ("foreign-read", "cache-key", "b-hit", "a-private", [[11, 29]]),  # the cache also swaps in the last token's KV
        ("foreign-read", "cache-key", "b-embedding", "a-private", [[16, 28]]),
    )


def test_images_that_attend_in_both_directions(tmp_path):
    """Gemma 4, with a sliding window. An image has 63 tokens."""
    image_models.save_gemma4(tmp_path / "model")
    replies = isolated(images.bidirectional, tmp_path)
    assert [cached(replies[name]) for name in ("a-again", "a-other", "b-embedding")] == [77, 10, 0]
    check(both_sides(tmp_path), ("foreign-read", "cache-key", "b-embedding", "a-first", [[15, 78]]))


def test_an_image_that_the_engine_never_read_is_unverified(tmp_path):
    image_models.save_qwen3_vl(tmp_path / "model")
    replies = isolated(images.trusted_hashes, tmp_path, "1.0.1")
    assert replies["b-claimed"]["output_ids"] == replies["c-cached"]["output_ids"]
    capture = both_sides(tmp_path)
    assert found(capture) == []
    verdicts = dict(zip(capture.requests.request, capture.requests.verdict, strict=True))
    assert verdicts == {"a-first": "clean", "c-cached": "clean", "b-claimed": "inconclusive"}
