"""Text from the real engine's KV alone."""

import pytest

from tests.analysis.reveal.rig import words
from tests.engines.vllm.engine import MODELS, NEW, script
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def test_from_the_kv_of_two_ranks_with_one_head_each(tmp_path):
    plants = {"faults.stale_row": {"reader": "reader", "writer": "writer", "pages": 2}}
    rounds = [[request("writer", prompt(1, 40))], [request("reader", prompt(2, 40), 12)]]
    run = script(tmp_path, NEW, rounds, plants=plants, capture=["--tensors", "findings"], tensor_parallel_size=2)
    result = run.capture.reveal("F1", MODELS / "tiny", tmp_path / "case")
    assert result.text == words(prompt(1, 40)[:32])
    assert set(result.tokens.source) == {"kv"}
