"""The conformance cases on the newest tested release, and what it does differently."""

import pytest

import kvforensics
from tests.engines.conformance import cases
from tests.engines.vllm import conformance
from tests.engines.vllm.engine import NEWEST, script
from tests.engines.vllm.planted import CONTEXT, check_only_findings, healthy
from tests.engines.vllm.traffic import prompt, request
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def test_the_conformance_suites_faults_are_found(tmp_path):
    served = conformance.serve(tmp_path, cases.FAULTS, NEWEST)
    assert served.answers["stale-reader"] != served.answers["stale-control"]
    capture = kvforensics.open(served.capture)
    assert found(capture) == cases.FINDINGS
    assert capture.gaps.empty


def test_the_conformance_suites_legal_traffic_is_clean(tmp_path):
    served = conformance.serve(tmp_path, cases.LEGAL, NEWEST)
    assert {name: served.hits.get(name) for name in cases.HITS} == cases.HITS
    assert served.chunked
    assert served.preempted
    capture = kvforensics.open(served.capture)
    assert capture.verdict == "clean", capture


def test_a_checkpoint_whose_block_is_in_no_table(tmp_path):
    """A prefill of 40 tokens saves its state after 32. "stray" saves its own over that of "owner" instead."""
    plants = {"stand_ins.convolutions": {}, "checkpoints.saved_in_the_last_block": {"request": "stray"}}
    rounds = [[request(name, prompt(name, 40), 1)] for name in ("owner", "stray")]
    rounds += [[request("reader", [*prompt("owner", 40)[:32], 11, 12], 1)], *healthy()]
    served = script(tmp_path, NEWEST, rounds, "recurrent", 20, plants=plants, max_model_len=CONTEXT)
    assert served.noted() >= {"checkpoint", "chunk"}
    assert served.replies["reader"]["cached"] == 32
    assert served.replies["hit"]["cached"] == 64
    check_only_findings(served, [("foreign-read", "stray-write", "reader", "stray", [[31, 32]])], "kv kv-state")
