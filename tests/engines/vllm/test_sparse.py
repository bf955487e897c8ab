"""GLM-5.2 as it is served: sparse attention with an indexer, an fp8 cache, and five drafts from its MTP layer."""

import pytest

from tests.engines.vllm.engine import NEW, script
from tests.engines.vllm.planted import check_only_findings, healthy
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

RECIPE = {"kv_cache_dtype": "fp8", "speculative_config": {"method": "mtp", "num_speculative_tokens": 5}}


def test_sparse_attention_in_fp8_with_mtp(tmp_path):
    """A block is 64 tokens. With drafts a hit gives up its last block, so the common prefix has two."""
    plants = {"sparse.attention": {}, "faults.stale_row": {"reader": "reader", "writer": "writer", "pages": 1}}
    rounds = [[request("writer", prompt(1, 66), 1)], [request("reader", prompt(2, 66), 2)], *healthy(prefix=130)]
    options = {"dtype": "bfloat16", "block_size": 64}
    served = script(tmp_path, NEW, rounds, "glm-sparse", 5, plants=plants, **RECIPE, **options)
    assert served.noted() >= {"local hit", "chunk", "sparse attention", "rejection"}
    findings = [("foreign-read", "stale-pointer", "reader", "writer", [[0, 64]])]
    check_only_findings(served, findings, "kv")
