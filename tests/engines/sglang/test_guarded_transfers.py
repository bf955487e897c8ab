"""Prefill and decode servers under the guard, judged by what the clients received."""

import functools

import pytest
import torch
import transformers

from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.sglang import guarded_transfers, scenarios
from tests.engines.sglang.guarded_transfers import AT_ONCE, IN_TURN, NEW_TOKENS
from tests.engines.sglang.incident import GUARD
from tests.engines.sglang.servers import RIG, isolated
from tests.engines.sglang.test_incident import READER, both_sides, steps, whose_bytes
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


@functools.cache
def _tiny_model():
    return transformers.AutoModelForCausalLM.from_pretrained(RIG / "models/tiny")


def healthy_tokens(prompt, count):
    """By Transformers, with no cache at all."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(_tiny_model()(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def assert_stopped(reply):
    assert (reply["status"], "output_ids" in reply) == (503, False), reply
    assert ERROR_MESSAGE in str(reply)


def test_the_incident_gives_an_error_and_no_token(tmp_path):
    """Unmodified SGLang 0.5.19. Each server has its own collector, and there is no --peer."""
    replies = isolated(scenarios.incident, tmp_path, "0.5.19", 16, *GUARD)
    assert {"acme-1", "cedar-1"} <= set(whose_bytes(tmp_path)), "the engine was to read other tenants' KV"
    assert_stopped(replies.pop(READER))
    assert {reply["status"] for reply in replies.values()} == {200}
    for name in scenarios.INCIDENT.keys() - {READER}:
        assert replies[name]["output_ids"] == healthy_tokens(scenarios.INCIDENT[name], 6)
    assert {reader for _, _, reader, _, _ in found(both_sides(tmp_path))} == {READER}


def test_no_token_leaves_once_a_late_write_has_landed(tmp_path):
    events = isolated(scenarios.late_write, tmp_path, False, *GUARD)
    [acmes] = [set(step["table"]) for step in steps(tmp_path, "prefill") if step["request"] == "acme-1"]
    is_spoiled = [bool(acmes & set(step["table"])) for step in steps(tmp_path, "decode") if step["request"] == READER]
    tokens = max((event.get("output_ids", []) for event in events), key=len)
    assert 4 <= len(tokens) <= 1 + is_spoiled.index(True)  # the first token is prefill's
    assert tokens == healthy_tokens(scenarios.LATE_WRITE[READER], len(tokens))
    assert ERROR_MESSAGE in str(events[-1])
    assert both_sides(tmp_path).findings.contained.tolist() == [True]


@pytest.mark.parametrize(
    "set_up",
    [("0.5.19", "mooncake", 1), ("1.0.1", "nixl", 2, "--tp-size", 2)],
    ids=["one collector", "two prefill ranks and --peer"],
)
def test_planted_faults_under_strict(tmp_path, set_up):
    replies = isolated(guarded_transfers.faults, tmp_path, *set_up)
    assert [side["status"] for side in replies["health"].values()] == [200, 200]
    assert_stopped(replies["b-token"]["decode"])
    assert_stopped(replies["b-pages"]["decode"])
    assert_stopped(replies["b-chunk"]["prefill"])
    assert (replies["b-chunk"]["decode"]["status"], "output_ids" in replies["b-chunk"]["decode"]) == (500, False)
    assert "b-chunk" not in {step["request"] for step in steps(tmp_path, "decode")}, "its KV was not to reach decode"
    for name, prompt in (AT_ONCE | IN_TURN).items():
        if name not in ("b-token", "b-pages", "b-chunk"):
            assert replies[name]["decode"].get("output_ids") == healthy_tokens(prompt, NEW_TOKENS), replies[name]
    assert replies["a-no-step"]["decode"]["output_ids"] == healthy_tokens(IN_TURN["a-token"], 1)
