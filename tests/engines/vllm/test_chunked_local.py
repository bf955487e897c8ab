"""Llama 4's local layers, whose tokens attend only within their own chunk."""

import pytest

from tests.engines.vllm.engine import NEW, script
from tests.engines.vllm.planted import CONTEXT, check_only_findings, healthy
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def test_a_stale_entry_counts_only_within_the_chunk_that_is_read(tmp_path):
    """A chunk is 32 tokens. Three blocks of the row are stale, and the step at position 50 reaches back to 32."""
    plants = {"faults.stale_row": {"reader": "reader", "writer": "writer", "pages": 3}}
    rounds = [[request("writer", prompt(1, 48), 1)], [request("reader", prompt(2, 50), 3)], *healthy()]
    served = script(tmp_path, NEW, rounds, "chunked", 34, plants=plants, max_model_len=CONTEXT)
    assert served.noted() >= {"local hit", "chunk"}
    findings = [("foreign-read", "stale-pointer", "reader", "writer", [[32, 48]])]
    capture = check_only_findings(served, findings, "kv kv-chunked0 kv-chunked1 kv-chunked2")
    assert capture.findings.pool["F1"] == "kv-chunked0"
