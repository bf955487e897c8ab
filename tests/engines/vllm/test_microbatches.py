"""Dual-batch overlap. vLLM's own code cuts each batch in two, and builds each half's attention metadata."""

import pytest

from tests.engines.vllm.engine import NEW, script
from tests.engines.vllm.planted import CONTEXT, USUAL, check_only_findings, healthy
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def test_a_microbatch_reads_only_what_it_or_an_earlier_one_wrote(tmp_path):
    """The first finding is not planted. "early" hits a block that "late" is to fill in the same step.

    The runner puts the shorter query first, so the first microbatch has its 6 tokens and only 9 of the 24 of "late".
    Decodes are padded to four rows, as up to another replica's batch, so some microbatches are only padding.
    """
    plants = {"stand_ins.latent_attention": {}, "stand_ins.padding": {}, "split_batches.microbatches": {}}
    plants["split_batches.microbatch_with_the_first_rows"] = {"reader": "reader"}
    shared = prompt(1, 16)
    rounds = [
        [request("late", shared + prompt(2, 8), 1), request("early", shared + prompt(3, 6), 1)],
        [request(name, prompt(name, 10), 2) for name in ("writer", "bystander", "reader")],
        *healthy(),
    ]
    thresholds = {"dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 2}
    served = script(tmp_path, NEW, rounds, "latent", 9, plants=plants, max_model_len=CONTEXT, **thresholds)
    assert served.noted() >= USUAL | {"microbatches", "padding"}
    assert served.replies["early"]["cached"] == 16
    assert [each["requests"] for each in served.noted("wrong rows")] == [["reader"]]
    findings = [
        ("blank-read", "unfilled-page", "early", None, [[9, 16]]),
        ("foreign-read", "stale-pointer", "reader", "writer", [[0, 11]]),
    ]
    check_only_findings(served, findings, "kv")
